"""What a block carries from a unit to the later ones that continue its tokens: keys, values and recurrent state.

    slices    0 <- 1 <- 2         a shared prefix    -1 <- 0
                                                     -1 <- 1

Each unit has a graph of its own. Its backward leaves gradients on what it read, which their units pick up. Once the
last reader has run, only graphs refer to what a unit carries, so that unit's own backward frees it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fullpipe.attention.boundaries import IGNORE_INDEX
from fullpipe.attention.kernels import KVChunk, Link, PrefixAttention
from fullpipe.features.prefixes.balance import BalanceTerms
from fullpipe.features.prefixes.recurrent import ForkingCache, StateCache, States, call_with_cache
from fullpipe.head.log_probs import counted_cross_entropy
from fullpipe.models.blocks import get_output_hidden, replace_output_hidden
from fullpipe.models.classifiers import classify_tokens
from fullpipe.models.op_context import op_context


class Run(NamedTuple):
    """Consecutive columns of a unit, through which a recurrent state passes."""

    length: int
    unit: "Unit | None" = None  # which holds the run that this one continues; None is the same unit
    parent: int | None = None  # that run's index there; None starts with no state


@dataclass(eq=False)
class Unit:
    """A micro-batch's place in a tree of tokens. To a stage it is the `Continuation` of that micro-batch."""

    shifts_labels: bool = True
    links: list[tuple["Unit | None", Link]] = field(default_factory=list)  # None holds its own keys
    runs: list[Run] = field(default_factory=list)  # empty unless the model is recurrent
    sources: list["Unit"] = field(default_factory=list)  # the earlier units that it reads
    readers: int = 0
    read_runs: set[int] = field(default_factory=set)  # those whose state a later unit starts from
    balance: BalanceTerms | None = None
    scored: Any = None  # for a classifier, an array of the tokens that end its rows
    _carried: dict[int, tuple["Carried", int]] = field(default_factory=dict)  # by block, with the readers yet to come

    def bind_block(self, index: int, block: nn.Module) -> "BoundBlock":
        """Returns the block as this unit runs it. Ask once; the result may be called again, to recompute."""
        bound = BoundBlock(self, block, {source: source._take(index) for source in self.sources})
        if self.readers:
            self._carried[index] = bound.own, self.readers
        return bound

    def bind_model(self, model: nn.Module) -> Callable[..., Any]:
        return model if self.scored is None else partial(classify_tokens, model, torch.from_numpy(self.scored))

    def loss(self, output: Any, inputs: dict[str, Any], label_counts: Tensor | None) -> Tensor:
        if label_counts is None:
            loss: Tensor = output.loss
            return loss
        targets = nn.functional.pad(inputs["labels"], (-1, 1) if self.shifts_labels else (0, 0), value=IGNORE_INDEX)
        return counted_cross_entropy(output.logits, targets, label_counts)

    @property
    def shares_balance_loss(self) -> bool:
        return self.balance is not None

    def add_to_balance_loss(self, model: nn.Module, routers: Sequence[Tensor], step_weight: float) -> Tensor:
        assert self.balance is not None
        return self.balance.add(model, routers, step_weight)

    def pop_finished_losses(self) -> list[tuple[Tensor, float]]:
        return self.balance.pop_finished() if self.balance else []

    def _take(self, index: int) -> "Carried":
        carried, readers = self._carried.pop(index)
        if readers > 1:
            self._carried[index] = carried, readers - 1
        return carried


@dataclass(eq=False)
class Carried:
    """What one block of one unit leaves for later units."""

    kv_chunks: list[KVChunk] = field(default_factory=list)  # one for each of the block's calls to attention
    states: dict[int, States] = field(default_factory=dict)  # leaves, by run


@dataclass(eq=False)
class BoundBlock:
    """One block on one unit. Calling it runs the block, and keeps the keys, values and state that later units read."""

    unit: Unit
    block: nn.Module
    sources: dict[Unit, Carried]
    own: Carried = field(default_factory=Carried)
    attention_calls: int = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.attention_calls = 0
        with op_context(self.block).override(extend_prefix=self._extend_prefix):
            return self._call_with_state(args, kwargs) if self.unit.runs else self.block(*args, **kwargs)

    def _extend_prefix(self, key: Tensor, value: Tensor) -> PrefixAttention | None:
        """Keeps an attention call's key and value, and returns its attention to the same call's in its prefixes."""
        call, unit, chunks = self.attention_calls, self.unit, self.own.kv_chunks
        self.attention_calls += 1
        if unit.readers and call == len(chunks):  # or else the block is being recomputed
            chunks.append(KVChunk(key.detach().contiguous(), value.detach().contiguous()))  # a view would keep more
        links = [(self.sources[source].kv_chunks[call] if source else None, link) for source, link in unit.links]
        return PrefixAttention(links, chunks[call] if unit.readers else None) if links or unit.readers else None

    def _call_with_state(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a recurrent block with a cache for each run, which holds the state of the run before."""
        caches: list[StateCache] = []
        for _, source, parent in self.unit.runs:
            if parent is None:
                caches.append(StateCache({}))
            else:
                caches.append(StateCache(self.sources[source].states[parent] if source else caches[parent].updated))
        runs = [(run.length, cache) for run, cache in zip(self.unit.runs, caches, strict=True)]
        result = call_with_cache(self.block, ForkingCache(runs) if len(runs) > 1 else caches[0], args, kwargs)
        states, leaves = [], []
        for run in sorted(self.unit.read_runs):
            updated = caches[run].updated
            fresh = {key: state.detach().requires_grad_(state.requires_grad) for key, state in updated.items()}
            kept = self.own.states.setdefault(run, fresh)  # a recomputed block keeps those of its first call
            states += [state for state in updated.values() if state.requires_grad]
            leaves += [kept[key] for key, state in updated.items() if state.requires_grad]
        if not states:
            return result
        return replace_output_hidden(result, _InjectStateGrads.apply(get_output_hidden(result), leaves, *states))


class _InjectStateGrads(torch.autograd.Function):
    """Ties a block's states to its output, and gives them the gradients that later units left on their leaves."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, leaves: list[Tensor], *states: Tensor) -> Tensor:
        ctx.leaves = leaves
        return hidden.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, *(leaf.grad for leaf in ctx.leaves)
