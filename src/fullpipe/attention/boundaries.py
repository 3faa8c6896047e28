"""Where a micro-batch's documents begin and end, worked out on the host.

    attention_mask   1 1 1 0 0      position_ids   0 1 2 0 1
                     0 1 1 1 1                     0 1 2 3 4
    lengths          3 -2 -1 4      lengths        3 2 5

A negative length is padding. As in transformers, positions mark documents only where there is no mask.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

IGNORE_INDEX = -100
TOKEN_COLUMNS = frozenset({"input_ids", "labels", "shift_labels", "attention_mask", "position_ids"})
_WORTH_REPACKING = 0.75  # of the tokens, at most, are needed

Lengths = tuple[int, ...]
_Array = NDArray[Any]


@dataclass(frozen=True)
class DocumentFinder:
    """What is exact for one model and its loss."""

    shifts_labels: bool
    skips_padding: bool = True  # the loss does not read what padding computes
    repacks: bool = True  # nor tokens that no label depends on, nor where in the micro-batch a document lies

    def find(self, inputs: dict[str, Any]) -> tuple[dict[str, Any], Lengths | None]:
        """Inputs with the same loss, and their documents' lengths. None if it takes a mask to say who sees whom."""
        if (columns := host_columns(inputs)) is None:
            return inputs, None
        ids, mask = columns["input_ids"], columns.get("attention_mask")
        positions = columns.get("position_ids", np.broadcast_to(np.arange(ids.shape[1]), ids.shape))
        real = np.ones(ids.shape, bool) if mask is None else mask == 1
        starts = np.ones(ids.shape, bool)
        starts[:, 1:] = np.diff(positions) != 1 if mask is None else real[:, 1:] != real[:, :-1]
        targets = self.targets(columns["labels"])
        scored = (targets != IGNORE_INDEX) | (columns.get("shift_labels", targets) != IGNORE_INDEX)
        if mask is not None and not real.all():
            has_holes = ((starts & real).sum(1) > 1).any()
            if not self.skips_padding or has_holes or mask[~real].any() or scored[~real].any():
                return inputs, None
        firsts = np.flatnonzero(starts)
        if self.repacks and "shift_labels" not in columns:
            # A document is needed up to the last token whose logits are scored.
            ends = np.maximum.reduceat(np.where(scored.ravel(), np.arange(1, ids.size + 1), 0), firsts)
            needed = np.maximum(ends - firsts, 0)
            if 0 < needed.sum() < _WORTH_REPACKING * ids.size:
                kept = np.arange(ids.size) < ends[starts.cumsum() - 1]
                return self._one_row(ids, positions, targets, kept), (*needed[needed > 0].tolist(), -1)
        lengths = np.diff(firsts, append=ids.size)
        return inputs, tuple(np.where(real.ravel()[firsts], lengths, -lengths).tolist())

    def targets(self, labels: _Array) -> _Array:
        """The label that each token's logits are scored against."""
        return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE_INDEX) if self.shifts_labels else labels

    def _one_row(self, ids: _Array, positions: _Array, targets: _Array, kept: _Array) -> dict[str, Any]:
        """The kept tokens, and one of padding.

        That one makes room for the last label, and has the largest position, which some rotary scalings follow.
        """
        ids, targets = ids.ravel()[kept], targets.ravel()[kept]
        row = {
            "input_ids": np.append(ids, ids[-1]),
            "position_ids": np.append(positions.ravel()[kept], positions.max()),
            "labels": np.insert(targets, 0 if self.shifts_labels else len(targets), IGNORE_INDEX),
        }
        return {name: torch.from_numpy(column)[None] for name, column in row.items()}


def host_columns(inputs: Mapping[str, Any]) -> dict[str, _Array] | None:
    """Each as [rows, length]. None if there is one of another name or shape, which may bear on the mask."""
    (rows, length), columns = inputs["input_ids"].shape, {}
    for name, value in inputs.items():
        if value is None:
            continue
        shapes = [(rows, length), (1, length)] if name == "position_ids" else [(rows, length)]
        if name not in TOKEN_COLUMNS or not isinstance(value, Tensor) or value.shape not in shapes or not value.numel():
            return None
        host = value.detach().cpu()
        columns[name] = np.broadcast_to((host.float() if host.is_floating_point() else host).numpy(), (rows, length))
    return columns
