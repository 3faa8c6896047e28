"""Finds where a micro-batch's documents begin and end, on the host.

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
REPACK_THRESHOLD = 0.95  # a micro-batch is repacked if the loss needs less than this fraction of its tokens

Lengths = tuple[int, ...]
_Array = NDArray[Any]


@dataclass(frozen=True)
class DocumentFinder:
    """Finds a micro-batch's document lengths, with only those shortcuts that are exact for one model and its loss."""

    shifts_labels: bool
    skips_padding: bool = True  # the loss does not read the outputs at padding tokens
    repacks: bool = True  # nor tokens that no label depends on, nor where in the micro-batch a document lies

    def find(self, inputs: dict[str, Any]) -> tuple[dict[str, Any], Lengths | None]:
        """Returns the inputs, perhaps repacked, and their document lengths, which are None if a mask is needed."""
        columns = host_columns(inputs)
        if columns is None:
            return inputs, None
        ids, mask = columns["input_ids"], columns.get("attention_mask")
        positions = columns.get("position_ids", np.broadcast_to(np.arange(ids.shape[1]), ids.shape))
        is_token = np.ones(ids.shape, bool) if mask is None else mask == 1
        is_start = np.ones(ids.shape, bool)
        is_start[:, 1:] = np.diff(positions) != 1 if mask is None else is_token[:, 1:] != is_token[:, :-1]
        targets = self.targets(columns["labels"])
        has_target = (targets != IGNORE_INDEX) | (columns.get("shift_labels", targets) != IGNORE_INDEX)
        if mask is not None and not is_token.all():
            has_holes = ((is_start & is_token).sum(1) > 1).any()
            if not self.skips_padding or has_holes or mask[~is_token].any() or has_target[~is_token].any():
                return inputs, None
        starts = np.flatnonzero(is_start)
        if self.repacks and "shift_labels" not in columns:
            # A document is needed up to its last token that has a target.
            ends = np.maximum.reduceat(np.where(has_target.ravel(), np.arange(1, ids.size + 1), 0), starts)
            needed = np.maximum(ends - starts, 0)
            if 0 < needed.sum() < REPACK_THRESHOLD * ids.size:
                kept = np.arange(ids.size) < ends[is_start.cumsum() - 1]
                return self._repack(ids, positions, targets, kept), (*needed[needed > 0].tolist(), -1)
        lengths = np.diff(starts, append=ids.size)
        return inputs, tuple(np.where(is_token.ravel()[starts], lengths, -lengths).tolist())

    def targets(self, labels: _Array) -> _Array:
        """Returns the label that each token's logits are scored against."""
        return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE_INDEX) if self.shifts_labels else labels

    def _repack(self, ids: _Array, positions: _Array, targets: _Array, kept: _Array) -> dict[str, Any]:
        """Packs the kept tokens into one row that ends in a padding token.

        The padding makes room for the last label, and has the largest position, which some rotary scalings follow.
        """
        ids, targets = ids.ravel()[kept], targets.ravel()[kept]
        row = {
            "input_ids": np.append(ids, ids[-1]),
            "position_ids": np.append(positions.ravel()[kept], positions.max()),
            "labels": np.insert(targets, 0 if self.shifts_labels else len(targets), IGNORE_INDEX),
        }
        return {name: torch.from_numpy(column)[None] for name, column in row.items()}


def host_columns(inputs: Mapping[str, Any]) -> dict[str, _Array] | None:
    """Returns the inputs as [rows, length] arrays, or None if any has another name or shape and may affect the mask."""
    rows, length = inputs["input_ids"].shape
    columns = {}
    for name, value in inputs.items():
        if value is None:
            continue
        shapes = [(rows, length), (1, length)] if name == "position_ids" else [(rows, length)]
        if name not in TOKEN_COLUMNS or not isinstance(value, Tensor) or value.shape not in shapes or not value.numel():
            return None
        host = value.detach().cpu()
        columns[name] = np.broadcast_to((host.float() if host.is_floating_point() else host).numpy(), (rows, length))
    return columns
