"""Cross entropy over a sharded vocabulary, with one round of communication: Algorithm 2 of Yeung et al.

    S   on each rank    e = exp(logits - their maximum), its sum, and e @ matrix
    C   on one rank     scales those to the whole softmax; that gives the loss and the features' gradients
    T   on each rank    the matrix's gradient, from the e that S kept

The target's column is left out of e and is sent separately. Its gradient is p - 1, which would cancel in bf16.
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
from fullpipe.head import fused
from fullpipe.head.chunks import VocabParallelGroup
from fullpipe.head.scaling import LogitScaling, slope_at
from fullpipe.models import matmul
from fullpipe.models.precision import add_gradient

LogitOps = Sequence[Callable[[Tensor], Tensor]]

_CHUNK_ABOVE, _NUM_CHUNKS = 1 << 23, 8  # logits of more elements take their fp32 temporaries in chunks


class HeadShard(NamedTuple):
    """This rank's vocabulary shard of the LM head, with the tensor-parallel group that splits it further."""

    matrices: Sequence[Tensor]
    bias: Tensor | None
    logit_ops: LogitOps  # what the model does to each logit beyond a cast, such as a soft cap
    group: VocabParallelGroup | None
    fused_scaling: LogitScaling | None  # the logit ops for the fused kernels, or None if the plain path runs

    @property
    def requires_grad(self) -> bool:
        return any(weight is not None and weight.requires_grad for weight in (*self.matrices, self.bias))


class LocalSoftmax(NamedTuple):
    """What the S pass saves for the T pass."""

    features: Sequence[Tensor]
    exps: Tensor  # exp(logits - maxes), times the derivative of the logit ops
    maxes: Tensor
    slopes: Tensor  # the derivative of the logit ops at the targets in this shard


def softmax_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def local_softmax(
    head: HeadShard, features: Sequence[Tensor], route: Route, training: bool
) -> tuple[list[Tensor], LocalSoftmax]:
    """Runs the S pass: a softmax over this rank's shard. Returns the tensors to send to C, and what T needs.

    The first tensor holds each token's largest logit, each token's sum of exponentials, and the logits of the targets
    in this shard. In training, one more for each feature holds the gradients of those sums and target logits.
    """
    logits = matmul.linear(features[0], head.matrices[0], head.bias)
    for feature, matrix in zip(features[1:], head.matrices[1:], strict=True):
        logits.addmm_(feature.to(logits.dtype), matrix.t().to(logits.dtype))
    num_tokens = len(logits)
    if head.fused_scaling is None:
        maxes, sums, target_logits, slopes = _exponentiate_in_chunks(logits, route, head.logit_ops, training)
    else:
        maxes, sums, target_logits, slopes = _exponentiate_fused(logits, route, head.fused_scaling, training)

    def with_targets(per_token: Tensor, per_target: Tensor) -> Tensor:
        padded = torch.cat([per_token, per_token.new_zeros(route.pp_count, *per_token.shape[1:])])
        route.local_rows(padded[num_tokens:]).copy_(per_target)
        return padded

    results = [with_targets(sums, target_logits)]
    for matrix in head.matrices if training else ():
        per_token = matmul.mm(logits.to(matrix.dtype), matrix)
        results.append(with_targets(per_token, matrix[route.local_ids] * slopes[:, None]))
    group_maxes = maxes
    if head.group:
        group_maxes = head.group.all_reduce(maxes.clone(), dist.ReduceOp.MAX)
        scales = (maxes - group_maxes).exp_()
        for result in results:
            result[:num_tokens].view(num_tokens, -1).mul_(scales[:, None])
            head.group.all_reduce(result)
    return [torch.cat([group_maxes, results[0]]), *results[1:]], LocalSoftmax(features, logits, maxes, slopes)


def _exponentiate_fused(logits: Tensor, route: Route, scaling: LogitScaling, training: bool) -> tuple[Tensor, ...]:
    """Does what `_exponentiate` does, to all rows and with no temporaries."""
    column = route.ids.new_full((len(logits), 1), -1)
    column[route.local_span, 0] = route.local_ids
    maxes, sums, target_logits = fused.softmax_statistics(logits, column, *scaling)
    if training:
        fused.overwrite_with_gradient(logits, column, maxes, torch.ones_like(maxes), torch.zeros_like(maxes), *scaling)
    target_logits = target_logits[route.local_span, 0]
    slopes = torch.ones_like(target_logits) * slope_at(target_logits, *scaling)
    return maxes[:, 0], sums[:, 0], target_logits, slopes


