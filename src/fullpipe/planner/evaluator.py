"""One order of ops under many partitions at once: its step by the simulator's walk, and the one model of bytes held.

Arrays have the partitions along their last axis.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from fullpipe.planner.plan import Memory
from fullpipe.planner.prices import StageCost, StageCosts
from fullpipe.schedule import (
    VOCAB_KINDS,
    AwaitReceive,
    CommitUpdate,
    Copy,
    CopyPhase,
    Costs,
    FreeSend,
    Instruction,
    Kind,
    Op,
    Receive,
    Schedule,
    Send,
    add_validation,
    dataflow,
    lower,
)
from fullpipe.schedule.instructions import Transfer
from fullpipe.schedule.memory import IN_FLIGHT_CHANGE
from fullpipe.schedule.simulate import time_ops

Array = Any

_KINDS = (Kind.F, Kind.B, Kind.W, Kind.BW)
# What a moment of a rank is made of, for each of its stages: micro-batches held, gradients that exist, and the op.
# A slice counts for its part of the tokens.
_ALWAYS, _HELD, _HELD_FOR_WEIGHTS, _GRADS, _RUNNING, _FIRST_RUNNING = 0, 1, 2, 3, 6, 10
_REDUCING, _UNSETTLED, _SCORES, _KEY_GRADS, _AWAY, _WIDTH = 14, 15, 16, 17, 18, 19
_MAKES_GRADS = {Kind.F: (0,), Kind.B: (1,), Kind.W: (2,), Kind.BW: (1, 2)}
_BUFFERS: dict[type, int] = {Send: 1, Receive: 1, AwaitReceive: 0, FreeSend: -1}
_LEAVES = {CopyPhase.AWAIT_OFFLOAD: 1, CopyPhase.RELOAD: -1}
ROLLBACK_COPIES = 3  # that post-validation keeps until it settles: a weight and AdamW's two moments


class StepTime(NamedTuple):
    """In seconds."""

    pipeline: Array  # with the replicas' traffic that it does not hide
    tied: Array
    update: Array

    @property
    def seconds(self) -> Array:
        return self.pipeline + self.tied + self.update


def cost_table(prices: StageCosts, partitions: Sequence[Sequence[int]], placement: Sequence[int], again: Array) -> Any:
    """A `StageCost` whose fields are indexed by (stage, partition). `again` is for all partitions, or a row for each."""
    counts = np.broadcast_to(again, (len(partitions), len(placement))).tolist()
    rows = [prices.stages(partition, placement, count) for partition, count in zip(partitions, counts, strict=True)]
    distinct: dict[int, StageCost] = {id(price): price for row in rows for price in row}
    places = {key: index for index, key in enumerate(distinct)}
    indices = np.array([[places[id(price)] for price in row] for row in rows])
    return StageCost._make(np.array(list(distinct.values()), dtype=float).T[:, indices.T])


class ScheduleEvaluator:
    """`costs` decide when messages are posted, and so how many buffers are held. `validating` is post-validation."""

    def __init__(self, schedule: Schedule, costs: Costs, prices: StageCosts, validating: bool = False) -> None:
        self.schedule, self._costs, self._prices, self._validating = schedule, costs, prices, validating
        placement = schedule.placement
        self.stages_of = [[s for s, home in enumerate(placement) if home == rank] for rank in range(schedule.pp)]

    def step_time(self, price: Any) -> StepTime:
        """Under FSDP a rank gathers its stages' weights in turn. It reduces their gradients as each stage finishes."""
        placement, prices = self.schedule.placement, self._prices
        is_single = price.forward.shape[1] == 1

        def by_stage(times: Array) -> tuple[Any, ...]:
            return tuple(times[:, 0].tolist() if is_single else times)  # floats walk several times as fast

        f, b, w = map(by_stage, price[:3])
        costs, gathered = replace(self._costs, forward=f, backward=b, weight=w), price.gather
        ready = {s: at for own in self.stages_of for s, at in zip(own, by_stage(gathered[own].cumsum(0)), strict=True)}
        ends: dict[int, Array] = {}
        for op, _, end in time_ops(self.schedule, costs, ready, max if is_single else np.maximum):
            ends.pop(op.stage, None)  # so that `ends` lists the stages in the order in which they finish
            ends[op.stage] = end
        reduced = [0.0] * self.schedule.pp
        for stage, end in ends.items():
            reduced[placement[stage]] = np.maximum(reduced[placement[stage]], end) + price.reduce[stage]
        tied = prices.grid.sum_tied(prices.tied_bytes) if prices.tied_bytes and placement[0] != placement[-1] else 0.0
        return StepTime(np.max(reduced, 0), tied, np.max([price.update[own].sum(0) for own in self.stages_of], 0))

    def peak_bytes(self, price: Any) -> Array:
        """Bytes, by rank."""
        sizes = np.zeros((self.schedule.stages, _WIDTH, price.activations.shape[1]))
        for _, slot, size in _memory_terms(price):
            sizes[:, slot] += size
        return np.array([self._levels(sizes, rank).max(0) for rank in range(self.schedule.pp)])

    def peak_memory(self, price: Any) -> tuple[Memory, ...]:
        """What makes up each rank's peak under the first partition."""
        sizes = np.zeros((self.schedule.stages, _WIDTH, len(Memory._fields)))
        for kind, slot, size in _memory_terms(price):
            sizes[:, slot, Memory._fields.index(kind)] += size[:, 0]
        ranks = (self._levels(sizes, rank, buffers=-1) for rank in range(self.schedule.pp))
        return tuple(Memory(*map(round, levels[levels.sum(1).argmax()])) for levels in ranks)

    def host_memory(self, price: Any) -> tuple[int, ...]:
        """The most that each rank keeps there under the first partition. Pages are also taken while a copy runs."""
        sizes = []
        for own, (moments, _) in zip(self.stages_of, self._moments, strict=True):
            away = moments[:, _AWAY::_WIDTH] @ price.activations[own, 0]
            sizes.append(price.on_host[own, 0].sum() + away.max() + 2 * price.activations[own, 0].max() * away.any())
        return tuple(map(round, sizes))

    def _levels(self, sizes: Array, rank: int, buffers: int | slice = slice(None)) -> Array:
        """A row for each moment. Messages are added to the columns `buffers`."""
        moments, messages = self._moments[rank]
        levels = moments @ sizes[self.stages_of[rank]].reshape(moments.shape[1], -1)
        levels.T[buffers] += messages
        return levels

    @cached_property
    def _moments(self) -> list[tuple[Array, Array]]:
        """Per rank, the distinct moments at which an op runs, with the bytes of the messages that are held then."""
        size = self._prices.profile.boundary_bytes / self._prices.grid.tp
        codes: Sequence[Sequence[Instruction]] = self.schedule.orders
        if size or self._validating:
            program = lower(self.schedule, self._costs)
            codes = (add_validation(program) if self._validating else program).instructions
        found = [self._moments_of(code, own) for code, own in zip(codes, self.stages_of, strict=True)]
        return [(np.array(list(f), dtype=float), size * np.array(list(f.values()))) for f in found]

    def _moments_of(self, code: Sequence[Instruction], own: list[int]) -> dict[tuple[float, ...], float]:
        state = [float(slot == _ALWAYS or (slot == _UNSETTLED and self._validating)) for slot in range(_WIDTH)] * len(
            own
        )
        # In 1024ths, whose sums are exact, so that like moments stay alike.
        edges = [round(1024 * edge) / 1024 for edge in accumulate(self._prices.slice_shares.tokens, initial=0)]
        shares, slices = [stop - start for start, stop in pairwise(edges)], len(edges) - 1
        offsets = {stage: index * _WIDTH for index, stage in enumerate(own)}
        moments: dict[tuple[float, ...], float] = {}
        flow, lowered, messages = dataflow(self.schedule), not all(isinstance(op, Op) for op in code), 0.0

        sizes = {message.vocab_kind: flow.relative_size(message) for message in flow.producers}
        consumed = cache(lambda kind, stage: sum(map(flow.relative_size, flow.incoming(Op(kind, stage, 0)))))

        def note(running: int | None = None, share: float = 1, *flags: int) -> None:
            moment = state.copy()
            if running is not None:
                moment[running] = share
            for flag in flags:
                moment[flag] = 1
            key = tuple(moment)
            moments[key] = max(moments.get(key, 0.0), messages)

        for op in code:
            if isinstance(op, Transfer):
                messages += _BUFFERS[type(op)] * sizes[op.message.vocab_kind] * shares[op.message.microbatch % slices]
            elif isinstance(op, CommitUpdate):
                note()
                state[_UNSETTLED::_WIDTH] = [0] * len(own)
            elif isinstance(op, Copy):
                state[offsets[op.stage] + _AWAY] += _LEAVES.get(op.phase, 0) * shares[op.microbatch % slices]
                note()
            if not isinstance(op, Op):
                continue
            share = shares[op.microbatch % slices]
            messages -= consumed(op.kind, op.stage) * share * lowered
            if op.kind in VOCAB_KINDS:
                state[offsets[own[0]] + _SCORES] += ((op.kind is Kind.S) - (op.kind is Kind.T)) * share
                note()
                continue
            at, kind = offsets[op.stage], _KINDS.index(op.kind)
            grads = [at + _GRADS + index for index in _MAKES_GRADS[op.kind]]
            if op.kind in (Kind.B, Kind.BW):
                state[at + _KEY_GRADS] = edges[op.microbatch % slices]
            note(at + _RUNNING + kind, share, *([] if state[grads[-1]] else [at + _FIRST_RUNNING + kind]))
            for index in grads:
                state[index] = 1
            state[at + _HELD] += IN_FLIGHT_CHANGE[op.kind][0] * share
            state[at + _HELD_FOR_WEIGHTS] += IN_FLIGHT_CHANGE[op.kind][1] * share
        for at in offsets.values():
            note(at + _REDUCING)
        return moments


