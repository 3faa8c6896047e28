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

from fullpipe.distributed.dtensors import local
from fullpipe.features.objectives.objective import Objective
from fullpipe.launch.watchdog import doing
from fullpipe.runtime.batching import Intake
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.optimizer_guard import outside_parameters
from fullpipe.runtime.weights import clip_scale, squared_norm


@dataclass(frozen=True)
class Rule:
    """How gradients become weights."""

    optimizer: torch.optim.Optimizer
    max_grad_norm: float
    scheduler: Any
    stop: threading.Event | None
    objective: Objective | None = None


class Totals(NamedTuple):
    loss: float
    norm: float
    stop: bool
    bubble: float
    peak_memory: tuple[int, ...]
    unused: frozenset[str]  # weights that no rank used
    load: Tensor  # the tokens that each expert got
    accuracy: float | None
    busy: tuple[float, ...]
    has_report: bool  # some rank's objective or loss_fn failed, or has parameters of its own
    has_metrics: bool

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss + self.norm)


class Update:
    """Takes the finished gradients off the weights, and starts summing the totals over all ranks without waiting."""

    def __init__(self, engine: Engine, rule: Rule, own_sums: Tensor, intake: Intake) -> None:
        mesh, weights = engine.mesh, engine.weights
        self._weights, self._rule, self._loss_parameters = weights, rule, engine.loss_parameters
        self._report = engine.report(intake, True, rule.optimizer)
        self._outside: list[Tensor] = []  # the optimizer's parameters beside the model's, once they have gradients
        squares, (busy, span) = float(weights.squares()), engine.busy_and_span()
        self._grads = weights.swap_grads({})
        own = torch.zeros(3, mesh.size, dtype=torch.float64, device="cpu")
        own[:, mesh.rank] = own.new_tensor([span, busy, _peak_memory(mesh.device)])
        flags = bool(rule.stop and rule.stop.is_set()), bool(self._report), engine.has_metrics(intake)
        sums = [*own_sums.tolist(), squares, *flags, *weights.used()]
        self._load, counts = engine.load, engine.load.counts() if engine.load else own.new_zeros(0)
        self._size, self._experts = mesh.size, len(counts)
        self.wait = mesh.start_reduce(torch.cat([counts, own.flatten(), own.new_tensor(sums)]))
        self._tried: _Snapshot | None = None

    @cached_property
    def totals(self) -> Totals:
        """Waits for them."""
        load, rest = (summed := self.wait())[: self._experts], summed[self._experts :]
        numbers, size = rest.tolist(), self._size
        loss, hits, covered, squares, stop, has_report, has_metrics, *users = numbers[3 * size :]
        spans, busy, peaks = (tuple(numbers[row * size : (row + 1) * size]) for row in range(3))
        bubble = max(0.0, 1 - sum(busy) / size / max(spans)) if any(spans) else 0.0
        norm = float(torch.tensor(squares, dtype=torch.float64).sqrt().float())
        unused, accuracy = self._weights.unused(users), hits / covered if covered else None
        peak_memory, flags = tuple(map(int, peaks)), (bool(has_report), bool(has_metrics))
        return Totals(loss, norm, bool(stop), bubble, peak_memory, unused, load, accuracy, busy, *flags)

    def share_report(self) -> None:
        """Collective, so never within a program. Raises the loss's failure, or gives its parameters their gradients."""
        if self.totals.has_report:
            self.take_back()
            self._loss_parameters.share(self._report)
            self._outside = outside_parameters(self._rule.optimizer)
            squares = sum(float(squared_norm(weight.grad)) for weight in self._outside if weight.grad is not None)
            self.totals = self.totals._replace(norm=math.sqrt(self.totals.norm**2 + squares))

    def is_plain(self, unused: frozenset[str]) -> bool:
        """Whether it needs no clipping, skipping or report, and leaves out just `unused`. Waits for the totals."""
        totals = self.totals
        clipped = float(clip_scale(totals.norm, self._rule.max_grad_norm)) < 1
        return totals.finite and not clipped and totals.unused == unused and not totals.has_report

    def attempt(self, unused: frozenset[str]) -> None:
        """Step as if it were plain. Every rank does, whatever its gradients show: an optimizer may use collectives."""
        optimizer = self._rule.optimizer
        with self._in_place(unused):
            if not self._weights.squares(copies=True).isfinite():  # it will be skipped, and NaN may make a step raise
                for grad in self._grads.values():
                    local(grad).zero_()
            if any(group.get("nesterov") for group in optimizer.param_groups):  # SGD may add its momentum to `.grad`
                self._grads = {name: grad.clone() for name, grad in self._grads.items()}
            self._tried = _Snapshot(optimizer)
            optimizer.step()

    def keep_attempt(self) -> None:
        self._tried, self._grads = None, {}

    def take_back(self) -> None:
        if self._tried is not None:
            self._tried.restore()
            self._tried = None

    def apply(self) -> None:
        """What the plain loop does. Waits for the totals."""
        self.take_back()
        if self.totals.finite:
            with self._in_place(self.totals.unused):
                if (scale := clip_scale(self.totals.norm, self._rule.max_grad_norm)) < 1:
                    self._weights.scale_grads(scale, self._outside)
                self._rule.optimizer.step()
            if self._load and self._load.steers:
                self._load.steer(self.totals.load)
        self._grads = {}
        for weight in self._outside:
            weight.grad = None

    @contextmanager
    def _in_place(self, unused: frozenset[str]) -> Iterator[None]:
        newer = self._weights.swap_grads({name: grad for name, grad in self._grads.items() if name not in unused})
        with doing("the optimizer's step"):
            yield
        self._weights.swap_grads(newer)


class _Snapshot:
    """A copy of all that a step changes. Undoing AdamW by arithmetic would cancel digits just when gradients spike."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        stepped = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        self._values = {weight: local(weight).detach().clone() for weight in stepped}
        self._states = {weight: _copied(optimizer.state[weight]) for weight in stepped if weight in optimizer.state}
        self._groups = [_copied({k: v for k, v in group.items() if k != "params"}) for group in optimizer.param_groups]

    def restore(self) -> None:
        for weight, value in self._values.items():
            local(weight).detach().copy_(value)
            self._optimizer.state.pop(weight, None)
        self._optimizer.state.update(self._states)
        for group, options in zip(self._optimizer.param_groups, self._groups, strict=True):
            group.update(options)


def _copied(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value) for key, value in entries.items()}


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
