"""The tree of the prefixes that some sequences share, found by sorting them. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fullpipe.features.prefixes.cost import Array

SHORTEST_NODE = 8  # that is shared by default


class Worth(NamedTuple):
    """Which prefixes get a node. Each node costs a call of the attention kernel, and one of each recurrent layer."""

    length: float  # the fewest tokens
    saving: float = 0  # the fewest that it must save over all its sequences
    tail: int = 1  # each sequence keeps this many of its last tokens to itself, and so has a leaf


@dataclass(eq=False)
class Node:
    """The tokens from depth `start` to `stop` that all its `sequences` have."""

    sequences: Sequence[int]
    start: int
    stop: int
    parent: "Node | None" = field(repr=False)
    children: list["Node"] = field(default_factory=list, repr=False)

    @property
    def length(self) -> int:
        return self.stop - self.start


def build_trie(sequences: Sequence[Array], worth: Worth) -> list[Node]:
    """Returns the nodes, each before its children. A sequence has a row for each token, and equal rows are shared."""
    heads = [sequence[: max(0, len(sequence) - worth.tail)] for sequence in sequences]
    order = sorted(range(len(heads)), key=lambda index: heads[index].tobytes())
    common = np.array([_common_length(heads[first], heads[second]) for first, second in pairwise(order)], int)
    nodes: list[Node] = []
    stack: list[tuple[int, int, Node | None]] = [(0, len(order), None)] if order else []
    while stack:
        low, high, parent = stack.pop()
        start, is_leaf = parent.stop if parent else 0, high - low == 1
        stop = len(sequences[order[low]]) if is_leaf else int(common[low : high - 1].min())
        if is_leaf or (stop - start >= worth.length and (stop - start) * (high - low - 1) >= worth.saving):
            nodes.append(Node(order[low:high], start, stop, parent))
            if parent:
                parent.children.append(nodes[-1])
            parent = nodes[-1]
        if not is_leaf:
            edges = [low, *(low + 1 + np.flatnonzero(common[low : high - 1] == stop)).tolist(), high]
            stack += reversed([(first, last, parent) for first, last in pairwise(edges)])
    return nodes


def repeated_tokens(nodes: Sequence[Node]) -> int:
    """Returns how many of the sequences' tokens need no computing if each node is computed once."""
    return sum(node.length * (len(node.sequences) - 1) for node in nodes)


def _common_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).ravel()
    return int(differs.argmax()) // (len(differs) // length) if differs.any() else length
