"""Chooses the layers to quantize: those that transformers would, unless the model reads their weights directly."""

import re
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.adapters.targets import is_read_by_ssm_kernel, name_in_block
from fullpipe.models.attention_backend import use_cpu_attention
from fullpipe.models.classifiers import dummy_labels
from fullpipe.models.guard import random_input_ids, run_on_tiny_copy
from fullpipe.models.tensors import state_with_aliases
from fullpipe.models.tiny import NoTinyCopyError
from fullpipe.models.wrapping import Within, wrap


def choose_quantized_weights(base: Any, settings: Mapping[str, Any], stored: Set[str] | None = None) -> frozenset[str]:
    """Returns the names of the weights of `base`, which has no adapter, to hold in 4 bits.

    `settings` is the checkpoint's `quantization_config`, and `stored` the weights that it has in 4 bits. Where those
    are known they decide, since the config's skipped modules are named as in whichever class and release wrote it.
    """
    patterns = [*(settings.get("llm_int8_skip_modules") or ()), *compat.get_keys_to_not_convert(base)]
    in_fp32 = compat.fp32_patterns(base)
    read_directly = frozenset[str]()
    with suppress(NoTinyCopyError):
        read_directly = run_on_tiny_copy(base.config, _find_directly_read_layers)
    return frozenset(
        f"{name}.weight"
        for name in _quantizable_layers(base)
        if (compat.should_convert_module(name, patterns) if stored is None else f"{name}.weight" in stored)
        and not any(re.search(pattern, f"{name}.weight") for pattern in in_fp32)
        and not (is_read_by_ssm_kernel(base, name) or name_in_block(name) in read_directly)
    )


def check_adapters_on_quantized(model: nn.Module, names: Collection[str]) -> None:
    """Raises FullpipeError if a quantized weight has an adapter other than plain LoRA, which would read that weight."""
    for name in names:
        if name.endswith(".base_layer.weight"):
            layer: Any = model.get_submodule(name.removesuffix(".base_layer.weight"))
            if not hasattr(layer, "lora_A") or layer.lora_variant or hasattr(layer, "parameter_name"):
                raise FullpipeError(
                    f"the adapter on {name_in_block(name).removesuffix('.base_layer.weight')} is not plain LoRA, and "
                    "reads a weight that is held in 4 bits; use plain LoRA, or a 16-bit model without quantize."
                )


def _quantizable_layers(model: Any) -> list[str]:
    """Returns the names of the plain linear layers, except the LM head and layers with tied weights."""
    shared = {name for _, names in state_with_aliases(model).values() if len(names) > 1 for name in names}
    return [
        name
        for name, module in model.named_modules()
        if (type(module) is nn.Linear or isinstance(module, Conv1D))
        and module is not model.get_output_embeddings()
        and f"{name}.weight" not in shared
    ]


@contextmanager
def _real_weight(layer: Any, values: Tensor) -> Iterator[None]:
    """Gives the layer its real weight values for the duration of its own forward."""
    outside, layer.weight.data = layer.weight.data, values
    try:
        yield
    finally:
        layer.weight.data = outside


def _find_directly_read_layers(tiny_copy: Any) -> frozenset[str]:
    """Returns the in-block names of the layers that spoil the logits if their weights are NaN outside their forward."""
    use_cpu_attention(tiny_copy)
    layers = {name: tiny_copy.get_submodule(name) for name in _quantizable_layers(tiny_copy)}
    real = {name: layer.weight.data for name, layer in layers.items()}
    for name, layer in layers.items():
        wrap(layer, Within(_real_weight, layer, real[name]))
    ids, kinds = random_input_ids(tiny_copy, 2, 8), set(map(name_in_block, layers))
    dummy_labels(tiny_copy, ids)  # gives a classifier a padding token

    def spoils(chosen: Collection[str]) -> bool:
        for name, layer in layers.items():
            layer.weight.data = torch.full_like(real[name], torch.nan) if name_in_block(name) in chosen else real[name]
        with torch.no_grad():
            return not tiny_copy(input_ids=ids, use_cache=False).logits.isfinite().all()

    return frozenset(kind for kind in kinds if spoils({kind})) if spoils(kinds) and not spoils(()) else frozenset()
