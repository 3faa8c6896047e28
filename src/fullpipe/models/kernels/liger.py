"""Runs the norms, activations and rotary embedding of a model that Liger patched on Liger's kernels, on a GPU.

A compiled block runs transformers' code in their place, which the compiler fuses across layers.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from fullpipe.kernel_guard import Kernel, assert_matches
from fullpipe.models import compat
from fullpipe.models.guard import random_input_ids
from fullpipe.models.kernels import recurrent
from fullpipe.models.kernels.routing import Function, route
from fullpipe.models.kernels.unpatch import (
    LIGER_FORWARD,
    definition,
    liger_functions,
    may_be_patched,
    restore_plain_code,
)
from fullpipe.models.tiny import build_wide_copy
from fullpipe.models.wrapping import Around, wrap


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
    name = f"Liger's patch of {model.config.model_type} in {str(dtype).removeprefix('torch.')}"
    return Kernel(name, "transformers' own layers run", _trial, (model.config, dtype)).is_usable(device)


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


def _trial(device: torch.device, config: PreTrainedConfig, dtype: torch.dtype) -> None:
    """Compares a model of the real widths on Liger's kernels with the same model in transformers' code."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name in ("num_experts", "num_local_experts", "n_routed_experts"):
        if experts := getattr(text, name, None):
            text.num_experts_per_tok = experts  # or rounding could change a token's choice
    model: Any = build_wide_copy(config)
    model.to(device, dtype)
    hidden = model.get_input_embeddings()(random_input_ids(model, 1, 19).to(device)).detach().requires_grad_()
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
