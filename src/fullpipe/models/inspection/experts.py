"""A model's stacks of experts: the modules behind transformers' experts interface."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.tensors import state_with_aliases


class ExpertStack(NamedTuple):
    count: int  # type: ignore[assignment]
    block: int
    weights: frozenset[str]  # each has one expert's values in each row
    adapters: frozenset[str]


def find_expert_stacks(model: nn.Module) -> dict[str, ExpertStack]:
    """By the name of the module that the block calls, which is an adapter's wrapper if there is one."""
    names = {id(tensor): name for name, (tensor, _) in state_with_aliases(model).items()}
    stacks = {}
    for name, outer, inner in _named_expert_modules(model):
        own, block = list(inner.parameters()), re.search(r"\.(\d+)\.", name)
        if block and own and all(weight.shape[:1] == (inner.num_experts,) for weight in own):
            weights = frozenset(names[id(weight)] for weight in own)
            others = frozenset(names[id(weight)] for weight in outer.parameters()) - weights
            stacks[name] = ExpertStack(inner.num_experts, int(block[1]), weights, others)
    return stacks


def unwrap_experts(module: Any) -> Any:
    """The experts themselves, under any adapter."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def check_expert_split(model: nn.Module, ep: int, ways: int) -> None:
    """`ways` is the number of ranks that share each stack, with the tensor-parallel ones."""
    stacks = find_expert_stacks(model)
    if not stacks:
        raise FullpipeError(f"ep={ep} needs experts behind transformers' experts interface, and this model has none.")
    for count in sorted({stack.count for stack in stacks.values()}):
        if count % ways:
            split = f"ep={ep}" if ways == ep else f"ep × tp = {ways}"
            raise FullpipeError(f"{split} does not divide this model's {count} experts; use a size that does.")


def _named_expert_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, Any]]:
    for name, child in module.named_children():
        if compat.is_experts(inner := unwrap_experts(child)):
            yield prefix + name, child, inner
        else:
            yield from _named_expert_modules(child, f"{prefix}{name}.")
