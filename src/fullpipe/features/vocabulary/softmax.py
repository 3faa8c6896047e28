"""Cross entropy over a vocabulary in parts, with one exchange: Algorithm 2 of Yeung et al.

    S   on each rank    e = exp(logits - their maximum), its sum, and e @ matrix
    C   on one rank     scales those to the whole softmax; that gives the loss and the features' gradients
    T   on each rank    the matrix's gradient, from the e that S kept

The target's column is left out of e and travels apart. Its gradient is p - 1, which would cancel in bf16.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.backward.deferred import accumulate_weight_grad
from fullpipe.backward.embedding import accumulate_embedding_grad
from fullpipe.features.vocabulary.routes import Route
from fullpipe.head.chunks import VocabParallelGroup
from fullpipe.models.precision import add_gradient

LogitOps = Sequence[Callable[[Tensor], Tensor]]

_SMALL, _CHUNKS = 1 << 23, 8  # logits of more elements take their fp32 temporaries in chunks


class HeadShard(NamedTuple):
    """A rank's part of the head."""

    matrices: Sequence[Tensor]
    bias: Tensor | None
    steps: LogitOps  # what the model does to each logit, if it is more than a cast
    group: VocabParallelGroup | None

    @property
    def trained(self) -> bool:
        return any(weight is not None and weight.requires_grad for weight in (*self.matrices, self.bias))


class LocalSoftmax(NamedTuple):
    """What S keeps for T."""

    features: Sequence[Tensor]
    exps: Tensor  # times the slopes of the steps
    tops: Tensor
    slopes: Tensor  # at the rank's own targets


def softmax_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def local_softmax(
    part: HeadShard, features: Sequence[Tensor], route: Route, training: bool
) -> tuple[list[Tensor], LocalSoftmax]:
    """S. For C: each row's maximum and sum, then the targets' logits; and by feature, the gradients of those two."""
    logits = torch.nn.functional.linear(features[0], part.matrices[0], part.bias)
    for feature, matrix in zip(features[1:], part.matrices[1:], strict=True):
        logits.addmm_(feature.to(logits.dtype), matrix.t().to(logits.dtype))
    rows, length = len(logits), math.ceil(len(logits) / (_CHUNKS if logits.numel() > _SMALL else 1))
    chunks = []
    for start in range(0, rows, length):
        first, last = (min(max(at, start), start + length) for at in (route.own.start, route.own.stop))
        columns = route.local[max(0, first - route.own.start) :][: last - first, None]
        own = slice(first - start, last - start)
        chunks.append(_exponentiate(logits[start : start + length], own, columns, part.steps, training))
    tops, sums, chosen, slopes = (torch.cat(pieces) for pieces in zip(*chunks, strict=True))

    def with_targets(of_rows: Tensor, of_targets: Tensor) -> Tensor:
        whole = torch.cat([of_rows, of_rows.new_zeros(route.length, *of_rows.shape[1:])])
        route.own_of(whole[rows:]).copy_(of_targets)
        return whole

    results = [with_targets(sums, chosen)]
    for matrix in part.matrices if training else ():
        results.append(with_targets(logits.to(matrix.dtype) @ matrix, matrix[route.local] * slopes[:, None]))
    highest = tops
    if part.group:
        highest = part.group.all_reduce(tops.clone(), dist.ReduceOp.MAX)
        scales = (tops - highest).exp_()
        for result in results:
            result[:rows].view(rows, -1).mul_(scales[:, None])
            part.group.all_reduce(result)
    return [torch.cat([highest, results[0]]), *results[1:]], LocalSoftmax(features, logits, tops, slopes)


def _exponentiate(logits: Tensor, own: slice, columns: Tensor, steps: LogitOps, training: bool) -> tuple[Tensor, ...]:
    """In place. The rows `own` have their targets here, in `columns`."""
    with torch.set_grad_enabled(training):
        raw = final = logits.detach().requires_grad_(training and bool(steps))
        for step in steps:
            final = step(final)
    exps = final.detach().to(softmax_dtype(logits.dtype), copy=final.requires_grad)
    tops, chosen = exps.amax(1, keepdim=True), exps[own].gather(1, columns)[:, 0]
    exps.sub_(tops).exp_()[own].scatter_(1, columns, 0)
    sums, slopes = exps.sum(1), torch.ones_like(chosen)
    if final.requires_grad:
        exps[own].scatter_(1, columns, 1)
        (exps,) = torch.autograd.grad(final, raw, exps.to(final.dtype))
        slopes = exps[own].gather(1, columns)[:, 0].to(chosen.dtype)
        exps[own].scatter_(1, columns, 0)
    if training and (steps or exps.dtype != logits.dtype):
        logits.copy_(exps)
    return tops[:, 0], sums, chosen, slopes


def combine_softmax(
    parts: Sequence[Sequence[Tensor]], rows: int, weigh: Callable[[Tensor], Tensor | float]
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """C, from each rank's S.

    Gives each row's loss, the accuracy, what T needs, and the features' gradients of the losses' weighted sum.
    """
    numbers, *by_feature = zip(*parts, strict=True)
    tops, sums = torch.stack([one[: 2 * rows].view(2, rows) for one in numbers], 1)
    top = tops.amax(0)
    scales, chosen = (tops - top).exp_(), torch.cat([one[2 * rows :] for one in numbers]) - top
    others = (sums * scales).sum(0)
    total = others + chosen.exp()
    shares = weigh(losses := total.log() - chosen) / total
    misses, scales, grads = -others * shares, scales * shares, []
    for results in by_feature:
        grad = torch.cat([one[rows:] for one in results]) * misses[:, None]
        for one, scale in zip(results, scales, strict=True):
            grad.addcmul_(one[:rows], scale[:, None])
        grads.append(grad.to(results[0].dtype))
    return losses, (chosen >= 0).sum() / rows, torch.stack([top, shares, misses]), grads


def accumulate_head_grads(part: HeadShard, scores: LocalSoftmax, route: Route, combined: Tensor) -> None:
    """T"""
    top, shares, misses = combined
    scales, misses = (scores.tops - top).exp_() * shares, misses[route.own] * scores.slopes
    for feature, matrix in zip(scores.features, part.matrices, strict=True):
        if matrix.requires_grad:
            accumulate_weight_grad(matrix, scores.exps.to(matrix.dtype), (feature * scales[:, None]).to(matrix.dtype))
            accumulate_embedding_grad(matrix, route.local, feature[route.own] * misses[:, None])
    if part.bias is not None and part.bias.requires_grad:
        add_gradient(part.bias, scales.to(scores.exps.dtype) @ scores.exps)
        accumulate_embedding_grad(part.bias, route.local, misses)
