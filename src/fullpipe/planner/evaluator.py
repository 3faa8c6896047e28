"""The step time and peak memory of one schedule, under many partitions at once.

Arrays have the partitions along their last axis.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from fullpipe.costs.partition import StageRecompute
from fullpipe.lowering import lower_unverified
from fullpipe.planner.plan import Memory
from fullpipe.planner.stage_costs import StageCost, StageCosts
from fullpipe.schedule import VOCAB_KINDS, CommitUpdate, Costs, Instruction, Kind, Op, Schedule, StepSpec, dataflow
from fullpipe.schedule.instructions import AwaitReceive, Copy, CopyPhase, FreeSend, Receive, Recompute, Send, Transfer
from fullpipe.schedule.memory import IN_FLIGHT_CHANGE
from fullpipe.schedule.simulate import time_ops

Array = Any

_KINDS = (Kind.F, Kind.B, Kind.W, Kind.BW)
# A rank's memory state is a vector with these slots for each of its stages: the micro-batches in flight, the
# gradients that exist, and the op that runs. A slice counts for its share of the tokens.
_ALWAYS, _IN_FLIGHT, _DEFERRED, _GRADS, _RUNNING, _FIRST_RUNNING = 0, 1, 2, 3, 6, 10
_REDUCING, _ROLLBACK, _LOGIT_SHARD, _KV_GRADS, _OFFLOADED, _REBUILT, _WIDTH = 14, 15, 16, 17, 18, 19, 20
_MAKES_GRADS = {Kind.F: (0,), Kind.B: (1,), Kind.W: (2,), Kind.BW: (1, 2)}
_BUFFER_CHANGE: dict[type, int] = {Send: 1, Receive: 1, AwaitReceive: 0, FreeSend: -1}
_OFFLOAD_CHANGE = {CopyPhase.AWAIT_OFFLOAD: 1, CopyPhase.RELOAD: -1}
ROLLBACK_COPIES = 3  # that post-validation keeps until it commits: a weight and AdamW's two states


class StepTime(NamedTuple):
    """The seconds of a step's three phases: the pipeline, the all-reduce of tied weights, and the update."""

    pipeline: Array  # with the data-parallel collectives that it does not hide
    tied: Array
    update: Array

    @property
    def seconds(self) -> Array:
        return self.pipeline + self.tied + self.update


