"""One rank's running pipeline, which takes a batch to its loss and gradients."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fullpipe.distributed.mesh import Mesh
from fullpipe.distributed.transport import Transport, warm_up_links
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.loss_tracker import LossTracker
from fullpipe.features.objectives.objective import Objective
from fullpipe.launch import watchdog
from fullpipe.models.devices import download, upload
from fullpipe.models.randomness import derive_seed
from fullpipe.planner.layout import Layout
from fullpipe.runtime.batching import Batch, PendingBatch
from fullpipe.runtime.executor import Executor
from fullpipe.runtime.formats import BatchFormat
from fullpipe.runtime.hooks import FeatureHooks
from fullpipe.runtime.loss_parameters import LossParameters, LossReport
from fullpipe.runtime.optimizer_guard import OptimizerGuard
from fullpipe.runtime.programs import Programs
from fullpipe.runtime.weights import Weights
from fullpipe.schedule import Program, Timeline, dataflow
from fullpipe.stages.local_model import LocalModel
from fullpipe.stages.work import StageWork, Work

_NO_GRADIENT = (
    "the objective's result has no gradient, so it would train nothing; compute it from the values that it is given, "
    "without detach(), item() or no_grad()."
)


class BackgroundFailure(NamedTuple):
    """Callbacks that poll and raise a failure outside the steps, such as a background save's, to stop the next step."""

    has_failed: Callable[[], bool] = lambda: False
    raise_failure: Callable[[], None] = lambda: None


