"""A LoRA adapter that peft saved, over a base model that is not loaded. Each rank reads only its own part of both."""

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

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models.adapters.lora import (
    BASE_PRESERVING_INITS,
    BaseChanges,
    attach_adapter,
    base_weight_name,
    can_tie_saved_copies,
    import_peft,
)
from fullpipe.models.adapters.names import (
    PEFT_PREFIX,
    attach_towers,
    build_towers,
    rename_adapter_config,
    rename_key,
    vision_language_names,
)
from fullpipe.models.adapters.sources import AdapterSource
from fullpipe.models.adapters.targets import matches_suffix
from fullpipe.models.adapters.trainable_tokens import add_trainable_tokens, flatten_token_indices, is_token_rows
from fullpipe.models.classifiers import classifier_head_names, is_classifier_config
from fullpipe.models.loading.files import GENERATION_CONFIG_NAME, ModelFiles, read_json
from fullpipe.models.loading.resizing import pad_with_mean, resize_vocabulary
from fullpipe.models.loading.source import ADAPTER_CONFIG_NAME, build_meta_model, read_config, read_generation_config
from fullpipe.models.parts import embedding_and_head_names
from fullpipe.models.tensors import state_with_aliases
from fullpipe.unsupported import check_features

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PAD_TOKEN_KEY = (
    "pad_token_id"  # a classifier's, in the metadata of its adapter's weights, since peft's config has no room
)
_PEFT_NAME_PARTS = ("base_layer", "original_module", "token_adapter", "modules_to_save", "default")


