"""One step's sequences as a tree, and its units: each lays its nodes out in one row, depth first.

    rows    a b c d e f      trunk   a b      unit 0   c d e f d g h       each token at its own position
            a b c d g h                       unit 1   c i j
            a b c i j

A token is shared only by rows that agree on the token after it too. So a branch repeats its prefix's last token, which
serves the branch's first label, and every token has one target, which counts once for each row that has a label there.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from fullpipe.attention.boundaries import IGNORE_INDEX
from fullpipe.attention.kernels import Span
from fullpipe.features.prefixes.balance import BalanceLoss, BalanceTerms
from fullpipe.features.prefixes.carry import Run, Unit
from fullpipe.features.prefixes.cost import Array
from fullpipe.features.prefixes.dealing import Deal
from fullpipe.features.prefixes.lowering import in_forward_order
from fullpipe.features.prefixes.trie import Node
from fullpipe.features.prefixes.units import HostMicrobatch, Piece, link_pieces, model_inputs, read_from


class Sequences(NamedTuple):
    """The documents of a step's micro-batches, end to end. All but the last two fields have an entry for each token."""

    ids: Array
    positions: Array
    targets: Array  # for a classifier, 0 at each row's last token
    part: Array  # the micro-batch that it came from
    origin: Array  # where the objective finds its value: its label's flat index in that micro-batch, or its row
    edges: Array  # where each sequence starts, and then the end
    last_position: int  # the largest in the micro-batches, padding included


class Values(NamedTuple):
    """Which of a unit's log-probabilities or rows of scores belong to one micro-batch, and where."""

    part: int
    picks: Array
    origins: Array


class _Stretch(NamedTuple):
    """Some of a node's tokens, by their depths."""

    node: Node
    start: int
    stop: int


@dataclass(frozen=True)
class Tree:
    """A step's sequences, dealt to micro-batches and a trunk."""

    sequences: Sequences
    nodes: Sequence[Node]
    deal: Deal
    work: Array  # the cost of all the sequences' tokens before each one
    slices: int
    shifts_labels: bool
    is_recurrent: bool
    balance_weights: Sequence[float] | None  # each micro-batch's, under a balance loss
    row_labels: Sequence[torch.Tensor | None] | None  # each micro-batch's, for a classifier

    @property
    def microbatches(self) -> int:
        return int(self.deal.homes.max()) + 1

    @property
    def trunk(self) -> tuple[range, ...]:
        """For each of the trunk's units, the micro-batches that may read it."""
        return in_forward_order(Counter(self.deal.units).elements())

    @property
    def shared_tokens(self) -> int:
        """How many of the sequences' tokens are not computed, because another sequence has them too."""
        homes = self.deal.homes
        copies = {node: len(np.unique(homes[node.sequences])) for node in self.nodes if node.children}
        return sum(n.length * (len(n.sequences) - c) + self._in_trunk(n) * (c - 1) for n, c in copies.items())

    def units(self) -> list[tuple[HostMicrobatch, list[Values]]]:
        """Returns new units in the order in which they go forward: the trunk's, and then each micro-batch's slices."""
        layout, edges = _Layout(self.shifts_labels), self.sequences.edges
        prefixes: dict[range, list[_Stretch]] = {readers: [] for readers in self.trunk}
        for node in filter(self._in_trunk, self.nodes):
            tokens, readers = self.deal.trunk[node]
            prefixes[readers].append(_Stretch(node, node.start, node.start + tokens))
        for readers, stretches in prefixes.items():
            layout.add(self._cut(stretches, self.deal.units[readers]), in_trunk=True)
        by_home: list[list[Node]] = [[] for _ in range(self.microbatches)]
        for leaf in (node for node in self.nodes if not node.children):
            by_home[self.deal.homes[leaf.sequences[0]]].append(leaf)
        places = np.empty(edges[-1], int)  # where each token is computed, counted through all units
        for leaves in by_home:
            layout.add(self._cut(list(self._stretches(leaves)), self.slices))
            for leaf in leaves:
                layout.locate(leaf, places[edges[leaf.sequences[0]] :])
        order = places.argsort(kind="stable")
        by_unit = np.split(order, places[order].searchsorted(list(layout.starts.values())))
        balances = [BalanceLoss(weight) for weight in self.balance_weights or ()]
        lengths = list(map(link_pieces, layout.units))
        if self.is_recurrent:
            _link_runs(layout.units)
        return [
            self._microbatch(pieces[0].unit, own, tokens, places[tokens] - layout.starts[pieces[0].unit], balances)
            for pieces, own, tokens in zip(layout.units, lengths, by_unit[1:], strict=True)
        ]

    @cached_property
    def _any_label(self) -> int:
        return int(self.sequences.targets.max())

    def _in_trunk(self, node: Node) -> int:
        return self.deal.trunk[node].tokens if node in self.deal.trunk else 0

    def _stretches(self, leaves: Sequence[Node]) -> Iterator[_Stretch]:
        """Yields, depth first, what these leaves' sequences need beside the trunk."""
        seen = set[Node]()
        for leaf in leaves:
            path, node = [], leaf
            while node not in seen and (taken := self._in_trunk(node)) < node.length:
                seen.add(node)
                path.append(_Stretch(node, node.start + taken, node.stop))
                node = node.parent or node
            yield from reversed(path)

    def _cut(self, stretches: Sequence[_Stretch], count: int) -> list[list[_Stretch]]:
        """Cuts the stretches into `count` runs of equal cost, of which some may be empty. No cut leaves one token."""
        if count <= 1:
            return [list(stretches)] * count
        offsets = [self.sequences.edges[stretch.node.sequences[0]] for stretch in stretches]
        works = [
            self.work[offset + s.start : offset + s.stop + 1] for offset, s in zip(offsets, stretches, strict=True)
        ]
        share, done = sum(work[-1] - work[0] for work in works) / count, 0.0
        parts: list[list[_Stretch]] = [[]]
        for (node, first, stop), work in zip(stretches, works, strict=True):
            start = first
            while len(parts) < count:
                cut = first + int(work.searchsorted(work[0] + len(parts) * share - done))
                if cut >= stop:
                    break
                cut = stop if stop - cut < 2 else start if cut - start < 2 else cut
                parts[-1] += [_Stretch(node, start, cut)] * (cut > start)
                parts.append([])
                start = cut
            parts[-1] += [_Stretch(node, start, stop)] * (stop > start)
            done += work[-1] - work[0]
        return parts + [[] for _ in range(count - len(parts))]

    def _microbatch(
        self, unit: Unit, lengths: tuple[int, ...], tokens: Array, columns: Array, balances: Sequence[BalanceLoss]
    ) -> tuple[HostMicrobatch, list[Values]]:
        """Returns a unit's inputs. It computes the sequences' `tokens` in its `columns`, which are sorted."""
        sequences, width = self.sequences, sum(map(abs, lengths))
        table = {name: np.zeros((1, width - 1), np.int64) for name in ("input_ids", "position_ids")}
        table["input_ids"][0, columns] = sequences.ids[tokens]
        table["position_ids"][0, columns] = sequences.positions[tokens]
        if balances:
            parts, indices = np.unique(sequences.part[tokens], return_inverse=True)
            counts = np.bincount(indices * width + columns, minlength=len(parts) * width).reshape(-1, width)
            unit.balance = BalanceTerms([balances[part] for part in parts], counts)
        row_counts = np.bincount(columns, minlength=width)
        has_target = sequences.targets[tokens] != IGNORE_INDEX
        tokens, columns = tokens[has_target], columns[has_target]
        table["targets"] = np.full((1, width - 1), IGNORE_INDEX)
        table["targets"][0, columns] = sequences.targets[tokens]
        scored, picks, label_counts = np.unique(columns, return_inverse=True, return_counts=True)
        parts, origins = sequences.part[tokens], sequences.origin[tokens]
        values = [Values(part, picks[parts == part], origins[parts == part]) for part in np.unique(parts).tolist()]
        inputs = model_inputs(table, self.shifts_labels, sequences.last_position, self._any_label)
        weight: float = len(tokens)
        if self.row_labels is not None:
            unit.scored = scored if len(scored) else np.zeros(1, int)
            weight = float(weight)  # which counts rows, and no tokens for the head to select
            inputs["labels"] = self._labels_of_rows(parts, origins)
        is_tree = len(self.nodes) > len(self.deal.homes)
        counted = label_counts if len(scored) < len(tokens) else None
        return HostMicrobatch(inputs, weight, lengths, unit if is_tree else None, (), counted, row_counts), values

    def _labels_of_rows(self, parts: Array, rows: Array) -> torch.Tensor | None:
        """Returns a classifier's labels for these rows, or a dummy label for a unit in which no row ends."""
        labels = [labels for labels in self.row_labels or () if labels is not None]
        if not labels:
            return None
        chosen = [labels[part][row] for part, row in zip(parts.tolist(), rows.tolist(), strict=True)]
        return torch.stack([label.reshape(-1) for label in chosen or [torch.zeros_like(labels[0][0])]])


