import pytest
import torch
from transformers import AutoConfig

from fullpipe.checking.batches import LENGTH
from fullpipe.models.tiny import NoTinyCopyError, build_tiny_copy, count_blocks


def tiny_copy_of(model_type, blocks=2, **fields):
    return build_tiny_copy(AutoConfig.for_model(model_type, **fields), blocks)


def test_a_tiny_copy_keeps_ties_caps_and_the_layer_pattern():
    tiny_copy = tiny_copy_of("gemma3_text", final_logit_softcapping=30.0)
    assert tiny_copy.lm_head.weight is tiny_copy.model.embed_tokens.weight
    assert tiny_copy.config.final_logit_softcapping == 30.0
    assert tiny_copy.config.layer_types == ["sliding_attention"] * 5 + ["full_attention"]
    assert tiny_copy.config.sliding_window < LENGTH
    assert tiny_copy.config.num_key_value_heads < tiny_copy.config.num_attention_heads


def test_a_tiny_copy_reaches_the_experts_behind_the_dense_blocks():
    tiny_copy = tiny_copy_of("deepseek_v3")
    assert [hasattr(block.mlp, "experts") for block in tiny_copy.model.layers] == [False, False, False, True]
    assert tiny_copy.num_parameters() < 1_000_000


def test_a_tiny_copy_can_keep_the_depth():
    assert count_blocks(tiny_copy_of("llama", None, num_hidden_layers=9)) == 9


def test_a_tiny_copy_has_no_constant_weight_and_nothing_random():
    tiny_copy, ids = tiny_copy_of("gpt2"), torch.arange(8)[None]
    assert all(weight.min() < weight.max() for weight in tiny_copy.parameters())
    assert torch.equal(tiny_copy(ids).logits, tiny_copy_of("gpt2")(ids).logits)


def test_a_config_that_does_not_build_is_told_from_a_refusal():
    with pytest.raises(NoTinyCopyError, match="cannot be built small"):
        tiny_copy_of("llama", hidden_act="none such")


@pytest.mark.parametrize("tp", [2, 3, 4, 8])
@pytest.mark.parametrize("key_heads", [1, 6, 8, 24])
def test_tp_divides_the_tiny_copys_heads_as_it_does_the_models(tp, key_heads):
    config = AutoConfig.for_model(
        "llama", hidden_size=3072, num_attention_heads=24, num_key_value_heads=key_heads, num_hidden_layers=1
    )
    tiny_copy = build_tiny_copy(config, tp=tp).config
    assert tiny_copy.num_attention_heads % tp == tiny_copy.intermediate_size % tp == 0
    assert (tiny_copy.num_key_value_heads % tp == 0) == (key_heads % tp == 0)
    assert (tiny_copy.num_key_value_heads == tiny_copy.num_attention_heads) == (key_heads == 24)
