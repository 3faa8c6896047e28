"""Where a block's tokens may be split over the tensor-parallel ranks, found on a tiny copy.

    part -> norm -> gather -> attention -> scatter -> + -> norm -> gather -> MLP -> scatter -> + -> part

A block's children are *mixers*, which get whole rows, or else leaves with no matrix, such as norms. Those and the
block's own code must treat each token alone.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.styles import ParallelLayer, ParallelStyle, is_linear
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

_SHARING = (ParallelStyle.COLWISE, ParallelStyle.COLWISE_GATHER_OUTPUT, ParallelStyle.SHARED_KV_HEADS)
_LENGTH, _PART = 7, slice(3, 5)


class Sublayer(NamedTuple):
    """With these, a reduce-scatter takes the place of a layer's all-reduce."""

    input_layers: frozenset[str] = frozenset()  # the layers that read its input, if nothing else does
    output_layer: str | None = None  # the layer whose output is its own


@dataclass(frozen=True)
class SequencePlan:
    mixers: Mapping[str, Sublayer]  # all by their whole names
    partial: frozenset[int]  # the ids of the weights that see only a part of the tokens


def plan_sequence_parallel(model: Any, blocks_name: str, layers: Mapping[str, ParallelLayer]) -> SequencePlan:
    try:
        kinds: dict[tuple[str, str], Sublayer] = run_on_tiny_copy(model.config, _probe_sublayers)
    except NoTinyCopyError as error:
        raise FullpipeError(
            f"this {model.config.model_type} model's blocks cannot be split along the sequence ({error}); "
            "leave sequence_parallel out."
        ) from error
    mixers, partial = {}, set[int]()
    for index, block in enumerate(model.get_submodule(blocks_name)):
        partial |= set(map(id, block.parameters()))
        for child, module in _mixers(block):
            name, found = f"{blocks_name}.{index}.{child}", kinds.get((child, type(module).__name__), Sublayer())
            readers, last = (
                frozenset(f"{name}.{reader}" for reader in found.input_layers),
                f"{name}.{found.output_layer}",
            )
            shared = all(reader in layers and layers[reader].style in _SHARING for reader in readers)
            summed = last in layers and layers[last].style.is_row_parallel
            mixers[name] = Sublayer(readers if shared else frozenset(), last if summed else None)
            partial -= set(map(id, module.parameters()))
            if summed and (bias := model.get_submodule(last).bias) is not None:
                partial.add(id(bias))
    return SequencePlan(mixers, frozenset(partial))


def _mixers(block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, child) for name, child in block.named_children() if any(w.ndim > 1 for w in child.parameters()))


class _Recorded(Wrapper):
    """Once it is `replaying`, it takes a part of what it was given, and gives that part of what it made."""

    call: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    replaying = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.replaying:
            if self.call is not None:
                raise ValueError("a part of a block runs twice")
            self.call, self.given = (args, kwargs), get_input_hidden(args, kwargs).clone()
            self.result = self.inner(*args, **kwargs)
            self.made = get_output_hidden(self.result).clone()
            return self.result
        assert self.call is not None
        ours, theirs = ([t.shape for t in iter_tensors(call)] for call in ((args, kwargs), self.call))
        if (
            tensors_differ(get_input_hidden(args, kwargs), self.given[:, _PART])
            or sum(a != b for a, b in zip(ours, theirs, strict=True)) != 1
        ):
            raise ValueError("its tokens meet outside its attention and its MLP")
        return replace_output_hidden(self.result, self.made[:, _PART].clone())


def _probe_sublayers(tiny_copy: Any) -> dict[tuple[str, str], Sublayer]:
    blocks = list(use_cpu_attention(tiny_copy).get_submodule(find_blocks_name(tiny_copy)))
    outer = [wrap(block, _Recorded()) for block in blocks]
    inner = [[(name, wrap(module, _Recorded())) for name, module in _mixers(block)] for block in blocks]
    dummy_labels(tiny_copy, ids := random_input_ids(tiny_copy, 2, _LENGTH))
    with torch.no_grad():
        tiny_copy(input_ids=ids, use_cache=False)
    kinds: dict[tuple[str, str], Sublayer] = {}
    for block, mixers in zip(outer, inner, strict=True):
        for name, mixer in mixers:
            if (
                mixer.call is None
                or is_linear(mixer.module)
                or not mixer.given.shape == mixer.made.shape == block.given.shape
            ):
                raise ValueError(f"its {name} does not take and give the hidden state")
            found = _ends(mixer)
            key = name, type(mixer.module).__name__
            kinds[key], mixer.replaying = found if kinds.get(key, found) == found else Sublayer(), True
        assert block.call is not None
        with torch.no_grad():
            part = get_output_hidden(call_with_hidden(block.inner, block.given[:, _PART].clone(), *block.call))
        if block.given.shape[:2] != (2, _LENGTH) or tensors_differ(part, block.made[:, _PART]):
            raise ValueError("its tokens meet outside its attention and its MLP")
    return kinds


def _ends(mixer: _Recorded) -> Sublayer:
    """The linear layers are cut off from the input. If a gradient still reaches it, something else reads it."""
    hidden, readers, outputs = mixer.given.clone().requires_grad_().clone(), set(), {}

    def cut_off(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if args and args[0] is hidden:
            readers.add(name)
            return (hidden.detach(),)
        return args

    hooks = []
    for name, layer in mixer.module.named_modules():
        if is_linear(layer):
            hooks.append(layer.register_forward_pre_hook(lambda _, args, name=name: cut_off(name, args)))
            hooks.append(layer.register_forward_hook(lambda _, args, made, name=name: outputs.update({name: made})))
    assert mixer.call is not None
    result = get_output_hidden(call_with_hidden(mixer.inner, hidden, *mixer.call))
    for hook in hooks:
        hook.remove()
    read = torch.autograd.grad(result.sum(), hidden, allow_unused=True)[0] is not None
    last = next((name for name, made in outputs.items() if made is result), None)
    return Sublayer(frozenset(() if read else readers), last)
