"""Wrappers around a module's forward, inside its hooks. The module keeps its class and the names of its weights.

    module.forward -> latest wrapper -> .inner -> earlier wrapper -> .inner -> the module's own forward

    Around           a function replaces the forward, or transforms its inputs and outputs
    Within           the forward runs inside a context manager
    replace_lookup   the forward runs with another function in place of `F.embedding`

Subclass `Wrapper` itself only for a wrapper that other code finds later and calls methods of.

Each link is a bound method. `deepcopy` binds one to the copy, and torch.compile tells them apart by their function
alone, so like blocks share a graph. It would tell partials and callable objects apart by identity. For both reasons,
give `Around` and `Within` a plain function or a method together with its arguments, and no closure.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Wrapper:
    """The base of all wrappers. A subclass defines `forward`, which may call `inner`. An instance wraps one module."""

    forward: Callable[..., Any]
    inner: Callable[..., Any]
    module: Any


class Around(Wrapper):
    """A wrapper that calls `function(*leading_args, inner, *args, **kwargs)` in place of the forward."""

    def __init__(self, function: Callable[..., Any], *leading_args: Any) -> None:
        self._function, self._leading_args = function, leading_args

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*self._leading_args, self.inner, *args, **kwargs)


class Within(Wrapper):
    """A wrapper that runs the forward inside the context manager `make_manager(*manager_args)`."""

    def __init__(self, make_manager: Callable[..., AbstractContextManager[Any]], *manager_args: Any) -> None:
        self._make_manager, self._manager_args = make_manager, manager_args

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._make_manager(*self._manager_args):
            return self.inner(*args, **kwargs)


_W = TypeVar("_W", bound=Wrapper)


def wrap(module: nn.Module, wrapper: _W) -> _W:
    """Makes `wrapper` the module's outermost wrapper, and returns it."""
    wrapper.module, wrapper.inner = module, module.forward
    module.forward = wrapper.forward
    return wrapper


def wrap_innermost(module: nn.Module, wrapper: _W) -> _W:
    """Puts `wrapper` directly around the module's own forward, and returns it."""
    if not (wrappers := _wrappers_of(module)):
        return wrap(module, wrapper)
    wrapper.module, wrapper.inner = module, wrappers[-1].inner
    wrappers[-1].inner = wrapper.forward
    return wrapper


def find_wrapper(module: nn.Module, kind: type[_W]) -> _W | None:
    return next((wrapper for wrapper in _wrappers_of(module) if isinstance(wrapper, kind)), None)


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """Returns the forward that the module had before it was wrapped."""
    wrappers = _wrappers_of(module)
    return wrappers[-1].inner if wrappers else module.forward


def _wrappers_of(module: nn.Module) -> list[Wrapper]:
    """Returns the module's wrappers, the outermost first."""
    wrappers, forward = [], module.forward
    while isinstance(wrapper := getattr(forward, "__self__", None), Wrapper):
        wrappers.append(wrapper)
        forward = wrapper.inner
    return wrappers


def replace_lookup(table: nn.Module, lookup: Callable[..., Tensor]) -> None:
    """Makes an embedding call `lookup(ids, weight, **options)` wherever it calls `F.embedding` on its weight.

    Whatever else a subclass of the embedding does, such as scaling the rows, stays as it is.
    """
    wrap(table, Within(_LookupMode, table, lookup))


class _LookupMode(TorchFunctionMode):
    def __init__(self, table: nn.Module, lookup: Callable[..., Tensor]) -> None:
        super().__init__()
        self._table, self._lookup = table, lookup

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_lookup = func is nn.functional.embedding and args[1] is self._table.weight
        return (self._lookup if is_lookup else func)(*args, **kwargs or {})
