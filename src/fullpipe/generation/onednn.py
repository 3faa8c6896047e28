"""Linear layers on oneDNN, which is 1.3 to 1.8 times as fast as torch's BLAS for several fp32 rows on an EPYC."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.backward.deferred import DeferredLinear
from fullpipe.models import compat
from fullpipe.models.wrapping import Around, wrap

_MIN_WEIGHT_NUMEL = 1 << 16  # values in a matrix, below which the call costs more than it gains


@contextmanager
def use_onednn_linears(model: nn.Module) -> Iterator[None]:
    """Runs the model's large plain linear layers on oneDNN within this context. Gradients must be disabled."""
    mkldnn = torch.backends.mkldnn
    is_usable = mkldnn.is_available() and mkldnn.enabled and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    with ExitStack() as undo:
        for layer in filter(_is_plain_linear, model.modules() if is_usable else ()):
            previous = vars(layer).get("forward")
            undo.callback(*((setattr, layer, "forward", previous) if previous else (delattr, layer, "forward")))
            wrap(layer, Around(_onednn_linear, layer))
        yield


def _onednn_linear(layer: nn.Linear, inner: Callable[..., Any], input: Tensor) -> Any:
    """Computes the layer by oneDNN if `input` is several fp32 rows, and by its usual forward `inner` otherwise."""
    several_rows = input.numel() > input.shape[-1]
    if several_rows and input.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        return compat.onednn_linear(input, layer.weight, layer.bias)
    return inner(input)


def _is_plain_linear(layer: Any) -> bool:
    """Returns whether this is a large `nn.Linear` on the CPU that only multiplies, unlike a tensor-parallel one."""
    if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter:
        return False
    owner = getattr(layer.forward, "__self__", None)
    only_multiplies = owner is layer or type(owner) is DeferredLinear
    return only_multiplies and layer.weight.is_cpu and layer.weight.numel() >= _MIN_WEIGHT_NUMEL
