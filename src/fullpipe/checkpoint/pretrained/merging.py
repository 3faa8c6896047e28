"""An adapter folded into its base, by peft, one layer at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fullpipe.checkpoint.pretrained.readers import CheckpointReader
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.lora import import_peft
from fullpipe.models.tensors import copy_with_tensors, set_tensor, state_tensors, state_with_aliases


class _Place(NamedTuple):
    """The adapted model's tensor for a name of the base, and the adapter's layer that changes it, if any."""

    tensor: Tensor
    layer: Any

    @property
    def inputs(self) -> list[Tensor]:
        """What the merged value is made of. A wrapper of one parameter needs none of the others under it."""
        if self.layer is None:
            return [self.tensor]
        state = state_with_aliases(self.layer)
        whole = not hasattr(self.layer, "parameter_name")
        return [t for key, (t, _) in state.items() if whole or t is self.tensor or not key.startswith("base_layer.")]


class MergedModel:
    """`read` gives the weights of `model`, which is the base, by name.

    `untied` names the tied weights that the adapter sets apart. If there are any, `model` is a copy of the base that
    ties nothing, and its config says so.
    """

    def __init__(self, stored: CheckpointReader) -> None:
        self._stored = stored
        self._adapter, self._inner = stored.model.active_adapters[0], stored.model.get_base_model()
        if getattr(stored.model.active_peft_config, "layer_replication", None):
            raise _unmergeable("its layer_replication makes the model deeper than its base")
        self._names = {id(tensor): name for name, (tensor, _) in state_with_aliases(stored.model).items()}
        groups = [aliases for _, aliases in state_with_aliases(stored.base).values()]
        self._places = {alias: self._place(alias) for aliases in groups for alias in aliases}
        inputs = {name: frozenset(map(id, place.inputs)) for name, place in self._places.items()}
        used = frozenset().union(*inputs.values())
        if left := [name for key, name in self._names.items() if key not in used and name in stored.trained]:
            raise _unmergeable(f"{left[0]} has no place in the base model")
        self.untied = [name for aliases in groups if len({inputs[alias] for alias in aliases}) > 1 for name in aliases]
        self.model: Any = _untie(stored.base, self.untied) if self.untied else stored.base

    def read(self, name: str) -> Tensor:
        place = self._places[name]
        if place.layer is None:
            return self._stored.read(self._names[id(place.tensor)])
        needed = set(map(id, place.inputs))
        values = {
            key: self._fill(t) if id(t) in needed else t for key, (t, _) in state_with_aliases(place.layer).items()
        }
        filled: Any = copy_with_tensors(place.layer, values)
        with torch.no_grad():
            filled.merge(adapter_names=[self._adapter])
        merged: Tensor = getattr(filled.get_base_layer(), name.rpartition(".")[2])
        return merged.detach()

    def _fill(self, blank: Tensor) -> Tensor:
        value = self._stored.read(self._names[id(blank)])
        value = value.to(torch.float32 if value.is_floating_point() else value.dtype, copy=True)  # peft adds in place
        return nn.Parameter(value, requires_grad=False) if isinstance(blank, nn.Parameter) else value

    def _place(self, name: str) -> _Place:
        *path, attribute = name.split(".")
        module, layer = self._inner, None
        for part in path:
            module, layer = getattr(module, part), None
            children = dict(module.named_children())
            if "modules_to_save" in children:
                module = dict(module.modules_to_save.items()).get(self._adapter, module.original_module)
            module = children.get("token_adapter", module)
            while isinstance(module, import_peft().tuners.tuners_utils.BaseTunerLayer):
                if getattr(module, "parameter_name", attribute) == attribute:  # wrappers of parameters are nested
                    if layer is not None:
                        raise _unmergeable(f"{name} lies under several of its layers")
                    layer = module
                module = module.base_layer
        if getattr(layer, "lora_bias", {}).get(self._adapter) and getattr(module, "bias", None) is None:
            raise _unmergeable(f"its lora_bias adds a bias to {'.'.join(path)}, which has none")
        return _Place(getattr(module, attribute), layer)


def _untie(base: Any, untied: list[str]) -> Any:
    """transformers ties all of a model's weights or none, so each name gets a tensor of its own."""
    configs = base.config, base.config.get_text_config()
    if not any(getattr(config, "tie_word_embeddings", False) for config in configs):
        raise _unmergeable(f"it changes one of {' and '.join(untied[:2])}, which no config can untie")
    model: Any = copy_with_tensors(base, state_tensors(base))
    for tensor, (_, *aliases) in state_with_aliases(base).values():
        for alias in aliases if isinstance(tensor, nn.Parameter) else ():
            set_tensor(model, alias, nn.Parameter(tensor.detach(), requires_grad=False))
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _unmergeable(reason: str) -> FullpipeError:
    return FullpipeError(f"this adapter cannot be merged: {reason}; export it without --merge.")
