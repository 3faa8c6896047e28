"""Head and cross entropy over a few rows at a time, each chunk going backward before the next is made.

    for each chunk:  head -> recorded ops -> log-softmax and its gradient, in place -> backward

So the weights get their gradient before autograd says what the loss's own gradient is. It is assumed, and put right in
the loss's backward if it turns out otherwise. Only a model that rescales or drops its loss has that gradient read back.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import get_device_states, set_device_states

from fullpipe.head import accuracy, fused
from fullpipe.head.labelled import LabelledRows

_SMALL = 1 << 23  # logits that are not worth dividing, in elements
# Each chunk reads and writes the head's whole gradient, so there are no more than the memory calls for.
_CHUNKS, _CHUNKS_WITH_TEMPORARIES = 10, 20

ANCHOR = torch.zeros((), requires_grad=True)  # makes autograd record a function whose weights it does not see


class VocabParallelGroup(Protocol):
    """The ranks among which the vocabulary is split."""

    def shard_range(self, width: int) -> tuple[int, int]: ...
    def copy_to_region(self, whole: Tensor) -> Tensor: ...
    def gather_from_region(self, part: Tensor, width: int) -> Tensor: ...
    def all_reduce(self, tensor: Tensor, op: Any = ...) -> Tensor: ...


@dataclass(frozen=True)
class LogitsRecipe:
    """How to make logits from any rows of the hidden state."""

    steps: tuple[Callable[[Tensor], Tensor], ...]  # the head's forward, then the recorded ops
    vocabulary: int
    group: VocabParallelGroup | None
    dtype: torch.dtype
    autocast: Callable[[], AbstractContextManager[Any]]
    differentiable: bool
    needs_temporaries: bool  # whether the steps need more of the logits' size than a cast does
    labelled: LabelledRows
    result_saved: bool = False  # whether the last step's backward reads its result
    reads_tensors: bool = False  # whether a recorded op has a tensor among its constants
    loss: Callable[..., Tensor] | None = None  # in place of `cross_entropy`

    def can_fuse(self, hidden: Tensor) -> bool:
        """Whether the loss can be taken straight from the head's bf16 logits, which the model at most casts to fp32."""
        only_widened = len(self.steps) == 1 or (len(self.steps) == 2 and self.dtype == torch.float32)
        if self.group or self.needs_temporaries or not only_widened or hidden.dtype != torch.bfloat16:
            return False
        return len(hidden) * self.vocabulary > _SMALL and fused.is_available(hidden.device, self.vocabulary)

    def local_logits(self, hidden: Tensor, widen: bool = True) -> Tensor:
        """This rank's part of the vocabulary. Without `widen`, the model's cast of it is left out."""
        with self.autocast():
            for step in self.steps if widen else self.steps[:1]:
                hidden = step(hidden)
        return hidden


@dataclass
class LossState:
    """The gradient that a mean loss is expected to get, and the losses that have acted on that."""

    loss_weight: float = 0.0
    losses: list[Tensor] = field(default_factory=list)
    given: tuple[Tensor, int] | None = None  # the gradient of the model's whole loss, and its version

    def note(self, gradient: Tensor) -> None:
        self.given = gradient, gradient._version

    def came_true(self, gradient: Tensor) -> bool:
        """Autograd hands the very same tensor back through sums and copies, so there is no need to read it."""
        return self.given is not None and self.given[0] is gradient and self.given[1] == gradient._version


def cross_entropy(
    recipe: LogitsRecipe, hidden: Tensor, target: Tensor, counted: Tensor, mean: bool, forecast: LossState
) -> Tensor:
    dtype = torch.float32 if torch.is_autocast_enabled(hidden.device.type) else recipe.dtype
    chunking = choose_chunking(recipe, hidden)
    if (rows := recipe.labelled.pick(counted)) is not None:
        hidden, target, counted = (tensor.index_select(0, rows) for tensor in (hidden, target, counted))
    chunks = ChunkedCrossEntropy(recipe, hidden, target, counted, mean, chunking, accuracy.wanted())
    if not recipe.differentiable:
        return chunks.run(None)[0].to(dtype)
    # A sum is yet to be divided, by a number of the model's choice, so its gradients wait for the loss's backward.
    early = mean and forecast.loss_weight
    assumed = hidden.new_full((), forecast.loss_weight, dtype=dtype) if early else None
    loss: Tensor = _Loss.apply(ANCHOR, hidden, chunks, assumed, forecast, dtype)
    if not early:
        return loss
    forecast.losses.append(loss)
    return loss.clone()  # the model may change it in place


class Chunking(NamedTuple):
    max_rows: int  # in rows
    fused: bool


