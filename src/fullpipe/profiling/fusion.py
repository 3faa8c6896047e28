"""Predicts from a block's eager trace what torch.compile makes of it, in milliseconds where compiling takes seconds.

As in AOTAutograd's partitioner, a minimum cut picks the values to save, and the backward pass computes the rest again.
As in Inductor, a value is written to memory only if it is saved, or if an op that cannot be fused reads or writes it.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from fullpipe.costs.profile import PassWork
from fullpipe.profiling.tracing import Trace, TracedOp, Value

_Edges = dict[Hashable, dict[Hashable, float]]  # the capacity of the edge from one node to another
_FORWARD, _BACKWARD = "forward", "backward"


class CompiledPass(NamedTuple):
    """What compilation makes of one pass. Bytes count from the level before the forward pass."""

    saving: PassWork  # the eager traffic and ops that are gone
    peak: int
    level: int  # at its end


def compile_passes(trace: Trace, saves_least: bool = False) -> list[CompiledPass]:
    """Returns the compiled form of each pass that has ended in a trace. The first is the forward.

    With `saves_least`, as under selective recomputation, even what a matmul reads in the backward is computed again.
    """
    ops, ends = trace
    saved = _saved_values(ops[: ends[0]], ops[ends[0] :], saves_least)
    ops, ends = _with_rewrites(trace, saved) if saves_least else trace
    kernels = _fuse(ops, [*ends, len(ops)], saved)
    places = sorted(kernels)
    during, after = _live_bytes(kernels, places)
    passes = []
    for start, stop in pairwise([0, *ends]):
        own = range(bisect_left(places, start), bisect_left(places, stop))
        eager = PassWork.total([op.work for op in ops[start:stop]])
        fused = PassWork.total([kernels[places[index]].work for index in own])
        passes.append(CompiledPass(eager - fused, max(during[own.start : own.stop], default=0), after[own.stop - 1]))
    return passes


def _saved_values(forward: Sequence[TracedOp], backward: Sequence[TracedOp], saves_least: bool) -> set[Value]:
    """Returns the cheapest set of the forward pass's values from which the backward pass can compute all it reads."""
    producers = {value: op for op in forward for value in op.writes}
    in_memory, in_backward = _unfused_operands(forward), _unfused_operands(() if saves_least else backward)
    needed = [value for op in backward for value in op.reads if value in producers]
    # A value is two nodes, (value, False) as computed and (value, True) as saved. Saving it cuts the edge between them.
    edges: _Edges = defaultdict(dict)
    edges[_BACKWARD] = {(value, True): math.inf for value in needed}
    while needed:
        value = needed.pop()
        if (value, True) in edges:
            continue
        # The backward pass reads it, and the forward pass writes it, unless it had to anyway.
        edges[value, True][value, False] = value.allocated * (1 if value in in_memory else 2)
        if value.recomputable and value not in in_backward:
            inputs = [read for read in producers[value].reads if read in producers]
            edges[value, False] = {(read, True): math.inf for read in inputs}
            needed += inputs
        else:
            edges[value, False][_FORWARD] = math.inf
    late = _minimum_cut(edges, _BACKWARD, _FORWARD)
    return {value for value in producers if (value, True) in late and (value, False) not in late}


def _with_rewrites(trace: Trace, saved: set[Value]) -> Trace:
    """Returns the trace with an op that writes again each unsaved value of the forward that an unfused op reads later.

    It stands before the first such op, or at the end of the backward pass if only W reads the value.
    """
    ops, (forward_end, backward_end) = trace
    producers = {value: op for op in ops[:forward_end] for value in op.writes if value.recomputable}
    places = {value: place for place, value in enumerate(producers)}  # so that all ranks take them in one order
    copies: dict[Value, Value] = {}
    backward: list[TracedOp] = []
    weight: list[TracedOp] = []
    for index, op in enumerate(ops[forward_end:], forward_end):
        lacking = [value for value in op.reads if value in producers and value not in saved and value not in copies]
        for value in () if op.fusible else sorted(lacking, key=places.__getitem__):
            copies[value] = Value(value.nbytes)
            rewrite = TracedOp(producers[value].reads, frozenset([copies[value]]), fusible=True)
            backward.insert(len(backward) - (index >= backward_end), rewrite)
        renamed = op._replace(reads=frozenset(copies.get(value, value) for value in op.reads))
        (backward if index < backward_end else weight).append(renamed)
    return Trace([*ops[:forward_end], *backward, *weight], [forward_end, forward_end + len(backward)])


