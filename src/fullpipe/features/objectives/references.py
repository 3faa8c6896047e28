"""The objects that a user's function refers to: its closure, the globals that it names, and what those hold.

Every rank runs the same script, so the path that leads to a tensor on one rank leads to its copy on the others.
"""

import copy
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from io import IOBase
from itertools import islice
from queue import Queue, SimpleQueue
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Generator, Tensor, nn

ObjectPath = tuple[str | int, ...]

# A closure may hold a whole data set, so the search and the copy are bounded.
_MOST_ITEMS, _MOST_OBJECTS, _MOST_VALUES = 1000, 50_000, 1 << 20
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, Generator)
_SEQUENCE_ITERATORS = tuple(type(iter(sequence)) for sequence in ([0], (0,), range(1)))


def find_paths(root: object, tensors: Collection[Tensor]) -> dict[Tensor, ObjectPath]:
    """Returns the shortest path of attributes, keys and variables from `root` to each tensor that can be reached."""
    wanted, found = set(tensors), dict[Tensor, ObjectPath]()
    queue, seen = deque[tuple[ObjectPath, object]]([((), root)]), {id(root): root}
    while queue and len(found) < len(wanted):
        path, value = queue.popleft()
        if isinstance(value, Tensor) and value in wanted:
            found[value] = path
        for key, child in _children(value).items() if len(seen) < _MOST_OBJECTS else ():
            if id(child) not in seen:
                seen[id(child)] = child
                queue.append(((*path, key), child))
    return found


def follow_path(root: object, path: ObjectPath) -> object:
    """Returns the object at the end of a path from `root`, or None if the path leads nowhere."""
    for key in path:
        root = _children(root).get(key)
    return root


def isolated_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a copy of a function whose calls leave the original's counters, lists, buffers and iterators alone."""
    copied: Callable[..., Any] = _Copier(getattr(getattr(function, "func", function), "__module__", None))(function)
    return copied


class _Copier:
    """A deep copier of containers, modules, and what `home` or the user's other files define. Libraries are shared."""

    def __init__(self, home: str | None) -> None:
        self._home = home
        self._copies: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # what a cycle leads back to, unless the copy is registered early
            self._copies[id(value)] = self._copy(value)
        return self._copies[id(value)]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.requires_grad:  # the same memory, with a `.grad` of its own
                return nn.Parameter(value.detach())
            return value if value.numel() > _MOST_VALUES else value.clone()
        if isinstance(value, _GENERATORS):
            return copy.deepcopy(value)
        if isinstance(value, _SEQUENCE_ITERATORS):
            return copy.copy(value)
        if isinstance(value, Iterator | Queue | SimpleQueue) and not isinstance(value, IOBase):
            return None  # using it would use up the original, so the copy fails where it tries
        if isinstance(value, np.ndarray | set):
            return value if getattr(value, "size", 0) > _MOST_VALUES else value.copy()
        if isinstance(value, list | deque | dict):
            clone = self._copies[id(value)] = copy.copy(value)
            for key in islice(value if isinstance(value, dict) else range(len(value)), _MOST_ITEMS):
                clone[key] = self(value[key])
            return clone
        if type(value) is tuple:
            return tuple(map(self, value))
        if isinstance(value, partial):
            return partial(self(value.func), *self(value.args), **self(value.keywords))
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__), self(value.__self__))
        if isinstance(value, FunctionType):
            return self._function(value) if self._is_users(value.__module__) else value
        is_users = self._is_users(type(value).__module__) and hasattr(value, "__dict__") and not isinstance(value, type)
        if is_users or isinstance(value, nn.Module | SimpleNamespace):
            clone = self._copies[id(value)] = copy.copy(value)
            vars(clone).update({name: self(item) for name, item in vars(value).items()})
            return clone
        return value

    def _is_users(self, module: str) -> bool:
        return module == self._home or not _is_library(module)

    def _function(self, function: FunctionType) -> FunctionType:
        """Returns a copy of the function with its own copies of its closure, defaults and the globals that it names."""
        code, scope = function.__code__, dict(function.__globals__)
        cells = {name: CellType() for name in code.co_freevars}
        clone = FunctionType(code, scope, function.__name__, None, tuple(cells.values()))
        self._copies[id(function)] = clone
        clone.__defaults__, clone.__kwdefaults__ = self(function.__defaults__), self(function.__kwdefaults__)
        vars(clone).update(self(vars(function)))
        for name, value in _variables(function).items():
            if name in cells:
                cells[name].cell_contents = self(value)
            else:
                scope[name] = self(value)
        return clone


@cache
def _is_library(module: str) -> bool:
    """Returns whether the module is built in or installed, as opposed to a file of the user's own program."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or module.partition(".")[0] == "fullpipe":
        return True
    return file.startswith(sysconfig.get_path("stdlib")) or "site-packages" in file or "dist-packages" in file


def _children(value: object) -> Mapping[Any, Any]:
    """Returns the objects that `value` refers to directly, by attribute name, key or index."""
    if isinstance(value, dict):
        return {key: item for key, item in islice(value.items(), _MOST_ITEMS) if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return dict(enumerate(value[:_MOST_ITEMS]))
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if isinstance(value, FunctionType):
        return {**_variables(value), "__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    if isinstance(value, Tensor | ModuleType | type) or type(value).__module__.startswith("fullpipe."):
        return {}
    parameters = dict(value.named_parameters()) if isinstance(value, nn.Module) else {}
    methods = {name: getattr(type(value), name) for name in ("__call__", "forward") if hasattr(type(value), name)}
    return {**parameters, **getattr(value, "__dict__", {}), **methods}


def _variables(function: FunctionType) -> dict[str, Any]:
    """Returns the globals and the closure variables that a function names, with their values."""
    scope, code = function.__globals__, function.__code__
    found = {name: scope[name] for name in _names(code) if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def _names(code: CodeType) -> list[str]:
    """Returns the global and attribute names that a code object uses, including those of nested functions."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return [*code.co_names, *inner]
