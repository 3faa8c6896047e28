"""One rank's part of a model's state, and where that part lies in the full tensors."""

import json
import os
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from fullpipe.checkpoint.pretrained.source import SourceInventory
from fullpipe.checkpoint.pretrained.tokenizer import load_source_tokenizer
from fullpipe.checkpoint.storage import TensorShard
from fullpipe.checkpoint.values import encode
from fullpipe.distributed.dtensors import local_tensor
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.models import precision
from fullpipe.models.adapters.lora import BaseChanges, is_peft
from fullpipe.models.adapters.sources import (
    AdapterSource,
    Provenance,
    absolute_source,
    as_adapter_source,
    find_adapter_config,
    has_tokenizer,
)
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.digests import tensors_digest
from fullpipe.models.loading.files import PinnedSource, commit_of, is_trusted, read_json
from fullpipe.models.loading.source import is_config_only
from fullpipe.models.loading.stop_tokens import add_stop_tokens, token_list
from fullpipe.models.parts import unwrap_peft
from fullpipe.stages.local_model import LocalModel

_OLDER_PREFIX = "older/"  # for PipeDream-2BW's weights from before the latest update


def weight_key(name: str) -> str:
    """Returns the key under which a checkpoint stores the named weight."""
    return f"model/{name}"


class ModelSource(PinnedSource):
    """The hub name or the absolute path that a model, or an adapter's base, was read from."""

    given_name: str  # as the user or the adapter spelled it
    tokenizer_home: str | None = None  # the adapter, if it has a tokenizer of its own


def find_model_source(model: object) -> ModelSource | None:
    """Returns where a `Pipeline`'s model argument, or that adapter's base, is read from. None for a model object."""
    found = as_adapter_source(model)
    base = found.base if isinstance(found, AdapterSource) else found
    if not isinstance(base, str | os.PathLike):
        return None
    source = ModelSource(str(absolute_source(base)), commit_of(base), is_trusted(base))
    config = find_adapter_config(model) if found is not model else None
    source.given_name = read_json(config)["base_model_name_or_path"] if config else str(os.fspath(base))
    if isinstance(found, AdapterSource) and has_tokenizer(found.adapter):
        source.tokenizer_home = absolute_source(found.adapter)
    return source


