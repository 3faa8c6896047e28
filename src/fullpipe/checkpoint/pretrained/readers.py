"""Readers that rebuild a stored model on the meta device, and read its weights one at a time."""

import json
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from fullpipe.checkpoint import folder, storage
from fullpipe.checkpoint.adapters import checkpoint_provenance, run_provenance, stores_base
from fullpipe.checkpoint.pretrained.source import SourceInventory
from fullpipe.checkpoint.state_shard import check_same_model, weight_key
from fullpipe.checkpoint.values import decode
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models.adapters.lora import BaseChanges, attach_adapter, base_weight_name, import_peft
from fullpipe.models.adapters.names import vision_language_names
from fullpipe.models.adapters.saved import SavedAdapter
from fullpipe.models.adapters.sources import (
    AdapterSource,
    Provenance,
    absolute_source,
    base_revision,
    find_adapter_config,
    has_tokenizer,
    resolve_base_model,
)
from fullpipe.models.loading.digests import weights_differ
from fullpipe.models.loading.files import CONFIG_NAME, GENERATION_CONFIG_NAME, PinnedSource, commit_of, read_json
from fullpipe.models.loading.resizing import pad_with_mean
from fullpipe.models.loading.source import (
    build_meta_model,
    parse_config,
    pin_source,
    read_config,
    read_generation_config,
)
from fullpipe.models.loading.tensors import TensorLoader
from fullpipe.models.quantized.layers import choose_quantized_weights
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.models.quantized.stored import get_4bit_config
from fullpipe.models.tensors import state_tensors


class CheckpointReader:
    """Reads the model in a checkpoint. `model` includes the adapter, if there is one, and `base` does not.

    Pass `source` if the model that training started from has moved.
    """

    save_dtype: str | None = None  # as the run was asked to save it
    had_weights = False  # whether the source had any when the run began
    inventory: SourceInventory | None = None
    tokenizer_home: str | None = None  # an adapter with a tokenizer of its own
    stores_base = False  # whether the frozen base under the adapter is stored with it
    _names_to_quantize: frozenset[str] = frozenset()

    def __init__(self, path: Path, source: str | None = None, trusted: bool = False) -> None:
        metadata = folder.read_metadata(path)
        description = metadata["model"]
        if description["config"] is None:
            raise FullpipeError(f"{path} holds an nn.Sequential, not a transformers model; use load_checkpoint().")
        self._path, self._tensors = path, metadata["tensors"]
        recorded, adapter = description["source"], description["adapter"]
        self._recorded_source = PinnedSource(recorded, description.get("commit"), trusted) if recorded else None
        self.source: str | None = self._recorded_source
        if source and source != recorded:
            self.source = pin_source(source, None, trusted)
        self.provenance, self.inventory = checkpoint_provenance(metadata), _read_inventory(metadata)
        self.stores_base = stores_base(metadata)
        if tokenizer := (adapter or {}).get("tokenizer"):
            self.tokenizer_home = PinnedSource(tokenizer[0], tokenizer[1], trusted)
        self.had_weights = description.get("had_weights", False)
        self.in_source_dtypes: bool = description.get("bf16", False)
        self.trained = set(metadata["trained"])
        if "identity" in metadata["extra"]:
            self.save_dtype = metadata["extra"].get("save_dtype")
        self._original = self.base = _build_base(description, self.source, path)
        self.model: Any = self.base if adapter is None else _attach_saved_adapter(self.base, adapter, self.source)
        self.shapes = {name: list(tensor.shape) for name, tensor in state_tensors(self.model).items()}
        check_same_model(path, description["shapes"], self.shapes)

    def read(self, name: str) -> Tensor:
        """Returns a new tensor with the named weight in full: from the checkpoint or, if frozen, from the base."""
        if weight_key(name) not in self._tensors:
            return self._read_from_source(base_weight_name(name) or name)
        return storage.read_full(self._path, self._tensors, weight_key(name))

    def recorded_base_is_intact(self) -> bool:
        """Returns whether the base is still where the adapter records it, with the weights that it had."""
        with suppress(FullpipeError):
            if base := self._recorded_base():
                read_config(base)
                return bool(commit_of(base)) or not weights_differ(base, self.provenance.digest)
        return False

    def quantize_as_trained(self) -> None:
        """Makes later reads return the base's matrices as training saw them: quantized to nf4, then dequantized."""
        if self.source and not get_4bit_config(read_config(self.source)):
            self._names_to_quantize = choose_quantized_weights(self._original, {})

    def _recorded_base(self) -> str | None:
        return self._recorded_source

    def _quantize_dequantize(self, name: str, weight: Tensor) -> Tensor:
        dtype = torch.bfloat16 if self.provenance.dtype == "bfloat16" else torch.float32
        transposed = isinstance(self._original.get_submodule(name.removesuffix(".weight")), Conv1D)
        matrix = QuantizedMatrix.quantize((weight.t() if transposed else weight).to(dtype), torch.device("cpu"))
        rounded = matrix.dequantize(dtype).float()
        return rounded.t().contiguous() if transposed else rounded

    @cached_property
    def _base_weights(self) -> TensorLoader:
        return TensorLoader(self.source or "", self._original)

    def _read_from_source(self, name: str) -> Tensor:
        if self.source is None:
            raise FullpipeError(f"{self._path} lacks {name}, which was held in 4 bits; name the base with --base.")
        try:
            weight = self._base_weights.load([name])[name]
        except FullpipeError as error:
            raise FullpipeError(
                f"{self._path} needs its base model, {self.source}, but {error} If it has moved, name it with --base."
            ) from error
        return self._quantize_dequantize(name, weight) if name in self._names_to_quantize else weight


