"""Where no tiny copy of a model runs, ask the loaded model itself whether it has the next-token loss."""

import torch
from torch.nn.functional import pad

from fullpipe.data.isolation import NOT_CAUSAL_MESSAGE, OTHER_LOSS_MESSAGE, Isolation
from fullpipe.errors import FullpipeError
from fullpipe.pipeline import Pipeline
from fullpipe.runtime.formats import IGNORE_INDEX

_LENGTH = 8
_TOLERANCE = 0.02  # in nats, which leaves room for the rounding of bf16


def verify_next_token_loss(found: Isolation, pipe: Pipeline) -> Isolation:
    """Collective. Refuses a model whose tokens see later ones, and finds out whether its loss shifts the labels."""
    if found.checked:
        return found
    ids = torch.arange(10, 10 + _LENGTH)[None]
    other_ending = ids + (torch.arange(_LENGTH) >= _LENGTH // 2) * _LENGTH
    first, second = (pipe.log_probs({"input_ids": row, "labels": ids}).cpu() for row in (ids, other_ending))
    if (first - second)[:, : _LENGTH // 2 + 1].abs().max() > _TOLERANCE:
        raise FullpipeError(NOT_CAUSAL_MESSAGE.format(pipe.config.model_type))
    expected = -float(first.sum()) / (_LENGTH - 1)
    candidates = {True: ids, False: pad(ids[:, 1:], (0, 1), value=IGNORE_INDEX)}
    losses = {
        shifts: float(pipe.eval_step({"input_ids": ids, "labels": labels})) for shifts, labels in candidates.items()
    }
    shifts = min(losses, key=lambda shifts: abs(losses[shifts] - expected))
    if abs(losses[shifts] - expected) > _TOLERANCE * max(1, expected):
        raise FullpipeError(OTHER_LOSS_MESSAGE.format(pipe.config.model_type))
    return Isolation(found.rows, shifts_labels=shifts)
