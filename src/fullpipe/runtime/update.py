"""One optimizer step: its gradients, the totals that decide whether to clip or skip it, and its speculative form."""

import copy
import math
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fullpipe.distributed.dtensors import local_tensor
from fullpipe.features.objectives.objective import Objective
from fullpipe.launch.watchdog import named_phase
from fullpipe.models.devices import download
from fullpipe.runtime.batching import PendingBatch
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.optimizer_guard import non_model_parameters, parameters_of
from fullpipe.runtime.weights import clip_scale, squared_norm


@dataclass(frozen=True)
class OptimizerConfig:
    """The arguments of `Pipeline.fit` that hold for all its steps."""

    optimizer: torch.optim.Optimizer
    max_grad_norm: float
    scheduler: Any
    stop: threading.Event | None
    objective: Objective | None = None


class StepTotals(NamedTuple):
    """A step's statistics and flags, all-reduced over all ranks."""

    loss: float
    grad_norm: float
    stop: bool
    bubble: float
    peak_memory: tuple[int, ...]
    unused: frozenset[str]  # weights that no rank used
    expert_tokens: Tensor  # the tokens that each expert got
    accuracy: float | None
    busy_seconds: tuple[float, ...]
    has_loss_report: bool  # some rank's objective or loss_fn failed, or has parameters of its own
    has_metrics: bool

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.grad_norm)


