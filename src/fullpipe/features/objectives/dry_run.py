"""A context in which to probe a user's code, apart from the training and from the other ranks."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode


@contextmanager
def dry_run() -> Iterator[None]:
    """Restores the random state afterwards, hides warnings, and makes collectives raise, since no peer would join."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    try:
        with torch.random.fork_rng(devices), warnings.catch_warnings(action="ignore"), _NoCollectives():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _NoCollectives(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        module = getattr(func, "__module__", None) or ""
        if module.startswith("torch.distributed") or "c10d" in module:
            raise RuntimeError(f"{func} cannot be called in a dry run")
        return func(*args, **(kwargs or {}))
