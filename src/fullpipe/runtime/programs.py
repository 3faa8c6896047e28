"""A layout's verified programs, for whatever numbers of micro-batches its steps turn out to have."""

from collections.abc import Sequence
from functools import lru_cache

from fullpipe.features.experts.lowering import adjacent, join_pairs
from fullpipe.planner.layout import Layout
from fullpipe.schedule import (
    Instruction,
    Op,
    Program,
    add_collectives,
    add_lockstep,
    add_validation,
    first_microbatches,
    lower,
    verify,
    window,
)
from fullpipe.schedule.families.one_f_one_b import one_f_one_b

_KEPT = 64


class Programs:
    def __init__(self, layout: Layout, ties: Sequence[tuple[int, ...]], sharded: bool) -> None:
        self._layout, self._costs, self._ties, self._sharded = layout, layout.costs, ties, sharded
        self.step, self.window = lru_cache(_KEPT)(self._step), lru_cache(_KEPT)(self._window)
        self._fullest = lru_cache(_KEPT)(self._lower)

    def _step(self, own: int, most: int, training: bool, validating: bool = False) -> Program:
        """For a replica with `own` micro-batches, when the fullest replica has `most`."""
        most = max(most, 1)  # a step without any still sums the gradients that are there
        fullest, pairs = self._fullest(most, training)
        replicas = [first_microbatches(fullest, own), fullest] if own < most else [fullest]
        replicas = [add_validation(program) if validating else program for program in replicas]
        verify(*replicas)
        return join_pairs(replicas[0], pairs) if pairs else replicas[0]

    def _window(self, own: int, following: int, begun: bool) -> tuple[tuple[Instruction, ...], ...]:
        """For a step of a schedule that never flushes, when the next step has `following` micro-batches."""
        pp = self._layout.schedule.pp
        return window(
            self._layout.with_vocabulary_passes(one_f_one_b(pp, own + min(following, pp - 1))),
            self._costs,
            own,
            begun,
            self._ties,
        )

    def _lower(self, microbatches: int, training: bool) -> tuple[Program, dict[Op, Op]]:
        schedule, costs = self._layout.schedule_for(microbatches), self._costs
        grid = self._layout.prices.grid
        pairing = self._layout.paired_ops(schedule) if training else None
        program = lower(schedule, costs, self._ties, pairing) if training else lower(schedule.forward_only(), costs)
        program = add_collectives(program, gather=self._sharded, reduce=training)
        pairs = adjacent(program, pairing.pairs) if pairing else {}
        return add_lockstep(program, wide=grid.ep == 1) if grid.reshard or grid.ep > 1 else program, pairs
