"""Wraps the layers of a model that holds tensor-parallel shards of its weights in their collectives.

    replicated -> copy_to_region -> column-parallel -> sharded -> row-parallel -> reduce_from_region -> replicated

The layers themselves compute on plain tensors, so their weight gradients are deferred as on one device.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.backward.embedding import embedding_lookup
from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.features.tensor.sequence import SequenceParallel
from fullpipe.features.tensor.styles import ParallelLayer, ParallelStyle, use_one_kv_head
from fullpipe.head import lazy
from fullpipe.models import compat
from fullpipe.models.adapters.layers import base_layer
from fullpipe.models.wrapping import Around, Wrapper, find_wrapper, replace_lookup, wrap, wrap_innermost


def install(
    model: nn.Module, plan: ShardingPlan, group: TensorParallelGroup, local_weights: Container[str]
) -> SequenceParallel | None:
    """Adds the plan's collectives to the layers whose weights are in `local_weights`. The rest are placeholders.

    Returns the sequence parallelism for stages to run their blocks under, if the plan has it.
    """
    if plan.tp == 1:
        return None
    sequence, sublayers = SequenceParallel(group), plan.sublayers or {}
    at_edges = {name for sublayer in sublayers.values() for name in (*sublayer.input_layers, sublayer.output_layer)}
    for name, layer in plan.layers.items():
        if layer.weight not in local_weights:
            continue
        module = model.get_submodule(name)
        edge_sequence = sequence if name in at_edges else None
        if layer.style is ParallelStyle.EMBEDDING:
            replace_lookup(module, partial(_vocab_parallel_lookup, group, layer.width))
        elif layer.style.is_row_parallel:
            wrap(module, Around(_row_parallel, layer, group, base_layer(module), edge_sequence))
        elif layer.style is ParallelStyle.MLA_KV_A_PROJ:
            wrap(module, Around(_mla_kv_a_proj, layer.width, group))
        elif layer.style is ParallelStyle.HEAD:
            lazy.shard_vocabulary(module, layer.width, group)
        else:
            parent = model.get_submodule(name.rpartition(".")[0])
            # Its state must lie within a compiled region, or the shared inputs would be outputs of the graph.
            inputs = find_wrapper(parent, _SharedInputs) or wrap_innermost(parent, _SharedInputs(group))
            wrap(module, Around(_column_parallel, layer, group, inputs, edge_sequence))
            if layer.shared_kv_heads:
                use_one_kv_head(parent, plan.tp)
    for name, (input_layers, output_layer) in sublayers.items():
        wrap(model.get_submodule(name), Around(sequence.run_sublayer, bool(input_layers), output_layer is not None))
    return sequence if plan.sublayers is not None else None


class _SharedInputs(Wrapper):
    """A wrapper of an attention or MLP module, whose layers share one gradient all-reduce if they share an input."""

    def __init__(self, group: TensorParallelGroup) -> None:
        self._group = group
        self._seen: list[tuple[Tensor, object, Tensor]] | None = None

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        outer, self._seen = self._seen, []
        try:
            return self.inner(*args, **kwargs)
        finally:
            self._seen = outer

    def copy_to_region(self, input: Tensor) -> Tensor:
        """Returns the group's `copy_to_region(input)`, computed once for each input within one call of the module."""
        # A change in place gives it another grad_fn. The compiler cannot branch on that, but can assert on a version.
        compiling = torch.compiler.is_compiling()
        stamp = compat.version_of(input) if compiling else input.grad_fn
        for tensor, earlier_stamp, shared in self._seen or ():
            if tensor is input and compiling:
                is_unchanged = earlier_stamp == stamp
                compat.traced_assert(is_unchanged, lambda: "a block changes its input in place")
            if tensor is input and (compiling or earlier_stamp is stamp):
                return shared
        shared = self._group.copy_to_region(input)
        if self._seen is not None:
            self._seen.append((input, stamp, shared))
        return shared


def _column_parallel(
    layer: ParallelLayer,
    group: TensorParallelGroup,
    inputs: _SharedInputs,
    sequence: SequenceParallel | None,
    forward: Callable[[Tensor], Tensor],
    input: Tensor,
) -> Tensor:
    """Runs a column-parallel layer. Given `sequence`, the all-gather of the tokens reduces the input's gradient."""
    output = forward(input if sequence and sequence.is_active else inputs.copy_to_region(input))
    if layer.shared_kv_heads:
        rank, size = group.rank_and_size
        head_dim = layer.width // layer.shared_kv_heads
        all_heads = group.gather_to_region(output, layer.width)
        return all_heads.narrow(-1, rank * layer.shared_kv_heads // size * head_dim, head_dim).contiguous()
    if layer.style is ParallelStyle.COLWISE_GATHER_OUTPUT:
        return group.gather_from_region(output, layer.width)
    return output


def _row_parallel(
    layer: ParallelLayer,
    group: TensorParallelGroup,
    base: Any,
    sequence: SequenceParallel | None,
    forward: Callable[[Tensor], Tensor],
    input: Tensor,
) -> Tensor:
    """Runs a row-parallel layer and all-reduces its output, or given `sequence` reduce-scatters it by tokens."""
    if layer.style is ParallelStyle.ROWWISE_SPLIT_INPUT:
        input = group.scatter_to_region(input)
    bias: Tensor | None = base.bias
    if bias is None:
        output = forward(input)
    else:
        # The bias is added once, after the sum. Until then an instance attribute hides it and leaves it registered.
        vars(base)["bias"] = None
        try:
            output = forward(input)
        finally:
            del vars(base)["bias"]
    output = sequence.reduce_scatter(output) if sequence and sequence.is_active else group.reduce_from_region(output)
    return output if bias is None else output + bias.to(output.dtype)


def _mla_kv_a_proj(rope_dim: int, group: TensorParallelGroup, forward: Callable[..., Tensor], input: Tensor) -> Tensor:
    """Runs MLA's KV down-projection and all-reduces its rotary key's gradient, which no column-parallel layer does."""
    output = forward(input)
    return torch.cat([output[..., :-rope_dim], group.copy_to_region(output[..., -rope_dim:])], -1)


def _vocab_parallel_lookup(
    group: TensorParallelGroup, vocab_size: int, ids: Tensor, weight: Tensor, padding_idx: int | None, **options: Any
) -> Tensor:
    """Looks `ids` up in this rank's rows of an embedding, with zeros for other ranks' ids, and all-reduces."""
    start, length = group.shard_range(vocab_size)
    local_padding = padding_idx - start if padding_idx is not None and 0 <= padding_idx - start < length else None
    shifted = ids - start
    local_ids = shifted.clamp(0, length - 1)
    rows = embedding_lookup(local_ids, weight, local_padding, **options)
    return group.reduce_from_region(rows.masked_fill((local_ids != shifted)[..., None], 0))
