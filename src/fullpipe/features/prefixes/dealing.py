"""Deals a tree's sequences to micro-batches of equal cost, and chooses the trunk that they share. Imports no torch.

A micro-batch computes each node of its sequences once. A node that several micro-batches need goes into the trunk as
far as memory allows, and is otherwise computed by each of them. The trunk is held for the whole step if it fits, and
else each part only from its first reader to its last. Nothing is timed, so all ranks and runs deal alike.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fullpipe.features.prefixes.cost import Array, StepModel
from fullpipe.features.prefixes.trie import Node
from fullpipe.limits import MIN_SLICE_TOKENS

_OVERSIZE = 1.25  # a subtree that costs this many mean micro-batches is divided
_LEAST_GAIN = 0.01  # of a step, for which a deal is given up for the next one that is tried


class Prefix(NamedTuple):
    """A node's first `tokens` in the trunk, which is held while the micro-batches `readers` run."""

    tokens: int
    readers: range


class Deal(NamedTuple):
    time: float
    homes: Array  # each sequence's micro-batch
    trunk: dict[Node, Prefix]
    units: dict[range, int]  # how many the trunk has for each range of readers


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
        deals = list(self._with_trunks(given))
        for count in counts:
            deals += self._with_trunks(self._by_cost(count))
            if len(self.nodes) > len(given):
                deals += self._with_trunks(self._by_kinship(count))
        best = None
        for deal in deals:
            if best is None or deal.time < best.time * (1 - _LEAST_GAIN):
                best = deal
        return best

    @cached_property
    def _subtree_costs(self) -> dict[Node, float]:
        totals = dict(self.costs)
        for node in reversed(self.nodes):
            if node.parent:
                totals[node.parent] += totals[node]
        return totals

    def _by_cost(self, count: int) -> Array:
        """Deals whole subtrees, the dearest first to the cheapest micro-batch, after dividing those too large."""
        totals, numbers = self._subtree_costs, {node: number for number, node in enumerate(self.nodes)}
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
            load, home = loads[0]
            homes[node.sequences] = home
            heapq.heapreplace(loads, (load + totals[node], home))
        # The pipeline fills and drains on the cheapest, and neighbours that cost alike do not wait for each other.
        ascending = [index for _, index in sorted(loads)]
        return np.argsort(ascending[::2] + ascending[1::2][::-1])[homes]

    def _by_kinship(self, count: int) -> Array:
        """Gives each subtree consecutive micro-batches, by halving siblings and their micro-batches again and again."""
        homes = np.empty(len(self.trunk_depths), int)
        stack = [([node for node in self.nodes if not node.parent], range(count))]
        while stack:
            siblings, own = stack.pop()
            if len(siblings) == 1 and siblings[0].children:
                stack.append((siblings[0].children, own))
            elif len(own) == 1 or len(siblings) == 1:
                homes[[index for node in siblings for index in node.sequences]] = own[0]
            else:
                shares = np.cumsum([self._subtree_costs[node] for node in siblings])
                shares *= len(own) / shares[-1]
                cut = int(np.abs(shares[:-1] - len(own) // 2).argmin())
                first = min(max(round(shares[cut]), 1), len(own) - 1)
                stack += [(siblings[: cut + 1], own[:first]), (siblings[cut + 1 :], own[first:])]
        return homes

    def _with_trunks(self, homes: Array) -> Iterator[Deal]:
        """Yields these micro-batches with the best trunk for the whole step, and then with one that comes and goes."""
        homes = np.unique(homes, return_inverse=True)[1]
        tokens, costs = np.zeros((2, homes.max() + 1))
        holders: dict[Node, Array] = {}
        for node in self.nodes:
            own = np.unique(homes[node.sequences]) if node.children else homes[node.sequences[0]]
            tokens[own] += node.length
            costs[own] += self.costs[node]
            if own.size > 1:
                holders[node] = own
        holders = dict(sorted(holders.items(), key=lambda item: -len(item[1])))
        whole = self._grow_trunk(homes, _Load(tokens, costs, np.zeros(len(tokens))), holders, for_whole_step=True)
        yield from filter(None, [whole])
        is_complete = whole and sum(own.tokens for own in whole.trunk.values()) == sum(n.length for n in holders)
        if self.model.runs_in_order and not is_complete:
            parts = self._grow_trunk(homes, _Load(tokens, costs, np.zeros(len(tokens))), holders, for_whole_step=False)
            yield from filter(None, [parts])

    def _grow_trunk(self, homes: Array, load: "_Load", holders: dict[Node, Array], for_whole_step: bool) -> Deal | None:
        """Moves nodes into the trunk, the most shared first, and returns the fastest result that fits."""
        model, trunk, sizes = self.model, dict[Node, Prefix](), dict[range, tuple[int, float]]()
        best = Deal(model.time(load.costs), homes, {}, {}) if self._fits(load) else None
        for node, own in holders.items() if model.max_trunk_units else ():
            if node.parent and (node.parent not in trunk or trunk[node.parent].tokens < node.parent.length):
                continue
            readers = range(len(load.tokens)) if for_whole_step else range(own[0], own[-1] + 1)
            moved = partial(load.moved, own, readers, self.costs[node] / node.length)
            taken = min(node.length, int(self.trunk_depths[node.sequences].min()) - node.start)
            if self._fits(load):
                if not self._fits(moved(taken)):
                    taken = bisect_left(range(1, taken), True, key=lambda count: not self._fits(moved(count)))
                if readers not in sizes and self.costs[node] * (len(own) - 1) < model.overhead and sizes:
                    continue  # it would not pay for a unit of its own
            taken -= node.length - taken == 1
            if taken < MIN_SLICE_TOKENS:
                continue
            load, trunk[node] = moved(taken), Prefix(taken, readers)
            size, cost = sizes.get(readers, (0, 0.0))
            sizes[readers] = size + taken, cost + self.costs[node] * taken / node.length
            units = {readers: model.trunk_units(*size, load.costs, self.room) for readers, size in sizes.items()}
            if sum(units.values()) > model.max_trunk_units:
                break
            time = model.time(load.costs, [sizes[key][1] / count for key, count in units.items() for _ in range(count)])
            if self._fits(load) and (best is None or time < best.time):
                best = Deal(time, homes, dict(trunk), units)
        return best

    def _fits(self, load: "_Load") -> bool:
        return self.model.fits(load.tokens, load.held, load.trunk, self.room)


class _Load(NamedTuple):
    """For each micro-batch its own tokens, their cost, and the trunk's tokens that are held meanwhile."""

    tokens: Array
    costs: Array
    held: Array
    trunk: int = 0

    def moved(self, holders: Array, readers: range, cost: float, count: int) -> "_Load":
        """Returns the load once `count` tokens of this `cost` have gone from their `holders` into the trunk."""
        tokens, costs, held = self.tokens.copy(), self.costs.copy(), self.held.copy()
        tokens[holders] -= count
        costs[holders] -= count * cost
        held[readers.start : readers.stop] += count
        return _Load(tokens, costs, held, self.trunk + count)
