"""FlashAttention: torch's own version 2, and the packages of versions 2, 3 and 4.

torch can route its flash op to versions 3 and 4 too, but only for the whole process, with no soft cap, and in some
releases with no window. So the packages are called directly.
"""

import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fullpipe.attention.kernels.arguments import AttentionParams, AttentionSpec
from fullpipe.attention.kernels.base import major_capability
from fullpipe.attention.kernels.varlen import VarlenKernel, VarlenLayout
from fullpipe.kernel_guard.environment import package_versions
from fullpipe.models import compat

_MLA_DIMS = (192, 128)  # DeepSeek's head sizes of keys and values, the one unequal pair that versions 3 and 4 all take
_SHORTEST_BOUND = 512  # tokens, more than the largest tile of version 4


class TorchFlash(VarlenKernel):
    """The two ops behind `torch.nn.attention.varlen.varlen_attn`. Called by name, they also take dropout."""

    name = "FlashAttention 2"

    def supports(self, spec: AttentionSpec, device: torch.device) -> bool:
        is_built = torch.backends.cuda.is_flash_attention_available()
        return is_built and _fits_version_2(spec, device) and not spec.softcap and spec.dropout < 1

    def run_forward(
        self, inputs: Sequence[Tensor], layout: VarlenLayout, params: AttentionParams, causal: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        out, lse, rng_state, *_ = compat.flash_attention(
            *inputs, *layout, params.dropout, causal, False, scale=params.scale, **_window(params, causal)
        )
        return out, lse, rng_state

    def run_backward(
        self, inputs: Sequence[Tensor], layout: VarlenLayout, params: AttentionParams, causal: bool, rng_state: Tensor
    ) -> Sequence[Tensor]:
        unused = inputs[-1].new_empty(0)
        grads: Sequence[Tensor] = compat.flash_attention_backward(
            *inputs, *layout, params.dropout, causal, rng_state, unused, scale=params.scale, **_window(params, causal)
        )
        return grads


class Flash2(VarlenKernel):
    """The package `flash-attn`. It has torch's kernels, and also the soft cap that torch leaves out of them."""

    name = "the flash-attn package"

    def supports(self, spec: AttentionSpec, device: torch.device) -> bool:
        is_needed = bool(spec.softcap) and not spec.dropout
        return "flash-attn" in package_versions() and is_needed and _fits_version_2(spec, device)

    def run_forward(
        self, inputs: Sequence[Tensor], layout: VarlenLayout, params: AttentionParams, causal: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        out, lse, *_ = compat.flash_attention_2()(
            *inputs, *layout, dropout_p=0.0, causal=causal, **_scoring(params, causal)
        )
        return out, lse, None

    def run_backward(
        self, inputs: Sequence[Tensor], layout: VarlenLayout, params: AttentionParams, causal: bool, rng_state: Tensor
    ) -> Sequence[Tensor]:
        run, grads = compat.flash_attention_2(backward=True), _empty_grads(inputs)
        options = _scoring(params, causal) | _determinism()
        run(*inputs, *grads, *layout, dropout_p=0.0, causal=causal, alibi_slopes=None, **options)
        return grads


class Flash3(VarlenKernel):
    """The package `flash-attn-3`, through the two ops that it registers with torch."""

    name = "FlashAttention 3"

    def supports(self, spec: AttentionSpec, device: torch.device) -> bool:
        largest = 192 if spec.deterministic else 256
        return "flash-attn-3" in package_versions() and major_capability(device) == 9 and _fits_version_3(spec, largest)

    def run_forward(
        self, inputs: Sequence[Tensor], layout: VarlenLayout, params: AttentionParams, causal: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        import_module("flash_attn_interface")
        options = layout._asdict() | _scoring(params, causal)
        out, lse, *_ = torch.ops.flash_attn_3.fwd(*inputs, is_causal=causal, num_splits=1, **options)
        return out, lse, None

    def run_backward(
        self, inputs: Sequence[Tensor], layout: VarlenLayout, params: AttentionParams, causal: bool, rng_state: Tensor
    ) -> Sequence[Tensor]:
        grads, options = _empty_grads(inputs), layout._asdict() | _scoring(params, causal) | _determinism()
        torch.ops.flash_attn_3.bwd(*inputs, *grads, is_causal=causal, **options)
        return grads


class Flash4(VarlenKernel):
    """The package `flash-attn-4`, which compiles each variant of its kernels at the first call.

    It picks a variant by the number and the lengths of the documents, so it would go on compiling in mid-run. Here it
    is held to the one that it picks for a few documents of uneven lengths.
    """

    name = "FlashAttention 4"

    def supports(self, spec: AttentionSpec, device: torch.device) -> bool:
        if "flash-attn-4" not in package_versions() or not _fits_version_3(spec, 256):
            return False
        fits_blackwell = spec.value_dim <= 128 or spec.head_dim == 256
        return major_capability(device) == 9 or (major_capability(device) in (10, 11) and fits_blackwell)

    def run_forward(
        self, inputs: Sequence[Tensor], layout: VarlenLayout, params: AttentionParams, causal: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        options = self._options(inputs[0], inputs[1], layout, params, causal)
        out, lse, *_ = _version_4()(*inputs, return_lse=True, disable_scheduler_metadata=True, **options)
        return out, lse, None

    def run_backward(
        self, inputs: Sequence[Tensor], layout: VarlenLayout, params: AttentionParams, causal: bool, rng_state: Tensor
    ) -> Sequence[Tensor]:
        grad, query, key, value, out, lse = inputs
        options = self._options(query, key, layout, params, causal) | _determinism()
        grads: Sequence[Tensor] = _version_4(backward=True)(query, key, value, out, grad, lse, **options)
        return grads

    @staticmethod
    def _options(
        query: Tensor, key: Tensor, layout: VarlenLayout, params: AttentionParams, causal: bool
    ) -> dict[str, Any]:
        # Short sequences would get variants of their own. Any upper bound is exact.
        bounds = {"max_seqlen_q": max(len(query), _SHORTEST_BOUND), "max_seqlen_k": max(len(key), _SHORTEST_BOUND)}
        window = {"window_size_left": params.window - 1 if params.window else None, "window_size_right": None}
        return layout._asdict() | _scoring(params, causal) | bounds | window | {"causal": causal}


def _version_4(backward: bool = False) -> Any:
    # Its backward takes no argument for these two choices.
    os.environ.setdefault("FLASH_ATTENTION_BWD_PACK_GQA", "0")
    os.environ.setdefault("FLASH_ATTENTION_BWD_HEAD_LOOP", "0")
    return compat.flash_attention_4(backward)


def _fits_version_2(spec: AttentionSpec, device: torch.device) -> bool:
    size = spec.head_dim
    has_backward = size <= 192 or (size == 256 and not spec.dropout)  # on every card
    return major_capability(device) >= 8 and spec.is_16_bit and size == spec.value_dim and has_backward


def _fits_version_3(spec: AttentionSpec, largest: int) -> bool:
    has_sizes = spec.head_dim == spec.value_dim <= largest or (spec.head_dim, spec.value_dim) == _MLA_DIMS
    return spec.is_16_bit and has_sizes and not spec.dropout


def _window(params: AttentionParams, causal: bool) -> dict[str, Any]:
    """Returns how many keys a query sees on each side of its own, where -1 means all."""
    return {"window_size_left": (params.window or 0) - 1, "window_size_right": 0 if causal else -1}


def _scoring(params: AttentionParams, causal: bool) -> dict[str, Any]:
    return {"softmax_scale": params.scale, "softcap": params.softcap or 0.0} | _window(params, causal)


def _determinism() -> dict[str, Any]:
    return {"deterministic": torch.are_deterministic_algorithms_enabled()}


def _empty_grads(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in inputs[1:4]]
