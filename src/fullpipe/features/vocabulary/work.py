"""The ops of a step under vocabulary parallelism. `fullpipe.schedule.dataflow` draws how they connect."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from fullpipe.backward.embedding import accumulate_embedding_grad
from fullpipe.features.vocabulary import softmax
from fullpipe.features.vocabulary.cut import VocabParallelCut, install
from fullpipe.features.vocabulary.plan import VocabPlan
from fullpipe.features.vocabulary.routes import Route, Routes, VocabShard
from fullpipe.head.chunks import VocabParallelGroup
from fullpipe.models.adapters.trainable_tokens import find_head_rows
from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.schedule import VOCAB_KINDS, Dataflow, Kind, Message, Op
from fullpipe.stages.local_model import LocalModel
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import Stage
from fullpipe.stages.work import StageWork, Tensors


class VocabParallel:
    """A rank's parts of the embedding and the head. `group` is its tensor-parallel one."""

    def __init__(
        self, local_model: LocalModel, split: VocabPlan, rank: int, group: VocabParallelGroup | None, shifts: bool
    ) -> None:
        self._local_model, self._rank, self._shifts, self.group = local_model, rank, shifts, group
        (ends, steps), working, self.last = split, local_model.working, len(local_model.placement) - 1
        self._names, self.ranks = (ends.embedding_weight, ends.matrices[0]), 1 + max(local_model.placement)
        table, head = install(local_model.model, ends)
        self.table, self.padding = working[ends.embedding_weight], table.module.padding_idx
        bias = working[ends.bias] if ends.bias else None
        matrices = [working[name] for name in ends.matrices]
        if (rows := find_head_rows(head.module)) and (window := local_model.window(ends.matrices[0])):
            matrices.append(rows.one_hot(window[1], matrices[0]))
        self.head = softmax.HeadShard(matrices, bias, steps, group)
        self.cuts = dict(local_model.cuts)
        for stage in self.cuts.keys() & {0, self.last}:
            self.cuts[stage] = VocabParallelCut(self.cuts[stage], None if stage else table, head if stage else None)

    def work(
        self, stages: Mapping[int, Stage], flow: Dataflow, microbatches: Sequence[Microbatch], training: bool
    ) -> StageWork:
        table, head = self._holdings
        routes = [Routes.of(one, self._shifts, table, head, self.table.device) for one in microbatches]
        return _VocabParallelWork(stages, flow, self, microbatches, routes, training)

    @cached_property
    def _holdings(self) -> list[VocabShard]:
        model = self._local_model
        windows = ((model.shapes[name][0], model.window(name)) for name in self._names)
        return [VocabShard(rows, self.ranks, self._rank, *window[1:]) for rows, window in windows if window]

    def look_up(self, route: Route) -> Tensor:
        """E"""
        rows = self.table.index_select(0, route.local)
        if self.group is None or not route.length:
            return rows
        route.own_of(run := rows.new_zeros(route.length, rows.shape[1])).copy_(rows)
        return self.group.all_reduce(run)

    def add_gradient(self, route: Route, run: Tensor) -> None:
        """G"""
        if self.table.requires_grad:
            rows = route.own_of(run)
            if self.padding is not None:
                rows = rows.masked_fill((route.ids[route.own] == self.padding)[:, None], 0)
            accumulate_embedding_grad(self.table, route.local, rows)


