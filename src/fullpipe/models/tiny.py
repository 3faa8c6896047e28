"""A small model of the same make as a large one, from its config alone."""

import copy
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from fullpipe.errors import FullpipeError
from fullpipe.models.blocks import find_blocks
from fullpipe.models.loading.files import one_line
from fullpipe.models.loading.source import build_model
from fullpipe.models.shrink import Fields, depth_of, narrow, shorten

_MOST_PARAMETERS = 50_000_000
_NOISE = 0.1


class NoTinyCopyError(FullpipeError):
    """The model has no small version that transformers can run. That says nothing about the model itself."""

    @classmethod
    def of(cls, config: PreTrainedConfig, reason: str) -> "NoTinyCopyError":
        return cls(f"this {config.model_type} model cannot be built small, so it cannot be checked: {reason}.")


def build_tiny_copy(
    config: PreTrainedConfig, blocks: int | None = None, seed: int = 0, tp: int = 1, positions: int = 0, ep: int = 1
) -> PreTrainedModel:
    """An fp32 tiny copy in train mode: `blocks` deep, or deeper until it has every kind of block. None keeps the depth.

    Head counts that `tp` divides in the model, it divides in the tiny copy. So does `ep` × `tp` the experts.
    """
    try:
        fields = narrow(config.to_dict(), tp, positions, ep)
        with torch.device("meta"):
            try:
                whole = _build(config, fields)
            except Exception:  # sizes that are tiny already may not go with the usual ones
                if (whole := _build(config, fields := config.to_dict())).num_parameters() > _MOST_PARAMETERS:
                    raise
        if blocks is not None:
            fields = _fewest_blocks(config, fields, _kinds(whole), blocks)
        with torch.device("meta"):
            size = _build(config, fields).num_parameters()
        if size > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would seed the GPUs too
            tiny_copy = _build(config, fields)
    except Exception as error:
        raise NoTinyCopyError.of(config, one_line(error)) from error
    for module in tiny_copy.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # a few rates are not in the config
    _slow_decays(tiny_copy)
    stir(tiny_copy, seed)
    tiny_copy.train()
    return tiny_copy


def depth(model: nn.Module) -> int:
    return len(list(model.get_submodule(find_blocks(model)).children()))


def stir(model: nn.Module, seed: int) -> None:
    """Add noise to each weight that starts as one value. A zero would make other weights' gradients zero."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
                weight.add_(torch.randn(weight.shape, generator=generator), alpha=_NOISE)


def _slow_decays(model: nn.Module) -> None:
    """A recurrent state that forgets all within a token tests no recurrence, and its rate's gradient is rounding."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.clamp_(max=0)


def _build(like: PreTrainedConfig, fields: Fields) -> PreTrainedModel:
    fields = {name: value for name, value in fields.items() if name != "quantization_config"}
    return build_model(type(like).from_dict(copy.deepcopy(fields)))


def _fewest_blocks(config: PreTrainedConfig, fields: Fields, kinds: list[Hashable], least: int) -> Fields:
    blocks = max(least, *(kinds.index(kind) + 1 for kind in kinds))
    if blocks < len(kinds) == depth_of(fields):
        short = shorten(fields, blocks)
        # A config may state its pattern in a way that holds at the full depth only.
        with suppress(Exception), torch.device("meta"):
            if _kinds(_build(config, short)) == kinds[:blocks]:
                return short
    return fields


def _kinds(model: Any) -> list[Hashable]:
    """What sets each block apart: its modules, their switches and weights, and its entry in `layer_types`."""
    blocks = model.get_submodule(find_blocks(model))
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return [(tuple(types[index : index + 1]), *map(_traits, block.modules())) for index, block in enumerate(blocks)]


def _traits(module: nn.Module) -> tuple[object, ...]:
    switches = tuple((name, value) for name, value in vars(module).items() if isinstance(value, bool | str | None))
    shapes = tuple(weight.shape for weight in module.parameters(recurse=False))
    return type(module), tuple(item for item in switches if not item[0].startswith("_")), shapes
