"""Runs the norms, activations and rotary embedding of a model that Liger patched on Liger's kernels, on a GPU.

A compiled block runs transformers' code in their place, which the compiler fuses across layers.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from fullpipe.kernel_guard import Kernel, assert_matches
from fullpipe.models import compat
from fullpipe.models.kernels import recurrent
from fullpipe.models.kernels.routing import Function, route
from fullpipe.models.kernels.unpatch import (
    LIGER_FORWARD,
    definition,
    liger_functions,
    may_be_patched,
    restore_plain_code,
)
from fullpipe.models.loading.source import build_model
from fullpipe.models.tiny import shrink_config, truncate_layers
from fullpipe.models.wrapping import Around, wrap

_SHAPES_NO_KERNEL = re.compile(r".*(vocab_size|_token_id|_experts|vision_config|audio_config)|n_group|topk_group")


def install(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Puts Liger's kernels back into a model that `restore_plain_code` took them from, if they pass their trial."""
    if device.type == "cuda" and may_be_patched(model):
        _use_kernels(model, kernels_pass(model, dtype, device))


def kernels_pass(model: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Returns whether the model has kernels of Liger's, and they match transformers' code on this GPU."""
    if device.type != "cuda" or not may_be_patched(model):
        return False
    if not (liger_functions(model) or any(LIGER_FORWARD in vars(layer) for layer in model.modules())):
        return False
    fields = _one_block_fields(model.config)
    name = f"Liger's patch of {model.config.model_type} in {str(dtype).removeprefix('torch.')}"
    return Kernel(name, "transformers' own layers run", _trial, (type(model.config), fields, dtype)).is_usable(device)


def _use_kernels(model: nn.Module, usable: bool) -> None:
    for source, name, function in liger_functions(model):
        plain = definition(source, name)
        route(source, name, plain, _eager_only(function, plain) if usable else plain)
    for layer in model.modules() if usable else ():
        if forward := vars(layer).get(LIGER_FORWARD):
            if hasattr(layer, "in_place"):  # a norm would overwrite a gradient that may still wait for W
                vars(layer)["in_place"] = False
            wrap(layer, Around(_run_layer, forward, layer))


def _eager_only(kernel: Function, plain: Function) -> Function:
    return lambda *args, **kwargs: (plain if torch.compiler.is_compiling() else kernel)(*args, **kwargs)


def _run_layer(kernel: Function, layer: nn.Module, plain: Function, /, *args: Any, **kwargs: Any) -> Any:
    return plain(*args, **kwargs) if torch.compiler.is_compiling() else kernel(layer, *args, **kwargs)


def _one_block_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """Returns the fields of a model with one block of the real widths, a tiny vocabulary and a few experts."""

    def merge(real: Mapping[str, Any], tiny: Mapping[str, Any]) -> dict[str, Any]:
        fields = {name: tiny[name] if _SHAPES_NO_KERNEL.fullmatch(name) else value for name, value in real.items()}
        if real.get("text_config"):
            fields["text_config"] = merge(real["text_config"], tiny["text_config"])
        if experts := next(filter(None, map(fields.get, ("num_experts", "num_local_experts", "n_routed_experts"))), 0):
            fields["num_experts_per_tok"] = experts  # or rounding could change a token's choice
        return fields

    real = {
        name: value for name, value in config.to_dict().items() if name not in ("_name_or_path", "quantization_config")
    }
    return truncate_layers(merge(real, shrink_config(real)), 1)


def _trial(device: torch.device, kind: type[PreTrainedConfig], fields: dict[str, Any], dtype: torch.dtype) -> None:
    """Compares one block on Liger's kernels with the same block in transformers' code."""
    with device:
        model: Any = build_model(kind.from_dict(fields)).to(dtype).eval()
        hidden = torch.randn(2, 67, model.get_input_embeddings().embedding_dim, dtype=dtype).mul_(0.02).requires_grad_()
    recurrent.use_torch_scans(model)
    vectors = [weight for weight in model.parameters() if weight.ndim == 1]

    def run() -> dict[str, Tensor]:
        logits = model(inputs_embeds=hidden, use_cache=False).logits
        loss = logits.float().square().sum()
        input_grad, *grads = torch.autograd.grad(loss, [hidden, *vectors], materialize_grads=True)
        return {"the output": logits, "the input's gradient": input_grad, "the norms' gradient": torch.cat(grads)}

    _use_kernels(model, usable=False)
    expected = run()
    compat.apply_liger_kernels(model)
    restore_plain_code(model)
    _use_kernels(model, usable=True)
    for name, actual in run().items():
        assert_matches(name, actual, expected[name], 5e-2 if dtype.itemsize == 2 else 1e-3)
