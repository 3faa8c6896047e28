"""F, B and W of one stage, and what a micro-batch holds in between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fullpipe.backward.deferred import Job, deferring
from fullpipe.features.slices.balance import BalancedSlice
from fullpipe.head import accuracy, labelled
from fullpipe.models import compat
from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.stages.microbatch import Microbatch

_ANCHOR = torch.zeros((), requires_grad=True)  # makes autograd record `_Enter`; it never gets a gradient


class Cut(Protocol):
    """A part of a model."""

    last: bool

    def specs(self, microbatch: Microbatch, output: bool) -> list[TensorSpec] | None:
        """What crosses into the stage, or with `output` out of it. None if only the sender can tell."""

    def __call__(
        self, inputs: list[Tensor], microbatch: Microbatch, enter_head: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """The stage's outputs, or on the last stage the loss. What goes into a head passes through `enter_head`."""


class WrappedCut:
    """The base of cuts that add to what another cut does. A subclass defines `__call__`, which calls `inner`."""

    def __init__(self, inner: Cut) -> None:
        self.inner, self.last = inner, inner.last

    def specs(self, microbatch: Microbatch, output: bool) -> list[TensorSpec] | None:
        return self.inner.specs(microbatch, output)


@dataclass
class GraphInput:
    """Starts a new graph at a tensor, and catches the gradient that flows back to it.

    A leaf would do that too, but would keep its data until B and forbid a block to change it in place.
    """

    grad: Tensor | None = None

    def enter(self, tensor: Tensor) -> Tensor:
        return _enter(_ANCHOR, self, [tensor]) if tensor.is_floating_point() else tensor


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, inlet: GraphInput, box: list[Tensor]) -> Tensor:
        ctx.inlet = inlet
        ctx.set_materialize_grads(False)
        return box[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None, None]:
        ctx.inlet.grad = grad
        return None, None, None


_enter = compat.quick_apply(_Enter)


def _edge(output: Tensor) -> GradientEdge | None:
    """Where B starts. Unlike the output itself, an edge holds no data."""
    return get_gradient_edge(output) if output.requires_grad else None


@dataclass
class _Pass:
    """One micro-batch between its F and its B."""

    inlets: list[GraphInput]
    edges: list[GradientEdge | None] = field(default_factory=list)
    head: list[GraphInput] = field(default_factory=list)

    def enter_head(self, tensor: Tensor) -> Tensor:
        self.edges.append(_edge(tensor))
        self.head.append(GraphInput())
        return self.head[-1].enter(tensor)


class Stage:
    """Runs a `Cut` over the micro-batches of one step."""

    def __init__(self, cut: Cut, microbatches: Sequence[Microbatch]) -> None:
        self.cut = cut
        self._microbatches = microbatches
        self.losses: list[tuple[Tensor, float]] = []  # each mean loss with its share
        self.accuracies: list[tuple[Tensor, float]] = []  # and each accuracy, where the head tells it
        self._passes: dict[int, _Pass] = {}
        self._queues: dict[int, list[Job]] = {}

    def specs(self, index: int, output: bool) -> list[TensorSpec] | None:
        return self.cut.specs(self._microbatches[index], output)

    def forward(self, index: int, inputs: list[Tensor]) -> list[Tensor]:
        microbatch, training = self._microbatches[index], torch.is_grad_enabled()
        held = _Pass([GraphInput() for _ in inputs])
        inputs = [inlet.enter(tensor) for inlet, tensor in zip(held.inlets, inputs, strict=True)]
        with labelled.counted(microbatch.inputs, microbatch.num_labels), accuracy.noting() as noted:
            outputs = self.cut(inputs, microbatch, held.enter_head)
        if training:
            self._passes[index] = held
        if isinstance(microbatch.continuation, BalancedSlice):
            self.losses += microbatch.continuation.balance.take_finished()
        if not self.cut.last:
            held.edges = [_edge(output) for output in outputs]
            return [output.detach() for output in outputs]
        loss = outputs[0].reshape(()) if outputs[0].ndim else outputs[0]
        self.losses.append((loss.detach(), microbatch.loss_weight))
        self.accuracies += [(share, microbatch.loss_weight) for share in noted]
        if not held.head:  # the loss is part of the stage's one graph
            held.edges, held.head = [_edge(loss)], [GraphInput(torch.full_like(loss, microbatch.loss_weight))]
        elif loss.requires_grad:
            # The head goes backward at once, weights and all, so that no logits wait for B or W.
            compat.run_backward([loss], [torch.full_like(loss, microbatch.loss_weight)])
        return []

    def backward(self, index: int, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """BW: the gradients of the inputs, with those of the weights added to `.grad`."""
        held = self._passes.pop(index)
        if self.cut.last:
            grads = [inlet.grad for inlet in held.head]
        pairs = [(e, g) for e, g in zip(held.edges, grads, strict=True) if e is not None and g is not None]
        if pairs:
            compat.run_backward([edge for edge, _ in pairs], [grad for _, grad in pairs])
        return [inlet.grad for inlet in held.inlets]

    def backward_input(self, index: int, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """B: the gradients of the inputs alone."""
        with deferring(self._queues.setdefault(index, [])):
            return self.backward(index, grads)

    def backward_weights(self, index: int) -> None:
        """W: what B put off. Each job's tensors are freed as soon as it has run."""
        queue = self._queues.pop(index)
        with torch.no_grad():
            while queue:
                queue.pop()()