class StateShard:
    """One rank's part of the model's state, for saving and loading. `parameters` are those that the optimizer sees.

    `source` is where a frozen base can be read again. It may move or change during training, so rank 0 records at the
    start what a save will need to know about it.
    """

    def __init__(
        self, mesh: Mesh, local_model: LocalModel, parameters: Mapping[str, nn.Parameter], source: ModelSource | None
    ) -> None:
        self.mesh, self.source = mesh, source
        self.parameters, self._local_model = parameters, local_model
        self.model: Any = local_model.model
        self.had_weights = source is not None and not is_config_only(source)
        self.inventory: SourceInventory | None = None
        self.take_inventory()
        self.provenance = self._provenance() if is_peft(self.model) else Provenance()
        self.tokenizer = self._load_adapter_tokenizer() if is_peft(self.model) and mesh.rank == 0 else None
        self.buffers = {name: tensor for name, tensor in local_model.state.items() if name not in parameters}
        self.shapes = {name: list(shape) for name, shape in local_model.shapes.items()}

    def take_inventory(self) -> None:
        """Records on rank 0 which files and unloaded tensors of the source a saved model will need."""
        if self.source and self.mesh.rank == 0 and not (is_peft(self.model) or self._local_model.quantized):
            self.inventory = SourceInventory.take(self.source, self.model)

    def _provenance(self) -> Provenance:
        name = self.source.given_name if self.source else self.model.active_peft_config.base_model_name_or_path
        location = self.source or name
        digest = tensors_digest(location) if location and self.mesh.rank == 0 else None
        quantize = "nf4" if self._local_model.quantized else "none"
        return Provenance(name or None, digest, quantize, "bfloat16" if self._computes_in_bf16() else "float32")

    def _load_adapter_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Returns the tokenizer to save with the adapter: the adapter's own, or for a classifier the base's, to pad."""
        trains = any(weight.requires_grad for weight in self.model.parameters())
        if trains and self.source and (self.source.tokenizer_home or is_classifier(self.model)):
            with suppress(FullpipeError):
                return load_source_tokenizer(self.source.tokenizer_home or self.source)
        return None

    def _computes_in_bf16(self) -> bool:
        return any(weight.dtype == torch.bfloat16 for weight in self.model.parameters())

    def tensor_shard(self, name: str, tensor: Tensor) -> TensorShard:
        """Returns this rank's shard of the named weight, or of a tensor sharded like it, sharing its memory."""
        if name not in self.shapes:  # a parameter of a loss, which is equal on every rank
            return TensorShard.unsharded(tensor.detach())
        mesh, shape = self.mesh, self.shapes[name]
        offsets, sizes = [0] * len(shape), list(shape)
        if window := self._local_model.window(name):
            dim, offsets[dim], sizes[dim] = window
        if mesh.fsdp and name in self.parameters:  # FSDP splits the rows of the TP shard as torch.chunk does
            rank, replicas = mesh.replica_index_and_count(name in self._local_model.plan.expert_weights)
            offsets[0] += min(rank * -(-sizes[0] // replicas), sizes[0])
        return TensorShard(local_tensor(tensor).detach(), tuple(offsets), tuple(shape))

    def check_replicated_state(self, name: str, key: object, shape: Sequence[int]) -> None:
        """Raises FullpipeError if optimizer state that is stored only once would differ between the weight's ranks."""
        if shape and name in self._local_model.plan.expert_weights:
            raise FullpipeError(
                f"the optimizer's {key!r} for {name} is not elementwise, so ep cannot split it by expert; "
                "use an optimizer such as AdamW for it, or leave ep out."
            )
        if shape and name in self._local_model.vocab_rows:
            raise FullpipeError(
                f"the optimizer's {key!r} for {name} is not elementwise, so vocab_parallel cannot split it by "
                "vocabulary; use an optimizer such as AdamW for it, or leave vocab_parallel off."
            )

    def shards_to_save(self) -> dict[str, TensorShard]:
        """Returns the shards of the model that this rank can write to a checkpoint, by checkpoint key."""
        store = self._local_model.store
        # Buffers, such as running means, may differ between replicas. The first replica's are saved.
        weights = {**self.parameters, **({} if self.mesh.dp_rank else self.buffers)}
        shards = {
            weight_key(name): self.tensor_shard(name, weight)
            for name, weight in weights.items()
            if not self._is_frozen_base_weight(name)
        }
        older = store.older if store.has_older else {}
        return shards | {_OLDER_PREFIX + name: self.tensor_shard(name, value) for name, value in older.items()}

    def prepare_load(self, saved_keys: Container[str], saved_names: Mapping[str, str]) -> dict[str, TensorShard]:
        """Returns the shards to read a checkpoint into, by key. `saved_names` maps weight names to the checkpoint's.

        A LoRA adapter that the checkpoint lacks is reset to zero. Any other absent weight is a frozen base weight.
        """
        store, weights = self._local_model.store, {**self.parameters, **self.buffers}
        for name, value in (*weights.items(), *store.older.items()):
            if name not in saved_names and ".lora_B." in name:
                local_tensor(value).detach().zero_()
        keys = {name: weight_key(saved_names[name]) for name in weights if name in saved_names}
        shards = {key: self.tensor_shard(name, weights[name]) for name, key in keys.items() if key in saved_keys}
        older = {_OLDER_PREFIX + n: self.tensor_shard(n, value) for n, value in store.older.items() if n in saved_names}
        store.has_older = bool(older) and all(key in saved_keys for key in older)
        return shards | (older if store.has_older else {})

    def _is_frozen_base_weight(self, name: str) -> bool:
        """Returns whether the weight is frozen under an adapter and readable from the source, so need not be stored."""
        frozen = name in self.parameters and not self.parameters[name].requires_grad
        if not frozen or self.source is None or not is_peft(self.model):
            return False
        in_adapter = self.model.active_adapters[0] in name.split(".")
        return not in_adapter and name not in BaseChanges.from_model(self.model).weights

    def restore_special_tokens(self, description: Mapping[str, Any]) -> None:
        """Adopts the stop tokens, or a classifier's padding token, that the checkpoint's weights were trained with."""
        if description["config"] is None or isinstance(self.model, nn.Sequential):
            return
        if is_classifier(self.model):
            saved = description["config"].get("text_config") or description["config"]
            if saved.get("pad_token_id") is not None:
                self.model.config.get_text_config().pad_token_id = saved["pad_token_id"]
        elif description["generation_config"] and self.model.can_generate():
            add_stop_tokens(self.model, token_list(description["generation_config"].get("eos_token_id")))

    def refresh_buffers(self) -> None:
        """Updates the buffers' compute copies after a load, since under FSDP a step updates only the parameters'."""
        for name in self.buffers:
            precision.sync_from_master(self._local_model.working[name])

    def describe(self) -> dict[str, Any]:
        """Returns JSON data that tells this model from others, and from which it can be rebuilt without its weights."""
        model, source = self.model, self.source
        description: dict[str, Any] = {"shapes": self.shapes, "source": source, "commit": commit_of(source)}
        description |= {"had_weights": self.had_weights, "inventory": self.inventory and asdict(self.inventory)}
        description |= dict.fromkeys(("config", "generation_config", "adapter"))
        if not isinstance(model, nn.Sequential):
            description["config"] = json.loads(model.config.to_json_string(use_diff=False))
            if is_classifier(model):  # an object's config may still name the language model that it was made from
                description["config"]["architectures"] = [type(unwrap_peft(model)).__name__]
            if model.can_generate():
                description["generation_config"] = json.loads(model.generation_config.to_json_string())
        description["bf16"] = self._computes_in_bf16()
        if is_peft(model):
            config = encode(model.active_peft_config.to_dict(), "the adapter's config")
            description["adapter"] = {"name": model.active_adapters[0], "config": config}
            changes = BaseChanges.from_model(model)
            description["adapter"] |= {"original_names": changes.names, "changed": sorted(changes.weights)}
            description["adapter"]["base"] = asdict(self.provenance)
            if source and source.tokenizer_home:
                description["adapter"]["tokenizer"] = [source.tokenizer_home, commit_of(source.tokenizer_home)]
        return description


def check_same_model(path: Path, saved: Mapping[str, Sequence[int]], expected: Mapping[str, Sequence[int]]) -> None:
    """Raises FullpipeError if the checkpoint's weight names or shapes differ from the `expected` ones."""
    reshaped = [name for name in expected if name in saved and saved[name] != expected[name]]
    differences = [f"{name} is {saved[name]} there but {expected[name]} here" for name in reshaped]
    differences += [f"it lacks {name}" for name in expected if name not in saved]
    differences += [f"it has {name}, which this model lacks" for name in saved if name not in expected]
    if differences:
        more = f" (and {len(differences) - 1} more differences)" if len(differences) > 1 else ""
        raise FullpipeError(
            f"{path} is of another model: {differences[0]}{more}; use the model and LoRA rank that it was saved with."
        )
