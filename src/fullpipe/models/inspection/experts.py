"""Finds a model's stacks of experts: the modules that implement transformers' experts interface."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.adapters.layers import base_layer
from fullpipe.models.tensors import state_tensors


class ExpertStack(NamedTuple):
    """One MoE layer's fused experts: their number, their block, and the names of their weights and adapter weights."""

    count: int  # type: ignore[assignment]
    block: int
    weights: frozenset[str]  # dimension 0 of each indexes the experts
    adapters: frozenset[str]


def find_expert_stacks(model: nn.Module) -> dict[str, ExpertStack]:
    """Returns each stack under the name of the module that its block calls, which may be an adapter's wrapper."""
    names = {id(tensor): name for name, tensor in state_tensors(model).items()}
    stacks = {}
    for name, wrapper, experts in _named_expert_modules(model):
        parameters = list(experts.parameters())
        block = re.search(r"\.(\d+)\.", name)
        if block and parameters and all(weight.shape[:1] == (experts.num_experts,) for weight in parameters):
            weights = frozenset(names[id(weight)] for weight in parameters)
            adapters = frozenset(names[id(weight)] for weight in wrapper.parameters()) - weights
            stacks[name] = ExpertStack(experts.num_experts, int(block[1]), weights, adapters)
    return stacks


def check_expert_split(model: nn.Module, ep: int, ranks: int) -> None:
    """Raises FullpipeError unless each stack divides evenly over `ranks` ranks, which is ep or ep × tp."""
    stacks = find_expert_stacks(model)
    if not stacks:
        raise FullpipeError(f"ep={ep} needs experts behind transformers' experts interface, and this model has none.")
    for count in sorted({stack.count for stack in stacks.values()}):
        if count % ranks:
            split = f"ep={ep}" if ranks == ep else f"ep × tp = {ranks}"
            raise FullpipeError(f"{split} does not divide this model's {count} experts; use a size that does.")


def _named_expert_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, Any]]:
    """Yields (name, module that the block calls, experts module under any adapter) for each stack."""
    for name, child in module.named_children():
        experts = base_layer(child)
        if compat.is_experts_module(experts):
            yield prefix + name, child, experts
        else:
            yield from _named_expert_modules(child, f"{prefix}{name}.")
