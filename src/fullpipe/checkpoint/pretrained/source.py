"""What a saved model takes from its source, the folder or hub model that it was read from."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from fullpipe.checkpoint.pretrained import configs
from fullpipe.checkpoint.pretrained.side_files import CARD_FILES, copy_side_files, fetch_side_files
from fullpipe.checkpoint.pretrained.writing import DtypeCaster
from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.classifiers import classifier_head_names, is_classifier
from fullpipe.models.loading.digests import tensors_digest
from fullpipe.models.loading.files import CONFIG_NAME, GENERATION_CONFIG_NAME, ModelFiles, read_json
from fullpipe.models.loading.remote_code import save_remote_code
from fullpipe.models.loading.shards import SafetensorsCheckpoint
from fullpipe.models.loading.source import (
    build_meta_model,
    is_config_only,
    read_config,
    repo_or_folder,
    standalone_config_file,
)
from fullpipe.models.loading.tensors import tied_names
from fullpipe.models.parts import tower_names
from fullpipe.models.quantized.stored import get_4bit_config, is_4bit_key, read_4bit_matrix


class SourceLostError(FullpipeError):
    """The error for a model that cannot be saved in full because its source has moved or changed."""


@dataclass(frozen=True)
class SourceInventory:
    """A local source's side files, and its tensors that the model does not load, such as a vision tower's."""

    files: list[str] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    digest: str | None = None  # of those tensors

    @classmethod
    def take(cls, source: str, model: Any) -> "SourceInventory | None":
        """Lists what the source has now. Returns None for a model on the hub, whose commit cannot change."""
        with suppress(FullpipeError):
            if ModelFiles(repo_or_folder(source)).folder:
                files = [name for name in fetch_side_files(source)[0] if name not in CARD_FILES]
                tensors = [] if is_config_only(source) or is_classifier(model) else _unloaded_keys(source, model)
                return cls(files, tensors, tensors_digest(source, tensors) if tensors else None)
        return None

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.tensors)

    def check(self, source: str) -> None:
        """Raises FullpipeError if the source has lost a listed file, or if the listed tensors have changed."""
        files = ModelFiles(repo_or_folder(source))
        if lost := [name for name in self.files if not files.try_fetch(name)]:
            raise FullpipeError(f"it lacks {', '.join(lost)}.")
        if self.tensors and files.folder and tensors_digest(source, self.tensors) != self.digest:
            example = self.tensors[0]
            raise FullpipeError(f"its tensors that were not trained, such as {example}, are gone or have changed.")


def is_missing_folder(source: str | None) -> bool:
    """Returns whether `source` is the absolute path of a folder that no longer exists."""
    return source is not None and Path(source).is_absolute() and not Path(source).exists()


def _unloaded_keys(source: str, model: Any) -> list[str]:
    shards = SafetensorsCheckpoint(ModelFiles(source))
    conversions = compat.plan_conversions(model, model.state_dict(), shards).values()
    loaded = {key for conversion in conversions for key in conversion.keys}
    return [key for key in shards if key not in loaded]


class SourceFolder:
    """The source's configs and side files, all fetched in the constructor. `notes` warn of what cannot be kept."""

    def __init__(self, source: str, model: PreTrainedModel, target: Path) -> None:
        self._source, self._target = source, target
        self._model = model
        files = ModelFiles(repo_or_folder(source))
        source_model, full_config = build_meta_model(source), read_config(source)
        if source_model.config.model_type != model.config.model_type:
            raise FullpipeError(f"it is now a {full_config.model_type} model.")
        self._side_files, self.notes = fetch_side_files(source, target)
        self._from_scratch = is_config_only(source)
        text_only = type(full_config) is not type(source_model.config)
        stored = read_json(standalone_config_file(source) or files.fetch(CONFIG_NAME) or Path(CONFIG_NAME))
        if get_4bit_config(full_config):  # the saved weights are dequantized
            stored.pop("quantization_config", None)
        if self._from_scratch:
            if full_config.get_text_config() is not full_config and not tower_names(source_model):
                note = f"{target} holds only the language model, since {source} has no weights for the rest."
                self.notes.append(note)
            if text_only:
                stored, text_only = source_model.config.to_diff_dict(), False
            stored["architectures"] = [type(source_model).__name__]
        if is_classifier(model):
            stored["architectures"] = [type(model).__name__]
        self._config = configs.changed_config(stored, source_model.config, model.config, text_only)
        path = files.try_fetch(GENERATION_CONFIG_NAME)
        self._generation = read_json(path) if path else None
        if model.can_generate():
            self._generation = configs.changed_generation_config(
                self._generation, stored, source_model.generation_config, model.generation_config
            )

    def write(self, staging: Path, dtype: torch.dtype, source_dtypes: bool, mixed: bool, keep_existing: bool) -> None:
        """Writes the configs and side files. `dtype` is the one to load the model in.

        `source_dtypes` means that the weights keep the source's dtypes, and `mixed` that some are not in `dtype`. With
        `keep_existing`, side files that the target already has stay.
        """
        config = self._config
        if not source_dtypes or self._from_scratch or not configs.has_dtype(config):
            config = configs.with_dtype(config, dtype, add_if_absent=mixed or self._from_scratch)
        configs.write_configs(staging, config, self._generation)
        if standalone_config_file(self._source):  # of its folder, only the tokenizer is copied
            save_remote_code(self._model, staging)
        if skipped := copy_side_files(self._side_files, staging, self._target, keep_existing):
            self.notes.append(
                f"{self._target} already has files of its own, so these of {self._source} were not copied: "
                f"{', '.join(skipped)}."
            )


