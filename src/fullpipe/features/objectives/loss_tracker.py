"""A record of what a user's objective or loss_fn did within a step, which only the ranks with the head can know."""

from collections.abc import Callable, Collection, Container, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fullpipe.errors import FullpipeError
from fullpipe.models.tensors import iter_tensors

_COLLECTIVES = ("all_", "broadcast", "reduce", "gather", "scatter")


class LossTracker:
    """Holds a step's first error in the user's loss, and the gradients of that loss's own parameters."""

    def __init__(self) -> None:
        self.model_weights: Container[Tensor] = ()  # those that a loss may read, whose stages reduce their gradients
        self.head_ranks: list[int] | None = None  # the global ranks that call the loss, unless all do
        self._failure: FullpipeError | None = None
        # Each parameter's gradient from before the step. A leaf that the loss made for itself dies, and drops out.
        self._saved_grads: Any = WeakTensorKeyDictionary()

    def record_failure(self, error: FullpipeError) -> None:
        """Keeps the step's first error. The step still runs to its end, so that no rank waits for ever."""
        self._failure = self._failure or error

    def checking_collectives(self, caller: str) -> AbstractContextManager[object]:
        """Returns a context in which a collective raises if it would wait for a rank that does not call the loss."""
        return _CollectiveGuard(self.head_ranks, caller) if self.head_ranks else nullcontext()

    def record_parameters(self, loss: Tensor, inputs: set[object]) -> None:
        """Finds the loss's own parameters and sets their earlier gradients aside. Call it before the loss's backward.

        `inputs` are the `graph_nodes` of what the model gave the loss.
        """
        for leaf in _leaves(loss, inputs):
            if leaf not in self.model_weights and leaf not in self._saved_grads:
                self._saved_grads[leaf], leaf.grad = leaf.grad, None

    def pop_results(self) -> tuple[FullpipeError | None, dict[Tensor, Tensor]]:
        """Returns and clears the step's error and gradients, and gives each parameter its earlier gradient back."""
        gradients = {}
        for leaf, earlier in self._saved_grads.items():
            if leaf.grad is not None:
                gradients[leaf] = leaf.grad
            leaf.grad = earlier
        self._saved_grads.clear()
        failure, self._failure = self._failure, None
        return failure, gradients


class _CollectiveGuard(TorchFunctionMode):
    """A mode in which a collective raises if it involves a rank outside `ranks`, which would never join it."""

    def __init__(self, ranks: Collection[int], caller: str) -> None:
        super().__init__()
        self._ranks, self._caller = sorted(ranks), caller

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "group" in kwargs and func.__name__.startswith(_COLLECTIVES):
            members = dist.get_process_group_ranks(kwargs["group"] or dist.group.WORLD)
            if not set(members) <= set(self._ranks):
                raise FullpipeError(
                    f"{self._caller} calls {func.__name__} over the ranks {members}, but only {self._ranks} have the "
                    f"head and run it; make a group with dist.new_group({self._ranks}), and pass that as group=."
                )
        return func(*args, **kwargs)


def graph_nodes(value: Any) -> set[object]:
    """Returns the `grad_fn` of each tensor in `value`. Call it before the loss, which may change them in place."""
    return {tensor.grad_fn for tensor in iter_tensors(value)}


def _leaves(loss: Tensor, inputs: set[object]) -> Iterator[Tensor]:
    """Yields the tensors to whose `.grad` the loss's backward adds, other than by way of the nodes `inputs`."""
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, *inputs}
    while nodes:
        node = nodes.pop()
        if node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