def choose_chunking(recipe: LogitsRecipe, hidden: Tensor) -> Chunking:
    """Memory is planned for a label on every row, so fewer labels make fewer chunks, and not shorter ones."""
    rows, fuses = len(hidden), recipe.can_fuse(hidden)
    most = _CHUNKS_WITH_TEMPORARIES if recipe.needs_temporaries else _CHUNKS
    longest = math.ceil(rows / min(most, math.ceil(rows * recipe.vocabulary / _SMALL)))
    return Chunking(longest * fused.ROWS_FACTOR if fuses else longest, fuses)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        hidden: Tensor,
        chunks: "ChunkedCrossEntropy",
        assumed: Any,
        forecast: LossState,
        dtype: Any,
    ) -> Tensor:
        ctx.chunks, ctx.assumed, ctx.forecast, ctx.replay = chunks, assumed, forecast, snapshot_rng(hidden)
        loss, ctx.grad = chunks.run(assumed)
        return loss.to(dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grad = ctx.grad
        if ctx.assumed is None:
            with ctx.replay():
                _, grad = ctx.chunks.run(upstream)
        elif not ctx.forecast.came_true(upstream):
            grad = _corrected(ctx, upstream.item(), ctx.assumed.item())
        ctx.chunks = ctx.grad = None
        return None, grad, None, None, None, None


def _corrected(ctx: Any, real: float, assumed: float) -> Tensor | None:
    """Puts the weights' gradients right, and returns the hidden state's."""
    grad: Tensor | None = ctx.grad
    if real != assumed:
        # A much smaller gradient would drown in the rounding of the difference, so the first is then undone.
        for scale in (real - assumed,) if abs(real) >= abs(assumed) / 2 else (-assumed, real):
            with ctx.replay():
                _, grad = ctx.chunks.run(scale or None)
        if grad is not None and scale != real:
            grad = ctx.grad.mul_(real / assumed)
    return grad


def snapshot_rng(hidden: Tensor) -> Callable[[], AbstractContextManager[None]]:
    """Within the result, an adapter's dropout draws what it is about to draw now."""
    kind, state, (devices, states) = hidden.device.type, torch.get_rng_state(), get_device_states(hidden)

    @contextmanager
    def again() -> Iterator[None]:
        with torch.random.fork_rng(devices, device_type=kind if devices else "cuda"):
            torch.set_rng_state(state)
            if devices:
                set_device_states(devices, states, device_type=kind)
            yield

    return again


class ChunkedCrossEntropy:
    def __init__(
        self,
        recipe: LogitsRecipe,
        hidden: Tensor,
        target: Tensor,
        counted: Tensor,
        mean: bool,
        chunking: Chunking,
        noted: list[Tensor] | None = None,
    ) -> None:
        """The first run adds its accuracy to `noted`."""
        self._noted = noted
        self._recipe, self._hidden, self._wanted = recipe, hidden.detach(), hidden.requires_grad
        self._target, self._ignored = target.masked_fill(~counted, 0)[:, None], ~counted[:, None]
        self._exact = torch.promote_types(recipe.dtype, torch.float32)
        self._divisor = (counted.sum() if mean else counted.new_ones(())).to(self._exact)
        self._length = math.ceil(len(hidden) / math.ceil(len(hidden) / chunking.max_rows))
        self._fused = chunking.fused

    def run(self, scale: Tensor | float | None) -> tuple[Tensor, Tensor | None]:
        """The loss, and the hidden state's gradient of `scale` times it. The weights' is added to their `.grad`."""
        losses, grad = self.run_per_row(None if scale is None else torch.where(self._ignored, 0, scale / self._divisor))
        return losses.masked_fill_(self._ignored, 0).sum() / self._divisor, grad

    def run_per_row(self, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The same for each row's own loss, and their sum by `weights`. Both are columns."""
        parts = [
            self._chunk(slice(start, start + self._length), weights)
            for start in range(0, len(self._hidden), self._length)
        ]
        losses = torch.cat([losses for losses, _, _ in parts])
        grads = [grad for _, _, grad in parts if grad is not None]
        if self._noted is not None:
            hits, counted = torch.cat([hits for _, hits, _ in parts if hits is not None]), ~self._ignored
            self._noted.append((hits & counted).sum() / counted.sum().clamp(min=1))
            self._noted = None
        return losses, torch.cat(grads) if len(grads) > 1 else next(iter(grads), None)

    def _chunk(self, rows: slice, weights: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        recipe, hidden = self._recipe, self._hidden[rows].requires_grad_(self._wanted)
        with torch.set_grad_enabled(weights is not None):
            logits = recipe.local_logits(hidden, widen=not self._fused)
            edge = get_gradient_edge(logits) if logits.requires_grad else None
        dtype = logits.dtype
        backward_reads_them = recipe.result_saved and edge is not None
        logits = logits.detach().to(dtype if self._fused else self._exact, copy=backward_reads_them)
        weights = None if weights is None else weights[rows]
        hits: Tensor | None
        if self._fused:
            losses, hits = fused.cross_entropy_rows(logits, self._target[rows], weights)
        elif recipe.group is None:
            losses, hits = _whole_losses(logits, self._target[rows], weights, self._noted is not None)
        else:
            start, _ = recipe.group.shard_range(recipe.vocabulary)
            losses, hits = _split_losses(logits, self._target[rows] - start, weights, recipe.group)
        if edge is not None:
            logits = logits.to(dtype)
            torch.autograd.backward([edge], [logits])
        return losses, hits, hidden.grad


def _whole_losses(logits: Tensor, target: Tensor, weights: Tensor | None, ranked: bool) -> tuple[Tensor, Tensor | None]:
    """Each row's loss, and if `ranked` whether no logit is above its target's.

    Given `weights`, the logits become the gradient of the losses' weighted sum.
    """
    losses = torch.log_softmax(logits, 1, out=logits).gather(1, target).neg_()
    hits = -losses >= logits.amax(1, keepdim=True) if ranked else None
    if weights is not None:
        logits.exp_().mul_(weights).scatter_add_(1, target, -weights)
    return losses, hits


def _split_losses(
    logits: Tensor, target: Tensor, weights: Tensor | None, group: VocabParallelGroup
) -> tuple[Tensor, Tensor]:
    """The same from three exchanged numbers a row. A target outside the local columns belongs to another rank."""
    column = target.clamp(0, logits.shape[1] - 1)
    foreign = column != target
    logits.sub_(group.all_reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX))
    chosen = logits.gather(1, column).masked_fill_(foreign, 0)
    chosen, total = group.all_reduce(torch.stack([chosen, logits.exp_().sum(1, keepdim=True)]))
    if weights is not None:
        logits.mul_(weights / total).scatter_add_(1, column, weights.neg().masked_fill_(foreign, 0))
    return total.log() - chosen, chosen >= 0
