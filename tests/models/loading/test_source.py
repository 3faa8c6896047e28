import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, LlamaConfig

from fullpipe.errors import FullpipeError
from fullpipe.models.loading.source import build_meta_model, read_config

SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"intermediate_size": 48, "rope_parameters": YARN, "tie_word_embeddings": True}),
        ("gemma3_text", {"intermediate_size": 48, "head_dim": 8}),
        ("diffllama", {"intermediate_size": 48}),
        ("gptj", {"rotary_dim": 4}),
        ("xglm", {"ffn_dim": 48}),
    ],
)
def test_skeleton_with_weights_is_the_pretrained_model(tmp_path, model_type, options):
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SMALL, **options)).save_pretrained(tmp_path)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    random_state = torch.get_rng_state()

    model = build_meta_model(tmp_path)

    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.training and model.name_or_path == str(tmp_path)
    assert all(p.is_meta and p.dtype == torch.float32 for p in model.parameters())
    assert dict(model.named_parameters()).keys() == dict(reference.named_parameters()).keys()
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)
    model.load_state_dict(reference.state_dict(), assign=True)
    ids = torch.arange(1, 9)[None]
    assert torch.equal(model.eval()(ids).logits, reference(ids).logits)


def test_skeleton_of_405b_parameters(tmp_path):
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8}
    LlamaConfig(vocab_size=128256, num_hidden_layers=126, dtype="bfloat16", **sizes).save_pretrained(tmp_path)
    model = build_meta_model(tmp_path)
    assert model.num_parameters() > 405e9 and model.dtype == torch.float32


def test_skeleton_can_still_be_initialised(tmp_path):
    LlamaConfig(**SMALL, intermediate_size=48).save_pretrained(tmp_path)
    model = build_meta_model(tmp_path).to_empty(device="cpu")
    model.lm_head.weight.detach().fill_(torch.nan)
    model.initialize_weights()
    assert model.lm_head.weight.isfinite().all()


def test_generation_config_is_read(tmp_path):
    LlamaConfig(**SMALL).save_pretrained(tmp_path)
    GenerationConfig(eos_token_id=[5, 7]).save_pretrained(tmp_path)
    assert build_meta_model(tmp_path).generation_config.eos_token_id == [5, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no config.json"),
        ("{", "not valid JSON"),
        ([], "JSON object"),
        ({}, "names no model_type"),
        ({"model_type": "lama"}, "does not know .* 'lama'"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "not a causal language model"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "needs remote code"),
        ({"model_type": "llama", "attn_implementation": "someone/kernel"}, "asks for remote code"),
        ({"model_type": "llama", "hidden_size": "wide"}, "rejects .*hidden_size"),
    ],
)
def test_bad_config_is_one_line(tmp_path, content, message):
    if content is not None:
        (tmp_path / "config.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(FullpipeError, match=message) as caught:
        read_config(tmp_path)
    assert "\n" not in str(caught.value)


def test_what_is_no_model_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "file").touch()
    for name, message in [
        (tmp_path / "absent", "does not exist"),
        (tmp_path / "file", "is a file"),
        ("not a name", "neither a folder nor a model"),
        ("nobody/no-such-model", "could not be fetched"),
    ]:
        with pytest.raises(FullpipeError, match=message):
            read_config(name)