class ScheduleEvaluator:
    """The step time and memory of one schedule for any `cost_table`.

    `costs` decide when messages are posted, and so how many buffers are held. `validating` counts the rollback copy of
    post-validation.
    """

    def __init__(self, schedule: Schedule, costs: Costs, stage_costs: StageCosts, validating: bool = False) -> None:
        self.schedule, self._validating = schedule, validating
        self._costs, self.stage_costs = costs, stage_costs
        placement = schedule.placement
        self.stages_of = [[s for s, home in enumerate(placement) if home == rank] for rank in range(schedule.pp)]

    def cost_table(self, partitions: Sequence[Sequence[int]], recompute: Sequence[Sequence[StageRecompute]]) -> Any:
        """Returns a `StageCost` of arrays indexed by (stage, partition). Each partition has its row of `recompute`."""
        rows = list(map(self.stage_costs.stages, partitions, repeat(self.schedule.placement), recompute))
        distinct: dict[int, StageCost] = {id(cost): cost for row in rows for cost in row}
        places = {key: index for index, key in enumerate(distinct)}
        indices = np.array([[places[id(cost)] for cost in row] for row in rows])
        return StageCost._make(np.array(list(distinct.values()), dtype=float).T[:, indices.T])

    def step_time(self, table: Any) -> StepTime:
        """Simulates a step under each partition of the table.

        Under FSDP a rank all-gathers its stages' weights in turn. It reduces their gradients as each stage finishes.
        """
        placement, stage_costs = self.schedule.placement, self.stage_costs
        is_single = table.forward.shape[1] == 1

        def by_stage(times: Array) -> tuple[Any, ...]:
            return tuple(times[:, 0].tolist() if is_single else times)  # floats walk several times as fast

        f, b, w = map(by_stage, table[:3])
        costs = replace(self._costs, forward=f, backward=b, weight=w)
        costs = replace(costs, recompute=by_stage(table.recomputation)) if costs.rebuilds else costs
        ready: dict[int, Array] = {}
        for stages in self.stages_of:
            ready.update(zip(stages, by_stage(table.gather[stages].cumsum(0)), strict=True))
        ends: dict[int, Array] = {}
        for op, _, end in time_ops(self.schedule, costs, ready, max if is_single else np.maximum):
            ends.pop(op.stage, None)  # so that `ends` lists the stages in the order in which they finish
            ends[op.stage] = end
        reduced = [0.0] * self.schedule.pp
        for stage, end in ends.items():
            reduced[placement[stage]] = np.maximum(reduced[placement[stage]], end) + table.reduce[stage]
        tied = 0.0
        if stage_costs.tied_bytes and placement[0] != placement[-1]:
            tied = stage_costs.cost_model.tied_all_reduce_seconds(stage_costs.tied_bytes)
        return StepTime(np.max(reduced, 0), tied, np.max([table.update[stages].sum(0) for stages in self.stages_of], 0))

    def peak_bytes(self, table: Any) -> Array:
        """Returns the peak memory, indexed by (rank, partition)."""
        sizes = np.zeros((self.schedule.stages, _WIDTH, table.activations.shape[1]))
        for _, slot, size in _memory_terms(table):
            sizes[:, slot] += size
        return np.array([self._levels(sizes, rank).max(0) for rank in range(self.schedule.pp)])

    def peak_memory(self, table: Any) -> tuple[Memory, ...]:
        """Returns each rank's peak memory by kind, under the table's first partition."""
        sizes = np.zeros((self.schedule.stages, _WIDTH, len(Memory._fields)))
        for kind, slot, size in _memory_terms(table):
            sizes[:, slot, Memory._fields.index(kind)] += size[:, 0]
        ranks = (self._levels(sizes, rank, buffers=-1) for rank in range(self.schedule.pp))
        return tuple(Memory(*map(round, levels[levels.sum(1).argmax()])) for levels in ranks)

    def host_memory(self, table: Any) -> tuple[int, ...]:
        """Returns each rank's peak of offloaded bytes, with copies under way, under the first partition."""
        sizes = []
        for stages, (states, _) in zip(self.stages_of, self._states, strict=True):
            away = states[:, _OFFLOADED::_WIDTH] @ table.activations[stages, 0]
            copying = 2 * table.activations[stages, 0].max() * away.any()
            sizes.append(table.on_host[stages, 0].sum() + away.max() + copying)
        return tuple(map(round, sizes))

    def _levels(self, sizes: Array, rank: int, buffers: int | slice = slice(None)) -> Array:
        """Returns a row of bytes for each of a rank's memory states, with messages in the columns `buffers`."""
        states, messages = self._states[rank]
        levels = states @ sizes[self.stages_of[rank]].reshape(states.shape[1], -1)
        levels.T[buffers] += messages
        return levels

    @cached_property
    def _states(self) -> list[tuple[Array, Array]]:
        """For each rank, its distinct memory states, and the most bytes of message buffers in each."""
        size = self.stage_costs.profile.boundary_bytes / self.stage_costs.config.parallel.tp
        codes: Sequence[Sequence[Instruction]] = self.schedule.orders
        if size or self._validating:
            step = StepSpec(self.schedule, self._costs, post_validation=self._validating)
            codes = lower_unverified(step).instructions
        found = [self._rank_states(code, stages) for code, stages in zip(codes, self.stages_of, strict=True)]
        return [(np.array(list(f), dtype=float), size * np.array(list(f.values()))) for f in found]

    def _rank_states(self, code: Sequence[Instruction], stages: list[int]) -> dict[tuple[float, ...], float]:
        """Walks a rank's instructions, and maps each memory state to the most messages held in it."""
        state = [0.0] * _WIDTH
        state[_ALWAYS], state[_ROLLBACK] = 1.0, float(self._validating)
        state *= len(stages)
        # In 1024ths, whose sums are exact, so that equal states compare equal.
        edges = [round(1024 * edge) / 1024 for edge in accumulate(self.stage_costs.slice_shares.tokens, initial=0)]
        shares, slices = [stop - start for start, stop in pairwise(edges)], len(edges) - 1
        offsets = {stage: index * _WIDTH for index, stage in enumerate(stages)}
        states: dict[tuple[float, ...], float] = {}
        flow, messages = dataflow(self.schedule), 0.0
        lowered = not all(isinstance(op, Op) for op in code)

        sizes = {message.vocab_kind: flow.relative_size(message) for message in flow.producers}
        consumed = cache(lambda kind, stage: sum(map(flow.relative_size, flow.incoming(Op(kind, stage, 0)))))

        def record(running: int | None = None, share: float = 1, *flags: int) -> None:
            snapshot = state.copy()
            if running is not None:
                snapshot[running] = share
            for flag in flags:
                snapshot[flag] = 1
            key = tuple(snapshot)
            states[key] = max(states.get(key, 0.0), messages)

        for op in code:
            if isinstance(op, Transfer):
                message = op.message
                messages += _BUFFER_CHANGE[type(op)] * sizes[message.vocab_kind] * shares[message.microbatch % slices]
            elif isinstance(op, CommitUpdate):
                record()
                state[_ROLLBACK::_WIDTH] = [0] * len(stages)
            elif isinstance(op, Copy):
                moved = _OFFLOAD_CHANGE.get(op.phase, 0) * shares[op.microbatch % slices]
                state[offsets[op.stage] + _OFFLOADED] += moved
                record()
            elif isinstance(op, Recompute):  # its B then starts beside the blocks that are rebuilt already
                at, share = offsets[op.op.stage], shares[op.op.microbatch % slices]
                state[at + _REBUILT] = (op.blocks - self._costs.rebuilds[op.op.stage].free_blocks) * share
                record(at + _RUNNING + _KINDS.index(Kind.BW), share)
                state[at + _REBUILT] = 0
            if not isinstance(op, Op):
                continue
            share = shares[op.microbatch % slices]
            messages -= consumed(op.kind, op.stage) * share * lowered
            if op.kind in VOCAB_KINDS:
                state[offsets[stages[0]] + _LOGIT_SHARD] += ((op.kind is Kind.S) - (op.kind is Kind.T)) * share
                record()
                continue
            at, kind = offsets[op.stage], _KINDS.index(op.kind)
            grads = [at + _GRADS + index for index in _MAKES_GRADS[op.kind]]
            if op.kind in (Kind.B, Kind.BW):
                state[at + _KV_GRADS] = edges[op.microbatch % slices]
            record(at + _RUNNING + kind, share, *([] if state[grads[-1]] else [at + _FIRST_RUNNING + kind]))
            for index in grads:
                state[index] = 1
            state[at + _IN_FLIGHT] += IN_FLIGHT_CHANGE[op.kind][0] * share
            state[at + _DEFERRED] += IN_FLIGHT_CHANGE[op.kind][1] * share
        for at in offsets.values():
            record(at + _REDUCING)
        return states


