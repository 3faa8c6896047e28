"""A pipeline's cache of verified programs, for whatever numbers of micro-batches its steps turn out to have."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from fullpipe.lowering import lower
from fullpipe.planner.layout import Layout
from fullpipe.schedule import Program, StepSpec, Window
from fullpipe.schedule.families.one_f_one_b import one_f_one_b
from fullpipe.schedule.ops import Trunk

_CACHE_SIZE = 64


class StepSize(NamedTuple):
    microbatches: int
    trunk: Trunk = ()


class Programs:
    """Describes each kind of step as a `StepSpec` and lowers it. Each result is verified and cached."""

    def __init__(self, layout: Layout, tied_ranks: Sequence[tuple[int, ...]]) -> None:
        parallel = layout.config.parallel
        self._layout = layout
        self._training = StepSpec(
            layout.schedule,
            layout.costs,
            tied_ranks=tied_ranks,
            all_gather_weights=parallel.fsdp,
            reduce_gradients=True,
            lockstep=parallel.has_lockstep,
            lockstep_spans_messages=parallel.ep == 1,
            overlap_gain=layout.overlap_gain,
        )
        self._forward_only = replace(
            self._training, forward_only=True, tied_ranks=(), reduce_gradients=False, overlap_gain=None
        )
        self._schedule_for = lru_cache(_CACHE_SIZE)(layout.schedule_for)
        self.step = lru_cache(_CACHE_SIZE)(self._lower_step)
        self.window = lru_cache(_CACHE_SIZE)(self._lower_window)
        self.all_gather_weights = lru_cache(1)(self._lower_all_gather)

    def _lower_step(self, own: StepSize, most: StepSize, training: bool, post_validation: bool = False) -> Program:
        """Returns the program of a replica whose step has the size `own`, within the `most` of all replicas."""
        most = StepSize(max(most.microbatches, 1), most.trunk)  # an empty step still reduces the gradients that exist
        step = replace(
            self._training if training else self._forward_only,
            schedule=self._schedule_for(most.microbatches),
            num_microbatches=None if own == most else own.microbatches,
            trunk=most.trunk,
            own_trunk=own.trunk,
            post_validation=post_validation,
        )
        return lower(step)

    def _lower_window(self, count: int, next_count: int, is_warmed_up: bool) -> Program:
        """Returns the program of a PipeDream-2BW step with `count` micro-batches, when the next has `next_count`."""
        pp = self._layout.schedule.pp
        schedule = self._layout.with_vocabulary_passes(one_f_one_b(pp, count + min(next_count, pp - 1)))
        window = Window(count, is_warmed_up)
        return lower(StepSpec(schedule, self._training.costs, tied_ranks=self._training.tied_ranks, window=window))

    def _lower_all_gather(self) -> Program:
        """Returns a program that runs no op, and only all-gathers the weights of every stage under FSDP."""
        return lower(replace(self._forward_only, schedule=self._schedule_for(1), num_microbatches=0, lockstep=False))
