"""Patches a module when it is imported, since most child processes never need torch and importing it takes seconds."""

import sys
from importlib.util import find_spec


def after_import(name, action):
    """Calls `action(module)` now if the module is imported, or else as soon as it is."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name, action):
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name, path, target=None):
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                self.action(module)

            spec.loader.exec_module = exec_module
        return spec
