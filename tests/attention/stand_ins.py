"""Stand-ins for the FlashAttention packages, cuDNN and FlexAttention, with the real ones' arguments and rounding."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import torch

from fullpipe.attention.kernels import flash, flex, selection
from fullpipe.models import compat

# As the package registers them, in hopper/flash_api_stable.cpp.
_FLASH_3_FORWARD = """fwd(Tensor q, Tensor k, Tensor v, Tensor(k_new!)? k_new = None, Tensor(v_new!)? v_new = None,
    Tensor? q_v = None, Tensor(out!)? out = None, Tensor? cu_seqlens_q = None, Tensor? cu_seqlens_k = None,
    Tensor? cu_seqlens_k_new = None, Tensor? seqused_q = None, Tensor? seqused_k = None, int? max_seqlen_q = None,
    int? max_seqlen_k = None, Tensor? page_table = None, Tensor? kv_batch_idx = None, Tensor? leftpad_k = None,
    Tensor? rotary_cos = None, Tensor? rotary_sin = None, Tensor? seqlens_rotary = None, Tensor? q_descale = None,
    Tensor? k_descale = None, Tensor? v_descale = None, float? softmax_scale = None, bool is_causal = False,
    int window_size_left = -1, int window_size_right = -1, int attention_chunk = 0, float softcap = 0.0,
    bool is_rotary_interleaved = False, Tensor? scheduler_metadata = None, int num_splits = 0, bool? pack_gqa = None,
    int sm_margin = 0) -> (Tensor(out!), Tensor, Tensor, Tensor)"""
_FLASH_3_BACKWARD = """bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse,
    Tensor(dq!)? dq = None, Tensor(dk!)? dk = None, Tensor(dv!)? dv = None, Tensor? cu_seqlens_q = None,
    Tensor? cu_seqlens_k = None, Tensor? seqused_q = None, Tensor? seqused_k = None, int? max_seqlen_q = None,
    int? max_seqlen_k = None, float? softmax_scale = None, bool is_causal = False, int window_size_left = -1,
    int window_size_right = -1, float softcap = 0.0, bool deterministic = False, int sm_margin = 0) -> ()"""


def attention(q, k, v, scale, causal, left=-1, right=-1, cap=0.0, backward=None):
    """Returns (out, lse) for [heads, length, d], or the three gradients if `backward` is (grad, out, lse)."""
    dtype, groups = q.dtype, len(q) // len(k)
    q, k, v = q.float(), *(t.float().repeat_interleave(groups, 0) for t in (k, v))
    queries, keys = (torch.arange(t.shape[1], device=q.device) for t in (q, k))
    behind = queries[:, None] + len(keys) - len(queries) - keys
    right = 0 if causal else right
    hidden = (behind > left) & (left >= 0) | (-behind > right) & (right >= 0)
    scores = q @ k.mT * scale
    slope = scale * (1 - (scores / cap).tanh() ** 2) if cap else scale
    scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(hidden, -torch.inf)
    if backward is None:
        return (scores.softmax(-1).to(dtype).float() @ v).to(dtype), scores.logsumexp(-1)
    grad, out, lse = (t.float() for t in backward)
    weights = (scores - lse[..., None]).exp()
    grad_scores = (weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * slope).to(dtype).float()
    kv_grads = grad_scores.mT @ q, weights.to(dtype).float().mT @ grad
    return (grad_scores @ k).to(dtype), *(t.unflatten(0, (-1, groups)).sum(1).to(dtype) for t in kv_grads)


def varlen(q, k, v, layout, *scoring, backward=None):
    """Runs `attention` on each sequence of [tokens, heads, d]. `lse` is [heads, tokens]."""
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = layout
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k
    assert backward is None or backward[2].is_contiguous()
    results, device = [], q.device
    q, k, v, backward = q.cpu(), k.cpu(), v.cpu(), backward and [t.cpu() for t in backward]
    for (a, b), (c, d) in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        given = backward and (*(t[a:b].transpose(0, 1) for t in backward[:2]), backward[2][:, a:b])
        inputs = (t.transpose(0, 1) for t in (q[a:b], k[c:d], v[c:d]))
        results.append(attention(*inputs, *scoring, backward=given))
    joined = (torch.cat(parts, 1).to(device) for parts in zip(*results, strict=True))
    return [t.transpose(0, 1).contiguous() if t.ndim == 3 else t for t in joined]


def _flash_2():
    def forward(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
                window_size_left=-1, window_size_right=-1, softcap=0.0):  # fmt: skip
        layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return *varlen(q, k, v, layout, softmax_scale, causal, window_size_left, window_size_right, softcap), None, None

    def backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
                 dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes,
                 deterministic):  # fmt: skip
        layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        scoring = softmax_scale, causal, window_size_left, window_size_right, softcap
        _fill((dq, dk, dv), varlen(q, k, v, layout, *scoring, backward=(dout, out, softmax_lse)))

    return SimpleNamespace(_flash_attn_varlen_forward=forward, _flash_attn_varlen_backward=backward)


def _flash_3():
    def bind(schema, args, kwargs):
        arguments = torch._C.parse_schema(schema).arguments
        assert kwargs.keys() <= {argument.name for argument in arguments[len(args) :]}
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
        a = SimpleNamespace(**{argument.name: argument.default_value for argument in arguments} | given)
        layout = a.cu_seqlens_q, a.cu_seqlens_k, a.max_seqlen_q, a.max_seqlen_k
        return a, (
            a.q,
            a.k,
            a.v,
            layout,
            a.softmax_scale,
            a.is_causal,
            a.window_size_left,
            a.window_size_right,
            a.softcap,
        )

    def forward(*args, **kwargs):
        return *varlen(*bind(_FLASH_3_FORWARD, args, kwargs)[1]), None, None

    def backward(*args, **kwargs):
        a, inputs = bind(_FLASH_3_BACKWARD, args, kwargs)
        _fill((a.dq, a.dk, a.dv), varlen(*inputs, backward=(a.dout, a.out, a.softmax_lse)))

    return SimpleNamespace(fwd=forward, bwd=backward)


def _flash_4():
    def run(q, k, v, backward, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal,
            softcap, window_size_left, window_size_right):  # fmt: skip
        layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        window = (-1 if side is None else side for side in (window_size_left, window_size_right))
        return varlen(q, k, v, layout, softmax_scale, causal, *window, softcap, backward=backward)

    def forward(q, k, v, *, return_lse, disable_scheduler_metadata, **options):
        return *run(q, k, v, None, **options), None, None, None

    def backward(q, k, v, out, dout, lse, *, deterministic, **options):
        return run(q, k, v, (dout, out, lse), **options)

    return SimpleNamespace(_flash_attn_fwd=forward, _flash_attn_bwd=backward)


def _fill(targets, values):
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def install_packages(monkeypatch, *names):
    """Makes these packages, and no other, seem installed."""
    monkeypatch.setattr(flash, "os", SimpleNamespace(environ={}))
    monkeypatch.setattr(flash, "package_versions", lambda: dict.fromkeys(names, "1"))
    monkeypatch.setattr(selection, "candidates", selection.cache(selection.candidates.__wrapped__))
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", _flash_2())
    monkeypatch.setitem(sys.modules, "flash_attn_interface", SimpleNamespace())
    monkeypatch.setitem(vars(torch.ops), "flash_attn_3", _flash_3())
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", _flash_4())


def install_cudnn(monkeypatch):
    """Replaces torch's two cuDNN ops. torch still checks their arguments, and gives the shapes, on meta tensors."""
    real_forward, real_backward = compat.cudnn_attention, compat.cudnn_attention_backward

    def on_meta(op, args, scale):
        return op(*(a.to("meta") if torch.is_tensor(a) else a for a in args), scale=scale)

    def by_row(tensors, scale, causal):
        rows = (attention(*row[:3], scale, causal, backward=row[3:] or None) for row in zip(*tensors, strict=True))
        return [torch.stack(parts) for parts in zip(*rows, strict=True)]

    def forward(*args, scale):
        query, key, value, bias, wants_lse, dropout, causal = args
        assert bias is None and wants_lse and not dropout
        out, lse = by_row((query, key, value), scale, causal)
        return out, lse.view(on_meta(real_forward, args, scale)[1].shape)

    def backward(*args, scale):
        grad, query, key, value, out, lse, *_, max_q, max_k, dropout, causal = args
        on_meta(real_backward, args, scale)
        assert grad.stride() == out.stride() and lse.is_contiguous() and not dropout
        assert (max_q, max_k) == (query.shape[2], key.shape[2])
        return by_row((query, key, value, grad, out, lse.squeeze(3)), scale, causal)

    monkeypatch.setattr(compat, "cudnn_attention", forward)
    monkeypatch.setattr(compat, "cudnn_attention_backward", backward)


def install_flex(monkeypatch):
    """Replaces FlexAttention by matmuls, since on a CPU it has neither a backward nor a log-sum-exp."""

    def unfused(query, key, value, score_mod, mask, scale, enable_gqa, kernel_options, return_aux):
        wide = torch.promote_types(query.dtype, torch.float32)
        key, value = (t.to(wide).repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
        queries, keys = (torch.arange(t.shape[2], device=t.device) for t in (query, key))
        seen = mask.mask_mod(0, 0, queries[:, None], keys)
        scores = score_mod(query.to(wide) @ key.mT * scale, 0, 0, 0, 0).masked_fill(~seen, -1e9)
        return (scores.softmax(-1) * seen @ value).to(query.dtype), SimpleNamespace(lse=scores.logsumexp(-1))

    monkeypatch.setattr(flex, "flex_attention", unfused)
    monkeypatch.setattr(flex, "_compiled", lambda: flex._attend_sequence)
