"""One rank's running pipeline: from a batch to its loss and gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fullpipe.attention.kernels import without_cudnn
from fullpipe.distributed.mesh import Mesh
from fullpipe.distributed.transport import Transport, warm_up_links
from fullpipe.errors import FullpipeError
from fullpipe.features.experts.dispatch import Dispatcher
from fullpipe.features.experts.load import ExpertLoad, TokenCountingCut
from fullpipe.features.objectives.loss_tracker import LossTracker
from fullpipe.features.objectives.objective import Objective
from fullpipe.features.offload.activations import Offloader
from fullpipe.features.offload.work import OffloadingWork
from fullpipe.features.vocabulary.work import VocabParallel
from fullpipe.launch import watchdog
from fullpipe.models.randomness import derive_seed
from fullpipe.planner.layout import Layout
from fullpipe.runtime.batching import Batch, PendingBatch
from fullpipe.runtime.executor import Executor
from fullpipe.runtime.formats import BatchFormat
from fullpipe.runtime.loss_parameters import LossParameters, LossReport
from fullpipe.runtime.optimizer_guard import OptimizerGuard
from fullpipe.runtime.programs import Programs
from fullpipe.runtime.weights import Weights
from fullpipe.schedule import Instruction, Timeline, cached_dataflow, dataflow
from fullpipe.stages.local_model import LocalModel
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import Stage
from fullpipe.stages.work import StageWork, Work

_NO_GRADIENT = (
    "the objective's result has no gradient, so it would train nothing; compute it from the values that it is given, "
    "without detach(), item() or no_grad()."
)


class BackgroundFailure(NamedTuple):
    """A failure outside the steps, such as that of a background save, at which the next step must stop."""

    has_failed: Callable[[], bool] = lambda: False
    raise_failure: Callable[[], None] = lambda: None


class Engine:
    def __init__(
        self,
        mesh: Mesh,
        local_model: LocalModel,
        layout: Layout,
        batch_format: BatchFormat,
        seed: int,
        may_differ: bool,
        vocabulary: VocabParallel | None = None,
        dispatcher: Dispatcher | None = None,
        load: ExpertLoad | None = None,
    ) -> None:
        """`may_differ` says that each rank brought weights of its own, and did not read them from one source."""
        warm_up_links(mesh, dataflow(layout.schedule).links)
        self.mesh, self.local_model, self.layout, self._batch_format = mesh, local_model, layout, batch_format
        grid = layout.prices.grid
        self.weights = Weights(mesh, local_model, may_differ, grid.reshard, grid.offload_optimizer)
        self.transport, self.offloader = Transport(mesh), Offloader(mesh.device)
        self._dispatcher, self.load = dispatcher, load
        if dispatcher and self.weights.resharder:
            dispatcher.unshard_block = self.weights.resharder.unshard_block
        self.programs = Programs(layout, self.weights.ties, mesh.fsdp)
        self.seed, self.step = seed, 0  # every dropout mask follows from these two
        self.last_schedule = layout.schedule  # as it was last run
        self.metrics: dict[str, float] = {}  # the objective's, in the latest step
        self.loss_sums = torch.zeros(3, device="cpu")  # of the latest `whole_step`, over all ranks
        self._microbatches = layout.schedule.microbatches
        self._latest, self._vocabulary = self.make_executor(), vocabulary
        self.optimizer_guard, self.background_failure = (
            OptimizerGuard(mesh, local_model, self.weights),
            BackgroundFailure(),
        )
        findings = batch_format.user_loss.tracker if batch_format.user_loss else LossTracker()
        findings.model_weights = self.weights.unsharded_parameters()
        findings.head_ranks = mesh.ranks_at(layout.schedule.placement[-1]) if mesh.pp > 1 else None
        self.loss_parameters = LossParameters(mesh, findings, self._has_loss, layout.schedule.weight_versions > 1)

    @property
    def uses_document_attention(self) -> bool:
        return getattr(self._batch_format, "boundaries", None) is not None

    def make_executor(self) -> Executor:
        lockstep = [one for one in (self.weights.resharder, self._dispatcher) if one]
        return Executor(self.mesh, self.transport, self.weights, self.offloader, lockstep)

    def make_work(self, microbatches: Sequence[Microbatch], training: bool) -> StageWork:
        schedule, vocabulary = self.layout.schedule, self._vocabulary
        flow = cached_dataflow(schedule.placement, schedule.vocab_parallel, training)
        cuts = vocabulary.cuts if vocabulary else self.local_model.cuts
        stages = {
            index: Stage(TokenCountingCut(cut, self.load) if self.load and training else cut, microbatches)
            for index, cut in cuts.items()
        }
        return vocabulary.work(stages, flow, microbatches, training) if vocabulary else StageWork(stages, flow)

    def prepare_batch(
        self, batch: Batch | None, step: int, objective: Objective | None = None, training: bool = True
    ) -> PendingBatch:
        """Start splitting a batch and comparing it with the other ranks'. None says that the data has ended."""
        self.mesh.activate_timeout()
        seed, alarm = (
            derive_seed(self.seed, step),
            self.background_failure.has_failed() or (training and self.optimizer_guard.has_stale_gradients()),
        )
        return PendingBatch(batch, self._microbatches, self._batch_format, self.mesh, seed, objective, training, alarm)

    def run_step(self, batch: Batch, training: bool, objective: Objective | None = None) -> Tensor:
        """The batch's loss, with gradients finished if `training`."""
        intake = self._take_now(batch, objective, training)
        sums = self.run(intake, training)
        assert sums is not None
        report, has_metrics = self.loss_report(intake, training), False
        flags = self.weights.used_flags() if training else []
        if flags or self.loss_functions(objective):
            summed = self.mesh.all_reduce(
                torch.tensor([bool(report), self.has_metrics(intake), *flags], dtype=torch.int32)
            )
            has_report, has_metrics, *users = summed.tolist()
            self.weights.drop_unused_grads(users)
            if has_report:
                self._share(report, training)
        self.sum_metrics(intake, has_metrics)
        if training and self.load and self.load.updates_biases:
            self.load.update_biases(self.mesh.all_reduce(self.load.counts()))
        self.loss_sums = self.mesh.all_reduce(sums)
        return self.loss_sums[0].clone()

    def _share(self, report: LossReport, training: bool) -> None:
        try:
            self.loss_parameters.synchronize(report)
        except FullpipeError:
            if training:  # they are those of only a part of the batch
                for weight in (*self.weights.parameters.values(), *self.loss_parameters.parameters()):
                    weight.grad = None
            raise

    def loss_functions(self, objective: Objective | None) -> dict[str, object]:
        """The user's own code that computes a step's loss, by its argument's name."""
        if objective:
            return {"objective": objective.function}
        return {"loss_fn": own_loss.function} if (own_loss := self._batch_format.user_loss) else {}

    def loss_report(self, intake: PendingBatch, training: bool, optimizer: Optimizer | None = None) -> LossReport:
        """What the objective or the loss_fn did on this rank, in a step that has just run."""
        findings, scorings = self.loss_parameters.tracker, [one for one in intake.objective_calls if one.inputs]
        if refusal := intake.loss_fn_error():
            findings.record_failure(refusal)
        is_constant = training and self._has_loss and not any(scoring.has_gradient for scoring in scorings)
        if is_constant and any(scoring.result[0] for scoring in scorings):
            findings.record_failure(FullpipeError(_NO_GRADIENT))
        return self.loss_parameters.take_report(self.loss_functions(intake.objective), optimizer)

    def raise_background_failure(self, intake: PendingBatch) -> None:
        """Collective. Raise on all ranks what has gone wrong on any of them outside the steps."""
        if intake.has_background_failure():
            with self.mesh.sync_errors():
                self.background_failure.raise_failure()
                if intake.training:
                    self.optimizer_guard.check_zeroed()

    def objective_inputs(self, batch: Batch) -> list[Tensor]:
        """What an objective would get for each of this replica's micro-batches, on every rank."""
        self.run(intake := self._take_now(batch, Objective(None), False), training=False)
        own = [scoring.values().cpu() for scoring in intake.objective_calls] if self._has_loss else []
        found = self.mesh.all_gather_object(own)[
            self.mesh.global_rank_of(self.layout.schedule.placement[-1]) - self.mesh.tp_rank
        ]
        return [values.to(self.mesh.device) for values in found]

    def has_metrics(self, intake: PendingBatch) -> bool:
        """Whether the objective reported any on this rank."""
        return self._has_loss and any(scoring.result[1] for scoring in intake.objective_calls)

    def sum_metrics(self, intake: PendingBatch, any_rank_has_some: bool) -> None:
        """Over the micro-batches and replicas of a step that has run."""
        self.metrics = {}
        if any_rank_has_some:
            parts = [scoring.result[1] for scoring in intake.objective_calls if self._has_loss]
            for theirs in self.mesh.all_gather_object(
                [(name, float(value)) for part in parts for name, value in part.items()]
            ):
                for name, value in theirs:
                    self.metrics[name] = self.metrics.get(name, 0.0) + value

    def _take_now(self, batch: Batch, objective: Objective | None, training: bool) -> PendingBatch:
        if batch is None:
            raise FullpipeError("a batch cannot be None; a replica whose data has ended passes an empty list.")
        intake = self.prepare_batch(batch, self.step, objective, training)
        self.raise_background_failure(intake)
        return intake

    @property
    def _has_head(self) -> bool:
        return self.mesh.pp_rank == self.layout.schedule.placement[-1]

    @property
    def _has_loss(self) -> bool:
        return self._has_head and not self.mesh.tp_rank

    def run(self, intake: PendingBatch, training: bool, settle: Callable[[], bool] | None = None) -> Tensor | None:
        """This rank's `own_sums`. None if `settle`, which validates the step before, called this one off."""
        microbatches, most = intake.microbatches(self.loss_parameters.tracker)
        own = len(microbatches) // self.layout.schedule.slices
        if training and intake.objective and self._vocabulary and self.layout.schedule.slices > 1:
            # A slice's T runs before the row's last F, so the objective's gradient takes a forward pass of its own.
            code = self.programs.step(own, most, False).instructions[self.mesh.pp_rank]
            self.execute(self.make_executor(), code, self.make_work(microbatches, False), False, None)
        program = self.programs.step(own, most, training, validating=settle is not None)
        self.last_schedule, code, work = (
            program.schedule,
            program.instructions[self.mesh.pp_rank],
            self.make_work(microbatches, training),
        )
        return (
            self.local_sums(work, intake) if self.execute(self.make_executor(), code, work, training, settle) else None
        )

    def execute(
        self,
        executor: Executor,
        code: Sequence[Instruction],
        work: Work,
        training: bool,
        settle: Callable[[], bool] | None,
    ) -> bool:
        device, self._latest = self.mesh.device, executor
        self.mesh.activate_timeout()
        watchdog.end_startup()
        # Stages reseed the generator, and the caller's own random numbers must not notice.
        own_random = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
        with watchdog.enforce_timeout("a step"), own_random, torch.set_grad_enabled(training), without_cudnn():
            for one in (self.weights, self._dispatcher, self.load):
                if one is not None:
                    one.begin_step(training)
            offloading = OffloadingWork(work, self.offloader, code)
            with self.offloader.step(self.weights.device_tensors() if offloading.chosen else ()):
                done = executor.run(code, offloading if offloading.chosen else work, settle or (lambda: True))
            self.weights.end_step()
        return done

    def local_sums(self, work: StageWork, intake: PendingBatch) -> Tensor:
        """This rank's part of the loss, of the accuracy, and of the share of the labels that the accuracy covers."""
        zero = torch.zeros((), device=self.mesh.device)
        # Under tp every rank with the head calls the objective alike, so that any state of it stays the same on all.
        parts = [(scoring.result[0], 1.0) for scoring in intake.objective_calls if self._has_head]
        if not self._has_loss:
            return zero.repeat(3)

        def weighted(pairs: list[tuple[Tensor, float]]) -> Tensor:
            # A tensor of the weights would be copied from the host, which would wait there for the whole step.
            return torch.stack([value.float() * weight for value, weight in pairs]).sum() if pairs else zero

        losses, known = [*work.losses, *parts], work.accuracies
        return torch.stack([weighted(losses), weighted(known), zero + sum(weight for _, weight in known)])

    def busy_and_elapsed_seconds(self) -> tuple[float, float]:
        """How long this rank computed in the latest step, and how long it took to its last op's end."""
        events = self._latest.timer.events()
        return sum(end - start for _, start, end in events), events[-1].end if events else 0.0

    def timeline(self) -> Timeline:
        mesh, events = self.mesh, self.mesh.all_gather_object(self._latest.timer.events())
        ranks, schedule = tuple(events[mesh.global_rank_of(rank)] for rank in range(mesh.pp)), self.layout.schedule
        return Timeline(schedule.placement, ranks, schedule.slices)
