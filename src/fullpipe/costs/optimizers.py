"""The memory that each optimizer of `fullpipe train` needs for a weight."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

# Some biases and norms have a row for each expert or head, so their shape alone does not tell.
_UNDECAYED = re.compile(r"bias$|norm[^.]*\.[^.]+$", re.IGNORECASE)
_IN_A_BLOCK = re.compile(r"\.\d+\.(?!.*embed)")
_LEAST_IN_8_BITS, _BLOCK_OF_8_BITS = 4096, 256  # values, as in bitsandbytes


class OptimizerMemory(NamedTuple):
    """An optimizer's persistent state and its scratch during a step, in elements of the weight's dtype."""

    state: float = 0
    scratch: float = 0


def is_decayed(name: str, dimensions: int) -> bool:
    """Returns whether a parameter gets weight decay, which biases and norms do not."""
    return dimensions > 1 and not _UNDECAYED.search(name)


def is_hidden_matrix(name: str, dimensions: int) -> bool:
    """Returns whether Muon updates a parameter. Its authors leave embedding, head and non-matrices to AdamW."""
    return dimensions == 2 and is_decayed(name, dimensions) and bool(_IN_A_BLOCK.search(name))


def optimizer_memory(optimizer: str, name: str, shape: Sequence[int]) -> OptimizerMemory:
    count = math.prod(shape)
    if optimizer == "adamw-8bit" and count >= _LEAST_IN_8_BITS:
        return OptimizerMemory(2 * (count / 4 + math.ceil(count / _BLOCK_OF_8_BITS)))
    if optimizer == "adafactor":
        return OptimizerMemory(math.prod(shape[:-2]) * sum(shape[-2:]), 2 * count)
    if optimizer == "muon" and is_hidden_matrix(name, len(shape)):
        return OptimizerMemory(count, 3 * count)
    return OptimizerMemory(2 * count)