class PretrainedReader(CheckpointReader):
    """Reads a Hugging Face folder or hub model that holds a full model, or an adapter for the base `source`."""

    def __init__(self, name: str, source: str | None = None, trusted: bool = False) -> None:
        self._name = name = pin_source(name, None, trusted)
        if source and find_adapter_config(name):
            source = pin_source(source, base_revision(name, source), trusted)
        else:
            source = resolve_base_model(name, "name the weights to use with --base.")
        self._path, self.source = Path(name), absolute_source(source or name)
        self.in_source_dtypes = True
        self._adapter = SavedAdapter(AdapterSource(self.source, name), towers=True) if source else None
        self.provenance = _provenance_of_adapter(name) if source else Provenance()
        if self._adapter:
            self.tokenizer_home = name if has_tokenizer(name) else None
            self._original = self._adapter.original
            self.base, self.model = self._adapter.base, self._adapter.model
            self.model.active_peft_config.revision = commit_of(source)
        else:
            self._original = self.base = self.model = build_meta_model(name)
        state = state_tensors(self.model)
        self.shapes = {key: list(tensor.shape) for key, tensor in state.items()}
        self.trained = {key for key, tensor in state.items() if tensor.requires_grad}

    def read(self, name: str) -> Tensor:
        if self._adapter and self._adapter.has_weight(name):
            return self._adapter.read(name, torch.float32)
        return pad_with_mean(self._read_from_source(base_weight_name(name) or name), self.shapes[name])

    def _recorded_base(self) -> str | None:
        return resolve_base_model(self._name)


def _provenance_of_adapter(adapter: str) -> Provenance:
    """Returns what a saved adapter records about its base. An old one records nothing, but its run's folder may."""
    found, run = Provenance.from_adapter(adapter), Path(adapter).absolute().parent / "run.json"
    configured_base = read_json(find_adapter_config(adapter) or Path(adapter)).get("base_model_name_or_path")
    if found == Provenance() and Path(adapter).absolute().name == "model" and run.is_file():
        state = read_json(run)
        in_bf16 = any(launch["options"].get("dtype") == "bf16" for launch in state.get("launches", []))
        found = replace(run_provenance(state.get("identity")), dtype="bfloat16" if in_bf16 else "float32")
        return replace(found, name=found.name or configured_base)
    # A base that the user has written into the config since is theirs to choose.
    return found if found.name == configured_base else replace(found, name=configured_base, digest=None)


def _read_inventory(metadata: dict[str, Any]) -> SourceInventory | None:
    """Returns a checkpoint's source inventory. An old one is taken to need its source only for a vision tower."""
    description = metadata["model"]
    if "inventory" in description:
        return SourceInventory(**description["inventory"]) if description["inventory"] else None
    configs = [description["config"]]
    with suppress(KeyError, TypeError):
        configs.append(metadata["extra"]["identity"]["model"]["config"])
    return None if any("vision_config" in config for config in configs) else SourceInventory()


def _build_base(description: dict[str, Any], source: str | None, checkpoint: Path) -> Any:
    """Builds the checkpoint's model on the meta device, without any adapter."""
    # Through files, so that a checkpoint's config meets the same checks for remote code as a model's.
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("config", "generation_config"):
            if description[name] is not None:
                Path(scratch, f"{name}.json").write_text(json.dumps(description[name]), encoding="utf-8")
        model = build_meta_model(parse_config(source or str(checkpoint), Path(scratch, CONFIG_NAME)))
        if description["generation_config"] is not None:
            model.generation_config = read_generation_config(Path(scratch, GENERATION_CONFIG_NAME))
    model.name_or_path = model.config.name_or_path = str(source or "")
    return model


def _attach_saved_adapter(base: Any, adapter: dict[str, Any], source: str | None) -> Any:
    peft, fields = import_peft(), decode(adapter["config"])
    if fields.get("megatron_config"):
        raise FullpipeError("the adapter's megatron_config would make peft import a module; use load_checkpoint().")
    try:
        config = peft.PeftConfig.from_peft_type(**fields)
        configured_base = config.base_model_name_or_path
        config.base_model_name_or_path = None
        model = attach_adapter(base, config, adapter["name"])
    except Exception as error:
        raise FullpipeError(
            f"peft cannot build this adapter without weights ({summarize_error(error)}); "
            "use load_checkpoint() and save_pretrained()."
        ) from error
    model.active_peft_config.base_model_name_or_path = base.name_or_path or configured_base
    names = adapter.get("original_names")
    if source:
        model.active_peft_config.revision = commit_of(source)
    if names is None and source:
        with suppress(FullpipeError):  # the adapter alone is exported even if its base is gone
            names = vision_language_names(base, source)
    BaseChanges(names or {}, frozenset(adapter.get("changed", ()))).attach(model)
    return model
