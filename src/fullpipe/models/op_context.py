"""The state of the op that a model is running: an F, B or W, or a forward pass of generation.

A model's own code does not pass extra arguments on, so this state cannot travel as one. A thread-local or a ContextVar
would not reach autograd's device threads, and torch.compile reads neither. So each model owns one `OpContext`. Its
wrappers are given it at install, its autograd functions keep it on `ctx`, and the attention function finds it on the
module that transformers passes. Two models share none of it.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any
from weakref import WeakMethod, WeakValueDictionary

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from fullpipe.attention.interface import PagedAttention
    from fullpipe.attention.kernels import Documents, PrefixAttention
    from fullpipe.head.chunks import LossState
    from fullpipe.stages.microbatch import Microbatch

CONTEXT_ATTRIBUTE = "fullpipe_op_context"  # on every module of the model

Job = Callable[[], object]


@dataclass(eq=False)
class _OpState:
    """The fields that belong to one op. Their defaults are their values between ops."""

    microbatch: "Microbatch | None" = None  # during an F
    attention: "Documents | PagedAttention | None" = None  # None while the model uses its native attention
    # Keeps an attention call's keys and values for later micro-batches, and returns its attention to its prefixes.
    extend_prefix: "Callable[[Tensor, Tensor], PrefixAttention | None] | None" = None
    loss: "LossState | None" = None  # the head returns lazy logits while this is set
    weight_grad_jobs: list[Job] | None = None  # what B leaves to W; None if the backward pass is not split
    recomputing: bool = False  # whether a block's forward is running again, in R or B
    decoding: bool = False  # whether this is a step of generation that may run compiled regions
    saves_left: int = 0  # how many tensors that block has yet to save for its backward pass
    recomputations: list[WeakMethod[Job]] | None = None  # to which an F adds each checkpointed block's second run
    blocks_ahead: int = 0  # how many of those an R runs
    selective: bool = False  # whether the running block is under selective recomputation
    keeper: Callable[..., Any] | None = None  # then it makes or skips each outermost call that is given to `keep`
    pack_activation: Callable[[Tensor], Any] | None = None  # saves a tensor so that it can be offloaded


class _Override:
    """A context manager that sets fields and restores them. Each op enters several, so it is no generator."""

    def __init__(self, state: _OpState, fields: dict[str, Any]) -> None:
        self._state, self._fields = state, fields

    def __enter__(self) -> None:
        values = vars(self._state)
        self._previous = {name: values[name] for name in self._fields}
        values.update(self._fields)

    def __exit__(self, *error: object) -> None:
        vars(self._state).update(self._previous)


class OpContext(_OpState):
    """The state of one model's running op. Get it with `op_context`, and change it with `override`."""

    def __init__(self, weights: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.weights = frozenset(weights)
        self.as_cuda = False  # whether the planner is running the model on fake CPU tensors, to price a GPU's work
        self.compiled_linears: list[nn.Module] = []
        self.native_attention: list[str] | None = None  # each config's own implementation, while it is switched off
        self.number = next(_numbers)
        self.number_on_host = torch.tensor(self.number, device="cpu")  # an input of a graph, and so no constant in it
        _contexts[self.number] = self

    def override(self, **fields: Any) -> AbstractContextManager[None]:
        """Sets these fields for the length of a `with` block."""
        return _Override(self, fields)

    def suspend(self) -> AbstractContextManager[None]:
        """Puts the running op's state aside for the length of a `with` block, in which another op may run."""
        return self.override(**vars(_OpState()))

    def keep(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Returns `function(*args, **kwargs)`, a costly call whose result selective recomputation keeps."""
        if torch.compiler.is_compiling() or self.keeper is None:
            return function(*args, **kwargs)
        return self.keeper(function, args, kwargs)

    def defer(self, job: Job) -> None:
        """Runs `job` in the stage's W, or at once if the backward pass is not split."""
        if self.weight_grad_jobs is None:
            job()
        else:
            self.weight_grad_jobs.append(job)


def op_context(model: nn.Module) -> OpContext:
    """Returns the context of a model, or of any module in it. The first call must be on the whole model."""
    if CONTEXT_ATTRIBUTE not in vars(model):
        context = OpContext(model.parameters())
        for module in model.modules():
            vars(module)[CONTEXT_ATTRIBUTE] = context
    found: OpContext = vars(model)[CONTEXT_ATTRIBUTE]
    return found


# An index for the two callers that are handed nothing but tensors: a compiled graph's op, and a user's own backward.
_contexts: WeakValueDictionary[int, OpContext] = WeakValueDictionary()
_numbers = count()


def context_by_number(number: int) -> OpContext:
    return _contexts[number]


def find_deferring_context(weight: Tensor) -> OpContext | None:
    """Returns the context of a model that holds `weight` and is running a B, or None if there is no such model."""
    for reference in _contexts.valuerefs():  # a snapshot, since another thread may be building a model
        context = reference()
        if context is not None and context.weight_grad_jobs is not None and weight in context.weights:
            return context
    return None
