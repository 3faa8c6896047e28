"""The guard that compares a stage with the KV cache against the same stage without, so no model is silently wrong.

Three rows of different lengths are prefilled, one of them in two chunks, and then decode together. Every output must be
that of the model's plain forward over the whole rows. The rounding of bf16 hides all but gross faults, so a model that
computes in it is also checked as a tiny copy in fp32.
"""

from contextlib import closing, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.generation.forward_passes import forward_passes
from fullpipe.generation.graphs import DecodeGraphs
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_info import ModelInfo
from fullpipe.generation.scheduled_batch import ScheduledBatch, ScheduledRow
from fullpipe.models.guard import run_on_tiny_copy
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tiny import NoTinyCopyError
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.stage import StageSpec

_LENGTH, _ROWS = 8, 3  # each row has one block
# Each batch is a list of rows, as (key, start, stop).
_CHUNKED_PREFILL = [[(0, 0, 4)], [(0, 4, 6), (1, 0, 1), (2, 0, 3)]]
_UNCHUNKED_PREFILL = [[(0, 0, 6), (1, 0, 1), (2, 0, 3)]]
_DECODING = [[(0, 6, 7), (1, 1, 2), (2, 3, 4)], [(1, 2, 3), (2, 4, 5), (0, 7, 8)]]
# A size's second step is captured, so only its third shows a replay on other inputs. One row has kernels of its own.
_MORE_DECODING = [_DECODING[0], [(0, 7, 8)], [(1, 2, 3)], [(2, 4, 5)]]
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 3e-4, 0.1


def check_cached_forward(model: ModelInfo, cut: LanguageModelCut, first: bool, low_precision: bool) -> None:
    """Raises FullpipeError unless the stage gives the same outputs with the KV cache as without it."""

    def check(error: float, tolerance: float) -> None:
        if not error <= tolerance:
            reason = f"with a cache and padded rows its results differ from its plain ones by {error:.2g}"
            raise model.unsupported_error(reason)

    check(
        _relative_error(model, cut, first, low_precision, KVCache(_ROWS)),
        _LOW_PRECISION_TOLERANCE if low_precision else _TOLERANCE,
    )
    if low_precision and first:
        with suppress(NoTinyCopyError):
            mode = model.uses_packed_forward, model.cache_spec.unchunked_prefill
            check(run_on_tiny_copy(model.config, _error_of_tiny_copy, *mode), _TOLERANCE)


def find_fast_path_fault(
    model: ModelInfo, cut: LanguageModelCut, first: bool, low_precision: bool, mesh: Mesh | None
) -> str | None:
    """Returns what is wrong with the stage on its fast kernels, and given a mesh in CUDA graphs, or else None."""
    kv_cache, num_blocks = KVCache(_ROWS), [_ROWS] * len(model.cache_spec.windows)
    graphs = DecodeGraphs(mesh, model, kv_cache, num_blocks, _ROWS + 1, 1, warns=False) if mesh else None
    try:
        with closing(graphs) if graphs else nullcontext():
            error = _relative_error(model, cut, first, low_precision, kv_cache, graphs)
    except FullpipeError as refusal:
        return summarize_error(refusal.__cause__ or refusal)
    if graphs and graphs.failure:
        return graphs.failure
    is_close = error <= (_LOW_PRECISION_TOLERANCE if low_precision else _TOLERANCE)
    return None if is_close else f"its results would differ from the plain ones by {error:.2g}"


def _error_of_tiny_copy(tiny_copy: Any, packed: bool, unchunked_prefill: bool) -> float:
    device, structure = torch.device("cpu"), MetaModel(tiny_copy.eval(), None).structure
    model = ModelInfo(tiny_copy, device)
    model.uses_packed_forward = packed
    model.cache_spec = model.cache_spec._replace(unchunked_prefill=unchunked_prefill)
    blocks = range(structure.blocks)
    spec = StageSpec(blocks, first=True, last=True, device=device, recomputed=frozenset(), loss_fn=None)
    with torch.no_grad():
        cut = LanguageModelCut(tiny_copy, spec, structure)
        return _relative_error(model, cut, first=True, low_precision=False, kv_cache=KVCache(_ROWS))


