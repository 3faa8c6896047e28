"""F, R, B and W of one stage, and what a micro-batch holds in between."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakMethod

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fullpipe.backward.graph import GraphInput
from fullpipe.head.chunks import LossState
from fullpipe.head.labelled import expect_labels
from fullpipe.models import compat
from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.models.meta_model import LossFunction
from fullpipe.models.op_context import Job, OpContext
from fullpipe.stages.microbatch import Microbatch


@dataclass(frozen=True)
class StageSpec:
    """Which part of a model a stage runs, and how."""

    blocks: range
    first: bool  # it holds the embedding
    last: bool  # it holds the head and the loss
    device: torch.device
    recomputed: frozenset[int] = frozenset()  # the blocks under activation checkpointing
    loss_fn: LossFunction | None = None
    selective: bool = False  # whether the recomputed blocks keep the results of their matmuls and attention


class Cut(Protocol):
    """The forward pass of one stage's part of a model."""

    last: bool  # whether its result is the loss
    context: OpContext

    def specs(self, microbatch: Microbatch, output: bool) -> list[TensorSpec] | None:
        """Returns the shapes and dtypes of the stage's inputs, or of its outputs. None if only the sender can tell."""

    def __call__(
        self, inputs: list[Tensor], microbatch: Microbatch, enter_head: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """Returns the stage's outputs, or on the last stage the loss. The head's inputs pass through `enter_head`."""


class WrappedCut:
    """The base of wrappers around a stage's forward pass. A subclass defines `__call__`, which calls `inner`."""

    def __init__(self, inner: Cut) -> None:
        self.inner = inner
        self.last, self.context = inner.last, inner.context

    def specs(self, microbatch: Microbatch, output: bool) -> list[TensorSpec] | None:
        return self.inner.specs(microbatch, output)


def _gradient_edge(output: Tensor) -> GradientEdge | None:
    """Returns where a backward pass from `output` starts. Unlike the output itself, an edge holds no data."""
    return get_gradient_edge(output) if output.requires_grad else None


@dataclass
class _StageGraph:
    """The two ends of one micro-batch's autograd graph, between its F and its B."""

    inputs: list[GraphInput]
    output_edges: list[GradientEdge | None] = field(default_factory=list)
    head_inputs: list[GraphInput] = field(default_factory=list)  # on the last stage, they get the outputs' gradients
    recomputations: list[WeakMethod[Job]] = field(default_factory=list)  # one for each checkpointed block

    def enter_head(self, tensor: Tensor) -> Tensor:
        """Ends the stage's graph at `tensor`, and returns it as an input of the head's own graph."""
        self.output_edges.append(_gradient_edge(tensor))
        self.head_inputs.append(GraphInput())
        return self.head_inputs[-1].start_graph(tensor)


class Stage:
    """Runs a `Cut` forward and backward over the micro-batches of one step, which its methods take by index."""

    def __init__(self, cut: Cut, microbatches: Mapping[int, Microbatch]) -> None:
        self.cut = cut
        self._microbatches = microbatches
        self.losses: list[tuple[Tensor, float]] = []  # each mean loss with its weight in the step
        self.accuracies: list[tuple[Tensor, float]] = []  # and each accuracy, where the head reports one
        self._graphs: dict[int, _StageGraph] = {}
        self._weight_grad_jobs: dict[int, list[Job]] = {}

    def specs(self, index: int, output: bool) -> list[TensorSpec] | None:
        return self.cut.specs(self._microbatches[index], output)

    def forward(self, index: int, inputs: list[Tensor]) -> list[Tensor]:
        """Runs F, and returns the outputs for the next stage. The last stage records its loss and returns nothing."""
        microbatch = self._microbatches[index]
        graph = _StageGraph([GraphInput() for _ in inputs])
        inputs = [start.start_graph(tensor) for start, tensor in zip(graph.inputs, inputs, strict=True)]
        weight = microbatch.loss_weight
        accuracies: list[Tensor] = []
        loss_state = LossState(weight, expect_labels(microbatch.inputs, microbatch.num_labels), accuracies)
        loss_state.label_counts = microbatch.label_counts
        with self.cut.context.override(microbatch=microbatch, loss=loss_state, recomputations=graph.recomputations):
            outputs = self.cut(inputs, microbatch, graph.enter_head)
        if torch.is_grad_enabled():
            self._graphs[index] = graph
        if microbatch.continuation:
            self.losses += microbatch.continuation.pop_finished_losses()
        if not self.cut.last:
            graph.output_edges = [_gradient_edge(output) for output in outputs]
            return [output.detach() for output in outputs]
        loss = outputs[0].reshape(()) if outputs[0].ndim else outputs[0]
        self.losses.append((loss.detach(), weight))
        self.accuracies += [(accuracy, weight) for accuracy in accuracies]
        if not graph.head_inputs:  # the loss is part of the stage's one graph
            graph.output_edges = [_gradient_edge(loss)]
            graph.head_inputs = [GraphInput(torch.full_like(loss, weight))]
        elif loss.requires_grad:
            # The head goes backward at once, weights and all, so that no logits wait for B or W.
            compat.run_backward([loss], [torch.full_like(loss, weight)])
        return []

    def recompute(self, index: int) -> None:
        """Runs R: recomputes the activations of as many of the last checkpointed blocks as the context says."""
        for reference in self._graphs[index].recomputations[::-1][: self.cut.context.blocks_ahead]:
            if recompute := reference():  # or else no gradient depends on that block
                recompute()

    def backward(self, index: int, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Runs BW: returns the gradients of the inputs, and adds those of the weights to `.grad`."""
        graph = self._graphs.pop(index)
        if self.cut.last:
            grads = [head_input.grad for head_input in graph.head_inputs]
        pairs = zip(graph.output_edges, grads, strict=True)
        roots = [(edge, grad) for edge, grad in pairs if edge is not None and grad is not None]
        if roots:
            compat.run_backward([edge for edge, _ in roots], [grad for _, grad in roots])
        return [graph_input.grad for graph_input in graph.inputs]

    def backward_input(self, index: int, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Runs B: returns the gradients of the inputs, and defers those of the weights."""
        with self.cut.context.override(weight_grad_jobs=self._weight_grad_jobs.setdefault(index, [])):
            return self.backward(index, grads)

    def backward_weights(self, index: int) -> None:
        """Runs W: the jobs that B deferred, last first. Each job's tensors are freed as soon as it has run."""
        jobs = self._weight_grad_jobs.pop(index)
        with torch.no_grad():
            while jobs:
                jobs.pop()()
