"""Cuts a micro-batch along the sequence into slices. A document that is cut becomes a chain of nodes."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fullpipe.attention.boundaries import IGNORE_INDEX, DocumentFinder
from fullpipe.attention.kernels import Span
from fullpipe.features.prefixes.balance import BalanceLoss, BalanceTerms
from fullpipe.features.prefixes.carry import Run, Unit
from fullpipe.features.prefixes.cost import TokenCosts
from fullpipe.features.prefixes.units import (
    CuttingMethod,
    HostMicrobatch,
    Piece,
    TokenTable,
    link_pieces,
    model_inputs,
    read_from,
    token_table,
)
from fullpipe.limits import MIN_SLICE_TOKENS


@dataclass(frozen=True)
class Slicer:
    """A function that cuts a micro-batch along the sequence into `count` slices of about equal cost."""

    count: int
    costs: TokenCosts
    finder: DocumentFinder
    method: CuttingMethod
    has_balance_loss: bool = False

    def __call__(self, microbatch: dict[str, Any]) -> list[HostMicrobatch]:
        inputs, lengths = self.finder.find(microbatch)
        assert lengths is not None
        table = token_table(inputs, lengths, self.finder, self.method)
        earliest_cut = int(table["attention_mask"].any(0).argmax()) + 1
        table = _pad_to(table, max(earliest_cut, MIN_SLICE_TOKENS) + MIN_SLICE_TOKENS * (self.count - 1))
        keys_seen = np.where(table["attention_mask"], np.arange(table["start"].shape[1]) - table["start"] + 1, 0)
        has_target = table["targets"] != IGNORE_INDEX
        bounds = self.costs.slice_bounds(keys_seen, has_target, self.count, earliest_cut)
        last_position = None if self.method.recurrent else table["position_ids"].max()
        balance = BalanceLoss(int(has_target.sum()))
        latest: dict[tuple[int, int], Piece] = {}
        slices: list[HostMicrobatch] = []
        for start, stop in pairwise(bounds):
            unit, part = Unit(self.finder.shifts_labels), {name: own[:, start:stop] for name, own in table.items()}
            lengths = link_pieces(self._pieces(unit, part, start, latest))
            if self.method.recurrent:  # as in the whole rows, the state passes from one document to the next
                previous = slices[-1].unit if slices else None
                unit.runs = [Run(stop - start, read_from(unit, previous), 0) if previous else Run(stop - start)]
                unit.read_runs = {0} if stop < bounds[-1] else set()
            if self.has_balance_loss:
                is_token = np.pad(part["attention_mask"], ((0, 0), (0, int(last_position is not None))))
                unit.balance = BalanceTerms([balance], is_token.reshape(1, -1))
            if inputs.get("attention_mask") is None:
                del part["attention_mask"]
            arguments = model_inputs(part, self.finder.shifts_labels, last_position, table["targets"].max())
            slices.append(HostMicrobatch(arguments, int(has_target[:, start:stop].sum()), lengths, unit, (start,)))
        return slices

    def _pieces(self, unit: Unit, part: TokenTable, offset: int, latest: dict[tuple[int, int], Piece]) -> list[Piece]:
        """Returns a slice's pieces of documents. `latest` has each document's last piece, by its row and column."""
        pieces, width = [], part["start"].shape[1]
        for row, (starts, is_token) in enumerate(zip(part["start"], part["attention_mask"], strict=True)):
            for start, first, size in np.transpose(np.unique(starts, return_index=True, return_counts=True)).tolist():
                span = Span(row, first, first + size, offset + first - start)
                pieces.append(Piece(unit, span, latest.get((row, start)), is_padding=not is_token[first]))
                if is_token[first]:
                    latest[row, start] = pieces[-1]
            if not self.method.recurrent:
                pieces.append(Piece(unit, Span(row, width, width + 1, 0), is_padding=True))
        return pieces


def _pad_to(table: TokenTable, length: int) -> TokenTable:
    """Pads the rows on the right to at least `length` tokens, so that every slice gets some."""
    current = table["start"].shape[1]
    if current >= length:
        return table
    fill = {"attention_mask": 0, "targets": IGNORE_INDEX, "start": current}
    widths = (0, 0), (0, length - current)
    return {
        name: np.pad(column, widths, constant_values=fill[name]) if name in fill else np.pad(column, widths, "edge")
        for name, column in table.items()
    }
