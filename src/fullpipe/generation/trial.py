"""Try a stage with the cache against the same stage without, so that no model is wrong in silence.

Three rows of different lengths are read, one of them in two chunks, and then decode together. Every output must be that
of the model's plain forward over the row alone. The rounding of bf16 hides all but gross faults, so a model that
computes in it is also tried as a tiny copy in fp32.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fullpipe.errors import FullpipeError, one_line
from fullpipe.generation.cache.padded import States
from fullpipe.generation.cache.store import Store
from fullpipe.generation.model import Model
from fullpipe.generation.parts import parts_of
from fullpipe.generation.turn import Row, Turn
from fullpipe.models.guard import on_tiny_copy
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tiny import NoTinyCopyError
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.section import Section

_LENGTH, _ROWS = 8, 3  # each row has one page
# For each turn its rows, as (key, start, stop).
_CHUNKS, _WHOLE = [[(0, 0, 4)], [(0, 4, 6), (1, 0, 1), (2, 0, 3)]], [[(0, 0, 6), (1, 0, 1), (2, 0, 3)]]
_DECODING = [[(0, 6, 7), (1, 1, 2), (2, 3, 4)], [(1, 2, 3), (2, 4, 5), (0, 7, 8)]]
_TOLERANCE, _ROUGH_TOLERANCE = 3e-4, 0.1


def try_stage(model: Model, cut: LanguageModelCut, first: bool, rough: bool) -> None:
    """`rough` says that the model computes in less than fp32."""
    _check(model, _error_size(model, cut, first, rough), _ROUGH_TOLERANCE if rough else _TOLERANCE)
    if rough and first:
        with suppress(NoTinyCopyError):
            error_size = on_tiny_copy(model.config, _error_of_tiny_copy, model.packs, model.needs.whole_prompts)
            _check(model, error_size, _TOLERANCE)


def _check(model: Model, error_size: float, tolerance: float) -> None:
    if not error_size <= tolerance:
        raise model.refusal(f"with a cache and padded rows its results differ from its plain ones by {error_size:.2g}")


def _error_of_tiny_copy(tiny_copy: Any, packs: bool, whole_prompts: bool) -> float:
    """Run as one stage, in the same way as the model itself."""
    device, structure = torch.device("cpu"), MetaModel(tiny_copy.eval(), None).structure
    model = Model(tiny_copy, device)
    model.packs, model.needs = packs, model.needs._replace(whole_prompts=whole_prompts)
    section = Section(
        range(structure.blocks), first=True, last=True, device=device, recomputed=frozenset(), loss_fn=None
    )
    with torch.no_grad():
        return _error_size(model, LanguageModelCut(tiny_copy, section, structure), first=True, rough=False)


def _error_size(model: Model, cut: LanguageModelCut, first: bool, rough: bool) -> float:
    generator, device = torch.Generator().manual_seed(0), model.device
    low = min(model.vocabulary // 2, 1000)  # away from both ends, where special tokens are
    ids = torch.randint(low, low + (low + 1) // 2, (_ROWS, _LENGTH), generator=generator)
    shape, dtype = cut.hidden_spec(_ROWS, _LENGTH, output=False)
    # Small, so that what the blocks add stands out.
    hidden = None if first else (0.05 * torch.randn(shape, generator=generator)).to(device, dtype)
    try:
        expected = [_plain(cut, ids[[key]].to(device), None if first else hidden[[key]]) for key in range(_ROWS)]  # type: ignore[index]
        errors = _errors(model, cut, ids, hidden, expected)
    except Exception as error:
        reason = error if isinstance(error, FullpipeError) else f"{type(error).__name__}: {one_line(error)}"
        raise model.refusal(f"it fails on a cache in pages ({reason})") from error
    if not all(row.isfinite().all() for row in expected):
        raise FullpipeError(f"this {model.name} model gives NaN or infinity; load weights that have not diverged.")
    # In bf16 a router may well choose another expert for a token or two.
    return float(errors.quantile(0.75) if rough else errors.max())


def _plain(cut: LanguageModelCut, ids: Tensor, hidden: Tensor | None) -> Tensor:
    arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    output: Tensor = cut.infer(hidden, arguments)
    return output[0].float()


def _errors(model: Model, cut: LanguageModelCut, ids: Tensor, hidden: Tensor | None, expected: list[Tensor]) -> Tensor:
    """The relative error of each token."""
    store, states, kinds, errors = Store(_ROWS), States(), len(model.needs.windows), []
    for spans in (*(_WHOLE if model.needs.whole_prompts else _CHUNKS), *_DECODING):
        rows = [
            Row(key, start, tuple(ids[key, start:stop].tolist()), None, 0, ((key,),) * kinds, key)
            for key, start, stop in spans
        ]
        turn = Turn(tuple(row._replace(targets=row.tokens) for row in rows), (_ROWS,) * kinds)  # for all their logits
        wanted, done = torch.cat([expected[key][start:stop] for key, start, stop in spans]).flatten(1), 0
        given = None if hidden is None else torch.cat([hidden[key, start:stop] for key, start, stop in spans])
        for part in parts_of(model, store, states, turn):
            own = slice(done, done := done + part.shape[0] * part.shape[1])
            output = part.run(cut, None if given is None else given[own].unflatten(0, part.shape).clone())
            difference = output.reshape(wanted[own].shape) - wanted[own]
            errors.append(difference.norm(dim=1) / wanted[own].norm(dim=1).clamp(min=1e-30))
    return torch.cat(errors)
