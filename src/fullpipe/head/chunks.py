"""Runs the head and its cross entropy over a few rows at a time. Each chunk goes backward before the next is made.

    for each chunk:  head -> recorded ops -> log-softmax and its gradient, in place -> backward

So the weights get their gradient before autograd says what the loss's own gradient is. It is assumed, and corrected in
the loss's backward if it turns out otherwise. Only a model that rescales or drops its loss has that gradient read back.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import get_device_states, set_device_states

from fullpipe.backward.graph import ANCHOR
from fullpipe.head import fused
from fullpipe.head.labelled import LabelCount, LabelledRows
from fullpipe.head.scaling import UNSCALED, LogitScaling
from fullpipe.models import compat

_SMALL = 1 << 23  # logits that are not worth dividing into chunks, in elements
# Each chunk reads and writes the head's whole gradient, so there are no more than the memory calls for.
_MAX_CHUNKS, _MAX_CHUNKS_WITH_TEMPORARIES = 10, 20

_MakeManager = Callable[[], AbstractContextManager[Any]]


class VocabParallelGroup(Protocol):
    """The ranks over which the vocabulary is sharded."""

    @property
    def rank_and_size(self) -> tuple[int, int]: ...
    def shard_range(self, width: int) -> tuple[int, int]: ...
    def copy_to_region(self, tensor: Tensor, /) -> Tensor: ...
    def gather_from_region(self, shard: Tensor, width: int, /) -> Tensor: ...
    def all_reduce(self, tensor: Tensor, op: Any = ...) -> Tensor: ...


@dataclass(frozen=True)
class LogitsRecipe:
    """How to compute logits from any rows of the hidden state."""

    steps: tuple[Callable[[Tensor], Tensor], ...]  # the head's forward, then the recorded elementwise ops
    vocabulary: int
    group: VocabParallelGroup | None
    dtype: torch.dtype
    autocast: _MakeManager
    differentiable: bool
    needs_temporaries: bool = False  # whether the steps need more tensors of the logits' size than a cast does
    labelled: LabelledRows = field(default_factory=LabelledRows)
    result_saved: bool = False  # whether the last step's backward reads its result
    reads_tensors: bool = False  # whether a recorded op has a tensor among its constants
    loss: Callable[..., Tensor] | None = None  # called in place of `cross_entropy`
    without_deferral: _MakeManager = nullcontext  # within it, the head's weight gradient does not wait for W
    scaling: LogitScaling | None = UNSCALED  # what the recorded ops come to, or None if they have another form
    fused_rows: int | None = None  # the most rows of a fused chunk, or None if the head has only plain ones

    def local_logits(self, hidden: Tensor, head_only: bool = False) -> Tensor:
        """Computes the logits of this rank's vocabulary shard. With `head_only`, the recorded ops are left out."""
        with self.autocast():
            for step in self.steps[:1] if head_only else self.steps:
                hidden = step(hidden)
        return hidden


@dataclass
class LossState:
    """What the head is told about one micro-batch's loss, and what it reports back."""

    loss_weight: float = 0.0  # the gradient that the model's mean loss is expected to get
    label_count: LabelCount | None = None
    accuracies: list[Tensor] | None = None  # if it is a list, it gets the first cross entropy's top-1 accuracy
    # For each labelled token in order, how many rows share it. The cross entropy that applies them sets this to None.
    label_counts: Tensor | None = None
    early_losses: list[Tensor] = field(default_factory=list)  # those whose backward has run on `loss_weight`
    actual_grad: tuple[Tensor, int] | None = None  # the gradient of the model's whole loss, and its version

    def finalize(self, loss: Any) -> Any:
        """Returns the model's loss, tied to the early ones so that even a dropped one gets its gradients corrected."""
        early_losses, self.early_losses = self.early_losses, []
        return _FinalLoss.apply(loss, self, *early_losses) if early_losses and isinstance(loss, Tensor) else loss

    def is_expected_grad(self, grad: Tensor) -> bool:
        """Returns whether `grad` is the final loss's own gradient, which autograd passes through sums and copies."""
        actual = self.actual_grad
        return actual is not None and actual[0] is grad and actual[1] == compat.version_of(grad)


class _FinalLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, state: LossState, *early_losses: Tensor) -> Tensor:
        ctx.state, ctx.num_early = state, len(early_losses)
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.state.actual_grad = grad, compat.version_of(grad)
        return grad, None, *[None] * ctx.num_early  # a loss that gets nothing else still runs, on zeros


