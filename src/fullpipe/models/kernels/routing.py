"""Replaces a function in a model's source module by one that depends on the device of its inputs."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from fullpipe.models.tensors import iter_tensors

Function = Callable[..., Any]

_ORIGINAL = "fullpipe_original"


def source_modules(model: nn.Module) -> list[ModuleType]:
    """Returns the Python modules that define the model's layers: transformers', and those of a model's own code."""
    names = {type(layer).__module__ for layer in model.modules()}
    return [sys.modules[name] for name in sorted(names) if name in sys.modules and name.startswith("transformers")]


def original_globals(source: ModuleType) -> dict[str, Any]:
    """Returns the module's callables by name, as they were before any `route`."""
    return {name: getattr(value, _ORIGINAL, value) for name, value in vars(source).items() if callable(value)}


def is_routed(source: ModuleType, name: str) -> bool:
    return hasattr(getattr(source, name), _ORIGINAL)


def route(source: ModuleType, name: str, on_cpu: Function, on_gpu: Function) -> None:
    """Makes every model of this source module, in the whole process, call one of these in place of `name`."""

    def routed(*args: Any, **kwargs: Any) -> Any:
        first = args[0] if args and isinstance(args[0], Tensor) else next(iter_tensors((args, kwargs)), None)
        return (on_gpu if first is not None and first.is_cuda else on_cpu)(*args, **kwargs)

    current = getattr(source, name)
    setattr(routed, _ORIGINAL, getattr(current, _ORIGINAL, current))
    setattr(source, name, routed)
