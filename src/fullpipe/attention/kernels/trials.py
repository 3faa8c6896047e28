"""Compares an attention kernel's output and gradients with those of plain matmuls in higher precision."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fullpipe.attention.kernels import dispatch, flex, tiles
from fullpipe.attention.kernels.arguments import AttentionParams, AttentionSpec, Documents
from fullpipe.attention.kernels.base import FusedKernel
from fullpipe.attention.kernels.cudnn import LENGTH_MULTIPLE
from fullpipe.kernel_guard import assert_matches

# Scores this spread out reach a soft cap of 50, and give single keys enough weight that a wrong mask shows.
_SCORE_STD = 4.0
# No block of the plain path has a single query: torch gives that matmul to Triton, which may lack its C compiler.
_PACKED_ROWS = (290, 2, 77, -21), (-2, 130, 258)
_SHORT_WINDOW = 5  # one key too many would not show in a window of thousands
_LONGEST_WINDOW = 8192  # that a trial's document outgrows
_RESULTS = ("the output", "the query's gradient", "the key's gradient", "the value's gradient", "the log-sum-exp")

_Rows = Sequence[Sequence[int]]  # the lengths of each row's documents


def try_kernel(device: torch.device, kernel: FusedKernel, spec: AttentionSpec) -> None:
    whole_rows = [(((LENGTH_MULTIPLE,),), None)]
    for rows, window in _cases(spec) if kernel.takes(0) else whole_rows:
        documents, params = _documents(rows, device), _params(spec, window)
        grad, *inputs = _random_tensors(spec, len(rows), len(documents.table) // len(rows), device)
        with _deterministic_if(spec.deterministic):
            actual = _run(kernel, grad, inputs, documents, params)
            if spec.deterministic:
                for name, first, second in zip(
                    _RESULTS, actual, _run(kernel, grad, inputs, documents, params), strict=True
                ):
                    assert_matches(f"in a second run, {name}", second, first, 0.0)
        _compare(actual, _run(None, _widen(grad), list(map(_widen, inputs)), documents, params), spec)
    if spec.sliced:
        _try_rectangle(device, kernel, spec)


def try_flex(device: torch.device, spec: AttentionSpec) -> None:
    for rows, window in _cases(spec):
        documents, params = _documents(rows, device), _params(spec, window)
        grad, *inputs = _random_tensors(spec, len(rows), len(documents.table) // len(rows), device)
        expected = _run(None, _widen(grad), list(map(_widen, inputs)), documents, params)
        query, key, value = (t.requires_grad_() for t in inputs)
        out = flex.attend(query, key, value, documents, params)
        _compare([out, *torch.autograd.grad(out, inputs, grad)], expected, spec)


@torch.no_grad()
def _try_rectangle(device: torch.device, kernel: FusedKernel, spec: AttentionSpec) -> None:
    """Tries the tile in which a slice's queries see all keys of an earlier slice."""
    queries, keys = 130, 333
    grad, query, key, value = _random_tensors(spec, 1, keys, device)
    grad, query, params = grad[:, :queries], query[:, :queries], _params(spec, None)
    out, lse = kernel.forward_tile(query, key, value, params, causal=False)
    actual = out, *kernel.backward_tile((grad, query, key, value, out, lse), params, causal=False), lse
    grad, query, key, value = map(_widen, (grad, query, key, value))
    out, lse = tiles.block_forward(query, key, value, params, None, gap=queries)
    grads = tiles.block_backward((grad, query, key, value, out, lse), params, None, gap=queries)
    _compare(actual, (out, *grads, lse), spec)


def _cases(spec: AttentionSpec) -> list[tuple[_Rows, int | None]]:
    """Returns the rows and the window of each comparison."""
    if not spec.window:
        return [(_PACKED_ROWS, None)]
    outgrown = spec.window + spec.window % 2 if spec.window <= _LONGEST_WINDOW else 0
    return [(_PACKED_ROWS, _SHORT_WINDOW), (((outgrown + 200, 99, -1),), spec.window)]


def _documents(rows: _Rows, device: torch.device) -> Documents:
    return Documents.from_lengths(tuple(length for row in rows for length in row), device)


def _params(spec: AttentionSpec, window: int | None) -> AttentionParams:
    return AttentionParams(_SCORE_STD * spec.head_dim**-0.5, window, spec.softcap, 0.0)


def _random_tensors(spec: AttentionSpec, rows: int, length: int, device: torch.device) -> list[Tensor]:
    """Returns the output's gradient, query, key and value."""
    heads = spec.heads, spec.heads, spec.kv_heads, spec.kv_heads
    widths = spec.value_dim, spec.head_dim, spec.head_dim, spec.value_dim
    return [
        torch.randn(rows, length, *size, dtype=spec.dtype, device=device) for size in zip(heads, widths, strict=True)
    ]


def _widen(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.dtype == torch.float32 else tensor.float()


@torch.no_grad()
def _run(
    kernel: FusedKernel | None, grad: Tensor, inputs: Sequence[Tensor], documents: Documents, params: AttentionParams
) -> list[Tensor]:
    """Returns the results in the order of `_RESULTS`."""
    query, key, value = inputs
    out, lse, *rng = dispatch.forward(kernel, inputs, documents, params)
    grads = dispatch.backward(kernel, (grad, query, key, value, out, lse), documents, params, *rng)
    is_padding = documents.starts.view(*lse.shape[:2], 1) == len(documents.starts)
    return [out, *grads, lse.masked_fill(is_padding, 0)]


def _compare(actual: Sequence[Tensor], expected: Sequence[Tensor], spec: AttentionSpec) -> None:
    # A 16-bit kernel rounds its weights and each result. One in fp32 may multiply in three steps of tf32.
    tolerance = 2e-2 if spec.is_16_bit else 1e-4
    for name, found, wanted in zip(_RESULTS, actual, expected, strict=False):
        assert_matches(name, found, wanted, tolerance)


@contextmanager
def _deterministic_if(wanted: bool) -> Iterator[None]:
    """Turns torch's deterministic algorithms on for a `with` block, if wanted. A child process starts without them."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    if not wanted:
        yield
        return
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
