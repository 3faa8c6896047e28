"""Merges an adapter into its base model with peft, one layer at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fullpipe.checkpoint.pretrained.readers import CheckpointReader
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.lora import import_peft
from fullpipe.models.tensors import copy_with_tensors, set_tensor, state_tensors, state_with_aliases


class _AdaptedWeight(NamedTuple):
    """A base weight's tensor in the PEFT model, and the adapter layer that changes it, or None."""

    tensor: Tensor
    layer: Any

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors that the merged value needs. A wrapper of one parameter needs no other of its base layer."""
        if self.layer is None:
            return [self.tensor]
        state, wraps_module = state_tensors(self.layer), not hasattr(self.layer, "parameter_name")
        return [t for key, t in state.items() if wraps_module or t is self.tensor or not key.startswith("base_layer.")]


class MergedModel:
    """A base `model` on the meta device, whose weights `read` returns with the adapter merged in.

    `untied` names the tied weights that the adapter makes differ. If there are any, `model` is a copy of the base that
    ties nothing, and its config says so.
    """

    def __init__(self, reader: CheckpointReader) -> None:
        self._reader = reader
        self._adapter, self._adapted_base = reader.model.active_adapters[0], reader.model.get_base_model()
        if getattr(reader.model.active_peft_config, "layer_replication", None):
            raise _merge_error("its layer_replication makes the model deeper than its base")
        self._names = {id(tensor): name for name, tensor in state_tensors(reader.model).items()}
        groups = [aliases for _, aliases in state_with_aliases(reader.base).values()]
        self._weights = {alias: self._find_adapted(alias) for aliases in groups for alias in aliases}
        inputs = {name: frozenset(map(id, weight.inputs)) for name, weight in self._weights.items()}
        used = frozenset().union(*inputs.values())
        if unplaced := [name for key, name in self._names.items() if key not in used and name in reader.trained]:
            raise _merge_error(f"{unplaced[0]} has no place in the base model")
        self.untied = [name for aliases in groups if len({inputs[alias] for alias in aliases}) > 1 for name in aliases]
        self.model: Any = _untie(reader.base, self.untied) if self.untied else reader.base

    def read(self, name: str) -> Tensor:
        weight = self._weights[name]
        if weight.layer is None:
            return self._reader.read(self._names[id(weight.tensor)])
        state, needed = state_tensors(weight.layer), set(map(id, weight.inputs))
        values = {key: self._read_as_fp32(t) if id(t) in needed else t for key, t in state.items()}
        filled: Any = copy_with_tensors(weight.layer, values)
        with torch.no_grad():
            filled.merge(adapter_names=[self._adapter])
        merged: Tensor = getattr(filled.get_base_layer(), name.rpartition(".")[2])
        return merged.detach()

    def _read_as_fp32(self, meta_tensor: Tensor) -> Tensor:
        value = self._reader.read(self._names[id(meta_tensor)])
        value = value.float() if value.is_floating_point() else value
        return nn.Parameter(value, requires_grad=False) if isinstance(meta_tensor, nn.Parameter) else value

    def _find_adapted(self, name: str) -> _AdaptedWeight:
        *path, attribute = name.split(".")
        module, layer = self._adapted_base, None
        for part in path:
            module, layer = getattr(module, part), None
            children = dict(module.named_children())
            if "modules_to_save" in children:
                module = dict(module.modules_to_save.items()).get(self._adapter, module.original_module)
            module = children.get("token_adapter", module)
            while isinstance(module, import_peft().tuners.tuners_utils.BaseTunerLayer):
                if getattr(module, "parameter_name", attribute) == attribute:  # wrappers of parameters are nested
                    if layer is not None:
                        raise _merge_error(f"{name} lies under several of its layers")
                    layer = module
                module = module.base_layer
        if getattr(layer, "lora_bias", {}).get(self._adapter) and getattr(module, "bias", None) is None:
            raise _merge_error(f"its lora_bias adds a bias to {'.'.join(path)}, which has none")
        return _AdaptedWeight(getattr(module, attribute), layer)


def _untie(base: Any, untied: list[str]) -> Any:
    """Returns a copy of the model with no tied weights, since transformers ties all of them or none."""
    configs = base.config, base.config.get_text_config()
    if not any(getattr(config, "tie_word_embeddings", False) for config in configs):
        raise _merge_error(f"it changes one of {' and '.join(untied[:2])}, which no config can untie")
    model: Any = copy_with_tensors(base, state_tensors(base))
    for tensor, (_, *aliases) in state_with_aliases(base).values():
        for alias in aliases if isinstance(tensor, nn.Parameter) else ():
            set_tensor(model, alias, nn.Parameter(tensor.detach(), requires_grad=False))
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _merge_error(reason: str) -> FullpipeError:
    return FullpipeError(f"this adapter cannot be merged: {reason}; export it without --merge.")
