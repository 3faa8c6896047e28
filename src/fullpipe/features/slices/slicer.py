"""From a micro-batch to its slices, each of which the model takes for a short micro-batch of its own.

    input_ids      a b c | d e        a b c c    d e e
    position_ids   0 1 2 | 3 4        0 1 2 4    3 4 4
    labels         a b c | d e        - b c d    - e -

Each ends in a token of padding. That makes room for the next slice's first label, and has the largest position, which
some rotary scalings follow. It would get into a recurrent state, so a model with one is given `shift_labels` instead.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from fullpipe.attention.boundaries import IGNORE_INDEX, DocumentFinder, Lengths, host_columns
from fullpipe.features.slices.balance import BalancedSlice, SlicedBalanceLoss
from fullpipe.features.slices.carry import Link, Slice
from fullpipe.features.slices.cost import Array, TokenCosts
from fullpipe.limits import MIN_SLICE_TOKENS


class HostMicrobatch(NamedTuple):
    """A micro-batch or a slice, on the host."""

    inputs: dict[str, Any]
    weight: float  # the denominator of its mean loss
    lengths: Lengths | None = None  # of its documents, if fullpipe's attention runs it
    slice: Slice | None = None


class SlicingMethod(NamedTuple):
    """What it takes to slice one kind of model."""

    recurrent: bool = False
    counts_positions: bool = False  # whether, without position_ids, padding takes no position


@dataclass(frozen=True)
class Slicer:
    count: int
    effort: TokenCosts
    finder: DocumentFinder
    method: SlicingMethod
    has_balance_loss: bool = False  # whether the model has a balance loss, which needs to be told what is padding

    def __call__(self, part: dict[str, Any]) -> list[HostMicrobatch]:
        inputs, lengths = self.finder.find(part)
        assert lengths is not None
        masked = self.has_balance_loss or inputs.get("attention_mask") is not None
        rows = self._rows(inputs, lengths)
        real = rows["attention_mask"] == 1
        first = int(real.any(0).argmax()) + 1
        rows = _widened(rows, max(first, MIN_SLICE_TOKENS) + MIN_SLICE_TOKENS * (self.count - 1))
        seen = np.where(rows["attention_mask"], np.arange(rows["start"].shape[1]) - rows["start"] + 1, 0)
        cuts = self.effort.slice_bounds(seen, rows["targets"] != IGNORE_INDEX, self.count, first)
        latest: dict[int, Link] = {}
        balance = SlicedBalanceLoss()
        pieces = []
        for start, stop in pairwise(cuts):
            own = {name: column[:, start:stop].copy() for name, column in rows.items()}
            spans = zip(
                own["start"][:, 0].tolist(), own["stop"][:, 0].tolist(), own["attention_mask"][:, 0], strict=True
            )
            documents = tuple(range(begin, end) if real else range(0) for begin, end, real in spans)
            facts = range(start, stop), documents, stop == cuts[-1], self.method.recurrent, latest
            slice = BalancedSlice(*facts, balance) if self.has_balance_loss else Slice(*facts)
            weight, own_lengths = int((own["targets"] != IGNORE_INDEX).sum()), self._lengths(own)
            # A mean over nothing is NaN, even at a weight of 0.
            own["targets"][0, 0] = own["targets"][0, 0] if weight else rows["targets"].max()
            pieces.append(
                HostMicrobatch(self._inputs(own, rows["position_ids"].max(), masked), weight, own_lengths, slice)
            )
        return pieces

    def _rows(self, inputs: dict[str, Any], lengths: Lengths) -> dict[str, Array]:
        """For each token: what the model takes, its target, and the columns where its document starts and stops."""
        given = host_columns(inputs)
        assert given is not None
        ids, sizes = given["input_ids"], np.abs(lengths)
        start, size, real = (
            np.repeat(values, sizes).reshape(ids.shape)
            for values in ((sizes.cumsum() - sizes) % ids.shape[1], sizes, np.array(lengths) > 0)
        )
        counted = real if self.method.counts_positions else np.ones(ids.shape, bool)
        return {
            "input_ids": ids,
            "position_ids": given.get("position_ids", np.maximum(counted.cumsum(1) - 1, 0)),
            "attention_mask": real.astype(np.int64),
            "targets": given.get("shift_labels", self.finder.targets(given["labels"])),
            "start": start,
            "stop": start + size,
        }

    def _lengths(self, own: dict[str, Array]) -> Lengths:
        lengths: list[int] = []
        for starts, real in zip(own["start"], own["attention_mask"], strict=True):
            _, firsts, sizes = np.unique(starts, return_index=True, return_counts=True)
            lengths += [*np.where(real[firsts], sizes, -sizes).tolist(), *[-1] * (not self.method.recurrent)]
        return tuple(lengths)

    def _inputs(self, own: dict[str, Array], largest: int, masked: bool) -> dict[str, Any]:
        targets, shifts = own["targets"], self.finder.shifts_labels
        names = ["input_ids", "position_ids", *["attention_mask"] * masked]
        labels = np.insert(targets, 0 if shifts else targets.shape[1], IGNORE_INDEX, 1)
        if self.method.recurrent:
            inputs = {name: own[name] for name in names} | {"labels": labels[:, :-1]}
            inputs |= {"shift_labels": targets} if shifts else {}
        else:
            last = {"input_ids": own["input_ids"][:, -1], "position_ids": largest, "attention_mask": 0}
            inputs = {name: np.insert(own[name], targets.shape[1], last[name], 1) for name in names} | {
                "labels": labels
            }
        return {name: torch.from_numpy(np.ascontiguousarray(column)) for name, column in inputs.items()}


def _widened(rows: dict[str, Array], length: int) -> dict[str, Array]:
    """With padding at the end, if there are too few tokens to go round."""
    have = rows["start"].shape[1]
    if have >= length:
        return rows
    fill, more = (
        {"attention_mask": 0, "targets": IGNORE_INDEX, "start": have, "stop": length},
        ((0, 0), (0, length - have)),
    )
    return {
        name: np.pad(column, more, constant_values=fill[name]) if name in fill else np.pad(column, more, "edge")
        for name, column in rows.items()
    }
