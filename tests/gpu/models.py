"""A tiny model for each kind of attention, with heads wide enough for the CUDA kernels."""

import torch

from tests.oracle import tiny

_WINDOW = {"sliding_window": 5}
# Every token goes to every expert, or rounding could change its route.
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}

ATTENTION = {
    "plain": ("llama", {"num_key_value_heads": 4}),
    "grouped": ("llama", {}),
    "window": ("mistral", _WINDOW),
    "soft_cap": ("gemma2", _WINDOW | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}),
    "sinks": ("gpt_oss", _WINDOW | _EXPERTS),
    "mla": ("deepseek_v3", _LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2}),
}
# The published models' heads, whose size decides the kernel and its tiles.
_REAL_HEADS = {
    **{kind: {"head_dim": 128} for kind in ("plain", "grouped", "window")},
    "soft_cap": {"head_dim": 256, "query_pre_attn_scalar": 64},
    "sinks": {"head_dim": 64},
    "mla": {"head_dim": 64, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}


def attention_model(kind, real_heads=False):
    model_type, settings = ATTENTION[kind]
    model = tiny(model_type, blocks=2, **settings | (_REAL_HEADS[kind] if real_heads else {"head_dim": 16}))
    if kind == "soft_cap":
        model.set_attn_implementation("eager")  # transformers' sdpa leaves the cap out
    if kind == "sinks":  # over two experts this gradient is one number, a sum that all but cancels and that bf16 loses
        for block in model.model.layers:
            block.mlp.router.bias.requires_grad_(False)
    return model


def flaw_in_transformers(kind, sliced):
    """Why the installed version's model is no oracle for packed rows, as in 5.17. None if it is one."""
    if kind == "sinks" and not _separates_documents(attention_model(kind)):
        return "gpt-oss attends across packed documents"
    if kind == "soft_cap" and sliced and attention_model(kind)._supports_sdpa:
        return "Gemma 2 leaves out its soft cap by default, so slices are refused"
    return None


def _separates_documents(model):
    ids = torch.tensor([[3, 4, 5, 6]])
    together = model(ids, position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=False).logits
    return torch.allclose(together[:, 2:], model(ids[:, 2:], use_cache=False).logits, atol=1e-4)