class SourceWeights:
    """Converts a model's weights back to the keys and dtypes that they have in its source.

    This rank writes `local_names` out of `all_names` and, with `writes_unloaded`, the tensors that no rank holds. Only
    the files with those are fetched, before anything is written. 4-bit weights are written dequantized, in the dtype
    that the source's config names.
    """

    def __init__(
        self,
        source: str,
        model: PreTrainedModel,
        all_names: Collection[str],
        local_names: Collection[str],
        writes_unloaded: bool,
    ) -> None:
        self._model, self._tied = model, tied_names(model)
        self._shards = SafetensorsCheckpoint(ModelFiles(source))
        self._conversions = compat.plan_conversions(model, model.state_dict(), self._shards)
        self._all_names = all_names
        self._buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        head = set(map(id, getattr(model.get_output_embeddings(), "parameters", tuple)()))  # it may have been untied
        score_head = classifier_head_names(model) if is_classifier(model) else ()
        new_head = [name for name in score_head if not self._source_names(name)]
        for name, weight in model.named_parameters():
            if id(weight) not in head and name not in new_head and not self._source_names(name):
                raise FullpipeError(f"its weights lack {name}.")
        written = {key for name in all_names for key in self._source_keys(name)}
        unwritten = [key for key in self._shards if key not in written and not self._is_quant_state(key)]
        self._unloaded = unwritten if writes_unloaded and not new_head else []  # a new head replaces the old one
        needed = (*self._unloaded, *(key for name in local_names for key in self._source_keys(name)))
        self._stored = {key: self._shards[key] for key in needed}
        self._keys_in_4bit = {key for key in needed if is_4bit_key(self._shards, key)}
        config_dtype = read_config(source).dtype if self._keys_in_4bit else None
        self._dequantized_dtype = config_dtype if isinstance(config_dtype, torch.dtype) else torch.bfloat16

    def entries(
        self, blocks: Iterable[dict[str, Tensor]], untrained: Collection[str], cast: DtypeCaster, source_dtypes: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields (source key, tensor) for the blocks, then for unloaded tensors such as a vision tower's."""
        for block in blocks:
            yield from self._convert_block(block, untrained, cast, source_dtypes)
        yield from ((key, cast(key, self._read_source_tensor(key))) for key in self._unloaded)

    def _convert_block(
        self, block: dict[str, Tensor], untrained: Collection[str], cast: DtypeCaster, source_dtypes: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields a block's weights as the source stores them. A buffer that the source lacks is left out."""
        values = {alias: tensor for name, tensor in block.items() for alias in self._source_names(name)}
        conversions = {id(self._conversions[name]): self._conversions[name] for name in values}
        for conversion in conversions.values():
            shape, names = self._stored[conversion.keys[0]].shape, conversion.targets
            is_untrained = all(any(alias in untrained for alias in self._tied[name]) for name in names)
            for key, tensor in conversion.revert(self._model, values, shape).items():
                was_cast = key not in self._keys_in_4bit and self._stored[key].dtype != tensor.dtype
                if is_untrained and was_cast and self._stored[key].equals(tensor.contiguous()):
                    yield key, cast(key, self._read_source_tensor(key), None, names)
                else:
                    yield key, cast(key, tensor, self._source_dtype(key) if source_dtypes else None, names)
        if new_names := [name for name in block if not self._source_names(name) and name not in self._buffers]:
            dtype = self._source_dtype(next(iter(self._stored))) if source_dtypes and self._stored else None
            new = {name: cast(name, block[name], dtype) for name in new_names}
            yield from compat.to_checkpoint_layout(self._model, new).items()

    def _source_dtype(self, key: str) -> torch.dtype | None:
        return self._dequantized_dtype if key in self._keys_in_4bit else self._stored[key].dtype

    def _is_quant_state(self, key: str) -> bool:
        layer, weight, _ = key.partition(".weight.")
        return bool(weight) and is_4bit_key(self._shards, f"{layer}.weight")

    def _source_names(self, name: str) -> list[str]:
        """Returns the tied names under which the source has this weight, except those that are saved separately."""
        aliases = [alias for alias in self._tied[name] if alias in self._conversions]
        first = next((alias for alias in self._tied[name] if alias in self._all_names), name)
        return [alias for alias in aliases if alias == name or (name == first and alias not in self._all_names)]

    def _source_keys(self, name: str) -> list[str]:
        return [key for alias in self._source_names(name) for key in self._conversions[alias].keys]

    def _read_source_tensor(self, key: str) -> Tensor:
        if key in self._keys_in_4bit:
            return read_4bit_matrix(self._shards, key).dequantize(self._dequantized_dtype)
        stored = self._stored[key]
        if stored.dtype is not None:
            return stored.read(stored.dtype)
        with safe_open(stored.path, "pt") as file:
            tensor: Tensor = file.get_tensor(key).clone()
        return tensor