def cross_entropy(
    recipe: LogitsRecipe, hidden: Tensor, target: Tensor, has_target: Tensor, mean: bool, state: LossState
) -> Tensor:
    """Returns the mean or summed cross entropy of the rows that have a target, computing their logits in chunks."""
    dtype = torch.float32 if torch.is_autocast_enabled(hidden.device.type) else recipe.dtype
    num_tokens = len(hidden)
    rows = recipe.labelled.select(has_target, state.label_count)
    if rows is not None:
        hidden, target, has_target = (tensor.index_select(0, rows) for tensor in (hidden, target, has_target))
    accuracies = None if state.accuracies else state.accuracies
    counts = has_target
    if state.label_counts is not None and mean:
        counts = has_target * state.label_counts.index_select(0, (has_target.cumsum(0) - 1).clamp_(min=0))
        state.label_counts = None
    chunks = ChunkedCrossEntropy(recipe, hidden, target, counts, num_tokens, mean=mean, accuracies=accuracies)
    if not recipe.differentiable:
        return chunks.run(None)[0].to(dtype)
    # A sum is yet to be divided, by a number of the model's choice, so its gradients wait for the loss's backward.
    early = mean and state.loss_weight
    assumed_grad = hidden.new_full((), state.loss_weight, dtype=dtype) if early else None
    loss: Tensor = _ChunkedLoss.apply(ANCHOR, hidden, chunks, assumed_grad, state, dtype)
    if not early:
        return loss
    state.early_losses.append(loss)
    return loss.clone()  # the model may change it in place


class _ChunkedLoss(torch.autograd.Function):
    """The chunked cross entropy. Given an `assumed_grad`, its forward already computes all gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        hidden: Tensor,
        chunks: "ChunkedCrossEntropy",
        assumed_grad: Tensor | None,
        state: LossState,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.chunks, ctx.replay_rng = chunks, snapshot_rng(hidden)
        ctx.assumed_grad, ctx.state = assumed_grad, state
        loss, ctx.grad_hidden = chunks.run(assumed_grad)
        return loss.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden = ctx.grad_hidden
        if ctx.assumed_grad is None:
            with ctx.replay_rng():
                _, grad_hidden = ctx.chunks.run(grad_loss)
        elif not ctx.state.is_expected_grad(grad_loss):
            grad_hidden = _correct_gradients(ctx, grad_loss.item(), ctx.assumed_grad.item())
        ctx.chunks = ctx.grad_hidden = None
        return None, grad_hidden, None, None, None, None


def _correct_gradients(ctx: Any, actual: float, assumed: float) -> Tensor | None:
    """Corrects the weights' gradients for the loss's `actual` gradient, and returns the hidden state's."""
    grad: Tensor | None = ctx.grad_hidden
    if actual != assumed:
        # A much smaller gradient would drown in the rounding of the difference, so the first is then undone.
        for scale in (actual - assumed,) if abs(actual) >= abs(assumed) / 2 else (-assumed, actual):
            with ctx.replay_rng():
                _, grad = ctx.chunks.run(scale or None)
        if grad is not None and scale != actual:
            grad = ctx.grad_hidden.mul_(actual / assumed)
    return grad


def snapshot_rng(tensor: Tensor) -> _MakeManager:
    """Returns a context manager that replays the present RNG state of the tensor's device, so dropout repeats."""
    device_type, cpu_state = tensor.device.type, torch.get_rng_state()
    devices, device_states = get_device_states(tensor)

    @contextmanager
    def replay_rng() -> Iterator[None]:
        with torch.random.fork_rng(devices, device_type=device_type if devices else "cuda"):
            torch.set_rng_state(cpu_state)
            if devices:
                set_device_states(devices, device_states, device_type=device_type)
            yield

    return replay_rng


