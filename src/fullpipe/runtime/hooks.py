"""The one place where optional features hook into a step, so that the engine and the executor need not name them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from fullpipe.features.compiled.compiler import Compiler
from fullpipe.features.experts.dispatch import Dispatcher
from fullpipe.features.experts.load import ExpertLoad
from fullpipe.features.offload.activations import Offloader
from fullpipe.features.prefixes.sharer import Sharer
from fullpipe.features.vocabulary.work import VocabParallel
from fullpipe.runtime.executor import Handler, RunNested
from fullpipe.runtime.weights import Weights
from fullpipe.schedule import (
    Action,
    AllReduceTied,
    Collective,
    Copy,
    Instruction,
    PairedOps,
    Recompute,
    Schedule,
    cached_dataflow,
)
from fullpipe.stages.global_state import borrow_global_state
from fullpipe.stages.local_model import LocalModel
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import Stage
from fullpipe.stages.work import StageWork, Work


class FeatureHooks:
    """A rank's vocabulary and expert parallelism, expert load counters, compiler, offload and shared prefixes."""

    sharer: Sharer | None = None

    def __init__(
        self,
        local_model: LocalModel,
        schedule: Schedule,
        device: torch.device,
        vocabulary: VocabParallel | None = None,
        dispatcher: Dispatcher | None = None,
        expert_load: ExpertLoad | None = None,
        compiler: Compiler | None = None,
    ) -> None:
        self._cuts = vocabulary.cuts if vocabulary else local_model.cuts
        self._schedule, self._device, self._context = schedule, device, local_model.context
        self._vocabulary = vocabulary
        self._dispatcher = dispatcher
        self.expert_load = expert_load
        self._compiler = compiler
        self.offloader = Offloader(device, local_model.context)
        # A slice's T runs before its row's last F, so an objective's gradient then takes a forward pass of its own.
        self.objective_needs_extra_forward = vocabulary is not None and schedule.slices > 1
        self.trunk_takes_objective = vocabulary is None or self.objective_needs_extra_forward  # the trunk's T does too

    def make_handlers(self, weights: Weights) -> dict[type, Handler]:
        """Returns the executor's handler for each type of instruction that it does not run itself."""
        if self._dispatcher and weights.resharder:
            self._dispatcher.unshard_block = weights.resharder.unshard_block
        # These have collectives within an op, which a replica that lacks the op must still post.
        lockstep = [feature for feature in (weights.resharder, self._dispatcher) if feature]

        def run_collective(collective: Collective, _: RunNested) -> None:
            if collective.op is None:
                weights.run_collective(collective)
            elif collective.action is Action.ENTER:
                for feature in lockstep:
                    feature.enter(collective.op)
            else:
                for feature in reversed(lockstep):
                    feature.leave()

        def run_pair(pair: PairedOps, run: RunNested) -> None:
            assert self._dispatcher is not None
            self._dispatcher.run_paired(partial(run, pair.forward), partial(run, pair.backward))

        def run_recompute(recompute: Recompute, run: RunNested) -> None:
            with self._context.override(blocks_ahead=recompute.blocks):
                run([recompute.op])

        return {
            Recompute: run_recompute,
            Collective: run_collective,
            PairedOps: run_pair,
            Copy: lambda copy, _: self.offloader.run(copy),
            AllReduceTied: lambda tied, _: weights.all_reduce_tied(tied.ranks),
        }

    def make_work(self, microbatches: Mapping[int, Microbatch], training: bool) -> StageWork:
        flow = cached_dataflow(self._schedule.placement, self._schedule.vocab_parallel, training)
        stages = {index: Stage(cut, microbatches) for index, cut in self._cuts.items()}
        if self._vocabulary:
            return self._vocabulary.work(stages, flow, microbatches, training)
        return StageWork(stages, flow)

    @contextmanager
    def running_step(self, code: Sequence[Instruction], work: Work, weights: Weights, training: bool) -> Iterator[Work]:
        """Readies the weights and the features for one run of `code`, and yields the work to run it with."""
        with borrow_global_state(self._device):
            weights.begin_step(training)
            for feature in (self._dispatcher, self.expert_load, self._compiler):
                if feature is not None:
                    feature.begin_step(training)
            with self.offloader.step(code, work, weights.device_tensors) as step_work:
                yield step_work
            weights.end_step()
