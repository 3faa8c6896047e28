"""What a user's objective or loss_fn did within a step, which only the ranks that have the head can know."""

from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.collectives import CollectivesAmong
from fullpipe.models.tensors import iter_tensors


class LossTracker:
    """Collects the first failure, and the gradients of the loss's own parameters, until the step ends."""

    def __init__(self) -> None:
        self.model_weights: Container[Tensor] = ()  # those that a loss may read, whose stages reduce their gradients
        self.head_ranks: list[int] | None = None  # the global ranks that call the loss, unless all do
        self._failure: FullpipeError | None = None
        # Each parameter's gradient from before the step. A leaf that the loss made for itself dies, and drops out.
        self._saved_grads: Any = WeakTensorKeyDictionary()

    def record_failure(self, error: FullpipeError) -> None:
        """The step runs to its end all the same, so that no other rank is left waiting for a message."""
        self._failure = self._failure or error

    def checking_collectives(self, caller: str) -> AbstractContextManager[object]:
        """Within this, a collective raises if it would wait for a rank that does not call the loss."""
        return CollectivesAmong(self.head_ranks, caller) if self.head_ranks else nullcontext()

    def record_parameters(self, loss: Tensor, inputs: set[object]) -> None:
        """Call before the loss's backward. `inputs` are the `graph_nodes` of what the model gave the loss."""
        for leaf in _leaves(loss, inputs):
            if leaf not in self.model_weights and leaf not in self._saved_grads:
                self._saved_grads[leaf], leaf.grad = leaf.grad, None

    def pop_results(self) -> tuple[FullpipeError | None, dict[Tensor, Tensor]]:
        """The failure and this rank's gradients of the step. Each parameter gets its earlier gradient back."""
        gradients = {}
        for leaf, earlier in self._saved_grads.items():
            if leaf.grad is not None:
                gradients[leaf] = leaf.grad
            leaf.grad = earlier
        self._saved_grads.clear()
        failure, self._failure = self._failure, None
        return failure, gradients


def graph_nodes(value: Any) -> set[object]:
    """Take them before the loss runs, since it may change its inputs in place."""
    return {tensor.grad_fn for tensor in iter_tensors(value)}


def _leaves(loss: Tensor, inputs: set[object]) -> Iterator[Tensor]:
    """The tensors to whose `.grad` the loss's backward adds, other than by way of its inputs."""
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, *inputs}
    while nodes:
        node = nodes.pop()
        if node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
