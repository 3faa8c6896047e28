"""Private names of torch, transformers, peft and TRL are used in models/compat.py alone."""

import ast
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"
# The standard library documents these, despite the underscore.
DOCUMENTED = {"_replace", "_asdict", "_fields", "_make", "_exit", "_current_frames"}


def defined_names(tree):
    """Returns the names of a module's functions, classes and variables, and of the attributes that it sets on self."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                names.add(name)
    return names


def used_names(node):
    """Returns the names that a node imports, or looks up in an object."""
    match node:
        case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
            return name.split(".")
        case ast.Call(ast.Name("getattr" | "hasattr" | "setattr" | "delattr"), [_, ast.Constant(str(name)), *_]):
            return [name]
        case ast.Subscript(ast.Call(ast.Name("vars")), ast.Constant(str(name))):
            return [name]
        case ast.Call(ast.Attribute(ast.Call(ast.Name("vars"))), [ast.Constant(str(name)), *_]):
            return [name]
        case ast.Compare(ast.Constant(str(name)), comparators=[ast.Call(ast.Name("vars"))]):
            return [name]
    return []


def foreign_private_names(sources):
    """Returns each use of a private name that neither its module defines nor one that the module imports from."""
    trees = {module: ast.parse(text) for module, text in sources.items()}
    defined = {module: defined_names(tree) for module, tree in trees.items()}
    found = []
    for module, tree in trees.items():
        nodes = list(ast.walk(tree))
        imported = (defined.get(node.module, ()) for node in nodes if isinstance(node, ast.ImportFrom))
        allowed = DOCUMENTED.union(defined[module], *imported)
        for node in nodes:
            private = (name for name in used_names(node) if re.match("_[^_]", name) and name not in allowed)
            found += [f"{module}:{node.lineno} {name}" for name in private]
    return found


@pytest.mark.sweep
def test_only_compat_uses_private_names_of_other_libraries():
    sources = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts): path.read_text() for path in SOURCE.rglob("*.py")
    }
    del sources["fullpipe.models.compat"]
    assert foreign_private_names(sources) == []


@pytest.mark.parametrize(
    "code",
    [
        "tensor._secret",
        "self._secret.clear()",
        "module._secret = 1",
        "import torch._secret",
        "from torch._secret import config",
        "from torch import _secret as public",
        "getattr(model, '_secret', None)",
        "vars(model)['_secret']",
        "vars(model).get('_secret')",
        "'_secret' in vars(model)",
    ],
)
def test_each_spelling_of_a_private_name_is_found(code):
    assert foreign_private_names({"module": code}) == ["module:1 _secret"]
