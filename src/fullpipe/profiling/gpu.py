"""Makes a model on fake CPU tensors run the ops that it would run on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fullpipe.head.lazy import use_gpu_chunks
from fullpipe.models import compat
from fullpipe.models.kernels.recurrent import SCANS
from fullpipe.models.kernels.routing import source_modules
from fullpipe.models.op_context import op_context
from fullpipe.models.wrapping import Around, wrap


class Gpu(NamedTuple):
    """What decides the kernels that a GPU runs."""

    memory: int  # bytes, by which the head sizes its chunks
    compiled: bool = False  # whether the blocks are


def use_gpu_kernels(model: Any, gpu: Gpu) -> None:
    op_context(model).as_cuda = True
    use_gpu_chunks(model, gpu.memory)
    if compat.get_attn_implementation(model.config) == "sdpa":
        _drop_attention_dropout(model)
    for module in model.modules():
        if isinstance(module, nn.Dropout) and module.p:
            wrap(module, Around(_fused_dropout, module))


@contextmanager
def parallel_scans(model: nn.Module) -> Iterator[None]:
    """Gives recurrent layers the scans that a GPU runs without their packages, for a CPU's loop over the tokens."""
    namespaces = [vars(source) for source in source_modules(model)]
    replaced = [(names, name, names[name]) for names in namespaces for name in SCANS if name in names]
    for names, name, _ in replaced:
        names[name] = SCANS[name]
    try:
        yield
    finally:
        for names, name, function in replaced:
            names[name] = function


def _fused_dropout(module: nn.Dropout, inner: object, input: Tensor) -> Tensor:
    """Runs CUDA's dropout, which saves a mask of bytes where a CPU's saves noise of the input's dtype."""
    return torch.native_dropout(input, module.p, True)[0]


def _drop_attention_dropout(model: nn.Module) -> None:
    """Turns off attention's dropout, which costs a GPU's kernels no memory, but makes a CPU hold all scores."""
    for module in model.modules():
        for name in ("attention_dropout", "attn_dropout", "dropout"):
            value = getattr(module, name, None) if "Attention" in type(module).__name__ else None
            if isinstance(value, nn.Dropout):
                value.p = 0.0
            elif isinstance(value, float):
                setattr(module, name, 0.0)
