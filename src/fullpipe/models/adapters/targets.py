"""Which weights an adapter changes. By default: the linear layers but the head, with the experts and routers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fullpipe.errors import FullpipeError
from fullpipe.settings import did_you_mean

_ALL_LINEAR, _FUSED, _HALVES = "all-linear", "gate_up_proj", {"gate_proj", "up_proj"}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class LoraTargets(NamedTuple):
    """What sets them apart from peft's `all-linear`."""

    excluded: str | None  # a pattern for the modules that are not wrapped as linear layers
    parameters: list[str]  # the ends of the names of matrices to which the adapter's product is added instead
    skipped: list[str]  # the matrices that get no adapter
    modules: str | list[str] = _ALL_LINEAR


def choose_targets(model: Any, wanted: Sequence[str], saved: Sequence[str] = ()) -> LoraTargets:
    """`wanted` are ends of layers' names, as peft takes them. The layers that are `saved` whole get no adapter."""
    found = find_default_targets(model)
    if [name.lower() for name in wanted] in ([], [_ALL_LINEAR]):
        parameters, skipped = (
            [name for name in names if not _is_inside(name, saved)] for names in (found.parameters, found.skipped)
        )
        return found._replace(parameters=parameters, skipped=skipped)
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not (found.excluded and re.fullmatch(found.excluded, name))
    ]
    matrices = {name.removesuffix(".weight"): name for name in found.parameters}
    names = {name.lower() for name in wanted}
    if names >= _HALVES and any(
        matches_suffix(name, [_FUSED]) for name in (*layers, *matrices)
    ):  # as they were once called
        halves = [name for name in _HALVES if any(matches_suffix(layer, [name]) for layer in layers)]
        wanted = [*(name for name in wanted if name.lower() not in _HALVES), *halves, _FUSED]
    chosen = _resolve_names("lora_targets", wanted, [*layers, *matrices])
    if twice := [name for name in (*layers, *matrices) if matches_suffix(name, chosen) and _is_inside(name, saved)]:
        raise FullpipeError(f"{twice[0]} is trained whole, so it needs no adapter; take it out of lora_targets.")
    modules = [name for name in chosen if any(matches_suffix(layer, [name]) for layer in layers)]
    return LoraTargets(
        found.excluded, [full for name, full in matrices.items() if matches_suffix(name, chosen)], [], modules
    )


def choose_modules_to_save(model: Any, wanted: Sequence[str]) -> list[str]:
    """peft wraps each of them, which hides what is inside, so each must be one layer."""
    layers = [name for name, one in model.named_modules() if any(True for _ in one.parameters(recurse=False))]
    return _resolve_names(
        "modules_to_save", wanted, [name for name in layers if name and not _is_compound(model, name)]
    )


def matches_suffix(name: str, ends: Iterable[str]) -> bool:
    return f".{name}".endswith(tuple(f".{end}" for end in ends))


def _is_inside(name: str, ends: Iterable[str]) -> bool:
    return any(f".{end}." in f".{name}." for end in ends)


def _is_compound(model: Any, name: str) -> bool:
    module = model.get_submodule(name)
    return bool(list(module.children())) or hasattr(module, "num_experts")


def _resolve_names(option: str, wanted: Iterable[str], layers: Sequence[str]) -> list[str]:
    """Each name as the model spells it. peft would pass over one that matches nothing."""
    found = []
    for name in wanted:
        if not (layer := next((one for one in layers if matches_suffix(one.lower(), [name.lower()])), None)):
            valid = sorted({one.rpartition(".")[2] for one in layers})
            raise FullpipeError(
                f"{option} has {name!r}, which is none of the layers that it can take{did_you_mean(name, valid)}; "
                f"use some of {', '.join(valid)}."
            )
        found.append(layer[-len(name) :])
    return list(dict.fromkeys(found))


def find_default_targets(model: Any) -> LoraTargets:
    towers = set(_tower_modules(model))
    excluded, parameters, skipped = set(towers), set(), set()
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
    return LoraTargets(_exclusion_pattern(excluded) if excluded else None, sorted(parameters), sorted(skipped))


def _tower_modules(model: Any) -> Iterator[str]:
    """The parts of a multimodal model that text never reaches: its encoders and their projectors."""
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
    """A state-space mixer hands these layers' weights to its kernels, and so would pass an adapter by."""
    parent, _, key = name.rpartition(".")
    mixer = model.get_submodule(parent)
    return key in ("out_proj", "dt_proj") and hasattr(mixer, "A_log") and hasattr(mixer, "D")


def _acts_as_linear(layer: Any) -> bool:
    """Whether an adapter's output can be added to the layer's. Some subclasses route, or multiply in groups."""
    if type(layer).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    blanks = {name: torch.empty_like(weight, device="meta") for name, weight in layer.named_parameters()}
    try:
        result = torch.func.functional_call(layer, blanks, blanks["weight"].new_empty(1, 2, layer.in_features))
    except Exception:
        return False
    return isinstance(result, Tensor) and result.shape == (1, 2, layer.out_features)


def _is_expert_or_router(name: str, module: nn.Module, key: str, weight: Tensor) -> bool:
    if weight.ndim == 3:
        return hasattr(module, "num_experts") or name.endswith("experts")
    return weight.ndim == 2 and key == "weight" and hasattr(module, "num_experts")


def name_in_block(name: str) -> str:
    return re.sub(r"^.*?\.\d+\.", "", name)


def _exclusion_pattern(names: Iterable[str]) -> str:
    return rf"(.*\.)?({'|'.join(map(re.escape, sorted(names)))})(\..*)?"
