"""What a saved model takes over from the folder or hub model that it was read from."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from fullpipe.checkpoint.pretrained import configs
from fullpipe.checkpoint.pretrained.side_files import copy_side_files, fetch_side_files
from fullpipe.errors import FullpipeError
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.files import CONFIG_NAME, GENERATION_CONFIG_NAME, ModelFiles, read_json
from fullpipe.models.loading.remote_code import save_remote_code
from fullpipe.models.loading.source import (
    build_meta_model,
    is_config_only,
    read_config,
    repo_or_folder,
    standalone_config_file,
)
from fullpipe.models.parts import tower_names
from fullpipe.models.quantized.stored import get_4bit_config


class SourceFolder:
    """Reads and fetches all that it needs when it is built. `notes` say what cannot be kept."""

    def __init__(self, source: str, model: PreTrainedModel, target: Path) -> None:
        self._source, self._model, self._target = source, model, target
        files, before, whole = ModelFiles(repo_or_folder(source)), build_meta_model(source), read_config(source)
        if before.config.model_type != model.config.model_type:
            raise FullpipeError(f"it is now a {whole.model_type} model.")
        self._side_files, self.notes = fetch_side_files(source, target)
        self._fresh, text_only = is_config_only(source), type(whole) is not type(before.config)
        stored = read_json(standalone_config_file(source) or files.fetch(CONFIG_NAME) or Path(CONFIG_NAME))
        if get_4bit_config(whole):  # the saved weights are whole
            stored.pop("quantization_config", None)
        if self._fresh:
            if whole.get_text_config() is not whole and not tower_names(before):
                self.notes.append(
                    f"{target} holds only the language model, since {source} has no weights for the rest."
                )
            if text_only:
                stored, text_only = before.config.to_diff_dict(), False
            stored["architectures"] = [type(before).__name__]
        if is_classifier(model):
            stored["architectures"] = [type(model).__name__]
        self._config = configs.changed_config(stored, before.config, model.config, text_only)
        path = files.try_fetch(GENERATION_CONFIG_NAME)
        self._generation = read_json(path) if path else None
        if model.can_generate():
            self._generation = configs.changed_generation_config(
                self._generation, stored, before.generation_config, model.generation_config
            )

    def write(self, staging: Path, dtype: torch.dtype, retyped: bool, mixed: bool, replace: bool) -> None:
        """`dtype` is the one to load the model in, and `mixed` says that some tensors are stored in another."""
        config = self._config
        if retyped or self._fresh or not configs.has_dtype(config):
            config = configs.with_dtype(config, dtype, state=mixed or self._fresh)
        configs.write_configs(staging, config, self._generation)
        if standalone_config_file(self._source):  # of its folder, only the tokenizer is copied
            save_remote_code(self._model, staging)
        if kept := copy_side_files(self._side_files, staging, self._target, replace):
            self.notes.append(
                f"{self._target} already has files of its own, so these of {self._source} were not copied: "
                f"{', '.join(kept)}."
            )
