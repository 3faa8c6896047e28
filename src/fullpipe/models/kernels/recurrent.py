"""Chooses the kernels of linear attention and Mamba layers, which transformers takes from optional packages."""

import logging
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from fullpipe.kernel_guard import Kernel, assert_matches
from fullpipe.models import compat
from fullpipe.models.blocks import get_output_hidden
from fullpipe.models.kernels import scans
from fullpipe.models.kernels.routing import Function, is_routed, original_globals, route, source_modules

_DISTRIBUTIONS = {"fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"}
# A convolution is one launch without its package too, so that one is not asked for.
_INSTALL = {"fla": "flash-linear-attention", "mamba_ssm": "--no-build-isolation mamba-ssm causal-conv1d"}
SCANS: dict[str, Function] = {
    "torch_chunk_gated_delta_rule": scans.gated_delta_rule,
    "mamba_selective_scan": scans.selective_scan,
}
# These read the projections' weights themselves, past adapters, 4-bit storage and the deferred weight gradient. Their
# references return None, and then the layer calls its projections and the package's other kernels.
_WHOLE_LAYER = ("mamba_inner_fn", "mamba2_split_conv1d_scan_combined")
_TRIAL_LENGTH = 300  # more than one chunk, and no multiple of any


class _Slot(NamedTuple):
    """A function of a model's source module that runs a package's kernel if that package was found."""

    source: ModuleType
    name: str
    original: Function
    package: str
    reference: Function
    found: bool


def keep_kernels_off_cpu(model: nn.Module) -> None:
    """Makes the model's layers run transformers' references on the CPU, which older releases do not."""
    if not sys.modules.keys().isdisjoint(_DISTRIBUTIONS):
        for slot in _find_slots(model):
            if slot.found and not is_routed(slot.source, slot.name):
                route(slot.source, slot.name, _plain(slot, slot.reference), slot.original)


def kernels_pass(model: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Returns whether packages with kernels for this model are installed, and match plain torch on this GPU."""
    slots = _find_slots(model) if device.type == "cuda" else []
    found = sorted({_DISTRIBUTIONS[slot.package] for slot in slots if slot.found})
    mixer = next(filter(_is_mixer, model.modules()), None) if found else None
    if mixer is None:
        return False
    name = f"{type(mixer).__name__} on {' and '.join(found)} in {str(dtype).removeprefix('torch.')}"
    arguments = type(mixer), model.config.get_text_config(), getattr(mixer, "layer_idx", 0), dtype
    return Kernel(name, "it runs in plain torch", _trial, arguments).is_usable(device)


def install(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Uses the installed packages' kernels on a GPU if they pass their trial, and says which package is missing."""
    if device.type != "cuda" or not any(map(_is_mixer, model.modules())):
        return
    slots = _find_slots(model)
    _route(slots, kernels_pass(model, dtype, device))
    for package in sorted({slot.package for slot in slots if not slot.found} & _INSTALL.keys()):
        _advise_once(model.config.model_type, package)


def use_torch_scans(model: nn.Module) -> None:
    """Makes the model's recurrent layers run in plain torch on a GPU, whatever is installed."""
    _route(_find_slots(model), use_packages=False)


@cache
def _advise_once(model_type: str, package: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        logging.getLogger("fullpipe").warning(
            f"This {model_type} model's recurrent layers run in plain torch, which takes more time and memory than "
            f"their kernels; run `pip install {_INSTALL[package]}`."
        )


def _find_slots(model: nn.Module) -> list[_Slot]:
    return [
        _Slot(source, name, function, *parts)
        for source in source_modules(model)
        for name, function in original_globals(source).items()
        if (parts := compat.optional_kernel(function)) and parts[0] in _DISTRIBUTIONS
    ]


def _is_mixer(module: nn.Module) -> bool:
    """Returns whether the module is a recurrent layer, each of which starts with a short convolution."""
    return hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children())


def _route(slots: Iterable[_Slot], use_packages: bool) -> None:
    for slot in slots:
        uses_package = use_packages and slot.found and slot.name not in _WHOLE_LAYER
        on_gpu = slot.original if uses_package else _plain(slot, SCANS.get(slot.name, slot.reference))
        route(slot.source, slot.name, _plain(slot, slot.reference) if slot.found else slot.original, on_gpu)


def _plain(slot: _Slot, function: Function) -> Function:
    """Returns `function`, but for packed sequences, which transformers either keeps apart by a kernel or refuses."""

    def unless_packed(*args: Any, **kwargs: Any) -> Any:
        is_packed = kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None
        return (slot.original if is_packed and slot.name not in _WHOLE_LAYER else function)(*args, **kwargs)

    return unless_packed


def _trial(device: torch.device, kind: type, config: PreTrainedConfig, layer_index: int, dtype: torch.dtype) -> None:
    """Compares one layer of the real size on the packages' kernels with the same layer in plain torch."""
    with device:
        mixer: nn.Module = kind(config, layer_index).to(dtype)
        hidden, grad = torch.randn(2, 1, _TRIAL_LENGTH, config.hidden_size, dtype=dtype)
    for name, weight in mixer.named_parameters():
        is_matrix = weight.ndim > 1 and "A_log" not in name
        mean = -3.0 if "dt_" in name else 0.0 if "A_log" in name else 1.0  # so that a state outlasts some tokens
        nn.init.normal_(weight, *((0.0, weight.shape[-1] ** -0.5) if is_matrix else (mean, 0.1)))
    slots, run = _find_slots(mixer), partial(_run_mixer, mixer, config, hidden.requires_grad_(), grad)
    _route(slots, use_packages=False)
    expected = run()
    _route(slots, use_packages=True)
    actual = run()
    for name, tensor in expected.items():
        assert_matches(name, actual[name], tensor, 5e-2 if dtype.itemsize == 2 else 1e-2)  # the kernels use TF32


def _run_mixer(mixer: nn.Module, config: PreTrainedConfig, hidden: Tensor, grad: Tensor) -> dict[str, Tensor]:
    """Returns a layer's output and gradients and, if it takes transformers' usual cache, a decoded token's output."""
    output = get_output_hidden(mixer.train()(hidden))
    input_grad, *grads = torch.autograd.grad(output, [hidden, *mixer.parameters()], grad, materialize_grads=True)
    results = {"the output": output, "the input's gradient": input_grad}
    results["the weights' gradient"] = torch.cat([grad.flatten() for grad in grads])
    with torch.no_grad(), suppress(TypeError, AttributeError):
        cache = DynamicCache(config=config)
        mixer.eval()(hidden[:, :-1], cache)
        results["a decoded token"] = get_output_hidden(mixer(hidden[:, -1:], cache))
    return results
