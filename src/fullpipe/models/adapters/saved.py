"""Loads a LoRA adapter that peft saved over a base model on the meta device. Each rank reads only its own weights."""

import shlex
import warnings
from collections.abc import Iterable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from fullpipe.errors import FullpipeError, translate_errors
from fullpipe.models.adapters import lora
from fullpipe.models.adapters.names import (
    PEFT_PREFIX,
    attach_towers,
    build_towers,
    rename_adapter_config,
    rename_key,
    vision_language_names,
)
from fullpipe.models.adapters.sources import ADAPTER_FILE, AdapterSource
from fullpipe.models.adapters.targets import matches_suffix
from fullpipe.models.adapters.trainable_tokens import add_trainable_tokens, flatten_token_indices, is_token_rows
from fullpipe.models.classifiers import classifier_head_names, is_classifier_config
from fullpipe.models.loading.files import GENERATION_CONFIG_NAME, ModelFiles, read_json
from fullpipe.models.loading.resizing import pad_with_mean, resize_vocabulary
from fullpipe.models.loading.source import ADAPTER_CONFIG_NAME, build_meta_model, read_config, read_generation_config
from fullpipe.models.parts import embedding_and_head_names
from fullpipe.models.tensors import state_tensors, state_with_aliases
from fullpipe.unsupported import check_features

ADAPTER_WEIGHTS = (ADAPTER_FILE, "adapter_model.bin")
PAD_TOKEN_KEY = "pad_token_id"  # in the metadata of a classifier adapter's weights, since peft's config lacks it
_USE_ITS_BASE = "use the base model that it was trained on."
_PEFT_NAME_PARTS = ("base_layer", "original_module", "token_adapter", "modules_to_save", "default")

_Tensors = dict[str, Tensor]