def _memory_terms(table: Any) -> Iterator[tuple[str, int, Array]]:
    """Yields (kind of memory, slot, bytes) for what one unit in each slot of a memory state takes."""
    saved = np.minimum(table.activations, table.forward_peak - table.logits)
    yield "weights", _ALWAYS, table.weights
    yield "gradients", _ALWAYS, table.stale_grads
    yield "optimizer", _ALWAYS, table.optimizer
    yield "gradients", _ROLLBACK, table.grads
    yield "optimizer", _ROLLBACK, ROLLBACK_COPIES * table.grads
    yield "activations", _IN_FLIGHT, table.activations
    yield "activations", _DEFERRED, table.deferred_activations
    yield "activations", _REBUILT, table.rebuilt
    yield "activations", _OFFLOADED, -table.offloadable
    yield "activations", _KV_GRADS, table.kv_grads
    yield "activations", _ALWAYS, table.prefixes
    yield "activations", _RUNNING, saved
    yield "logits", _RUNNING, table.logits
    yield "logits", _LOGIT_SHARD, table.logit_shard
    yield "buffers", _REDUCING, table.reduce_peak
    scratch = (table.forward_peak - saved - table.logits, table.backward_peak, table.weight_peak, table.fused_peak)
    # A stage's first op of a kind makes gradients while it frees activations.
    made = (
        table.forward_grads,
        np.maximum(0, table.backward_grads + np.minimum(0, table.deferred_activations - table.activations)),
        np.maximum(0, table.weight_grads - table.deferred_activations),
        np.maximum(0, table.backward_grads + table.weight_grads - table.activations),
    )
    for index, size in enumerate((table.forward_grads, table.backward_grads, table.weight_grads)):
        yield "gradients", _GRADS + index, size
    for kind in range(len(_KINDS)):
        yield "buffers", _RUNNING + kind, scratch[kind]
        yield "gradients", _FIRST_RUNNING + kind, made[kind]
