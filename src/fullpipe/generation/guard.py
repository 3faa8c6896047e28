"""Try a stage with the cache against the same stage without, so that no model is wrong in silence.

Three rows of different lengths are read, one of them in two chunks, and then decode together. Every output must be that
of the model's plain forward over the row alone. The rounding of bf16 hides all but gross faults, so a model that
computes in it is also tried as a tiny copy in fp32.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.generation.forward_passes import forward_passes
from fullpipe.generation.kv_cache.padded import RecurrentStates
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_info import ModelInfo
from fullpipe.generation.scheduled_batch import ScheduledBatch, ScheduledRow
from fullpipe.models.guard import run_on_tiny_copy
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tiny import NoTinyCopyError
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.section import StageSpec

_LENGTH, _ROWS = 8, 3  # each row has one page
# For each turn its rows, as (key, start, stop).
_CHUNKS, _WHOLE = [[(0, 0, 4)], [(0, 4, 6), (1, 0, 1), (2, 0, 3)]], [[(0, 0, 6), (1, 0, 1), (2, 0, 3)]]
_DECODING = [[(0, 6, 7), (1, 1, 2), (2, 3, 4)], [(1, 2, 3), (2, 4, 5), (0, 7, 8)]]
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 3e-4, 0.1


def check_cached_forward(model: ModelInfo, cut: LanguageModelCut, first: bool, rough: bool) -> None:
    """`rough` says that the model computes in less than fp32."""
    _check_tolerance(
        model, _relative_error(model, cut, first, rough), _LOW_PRECISION_TOLERANCE if rough else _TOLERANCE
    )
    if rough and first:
        with suppress(NoTinyCopyError):
            error_size = run_on_tiny_copy(
                model.config, _error_of_tiny_copy, model.uses_packed_forward, model.cache_spec.unchunked_prefill
            )
            _check_tolerance(model, error_size, _TOLERANCE)


def _check_tolerance(model: ModelInfo, error_size: float, tolerance: float) -> None:
    if not error_size <= tolerance:
        raise model.unsupported_error(
            f"with a cache and padded rows its results differ from its plain ones by {error_size:.2g}"
        )


def _error_of_tiny_copy(tiny_copy: Any, packs: bool, whole_prompts: bool) -> float:
    """Run as one stage, in the same way as the model itself."""
    device, structure = torch.device("cpu"), MetaModel(tiny_copy.eval(), None).structure
    model = ModelInfo(tiny_copy, device)
    model.uses_packed_forward, model.cache_spec = packs, model.cache_spec._replace(unchunked_prefill=whole_prompts)
    section = StageSpec(
        range(structure.blocks), first=True, last=True, device=device, recomputed=frozenset(), loss_fn=None
    )
    with torch.no_grad():
        return _relative_error(model, LanguageModelCut(tiny_copy, section, structure), first=True, rough=False)


def _relative_error(model: ModelInfo, cut: LanguageModelCut, first: bool, rough: bool) -> float:
    generator, device = torch.Generator().manual_seed(0), model.device
    low = min(model.vocab_size // 2, 1000)  # away from both ends, where special tokens are
    ids = torch.randint(low, low + (low + 1) // 2, (_ROWS, _LENGTH), generator=generator)
    shape, dtype = cut.hidden_spec(_ROWS, _LENGTH, output=False)
    # Small, so that what the blocks add stands out.
    hidden = None if first else (0.05 * torch.randn(shape, generator=generator)).to(device, dtype)
    try:
        expected = [
            _uncached_forward(cut, ids[[key]].to(device), None if first else hidden[[key]])
            for key in range(_ROWS)  # type: ignore[index]
        ]
        errors = _token_errors(model, cut, ids, hidden, expected)
    except Exception as error:
        reason = error if isinstance(error, FullpipeError) else f"{type(error).__name__}: {summarize_error(error)}"
        raise model.unsupported_error(f"it fails on a cache in pages ({reason})") from error
    if not all(row.isfinite().all() for row in expected):
        raise FullpipeError(
            f"this {model.model_type} model gives NaN or infinity; load weights that have not diverged."
        )
    # In bf16 a router may well choose another expert for a token or two.
    return float(errors.quantile(0.75) if rough else errors.max())


def _uncached_forward(cut: LanguageModelCut, ids: Tensor, hidden: Tensor | None) -> Tensor:
    arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    output: Tensor = cut.infer(hidden, arguments)
    return output[0].float()


def _token_errors(
    model: ModelInfo, cut: LanguageModelCut, ids: Tensor, hidden: Tensor | None, expected: list[Tensor]
) -> Tensor:
    """The relative error of each token."""
    store, states, kinds, errors = KVCache(_ROWS), RecurrentStates(), len(model.cache_spec.windows), []
    for spans in (*(_WHOLE if model.cache_spec.unchunked_prefill else _CHUNKS), *_DECODING):
        rows = [
            ScheduledRow(key, start, tuple(ids[key, start:stop].tolist()), None, 0, ((key,),) * kinds, key)
            for key, start, stop in spans
        ]
        turn = ScheduledBatch(
            tuple(row._replace(logprob_targets=row.tokens) for row in rows), (_ROWS,) * kinds
        )  # for all their logits
        wanted, done = torch.cat([expected[key][start:stop] for key, start, stop in spans]).flatten(1), 0
        given = None if hidden is None else torch.cat([hidden[key, start:stop] for key, start, stop in spans])
        for part in forward_passes(model, store, states, turn):
            own = slice(done, done := done + part.shape[0] * part.shape[1])
            output = part.run(cut, None if given is None else given[own].unflatten(0, part.shape).clone())
            difference = output.reshape(wanted[own].shape) - wanted[own]
            errors.append(difference.norm(dim=1) / wanted[own].norm(dim=1).clamp(min=1e-30))
    return torch.cat(errors)
