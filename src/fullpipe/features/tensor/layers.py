"""Put collectives around the layers of a model that holds local slices of their weights.

    whole -> replicate -> columns -> split -> rows -> add_up -> whole

The layers themselves compute on plain tensors, so their weight gradients are deferred as on one device.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fullpipe.backward.embedding import embedding_lookup
from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.features.tensor.sequence import GatherSequence, SequenceParallel
from fullpipe.features.tensor.styles import ParallelLayer, ParallelStyle, base_layer, use_one_kv_head
from fullpipe.head import lazy
from fullpipe.models import compat
from fullpipe.models.wrapping import Wrapper, find_wrapper, wrap


def install(
    model: nn.Module, plan: ShardingPlan, group: TensorParallelGroup, held: Container[str]
) -> SequenceParallel | None:
    """`held` names the weights that are local slices. Layers of any other are stand-ins, and stay as they are."""
    if plan.tp == 1:
        return None
    sequence, mixers = SequenceParallel(group), plan.sublayers or {}
    at_ends = {name for mixer in mixers.values() for name in (*mixer.input_layers, mixer.output_layer)}
    for name, layer in plan.layers.items():
        if layer.weight not in held:
            continue
        module = model.get_submodule(name)
        if layer.style is ParallelStyle.EMBEDDING:
            wrap(module, _Embedding(layer, group))
        elif layer.style.is_row_parallel:
            wrap(module, _Rows(layer, group, base_layer(module), sequence if name in at_ends else None))
        elif layer.style is ParallelStyle.MLA_KV_A_PROJ:
            wrap(module, _Latent(layer, group))
        elif layer.style is ParallelStyle.HEAD:
            lazy.shard_vocabulary(module, layer.width, group)
        else:
            parent = model.get_submodule(name.rpartition(".")[0])
            siblings = find_wrapper(parent, _SharedInputs) or wrap(parent, _SharedInputs(group))
            wrap(module, _Columns(layer, group, siblings, sequence if name in at_ends else None))
            if layer.shared_kv_heads:
                use_one_kv_head(parent, plan.tp)
    for name, mixer in mixers.items():
        wrap(model.get_submodule(name), GatherSequence(sequence, mixer))
    return sequence if plan.sublayers is not None else None


class _SharedInputs(Wrapper):
    """Within one call of their parent, layers that read the same tensor share one all-reduce of its gradient."""

    def __init__(self, group: TensorParallelGroup) -> None:
        self._group = group
        self._seen: list[tuple[Tensor, object, Tensor]] | None = None

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        outer, self._seen = self._seen, []
        try:
            return self.inner(*args, **kwargs)
        finally:
            self._seen = outer

    def replicate(self, input: Tensor) -> Tensor:
        # A change in place gives it another grad_fn. The compiler cannot branch on that, but can assert on a version.
        compiling = torch.compiler.is_compiling()
        now = compat.version_of(input) if compiling else input.grad_fn
        for tensor, history, shared in self._seen or ():
            if tensor is input and compiling:
                compat.traced_assert(history == now, lambda: "a block changes its input in place; do not compile it")
            if tensor is input and (compiling or history is now):
                return shared
        shared = self._group.copy_to_region(input)
        if self._seen is not None:
            self._seen.append((input, now, shared))
        return shared


@dataclass
class _Split(Wrapper):
    layer: ParallelLayer
    group: TensorParallelGroup


@dataclass
class _Columns(_Split):
    siblings: _SharedInputs
    sequence: SequenceParallel | None  # if the gather of the tokens shares this layer's input

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.inner(input if self.sequence and self.sequence.length else self.siblings.replicate(input))
        if self.layer.shared_kv_heads:
            (rank, size), head = self.group.rank_and_size, self.layer.width // self.layer.shared_kv_heads
            whole = self.group.gather_to_region(output, self.layer.width)
            return whole.narrow(-1, rank * self.layer.shared_kv_heads // size * head, head).contiguous()
        return (
            self.group.gather_from_region(output, self.layer.width)
            if self.layer.style is ParallelStyle.COLWISE_GATHER_OUTPUT
            else output
        )


@dataclass
class _Rows(_Split):
    base: Any
    sequence: SequenceParallel | None  # if each rank needs only its own tokens of the sum

    def forward(self, input: Tensor) -> Tensor:
        if self.layer.style is ParallelStyle.ROWWISE_SPLIT_INPUT:
            input = self.group.scatter_to_region(input)
        bias: Tensor | None = self.base.bias
        if bias is None:
            return self._sum(self.inner(input))
        # The bias is added once, after the sum. Until then an instance attribute hides it and leaves it registered.
        vars(self.base)["bias"] = None
        try:
            output = self._sum(self.inner(input))
        finally:
            del vars(self.base)["bias"]
        return output + bias.to(output.dtype)

    def _sum(self, term: Tensor) -> Tensor:
        return (
            self.sequence.split(term, summing=True)
            if self.sequence and self.sequence.length
            else self.group.reduce_from_region(term)
        )


class _Latent(_Split):
    """The rotary key goes to every rank's heads without passing a column layer, so it is shared here."""

    def forward(self, input: Tensor) -> Tensor:
        output, width = self.inner(input), self.layer.width
        return torch.cat([output[..., :-width], self.group.copy_to_region(output[..., -width:])], -1)


class _Embedding(_Split):
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with _SplitLookup(self.module, self.layer.width, self.group):
            return self.inner(*args, **kwargs)


class _SplitLookup(TorchFunctionMode):
    """Replaces only the lookup, so whatever else a subclass of the embedding does, it does to whole rows."""

    def __init__(self, table: Any, vocabulary: int, group: TensorParallelGroup) -> None:
        super().__init__()
        self._table, self._group = table, group
        self._start, self._length = group.shard_range(vocabulary)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.embedding or args[1] is not self._table.weight:
            return func(*args, **kwargs)
        ids, padding = args[0] - self._start, kwargs["padding_idx"]
        own_padding = padding is not None and 0 <= padding - self._start < self._length
        local = ids.clamp(0, self._length - 1)
        rows = embedding_lookup(
            local, args[1], **kwargs | {"padding_idx": padding - self._start if own_padding else None}
        )
        return self._group.reduce_from_region(rows.masked_fill((local != ids)[..., None], 0))