def _relative_error(
    model: ModelInfo,
    cut: LanguageModelCut,
    first: bool,
    low_precision: bool,
    kv_cache: KVCache,
    graphs: DecodeGraphs | None = None,
) -> float:
    """Returns how far the stage's outputs with the KV cache are from those without, on random inputs."""
    generator, device = torch.Generator().manual_seed(0), model.device
    low = min(model.vocab_size // 2, 1000)  # away from both ends, where special tokens are
    ids = torch.randint(low, low + (low + 1) // 2, (_ROWS, _LENGTH), generator=generator)
    shape, dtype = cut.hidden_spec(_ROWS, _LENGTH, output=False)
    # The hidden states are small, so that what the layers add stands out.
    hidden = None if first else (0.05 * torch.randn(shape, generator=generator)).to(device, dtype)
    try:
        rows = ids.to(device)
        arguments = {"input_ids": rows, "attention_mask": torch.ones_like(rows), "use_cache": False}
        expected = list(cut.infer(None if hidden is None else hidden.clone(), arguments).float())
        errors = _token_errors(model, cut, kv_cache, graphs, ids, hidden, expected)
    except Exception as error:
        reason = error if isinstance(error, FullpipeError) else f"{type(error).__name__}: {summarize_error(error)}"
        raise model.unsupported_error(f"it fails on a paged KV cache ({reason})") from error
    return summarize_errors(model, errors, expected, low_precision)


def summarize_errors(model: ModelInfo, errors: Tensor, expected: list[Tensor], low_precision: bool) -> float:
    """Returns one figure for the tokens' errors. It is the only place where this guard reads values from the device."""
    if not all(row.isfinite().all() for row in expected):
        raise FullpipeError(
            f"this {model.model_type} model gives NaN or infinity; load weights that have not diverged."
        )
    # In bf16 a router may well choose another expert for a token or two.
    return float(errors.quantile(0.75) if low_precision else errors.max())


def _token_errors(
    model: ModelInfo,
    cut: LanguageModelCut,
    kv_cache: KVCache,
    graphs: DecodeGraphs | None,
    ids: Tensor,
    hidden: Tensor | None,
    expected: list[Tensor],
) -> Tensor:
    """Prefills and decodes `ids` with a KV cache, and returns each token's relative error against `expected`."""
    num_groups, errors = len(model.cache_spec.windows), []
    prefill = _UNCHUNKED_PREFILL if model.cache_spec.unchunked_prefill else _CHUNKED_PREFILL
    for spans in prefill + _DECODING + (_MORE_DECODING if model.cache_spec.paged else []):
        rows = []
        for key, start, stop in spans:
            tokens, tables = tuple(ids[key, start:stop].tolist()), ((key,),) * num_groups
            # With a logprob target for each token, the last stage returns all logits.
            rows.append(ScheduledRow(key, start, tokens, block_tables=tables, slot=key, logprob_targets=tokens))
        wanted = torch.cat([expected[key][start:stop] for key, start, stop in spans]).flatten(1)
        inputs = None if hidden is None else torch.cat([hidden[key, start:stop] for key, start, stop in spans])
        span = slice(0, 0)
        for forward in forward_passes(model, kv_cache, ScheduledBatch(tuple(rows), (_ROWS,) * num_groups), graphs):
            span = slice(span.stop, span.stop + forward.shape[0] * forward.shape[1])
            output = forward.run(cut, None if inputs is None else inputs[span].unflatten(0, forward.shape).clone())
            difference = output.reshape(wanted[span].shape) - wanted[span]
            errors.append(difference.norm(dim=1) / wanted[span].norm(dim=1).clamp(min=1e-30))
    return torch.cat(errors)