class SavedAdapter:
    """A saved adapter attached to its base model, with all weights on the meta device.

    `original` is the base as its source has it, `base` is that with the adapter's vocabulary, and `model` is the PEFT
    model. If `vocab_size` exceeds the adapter's, it gains trainable copies of the embedding and the head, as a new
    adapter would. It also gains the rows of `trainable_tokens` that it lacks. With `towers`, which is for merging, it
    may change a vision tower too. With `num_labels`, a language model's adapter becomes a classifier's: it loses what
    it had on the LM head, and gains a new head.
    """

    def __init__(
        self,
        source: AdapterSource,
        vocab_size: int = 0,
        towers: bool = False,
        trainable_tokens: Sequence[int] = (),
        num_labels: int | None = None,
    ) -> None:
        self._source = source.adapter
        files = ModelFiles(source.adapter)
        path = files.fetch(ADAPTER_CONFIG_NAME)
        weights = next(filter(None, map(files.fetch, ADAPTER_WEIGHTS)), None)
        if path is None or weights is None:
            raise FullpipeError(
                f"{files.name} has no {ADAPTER_WEIGHTS[0] if path else ADAPTER_CONFIG_NAME}; "
                "give a folder that `fullpipe train --lora-rank` or peft's save_pretrained wrote."
            )
        config, tensors = _read_lora_config(path, files.name), _mmap_weights(weights)
        saved_labels = _saved_num_labels(config, tensors)
        self.original = build_meta_model(source.base, saved_labels or num_labels)
        self._new_head: list[str] = []
        self._advice = _USE_ITS_BASE
        if num_labels and not (saved_labels or is_classifier_config(read_config(source.base))):
            self._new_head, tensors = classifier_head_names(self.original), _drop_lm_head(config, tensors, source.base)
            self._advice = (
                f"merge it first, with `fullpipe export {shlex.quote(source.adapter)} --merge --out merged`, "
                "and make the classifier from that folder."
            )
        metadata = {} if weights.suffix == ".bin" else safe_open(weights, "pt").metadata() or {}
        if (padding := metadata.get(PAD_TOKEN_KEY, "")).isdecimal():
            self.original.config.get_text_config().pad_token_id = int(padding)
        if generation := files.try_fetch(GENERATION_CONFIG_NAME):
            self.original.generation_config = read_generation_config(generation)
        names = vision_language_names(self.original, source.base)
        tensors = self._convert_legacy_keys(config, tensors, names)
        tower_modules = build_towers(source.base) if towers and names and _keys_outside_model(tensors, names) else {}
        names |= {name: name for name in attach_towers(self.original, tower_modules)}
        config, tensors = self._to_language_model_names(config, tensors, names)
        as_trained = resize_vocabulary(self.original, _saved_vocab_size(self.original, config, tensors))
        self.base = resize_vocabulary(as_trained, vocab_size)
        attach_towers(self.base, tower_modules)
        self._resized_layers = embedding_and_head_names(self.base) if self.base is not as_trained else []
        if self._resized_layers:
            has_lora = any(".lora_" in key and self._may_gain_rows(key) for key in tensors)
            adapts_rows = config.trainable_token_indices or has_lora
            check_features({"resize_embeddings": vocab_size, "an adapter on the embeddings": bool(adapts_rows)})
            _train_embedding_and_head(self.base, config)
        add_trainable_tokens(self.base, config, trainable_tokens)
        self._gains_rows = bool(trainable_tokens)
        self.model: Any = self._attach(self.base, config)
        self._tensors = self._match_to_model(tensors)
        state = state_tensors(self.model)
        self._shapes = {name: (t if is_token_rows(name) else state[name]).shape for name, t in self._tensors.items()}
        lora.BaseChanges(names, frozenset(n for n in self._tensors if not state[n].requires_grad)).attach(self.model)

    def has_weight(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns a saved weight, padded if the vocabulary grew. Token rows that the file lacks are not added."""
        return pad_with_mean(self._tensors[name], self._shapes[name]).to(dtype, copy=True)

    def _may_gain_rows(self, key: str) -> bool:
        """Returns whether the model's weight for this key may have more rows than the saved tensor."""
        return self._gains_rows if is_token_rows(key) else _module_of(key) in self._resized_layers

    def _attach(self, base: Any, config: Any) -> Any:
        problem = f"peft cannot put {self._source} on this model"
        with translate_errors(problem, self._advice, ValueError, TypeError, RuntimeError):
            return lora.attach_adapter(base, config)

    def _convert_legacy_keys(self, config: Any, tensors: _Tensors, names: dict[str, str]) -> _Tensors:
        """Has peft convert an adapter from before transformers fused a model's experts or renamed its modules."""
        modules = dict(self.original.named_modules())
        is_renamed = any(name != original for name, original in names.items())
        if is_renamed or all(_module_of(key) in modules for key in tensors):
            return tensors
        from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

        model = self._attach(self.original, deepcopy(config))
        problem = f"peft cannot convert {self._source} for this model"
        with translate_errors(problem, _USE_ITS_BASE, ValueError, KeyError, RuntimeError):
            return dict(convert_peft_adapter_state_dict_for_transformers(model, model.active_peft_config, tensors))

    def _to_language_model_names(self, config: Any, tensors: _Tensors, names: dict[str, str]) -> tuple[Any, _Tensors]:
        """Returns the config and tensors of a vision-language model's adapter under the language model's names."""
        if not names or all(_module_of(key) in names for key in tensors):
            return config, tensors
        if changed := _keys_outside_model(tensors, names):
            raise FullpipeError(
                f"the adapter {self._source} changes {_module_of(changed[0])}, which is not in the language model; "
                "merge it first, with `fullpipe export --merge`."
            )
        text_names = {original: name for name, original in names.items()}
        known = {key: value for key, value in tensors.items() if _module_of(key) in text_names}
        renamed = {rename_key(key, text_names): value for key, value in known.items()}
        return rename_adapter_config(config, known, text_names), renamed

    def _match_to_model(self, tensors: _Tensors) -> _Tensors:
        """Returns the file's tensors under the model's weight names. Raises if any is missing, extra or misshapen."""
        state = state_with_aliases(self.model)
        names = {alias: name for name, (_, aliases) in state.items() for alias in aliases}
        # peft saves some weights under keys that are none of their names.
        by_alias = {alias: state[name][0] for alias, name in names.items()}
        name_of = {id(tensor): name for name, (tensor, _) in state.items()}
        saved = lora.import_peft().get_peft_model_state_dict(self.model, by_alias, save_embedding_layers=False)
        names |= {key: name_of[id(tensor)] for key, tensor in saved.items()}
        misfit = f"the adapter {self._source} does not fit this model"
        for key, tensor in tensors.items():
            if key not in names:
                raise FullpipeError(f"{misfit}, which has no {key}; {self._advice}")
            shape, first_dim = state[names[key]][0].shape, int(self._may_gain_rows(key))
            if tensor.shape[first_dim:] != shape[first_dim:]:
                raise FullpipeError(f"{misfit}: {key} is {list(tensor.shape)}, not {list(shape)}; {self._advice}")
        found = {names[key]: tensor for key, tensor in tensors.items()}
        for name in state:
            required = "default" in name.split(".") and lora.base_weight_name(name) not in self._new_head
            if required and name not in found and not self._may_gain_rows(name):
                raise FullpipeError(f"{misfit}: it lacks {name}; {self._advice}")
        return found


def _module_of(key: str) -> str:
    """Returns the name of the base model's module that an adapter key belongs to."""
    owner = key.partition(".lora_")[0] if ".lora_" in key else key.rpartition(".")[0]
    return ".".join(part for part in owner.removeprefix(PEFT_PREFIX).split(".") if part not in _PEFT_NAME_PARTS)


def _keys_outside_model(tensors: _Tensors, names: dict[str, str]) -> list[str]:
    """Returns the keys that change a module outside `names`. Training on text leaves a tower's lora_B at zero."""
    known = {*names, *names.values()}
    others = [key for key in tensors if _module_of(key) not in known and ".lora_A." not in key]
    return [key for key in others if ".lora_B." not in key or tensors[key].any()]


def _mmap_weights(path: Path) -> _Tensors:
    """Returns the file's tensors, memory-mapped so that a rank reads only those that it uses."""
    with translate_errors(f"cannot read {path}", "save or copy it again."):
        return dict(torch.load(path, "cpu", weights_only=True, mmap=True)) if path.suffix == ".bin" else load_file(path)


def _train_embedding_and_head(base: Any, config: Any) -> None:
    saved = config.modules_to_save or []
    new = [name for name in embedding_and_head_names(base) if not name.endswith(tuple(saved))]
    config.modules_to_save = [*saved, *new]
    if len(new) == 2:
        config.ensure_weight_tying = lora.can_tie_saved_copies(base)


def _drop_lm_head(config: Any, tensors: _Tensors, base: str) -> _Tensors:
    """Returns a language model adapter's tensors without the LM head's, and makes its config a classifier's."""
    head = embedding_and_head_names(build_meta_model(base))[-1]

    def without_head(names: Iterable[str]) -> list[str]:
        return [name for name in names if not matches_suffix(head, [name])]

    config.task_type, config.ensure_weight_tying = "SEQ_CLS", False
    config.modules_to_save = without_head(config.modules_to_save or ()) or None
    if config.target_modules and not isinstance(config.target_modules, str):
        config.target_modules = set(without_head(config.target_modules))
    if isinstance(rows := config.trainable_token_indices, dict):
        config.trainable_token_indices = {name: rows[name] for name in without_head(rows)} or None
    return {key: tensor for key, tensor in tensors.items() if _module_of(key) != head}


def _saved_num_labels(config: Any, tensors: _Tensors) -> int | None:
    """Returns a classifier adapter's number of labels, which its head's last layer shows, and otherwise None."""
    heads = [len(t) for key, t in tensors.items() if _module_of(key).partition(".")[0] in ("score", "classifier")]
    return min(heads) if heads and config.task_type == "SEQ_CLS" else None


def _saved_vocab_size(base: Any, config: Any, tensors: _Tensors) -> int:
    """Returns the adapter's vocabulary size, as far as its saved embedding or its trainable tokens show it."""
    embedding = embedding_and_head_names(base)[0]
    tables = [t for key, t in tensors.items() if _module_of(key) == embedding and ".lora_" not in key]
    return max([0, *map(len, tables), *(token + 1 for token in flatten_token_indices(config.trainable_token_indices))])


def _read_lora_config(path: Path, source: str) -> Any:
    """Returns the adapter's LoraConfig, or raises FullpipeError for one that cannot be loaded over a plain base."""
    fields = read_json(path)
    advice = "merge it into its base with peft's merge_and_unload()."
    if (kind := fields.get("peft_type")) != "LORA":
        raise FullpipeError(f"{source} is an adapter of type {kind}, not LoRA; {advice}")
    if (init := fields.get("init_lora_weights", True)) not in lora.BASE_PRESERVING_INITS:
        raise FullpipeError(f"{source} has init_lora_weights={init!r}, which changes the base's weights; {advice}")
    if fields.get("layer_replication"):
        raise FullpipeError(f"{source} repeats layers of its base with layer_replication; {advice}")
    if fields.get("megatron_config"):
        raise FullpipeError(f"{source} has a megatron_config, which would make peft import a module; {advice}")
    peft = lora.import_peft()
    rejection = translate_errors(f"peft rejects {path}", "mend that value.", ValueError, TypeError)
    with rejection, warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig.from_pretrained(str(path.parent))
    config.init_lora_weights, config.inference_mode = True, False
    return config
