"""What one rank holds of a model, and where in the unsplit model's tensors that lies."""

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

from fullpipe.checkpoint.pretrained.inventory import SourceInventory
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

_OLDER = "older/"  # the keys of the weights from before the latest update, where the weight store keeps those


def weight_key(name: str) -> str:
    return f"model/{name}"


class ModelSource(PinnedSource):
    """The hub name or the absolute path that a model, or an adapter's base, was read from."""

    given: str  # as the user or the adapter spelled it
    tokenizer_home: str | None = None  # the adapter, if it has a tokenizer of its own


def find_model_source(model: object) -> ModelSource | None:
    """None for an object."""
    found = as_adapter_source(model)
    base = found.base if isinstance(found, AdapterSource) else found
    if not isinstance(base, str | os.PathLike):
        return None
    source = ModelSource(str(absolute_source(base)), commit_of(base), is_trusted(base))
    config = find_adapter_config(model) if found is not model else None
    source.given = read_json(config)["base_model_name_or_path"] if config else str(os.fspath(base))
    if isinstance(found, AdapterSource) and has_tokenizer(found.adapter):
        source.tokenizer_home = absolute_source(found.adapter)
    return source


class StateShard:
    """`parameters` are those that the optimizer sees. `source` is where a frozen base can be read again.

    The source may move or change during training, so rank 0 notes now what a save will need to know of it.
    """

    def __init__(
        self, mesh: Mesh, local_model: LocalModel, parameters: Mapping[str, nn.Parameter], source: ModelSource | None
    ) -> None:
        self.mesh, self.parameters, self._local_model, self.source = mesh, parameters, local_model, source
        self.model: Any = local_model.model
        self.had_weights = source is not None and not is_config_only(source)
        self.inventory: SourceInventory | None = None
        self.take_inventory()
        self.provenance = self._provenance() if is_peft(self.model) else Provenance()
        self.tokenizer = self._adapters_tokenizer() if is_peft(self.model) and mesh.rank == 0 else None
        self.buffers = {name: tensor for name, tensor in local_model.state.items() if name not in parameters}
        self.shapes = {name: list(shape) for name, shape in local_model.shapes.items()}

    def take_inventory(self) -> None:
        if self.source and self.mesh.rank == 0 and not (is_peft(self.model) or self._local_model.quantized):
            self.inventory = SourceInventory.take(self.source, self.model)

    def _provenance(self) -> Provenance:
        name = self.source.given if self.source else self.model.active_peft_config.base_model_name_or_path
        place = self.source or name
        digest = tensors_digest(place) if place and self.mesh.rank == 0 else None
        quantize = "nf4" if self._local_model.quantized else "none"
        return Provenance(name or None, digest, quantize, "bfloat16" if self._computes_in_bf16() else "float32")

    def _adapters_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The one to save with the adapter: that which it came with, or for a classifier one that can pad its rows."""
        if self.source and any(weight.requires_grad for weight in self.model.parameters()):
            with suppress(FullpipeError):
                if self.source.tokenizer_home or is_classifier(self.model):
                    return load_source_tokenizer(self.source.tokenizer_home or self.source)
        return None

    def _computes_in_bf16(self) -> bool:
        return any(weight.dtype == torch.bfloat16 for weight in self.model.parameters())

    def tensor_shard(self, name: str, tensor: Tensor) -> TensorShard:
        """This rank's part of a weight, or of a tensor that is split like it. Shares its memory."""
        mesh, shape = self.mesh, self._local_model.shapes[name]
        offsets, sizes = [0] * len(shape), list(shape)
        if window := self._local_model.window(name):
            dim, offsets[dim], sizes[dim] = window
        if mesh.fsdp and name in self.parameters:  # FSDP splits the rows of the TP slice as torch.chunk does
            rank, replicas = mesh.replica_index_and_count(name in self._local_model.plan.expert_weights)
            offsets[0] += min(rank * -(-sizes[0] // replicas), sizes[0])
        return TensorShard(local_tensor(tensor).detach(), tuple(offsets), tuple(shape))

    def check_replicated_state(self, name: str, key: object, shape: Sequence[int]) -> None:
        """Optimizer state that is not split like its weight is stored once, so it must not differ between ranks."""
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
        """By key, what this rank can give a checkpoint of the model."""
        store = self._local_model.store
        # Buffers, such as running means, may differ between replicas. The first one's are saved.
        weights = {**self.parameters, **({} if self.mesh.dp_rank else self.buffers)}
        pieces = {
            weight_key(n): self.tensor_shard(n, weight)
            for n, weight in weights.items()
            if not self.is_frozen_base_weight(n)
        }
        return pieces | {_OLDER + n: self.tensor_shard(n, value) for n, value in store.older.items() if store.has_older}

    def prepare_load(self, keys: Container[str], names: Mapping[str, str]) -> dict[str, TensorShard]:
        """By key, where to read a checkpoint into. It has `keys`, and knows the weights by `names`.

        An adapter that it does not know starts from zero. Any other absent weight is the frozen base under an adapter.
        """
        store, weights = self._local_model.store, {**self.parameters, **self.buffers}
        for name, value in (*weights.items(), *store.older.items()):
            if name not in names and ".lora_B." in name:
                local_tensor(value).detach().zero_()
        pieces = {weight_key(names[n]): self.tensor_shard(n, weight) for n, weight in weights.items() if n in names}
        older = {_OLDER + n: self.tensor_shard(n, value) for n, value in store.older.items() if n in names}
        store.has_older = bool(older) and all(key in keys for key in older)
        return {key: piece for key, piece in pieces.items() if key in keys} | (older if store.has_older else {})

    def is_frozen_base_weight(self, name: str) -> bool:
        """Whether a weight is part of the frozen base under an adapter, and so need not be stored."""
        frozen = name in self.parameters and not self.parameters[name].requires_grad
        if not frozen or self.source is None or not is_peft(model := self.model):
            return False
        return model.active_adapters[0] not in name.split(".") and name not in BaseChanges.of(model).weights

    def restore_special_tokens(self, facts: Mapping[str, Any]) -> None:
        """The weights have learned to stop on the checkpoint's stop tokens, or to score rows by its padding token."""
        if facts["config"] is None or isinstance(self.model, nn.Sequential):
            return
        if is_classifier(self.model):
            saved = facts["config"].get("text_config") or facts["config"]
            if saved.get("pad_token_id") is not None:
                self.model.config.get_text_config().pad_token_id = saved["pad_token_id"]
        elif facts["generation_config"] and self.model.can_generate():
            add_stop_tokens(self.model, token_list(facts["generation_config"].get("eos_token_id")))

    def refresh_buffers(self) -> None:
        """Parameters' working copies are renewed by the next step, but under FSDP those of buffers are not."""
        for name in self.buffers:
            precision.sync_from_master(self._local_model.working[name])

    def describe(self) -> dict[str, Any]:
        """Enough to tell another model from this one, and to build it again without its weights."""
        model, source = self.model, self.source
        facts: dict[str, Any] = {"shapes": self.shapes, "source": source, "commit": commit_of(source)}
        facts |= {"had_weights": self.had_weights, "inventory": self.inventory and asdict(self.inventory)}
        facts |= dict.fromkeys(("config", "generation_config", "adapter"))
        if not isinstance(model, nn.Sequential):
            facts["config"] = json.loads(model.config.to_json_string(use_diff=False))
            if is_classifier(model):  # an object's config may still name the language model that it was made from
                facts["config"]["architectures"] = [type(unwrap_peft(model)).__name__]
            if model.can_generate():
                facts["generation_config"] = json.loads(model.generation_config.to_json_string())
        facts["bf16"] = self._computes_in_bf16()
        if is_peft(model):
            config = encode(model.active_peft_config.to_dict(), "the adapter's config")
            facts["adapter"] = {"name": model.active_adapters[0], "config": config}
            changes = BaseChanges.of(model)
            facts["adapter"] |= {"original_names": changes.names, "changed": sorted(changes.weights)}
            facts["adapter"]["base"] = asdict(self.provenance)
            if source and source.tokenizer_home:
                facts["adapter"]["tokenizer"] = [source.tokenizer_home, commit_of(source.tokenizer_home)]
        return facts


def check_same_model(path: Path, saved: Mapping[str, Sequence[int]], ours: Mapping[str, Sequence[int]]) -> None:
    differences = [
        *(f"{n} is {saved[n]} there but {ours[n]} here" for n in ours if n in saved and saved[n] != ours[n]),
        *(f"it lacks {name}" for name in ours if name not in saved),
        *(f"it has {name}, which this model lacks" for name in saved if name not in ours),
    ]
    if differences:
        more = f" (and {len(differences) - 1} more differences)" if len(differences) > 1 else ""
        raise FullpipeError(
            f"{path} is of another model: {differences[0]}{more}; use the model and LoRA rank that it was saved with."
        )