def _memory_terms(price: Any) -> Iterator[tuple[str, int, Array]]:
    """The kind and size of the memory that each slot of a moment stands for."""
    taken = np.minimum(price.activations, price.forward_peak - price.logits)
    yield "weights", _ALWAYS, price.weights
    yield "gradients", _ALWAYS, price.stale_grads
    yield "optimizer", _ALWAYS, price.optimizer
    yield "gradients", _UNSETTLED, price.grads
    yield "optimizer", _UNSETTLED, ROLLBACK_COPIES * price.grads
    yield "activations", _HELD, price.activations
    yield "activations", _HELD_FOR_WEIGHTS, price.deferred_activations
    yield "activations", _AWAY, -price.offloadable
    yield "activations", _KEY_GRADS, price.kv_grads
    yield "activations", _RUNNING, taken
    yield "logits", _RUNNING, price.logits
    yield "logits", _SCORES, price.logit_shard
    yield "buffers", _REDUCING, price.reduce_peak
    scratch = (price.forward_peak - taken - price.logits, price.backward_peak, price.weight_peak, price.fused_peak)
    # A stage's first op of a kind makes gradients while it frees activations.
    made = (
        price.forward_grads,
        np.maximum(0, price.backward_grads + np.minimum(0, price.deferred_activations - price.activations)),
        np.maximum(0, price.weight_grads - price.deferred_activations),
        np.maximum(0, price.backward_grads + price.weight_grads - price.activations),
    )
    for index, size in enumerate((price.forward_grads, price.backward_grads, price.weight_grads)):
        yield "gradients", _GRADS + index, size
    for kind in range(len(_KINDS)):
        yield "buffers", _RUNNING + kind, scratch[kind]
        yield "gradients", _FIRST_RUNNING + kind, made[kind]
