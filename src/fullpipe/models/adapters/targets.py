"""Chooses the weights that LoRA adapts. The default is every linear layer but the LM head, with experts and routers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fullpipe.errors import FullpipeError
from fullpipe.settings import did_you_mean

_ALL_LINEAR = "all-linear"
_FUSED = "gate_up_proj"
_HALVES = {"gate_proj", "up_proj"}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class LoraTargets(NamedTuple):
    """The arguments of LoraConfig that select its targets, and the matrices that cannot be adapted."""

    excluded: str | None  # exclude_modules: a pattern for the modules that are not wrapped as linear layers
    parameters: list[str]  # target_parameters: name suffixes of matrices to which B @ A is added instead
    skipped: list[str]  # the matrices that get no adapter
    modules: str | list[str] = _ALL_LINEAR  # target_modules


def choose_targets(model: Any, requested: Sequence[str], saved: Sequence[str] = ()) -> LoraTargets:
    """Returns the targets for the user's name suffixes, or the defaults. Layers in `saved` get no adapter."""
    defaults = find_default_targets(model)
    if [name.lower() for name in requested] in ([], [_ALL_LINEAR]):
        parameters = [name for name in defaults.parameters if not _is_inside(name, saved)]
        skipped = [name for name in defaults.skipped if not _is_inside(name, saved)]
        return defaults._replace(parameters=parameters, skipped=skipped)
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not (defaults.excluded and re.fullmatch(defaults.excluded, name))
    ]
    matrices = {name.removesuffix(".weight"): name for name in defaults.parameters}
    names = {name.lower() for name in requested}
    if names >= _HALVES and any(matches_suffix(name, [_FUSED]) for name in (*layers, *matrices)):  # the unfused names
        halves = [name for name in _HALVES if any(matches_suffix(layer, [name]) for layer in layers)]
        requested = [*(name for name in requested if name.lower() not in _HALVES), *halves, _FUSED]
    chosen = _resolve_names("lora_targets", requested, [*layers, *matrices])
    if conflicts := [name for name in (*layers, *matrices) if matches_suffix(name, chosen) and _is_inside(name, saved)]:
        raise FullpipeError(f"{conflicts[0]} is trained whole, so it needs no adapter; take it out of lora_targets.")
    modules = [name for name in chosen if any(matches_suffix(layer, [name]) for layer in layers)]
    parameters = [full_name for name, full_name in matrices.items() if matches_suffix(name, chosen)]
    return LoraTargets(defaults.excluded, parameters, [], modules)


def choose_modules_to_save(model: Any, requested: Sequence[str]) -> list[str]:
    """Returns modules_to_save in the model's spelling. Each must be a leaf, as peft's wrapper hides children."""
    leaves = [
        name
        for name, module in model.named_modules()
        if name and list(module.parameters(recurse=False)) and not list(module.children())
        if not hasattr(module, "num_experts")
    ]
    return _resolve_names("modules_to_save", requested, leaves)


def matches_suffix(name: str, suffixes: Iterable[str]) -> bool:
    """Returns whether a dotted name ends with one of `suffixes`, in whole components, as peft matches names."""
    return f".{name}".endswith(tuple(f".{suffix}" for suffix in suffixes))


def _is_inside(name: str, suffixes: Iterable[str]) -> bool:
    """Returns whether a dotted name is, or lies inside, a module whose name ends with one of `suffixes`."""
    return any(f".{suffix}." in f".{name}." for suffix in suffixes)


def _resolve_names(option: str, requested: Iterable[str], layers: Sequence[str]) -> list[str]:
    """Returns each requested suffix in the model's spelling. Raises for an unmatched one, which peft would ignore."""
    found = []
    for name in requested:
        layer = next((candidate for candidate in layers if matches_suffix(candidate.lower(), [name.lower()])), None)
        if not layer:
            valid = sorted({candidate.rpartition(".")[2] for candidate in layers})
            raise FullpipeError(
                f"{option} has {name!r}, which is none of the layers that it can take{did_you_mean(name, valid)}; "
                f"use some of {', '.join(valid)}."
            )
        found.append(layer[-len(name) :])
    return list(dict.fromkeys(found))


def find_default_targets(model: Any) -> LoraTargets:
    """Returns peft's all-linear, corrected for towers, fused experts, routers and layers that are not called."""
    towers = set(_tower_modules(model))
    excluded = set(towers)
    parameters, skipped = set(), set()
    for name, module in model.named_modules():
        if module is model.get_output_embeddings() or any(f"{name}.".startswith(f"{tower}.") for tower in towers):
            continue
        if isinstance(module, nn.Linear | Conv1D):
            if is_read_by_ssm_kernel(model, name):
                excluded.add(name_in_block(name))
                skipped.add(name_in_block(name))
            elif not _acts_as_linear(module):
                excluded.add(name_in_block(name))
                parameters.add(f"{name_in_block(name)}.weight")
        elif not isinstance(module, (nn.Embedding, *_CONVOLUTIONS)):
            for key, weight in module.named_parameters(recurse=False):
                if _is_expert_or_router(name, module, key, weight):
                    parameters.add(f"{name_in_block(name)}.{key}")
                elif sum(size > 1 for size in weight.shape) > 1 and not re.search("bias|A_log|norm", f"{name}.{key}"):
                    skipped.add(f"{name_in_block(name)}.{key}")
    pattern = rf"(.*\.)?({'|'.join(map(re.escape, sorted(excluded)))})(\..*)?" if excluded else None
    return LoraTargets(pattern, sorted(parameters), sorted(skipped))


def _tower_modules(model: Any) -> Iterator[str]:
    """Yields the names of a multimodal model's encoders and projectors, which text never reaches."""
    if not model.config.sub_configs:
        return
    decoder = model.get_decoder()
    for name, parent in model.named_modules():
        if any(module is decoder for module in parent.modules()):
            for key, child in parent.named_children():
                inside = list(child.modules())
                if parent is decoder:
                    foreign = any(isinstance(m, PreTrainedModel) and m.config is not decoder.config for m in inside)
                else:
                    foreign = decoder not in inside and model.get_output_embeddings() not in inside
                if foreign:
                    yield f"{name}.{key}".lstrip(".")


def is_read_by_ssm_kernel(model: nn.Module, name: str) -> bool:
    """Returns whether a state-space mixer passes this layer's weight to its kernel, which would bypass an adapter."""
    parent, _, key = name.rpartition(".")
    mixer = model.get_submodule(parent)
    return key in ("out_proj", "dt_proj") and hasattr(mixer, "A_log") and hasattr(mixer, "D")


def _acts_as_linear(layer: Any) -> bool:
    """Returns whether an adapter's output can be added to the layer's. Some subclasses route, or multiply in groups."""
    if type(layer).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    meta_weights = {name: torch.empty_like(weight, device="meta") for name, weight in layer.named_parameters()}
    try:
        input = meta_weights["weight"].new_empty(1, 2, layer.in_features)
        result = torch.func.functional_call(layer, meta_weights, input)
    except Exception:
        return False
    return isinstance(result, Tensor) and result.shape == (1, 2, layer.out_features)


def _is_expert_or_router(name: str, module: nn.Module, key: str, weight: Tensor) -> bool:
    if weight.ndim == 3:
        return hasattr(module, "num_experts") or name.endswith("experts")
    return weight.ndim == 2 and key == "weight" and hasattr(module, "num_experts")


def name_in_block(name: str) -> str:
    """Returns a module's or weight's name relative to its block, such as "mlp.up_proj"."""
    return re.sub(r"^.*?\.\d+\.", "", name)
