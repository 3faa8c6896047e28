"""Adds LoRA adapters to a model through peft, and checks the adapters that a model already has."""

import math
import re
import sys
import warnings
from collections.abc import Collection
from copy import copy
from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fullpipe.config import AdapterConfig
from fullpipe.declaring import split_list
from fullpipe.errors import FullpipeError, check_count, translate_errors
from fullpipe.extras import require_extra
from fullpipe.models.adapters.targets import choose_modules_to_save, choose_targets, matches_suffix
from fullpipe.models.adapters.trainable_tokens import add_trainable_tokens, frozen_weight_and_tokens, is_token_rows
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.parts import embedding_and_head_names
from fullpipe.models.quantized.matrix import import_bitsandbytes
from fullpipe.models.randomness import derive_seed
from fullpipe.models.tensors import copy_with_tensors, set_tensor, state_tensors

BASE_PRESERVING_INITS = (True, False, "gaussian", "eva", "orthogonal")
_DEFAULTS = AdapterConfig()


def import_peft() -> ModuleType:
    require_extra("lora", "LoRA", "peft")
    if find_spec("bitsandbytes"):
        import_bitsandbytes()  # before peft imports it the usual way
    import peft

    return peft


def is_peft(model: object) -> bool:
    """Returns whether `model` is a PeftModel, without importing peft, which is slow to import and may be absent."""
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def check_adapter(model: Any) -> None:
    """Raises FullpipeError for a PEFT model whose method does more than change layers in place."""
    if len(model.active_adapters) != 1:
        raise FullpipeError(f"the adapters {model.active_adapters} are all active; choose one with set_adapter().")
    config = model.active_peft_config
    kind = config.peft_type.value
    if config.is_prompt_learning:
        reason = "it adds virtual tokens to each row, from weights that belong to no stage"
    elif kind == "ADALORA":
        reason = "its loss and its rank budget need the adapters of all stages at once"
    elif getattr(config, "alora_invocation_tokens", None):
        kind, reason = "activated LoRA", "its offsets last only for the forward pass, so a recomputed block lacks them"
    else:
        return
    raise FullpipeError(f"{kind} cannot be cut into stages: {reason}; use plain LoRA.")


def trains_embeddings_or_experts(model: Any) -> bool:
    """Returns whether a PEFT model trains an embedding, the LM head or expert weights, and not only adapters."""
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    weights = (named for layer in layers for named in layer.named_parameters())
    full_weights = {weight for name, weight in weights if "lora_" not in name and not is_token_rows(name)}
    return any(weight.requires_grad and (weight in full_weights or weight.ndim == 3) for weight in model.parameters())


def add_adapter(
    model: Any, rank: int, seed: int, new_tokens: range | None = None, settings: AdapterConfig = _DEFAULTS
) -> Any:
    """Returns a PEFT model with a new LoRA adapter over frozen views of the weights of `model`, which is not modified.

    The adapters of layers on the meta device stay there; `init_lora_weight` gives their values. With `new_tokens` the
    adapter also trains full copies of the embedding and the head. Otherwise it trains the rows of `trainable_tokens`.
    """
    check_count("lora_rank", rank)
    vocab_layers = embedding_and_head_names(model)
    saved = choose_modules_to_save(model, split_list(settings.modules_to_save))
    saved += [name for name in vocab_layers if new_tokens and not matches_suffix(name, saved)]
    targets = choose_targets(model, split_list(settings.lora_targets), saved)
    if settings.lora_dropout and targets.parameters:
        raise FullpipeError(
            f"lora_dropout={settings.lora_dropout} cannot act on {targets.parameters[0]}, whose adapter peft adds to "
            "the weights; leave it out, or name only linear layers in lora_targets, such as q_proj,v_proj."
        )
    alpha = settings.lora_alpha or 2 * rank
    config = import_peft().LoraConfig(
        r=rank,
        lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,
        lora_dropout=settings.lora_dropout or 0.0,
        target_modules=targets.modules,
        target_parameters=targets.parameters or None,
        exclude_modules=targets.excluded,
        modules_to_save=saved or None,
        ensure_weight_tying=all(matches_suffix(name, saved) for name in vocab_layers) and can_tie_saved_copies(model),
        task_type="SEQ_CLS" if is_classifier(model) else "CAUSAL_LM",
    )
    add_trainable_tokens(model, config, settings.trainable_tokens or ())
    advice = "pass a PEFT model with target_modules of your choice."
    with translate_errors(f"peft cannot adapt this {model.config.model_type} model", advice, ValueError):
        adapted = attach_adapter(model, config)
    warn_unadapted(model, targets.skipped)
    for name, weight in list(adapted.named_parameters()):
        if is_token_rows(name):
            frozen, tokens = frozen_weight_and_tokens(adapted, name)
            set_tensor(adapted, name, nn.Parameter(adapted.get_parameter(frozen)[tokens].float()))
        elif base_weight_name(name) is None:
            device = next(adapted.get_submodule(name.partition(".lora_")[0]).get_base_layer().parameters()).device
            value = weight if device.type == "meta" else init_lora_weight(name, weight, seed)
            set_tensor(adapted, name, nn.Parameter(value.detach().to(device, torch.float32)))
    return adapted.train(model.training)


