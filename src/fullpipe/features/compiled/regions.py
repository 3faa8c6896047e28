"""Divides blocks into regions: the parts that are each compiled as one graph, with no graph break.

    a dense block          the whole block
    a mixture's block      norms, attention, router, shared expert, and the gated activation of the routed experts
    a recurrent block      norms and MLP
    with flash-attn        norms, MLP and the rotary embedding

Regions nest. An inner one is part of the outer one's graph, and has a graph of its own if the outer one runs eagerly.
"""

import inspect
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import nn

from fullpipe.features.compiled.compiler import EXPERTS_ACTIVATION, Forward
from fullpipe.features.compiled.linear import tap_linears
from fullpipe.models import compat
from fullpipe.models.adapters.layers import is_linear
from fullpipe.models.blocks import CACHE_NAMES, calls_attention, global_names
from fullpipe.models.op_context import OpContext, op_context
from fullpipe.models.quantized.linear import is_quantized
from fullpipe.models.wrapping import Around, Within, Wrapper, find_wrapper, own_forward, wrap

_ROTARY = "apply_rotary_pos_emb"
_STATE_NAMES = frozenset({*CACHE_NAMES, "layer_past", "state"})  # the last two are those of older models


class RegionRunner(Protocol):
    """What runs the regions: the compiler, or the profiler's stand-in for it."""

    def is_active(self, decodes: bool, /) -> bool: ...
    def run(self, name: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any: ...


def install(
    blocks: Iterable[nn.Module], compiler: RegionRunner, traces_attention: bool, sublayers: Collection[nn.Module] = ()
) -> None:
    """Makes the blocks' regions run through `compiler`.

    Without `traces_attention` no region holds the call of the attention function. None reaches beyond one of the
    `sublayers`, around which sequence parallelism gathers and frees the tokens.
    """
    all_blocks = nn.ModuleList(blocks)
    regions = [region for block in all_blocks for region in _nested_regions(block, block, traces_attention, sublayers)]
    tap_linears(all_blocks)
    with_rotary_region = cache(partial(_with_rotary_region, compiler))
    for module in all_blocks.modules():
        if "forward" not in vars(module) and _ROTARY in global_names(type(module).forward):
            wrap(module, Around(_unless_traced, MethodType(with_rotary_region(type(module).forward), module)))
        compat.wrap_expert_gate(module, lambda gate: _Region(compiler, EXPERTS_ACTIVATION, gate).forward)
    for module in dict.fromkeys(regions):
        parts = list(module.modules())
        # In a decode step attention keeps state in Python, and a 4-bit layer has a kernel that reads only the codes.
        decodes = not any(calls_attention(part) or is_quantized(part) for part in parts)
        context = op_context(module) if any(weight.ndim > 1 for weight in module.parameters()) else None
        wrap(module, _Region(compiler, type(module).__name__, module.forward, parts[1:], decodes, context))


def outer_norms(model: nn.Module, blocks_name: str) -> dict[str, nn.Module]:
    """Returns by name the norms before and after the blocks, apart from torch's own, which are one kernel already."""
    parent = blocks_name.rpartition(".")[0]
    return {
        f"{parent}.{name}".lstrip("."): module
        for name, module in model.get_submodule(parent).named_children()
        if type(module).__name__.endswith("Norm") and not _is_torchs(module)
    }


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def _nested_regions(
    module: nn.Module, block: nn.Module, traces_attention: bool, sublayers: Collection[nn.Module]
) -> Iterator[nn.Module]:
    """Yields each region in `module`, the outer ones first."""
    is_plain_layer = is_linear(module) or _is_torchs(module)  # one kernel, or a container
    if module is block or (not is_plain_layer and next(module.parameters(), None) is not None):
        parts = list(module.modules())
        is_eager = any(_runs_eagerly(part, part is block, traces_attention) for part in parts)
        if not (is_eager or any(part in sublayers for part in parts[1:])):
            yield module
    if not (is_linear(module) or hasattr(module, "base_layer")):
        for child in module.children():
            yield from _nested_regions(child, block, traces_attention, sublayers)


def _runs_eagerly(module: nn.Module, is_block: bool, traces_attention: bool) -> bool:
    """Returns whether the module's own forward must stay out of every graph."""
    forward = type(module).forward
    # The backward passes of embeddings and experts write to `.grad` themselves.
    if find_wrapper(module, Within) or compat.is_experts_module(module):
        return True
    if getattr(own_forward(module), "__func__", None) is not forward:
        return True  # a kernel library has patched it
    if calls_attention(module):
        return not traces_attention
    # Any other mixer of tokens, such as Mamba, may loop over them in Python, which would take a graph for each length.
    return not is_block and not _STATE_NAMES.isdisjoint(_parameter_names(forward))


@cache
def _parameter_names(forward: Forward) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)


def _with_rotary_region(compiler: RegionRunner, forward: Any) -> Forward:
    """Returns a copy of an attention module's forward, in whose own globals the rotary embedding is a region."""
    namespace, closure = forward.__globals__, forward.__closure__
    if decorated := getattr(forward, "__wrapped__", None):
        inner = CellType(_with_rotary_region(compiler, decorated))
        closure = closure and tuple(inner if cell.cell_contents is decorated else cell for cell in closure)
    elif _ROTARY in namespace:
        namespace = namespace | {_ROTARY: _Region(compiler, "the rotary embedding", namespace[_ROTARY]).forward}
    copy = FunctionType(forward.__code__, namespace, forward.__name__, forward.__defaults__, closure)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _unless_traced(copy: Forward, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the copy of a forward. torch.compile gets the original, since it looks globals up in their module."""
    return (original if torch.compiler.is_compiling() else copy)(*args, **kwargs)


@dataclass(eq=False)
class _Region(Wrapper):
    """A forward or a function that runs through the compiler, unless it is being traced as part of another."""

    compiler: RegionRunner
    name: str
    inner: Forward
    submodules: Sequence[nn.Module] = ()
    decodes: bool = True  # whether it is compiled in a decode step too
    context: OpContext | None = None  # if it holds a matmul, which selective recomputation must not repeat

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.compiler.is_active(self.decodes):
            return self.inner(*args, **kwargs)
        # A graph would miss hooks that were added after it was traced, or to another block that shares it.
        if any(map(compat.has_hooks, self.submodules)):
            return self.inner(*args, **kwargs)
        if self.context:
            return self.context.keep(self.compiler.run, self.name, self.inner, args, kwargs)
        return self.compiler.run(self.name, self.inner, args, kwargs)
