"""Initialises a model's weights from scratch, one part at a time.

A part is a block, or the weights of one module outside the blocks. It is always initialised alone, while all else is on
the meta device, and from a seed of its own. So its values cannot depend on which other parts a rank holds.

A part starts as NaN and goes through `_init_weights` for its modules and their parents. If NaN is left, the model
relies on a constructor, and the part is taken from a whole `from_config` in which only that part has memory.
"""

import re
from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models import compat
from fullpipe.models.loading.source import build_model
from fullpipe.models.loading.window import NO_WINDOWS, Windows, copy_window
from fullpipe.models.randomness import reseed
from fullpipe.models.tensors import copy_with_tensors, set_tensor, state_tensors

_CPU = torch.device("cpu")


def initial_tensors(
    model: PreTrainedModel, names: Collection[str], seed: int, windows: Windows = NO_WINDOWS
) -> dict[str, Tensor]:
    """Returns initial CPU values for the named weights of a meta model, or for their windows. `model` is unchanged."""
    # A tied weight takes the values of its source: the head those of the embedding, with its zero row for padding.
    ties = compat.declared_ties(model)
    sources = {name: ties.get(name, name) for name in names}
    initializer = _PartInitializer(model, seed)
    values: dict[str, Tensor] = {}
    for part in dict.fromkeys(map(_part_of, sources.values())):
        part_values = initializer.initialize(part)
        for name, source in sources.items():
            if source in part_values:
                values[name] = copy_window(part_values[source], windows.get(name))
        del part_values
    return values


def _part_of(name: str) -> str:
    """Returns the name of the block that holds a weight, or outside the blocks the name of its module."""
    block = re.match(r".*?\.\d+(?=\.)", name)
    return block[0] if block else name.rpartition(".")[0]


class _PartInitializer:
    """A private meta copy of a model, in which one part at a time is materialised and initialised."""

    def __init__(self, model: PreTrainedModel, seed: int) -> None:
        self._seed = seed
        self._model: Any = copy_with_tensors(model, {name: _meta_like(t) for name, t in state_tensors(model).items()})
        self._state: dict[str, Tensor] = self._model.state_dict(keep_vars=True)
        self._parts: dict[str, list[str]] = {}
        for name in self._state:
            self._parts.setdefault(_part_of(name), []).append(name)

    def initialize(self, part: str) -> dict[str, Tensor]:
        try:
            with torch.random.fork_rng(devices=[]), _CPU:
                values = self._by_init_weights(part) or self._by_constructors(part)
        except Exception as error:
            raise self._error(f"initialising {part} alone fails ({summarize_error(error)})") from error
        for name, value in values.items():
            if _is_uninitialized(value):
                raise self._error(f"it leaves {name} uninitialised")
        return values

    def _by_init_weights(self, part: str) -> dict[str, Tensor] | None:
        """Returns the part's weights as `_init_weights` sets them, or None if it leaves any unset."""
        names = self._parts[part]
        if not all(self._state[name].is_floating_point() for name in names):
            return None  # integers have no NaN to show that `_init_weights` skipped them
        for name in names:
            like = self._state[name]
            value = torch.full(like.shape, torch.nan, dtype=like.dtype)
            value = nn.Parameter(value, like.requires_grad) if isinstance(like, nn.Parameter) else value
            set_tensor(self._model, name, value)
        reseed(_CPU, self._seed, "initial", part)
        for owner, module in _children_first(self._model, self._model, "", names):
            compat.initialize_module(owner, module)
        values = {name: attrgetter(name)(self._model).detach() for name in names}
        for name in names:
            set_tensor(self._model, name, self._state[name])
        return None if any(map(_is_uninitialized, values.values())) else values

    def _by_constructors(self, part: str) -> dict[str, Tensor]:
        """Returns the part's weights from a newly constructed model in which no other parameter has memory."""
        names, order = self._parts[part], self._registrations
        reseed(_CPU, self._seed, "initial", part)
        model, _ = self._construct(lambda index: index < len(order) and order[index] in names)
        return {name: attrgetter(name)(model).detach() for name in names}

    @cached_property
    def _registrations(self) -> list[str | None]:
        """The name of each parameter in the order of construction, during which a module does not know its name."""
        model, registered = self._construct(lambda index: False)
        paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
        return [paths[module] + name if module in paths else None for module, name in registered]

    def _construct(self, keep: Callable[[int], bool]) -> tuple[nn.Module, list[tuple[nn.Module, str]]]:
        """Builds the model with only the parameters materialised whose index in construction order `keep` accepts.

        Returns the model, and the (module, name) of each parameter in that order.
        """
        registered: list[tuple[nn.Module, str]] = []

        def drop(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            registered.append((module, name))
            return parameter if parameter.is_meta or keep(len(registered) - 1) else _meta_like(parameter)

        config = deepcopy(self._model.config)
        with register_module_parameter_registration_hook(drop), _MarkEmptyWithNan():
            return build_model(config), registered

    def _error(self, reason: str) -> FullpipeError:
        return FullpipeError(
            f"this {self._model.config.model_type} model cannot start from its config: {reason}; "
            "build and initialise it yourself, and pass the model object."
        )


class _MarkEmptyWithNan(TorchFunctionMode):
    """A mode that puts NaN at both ends of `torch.empty`'s tensors, as filling them would touch all their memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.empty and result.is_floating_point() and result.numel() and result.is_contiguous():
            flat = result.detach().view(-1)
            flat[0] = flat[-1] = torch.nan
        return result


def _children_first(
    owner: PreTrainedModel, module: nn.Module, prefix: str, names: list[str]
) -> Iterator[tuple[PreTrainedModel, nn.Module]]:
    """Yields (owning submodel, module) for each module that contains any of `names`, in transformers' init order."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    for attribute, child in module.named_children():
        if any(name.startswith(f"{prefix}{attribute}.") for name in names):
            yield from _children_first(owner, child, f"{prefix}{attribute}.", names)
    yield owner, module


def _meta_like(like: Tensor) -> Tensor:
    blank = like.detach().to("meta")
    return nn.Parameter(blank, like.requires_grad) if isinstance(like, nn.Parameter) else blank


def _is_uninitialized(value: Tensor) -> bool:
    return value.is_meta or (value.numel() > 0 and bool(value.max().isnan()))
