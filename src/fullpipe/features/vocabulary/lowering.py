"""The insertion of the ops of vocabulary parallelism (Yeung et al., 2024) into any schedule.

The step is simulated, and a rank that is free takes the most urgent op that is ready. Between the last stage's F
and its B every rank must find time for an S, so a rank that kept to its order would wait there. Later ops may therefore
overtake one that is not ready, forwards only within an allowance of memory. The order's own next op always has room,
so this cannot deadlock.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice, product
from random import Random
from typing import NamedTuple

from fullpipe.schedule import VOCAB_KINDS, Costs, Kind, Op, Schedule
from fullpipe.schedule.dataflow import OpKey, cached_dataflow, first_stages
from fullpipe.schedule.memory import memory_changes, peak_memory

_ALLOWANCE = 1.0  # micro-batches or slices that a rank may hold beyond the order's own peak
_SCORES_HELD = 2  # micro-batches whose logits wait for their T
_EMBEDDED_AHEAD = 4  # micro-batches that are looked up before the first stage has asked for them
_BUDGET_OPS, _MAX_TRIES = 20_000, 48  # work is counted, not timed, so that all ranks agree
_WORTH_MEMORY = 0.005  # the share of a step that the allowance must save
_SLACK = 1e-9
_AnyOp = tuple[Kind, int, int]  # an `Op`, or the equal plain tuple, which is quicker to make


class _Policy(NamedTuple):
    """The rules by which a free rank chooses among the ops that are ready."""

    patience: float  # an op that can wait is held back if an urgent one is due within this share of its length
    scores_first: bool  # whether S goes before the order's own next op
    noise: float = 0.0  # how often that is decided the other way


def add_vocabulary(
    schedule: Schedule, costs: Costs, memory_limit: float | None = None, quick: bool = False
) -> Schedule:
    """Returns the schedule with the vocabulary ops E, S, C, T and G added, in the shortest of a few tried orders.

    A rank holds at most one more micro-batch than before, and never goes over `memory_limit`. `quick` tries only one
    order.
    """
    tries = 1 if quick else max(1, min(_MAX_TRIES, _BUDGET_OPS // max(1, schedule.ops)))
    max_allowance, peaks = _ALLOWANCE / schedule.slices, peak_memory(schedule, costs)
    spare = [min(max_allowance, max(0.0, (memory_limit or math.inf) - peak)) for peak in peaks]

    def best(allowances: list[float]) -> tuple[float, Schedule]:
        found = []
        for seed, policy in enumerate(islice(_policies(), tries)):
            ranks = list(map(_Rank, schedule.orders, peaks, allowances))
            found.append(_ListScheduler(schedule, costs, ranks, policy, seed).run())
        return min(found, key=lambda timed: timed[0])

    within_peak = best([0.0] * schedule.pp)
    with_allowance = best(spare) if any(spare) else within_peak
    return (with_allowance if with_allowance[0] < within_peak[0] * (1 - _WORTH_MEMORY) else within_peak)[1]


def _policies() -> Iterator[_Policy]:
    """Yields six fixed policies, and then seeded random ones without end."""
    yield from (_Policy(patience, first) for first, patience in product((True, False), (0.5, 0.0, 1.0)))
    random = Random(0)
    while True:
        yield _Policy(random.random(), random.random() < 0.7, 0.4 * random.random())


@lru_cache(maxsize=16)
def _consumers(placement: tuple[int, ...], kinds: frozenset[Kind]) -> dict[OpKey, list[tuple[Kind, int, int, int]]]:
    """Maps each op's kind and stage to the ops that wait for it: their kind, stage, rank and number of inputs."""
    flow, found = cached_dataflow(placement, True), defaultdict(list)
    for (kind, stage), inputs in list(flow.inputs.items()):
        for message in inputs if kind in (*kinds, *VOCAB_KINDS) else ():
            found[flow.producers[message]].append((kind, stage, message.target, len(inputs)))
    found.update({(Kind.BW, stage): found[Kind.B, stage] for stage in range(len(placement))})
    return found


class _Rank:
    def __init__(self, order: tuple[Op, ...], peak: float, allowance: float) -> None:
        self.todo = deque(op for op in order if op.kind is not Kind.W)
        self.early: set[Op] = set()  # those of `todo` that have run
        self.queues: dict[Kind, deque[Op]] = {kind: deque() for kind in (Kind.W, *VOCAB_KINDS)}
        self.urgent = [self.queues[kind] for kind in (Kind.C, Kind.G, Kind.E)]
        self.weights, self.softmaxes, self.heads = (self.queues[kind] for kind in (Kind.W, Kind.S, Kind.T))
        self.done: list[Op] = []
        self.capacity, self.allowance = peak + allowance + _SLACK, allowance + _SLACK
        self.clock = self.level = 0.0
        self.scores = 0


