"""Lists and replaces the tensors in a module or a nested value, and copies a model without copying its weights."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.models import compat


def state_with_aliases(model: nn.Module) -> dict[str, tuple[Tensor, list[str]]]:
    """Maps the first name of each parameter and persistent buffer to the tensor and all of its (tied) names."""
    found: dict[int, tuple[Tensor, list[str]]] = {}
    stored = model.state_dict(keep_vars=True).keys()
    buffers = [(name, buffer) for name, buffer in model.named_buffers(remove_duplicate=False) if name in stored]
    for name, tensor in [*model.named_parameters(remove_duplicate=False), *buffers]:
        found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return {names[0]: (tensor, names) for tensor, names in found.values()}


def state_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Maps the first name of each parameter and persistent buffer to the tensor, so a tied weight appears once."""
    return {name: tensor for name, (tensor, _) in state_with_aliases(model).items()}


def set_tensor(model: nn.Module, name: str, value: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def placeholder_like(like: Tensor, fill: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a frozen tensor with the shape of `like` that is one expanded value, and so takes no memory."""
    value = torch.full((), fill if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(like.shape)
    return nn.Parameter(value, requires_grad=False) if isinstance(like, nn.Parameter) else value


def copy_with_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Returns a deep copy of the model's modules that holds `tensors`, which are keyed as in `state_tensors`."""
    memo: dict[int, Any] = {id(tensor): tensors[name] for name, tensor in state_tensors(model).items()}
    for module in model.modules():
        for hook in compat.registered_hooks(module):
            # The copy calls the very hooks that the user registered, unless a hook is a method of a copied module.
            if not isinstance(getattr(hook, "__self__", None), nn.Module):
                memo[id(hook)] = hook
    return copy.deepcopy(model, memo)


def iter_tensors(value: Any) -> Iterator[Tensor]:
    """Yields the tensors in `value`, at any depth of tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_tensors(item)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Returns `value` with `function` applied to each tensor in it, at any depth of plain tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    return value
