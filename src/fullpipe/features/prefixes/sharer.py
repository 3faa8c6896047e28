"""Finds the tree in a step's micro-batches, and decides whether the step runs as that tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fullpipe.attention.boundaries import IGNORE_INDEX, REPACK_THRESHOLD, DocumentFinder
from fullpipe.features.prefixes.cost import Array, StepModel, TokenCosts
from fullpipe.features.prefixes.dealing import Dealer
from fullpipe.features.prefixes.tree import Sequences, Tree
from fullpipe.features.prefixes.trie import Node, Worth, build_trie
from fullpipe.features.prefixes.units import CuttingMethod, token_table

_LEAST_GAIN = 0.02  # of a step, for which the micro-batches are not left as they are

Part = dict[str, Any]


@dataclass(frozen=True)
class Sharer:
    """One model's rules for sharing prefixes, and for dealing rows that share none to micro-batches of equal cost."""

    finder: DocumentFinder
    method: CuttingMethod
    costs: TokenCosts
    model: StepModel
    worth: Worth
    insists: bool = False  # whether it shares what it can, even with dropout or at no gain
    redeals: bool = True  # whether rows that share nothing are dealt anew too
    has_routers: bool = False  # whether a loss over router logits ties each micro-batch's rows together
    has_balance_loss: bool = False
    counts_tokens: bool = False  # whether routers count the tokens that no label needs
    rope_length: float = np.inf  # beyond it, the rotary embedding depends on a micro-batch's largest position
    classifier_config: Any = None
    has_dropout: Callable[[], bool] = lambda: False

    def __call__(
        self,
        parts: Sequence[Part],
        weights: Sequence[float],
        *,
        keeps_parts: bool = False,
        is_ready_made: bool = False,
        trunk_has_labels: bool = True,
    ) -> Tree | None:
        """Returns the step as a tree, or None if its micro-batches should run as they are.

        With `keeps_parts` each row stays in its micro-batch, as it does in `is_ready_made` ones that share nothing.
        """
        has_dropout = self.has_dropout()
        if (has_dropout and not self.insists) or (sequences := self._sequences(parts, weights)) is None:
            return None
        nodes = build_trie(_keys(sequences), self.worth)
        firsts, sizes = sequences.edges[:-1], np.diff(sequences.edges)
        shares = len(nodes) > len(firsts)
        keeps_parts |= self.has_routers
        if not shares and (keeps_parts or is_ready_made or has_dropout or not self.redeals):
            return None
        depths, has_target = np.arange(sizes.sum()) - firsts.repeat(sizes), sequences.targets != IGNORE_INDEX
        token_costs = self.costs.token + self.costs.label * has_target + self.costs.attention(depths + 1)
        work = np.append(0, token_costs.cumsum())
        first_labels = np.minimum.reduceat(np.where(has_target, depths, sizes.max()), firsts)
        room = max(self.model.planned_tokens, *(part["input_ids"].numel() for part in parts))
        trunk_depths = sizes if trunk_has_labels else first_labels
        dealer = Dealer(nodes, _node_costs(nodes, firsts, work), self.model, room, trunk_depths)
        most = min(len(firsts), max(self.model.microbatches, sum(map(bool, weights))))
        counts = [most >> halvings for halvings in range(most.bit_length() if shares else 1)]
        deal = dealer.best(sequences.part[firsts], [] if keeps_parts else counts)
        if deal is None:
            return None
        balance_weights = weights if self.has_balance_loss else None
        row_labels = [part.get("labels") for part in parts] if self.classifier_config else None
        shifts, is_recurrent = self.finder.shifts_labels, self.method.recurrent
        tree = Tree(sequences, nodes, deal, work, self.model.slices, shifts, is_recurrent, balance_weights, row_labels)
        pays = deal.time < self._time_as_given(parts, sequences, work) * (1 - _LEAST_GAIN)
        return tree if pays or (self.insists and shares and tree.shared_tokens) else None

    def _sequences(self, parts: Sequence[Part], weights: Sequence[float]) -> Sequences | None:
        """Returns the tokens that the step needs, or None if a micro-batch is not exactly a set of sequences."""
        found = [self._part_sequences(part, index) for index, part in enumerate(parts) if weights[index]]
        complete = [sequences for sequences in found if sequences is not None]
        if not found or len(complete) < len(found):
            return None
        last_positions = {sequences.last_position for sequences in complete}
        if len(last_positions) > 1 and max(last_positions) >= self.rope_length:
            return None
        columns = (np.concatenate([sequences[field] for sequences in complete]) for field in range(5))
        sizes = np.concatenate([np.diff(sequences.edges) for sequences in complete])
        return Sequences._make((*columns, np.append(0, sizes.cumsum()), max(last_positions)))

    def _part_sequences(self, part: Part, index: int) -> Sequences | None:
        finder = replace(self.finder, repacks=False)
        if self.classifier_config:
            if (labels := self._last_tokens(part)) is None:
                return None
            part, finder = part | {"labels": labels}, replace(finder, shifts_labels=False)
        lengths = finder.find(part)[1] if part.get("shift_labels") is None else None
        if lengths is None:
            return None
        rows, width = part["input_ids"].shape
        # A recurrent state may pass from one packed document to the next, and a classifier's guard has tried none.
        if (self.method.recurrent or self.classifier_config) and sum(size > 0 for size in lengths) > rows:
            return None
        table = {name: column.ravel() for name, column in token_table(part, lengths, finder, self.method).items()}
        sizes = np.abs(lengths)
        starts, places = sizes.cumsum() - sizes, np.arange(rows * width)
        is_needed = table["attention_mask"] > 0 if self.counts_tokens else table["targets"] != IGNORE_INDEX
        ends = np.maximum.reduceat(np.where(is_needed, places + 1, 0), starts)
        kept = places[places < ends.repeat(sizes)]
        last_position = table["position_ids"].max() if part.get("position_ids") is not None else width - 1
        return Sequences(
            ids=table["input_ids"][kept],
            positions=table["position_ids"][kept],
            targets=table["targets"][kept],
            part=np.full(len(kept), index),
            origin=kept // width if self.classifier_config else kept + 1,
            edges=np.append(0, (ends - starts)[ends > starts].cumsum()),
            last_position=int(last_position),
        )

    def _last_tokens(self, part: Part) -> torch.Tensor | None:
        """Returns labels that mark the token by which a classifier scores each row that has a label, if it has one."""
        ids, labels = part["input_ids"].cpu(), part.get("labels")
        padding = self.classifier_config.get_text_config().pad_token_id
        if padding is None or not (ids != padding).any(1).all():
            return None
        last = ((ids != padding) * torch.arange(ids.shape[1], device="cpu")).argmax(1, keepdim=True)
        marks = torch.full_like(ids, IGNORE_INDEX).scatter_(1, last, 0)
        if labels is not None and not labels.is_floating_point():
            marks[labels.cpu().flatten() == IGNORE_INDEX] = IGNORE_INDEX
        return marks

    def _time_as_given(self, parts: Sequence[Part], sequences: Sequences, work: Array) -> float:
        """Estimates the step's time if each micro-batch runs alone, repacked where that is exact."""
        needed = np.bincount(sequences.part, minlength=len(parts))
        given = np.array([part["input_ids"].numel() for part in parts])
        padding = np.where(self.finder.repacks & (needed < REPACK_THRESHOLD * given), 0, given - needed)
        costs = np.bincount(sequences.part, np.diff(work), len(parts)) + self.costs.token * padding
        return self.model.time(costs[needed > 0])


def _keys(sequences: Sequences) -> list[Array]:
    """Returns for each sequence what its tokens must agree on to be shared: id, position, and target or next id."""
    following = np.where(sequences.targets == IGNORE_INDEX, np.roll(sequences.ids, -1), sequences.targets)
    return np.split(np.stack([sequences.ids, sequences.positions, following], 1), sequences.edges[1:-1])


def _node_costs(nodes: Sequence[Node], firsts: Array, work: Array) -> dict[Node, float]:
    offsets = firsts[[node.sequences[0] for node in nodes]]
    starts, stops = np.array([(node.start, node.stop) for node in nodes]).T
    return dict(zip(nodes, (work[offsets + stops] - work[offsets + starts]).tolist(), strict=True))