def _exponentiate_in_chunks(logits: Tensor, route: Route, logit_ops: LogitOps, training: bool) -> tuple[Tensor, ...]:
    span = route.local_span
    chunk_size = math.ceil(len(logits) / (_NUM_CHUNKS if logits.numel() > _CHUNK_ABOVE else 1))
    chunks = []
    for start in range(0, len(logits), chunk_size):
        first, last = (min(max(bound, start), start + chunk_size) for bound in (span.start, span.stop))
        columns = route.local_ids[max(0, first - span.start) :][: last - first, None]
        target_rows = slice(first - start, last - start)
        chunks.append(_exponentiate(logits[start : start + chunk_size], target_rows, columns, logit_ops, training))
    return tuple(torch.cat(pieces) for pieces in zip(*chunks, strict=True))


def _exponentiate(
    logits: Tensor, target_rows: slice, target_columns: Tensor, logit_ops: LogitOps, training: bool
) -> tuple[Tensor, ...]:
    """Returns the maxima, sums, target logits and slopes of a chunk. In training the logits become their `exps`."""
    with torch.set_grad_enabled(training):
        raw = final = logits.detach().requires_grad_(training and bool(logit_ops))
        for op in logit_ops:
            final = op(final)
    exps = final.detach().to(softmax_dtype(logits.dtype), copy=final.requires_grad)
    maxes, target_logits = exps.amax(1, keepdim=True), exps[target_rows].gather(1, target_columns)[:, 0]
    exps.sub_(maxes).exp_()[target_rows].scatter_(1, target_columns, 0)
    sums, slopes = exps.sum(1), torch.ones_like(target_logits)
    if final.requires_grad:
        exps[target_rows].scatter_(1, target_columns, 1)
        (exps,) = torch.autograd.grad(final, raw, exps.to(final.dtype))
        slopes = exps[target_rows].gather(1, target_columns)[:, 0].to(target_logits.dtype)
        exps[target_rows].scatter_(1, target_columns, 0)
    if training and (logit_ops or exps.dtype != logits.dtype):
        logits.copy_(exps)
    return maxes[:, 0], sums, target_logits, slopes


def combine_softmax(
    rank_results: Sequence[Sequence[Tensor]], num_tokens: int, loss_grad: Callable[[Tensor], Tensor | float]
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """Runs the C pass: merges all ranks' results of `local_softmax` into the softmax over the full vocabulary.

    Returns each token's loss and whether its target ranks first, the tensor to send to T, and the features' gradients.
    `loss_grad` maps the tokens' losses to their gradients.
    """
    statistics, *by_feature = zip(*rank_results, strict=True)
    maxes, sums = torch.stack([result[: 2 * num_tokens].view(2, num_tokens) for result in statistics], 1)
    global_max = maxes.amax(0)
    scales = (maxes - global_max).exp_()
    target_logits = torch.cat([result[2 * num_tokens :] for result in statistics]) - global_max
    non_target_sum = (sums * scales).sum(0)
    total = non_target_sum + target_logits.exp()
    losses = total.log() - target_logits
    exp_grads = loss_grad(losses) / total
    target_grads, scales = -non_target_sum * exp_grads, scales * exp_grads
    grads = []
    for results in by_feature:
        grad = torch.cat([result[num_tokens:] for result in results]) * target_grads[:, None]
        for result, scale in zip(results, scales, strict=True):
            grad.addcmul_(result[:num_tokens], scale[:, None])
        grads.append(grad.to(results[0].dtype))
    return losses, target_logits >= 0, torch.stack([global_max, exp_grads, target_grads]), grads


def accumulate_head_grads(head: HeadShard, saved: LocalSoftmax, route: Route, combined: Tensor) -> None:
    """Runs the T pass: adds the gradients of this rank's head shard, from what S saved and what C sent."""
    global_max, exp_grads, target_grads = combined
    scales = (saved.maxes - global_max).exp_() * exp_grads
    target_grads = target_grads[route.local_span] * saved.slopes
    for feature, matrix in zip(saved.features, head.matrices, strict=True):
        if matrix.requires_grad:
            accumulate_weight_grad(matrix, saved.exps.to(matrix.dtype), (feature * scales[:, None]).to(matrix.dtype))
            accumulate_embedding_grad(matrix, route.local_ids, feature[route.local_span] * target_grads[:, None])
    if head.bias is not None and head.bias.requires_grad:
        add_gradient(head.bias, scales.to(saved.exps.dtype) @ saved.exps)
        accumulate_embedding_grad(head.bias, route.local_ids, target_grads)