class SavedAdapter:
    """`original` is the base as its source has it, `base` has the adapter's tokens too, and `model` its layers as well.

    Their weights are on the meta device. If `tokens` are more than the adapter has, it gains trainable copies of the
    embedding and the head, as a new one would. With `towers`, which is for merging, it may change a vision tower too.
    It gains the rows of `trainable_tokens` that it lacks. With `labels`, a language model's adapter becomes a
    classifier's: it loses what it had on the head over the vocabulary, and gains a new head.
    """

    def __init__(
        self,
        adapted: AdapterSource,
        tokens: int = 0,
        towers: bool = False,
        trainable_tokens: Sequence[int] = (),
        num_labels: int | None = None,
    ) -> None:
        self._source, files = adapted.adapter, ModelFiles(adapted.adapter)
        path = files.fetch(ADAPTER_CONFIG_NAME)
        weights = next(filter(None, map(files.fetch, ADAPTER_WEIGHTS)), None)
        if path is None or weights is None:
            raise FullpipeError(
                f"{files.name} has no {ADAPTER_WEIGHTS[0] if path else ADAPTER_CONFIG_NAME}; "
                "give a folder that `fullpipe train --lora-rank` or peft's save_pretrained wrote."
            )
        config, tensors = _read_lora_config(path, files.name), _mmap_weights(weights)
        own_labels = _saved_num_labels(config, tensors)
        self.original = build_meta_model(adapted.base, own_labels or num_labels)
        self._new_head: list[str] = []
        self._advice = "use the base model that it was trained on."
        if num_labels and not (own_labels or is_classifier_config(read_config(adapted.base))):
            self._new_head, tensors = classifier_head_names(self.original), _drop_lm_head(config, tensors, adapted.base)
            self._advice = (
                f"merge it first, with `fullpipe export {shlex.quote(adapted.adapter)} --merge --out merged`, "
                "and make the classifier from that folder."
            )
        if (
            weights.suffix != ".bin"
            and (padding := (safe_open(weights, "pt").metadata() or {}).get(PAD_TOKEN_KEY, "")).isdecimal()
        ):
            self.original.config.get_text_config().pad_token_id = int(padding)
        if generation := files.try_fetch(GENERATION_CONFIG_NAME):
            self.original.generation_config = read_generation_config(generation)
        names = vision_language_names(self.original, adapted.base)
        tensors = self._convert_legacy_keys(config, tensors, names)
        mounted = build_towers(adapted.base) if towers and names and _keys_outside_model(tensors, names) else {}
        names |= {name: name for name in attach_towers(self.original, mounted)}
        config, tensors = self._to_language_model_names(config, tensors, names)
        before = resize_vocabulary(self.original, _saved_vocab_size(self.original, config, tensors))
        self.base = resize_vocabulary(before, tokens)
        attach_towers(self.base, mounted)
        self._resized_layers = embedding_and_head_names(self.base) if self.base is not before else []
        if self._resized_layers:
            by_row = config.trainable_token_indices or any(".lora_" in k and self._may_gain_rows(k) for k in tensors)
            check_features({"resize_embeddings": tokens, "an adapter on the embeddings": bool(by_row)})
            _train_embedding_and_head(self.base, config)
        add_trainable_tokens(self.base, config, trainable_tokens)
        self._gains_rows = bool(trainable_tokens)
        self.model: Any = self._attach(self.base, config)
        self._tensors = self._match_to_model(tensors)
        state = state_with_aliases(self.model)
        self._shapes = {name: (t if is_token_rows(name) else state[name][0]).shape for name, t in self._tensors.items()}
        BaseChanges(names, frozenset(n for n in self._tensors if not state[n][0].requires_grad)).attach(self.model)

    def has_weight(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """Of trainable tokens' rows it gives those that were saved, which come before any that were gained."""
        return pad_with_mean(self._tensors[name], self._shapes[name]).to(dtype, copy=True)

    def _may_gain_rows(self, key: str) -> bool:
        return self._gains_rows if is_token_rows(key) else _module_of(key) in self._resized_layers

    def _attach(self, base: Any, config: Any) -> Any:
        try:
            return attach_adapter(base, config)
        except (ValueError, TypeError, RuntimeError) as error:
            raise FullpipeError(
                f"peft cannot put {self._source} on this model ({summarize_error(error)}); {self._advice}"
            ) from error

    def _convert_legacy_keys(self, config: Any, tensors: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
        """peft converts an adapter from before transformers fused a model's experts or renamed its modules."""
        modules = dict(self.original.named_modules())
        if all(_module_of(key) in modules for key in tensors) or any(ours != theirs for ours, theirs in names.items()):
            return tensors
        from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

        model = self._attach(self.original, deepcopy(config))
        try:
            return dict(convert_peft_adapter_state_dict_for_transformers(model, model.active_peft_config, tensors))
        except (ValueError, KeyError, RuntimeError) as error:
            raise FullpipeError(
                f"peft cannot convert {self._source} for this model ({summarize_error(error)}); "
                "use the base model that it was trained on."
            ) from error

    def _to_language_model_names(
        self, config: Any, tensors: dict[str, Tensor], names: dict[str, str]
    ) -> tuple[Any, dict[str, Tensor]]:
        """An adapter of a vision-language model may have the names of the whole, or those of its language model."""
        if not names or all(_module_of(key) in names for key in tensors):
            return config, tensors
        if changed := _keys_outside_model(tensors, names):
            raise FullpipeError(
                f"the adapter {self._source} changes {_module_of(changed[0])}, which is not in the language model; "
                "merge it first, with `fullpipe export --merge`."
            )
        ours = {theirs: name for name, theirs in names.items()}
        known = {key: value for key, value in tensors.items() if _module_of(key) in ours}
        return rename_adapter_config(config, known, ours), {
            rename_key(key, ours): value for key, value in known.items()
        }

    def _match_to_model(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The file's tensors under the model's names. Nothing may be missing or left over."""
        state = state_with_aliases(self.model)
        names = {alias: name for name, (_, aliases) in state.items() for alias in aliases} | _names_by_peft_key(
            self.model
        )
        misfit = f"the adapter {self._source} does not fit this model"
        advice = self._advice
        for key, tensor in tensors.items():
            if key not in names:
                raise FullpipeError(f"{misfit}, which has no {key}; {advice}")
            wanted = state[names[key]][0].shape
            if tensor.shape[self._may_gain_rows(key) :] != wanted[self._may_gain_rows(key) :]:
                raise FullpipeError(f"{misfit}: {key} is {list(tensor.shape)}, not {list(wanted)}; {advice}")
        found = {names[key]: tensor for key, tensor in tensors.items()}
        own = (name for name in state if "default" in name.split(".") and base_weight_name(name) not in self._new_head)
        if absent := [name for name in own if name not in found and not self._may_gain_rows(name)]:
            raise FullpipeError(f"{misfit}: it lacks {absent[0]}; {advice}")
        return found


def _module_of(key: str) -> str:
    """The base's module that a key of an adapter belongs to."""
    owner = key.partition(".lora_")[0] if ".lora_" in key else key.rpartition(".")[0]
    return ".".join(part for part in owner.removeprefix(PEFT_PREFIX).split(".") if part not in _PEFT_NAME_PARTS)


def _keys_outside_model(tensors: dict[str, Tensor], names: dict[str, str]) -> list[str]:
    """The keys that change something outside the model. Training on text leaves a tower's B matrices at zero."""
    known = {*names, *names.values()}
    others = [key for key in tensors if _module_of(key) not in known and ".lora_A." not in key]
    return [key for key in others if ".lora_B." not in key or tensors[key].any()]


def _mmap_weights(path: Path) -> dict[str, Tensor]:
    """The tensors are mapped, so a rank reads only those that it uses."""
    try:
        if path.suffix == ".bin":
            return dict(torch.load(path, "cpu", weights_only=True, mmap=True))
        return load_file(path)
    except Exception as error:  # safetensors and pickle each have their own kinds
        raise FullpipeError(f"cannot read {path} ({summarize_error(error)}); save or copy it again.") from error


def _train_embedding_and_head(base: Any, config: Any) -> None:
    saved = config.modules_to_save or []
    new = [name for name in embedding_and_head_names(base) if not name.endswith(tuple(saved))]
    config.modules_to_save = [*saved, *new]
    if len(new) == 2:
        config.ensure_weight_tying = can_tie_saved_copies(base)


def _drop_lm_head(config: Any, tensors: dict[str, Tensor], base: str) -> dict[str, Tensor]:
    """Take the head over the vocabulary out of a language model's adapter. The config is changed in place."""
    head = embedding_and_head_names(build_meta_model(base))[-1]

    def others(names: Iterable[str]) -> list[str]:
        return [name for name in names if not matches_suffix(head, [name])]

    config.task_type, config.ensure_weight_tying = "SEQ_CLS", False
    config.modules_to_save = others(config.modules_to_save or ()) or None
    if config.target_modules and not isinstance(config.target_modules, str):
        config.target_modules = set(others(config.target_modules))
    if isinstance(rows := config.trainable_token_indices, dict):
        config.trainable_token_indices = {name: rows[name] for name in others(rows)} or None
    return {key: tensor for key, tensor in tensors.items() if _module_of(key) != head}


def _saved_num_labels(config: Any, tensors: dict[str, Tensor]) -> int | None:
    """An adapter for classifying has the head, whose last layer has a row for each label."""
    heads = [len(t) for key, t in tensors.items() if _module_of(key).partition(".")[0] in ("score", "classifier")]
    return min(heads) if heads and config.task_type == "SEQ_CLS" else None


def _saved_vocab_size(base: Any, config: Any, tensors: dict[str, Tensor]) -> int:
    """How many tokens the adapter was trained with, as far as its embedding or its trainable tokens show."""
    embedding = embedding_and_head_names(base)[0]
    tables = [t for key, t in tensors.items() if _module_of(key) == embedding and ".lora_" not in key]
    return max([0, *map(len, tables), *(token + 1 for token in flatten_token_indices(config.trainable_token_indices))])


def _read_lora_config(path: Path, source: str) -> Any:
    fields = read_json(path)
    advice = "merge it into its base with peft's merge_and_unload()."
    if (kind := fields.get("peft_type")) != "LORA":
        raise FullpipeError(f"{source} is an adapter of type {kind}, not LoRA; {advice}")
    if (start := fields.get("init_lora_weights", True)) not in BASE_PRESERVING_INITS:
        raise FullpipeError(f"{source} has init_lora_weights={start!r}, which changes the base's weights; {advice}")
    if fields.get("layer_replication"):
        raise FullpipeError(f"{source} repeats layers of its base with layer_replication; {advice}")
    if fields.get("megatron_config"):
        raise FullpipeError(f"{source} has a megatron_config, which would make peft import a module; {advice}")
    peft = import_peft()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = peft.LoraConfig.from_pretrained(str(path.parent))
    except (ValueError, TypeError) as error:
        raise FullpipeError(f"peft rejects {path} ({summarize_error(error)}); mend that value.") from error
    config.init_lora_weights, config.inference_mode = True, False
    return config


def _names_by_peft_key(model: Any) -> dict[str, str]:
    """The weight that peft saves under each key."""
    state = state_with_aliases(model)
    names = {id(tensor): name for name, (tensor, _) in state.items()}
    tensors = {alias: tensor for tensor, aliases in state.values() for alias in aliases}
    saved = import_peft().get_peft_model_state_dict(model, tensors, save_embedding_layers=False)
    return {key: names[id(tensor)] for key, tensor in saved.items()}