class _VocabParallelWork(StageWork):
    def __init__(
        self,
        stages: Mapping[int, Stage],
        flow: Dataflow,
        vocabulary: VocabParallel,
        microbatches: Sequence[Microbatch],
        routes: Sequence[Routes],
        training: bool,
    ) -> None:
        super().__init__(stages, flow)
        self._vocabulary, self._microbatches, self._routes, self._training = vocabulary, microbatches, routes, training
        self._scores: dict[int, softmax.LocalSoftmax] = {}
        self._terms: dict[int, Tensor] = {}  # of the loss, beside the cross entropy
        self._losses: list[tuple[Tensor, float]] = []
        self._accuracies: list[tuple[Tensor, float]] = []

    @property
    def losses(self) -> list[tuple[Tensor, float]]:
        return [*self._losses, *super().losses]  # a stage has only the balance losses of sliced micro-batches

    @property
    def accuracies(self) -> list[tuple[Tensor, float]]:
        return self._accuracies

    def compute(self, op: Op, given: Sequence[Tensors]) -> Sequence[Tensors]:
        (kind, stage, index), routes = op, self._routes[op.microbatch]
        if kind in VOCAB_KINDS:
            with torch.no_grad(), torch.autocast(routes.order.device.type, enabled=False):
                return self._pass(kind, index, given)
        if kind is Kind.W or 0 < stage < self._vocabulary.last:
            return super().compute(op, given)
        if kind is Kind.F and stage == 0:
            rows = torch.cat([run for (run,) in given])
            rows = torch.empty_like(rows).index_copy_(0, routes.order, rows)
            return super().compute(op, [[rows.view(*self._microbatches[index].inputs["input_ids"].shape, -1)]])
        if kind is Kind.F:
            ((self._terms[index], *features),) = super().compute(op, [[*given[0], routes.targets.ids]])
            return [features] * self._vocabulary.ranks
        ((*grads, grad),) = super().compute(op, given)
        if stage:
            return [grads]
        table = self._vocabulary.table
        rows = table.new_zeros(len(routes.order), table.shape[1]) if grad is None else grad.flatten(0, -2)
        return [[run] for run in rows.index_select(0, routes.order).split(routes.inputs.counts)]

    def _pass(self, kind: Kind, index: int, given: Sequence[Tensors]) -> Sequence[Tensors]:
        vocabulary, (inputs, _, targets, _) = self._vocabulary, self._routes[index]
        match kind:
            case Kind.E:
                return [[vocabulary.look_up(inputs)]]
            case Kind.S:
                results, scores = softmax.local_softmax(vocabulary.head, given[0], targets, self._training)
                if self._training and vocabulary.head.trained:
                    self._scores[index] = scores
                return [results]
            case Kind.C:
                weight, term = self._microbatches[index].loss_weight, self._terms.pop(index)
                losses, accuracy, combined, grads = softmax.combine_softmax(
                    given, len(targets.ids), partial(self._weigh, index)
                )
                own = not self._microbatches[index].objective
                self._losses.append((losses.mean() + term if own else term, weight))
                self._accuracies += [(accuracy, weight)] * own
                return [*[[combined]] * vocabulary.ranks, [torch.full_like(term, weight), *grads]]
            case Kind.T if index in self._scores:
                softmax.accumulate_head_grads(vocabulary.head, self._scores.pop(index), targets, given[0][0])
            case Kind.G:
                vocabulary.add_gradient(inputs, given[0][0])
        return []

    def _weigh(self, index: int, losses: Tensor) -> Tensor | float:
        """The gradient of each target's loss."""
        microbatch, order = self._microbatches[index], self._routes[index].target_order
        if microbatch.objective is None:
            return microbatch.loss_weight / len(losses)
        microbatch.objective.take(torch.empty_like(losses).index_copy_(0, order, -losses))
        return -microbatch.objective.gradient()[order] if self._training else 0.0

    def specs(self, message: Message, sending: bool) -> list[TensorSpec] | None:
        if (kind := message.vocab_kind) is None:
            return super().specs(message, sending)
        inputs, _, targets, _ = self._routes[message.microbatch]
        table, matrices, rows = self._vocabulary.table, self._vocabulary.head.matrices, len(targets.ids)
        if kind in (Kind.E, Kind.G):
            count = inputs.counts[message.source if kind is Kind.E else message.target]
            return [TensorSpec((count, table.shape[1]), table.dtype)]
        exact = softmax.softmax_dtype(matrices[0].dtype)
        if kind is Kind.T:
            return [TensorSpec((3, rows), exact)]
        length = rows + (targets.counts[message.source] if kind is Kind.C else 0)
        features = [TensorSpec((length, matrix.shape[1]), matrix.dtype) for matrix in matrices]
        return features if kind is Kind.S else [TensorSpec((rows + length,), exact), *features * self._training]
