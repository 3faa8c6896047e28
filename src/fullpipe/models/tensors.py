"""Copies of a model whose weights take no memory."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def state_with_aliases(model: nn.Module) -> dict[str, tuple[Tensor, list[str]]]:
    """Each parameter and stored buffer under its first name, with all the names that it goes by."""
    found: dict[int, tuple[Tensor, list[str]]] = {}
    stored = model.state_dict(keep_vars=True).keys()
    buffers = [(name, buffer) for name, buffer in model.named_buffers(remove_duplicate=False) if name in stored]
    for name, tensor in [*model.named_parameters(remove_duplicate=False), *buffers]:
        found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return {names[0]: (tensor, names) for tensor, names in found.values()}


def state_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, (tensor, _) in state_with_aliases(model).items()}


def set_tensor(model: nn.Module, name: str, value: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def placeholder_like(like: Tensor, fill: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One value spread over the shape of `like`."""
    value = torch.full((), fill if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(like.shape)
    return nn.Parameter(value, requires_grad=False) if isinstance(like, nn.Parameter) else value


def copy_with_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """A copy of the model's structure that holds `tensors`, keyed as in `state_names`. The model is left as it was."""
    memo: dict[int, Any] = {id(tensor): tensors[name] for name, (tensor, _) in state_with_aliases(model).items()}
    for module in model.modules():
        # The copy calls the very hooks that the user registered, not copies of them.
        for attribute, hooks in vars(module).items():
            if attribute.endswith("_hooks") and isinstance(hooks, dict):
                memo.update({id(hook): hook for hook in hooks.values() if not _is_bound_to_module(hook)})
    return copy.deepcopy(model, memo)


def _is_bound_to_module(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), nn.Module)


def iter_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_tensors(item)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    return value
