"""One step's update: its gradients, the totals that decide what becomes of them, and a way to try it before then."""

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
from fullpipe.runtime.batching import PendingBatch
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.optimizer_guard import non_model_parameters
from fullpipe.runtime.weights import clip_scale, squared_norm


@dataclass(frozen=True)
class OptimizerConfig:
    """How gradients become weights."""

    optimizer: torch.optim.Optimizer
    max_grad_norm: float
    scheduler: Any
    stop: threading.Event | None
    objective: Objective | None = None


class StepTotals(NamedTuple):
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
    """Takes the finished gradients off the weights, and starts summing the totals over all ranks without waiting."""

    def __init__(self, engine: Engine, rule: OptimizerConfig, own_sums: Tensor, intake: PendingBatch) -> None:
        mesh, weights = engine.mesh, engine.weights
        self._weights, self._config, self._loss_parameters = weights, rule, engine.loss_parameters
        self._report = engine.loss_report(intake, True, rule.optimizer)
        self._loss_weights: list[Tensor] = []  # the optimizer's parameters beside the model's, once they have gradients
        squares, (busy, span) = float(weights.local_squared_norm()), engine.busy_and_elapsed_seconds()
        self._grads = weights.swap_grads({})
        own = torch.zeros(3, mesh.size, dtype=torch.float64, device="cpu")
        own[:, mesh.rank] = own.new_tensor([span, busy, _peak_memory(mesh.device)])
        flags = bool(rule.stop and rule.stop.is_set()), bool(self._report), engine.has_metrics(intake)
        sums = [*own_sums.tolist(), squares, *flags, *weights.used_flags()]
        self._load, counts = engine.load, engine.load.counts() if engine.load else own.new_zeros(0)
        self._size, self._experts = mesh.size, len(counts)
        self.wait = mesh.all_reduce_async(torch.cat([counts, own.flatten(), own.new_tensor(sums)]))
        self._snapshot: _OptimizerSnapshot | None = None

    @cached_property
    def totals(self) -> StepTotals:
        """Waits for them."""
        load, rest = (summed := self.wait())[: self._experts], summed[self._experts :]
        numbers, size = rest.tolist(), self._size
        loss, hits, covered, squares, stop, has_report, has_metrics, *users = numbers[3 * size :]
        spans, busy, peaks = (tuple(numbers[row * size : (row + 1) * size]) for row in range(3))
        bubble = max(0.0, 1 - sum(busy) / size / max(spans)) if any(spans) else 0.0
        norm = float(torch.tensor(squares, dtype=torch.float64).sqrt().float())
        unused, accuracy = self._weights.unused_names(users), hits / covered if covered else None
        peak_memory, flags = tuple(map(int, peaks)), (bool(has_report), bool(has_metrics))
        return StepTotals(loss, norm, bool(stop), bubble, peak_memory, unused, load, accuracy, busy, *flags)

    def sync_loss_report(self) -> None:
        """Collective, so never within a program. Raises the loss's failure, or gives its parameters their gradients."""
        if self.totals.has_loss_report:
            self.rollback()
            self._loss_parameters.synchronize(self._report)
            self._loss_weights = non_model_parameters(self._config.optimizer)
            squares = sum(float(squared_norm(weight.grad)) for weight in self._loss_weights if weight.grad is not None)
            self.totals = self.totals._replace(grad_norm=math.sqrt(self.totals.grad_norm**2 + squares))

    def needs_no_rollback(self, unused: frozenset[str]) -> bool:
        """Whether it needs no clipping, skipping or report, and leaves out just `unused`. Waits for the totals."""
        totals = self.totals
        clipped = float(clip_scale(totals.grad_norm, self._config.max_grad_norm)) < 1
        return totals.is_finite and not clipped and totals.unused == unused and not totals.has_loss_report

    def speculative_step(self, unused: frozenset[str]) -> None:
        """Step as if it were plain. Every rank does, whatever its gradients show: an optimizer may use collectives."""
        optimizer = self._config.optimizer
        with self._use_grads(unused):
            if not self._weights.local_squared_norm(
                copies=True
            ).isfinite():  # it will be skipped, and NaN may make a step raise
                for grad in self._grads.values():
                    local_tensor(grad).zero_()
            if any(group.get("nesterov") for group in optimizer.param_groups):  # SGD may add its momentum to `.grad`
                self._grads = {name: grad.clone() for name, grad in self._grads.items()}
            self._snapshot = _OptimizerSnapshot(optimizer)
            optimizer.step()

    def commit(self) -> None:
        self._snapshot, self._grads = None, {}

    def rollback(self) -> None:
        if self._snapshot is not None:
            self._snapshot.restore()
            self._snapshot = None

    def apply(self) -> None:
        """What the plain loop does. Waits for the totals."""
        self.rollback()
        if self.totals.is_finite:
            with self._use_grads(self.totals.unused):
                if (scale := clip_scale(self.totals.grad_norm, self._config.max_grad_norm)) < 1:
                    self._weights.scale_grads(scale, self._loss_weights)
                self._config.optimizer.step()
            if self._load and self._load.updates_biases:
                self._load.update_biases(self.totals.expert_tokens)
        self._grads = {}
        for weight in self._loss_weights:
            weight.grad = None

    @contextmanager
    def _use_grads(self, unused: frozenset[str]) -> Iterator[None]:
        newer = self._weights.swap_grads({name: grad for name, grad in self._grads.items() if name not in unused})
        with named_phase("the optimizer's step"):
            yield
        self._weights.swap_grads(newer)


class _OptimizerSnapshot:
    """A copy of all that a step changes. Undoing AdamW by arithmetic would cancel digits just when gradients spike."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        stepped = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        self._values = {weight: local_tensor(weight).detach().clone() for weight in stepped}
        self._states = {
            weight: _clone_entries(optimizer.state[weight]) for weight in stepped if weight in optimizer.state
        }
        self._groups = [
            _clone_entries({k: v for k, v in group.items() if k != "params"}) for group in optimizer.param_groups
        ]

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
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
