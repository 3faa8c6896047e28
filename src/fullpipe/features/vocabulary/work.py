"""Computes the ops of a step under vocabulary parallelism. `fullpipe.schedule.dataflow` draws how they connect."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from fullpipe.backward.embedding import accumulate_embedding_grad
from fullpipe.features.vocabulary import softmax
from fullpipe.features.vocabulary.cut import VocabParallelCut, install
from fullpipe.features.vocabulary.plan import VocabPlan
from fullpipe.features.vocabulary.routes import Route, Routes, VocabShard
from fullpipe.head import fused
from fullpipe.head.chunks import VocabParallelGroup
from fullpipe.models.adapters.trainable_tokens import find_head_rows
from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.schedule import VOCAB_KINDS, Dataflow, Kind, Message, Op
from fullpipe.stages.local_model import LocalModel
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import Stage
from fullpipe.stages.work import StageWork, Tensors


class VocabParallel:
    """This rank's shards of the embedding and the LM head, and in `cuts` its stages with those layers bypassed."""

    def __init__(
        self,
        local_model: LocalModel,
        plan: VocabPlan,
        pp_rank: int,
        group: VocabParallelGroup | None,
        shifts_labels: bool,
    ) -> None:
        layers, working = plan.layers, local_model.working
        self._tp_group, self._shifts_labels = group, shifts_labels
        self.pp, self.last_stage = 1 + max(local_model.placement), len(local_model.placement) - 1

        def shard_of(name: str) -> VocabShard:
            window = local_model.window(name)
            assert window is not None
            return VocabShard(local_model.shapes[name][0], self.pp, pp_rank, *window[1:])

        self._embedding_shard, self._head_shard = shard_of(layers.embedding_weight), shard_of(layers.matrices[0])
        embedding, head = install(local_model.model, layers)
        self.embedding, self._padding_idx = working[layers.embedding_weight], embedding.module.padding_idx
        matrices = [working[name] for name in layers.matrices]
        if token_rows := find_head_rows(head.module):
            matrices.append(token_rows.one_hot(self._head_shard.start, matrices[0]))
        bias = working[layers.bias] if layers.bias else None
        is_fused = matrices[0].is_cuda and fused.is_fusable(self._head_shard.vocab_size, matrices[0].dtype)
        self.head = softmax.HeadShard(matrices, bias, plan.logit_ops, group, plan.scaling if is_fused else None)
        self.cuts = dict(local_model.cuts)
        for stage in self.cuts.keys() & {0, self.last_stage}:
            self.cuts[stage] = VocabParallelCut(self.cuts[stage], head if stage else embedding)

    def work(
        self, stages: Mapping[int, Stage], flow: Dataflow, microbatches: Mapping[int, Microbatch], training: bool
    ) -> StageWork:
        """Returns the object that computes one step's ops on these micro-batches, vocabulary passes included."""
        shards, device = (self._embedding_shard, self._head_shard), self.embedding.device
        routes = {
            index: Routes.from_microbatch(batch, self._shifts_labels, *shards, device)
            for index, batch in microbatches.items()
        }
        return _VocabParallelWork(stages, flow, self, microbatches, routes, training)

    def lookup(self, route: Route) -> Tensor:
        """Runs the E pass: returns the embedding's rows for the input ids in this pipeline rank's shard."""
        rows = self.embedding.index_select(0, route.local_ids)
        if self._tp_group is None or not route.pp_count:
            return rows
        pp_rows = rows.new_zeros(route.pp_count, rows.shape[1])
        route.local_rows(pp_rows).copy_(rows)
        return self._tp_group.all_reduce(pp_rows)

    def accumulate_embedding_grads(self, route: Route, grad: Tensor) -> None:
        """Runs the G pass: adds `grad`, the gradient of the rows from `lookup`, to the embedding shard's gradient."""
        if self.embedding.requires_grad:
            rows = route.local_rows(grad)
            if self._padding_idx is not None:
                rows = rows.masked_fill((route.ids[route.local_span] == self._padding_idx)[:, None], 0)
            accumulate_embedding_grad(self.embedding, route.local_ids, rows)


