"""Gives a model that Liger has patched transformers' own code back.

Liger overwrites classes, methods and functions in transformers' modules and keeps no originals, so those are defined
again from the modules' source. A layer remembers Liger's forward, which `liger.install` puts back on a GPU. Its losses
and its experts are not put back: they would bypass the chunked head, adapters, sharding and deferred weight gradients.
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fullpipe.models import compat
from fullpipe.models.kernels.routing import Function, is_routed, original_globals, route, source_modules
from fullpipe.models.parts import unwrap_peft

LIGER_FORWARD = "fullpipe_liger_forward"  # on each layer that had one

_ADAPTER_PARTS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)")


def may_be_patched(model: nn.Module) -> bool:
    return "liger_kernel" in sys.modules and isinstance(unwrap_peft(model), PreTrainedModel)


def restore_plain_code(model: nn.Module) -> None:
    """Changes the model in place, so that its layers run transformers' code, and none runs a kernel on the CPU."""
    if not may_be_patched(model):
        return
    core = unwrap_peft(model)
    for source in (nn, nn.functional, *source_modules(core)):
        for name in liger_globals(source):
            if re.search("cross_?entropy", name, re.IGNORECASE):  # it would compute on lazy logits, which are NaN
                setattr(source, name, definition(source, name))
    for source, name, function in liger_functions(core):
        if not is_routed(source, name):
            route(source, name, definition(source, name), function)
    with _without_liger_classes(core), torch.device("meta"):
        twins = dict(type(core)(core.config).named_modules())
    for name, layer in list(core.named_modules()):
        if (twin := twins.get(_ADAPTER_PARTS.sub("", name))) is not None:
            _restore_layer(layer, twin)


def liger_globals(source: ModuleType) -> dict[str, Any]:
    """Returns what Liger has put in the module in place of the module's own classes and functions, by name."""
    patches = {name: value for name, value in original_globals(source).items() if _is_ligers(value)}
    return {name: value for name, value in patches.items() if definition(source, name) is not None}


def liger_functions(model: nn.Module) -> list[tuple[ModuleType, str, Function]]:
    """Returns the functions, such as the rotary embedding's, that Liger has replaced in the model's source."""
    patches = ((source, *patch) for source in source_modules(model) for patch in liger_globals(source).items())
    return [(source, name, value) for source, name, value in patches if not isinstance(value, type)]


@cache
def definition(source: ModuleType, name: str) -> Any:
    """Returns the class or function that the module's source gives this name, or torch.nn's, or None."""
    statements = ast.parse(inspect.getsource(source)).body
    wanted = [node for node in statements if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name]
    if not wanted:
        return getattr(nn.modules, name, None)
    futures = [node for node in statements if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    defined: dict[str, Any] = {}
    exec(compile(ast.Module([*futures, *wanted], []), inspect.getfile(source), "exec"), vars(source), defined)
    return defined[name]


def _is_ligers(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("liger_kernel.")


@contextmanager
def _without_liger_classes(model: nn.Module) -> Iterator[None]:
    patches = ((source, *patch) for source in (nn, *source_modules(model)) for patch in liger_globals(source).items())
    classes = [(source, name, value) for source, name, value in patches if isinstance(value, type)]
    try:
        for source, name, _ in classes:
            setattr(source, name, definition(source, name))
        yield
    finally:
        for source, name, value in classes:
            setattr(source, name, value)


def _restore_layer(layer: nn.Module, twin: nn.Module) -> None:
    """Makes the layer run the code of `twin`, which was built in its place without Liger."""
    kind: Any = type(layer)
    plain: Any = type(twin)
    forward = getattr(layer.forward, "__func__", None)
    if _is_ligers(forward):
        vars(layer).pop("forward", None)
        if not (isinstance(layer, PreTrainedModel) or compat.is_experts_module(twin)):
            vars(layer)[LIGER_FORWARD] = forward
    if isinstance(layer, PreTrainedModel):
        if _is_ligers(kind.forward):
            layer.__class__ = _with_own_forward(kind)
        return
    # A layer that was built before the patch changes its class too, or it would differ from its tiny copy's.
    patch: Any = kind if _is_ligers(kind) else getattr(sys.modules.get(kind.__module__), kind.__name__, None)
    if _is_ligers(patch) and not _is_ligers(plain) and (patch is kind or kind.__name__ == plain.__name__):
        layer.__class__ = _plain_over_liger(plain, patch)
        for name, value in vars(twin).items():
            vars(layer).setdefault(name, value)
        for name, child in twin.named_children():
            if not hasattr(layer, name) and not child.state_dict():  # the activation
                layer.add_module(name, child)


@cache
def _plain_over_liger(plain: type, liger: type) -> type:
    """Returns a class with the methods of `plain`. Liger's forward and transformers' `isinstance` need `liger` too."""
    return type(plain.__name__, (plain, liger), {"__module__": plain.__module__})


@cache
def _with_own_forward(kind: type) -> type:
    """Returns a subclass of a model's class with the forward that Liger replaced by one with its fused loss."""
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    forward = definition(sys.modules[owner.__module__], owner.__name__).forward
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "forward": forward})
