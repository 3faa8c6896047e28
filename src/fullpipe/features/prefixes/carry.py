"""What a block carries from one slice of a micro-batch to the next: keys and values, and any recurrent state.

    slice 0 <- slice 1 <- slice 2        a chain of `SlicedBlock`s for each block

Each slice has a graph of its own. Its backward leaves gradients on the earlier links of the chain, which their slices
pick up. Only the graphs of a slice and of later ones refer to its link, so its own backward frees what it carries.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.attention.kernels import KVChunk, PrefixAttention
from fullpipe.errors import FullpipeError
from fullpipe.features.prefixes.balance import SlicedBalanceLoss
from fullpipe.models.blocks import CACHE_NAMES, get_output_hidden, replace_output_hidden
from fullpipe.models.op_context import op_context


@dataclass(frozen=True)
class Slice:
    """A range of a micro-batch's columns. To a stage it is the `Continuation` of a short micro-batch."""

    columns: range
    documents: tuple[range, ...]  # for each row, the columns of the document that the slice's first token belongs to
    last: bool
    recurrent: bool  # whether blocks are handed a cache for their state
    latest: dict[int, "SlicedBlock"]  # by block, and shared with the micro-batch's other slices
    balance: SlicedBalanceLoss | None = None  # shared too

    def bind_block(self, index: int, block: nn.Module) -> "SlicedBlock":
        """Returns the block as this slice runs it. Ask once; the result may be called again, to recompute."""
        sliced = SlicedBlock(self, block, self.latest.pop(index, None))
        if not self.last:
            self.latest[index] = sliced
        return sliced

    @property
    def shares_balance_loss(self) -> bool:
        return self.balance is not None

    def add_to_balance_loss(self, model: nn.Module, routers: Sequence[Tensor], mask: Tensor, weight: float) -> Tensor:
        assert self.balance is not None
        return self.balance.add(model, routers, mask, weight, self.last)

    def pop_finished_losses(self) -> list[tuple[Tensor, float]]:
        return self.balance.pop_finished() if self.balance else []


@dataclass(eq=False)
class SlicedBlock:
    """One block on one slice. Calling it runs the block, and keeps the keys, values and state for the next slices."""

    slice: Slice
    block: nn.Module
    previous: "SlicedBlock | None"
    kv_chunks: list[KVChunk] = field(default_factory=list)  # one for each of the block's calls to attention
    states: dict[Any, Tensor] | None = None  # leaves
    attention_calls: int = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.attention_calls = 0
        with op_context(self.block).override(extend_prefix=self._extend_prefix):
            return self._call_with_state(args, kwargs) if self.slice.recurrent else self.block(*args, **kwargs)

    def _extend_prefix(self, key: Tensor, value: Tensor) -> PrefixAttention:
        """Keeps an attention call's key and value, and returns its attention to the same call's in earlier slices."""
        call = self.attention_calls
        self.attention_calls += 1
        if call == len(self.kv_chunks):
            self.kv_chunks.append(KVChunk(self.slice.columns, key.detach(), value.detach()))
        prefix, earlier = [], self.previous
        while earlier:
            prefix.append(earlier.kv_chunks[call])
            earlier = earlier.previous
        return PrefixAttention(prefix, self.kv_chunks[call], self.slice.documents)

    def _call_with_state(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a recurrent block with a cache that holds the previous slice's state."""
        block_class: Any = type(self.block)
        position, name = _find_cache_parameter(block_class)
        state_cache = _StateCache(self.previous.states if self.previous else None)
        if position < len(args):
            result = self.block(*args[:position], state_cache, *args[position + 1 :], **kwargs)
        else:
            result = self.block(*args, **kwargs | {name: state_cache})
        updated = state_cache.updated
        if self.states is None:  # or else the block is being recomputed
            self.states = {key: state.detach().requires_grad_(state.requires_grad) for key, state in updated.items()}
        differentiable = {key: state for key, state in updated.items() if state.requires_grad}
        if self.slice.last or not differentiable:
            return result
        leaves = [self.states[key] for key in differentiable]
        hidden = _InjectStateGrads.apply(get_output_hidden(result), leaves, *differentiable.values())
        return replace_output_hidden(result, hidden)


class _InjectStateGrads(torch.autograd.Function):
    """Ties a block's states to its output, and gives them the gradients that the next slice left on their leaves."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, leaves: list[Tensor], *states: Tensor) -> Tensor:
        ctx.leaves = leaves
        return hidden.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, *(leaf.grad for leaf in ctx.leaves)


@cache
def _find_cache_parameter(block_class: Any) -> tuple[int, str]:
    """Returns the position and name of the parameter by which a block's forward takes its cache."""
    for position, name in enumerate(list(inspect.signature(block_class.forward).parameters)[1:]):
        if name in CACHE_NAMES:
            return position, name
    raise FullpipeError(f"its {block_class.__name__} takes no cache")


class _StateCache:
    """A differentiable stand-in for transformers' `Cache`, whose recurrent states are written in place."""

    def __init__(self, previous: dict[Any, Tensor] | None) -> None:
        self._previous = previous or {}
        self.updated: dict[Any, Tensor] = {}

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._previous.get(("conv", layer_idx, state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **unused: Any
    ) -> Tensor:
        previous = self.get_conv_state(layer_idx, state_idx)
        inputs = inputs if previous is None else torch.cat([previous, inputs], -1)
        self.updated["conv", layer_idx, state_idx] = inputs[..., -conv_kernel_size:].clone()
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._previous.get(("recurrent", layer_idx, state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **unused: Any) -> Tensor:
        self.updated["recurrent", layer_idx, state_idx] = state.clone()  # it may be a view of all chunks' states
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Returns the key and value as they are, since attention reads the earlier slices' where they lie."""
        return key, value
