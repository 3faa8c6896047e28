"""FlexAttention, for what torch's flash kernel lacks on CUDA: a soft cap on the scores.

The rows are joined into one sequence, and its mask is worked out from the first and last key that each query sees. So
one compiled graph serves every shape, packing and window. The mask has an entry for each 128 x 128 pairs.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from fullpipe.attention.kernels.arguments import AttentionParams, AttentionSpec, BackwardInputs, Documents
from fullpipe.attention.kernels.base import FusedKernel
from fullpipe.models import compat
from fullpipe.models.devices import can_compile_gpu_kernels

_BLOCK = 128
# Appended to each sequence, so that the compiler knows it to be longer than a block. It would compile again for one of
# a single block, and under 128 tokens pick its kernel for decoding, which fails at 65 or more.
_EXTRA_TOKENS = _BLOCK
# Past the limit torch would run it uncompiled, on every pair. Its own 8 would be used up by a few models.
_RECOMPILE_LIMIT = 256
# With heads of 256, Inductor's own tiles need up to this many bytes of shared memory. A 4090 or 5090 has 101,376.
_SHARED_MEMORY = 151_552
_SMALL_TILES = dict.fromkeys(("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), 32) | {"fwd_num_stages": 2}
_LSE = AuxRequest(lse=True)


def supports(spec: AttentionSpec, device: torch.device) -> bool:
    has_size = 16 <= spec.head_dim == spec.value_dim <= 256
    return spec.is_16_bit and has_size and bool(spec.softcap) and not spec.dropout and can_compile_gpu_kernels(device)


def attend(query: Tensor, key: Tensor, value: Tensor, documents: Documents, params: AttentionParams) -> Tensor:
    """Runs soft-capped causal attention within documents, under autograd. All tensors are [rows, length, heads, d]."""
    first, last = visible_keys(documents, query.shape[0] * query.shape[1], params.window)
    return _attend_rows((query, key, value), first, last, params)[0]


class FlexTiles(FusedKernel):
    """FlexAttention for slices. torch has no call for its backward alone, so that runs the tile's forward again."""

    name = "FlexAttention"

    def supports(self, spec: AttentionSpec, device: torch.device) -> bool:
        return spec.sliced and supports(spec, device)

    def forward_tile(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, causal: bool
    ) -> tuple[Tensor, Tensor]:
        (rows, queries), keys = query.shape[:2], key.shape[1]
        tokens = torch.arange(rows * queries, dtype=torch.int32, device=query.device)
        first = tokens // queries * keys
        return _attend_rows((query, key, value), first, tokens if causal else first + (keys - 1), params)

    def backward_tile(self, inputs: BackwardInputs, params: AttentionParams, causal: bool) -> Sequence[Tensor]:
        grad, *_, total_out, total_lse = inputs
        query, key, value = (t.detach().requires_grad_() for t in inputs[1:4])
        with torch.enable_grad():
            out, lse = self.forward_tile(query, key, value, params, causal)
        # The given output is a mean of tiles' outputs, each weighted by its share of the softmax's denominator.
        weighted = grad * (lse.detach() - total_lse).exp_()[..., None]
        grad_lse = (weighted * (out.detach().to(lse.dtype) - total_out)).sum(-1)
        return torch.autograd.grad((out, lse), (query, key, value), (weighted.to(out.dtype), grad_lse))


def visible_keys(documents: Documents, tokens: int, window: int | None) -> tuple[Tensor, Tensor]:
    """Returns the index of the first and of the last key that each token sees. For padding, the first is the larger."""
    last = torch.arange(tokens, dtype=torch.int32, device=documents.starts.device)
    first = documents.starts[last]  # a copy, whose size the compiler need not prove equal to the query's
    return torch.maximum(first, last - (window - 1)) if window else first, last


def block_mask(first: Tensor, last: Tensor, keys: int) -> BlockMask:
    """Returns the mask under which query i sees the keys from `first[i]` to `last[i]`."""

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= last[query])

    queries = first.shape[0]
    # The last block repeats its last query. Padding it instead would make the compiler guard on the remainder.
    blocks = _block_starts(queries, first.device)[:, None] + torch.arange(_BLOCK, device=first.device)
    firsts, lasts = first[blocks.clamp(max=queries - 1)], last[blocks.clamp(max=queries - 1)]
    lasts = torch.where(firsts <= lasts, lasts, -1)
    starts = _block_starts(keys, first.device)
    ends = starts + (_BLOCK - 1)
    nonempty = (firsts.amin(-1, keepdim=True) <= ends) & (starts <= lasts.amax(-1, keepdim=True))
    full = (firsts.amax(-1, keepdim=True) <= starts) & (ends <= lasts.amin(-1, keepdim=True))
    kv_blocks = *_count_and_indices(nonempty & ~full), *_count_and_indices(full)
    return BlockMask.from_kv_blocks(*kv_blocks, _BLOCK, mask_mod, (queries, keys))


def _block_starts(tokens: int, device: torch.device) -> Tensor:
    return torch.arange((tokens + _BLOCK - 1) // _BLOCK, device=device) * _BLOCK


def _count_and_indices(selected: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how many key blocks are selected for each query block, and all indices with the selected ones first."""
    flags = selected[None, None].int()
    return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()


def _attend_rows(
    inputs: Sequence[Tensor], first: Tensor, last: Tensor, params: AttentionParams
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp for query, key and value."""
    rows, length = inputs[0].shape[:2]
    tensors = [pad(t.flatten(0, 1), (0, 0, 0, 0, 0, _EXTRA_TOKENS)).contiguous() for t in inputs]
    # Scattered, since torch 2.11 would inline a `pad` into the kernel's mask, and fail. The extra tokens see no key.
    places = (torch.arange(rows * length, device=first.device),)
    for bound, fill in ((first, 0), (last, -1)):
        tensors.append(bound.new_full((rows * length + _EXTRA_TOKENS,), fill).index_put_(places, bound))
    run: Callable[..., Any] = _attend_sequence if torch.compiler.is_compiling() else _run_compiled
    out, lse = (t[: rows * length].unflatten(0, (rows, length)) for t in run(*tensors, params.scale, params.softcap))
    return out, lse


def _run_compiled(*arguments: Any) -> Any:
    for tensor in arguments[:-2]:
        compat.mark_dynamic(tensor, 0)
    with compat.patch_recompile_limit(_RECOMPILE_LIMIT):
        return _compiled()(*arguments)


@cache
def _compiled() -> Callable[..., Any]:
    compat.prefer_oldest_graph()  # a recomputed block must run the same graph again
    # Without `deterministic`, Inductor would choose the order of a sum by timing its kernels.
    return torch.compile(_attend_sequence, dynamic=False, options={"deterministic": True})


def _attend_sequence(
    query: Tensor, key: Tensor, value: Tensor, first: Tensor, last: Tensor, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    def score_mod(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    options: dict[str, Any] = {"BACKEND": "TRITON"}
    if query.shape[-1] > 128 and _has_little_shared_memory(query.device):
        options |= _SMALL_TILES
    mask = block_mask(first, last, key.shape[0])
    query, key, value = (t.transpose(0, 1)[None] for t in (query, key, value))
    run: Any = flex_attention
    out, aux = run(query, key, value, score_mod, mask, scale, True, kernel_options=options, return_aux=_LSE)
    return out[0].transpose(0, 1).contiguous(), aux.lse[0].T


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_little_shared_memory(device: torch.device) -> bool:
    properties: Any = torch.cuda.get_device_properties(device)
    return bool(properties.shared_memory_per_block_optin < _SHARED_MEMORY)
