"""Weights that bitsandbytes quantised before they were saved."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fullpipe.errors import FullpipeError, one_line
from fullpipe.models import compat
from fullpipe.models.loading.files import ModelFiles, NameOrFolder
from fullpipe.models.loading.shards import Shards, checkpoint_keys
from fullpipe.models.loading.window import Window, cut
from fullpipe.models.quantized.matrix import Matrix, import_bitsandbytes

_STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", *_STATES)


def four_bit_settings(config: Any) -> Mapping[str, Any] | None:
    """The `quantization_config`, if it is that of bitsandbytes' 4 bits."""
    settings = getattr(config, "quantization_config", None) or {}
    settings = settings if isinstance(settings, Mapping) else settings.to_dict()
    return settings if settings.get("load_in_4bit") else None


def stored_in_four_bits(source: NameOrFolder, model: Any) -> frozenset[str] | None:
    """The weights of `model` that are each one 4-bit matrix in a checkpoint. None if its keys are out of reach."""
    try:
        keys = checkpoint_keys(ModelFiles(source))
    except FullpipeError:
        return None
    conversions = compat.plan_conversions(model, model.state_dict(), keys).items()
    return frozenset(
        name for name, one in conversions if not one.converter and is_stored_in_four_bits(keys, one.keys[0])
    )


def is_stored_in_four_bits(shards: Container[str], key: str) -> bool:
    return any(f"{key}.{state}" in shards for state in _STATES)


def read_matrix(shards: Shards, key: str) -> Matrix:
    """Scales that were quantised in their turn are given in fp32, with the values that bitsandbytes would use."""
    functional = import_bitsandbytes().functional
    parts = {part: _as_stored(shards, f"{key}.{part}") for part in _PARTS if f"{key}.{part}" in shards}
    codes = _as_stored(shards, key).view(-1).view(torch.uint8)
    try:
        state = functional.QuantState.from_dict(parts, torch.device("cpu"))
        scales = state.absmax
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
        rows, columns = state.shape
        # The kernels trust these sizes.
        if (len(codes), scales.shape) != (-(-rows * columns // 2), (-(-rows * columns // state.blocksize),)):
            raise ValueError("its sizes disagree")
    except (KeyError, ValueError, TypeError, AssertionError, RuntimeError, ZeroDivisionError) as error:
        raise FullpipeError(f"the 4-bit weight {key} is damaged ({one_line(error)}); download it again.") from error
    return Matrix(codes, scales.float(), rows, columns, state.blocksize, state.quant_type)


def _as_stored(shards: Shards, key: str) -> Tensor:
    stored = shards[key]
    return stored.read(stored.dtype or torch.uint8)


@dataclass(frozen=True)
class Dequantized:
    """Like a `StoredTensor`, for a weight that the model needs whole."""

    matrix: Matrix
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.matrix.rows, self.matrix.columns)[:: -1 if self.transposed else 1]

    def read(self, dtype: torch.dtype, window: Window | None = None) -> Tensor:
        whole = self.matrix.dequantized(dtype)
        return cut(whole.t().contiguous() if self.transposed else whole, window)

    def equals(self, tensor: Tensor, window: Window | None = None) -> bool:
        return torch.equal(self.read(tensor.dtype, window), tensor)