class _ListScheduler:
    """An event-driven simulation of one step, which orders the schedule's ops and the vocabulary ops by a policy."""

    def __init__(self, schedule: Schedule, costs: Costs, ranks: list[_Rank], policy: _Policy, seed: int) -> None:
        self._schedule, self._comm = schedule, costs.comm
        self._policy, self._random = policy, Random(seed).random
        self._ranks = ranks
        self._first_stages, self._last = first_stages(schedule.placement), schedule.stages - 1
        self._durations, self._changes = costs.durations(), memory_changes(costs)
        self._lookahead = 2 * schedule.chunks + 4  # how far down its order a rank looks
        self._unembedded = (op.microbatch for op in schedule.orders[schedule.placement[0]] if op[:2] == (Kind.F, 0))
        self._consumers = _consumers(schedule.placement, schedule.kinds)
        self._partial_inputs: dict[_AnyOp, tuple[int, float]] = {}  # an op's inputs so far, and the latest arrival
        # When an op's inputs are there, which is known once all their producers have started.
        self._ready: dict[_AnyOp, float] = {}
        self._wakes = [(0.0, rank) for rank in range(schedule.pp)]

    def run(self) -> tuple[float, Schedule]:
        """Returns the step's time, and the schedule in the order in which the ops ran."""
        for microbatch in islice(self._unembedded, _EMBEDDED_AHEAD):
            self._enqueue_on_all_ranks(Kind.E, microbatch, 0.0)
        while self._wakes:
            now, index = heapq.heappop(self._wakes)
            rank = self._ranks[index]
            if rank.clock <= now and (op := self._choose(rank, now)):
                self._start(index, op, now)
        orders = tuple(tuple(rank.done) for rank in self._ranks)
        return max(rank.clock for rank in self._ranks), replace(self._schedule, orders=orders)

    def _choose(self, rank: _Rank, now: float) -> Op | None:
        """Returns the most urgent op that the rank can start at `now`, or None if it should wait."""
        policy, ready = self._policy, self._ready.get
        due = math.inf  # when the next urgent op will be ready
        scores = rank.softmaxes if rank.scores < _SCORES_HELD or not rank.softmaxes else rank.heads
        todo = rank.todo
        must_free = todo and rank.weights and rank.level + self._changes[todo[0].kind][todo[0].stage] > rank.capacity
        in_order = rank.weights if must_free else todo
        pair = (scores, in_order) if policy.scores_first != (self._random() < policy.noise) else (in_order, scores)
        for queue in (*rank.urgent, *pair):
            if queue:
                if (time := ready(queue[0], math.inf)) <= now:
                    return queue[0]
                if time < due and queue[0].kind is not Kind.G:
                    due = time
        for op in chain(self._overtaking(rank, now), islice(rank.heads, 1), islice(rank.weights, 1)):
            if ready(op, math.inf) <= now and now + policy.patience * self._durations[op.kind][op.stage] <= due:
                return op
        return None

    def _overtaking(self, rank: _Rank, now: float) -> Iterator[Op]:
        """Yields the rank's later ops that are ready and fit in memory. A stage keeps its micro-batches in order."""
        waiting = [op for op in islice(rank.todo, self._lookahead) if op not in rank.early]
        for position, op in enumerate(waiting):
            if not position or self._ready.get(op, math.inf) > now:
                continue
            forward, size = op.kind is Kind.F, self._changes[op.kind][op.stage]
            before = [other for other in waiting[:position] if other.stage == op.stage]
            if any((other.kind is Kind.F) == forward for other in before):
                continue
            if forward:
                ahead = sum(self._changes[Kind.F][early.stage] for early in sorted(rank.early) if early.kind is Kind.F)
                if ahead + size <= rank.allowance and rank.level + size <= rank.capacity:
                    yield op
            elif all(other.microbatch != op.microbatch for other in before):
                yield op

    def _start(self, index: int, op: Op, now: float) -> None:
        """Runs `op` on rank `index` from `now`, and queues the ops that follow from it."""
        rank, (kind, stage, microbatch) = self._ranks[index], op
        rank.done.append(op)
        rank.clock = now + self._durations[kind][stage]
        rank.level += self._changes[kind][stage]
        heapq.heappush(self._wakes, (rank.clock, index))
        self._send(index, op, rank.clock)
        if kind in rank.queues:
            rank.scores += (kind is Kind.S) - (kind is Kind.T)
            rank.queues[kind].popleft()
            return
        rank.early.add(op)
        while rank.todo and rank.todo[0] in rank.early:
            rank.early.remove(rank.todo.popleft())
        if kind is Kind.B:
            rank.weights.append(Op(Kind.W, stage, microbatch))
            self._ready[rank.weights[-1]] = 0.0
        if stage == 0 and kind is Kind.F:
            for ahead in islice(self._unembedded, 1):
                self._enqueue_on_all_ranks(Kind.E, ahead, now)
        elif stage == 0:
            self._enqueue_on_all_ranks(Kind.G, microbatch, now)
        if stage == self._last and kind is Kind.F:
            rank.queues[Kind.C].append(Op(Kind.C, stage, microbatch))
            self._enqueue_on_all_ranks(Kind.S, microbatch, now)
            self._enqueue_on_all_ranks(Kind.T, microbatch, now)

    def _send(self, index: int, op: Op, end: float) -> None:
        """Delivers the outputs of `op` to its consumers, and wakes their ranks. A rank that is busy wakes by itself."""
        for kind, stage, target, inputs in self._consumers[op[:2]]:
            consumer, arrival = (kind, stage, op.microbatch), end + self._comm if target != index else end
            if inputs > 1:
                count, latest = self._partial_inputs.pop(consumer, (0, 0.0))
                arrival = max(arrival, latest)
                if count + 1 < inputs:
                    self._partial_inputs[consumer] = count + 1, arrival
                    continue
            self._ready[consumer] = arrival
            if self._ranks[target].clock <= arrival:
                heapq.heappush(self._wakes, (arrival, target))

    def _enqueue_on_all_ranks(self, kind: Kind, microbatch: int, now: float) -> None:
        for index, stage in enumerate(self._first_stages):
            op = Op(kind, stage, microbatch)
            self._ranks[index].queues[kind].append(op)
            if kind is Kind.E:  # the others wake it by their inputs
                self._ready[op] = 0.0
                heapq.heappush(self._wakes, (now, index))