def _minimum_cut(edges: _Edges, source: Hashable, sink: Hashable) -> set[Hashable]:
    """Returns the fewest nodes on the source's side of a minimum cut, by augmenting paths. It uses `edges` up.

    The source's own edges must have no limit.
    """
    stuck = {source}  # no path leads from these to the sink, and no later flow opens one
    for first in list(edges[source]):
        while first not in stuck:
            parents, queue = {first: source}, [first]
            for node in queue:
                reached = [to for to, room in edges[node].items() if room and to not in parents and to not in stuck]
                parents |= dict.fromkeys(reached, node)
                queue += reached
                if sink in parents:
                    break
            else:
                stuck.update(parents)
                break
            path = [sink]
            while path[-1] != first:
                path.append(parents[path[-1]])
            flow = min(edges[start][end] for end, start in pairwise(path))
            for end, start in pairwise(path):
                edges[start][end] -= flow
                edges[end][start] = edges[end].get(start, 0) + flow
    return stuck


def _unfused_operands(ops: Sequence[TracedOp]) -> set[Value]:
    return {value for op in ops if not op.fusible for value in (*op.reads, *op.writes)}


def _fuse(ops: Sequence[TracedOp], ends: Sequence[int], saved: set[Value]) -> dict[int, TracedOp]:
    """Returns the kernels that run, by their place among the ops.

    The fusible ops that wait for the same unfused op are one kernel, which runs where the first of them writes.
    """
    in_memory = saved | _unfused_operands(ops)
    kernels: dict[int, TracedOp] = {}
    awaited: dict[Value, int] = {}  # for each value in memory, the last unfused op on which it depends
    sources: dict[Value, frozenset[Value]] = {}  # what a kernel reads to compute a value that is not in memory

    def sources_of(op: TracedOp) -> frozenset[Value]:
        return frozenset(source for value in op.reads for source in sources.get(value, (value,)))

    for start, stop in pairwise([0, *ends]):
        places: dict[int, int] = {}  # of the fused kernel that waits for each unfused op
        for index, op in enumerate(ops[start:stop], start):
            reads, writes = sources_of(op), op.writes & in_memory
            sources |= dict.fromkeys(op.writes - writes, reads)
            if not op.fusible:
                kernels[index] = op
                awaited |= dict.fromkeys(writes, index)
            elif writes:
                last = max([start - 1, *(awaited.get(value, -1) for value in reads)])
                place = places.setdefault(last, index)
                kernels[place] = _merged(kernels.get(place, TracedOp(reads)), reads, writes)
                awaited |= dict.fromkeys(writes, last)
        if start == 0:  # what the forward pass wrote but did not save is computed again
            for op in (op for op in ops[:stop] if op.fusible):
                sources |= dict.fromkeys(op.writes - saved, sources_of(op))
    return kernels


def _merged(kernel: TracedOp, reads: frozenset[Value], writes: frozenset[Value]) -> TracedOp:
    """Returns a fused kernel that also reads and writes these values. It moves each of them once."""
    reads, writes = kernel.reads | reads, kernel.writes | writes
    return TracedOp(reads, writes, PassWork(memory_bytes=sum(value.nbytes for value in reads | writes), ops=1))


def _live_bytes(kernels: dict[int, TracedOp], places: Sequence[int]) -> tuple[list[int], list[int]]:
    """Returns the bytes that are allocated during each kernel, and after it."""
    first: dict[Value, int] = {}
    last: dict[Value, int] = {}
    for index, place in enumerate(places):
        for value in (*kernels[place].reads, *kernels[place].writes):
            first.setdefault(value, index)
            last[value] = index
    allocated, freed = [0] * len(places), [0] * len(places)
    for value, index in first.items():
        allocated[index] += value.allocated
        freed[max(last[value], bisect_left(places, value.eager_end) - 1)] += value.allocated
    after = list(accumulate(new - old for new, old in zip(allocated, freed, strict=True)))
    return [level + old for level, old in zip(after, freed, strict=True)], after
