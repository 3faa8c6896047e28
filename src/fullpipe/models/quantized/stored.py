"""Weights that bitsandbytes quantised before they were saved."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models import compat
from fullpipe.models.loading.files import ModelFiles, NameOrFolder
from fullpipe.models.loading.shards import SafetensorsCheckpoint, checkpoint_keys
from fullpipe.models.loading.window import Window, copy_window
from fullpipe.models.quantized.matrix import QuantizedMatrix, import_bitsandbytes

_QUANT_STATE_SUFFIXES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_PART_SUFFIXES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", *_QUANT_STATE_SUFFIXES)


def get_4bit_config(config: Any) -> Mapping[str, Any] | None:
    """The `quantization_config`, if it is that of bitsandbytes' 4 bits."""
    settings = getattr(config, "quantization_config", None) or {}
    settings = settings if isinstance(settings, Mapping) else settings.to_dict()
    return settings if settings.get("load_in_4bit") else None


def find_4bit_weights(source: NameOrFolder, model: Any) -> frozenset[str] | None:
    """The weights of `model` that are each one 4-bit matrix in a checkpoint. None if its keys are out of reach."""
    try:
        keys = checkpoint_keys(ModelFiles(source))
    except FullpipeError:
        return None
    conversions = compat.plan_conversions(model, model.state_dict(), keys).items()
    return frozenset(name for name, one in conversions if not one.converter and is_4bit_key(keys, one.keys[0]))


def is_4bit_key(shards: Container[str], key: str) -> bool:
    return any(f"{key}.{state}" in shards for state in _QUANT_STATE_SUFFIXES)


def read_4bit_matrix(shards: SafetensorsCheckpoint, key: str) -> QuantizedMatrix:
    """Scales that were quantised in their turn are given in fp32, with the values that bitsandbytes would use."""
    functional = import_bitsandbytes().functional
    parts = {part: _read_raw(shards, f"{key}.{part}") for part in _PART_SUFFIXES if f"{key}.{part}" in shards}
    codes = _read_raw(shards, key).view(-1).view(torch.uint8)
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
        raise FullpipeError(
            f"the 4-bit weight {key} is damaged ({summarize_error(error)}); download it again."
        ) from error
    return QuantizedMatrix(codes, scales.float(), rows, columns, state.blocksize, state.quant_type)


def _read_raw(shards: SafetensorsCheckpoint, key: str) -> Tensor:
    stored = shards[key]
    return stored.read(stored.dtype or torch.uint8)


@dataclass(frozen=True)
class StoredQuantizedTensor:
    """Like a `StoredTensor`, for a weight that the model needs whole."""

    matrix: QuantizedMatrix
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.matrix.rows, self.matrix.columns)[:: -1 if self.transposed else 1]

    def read(self, dtype: torch.dtype, window: Window | None = None) -> Tensor:
        whole = self.matrix.dequantize(dtype)
        return copy_window(whole.t().contiguous() if self.transposed else whole, window)

    def equals(self, tensor: Tensor, window: Window | None = None) -> bool:
        return torch.equal(self.read(tensor.dtype, window), tensor)
