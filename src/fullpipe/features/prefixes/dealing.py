"""Deals a tree's sequences to micro-batches of equal cost, and chooses the trunk that they share. Imports no torch.

A micro-batch computes each node of its sequences once. A node that several micro-batches need goes into the trunk as
far as memory allows, and is otherwise computed by each of them. Nothing is timed, so all ranks and runs deal alike.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fullpipe.features.prefixes.cost import Array, StepModel
from fullpipe.features.prefixes.trie import Node

_OVERSIZE = 1.25  # a subtree that costs this many mean micro-batches is divided
_LEAST_GAIN = 0.01  # of a step, for which a deal or a trunk is given up for the next one that is tried


class Deal(NamedTuple):
    time: float
    homes: Array  # each sequence's micro-batch
    trunk: dict[Node, int]  # how many of each node's first tokens
    trunk_units: int


@dataclass
class Dealer:
    """Finds the fastest deal of one step's tree within `room`, the tokens that one of its micro-batches may hold."""

    nodes: Sequence[Node]
    costs: Mapping[Node, float]
    model: StepModel
    room: int
    trunk_depths: Array  # for each sequence, the most of its tokens that the trunk may hold

    def best(self, given: Array, counts: Sequence[int]) -> Deal | None:
        """Returns the best of the `given` micro-batches and of new deals to each of `counts`, or None if none fits."""
        best = None
        for homes in (given, *(homes for count in counts for homes in self._new_deals(count))):
            deal = self._with_trunk(np.unique(homes, return_inverse=True)[1])
            if deal and (best is None or deal.time < best.time * (1 - _LEAST_GAIN)):
                best = deal
        return best

    def _new_deals(self, count: int) -> Iterator[Array]:
        yield self._by_subtree(count)
        if len(self.nodes) > len(self.trunk_depths):
            # Neighbours in the tree share the most, which counts when the trunk has no room for it all.
            in_order = [node.sequences[0] for node in self.nodes if not node.children]
            yield np.argsort(in_order) * count // len(in_order)

    def _by_subtree(self, count: int) -> Array:
        """Deals whole subtrees, the dearest first to the cheapest micro-batch, after dividing those too large."""
        totals = dict(self.costs)
        for node in reversed(self.nodes):
            if node.parent:
                totals[node.parent] += totals[node]
        numbers = {node: number for number, node in enumerate(self.nodes)}
        heap = sorted((-totals[node], numbers[node]) for node in self.nodes if not node.parent)
        left, subtrees = -sum(total for total, _ in heap), list[Node]()
        while heap:
            node = self.nodes[heapq.heappop(heap)[1]]
            if node.children and (totals[node] > _OVERSIZE * left / count or len(subtrees) + len(heap) + 1 < count):
                left -= self.costs[node]
                for child in node.children:
                    heapq.heappush(heap, (-totals[child], numbers[child]))
            else:
                subtrees.append(node)
        loads, homes = [(0.0, index) for index in range(count)], np.empty(len(self.trunk_depths), int)
        for node in subtrees:
            load, homes[node.sequences] = loads[0]
            heapq.heapreplace(loads, (load + totals[node], loads[0][1]))
        # The pipeline fills and drains on the cheapest, and neighbours that cost alike do not wait for each other.
        ascending = [index for _, index in sorted(loads)]
        return np.argsort(ascending[::2] + ascending[1::2][::-1])[homes]

    def _with_trunk(self, homes: Array) -> Deal | None:
        """Moves nodes into the trunk, the most shared first, and returns the fastest result that fits."""
        count, model = homes.max() + 1, self.model
        tokens, costs = np.zeros(count), np.zeros(count)
        holders: dict[Node, Array] = {}
        for node in self.nodes:
            own = np.unique(homes[node.sequences]) if node.children else homes[node.sequences[0]]
            tokens[own] += node.length
            costs[own] += self.costs[node]
            if own.size > 1:
                holders[node] = own
        trunk: dict[Node, int] = {}
        size, cost = 0, 0.0
        best = (model.time(costs), 0, 0) if tokens.max() <= self.room else None
        for node in sorted(holders, key=lambda node: -len(holders[node])) if model.has_trunk else ():
            own = holders[node]
            if node.parent and trunk.get(node.parent) != node.parent.length:
                continue
            taken = min(node.length, int(self.trunk_depths[node.sequences].min()) - node.start)
            if model.fits(size, tokens.max(), self.room):
                taken = self._most_that_fits(taken, size, tokens, own)
            taken -= node.length - taken == 1  # a recurrent layer would take a single token for a step of decoding
            if taken < 2:
                continue
            part = self.costs[node] * taken / node.length
            trunk[node], size, cost = taken, size + taken, cost + part
            tokens[own] -= taken
            costs[own] -= part
            if model.fits(size, tokens.max(), self.room):
                units = model.trunk_units(size, cost, costs, self.room)
                time = model.time(costs, cost, units)
                if best is None or time < best[0]:
                    best = time, len(trunk), units
        return best and Deal(best[0], homes, dict(list(trunk.items())[: best[1]]), best[2])

    def _most_that_fits(self, wanted: int, size: int, tokens: Array, holders: Array) -> int:
        """Returns how many of `wanted` tokens can move from their `holders` into a trunk of `size` tokens."""
        others = np.delete(tokens, holders).max(initial=0)
        low, high = 0, wanted
        while low < high:
            middle = math.ceil((low + high) / 2) if high < wanted else high
            fits = self.model.fits(size + middle, max(others, tokens[holders].max() - middle), self.room)
            low, high = (middle, high) if fits else (low, middle - 1)
        return low
