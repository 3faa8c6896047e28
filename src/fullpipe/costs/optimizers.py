"""What each optimizer of `fullpipe train` keeps for a weight, and needs while it steps."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

# Some biases and norms have a row for each expert or head, so their shape alone does not tell.
_UNDECAYED = re.compile(r"bias$|norm[^.]*\.[^.]+$", re.IGNORECASE)
_IN_A_BLOCK = re.compile(r"\.\d+\.(?!.*embed)")
_LEAST_IN_8_BITS, _BLOCK_OF_8_BITS = 4096, 256  # values, as in bitsandbytes


class OptimizerMemory(NamedTuple):
    """In values of the weight's own type."""

    state: float = 0
    scratch: float = 0


def is_decayed(name: str, dimensions: int) -> bool:
    return dimensions > 1 and not _UNDECAYED.search(name)


def is_hidden_matrix(name: str, dimensions: int) -> bool:
    """Muon is for these. Its authors leave the embedding, the head and all that is no matrix to AdamW."""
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
