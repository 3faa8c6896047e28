"""A merged model gives the logits of the adapted one, whatever the adapter."""

from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from fullpipe import Pipeline
from fullpipe.checkpoint.pretrained.export import export
from fullpipe.checkpoint.pretrained.merging import MergedModel
from fullpipe.checkpoint.pretrained.readers import CheckpointReader
from fullpipe.errors import FullpipeError
from fullpipe.models.tensors import state_with_aliases
from tests.oracle import make_batch, tiny

QUERY = {"target_modules": ["q_proj"]}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# The adapter's options, and whether it sets the tied embedding and head apart.
CASES = {
    "dora": ({"target_modules": "all-linear", "use_dora": True}, False),
    "rslora": ({**QUERY, "use_rslora": True}, False),
    "patterns": ({**QUERY, "rank_pattern": {"1.self_attn.q_proj": 5}, "alpha_pattern": {"q_proj": 3}}, False),
    "biases": ({**QUERY, "bias": "all", "lora_bias": True}, False),
    "experts": (EXPERTS, False),
    "saved norm": ({**QUERY, "modules_to_save": ["norm"]}, False),
    "saved head": ({**QUERY, "modules_to_save": ["lm_head"]}, True),
    "saved apart": ({**QUERY, "modules_to_save": ["embed_tokens", "lm_head"]}, True),
    "saved tied": ({**QUERY, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, False),
    "tokens": ({**QUERY, "trainable_token_indices": [5, 90]}, False),
    "tokens apart": ({**QUERY, "trainable_token_indices": {"embed_tokens": [5], "lm_head": [6]}}, True),
    "embedding": ({"target_modules": ["embed_tokens"]}, True),
    "head": ({"target_modules": ["lm_head"]}, True),
    "both ends": ({"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}, True),
}


def base(kind="llama", **options):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2} if kind == "gpt_oss" else {}
    return tiny(kind, blocks=2, **{"tie_word_embeddings": True, "attention_bias": True} | sizes | options)


def store(path, model, options):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
    Pipeline(model).save_checkpoint(path)
    return model, CheckpointReader(path)


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
def test_any_lora_adapter_merges(tmp_path, case):
    options, apart = CASES[case]
    kind = "gpt_oss" if case == "experts" else "llama"
    model, stored = store(tmp_path / "saved", base(kind), options)
    merged = MergedModel(stored)
    assert merged.untied == ["model.embed_tokens.weight", "lm_head.weight"] * apart
    assert (merged.model.config.tie_word_embeddings, stored.base.config.tie_word_embeddings) == (not apart, True)
    plain = base(kind, tie_word_embeddings=not apart)
    assert state_with_aliases(plain).keys() == state_with_aliases(merged.model).keys()
    for name, (tensor, _) in state_with_aliases(plain).items():
        tensor.data = merged.read(name)
    ids = torch.cat([make_batch()["input_ids"], torch.tensor([[5, 6, 90] * 3])])
    torch.testing.assert_close(plain(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", ["embedding", "saved head", "saved tied", "tokens", "experts"])
def test_an_adapter_folder_becomes_a_model_that_transformers_opens(tmp_path, case):
    options, apart = CASES[case]
    base("gpt_oss" if case == "experts" else "llama").save_pretrained(tmp_path / "base")
    model, _ = store(tmp_path / "saved", AutoModelForCausalLM.from_pretrained(tmp_path / "base"), options)
    model.save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "merged", merge=True)
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), make_batch()["input_ids"]
    assert merged.config.tie_word_embeddings != apart
    torch.testing.assert_close(merged(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-5)


def test_one_stack_of_experts_is_read_at_a_time(tmp_path):
    _, stored = store(tmp_path / "saved", base("gpt_oss"), EXPERTS)
    merged = MergedModel(stored)
    for name, reads in [("gate_up_proj", 3), ("down_proj", 3), ("down_proj_bias", 1)]:
        with mock.patch.object(stored, "read", side_effect=stored.read) as read:
            merged.read(f"model.layers.0.mlp.experts.{name}")
        assert read.call_count == reads


def test_a_bias_with_no_place_is_refused(tmp_path):
    _, stored = store(tmp_path / "saved", base(attention_bias=False), {**QUERY, "lora_bias": True})
    with pytest.raises(FullpipeError, match=r"adds a bias to model\.layers\.0\.self_attn\.q_proj"):
        MergedModel(stored)
