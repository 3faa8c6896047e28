"""`lora_rank` on mixtures of experts and other models whose matrices are not all in plain linear layers."""

import copy
import warnings

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from fullpipe import FullpipeError, Pipeline
from fullpipe.checkpoint.pretrained.export import export
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.models.tiny import build_tiny_copy, perturb_constant_weights
from tests.architectures import default_config
from tests.oracle import assert_matches, assert_same_gradients, make_batch, reference_step, tiny

MIXTURES = ["mixtral", "qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "llama4_text", "deepseek_v3", "granitemoe", "jetmoe"]
MIXTURES += ["laguna"]  # whose renamings for old checkpoints also match today's names


def small(model_type, blocks=2):
    return build_tiny_copy(default_config(model_type), blocks)


def adapted(model, **options):
    """With B away from zero, so that A has a gradient."""
    model = add_adapter(model, 2, seed=0, **options)
    perturb_constant_weights(model, 1)
    return model


def adapted_names(model):
    layers = {name: layer for name, layer in model.get_base_model().named_modules() if hasattr(layer, "lora_A")}
    return {f"{n.replace('.base_layer', '')}.{getattr(m, 'parameter_name', 'weight')}" for n, m in layers.items()}


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("model_type", MIXTURES)
def test_every_matrix_of_a_mixture_is_adapted_saved_and_merged(tmp_path, model_type):
    base, batch = small(model_type), make_batch()
    base.save_pretrained(tmp_path / "base")
    matrices = {n for n, w in base.named_parameters() if w.ndim > 1 and ".layers." in n}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "LoRA cannot adapt")
        assert adapted_names(add_adapter(base, 2, 0)) == {n for n in matrices if "bias" not in n and "conv" not in n}
        pipe = Pipeline(tmp_path / "base", schedule="1f1b", microbatches=1, lora_rank=2)
    before = pipe.train_step(batch)
    torch.optim.AdamW(pipe.parameters(), lr=0.02).step()
    assert all(weight.any() for name, weight in pipe.named_parameters() if "lora_B" in name)
    pipe.save_pretrained(tmp_path / "adapter")
    pipe.save_checkpoint(tmp_path / "checkpoint")
    export(tmp_path / "checkpoint", tmp_path / "merged", merge=True)
    expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(**batch, use_cache=False)
    torch.testing.assert_close(pipe.eval_step(batch), expected.loss)
    assert abs(expected.loss - before) > 1e-3
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(**batch, use_cache=False).logits, expected.logits, rtol=1e-4, atol=1e-5)


def match(model_type, options):
    assert_matches(adapted(small(model_type, 4)), [make_batch(), make_batch(seed=1)], microbatches=2, **options)


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text", "deepseek_v3"])
@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "1f1b"},
        {"schedule": "zbv", "recompute": True},
        {"schedule": "1f1b", "dp": 2},
        {"schedule": "1f1b", "dp": 2, "fsdp": True},
    ],
    ids=["1f1b", "zbv", "dp", "fsdp"],
)
def test_adapters_on_experts_have_pefts_gradients(ranks, model_type, options):
    ranks(2).run(match, model_type, options)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text", "deepseek_v3"])
def test_adapters_on_experts_under_tensor_parallelism(ranks, model_type):
    ranks(2).run(match, model_type, {"schedule": "1f1b", "tp": 2})


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_adapters_on_experts_in_bf16(model_type):
    model = adapted(small(model_type))
    reference = copy.deepcopy(model)
    attention = model.config._attn_implementation  # the reference's, so that both round alike
    pipe = Pipeline(model, schedule="zb1p", microbatches=1, dtype=torch.bfloat16, attention=attention)
    for weight in reference.parameters():
        weight.data = weight.data.bfloat16()
    pipe.train_step(make_batch())
    reference_step(reference, make_batch())
    assert_same_gradients(pipe, reference, 2e-2)


def test_no_copy_of_the_experts_waits_for_the_backward_pass():
    pipe, sizes = Pipeline(small("gpt_oss"), schedule="gpipe", microbatches=2, lora_rank=2), []
    stack = min(weight.numel() for weight in pipe.parameters() if weight.ndim == 3)
    weights = {weight.data_ptr() for weight in pipe.parameters()}

    def note(tensor):
        sizes.append(0 if tensor.data_ptr() in weights else tensor.numel())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        pipe.train_step(make_batch(rows=2))
    assert 0 < max(sizes) < stack


@pytest.mark.parametrize(
    ("model_type", "layers"),
    [
        ("mamba", "mixer.dt_proj, mixer.out_proj"),
        ("longcat_flash", "mlp.router.classifier"),
        ("recurrent_gemma", "temporal_block.rg_lru.input_gate_weight"),
    ],
)
def test_what_cannot_be_adapted_is_said(model_type, layers):
    with pytest.warns(UserWarning, match=f"LoRA cannot adapt {layers}"):
        Pipeline(small(model_type), lora_rank=2)


@pytest.mark.parametrize(("model_type", "layers"), [("mamba", "dt_proj,out_proj"), ("longcat_flash", "classifier")])
def test_what_cannot_be_adapted_can_be_trained_whole(model_type, layers):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "LoRA cannot adapt")
        pipe = Pipeline(small(model_type), lora_rank=2, modules_to_save=layers, microbatches=1)
    pipe.train_step(make_batch(2))
    copies = [weight for name, weight in pipe.named_parameters() if ".modules_to_save." in name]
    assert copies and all(weight.grad.any() for weight in copies)


def test_an_adapter_that_would_never_be_called_is_refused():
    with pytest.raises(FullpipeError, match=r"nothing would be trained.*mlp\.router\.classifier"):
        Pipeline(small("longcat_flash"), lora_rank=2, lora_targets="classifier")


@pytest.mark.parametrize("model_type", ["gemma3", "got_ocr2"])
def test_only_the_language_model_is_adapted(model_type):
    names = adapted_names(add_adapter(small(model_type), 2, 0))
    assert len(names) >= 14 and all(name.startswith("model.language_model.") for name in names)


def train_new_tokens(folder, model_type, tied, options):
    def base():
        return tiny(model_type, blocks=4, tie_word_embeddings=tied)

    model = add_adapter(base(), 2, 0, new_tokens=range(90, 97))
    pipe, _ = assert_matches(model, [make_batch()], schedule="1f1b", microbatches=2, **options)
    torch.optim.SGD(pipe.parameters(), lr=0.5).step()
    pipe.save_pretrained(folder)
    loaded = peft.PeftModel.from_pretrained(base(), folder)
    torch.testing.assert_close(pipe.eval_step(make_batch()), loaded(**make_batch()).loss)
    for end in ("get_input_embeddings", "get_output_embeddings"):
        assert (getattr(loaded, end)().weight[90:] != getattr(base(), end)().weight[90:]).any()
    assert (loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight) == tied


@pytest.mark.parametrize(
    ("model_type", "tied", "options"),
    [("llama", True, {}), ("llama", False, {}), ("gpt2", True, {}), ("llama", True, {"tp": 2})],
)
def test_new_tokens_are_trained_and_saved(ranks, tmp_path, model_type, tied, options):
    ranks(2).run(train_new_tokens, tmp_path, model_type, tied, options)
