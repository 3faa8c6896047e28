"""Finds, on a tiny copy of the model, where sequence parallelism may keep a block's tokens sharded.

    shard -> norm -> all-gather -> attention -> reduce-scatter -> + -> norm -> all-gather -> MLP -> reduce-scatter -> +

A block's children that hold a matrix are its sublayers, and get full sequences. The other children, such as norms, and
the block's own code must treat each token alone.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.styles import ParallelLayer, ParallelStyle
from fullpipe.models.adapters.layers import is_linear
from fullpipe.models.attention_backend import use_cpu_attention
from fullpipe.models.blocks import (
    call_with_hidden,
    find_blocks_name,
    get_input_hidden,
    get_output_hidden,
    replace_output_hidden,
)
from fullpipe.models.classifiers import dummy_labels
from fullpipe.models.guard import random_input_ids, run_on_tiny_copy, tensors_differ
from fullpipe.models.tensors import iter_tensors
from fullpipe.models.tiny import NoTinyCopyError
from fullpipe.models.wrapping import Wrapper, wrap

_COLUMN_PARALLEL = (ParallelStyle.COLWISE, ParallelStyle.COLWISE_GATHER_OUTPUT, ParallelStyle.SHARED_KV_HEADS)
_LENGTH = 7
_SHARD = slice(3, 5)  # the tokens that stand for one rank's shard


class Sublayer(NamedTuple):
    """An attention or MLP module, with the layers at its edges whose all-reduces become reduce-scatters."""

    input_layers: frozenset[str] = frozenset()  # the column-parallel layers that read its input, if nothing else does
    output_layer: str | None = None  # the row-parallel layer whose output it returns


def plan_sequence_parallel(
    model: Any, blocks_name: str, layers: Mapping[str, ParallelLayer]
) -> tuple[dict[str, Sublayer], set[int]]:
    """Returns the blocks' sublayers by name, and the ids of the weights that see only a shard of the tokens.

    Raises FullpipeError if a block mixes tokens outside its sublayers.
    """
    try:
        probed: dict[tuple[str, str], Sublayer] = run_on_tiny_copy(model.config, _probe_sublayers)
    except NoTinyCopyError as error:
        raise FullpipeError(
            f"this {model.config.model_type} model's blocks cannot be split along the sequence ({error}); "
            "leave sequence_parallel out."
        ) from error
    sublayers, partial_grad_ids = {}, set[int]()
    for index, block in enumerate(model.get_submodule(blocks_name)):
        partial_grad_ids |= set(map(id, block.parameters()))
        for child, module in _sublayers(block):
            name = f"{blocks_name}.{index}.{child}"
            found = probed.get((child, type(module).__name__), Sublayer())
            input_layers = frozenset(f"{name}.{layer_name}" for layer_name in found.input_layers)
            output_layer = f"{name}.{found.output_layer}"
            if not all(key in layers and layers[key].style in _COLUMN_PARALLEL for key in input_layers):
                input_layers = frozenset()
            is_row_parallel = output_layer in layers and layers[output_layer].style.is_row_parallel
            sublayers[name] = Sublayer(input_layers, output_layer if is_row_parallel else None)
            partial_grad_ids -= set(map(id, module.parameters()))
            if is_row_parallel and (bias := model.get_submodule(output_layer).bias) is not None:
                partial_grad_ids.add(id(bias))
    return sublayers, partial_grad_ids


def _sublayers(block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, child) for name, child in block.named_children() if any(w.ndim > 1 for w in child.parameters()))


class _Recorder(Wrapper):
    """Records one call of a module. When `replaying`, it expects a shard of that input and returns the output's."""

    call: tuple[Any, ...] = ()  # the args and kwargs
    replaying = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.replaying:
            if self.call:
                raise ValueError("a part of a block runs twice")
            self.call, self.input = (args, kwargs), get_input_hidden(args, kwargs).clone()
            self.result = self.inner(*args, **kwargs)
            self.output = get_output_hidden(self.result).clone()
            return self.result
        shapes, recorded_shapes = ([t.shape for t in iter_tensors(call)] for call in ((args, kwargs), self.call))
        input_differs = tensors_differ(get_input_hidden(args, kwargs), self.input[:, _SHARD])
        if input_differs or sum(a != b for a, b in zip(shapes, recorded_shapes, strict=True)) != 1:
            raise ValueError("its tokens meet outside its attention and its MLP")
        return replace_output_hidden(self.result, self.output[:, _SHARD].clone())


def _probe_sublayers(tiny_copy: Any) -> dict[tuple[str, str], Sublayer]:
    """Returns each sublayer's edges by (name, class). Raises ValueError if a block is not exact on a token shard."""
    blocks = list(use_cpu_attention(tiny_copy).get_submodule(find_blocks_name(tiny_copy)))
    block_recorders = [wrap(block, _Recorder()) for block in blocks]
    sublayer_recorders = [[(name, wrap(module, _Recorder())) for name, module in _sublayers(block)] for block in blocks]
    ids = random_input_ids(tiny_copy, 2, _LENGTH)
    dummy_labels(tiny_copy, ids)  # gives a classifier the padding token that it needs
    with torch.no_grad():
        tiny_copy(input_ids=ids, use_cache=False)
    probed: dict[tuple[str, str], Sublayer] = {}
    for block, sublayers in zip(block_recorders, sublayer_recorders, strict=True):
        for name, sublayer in sublayers:
            keeps_shape = sublayer.call and sublayer.input.shape == sublayer.output.shape == block.input.shape
            if not keeps_shape or is_linear(sublayer.module):
                raise ValueError(f"its {name} does not take and give the hidden state")
            found = _find_edge_layers(sublayer)
            key = name, type(sublayer.module).__name__
            probed[key] = found if probed.get(key, found) == found else Sublayer()
            sublayer.replaying = True
        with torch.no_grad():
            shard = get_output_hidden(call_with_hidden(block.inner, block.input[:, _SHARD].clone(), *block.call))
        if block.input.shape[:2] != (2, _LENGTH) or tensors_differ(shard, block.output[:, _SHARD]):
            raise ValueError("its tokens meet outside its attention and its MLP")
    return probed


def _find_edge_layers(sublayer: _Recorder) -> Sublayer:
    """Finds a sublayer's first and last linear layers. It has no `input_layers` if other code reads its input too."""
    hidden = sublayer.input.clone().requires_grad_().clone()
    input_layers, outputs = set(), {}

    def detach_input(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if args and args[0] is hidden:
            input_layers.add(name)
            return (hidden.detach(),)
        return args

    hooks = []
    for name, layer in sublayer.module.named_modules():
        if is_linear(layer):
            hooks.append(layer.register_forward_pre_hook(lambda _, args, name=name: detach_input(name, args)))
            hooks.append(layer.register_forward_hook(lambda _, args, output, name=name: outputs.update({name: output})))
    result = get_output_hidden(call_with_hidden(sublayer.inner, hidden, *sublayer.call))
    for hook in hooks:
        hook.remove()
    is_read_elsewhere = torch.autograd.grad(result.sum(), hidden, allow_unused=True)[0] is not None
    output_layer = next((name for name, output in outputs.items() if output is result), None)
    return Sublayer(frozenset(() if is_read_elsewhere else input_layers), output_layer)