class _Layout:
    """The pieces of all units, which are numbered through in the order in which they are added."""

    def __init__(self, shifts_labels: bool) -> None:
        self.units: list[list[Piece]] = []
        self.starts: dict[Unit, int] = {}
        self._shifts_labels, self._tokens = shifts_labels, 0
        # The last piece of each node: in the trunk, and in the micro-batch that was added last.
        self._in_trunk: dict[Node, Piece] = {}
        self._latest: dict[Node, Piece] = {}

    def add(self, parts: Sequence[Sequence[_Stretch]], in_trunk: bool = False) -> None:
        """Adds the trunk or a micro-batch, with a unit for each of `parts`."""
        self._latest = self._in_trunk if in_trunk else {}
        for stretches in parts:
            unit, column, pieces = Unit(self._shifts_labels), 0, []
            for node, start, stop in stretches:
                parent = self._last_piece(node) or self._last_piece(node.parent)
                self._latest[node] = Piece(unit, Span(0, column, column + stop - start, start), parent)
                pieces.append(self._latest[node])
                column += stop - start
            pieces.append(Piece(unit, Span(0, column, max(column + 1, 2), 0), is_padding=True))
            self.units.append(pieces)
            self.starts[unit], self._tokens = self._tokens, self._tokens + pieces[-1].span.stop

    def locate(self, leaf: Node, places: Array) -> None:
        """Writes where each token of a sequence of the latest micro-batch is computed into `places`, by its depth."""
        piece = self._last_piece(leaf)
        while piece:
            start, depths = self.starts[piece.unit], piece.span.depths
            places[depths.start : depths.stop] = np.arange(start + piece.span.start, start + piece.span.stop)
            piece = piece.parent

    def _last_piece(self, node: Node | None) -> Piece | None:
        return (self._latest.get(node) or self._in_trunk.get(node)) if node else None


def _link_runs(units: Sequence[Sequence[Piece]]) -> None:
    """Makes each piece a run of its unit's recurrent layers, which starts from the state that its parent ends in."""
    indices = {piece: index for pieces in units for index, piece in enumerate(pieces)}
    for piece in indices:
        unit, parent, length = piece.unit, piece.parent, len(piece.span.depths)
        unit.runs.append(Run(length, read_from(unit, parent.unit), indices[parent]) if parent else Run(length))
        if parent and parent.unit is not unit:
            parent.unit.read_runs.add(indices[parent])
