"""What a block carries from one slice of a micro-batch to the next: keys and values, and any recurrent state.

    slice 0 <- slice 1 <- slice 2        a chain of links for each block

Each slice has a graph of its own. Its backward leaves gradients on the earlier links, which their slices pick up. Only
the graphs of a slice and of later ones refer to its link, so what it carries is freed by its own backward.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.attention.kernels import KVChunk, PrefixAttention
from fullpipe.errors import FullpipeError
from fullpipe.models.blocks import get_output_hidden, replace_output_hidden

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class Slice:
    columns: range  # of the micro-batch's rows
    documents: tuple[range, ...]  # for each row, the columns of the one that the slice's first token belongs to
    last: bool
    recurrent: bool  # whether blocks are handed a cache for their state
    latest: dict[int, "Link"]  # by block, and shared with the micro-batch's other slices

    def carrying(self, index: int, block: nn.Module) -> Callable[..., Any]:
        """The block as this slice runs it. Ask once; the result may be called again, to recompute."""
        link = Link(self, block, self.latest.pop(index, None))
        if not self.last:
            self.latest[index] = link
        return link


@dataclass(eq=False)
class Link:
    slice: Slice
    block: nn.Module
    before: "Link | None"
    keys: list[KVChunk] = field(default_factory=list)  # of each of the block's calls to attention
    states: dict[Any, Tensor] | None = None  # leaves
    calls: int = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        global running
        outer, running, self.calls = running, self, 0
        try:
            return self._recur(args, kwargs) if self.slice.recurrent else self.block(*args, **kwargs)
        finally:
            running = outer

    def earlier(self, key: Tensor, value: Tensor) -> PrefixAttention:
        call, self.calls = self.calls, self.calls + 1
        if call == len(self.keys):
            self.keys.append(KVChunk(self.slice.columns, key.detach(), value.detach()))
        return PrefixAttention([link.keys[call] for link in self._chain()], self.keys[call], self.slice.documents)

    def _chain(self) -> Iterator["Link"]:
        link = self.before
        while link:
            yield link
            link = link.before

    def _recur(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind: Any = type(self.block)
        state, (place, name) = _State(self.before.states if self.before else None), _cache_argument(kind)
        if place < len(args):
            result = self.block(*args[:place], state, *args[place + 1 :], **kwargs)
        else:
            result = self.block(*args, **kwargs | {name: state})
        if self.states is None:  # or else the block is being recomputed
            self.states = {key: t.detach().requires_grad_(t.requires_grad) for key, t in state.made.items()}
        if self.slice.last or not (made := {key: t for key, t in state.made.items() if t.requires_grad}):
            return result
        leaves = [self.states[key] for key in made]
        return replace_output_hidden(result, _HandBack.apply(get_output_hidden(result), leaves, *made.values()))


running: Link | None = None  # of the block that is being called


class _HandBack(torch.autograd.Function):
    """Ties a block's states to its result, and gives them the gradients that the next slice left on their leaves."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, leaves: list[Tensor], *states: Tensor) -> Tensor:
        ctx.leaves = leaves
        return hidden.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, *(leaf.grad for leaf in ctx.leaves)


@cache
def _cache_argument(kind: Any) -> tuple[int, str]:
    for place, name in enumerate(list(inspect.signature(kind.forward).parameters)[1:]):
        if name in _CACHE_NAMES:
            return place, name
    raise FullpipeError(f"its {kind.__name__} takes no cache")


class _State:
    """What recurrent layers ask of transformers' `Cache`, whose own states are written in place and get no gradient."""

    def __init__(self, given: dict[Any, Tensor] | None) -> None:
        self._given = given or {}
        self.made: dict[Any, Tensor] = {}

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._given.get(("conv", layer_idx, state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **others: Any
    ) -> Tensor:
        before = self.get_conv_state(layer_idx, state_idx)
        inputs = inputs if before is None else torch.cat([before, inputs], -1)
        self.made["conv", layer_idx, state_idx] = inputs[..., -conv_kernel_size:].clone()
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._given.get(("recurrent", layer_idx, state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **others: Any) -> Tensor:
        self.made["recurrent", layer_idx, state_idx] = state.clone()  # it may be a view of all chunks' states
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def update(self, key: Tensor, value: Tensor, *others: Any, **more: Any) -> tuple[Tensor, Tensor]:
        """Attention finds the earlier keys itself."""
        return key, value
