"""Reads weights that bitsandbytes quantized to 4 bits before they were saved."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fullpipe.errors import FullpipeError, translate_errors
from fullpipe.models import compat
from fullpipe.models.loading.files import ModelFiles, NameOrFolder
from fullpipe.models.loading.shards import SafetensorsCheckpoint, checkpoint_keys
from fullpipe.models.loading.window import Window, copy_window
from fullpipe.models.quantized.matrix import QuantizedMatrix, import_bitsandbytes

_QUANT_STATE_SUFFIXES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_PART_SUFFIXES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", *_QUANT_STATE_SUFFIXES)


def get_4bit_config(config: Any) -> Mapping[str, Any] | None:
    """Returns the config's `quantization_config` as a mapping if it is bitsandbytes' 4-bit one, and otherwise None."""
    settings = getattr(config, "quantization_config", None) or {}
    settings = settings if isinstance(settings, Mapping) else settings.to_dict()
    return settings if settings.get("load_in_4bit") else None


def find_4bit_weights(source: NameOrFolder, model: Any) -> frozenset[str] | None:
    """Returns the weights of `model` that the checkpoint stores as 4-bit matrices, or None if it is unreachable."""
    try:
        keys = checkpoint_keys(ModelFiles(source))
    except FullpipeError:
        return None
    plans = compat.plan_conversions(model, model.state_dict(), keys).items()
    return frozenset(name for name, plan in plans if not plan.converter and is_4bit_key(keys, plan.keys[0]))


def is_4bit_key(keys: Container[str], key: str) -> bool:
    return any(f"{key}.{state}" in keys for state in _QUANT_STATE_SUFFIXES)


def read_4bit_matrix(checkpoint: SafetensorsCheckpoint, key: str) -> QuantizedMatrix:
    """Reads a 4-bit matrix. Double-quantized scales are expanded to the fp32 values that bitsandbytes would use."""
    functional = import_bitsandbytes().functional
    parts = {part: _read_raw(checkpoint, f"{key}.{part}") for part in _PART_SUFFIXES if f"{key}.{part}" in checkpoint}
    codes = _read_raw(checkpoint, key).view(-1).view(torch.uint8)
    errors = KeyError, ValueError, TypeError, AssertionError, RuntimeError, ZeroDivisionError
    with translate_errors(f"the 4-bit weight {key} is damaged", "download it again.", *errors):
        state = functional.QuantState.from_dict(parts, torch.device("cpu"))
        scales = state.absmax
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
        rows, columns = state.shape
        # The kernels trust these sizes.
        if (len(codes), scales.shape) != (-(-rows * columns // 2), (-(-rows * columns // state.blocksize),)):
            raise ValueError("its sizes disagree")
    return QuantizedMatrix(codes, scales.float(), rows, columns, state.blocksize, state.quant_type)


def _read_raw(checkpoint: SafetensorsCheckpoint, key: str) -> Tensor:
    stored = checkpoint[key]
    return stored.read(stored.dtype or torch.uint8)


@dataclass(frozen=True)
class StoredQuantizedTensor:
    """A 4-bit matrix behind the interface of `StoredTensor`, for a weight that the model needs dequantized."""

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
