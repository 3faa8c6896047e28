"""Seeds that depend on what is computed, and not on the rank or the order in which it is computed."""

import hashlib
import re
from collections.abc import Callable

import torch
from torch import nn

from fullpipe.models.blocks import global_names

NOISE_NAMES = r".*(drop|jitter|noise).*"
# The fields that some forwards read from the config itself, and so no module has a copy of.
_CONFIG_NOISE = ("attention_dropout", "dropout", "hidden_dropout", "hidden_dropout_prob", "embd_pdrop")


def derive_seed(*parts: int | str) -> int:
    """Returns a 56-bit seed that is a stable hash of `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def reseed(device: torch.device, *parts: int | str) -> None:
    """Seeds the device's generator from `parts`. Unlike `torch.manual_seed`, this is quick enough for every block."""
    generator_of(device).manual_seed(derive_seed(*parts))


def dropout_watcher(model: nn.Module) -> Callable[[], bool]:
    """Returns a function that says whether the model, in its present mode, has any dropout or router noise."""
    rates: list[tuple[nn.Module, object, str]] = []
    for module in model.modules():
        names = [name for name, value in vars(module).items() if type(value) in (int, float)]
        is_dropout = re.fullmatch(NOISE_NAMES, type(module).__name__.lower())
        rates += [(module, module, name) for name in names if re.fullmatch("p" if is_dropout else NOISE_NAMES, name)]
        read = set(_CONFIG_NOISE).intersection(global_names(type(module).forward)) if "config" in vars(module) else ()
        rates += [(module, module.config, name) for name in read if not hasattr(module, name)]
    return lambda: any(module.training and getattr(holder, name, 0) for module, holder, name in rates)
