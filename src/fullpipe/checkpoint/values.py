"""Encodes the Python values in optimizers, schedulers and adapter configs as JSON that preserves their types."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from fullpipe.distributed.dtensors import full_tensor
from fullpipe.errors import FullpipeError


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise FullpipeError(f"the checkpoint holds the type {name!r}, which this torch lacks; upgrade torch.")
    return dtype


def encode(value: Any, what: str) -> Any:
    """Returns `value` as JSON data, in which each object's one key names a type. `what` names the value in errors."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item, what) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), what)}
    if isinstance(value, set):
        return {"set": encode(sorted(value, key=str), what)}
    if isinstance(value, dict):
        pairs = [[encode(key, what), encode(item, f"{what}[{key!r}]")] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, torch.Tensor):
        return {"tensor": [dtype_name(value.dtype), full_tensor(value).tolist()]}
    raise FullpipeError(
        f"{what} is a {type(value).__name__}, which only a pickle could store; "
        "use tensors, numbers, strings, lists and dicts."
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return torch.tensor(content[1], dtype=parse_dtype(content[0]))
    makers: dict[str, Any] = {"tuple": tuple, "set": set, "dict": dict, "counter": lambda pairs: Counter(dict(pairs))}
    return makers[kind](decode(content))
