"""Layers that sleep for the costs of a large model, and pipelines of them. No core has to compute."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fullpipe
from benchmarks import torch_schedules
from benchmarks.timing import gather
from fullpipe.schedule import BlockMemory, Costs, Rebuild, Schedule
from fullpipe.schedule import families as schedules

# The 6.2B model on 8 GPUs with 24 micro-batches, as profiled in Zero Bubble Pipeline Parallelism (Qi et al., 2024;
# Tables 5 and 9). Seconds per rank and micro-batch, and the share of the activations that stays until W.
FORWARD, BACKWARD, WEIGHT, HOP = 29.718e-3, 29.444e-3, 19.927e-3, 0.527e-3
W_MEMORY = 0.432432
# Under recomputation: a rank's share of that model's 30 blocks, and a block's input as a share of its activations,
# which is 2sbh of 34sbh (Korthikanti et al., 2022).
BLOCKS, INPUT_SHARE = 4, 1 / 17

_MOST_OWED = 2e-3  # a longer stall is a disturbance, and is left to show

loss_fn = nn.functional.mse_loss


@dataclass(frozen=True)
class Emulation:
    ranks: int = 8
    microbatches: int = 24
    scale: float = 1.0  # multiplies every cost
    width: int = 4096  # fp32 numbers in a message
    op: float = 0.0  # the seconds that an op costs the host
    recompute: bool = False

    def costs(self, placement: Sequence[int], hop: float | None = None) -> Costs | None:
        """In seconds. Without `hop`, a message takes the paper's time. None if the blocks do not divide."""
        times = (self.scale * cost for cost in (FORWARD, BACKWARD, WEIGHT))
        costs = Costs.uniform(placement, *times, self.scale * HOP if hop is None else hop, W_MEMORY, self.op)
        if not self.recompute:
            return costs
        blocks, left_over = divmod(BLOCKS * self.ranks, len(placement))
        block = BlockMemory(INPUT_SHARE / BLOCKS, W_MEMORY / BLOCKS, (1 - INPUT_SHARE) / BLOCKS)
        seconds, stages = costs.forward[0] - self.op, len(placement)
        recomputed = replace(
            costs,
            backward=(costs.backward[0] + seconds,) * stages,
            memory=(blocks * block.held,) * stages,
            recompute=(seconds,) * stages,
            rebuilds=(Rebuild.of([block] * blocks),) * stages,
        )
        return None if left_over else recomputed

    def schedule(self, name: str) -> Schedule:
        return schedules.build(name, self.ranks, self.microbatches, price=self.costs)

    def layers(self, count: int, deferred: bool = True) -> nn.Sequential:
        """A rank's layers share its costs equally."""
        sleeper, share = Sleeper(), self.scale * self.ranks / count
        times = share * FORWARD, share * BACKWARD, share * WEIGHT
        return nn.Sequential(*(SleepingLayer(self.width, *times, sleeper, deferred, i == 0) for i in range(count)))

    def batch(self) -> tuple[Tensor, Tensor]:
        inputs, targets = torch.randn(2, self.microbatches, self.width, generator=torch.Generator().manual_seed(0))
        return inputs, targets

    def pipeline(self, schedule: Schedule | str) -> fullpipe.Pipeline:
        """Pass a Schedule for an order that follows from costs: the layers' sizes do not tell their sleeps."""
        stages = len(schedules.placement(schedule, self.ranks)) if isinstance(schedule, str) else schedule.stages
        each = BLOCKS * self.ranks // stages if self.recompute else 1
        return fullpipe.Pipeline(
            self.layers(each * stages),
            pp=self.ranks,
            schedule=schedule,
            microbatches=self.microbatches,
            partition=[each] * stages,
            recompute=self.recompute,
            loss_fn=loss_fn,
        )

    def torch_backward(self, name: str) -> Callable[[Tensor, Tensor], None]:
        layers = self.layers(len(torch_schedules.placement(name, self.ranks)), deferred=False)
        return torch_schedules.sequential_backward(name, layers, self.microbatches, loss_fn)

    def measure_op(self, steps: int = 3) -> float:
        """The processor time that an op takes a rank, in a 1F1B of these layers. Runs on every rank."""
        pipe, batch, seconds = self.pipeline("1f1b"), self.batch(), []
        for _ in range(1 + steps):
            start = time.process_time()
            pipe.train_step(batch)
            seconds.append((time.process_time() - start) / (2 * self.microbatches))
        return median(gather(median(seconds[1:])))

    def measure_hop(self, laps: int = 15) -> float:
        """The seconds that a message takes to a waiting rank, from passing one round the ring. Runs on every rank."""
        rank, message, seconds = dist.get_rank(), torch.zeros(self.width), []
        for _ in range(laps):
            start = time.perf_counter()
            if rank:
                dist.recv(message, rank - 1)
            dist.send(message, (rank + 1) % self.ranks)
            if not rank:
                dist.recv(message, self.ranks - 1)
            seconds.append((time.perf_counter() - start) / self.ranks)
        return gather(median(seconds))[0]


class Sleeper:
    """Takes what one sleep overshot off the next, so that a rank's errors do not add up."""

    def __init__(self) -> None:
        self._owed = 0.0

    @contextmanager
    def lasting(self, seconds: float) -> Iterator[None]:
        """The work within this counts towards `seconds`. The library's work between the layers does not."""
        deadline = time.perf_counter() + seconds - self._owed
        yield
        time.sleep(max(0.0, deadline - time.perf_counter()))
        self._owed = min(time.perf_counter() - deadline, _MOST_OWED)

    def __deepcopy__(self, memo: dict) -> "Sleeper":
        return self


class SleepingLayer(nn.Module):
    """Adds a weight to its input. B and W are separate autograd nodes, so torch's schedules can split them too."""

    def __init__(
        self, width: int, forward: float, backward: float, weight: float, sleeper: Sleeper, deferred: bool, first: bool
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        # Like an embedding, it gives the first layer a reason to run its B.
        self.entry = nn.Parameter(torch.zeros(width)) if first else None
        self.forward_seconds, self.backward_seconds, self.weight_seconds = forward, backward, weight
        self.sleeper, self.deferred = sleeper, deferred

    def forward(self, inputs: Tensor) -> Tensor:
        with self.sleeper.lasting(self.forward_seconds):
            inputs = inputs if self.entry is None else inputs + self.entry
            return _InputPath.apply(inputs, self) + _WeightPath.apply(self.weight, self)


class _InputPath(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: SleepingLayer) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(inputs)
        return inputs.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors  # makes a recomputed layer run again
        with ctx.layer.sleeper.lasting(ctx.layer.backward_seconds):
            return grad, None


class _WeightPath(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, layer: SleepingLayer) -> Tensor:
        ctx.weight, ctx.layer = weight, layer
        return weight.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        layer = ctx.layer

        def compute() -> Tensor:
            with layer.sleeper.lasting(layer.weight_seconds):
                return grad.clone()

        if not layer.deferred:
            return compute(), None
        fullpipe.defer_weight_gradient(ctx.weight, compute)
        return None, None