class ChunkedCrossEntropy:
    """The head and its cross entropy over some hidden states, ready to run chunk by chunk, and more than once."""

    def __init__(
        self,
        recipe: LogitsRecipe,
        hidden: Tensor,
        target: Tensor,
        counts: Tensor,
        num_tokens: int,
        *,
        mean: bool,
        accuracies: list[Tensor] | None = None,
    ) -> None:
        """`hidden` is a selection of `num_tokens` rows, and `counts` says how often each one's target counts.

        The first run appends its top-1 accuracy to `accuracies`.
        """
        self._recipe, self._accuracies = recipe, accuracies
        self._hidden, self._needs_hidden_grad = hidden.detach(), hidden.requires_grad
        self._counts, self._ignored = counts[:, None], counts[:, None] == 0
        self._target = target[:, None].masked_fill(self._ignored, 0)
        self._loss_dtype = torch.promote_types(recipe.dtype, torch.float32)
        self._divisor = (counts.sum() if mean else counts.new_ones(())).to(self._loss_dtype)
        fused_rows = recipe.fused_rows if recipe.scaling else None
        self._fused_scaling = recipe.scaling if fused_rows else None
        self._chunk_rows = fused_rows or _plain_chunk_rows(recipe, len(hidden), num_tokens)

    def run(self, scale: Tensor | float | None) -> tuple[Tensor, Tensor | None]:
        """Returns the loss, and the hidden state's gradient of `scale` times it. The weights' is added to `.grad`."""
        weights = None if scale is None else torch.where(self._ignored, 0, scale / self._divisor * self._counts)
        losses, grad = self.run_per_row(weights)
        return losses.masked_fill_(self._ignored, 0).mul_(self._counts).sum() / self._divisor, grad

    def run_per_row(self, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the [rows, 1] losses, and the hidden state's gradient of their sum by the [rows, 1] `weights`."""
        starts = range(0, len(self._hidden), self._chunk_rows)
        chunks = [self._run_chunk(slice(start, start + self._chunk_rows), weights) for start in starts]
        losses = torch.cat([losses for losses, _, _ in chunks])
        grads = [grad for _, _, grad in chunks if grad is not None]
        if self._accuracies is not None:
            is_top1 = torch.cat([top1 for _, top1, _ in chunks if top1 is not None])
            self._accuracies.append((is_top1 * self._counts).sum() / self._counts.sum().clamp(min=1))
            self._accuracies = None
        return losses, torch.cat(grads) if len(grads) > 1 else next(iter(grads), None)

    def _run_chunk(self, rows: slice, weights: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns these rows' losses, whether each one's target ranks first, and their hidden states' gradient."""
        recipe, scaling = self._recipe, self._fused_scaling
        hidden = self._hidden[rows].requires_grad_(self._needs_hidden_grad)
        with torch.set_grad_enabled(weights is not None):
            logits = recipe.local_logits(hidden, head_only=scaling is not None)
            edge = get_gradient_edge(logits) if logits.requires_grad else None
        logits, dtype = logits.detach(), logits.dtype
        if scaling is None:
            logits = logits.to(self._loss_dtype, copy=recipe.result_saved and edge is not None)
        target, weights = self._target[rows], None if weights is None else weights[rows]
        if recipe.group is not None:
            target = target - recipe.group.shard_range(recipe.vocabulary)[0]
        is_top1: Tensor | None
        if scaling is not None:
            losses, is_top1 = _fused_cross_entropy_rows(logits, target, weights, scaling, recipe.group)
        elif recipe.group is None:
            losses, is_top1 = _cross_entropy_rows(logits, target, weights, with_top1=self._accuracies is not None)
        else:
            losses, is_top1 = _vocab_parallel_cross_entropy_rows(logits, target, weights, recipe.group)
        if edge is not None:
            logits = logits.to(dtype)
            torch.autograd.backward([edge], [logits])
        return losses, is_top1, hidden.grad


def _plain_chunk_rows(recipe: LogitsRecipe, num_rows: int, num_tokens: int) -> int:
    """Returns the rows of each unfused chunk, for a selection of `num_rows` among `num_tokens`."""
    # Chunks are sized for a label on every token, as memory is planned. Fewer labels make fewer, not shorter ones.
    max_chunks = _MAX_CHUNKS_WITH_TEMPORARIES if recipe.needs_temporaries else _MAX_CHUNKS
    max_rows = math.ceil(num_tokens / min(max_chunks, math.ceil(num_tokens * recipe.vocabulary / _SMALL)))
    return math.ceil(num_rows / math.ceil(num_rows / max_rows))


def _cross_entropy_rows(
    logits: Tensor, target: Tensor, weights: Tensor | None, with_top1: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns each row's loss, and with `with_top1` whether no logit is above its target's.

    Given `weights`, the logits are overwritten with the gradient of the losses' weighted sum.
    """
    losses = torch.log_softmax(logits, 1, out=logits).gather(1, target).neg_()
    is_top1 = -losses >= logits.amax(1, keepdim=True) if with_top1 else None
    if weights is not None:
        logits.exp_().mul_(weights).scatter_add_(1, target, -weights)
    return losses, is_top1


def _vocab_parallel_cross_entropy_rows(
    logits: Tensor, target: Tensor, weights: Tensor | None, group: VocabParallelGroup
) -> tuple[Tensor, Tensor]:
    """Does what `_cross_entropy_rows` does on a shard of the logits, by all-reducing three numbers a row."""
    column = target.clamp(0, logits.shape[1] - 1)
    on_other_rank = column != target
    logits.sub_(group.all_reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX))
    target_logit = logits.gather(1, column).masked_fill_(on_other_rank, 0)
    target_logit, sum_exp = group.all_reduce(torch.stack([target_logit, logits.exp_().sum(1, keepdim=True)]))
    if weights is not None:
        logits.mul_(weights / sum_exp).scatter_add_(1, column, weights.neg().masked_fill_(on_other_rank, 0))
    return sum_exp.log() - target_logit, target_logit >= 0


def _fused_cross_entropy_rows(
    logits: Tensor, column: Tensor, weights: Tensor | None, scaling: LogitScaling, group: VocabParallelGroup | None
) -> tuple[Tensor, Tensor]:
    """Does what `_cross_entropy_rows` does, on logits that are yet to be scaled and upcast, and may be a shard."""
    largest, others, target = fused.softmax_statistics(logits, column, *scaling)
    if group is not None:
        local_largest, largest = largest, group.all_reduce(largest.clone(), dist.ReduceOp.MAX)
        others, target = group.all_reduce(torch.stack([others * (local_largest - largest).exp_(), target]))
    target = target - largest
    total = others + target.exp()
    if weights is not None:
        weights = weights / total
        fused.overwrite_with_gradient(logits, column, largest, weights, -weights * others, *scaling)
    return total.log() - target, target >= 0
