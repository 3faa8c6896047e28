"""Cuts a micro-batch into slices, each of which the model takes for a short micro-batch of its own.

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
from fullpipe.features.prefixes.balance import SlicedBalanceLoss
from fullpipe.features.prefixes.carry import Slice, SlicedBlock
from fullpipe.features.prefixes.cost import Array, TokenCosts
from fullpipe.limits import MIN_SLICE_TOKENS

# [rows, length] arrays: the model's inputs, each token's target, and the columns where its document starts and stops.
_TokenTable = dict[str, Array]


class HostMicrobatch(NamedTuple):
    """A micro-batch or a slice of one, while its tensors are still on the host."""

    inputs: dict[str, Any]
    weight: float  # the denominator of its mean loss
    lengths: Lengths | None = None  # of its documents, if fullpipe's attention runs it
    slice: Slice | None = None


class SlicingMethod(NamedTuple):
    """The adjustments that one kind of model needs to be sliced exactly."""

    recurrent: bool = False  # whether its blocks carry a recurrent state
    counts_positions: bool = False  # whether, without position_ids, padding takes no position


@dataclass(frozen=True)
class Slicer:
    """A function that cuts a micro-batch along the sequence into `count` slices of about equal cost."""

    count: int
    costs: TokenCosts
    finder: DocumentFinder
    method: SlicingMethod
    has_balance_loss: bool = False  # such a loss needs a mask to tell it what is padding

    def __call__(self, microbatch: dict[str, Any]) -> list[HostMicrobatch]:
        inputs, lengths = self.finder.find(microbatch)
        assert lengths is not None
        with_mask = self.has_balance_loss or inputs.get("attention_mask") is not None
        table = self._token_table(inputs, lengths)
        earliest_cut = int(table["attention_mask"].any(0).argmax()) + 1
        table = _pad_to(table, max(earliest_cut, MIN_SLICE_TOKENS) + MIN_SLICE_TOKENS * (self.count - 1))
        keys_seen = np.where(table["attention_mask"], np.arange(table["start"].shape[1]) - table["start"] + 1, 0)
        bounds = self.costs.slice_bounds(keys_seen, table["targets"] != IGNORE_INDEX, self.count, earliest_cut)
        latest: dict[int, SlicedBlock] = {}
        balance = SlicedBalanceLoss() if self.has_balance_loss else None
        parts = []
        for start, stop in pairwise(bounds):
            part = {name: column[:, start:stop].copy() for name, column in table.items()}
            first_tokens = np.stack([part[name][:, 0] for name in ("start", "stop", "attention_mask")], 1).tolist()
            slice = Slice(
                columns=range(start, stop),
                documents=tuple(range(begin, end) if is_token else range(0) for begin, end, is_token in first_tokens),
                last=stop == bounds[-1],
                recurrent=self.method.recurrent,
                latest=latest,
                balance=balance,
            )
            num_labels = int((part["targets"] != IGNORE_INDEX).sum())
            if not num_labels:  # a mean over nothing is NaN, even at a weight of 0, so it gets a dummy label
                part["targets"][0, 0] = table["targets"].max()
            part_inputs = self._model_inputs(part, table["position_ids"].max(), with_mask)
            parts.append(HostMicrobatch(part_inputs, num_labels, self._document_lengths(part), slice))
        return parts

    def _token_table(self, inputs: dict[str, Any], lengths: Lengths) -> _TokenTable:
        columns = host_columns(inputs)
        assert columns is not None
        ids, sizes = columns["input_ids"], np.abs(lengths)

        def per_token(per_document: Array) -> Array:
            return np.repeat(per_document, sizes).reshape(ids.shape)

        start = per_token((sizes.cumsum() - sizes) % ids.shape[1])
        is_token = per_token(np.array(lengths) > 0)
        takes_position = is_token if self.method.counts_positions else np.ones(ids.shape, bool)
        return {
            "input_ids": ids,
            "position_ids": columns.get("position_ids", np.maximum(takes_position.cumsum(1) - 1, 0)),
            "attention_mask": is_token.astype(np.int64),
            "targets": columns.get("shift_labels", self.finder.targets(columns["labels"])),
            "start": start,
            "stop": start + per_token(sizes),
        }

    def _document_lengths(self, part: _TokenTable) -> Lengths:
        """Returns the lengths of the documents within a slice, counting the padding token that ends each row."""
        lengths: list[int] = []
        for starts, is_token in zip(part["start"], part["attention_mask"], strict=True):
            _, firsts, sizes = np.unique(starts, return_index=True, return_counts=True)
            lengths += np.where(is_token[firsts], sizes, -sizes).tolist()
            if not self.method.recurrent:
                lengths.append(-1)
        return tuple(lengths)

    def _model_inputs(self, part: _TokenTable, max_position: int, with_mask: bool) -> dict[str, Any]:
        targets, shifts = part["targets"], self.finder.shifts_labels
        names = ["input_ids", "position_ids", *["attention_mask"] * with_mask]
        labels = np.insert(targets, 0 if shifts else targets.shape[1], IGNORE_INDEX, 1)
        if self.method.recurrent:
            inputs = {name: part[name] for name in names} | {"labels": labels[:, :-1]}
            inputs |= {"shift_labels": targets} if shifts else {}
        else:
            padding = {"input_ids": part["input_ids"][:, -1], "position_ids": max_position, "attention_mask": 0}
            inputs = {name: np.insert(part[name], targets.shape[1], padding[name], 1) for name in names}
            inputs["labels"] = labels
        return {name: torch.from_numpy(np.ascontiguousarray(column)) for name, column in inputs.items()}


def _pad_to(table: _TokenTable, length: int) -> _TokenTable:
    """Pads the rows on the right to at least `length` tokens, so that every slice gets some."""
    current = table["start"].shape[1]
    if current >= length:
        return table
    fill = {"attention_mask": 0, "targets": IGNORE_INDEX, "start": current, "stop": length}
    widths = (0, 0), (0, length - current)
    return {
        name: np.pad(column, widths, constant_values=fill[name]) if name in fill else np.pad(column, widths, "edge")
        for name, column in table.items()
    }