class PendingUpdate:
    """The optimizer step for a batch whose backward has run.

    Creating it takes the gradients off the weights, and starts the asynchronous all-reduce of the `StepTotals`.
    """

    def __init__(
        self, engine: Engine, config: OptimizerConfig, local_sums: Tensor, batch: PendingBatch, speculates: bool = False
    ) -> None:
        """`speculates` says that `speculative_step` may be called."""
        mesh, weights = engine.mesh, engine.weights
        self._engine = engine
        self._weights = weights
        self._config = config
        self._report = engine.loss_report(batch, config.optimizer)
        self._loss_weights: list[Tensor] = []  # the optimizer's parameters beside the model's, once they have gradients
        self._snapshot: _OptimizerSnapshot | None = None
        self._expert_load = engine.hooks.expert_load
        squares, metrics = weights.local_squared_norm(), engine.local_metrics(batch)
        held_squares = weights.local_squared_norm(include_copies=True) if speculates else squares
        counts = self._expert_load.counts if self._expert_load else squares.new_zeros(0)
        # The step's only sync: all that the host needs comes with the loss.
        on_device = [local_sums, squares, held_squares, counts, *(value for _, value in metrics)]
        local_sums, squares, held_squares, expert_tokens, *values = download(on_device, mesh.device)
        self._has_finite_grads = math.isfinite(held_squares)
        self.local_metrics = [(name, float(value)) for (name, _), value in zip(metrics, values, strict=True)]
        events = engine.last_executor.timer.events()
        busy, elapsed = sum(end - start for _, start, end in events), events[-1].end if events else 0.0
        self._grads = weights.swap_grads({})

        by_rank = torch.zeros(3, mesh.size, dtype=torch.float64, device="cpu")
        by_rank[:, mesh.rank] = by_rank.new_tensor([elapsed, busy, _peak_memory(mesh.device)])
        flags = bool(config.stop and config.stop.is_set()), bool(self._report), bool(metrics)
        scalars = by_rank.new_tensor([*local_sums.tolist(), float(squares), *flags, *weights.used_flags()])
        self._sizes = [len(expert_tokens), by_rank.numel(), len(scalars)]
        self.wait = mesh.all_reduce_async(torch.cat([expert_tokens, by_rank.flatten(), scalars]))

    @cached_property
    def totals(self) -> StepTotals:
        """The step's totals. The first access waits for their all-reduce."""
        expert_tokens, by_rank, scalars = self.wait().split(self._sizes)
        elapsed, busy, peak_memory = by_rank.view(3, -1).tolist()
        loss, hits, covered, squares, stop, has_report, has_metrics, *use_counts = scalars.tolist()
        return StepTotals(
            loss=loss,
            grad_norm=float(torch.tensor(squares, dtype=torch.float64).sqrt().float()),
            stop=bool(stop),
            bubble=max(0.0, 1 - sum(busy) / len(busy) / max(elapsed)) if any(elapsed) else 0.0,
            peak_memory=tuple(map(int, peak_memory)),
            unused=self._weights.unused_names(use_counts),
            expert_tokens=expert_tokens,
            accuracy=hits / covered if covered else None,
            busy_seconds=tuple(busy),
            has_loss_report=bool(has_report),
            has_metrics=bool(has_metrics),
        )

    def sync_loss_report(self) -> None:
        """Raises the user loss's error on all ranks, or gives its own parameters their gradients on all ranks.

        It is a collective, so it may never run within a program. Call it only if `totals.has_loss_report`.
        """
        self.rollback()
        self._engine.loss_parameters.synchronize(self._report)
        self._loss_weights = non_model_parameters(self._config.optimizer)
        squares = sum(float(squared_norm(weight.grad)) for weight in self._loss_weights if weight.grad is not None)
        self.totals = self.totals._replace(grad_norm=math.sqrt(self.totals.grad_norm**2 + squares))

    def needs_no_rollback(self, unused: frozenset[str]) -> bool:
        """Returns whether `speculative_step(unused)` is the right update, with no clipping, skipping or loss report."""
        totals = self.totals
        is_clipped = float(clip_scale(totals.grad_norm, self._config.max_grad_norm)) < 1
        return totals.is_finite and not is_clipped and totals.unused == unused and not totals.has_loss_report

    def speculative_step(self, unused: frozenset[str]) -> None:
        """Snapshots the optimizer and steps it without waiting for the gradient norm, skipping the `unused` weights.

        Every rank steps, whatever its gradients show, since an optimizer may use collectives.
        """
        optimizer = self._config.optimizer
        with self._use_grads(unused):
            # Such a step will be rolled back and skipped, and NaN may make an optimizer raise.
            if not self._has_finite_grads:
                for grad in self._grads.values():
                    local_tensor(grad).zero_()
            if any(group.get("nesterov") for group in optimizer.param_groups):  # SGD may add its momentum to `.grad`
                self._grads = {name: grad.clone() for name, grad in self._grads.items()}
            self._snapshot = _OptimizerSnapshot(optimizer)
            optimizer.step()

    def commit(self) -> None:
        """Keeps the speculative step, and frees its snapshot and gradients."""
        self._snapshot, self._grads = None, {}

    def rollback(self) -> None:
        if self._snapshot is not None:
            self._snapshot.restore()
            self._snapshot = None

    def apply(self) -> None:
        """Undoes any speculative step, waits for the totals, and then clips and steps unless they are not finite."""
        self.rollback()
        if self.totals.is_finite:
            with self._use_grads(self.totals.unused):
                scale = clip_scale(self.totals.grad_norm, self._config.max_grad_norm)
                if scale < 1:
                    self._weights.scale_grads(scale, self._loss_weights)
                self._config.optimizer.step()
            if self._expert_load and self._expert_load.updates_biases:
                self._expert_load.update_biases(self.totals.expert_tokens)
        self._grads = {}
        for weight in self._loss_weights:
            weight.grad = None

    @contextmanager
    def _use_grads(self, unused: frozenset[str]) -> Iterator[None]:
        """Puts this step's gradients on all weights but the `unused`, and afterwards restores the next step's."""
        newer = self._weights.swap_grads({name: grad for name, grad in self._grads.items() if name not in unused})
        with named_phase("the optimizer's step"):
            yield
        self._weights.swap_grads(newer)


class _OptimizerSnapshot:
    """A copy of all that a step changes. Undoing AdamW by arithmetic would cancel digits just when gradients spike."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        stepped = [weight for weight in parameters_of(optimizer) if weight.grad is not None]
        self._values = {weight: local_tensor(weight).detach().clone() for weight in stepped}
        state = optimizer.state
        self._states = {weight: _clone_entries(state[weight]) for weight in stepped if weight in state}
        options = ({key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups)
        self._groups = list(map(_clone_entries, options))

    def restore(self) -> None:
        for weight, value in self._values.items():
            local_tensor(weight).detach().copy_(value)
            self._optimizer.state.pop(weight, None)
        self._optimizer.state.update(self._states)
        for group, options in zip(self._optimizer.param_groups, self._groups, strict=True):
            group.update(options)


def _clone_entries(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value) for key, value in entries.items()}


def _peak_memory(device: torch.device) -> int:
    """Returns the most bytes that the process has had allocated on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