class Engine:
    """One rank's weights, programs and transport, with the methods that run a step on them."""

    def __init__(
        self,
        mesh: Mesh,
        local_model: LocalModel,
        layout: Layout,
        batch_format: BatchFormat,
        seed: int,
        may_differ: bool,
        hooks: FeatureHooks,
    ) -> None:
        """`may_differ` says that each rank brought weights of its own, so they are broadcast from the first copy."""
        schedule = layout.schedule
        warm_up_links(mesh, dataflow(schedule).links)
        self.mesh = mesh
        self.local_model = local_model
        self.layout = layout
        self.hooks = hooks
        self._batch_format = batch_format
        self._num_microbatches = schedule.microbatches  # which takes a walk over all ops
        self._has_head = mesh.pp_rank == schedule.placement[-1]
        self._has_loss = self._has_head and not mesh.tp_rank  # true on one rank of each replica

        self.weights = Weights(mesh, local_model, layout.config, may_differ)
        self.transport = Transport(mesh)
        self.programs = Programs(layout, self.weights.ties)
        self._handlers = hooks.make_handlers(self.weights)
        self.optimizer_guard = OptimizerGuard(mesh, local_model, self.weights)
        self.background_failure = BackgroundFailure()
        tracker = batch_format.user_loss.tracker if batch_format.user_loss else LossTracker()
        tracker.model_weights = self.weights.unsharded_parameters()
        tracker.head_ranks = mesh.ranks_at(schedule.placement[-1]) if mesh.pp > 1 else None
        self.loss_parameters = LossParameters(mesh, tracker, self._has_loss, schedule.weight_versions > 1)

        self.seed, self.step = seed, 0  # every dropout mask follows from these two
        # What the latest step left behind.
        self.last_executor = self.make_executor()
        self.last_schedule = schedule
        self.metrics: dict[str, float] = {}  # the objective's
        self.loss_sums = torch.zeros(3, device="cpu")  # `local_sums` over all ranks; only `run_step` sets these two
        self.labelled_tokens = 0

    @property
    def uses_document_attention(self) -> bool:
        """Whether the model runs with fullpipe's attention, which keeps to the boundaries of packed documents."""
        return getattr(self._batch_format, "boundaries", None) is not None

    def make_executor(self) -> Executor:
        return Executor(self.mesh.device, self.transport, self._handlers)

    def run_step(self, batch: Batch, training: bool, objective: Objective | None = None) -> Tensor:
        """Runs the batch forward and, if `training`, backward with all gradient reductions. Returns the global loss."""
        pending = self._prepare_now(batch, objective, training)
        sums = self.run(pending)
        assert sums is not None
        report, has_metrics = self.loss_report(pending), False
        metrics = self.local_metrics(pending)
        used = self.weights.used_flags() if training else []
        wait_for_flags = None
        if used or self.loss_functions(objective):
            flags = torch.tensor([bool(report), bool(metrics), *used], dtype=torch.int32)
            wait_for_flags = self.mesh.all_reduce_async(flags)
        sums = self.mesh.all_reduce(sums)
        if wait_for_flags:
            has_report, has_metrics, *use_counts = wait_for_flags().tolist()
            self.weights.drop_unused_grads(use_counts)
            if has_report:
                self._sync_loss_report(report, training)
        values = download([value for _, value in metrics], self.mesh.device)
        self.sum_metrics([(name, float(value)) for (name, _), value in zip(metrics, values, strict=True)], has_metrics)
        if training and (load := self.hooks.expert_load) and load.updates_biases:
            load.update_biases(self.mesh.all_reduce(load.counts.clone()))
        self.loss_sums = sums
        self.labelled_tokens = round(pending.totals.loss_weight)
        return self.loss_sums[0].clone()

    def objective_inputs(self, batch: Batch) -> list[Tensor]:
        """Returns on every rank the log-probabilities or scores of each of this replica's micro-batches."""
        mesh, pending = self.mesh, self._prepare_now(batch, Objective(None), training=False)
        self.run(pending)
        local = [call.values().cpu() for call in pending.objective_calls] if self._has_loss else []
        loss_rank = mesh.global_rank_of(self.layout.schedule.placement[-1]) - mesh.tp_rank
        return [values.to(mesh.device) for values in mesh.all_gather_object(local)[loss_rank]]

    def prepare_batch(
        self, batch: Batch | None, step: int, objective: Objective | None = None, training: bool = True
    ) -> PendingBatch:
        """Splits a batch and starts comparing it with the other ranks'. None says that the data has ended."""
        self.mesh.activate_timeout()
        has_failed = self.background_failure.has_failed() or (training and self.optimizer_guard.has_stale_gradients())
        return PendingBatch(
            batch,
            self._num_microbatches,
            self._batch_format,
            self.mesh,
            seed=derive_seed(self.seed, step),
            objective=objective,
            training=training,
            has_failed=has_failed,
            hooks=self.hooks,
        )

    def run(self, pending: PendingBatch, commit: Callable[[], bool] | None = None) -> Tensor | None:
        """Runs the batch's program, and returns this rank's `local_sums`.

        With `commit`, the program post-validates the previous update. If `commit` returns False, the step is
        abandoned and the result is None.
        """
        microbatches, training = pending.microbatches(self.loss_parameters.tracker), pending.training
        if training and pending.objective and self.hooks.objective_needs_extra_forward:
            program = self.programs.step(*pending.sizes, training=False)
            self.execute(self.make_executor(), program, self.hooks.make_work(microbatches, False), training=False)
        program = self.programs.step(*pending.sizes, training=training, post_validation=commit is not None)
        self.last_schedule = program.schedule
        work = self.hooks.make_work(microbatches, training)
        is_complete = self.execute(self.make_executor(), program, work, training, commit)
        return self.local_sums(work, pending) if is_complete else None

    def execute(
        self, executor: Executor, program: Program, work: Work, training: bool, commit: Callable[[], bool] | None = None
    ) -> bool:
        """Runs this rank's part of a program as one step. Returns False if `commit` asked for a rollback."""
        self.last_executor = executor
        code = program.instructions[self.mesh.pp_rank]
        self.mesh.activate_timeout()
        watchdog.end_startup()
        with (
            watchdog.enforce_timeout("a step"),
            torch.set_grad_enabled(training),
            self.hooks.running_step(code, work, self.weights, training) as step_work,
        ):
            return executor.run(code, step_work, commit)

    def local_sums(self, work: StageWork, pending: PendingBatch) -> Tensor:
        """Returns this rank's terms of the loss, of the accuracy, and of the share of labels that it covers."""
        zero = torch.zeros((), device=self.mesh.device)
        # Under tp every rank with the head calls the objective alike, so that any state of it stays the same on all.
        objective_losses = [(call.result[0], 1.0) for call in pending.objective_calls if self._has_head]
        if not self._has_loss:
            return zero.repeat(3)

        def weighted_sum(pairs: list[tuple[Tensor, float]]) -> Tensor:
            if not pairs:
                return zero
            values, weights = zip(*pairs, strict=True)
            scales = upload(torch.tensor(weights, dtype=torch.float32, device="cpu"), zero.device)
            return (torch.stack(values).flatten().float() * scales).sum()

        loss, accuracies = weighted_sum([*work.losses, *objective_losses]), work.accuracies
        return torch.stack([loss, weighted_sum(accuracies), zero + sum(weight for _, weight in accuracies)])

    def loss_functions(self, objective: Objective | None) -> dict[str, object]:
        """Returns the user's function that computes a step's loss, if any, under the key "objective" or "loss_fn"."""
        if objective:
            return {"objective": objective.function}
        user_loss = self._batch_format.user_loss
        return {"loss_fn": user_loss.function} if user_loss else {}

    def loss_report(self, pending: PendingBatch, optimizer: Optimizer | None = None) -> LossReport:
        """Returns the error or the parameter gradients of the user's loss on this rank, in the latest step."""
        tracker = self.loss_parameters.tracker
        if error := pending.loss_fn_error():
            tracker.record_failure(error)
        calls = [call for call in pending.objective_calls if call.inputs]
        is_constant = pending.training and self._has_loss and not any(call.has_gradient for call in calls)
        if is_constant and any(call.result[0] for call in calls):
            tracker.record_failure(FullpipeError(_NO_GRADIENT))
        return self.loss_parameters.take_report(self.loss_functions(pending.objective), optimizer)

    def local_metrics(self, pending: PendingBatch) -> list[tuple[str, Tensor]]:
        """Returns this rank's terms of the objective's metrics by name, without reading them from the device."""
        terms = (term for call in pending.objective_calls if self._has_loss for term in call.result[1].items())
        return [
            (
                name,
                value if isinstance(value, Tensor) else torch.tensor(float(value), dtype=torch.float64, device="cpu"),
            )
            for name, value in terms
        ]

    def sum_metrics(self, local: list[tuple[str, float]], any_rank_has_metrics: bool) -> None:
        """Sets `metrics` to the objective's metrics, summed over micro-batches and replicas. Collective."""
        self.metrics = {}
        if any_rank_has_metrics:
            for name, value in chain.from_iterable(self.mesh.all_gather_object(local)):
                self.metrics[name] = self.metrics.get(name, 0.0) + value

    def raise_background_failure(self, pending: PendingBatch) -> None:
        """Raises on all ranks what has gone wrong on any of them outside the steps. Collective."""
        if pending.has_background_failure():
            with self.mesh.sync_errors():
                self.background_failure.raise_failure()
                if pending.training:
                    self.optimizer_guard.check_zeroed()

    def timeline(self) -> Timeline:
        """Returns when the ranks of this replica ran each op of the latest step. Collective."""
        mesh, schedule = self.mesh, self.layout.schedule
        events = mesh.all_gather_object(self.last_executor.timer.events())
        by_rank = tuple(events[mesh.global_rank_of(rank)] for rank in range(mesh.pp))
        return Timeline(schedule.placement, by_rank, schedule.slices)

    def _prepare_now(self, batch: Batch, objective: Objective | None, training: bool) -> PendingBatch:
        if batch is None:
            raise FullpipeError("a batch cannot be None; a replica whose data has ended passes an empty list.")
        pending = self.prepare_batch(batch, self.step, objective, training)
        self.raise_background_failure(pending)
        return pending

    def _sync_loss_report(self, report: LossReport, training: bool) -> None:
        try:
            self.loss_parameters.synchronize(report)
        except FullpipeError:
            if training:  # the gradients are those of only a part of the batch
                for weight in (*self.weights.parameters.values(), *self.loss_parameters.parameters()):
                    weight.grad = None
            raise