class _VocabParallelWork(StageWork):
    """One step's F, B and W ops, together with the vocabulary passes E, S, C, T and G."""

    def __init__(
        self,
        stages: Mapping[int, Stage],
        flow: Dataflow,
        vocabulary: VocabParallel,
        microbatches: Mapping[int, Microbatch],
        routes: Mapping[int, Routes],
        training: bool,
    ) -> None:
        super().__init__(stages, flow)
        self._vocabulary, self._training = vocabulary, training
        self._microbatches, self._routes = microbatches, routes
        self._saved_softmax: dict[int, softmax.LocalSoftmax] = {}
        self._other_loss_terms: dict[int, Tensor] = {}  # the loss without its cross entropy
        self._losses: list[tuple[Tensor, float]] = []
        self._accuracies: list[tuple[Tensor, float]] = []

    @property
    def losses(self) -> list[tuple[Tensor, float]]:
        return [*self._losses, *super().losses]  # a stage has only the balance losses of sliced micro-batches

    @property
    def accuracies(self) -> list[tuple[Tensor, float]]:
        return self._accuracies

    def compute(self, op: Op, given: Sequence[Tensors]) -> Sequence[Tensors]:
        kind, stage, index = op
        routes = self._routes[index]
        if kind in VOCAB_KINDS:
            with torch.no_grad(), torch.autocast(routes.input_order.device.type, enabled=False):
                return self._compute_vocab_op(kind, index, given)
        if kind in (Kind.W, Kind.R) or 0 < stage < self._vocabulary.last_stage:
            return super().compute(op, given)
        if kind is Kind.F and stage == 0:  # the ranks' embedding rows arrive sorted by token id
            rows = torch.cat([rank_rows for (rank_rows,) in given])
            rows = torch.empty_like(rows).index_copy_(0, routes.input_order, rows)
            return super().compute(op, [[rows.view(*self._microbatches[index].inputs["input_ids"].shape, -1)]])
        if kind is Kind.F:  # the last stage sends the head's inputs to every rank
            ((self._other_loss_terms[index], *features),) = super().compute(op, [[*given[0], routes.targets.ids]])
            return [features] * self._vocabulary.pp
        ((*grads, grad),) = super().compute(op, given)
        if stage:
            return [grads]
        embedding = self._vocabulary.embedding
        rows = embedding.new_zeros(len(routes.input_order), embedding.shape[1]) if grad is None else grad.flatten(0, -2)
        return [[rank_rows] for rank_rows in rows.index_select(0, routes.input_order).split(routes.inputs.counts)]

    def _compute_vocab_op(self, kind: Kind, index: int, given: Sequence[Tensors]) -> Sequence[Tensors]:
        """Runs the vocabulary pass `kind` for micro-batch `index`, and returns its outgoing messages."""
        vocabulary = self._vocabulary
        inputs, _, targets, _ = self._routes[index]
        match kind:
            case Kind.E:
                return [[vocabulary.lookup(inputs)]]
            case Kind.S:
                results, saved = softmax.local_softmax(vocabulary.head, given[0], targets, self._training)
                if self._training and vocabulary.head.requires_grad:
                    self._saved_softmax[index] = saved
                return [results]
            case Kind.C:
                weight, other_terms = self._microbatches[index].loss_weight, self._other_loss_terms.pop(index)
                loss_grad = partial(self._loss_grad, index)
                losses, is_top1, combined, grads = softmax.combine_softmax(given, len(targets.ids), loss_grad)
                if self._microbatches[index].objective:
                    self._losses.append((other_terms, weight))
                else:
                    shares = self._label_shares(index)
                    self._losses.append(((losses * shares).sum() + other_terms, weight))
                    self._accuracies.append(((is_top1 * shares).sum(), weight))
                return [*[[combined]] * vocabulary.pp, [torch.full_like(other_terms, weight), *grads]]
            case Kind.T if index in self._saved_softmax:
                softmax.accumulate_head_grads(vocabulary.head, self._saved_softmax.pop(index), targets, given[0][0])
            case Kind.G:
                vocabulary.accumulate_embedding_grads(inputs, given[0][0])
        return []

    def _label_shares(self, index: int) -> Tensor | float:
        """Returns each sorted target's share in its micro-batch's mean loss."""
        counts, order = self._microbatches[index].label_counts, self._routes[index].target_order
        return 1 / len(order) if counts is None else counts.index_select(0, order) / counts.sum()

    def _loss_grad(self, index: int, losses: Tensor) -> Tensor | float:
        """Returns the gradient of the micro-batch's weighted loss or objective with respect to each target's loss."""
        microbatch, order = self._microbatches[index], self._routes[index].target_order
        if microbatch.objective is None:
            return microbatch.loss_weight * self._label_shares(index)
        microbatch.objective.take(torch.empty_like(losses).index_copy_(0, order, -losses))
        return -microbatch.objective.gradient()[order] if self._training else 0.0

    def specs(self, message: Message, sending: bool) -> list[TensorSpec] | None:
        if (kind := message.vocab_kind) is None:
            return super().specs(message, sending)
        inputs, _, targets, _ = self._routes[message.microbatch]
        embedding, matrices = self._vocabulary.embedding, self._vocabulary.head.matrices
        num_targets = len(targets.ids)
        if kind in (Kind.E, Kind.G):
            count = inputs.counts[message.source if kind is Kind.E else message.target]
            return [TensorSpec((count, embedding.shape[1]), embedding.dtype)]
        dtype = softmax.softmax_dtype(matrices[0].dtype)
        if kind is Kind.T:
            return [TensorSpec((3, num_targets), dtype)]
        length = num_targets + (targets.counts[message.source] if kind is Kind.C else 0)
        features = [TensorSpec((length, matrix.shape[1]), matrix.dtype) for matrix in matrices]
        return features if kind is Kind.S else [TensorSpec((num_targets + length,), dtype), *features * self._training]