def attach_adapter(base: Any, config: Any, name: str = "default") -> Any:
    """Returns `peft.get_peft_model` of a frozen copy of `base`, with the adapter's own weights on the meta device."""
    base = copy_with_tensors(base, {key: _frozen_view(tensor) for key, tensor in state_tensors(base).items()})
    saved = copy(getattr(config, "modules_to_save", None))
    # Each rank would repeat peft's warnings, which are about a config that the user did not write.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        model = import_peft().get_peft_model(base, config, name, low_cpu_mem_usage=True)
    if tied := getattr(config, "modules_to_tie", None):
        config.modules_to_save = saved  # peft drops the head's name, without which it may not tie it on loading
        for layer in tied:  # on the meta device, peft's tying makes a new parameter for each layer
            weight = base.get_input_embeddings().modules_to_save[name].weight
            base.get_submodule(layer).modules_to_save[name].weight = weight
    for layer in model.modules():
        if (rows := getattr(layer, "trainable_tokens_original", None)) and rows[name].is_meta:
            rows[name] = torch.zeros_like(rows[name], device="cpu")  # only unmerging reads them
    return model


def warn_unadapted(model: Any, layers: Collection[str]) -> None:
    if layers and not (dist.is_initialized() and dist.get_rank()):
        warnings.warn(
            f"LoRA cannot adapt {', '.join(sorted(layers))}, whose weights this {model.config.model_type} model uses "
            "without calling a linear layer. They stay frozen, unless modules_to_save names their layers.",
            stacklevel=1,
        )


def base_weight_name(name: str) -> str | None:
    """Returns a PEFT weight's name in the base model, or None for lora_A, lora_B and trainable token rows."""
    if ".lora_A." in name or ".lora_B." in name or is_token_rows(name):
        return None
    # A modules_to_save copy has its original's name.
    parts = re.sub(r"\.modules_to_save\.[^.]+", "", name).removeprefix("base_model.model.").split(".")
    return ".".join(part for part in parts if part not in ("base_layer", "original_module", "token_adapter"))


def init_lora_weight(name: str, like: Tensor, seed: int) -> Tensor:
    """Returns peft's default initial value for lora_A or lora_B, drawn from the seed and the weight's name alone."""
    value = torch.zeros(like.shape, dtype=torch.float32, device="cpu")
    if ".lora_A." in name:
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        nn.init.kaiming_uniform_(value, a=math.sqrt(5), generator=generator)
    return value


def _frozen_view(tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor.detach(), requires_grad=False) if isinstance(tensor, nn.Parameter) else tensor.clone()


def can_tie_saved_copies(model: Any) -> bool:
    """Returns whether peft can tie its copies of the embedding and the head. Its tied head would lose any bias."""
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight and head.bias is None


@dataclass(frozen=True)
class BaseChanges:
    """How the base model under an adapter differs from its source. Every copy of the PEFT model carries it."""

    names: dict[str, str]  # see `vision_language_names`
    weights: frozenset[str]  # frozen weights that the source lacks, which are therefore saved with the adapter

    @staticmethod
    def from_model(model: Any) -> "BaseChanges":
        changes: BaseChanges = getattr(model, "fullpipe_base_changes", BaseChanges({}, frozenset()))
        return changes

    def attach(self, model: Any) -> None:
        model.fullpipe_base_changes = self


def describe_base_changes(model: Any) -> str:
    """Returns why a PEFT model differs from its base even with LoRA and trainable tokens disabled, or "" if not."""
    config = model.active_peft_config
    adapter = model.active_adapters[0]
    changed = BaseChanges.from_model(model).weights
    if (init := getattr(config, "init_lora_weights", True)) not in BASE_PRESERVING_INITS:
        return f"init_lora_weights={init!r} has changed its weights"
    for name, weight in model.named_parameters():
        can_be_disabled = ".lora_" in name or is_token_rows(name)
        if not can_be_disabled and (weight.requires_grad or adapter in name.split(".") or name in changed):
            return f"the adapter has {name} too"
    return "the adapter has its biases too" if getattr(config, "bias", "none") != "none" else ""
