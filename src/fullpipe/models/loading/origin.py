"""Reads a model's weights from a model object, a checkpoint, a saved adapter, or the model's own initialisation."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from fullpipe.config import AdapterConfig, PipelineConfig
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters import lora
from fullpipe.models.adapters.lora import BaseChanges
from fullpipe.models.adapters.names import vision_language_names
from fullpipe.models.adapters.saved import SavedAdapter
from fullpipe.models.adapters.sources import AdapterSource, absolute_source, as_adapter_source
from fullpipe.models.adapters.trainable_tokens import check_tokens_are_trained, frozen_weight_and_tokens, is_token_rows
from fullpipe.models.classifiers import check_num_labels, classifier_head_names, is_classifier, is_classifier_config
from fullpipe.models.loading.files import commit_of
from fullpipe.models.loading.initial import initial_tensors
from fullpipe.models.loading.resizing import pad_with_mean, resize_vocabulary
from fullpipe.models.loading.source import build_meta_model, is_config_only, read_config
from fullpipe.models.loading.tensors import TensorLoader
from fullpipe.models.loading.window import NO_WINDOWS, Windows, copy_window, read_rows
from fullpipe.models.parts import get_vocab_size
from fullpipe.models.quantized.layers import check_adapters_on_quantized, choose_quantized_weights
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.models.quantized.stored import find_4bit_weights, get_4bit_config
from fullpipe.models.tensors import state_tensors, state_with_aliases
from fullpipe.progress import progress
from fullpipe.unsupported import check_features

ModelLike = str | os.PathLike[str] | PreTrainedConfig | nn.Module | AdapterSource


class WeightSource:
    """A model built as the config asks, together with the means to read each of its weights.

    `model` is the whole model, with its resized embeddings, classifier head and adapter, if any. Its parameters may be
    on the meta device; `read` returns their values.
    """

    def __init__(self, source: ModelLike, config: PipelineConfig = PipelineConfig()) -> None:  # noqa: B008
        vocab_size, num_labels = config.model.resize_embeddings, config.model.num_labels
        if vocab_size is not None and (type(vocab_size) is not int or vocab_size < 1):
            raise FullpipeError(f"resize_embeddings={vocab_size!r} is not a number of tokens; pass len(tokenizer).")
        is_object = isinstance(source, nn.Module)
        self._seed = config.training.seed
        self._source: Any = as_adapter_source(source)
        self._saved = None
        self._base: Any  # the model as its source has it, before resizing and any new or saved adapter
        if isinstance(self._source, AdapterSource):
            rows = config.lora.trainable_tokens or ()
            self._saved = SavedAdapter(self._source, vocab_size or 0, trainable_tokens=rows, num_labels=num_labels)
            self._source = self._source.base
            self._base, model = self._saved.original, self._saved.model
        else:
            self._base = model = source if is_object else build_meta_model(self._source, num_labels)
        self._from_scratch = not is_object and is_config_only(self._source)

        if num_labels is not None:
            if not is_classifier(model):
                raise FullpipeError(
                    f"num_labels={num_labels} cannot give a new head to a model object; "
                    "pass the name or folder of the model or of its adapter."
                )
            check_num_labels(model.config, num_labels)
        source_config: Any = getattr(source, "config", None) if is_object else read_config(self._source)
        self.quantization_config = get_4bit_config(source_config)
        if self.quantization_config and is_object:
            raise FullpipeError(
                "this model object already has bitsandbytes' layers, which hold the whole model on one device; "
                "pass its name or folder, or that of its adapter."
            )
        has_new_head = not is_object and is_classifier(model) and not is_classifier_config(source_config)
        self._new_head = frozenset(classifier_head_names(self._base) if has_new_head else ())

        self.model: Any = model
        new_tokens = range(get_vocab_size(model), vocab_size) if vocab_size else range(0)
        if new_tokens:
            check_features({"resize_embeddings": vocab_size, "a model object with fewer tokens": is_object})
            self.model = resize_vocabulary(model, new_tokens.stop)
        self._adapted = self._saved is not None  # whether fullpipe, and not the user, wrapped the model with peft
        self._apply_lora(config.lora, new_tokens)
        self._state = state_tensors(self.model)
        if self._adapted and isinstance(self._source, str | os.PathLike):
            self._record_base(absolute_source(self._source))

        self._unread: dict[str, int] = {}  # the size of each weight that `loading_progress` waits for, by stored name
        self._values_read = 0
        self._report_progress: Callable[[float], None] = lambda done: None

    def _apply_lora(self, settings: AdapterConfig, new_tokens: range) -> None:
        """Adds a new adapter if one is asked for, or checks the options against the adapter that the model has."""
        rank, has_adapter = settings.lora_rank, hasattr(self.model, "peft_config")
        check_features({"a LoRA setting": settings.first_lora_setting, "no new adapter": rank is None or has_adapter})
        if has_adapter:
            own_rank = getattr(next(iter(self.model.peft_config.values())), "r", "none")
            check_features({"lora_rank": rank, "an adapter of another rank": own_rank != rank and own_rank})
        elif rank is not None:
            self.model = lora.add_adapter(self.model, rank, self._seed, new_tokens, settings)
            self._adapted = True
        if settings.trainable_tokens and not self._adapted:
            check_tokens_are_trained(self.model, settings.trainable_tokens)
        if lora.is_peft(self.model):
            lora.check_adapter(self.model)

    def read(self, dtypes: Mapping[str, torch.dtype], windows: Windows = NO_WINDOWS) -> dict[str, Tensor]:
        """Returns the weights that `dtypes` names. Those from a checkpoint are read straight into these dtypes."""
        check_features({"lora_rank": self._adapted, "a model without weights": self._from_scratch})
        if isinstance(self._source, nn.Module):
            if on_meta := [name for name in dtypes if self._state[name].is_meta]:
                raise FullpipeError(
                    f"the weight {on_meta[0]} is on the meta device; pass the model's name, folder or config instead."
                )
            return {name: copy_window(self._state[name], windows.get(name)) for name in dtypes}
        values, resized = {}, self._resized_names()
        # A modules_to_save copy is read apart from its original, so that they share no memory.
        groups: dict[tuple[torch.dtype, bool], dict[str, str]] = {}
        for name, dtype in dtypes.items():
            window = windows.get(name)
            if is_token_rows(name):
                values[name] = copy_window(self._read_trainable_rows(name, dtype), window)
            elif self._saved and self._saved.has_weight(name):
                values[name] = copy_window(self._saved.read(name, dtype), window)
            elif (stored := self._base_name(name)) is None:
                values[name] = copy_window(lora.init_lora_weight(name, self._state[name], self._seed), window)
            elif name in resized:  # the mean needs all the rows
                whole = pad_with_mean(self._load([stored], torch.float32)[stored], self._state[name].shape)
                values[name] = copy_window(whole, window).to(dtype)
            else:
                group = dtype if dtype.is_floating_point else torch.float32, ".modules_to_save." in name
                groups.setdefault(group, {})[name] = stored
        for (dtype, _), names in groups.items():
            stored_windows = {stored: windows[name] for name, stored in names.items() if name in windows}
            loaded = self._load(list(names.values()), dtype, stored_windows)
            values |= {name: loaded[stored] for name, stored in names.items()}
        return values

    @contextmanager
    def loading_progress(self, names: Iterable[str]) -> Iterator[None]:
        """Shows, within this context, how much of the named weights has been read."""
        self._unread = {stored: self._state[name].numel() for name in names if (stored := self._base_name(name))}
        with progress("loading the weights", sum(self._unread.values())) as self._report_progress:
            yield

    def read_token_rows(self, name: str, tokens: Sequence[int], dtype: torch.dtype) -> Tensor:
        return read_rows(lambda window: self.read({name: dtype}, {name: window})[name], tokens).to(dtype)

    def _read_trainable_rows(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns an adapter's trainable token rows. Rows that it has not saved start as copies of the frozen ones."""
        frozen, tokens = frozen_weight_and_tokens(self.model, name)
        frozen = next(first for first, (_, names) in state_with_aliases(self.model).items() if frozen in names)
        parts = [self._saved.read(name, dtype)] if self._saved and self._saved.has_weight(name) else []
        if unsaved := tokens[sum(map(len, parts)) :]:
            parts.append(self.read_token_rows(frozen, unsaved, dtype))
        return torch.cat(parts)

    def quantized_names(self) -> frozenset[str]:
        """Returns the names of the weights to hold in 4 bits.

        Weights that an adapter trains or stores are left out, and so are those that a 4-bit checkpoint has unquantized.
        """
        base, changed = self._base, BaseChanges.from_model(self.model).weights
        if lora.is_peft(base):  # a model object, whose layers peft has already wrapped
            base = build_meta_model(base.get_base_model().config)
        stored = find_4bit_weights(self._source, base) if self.quantization_config and not self._from_scratch else None
        chosen = choose_quantized_weights(base, self.quantization_config or {}, stored)
        adapted = lora.is_peft(self.model)
        names = frozenset(
            name
            for name, weight in self._state.items()
            if (lora.base_weight_name(name) if adapted else name) in chosen
            and not (adapted and weight.requires_grad)
            and not (name in changed or ".modules_to_save." in name or (self._saved and self._saved.has_weight(name)))
        )
        check_adapters_on_quantized(self.model, names)
        return names

    def read_quantized(
        self, dtypes: Mapping[str, torch.dtype], device: torch.device
    ) -> Iterator[tuple[str, QuantizedMatrix]]:
        """Yields each named weight as a 4-bit matrix. At most one weight at a time is held unquantized."""
        loader = cache(lambda dtype: TensorLoader(self._source, self._base, dtype))
        for name, dtype in dtypes.items():
            if isinstance(self._source, nn.Module) or self._from_scratch:
                weight = self.read({name: dtype})[name].to(dtype)
            else:
                stored = self._base_name(name) or name
                self._report_read(stored)
                if matrix := loader(dtype).load_4bit(stored):
                    yield name, matrix.to(device)
                    continue
                if self.quantization_config:  # its keys could not be listed when the weights to quantize were chosen
                    raise FullpipeError(f"{self._source} could not be read in full; check the connection and retry.")
                weight = loader(dtype).load([stored])[stored]
            transposed = isinstance(self.model.get_submodule(name.removesuffix(".weight")), Conv1D)
            yield name, QuantizedMatrix.quantize(weight.t() if transposed else weight, device)
            del weight

    def _load(self, names: list[str], dtype: torch.dtype, windows: Windows = NO_WINDOWS) -> dict[str, Tensor]:
        """Reads weights of the base model from its checkpoint, and initialises those that no checkpoint has."""
        new = [name for name in names if self._from_scratch or name in self._new_head]
        values = initial_tensors(self._base, new, self._seed, windows) if new else {}
        if stored := [name for name in names if name not in values]:
            values |= TensorLoader(self._source, self._base, dtype, windows).load(stored, self._report_read)
        return values

    def _report_read(self, stored: str) -> None:
        self._values_read += self._unread.pop(stored, 0)
        self._report_progress(self._values_read)

    def _base_name(self, name: str) -> str | None:
        """Returns a weight's name in the base model, or None for one of the adapter's own weights."""
        return lora.base_weight_name(name) if self._adapted else name

    def _resized_names(self) -> set[str]:
        """Returns the names of the weights that have more rows than in the source."""
        before = self._base.state_dict()
        names = {name: stored for name in self._state if (stored := self._base_name(name)) in before}
        return {name for name, stored in names.items() if before[stored].shape != self._state[name].shape}

    def _record_base(self, source: str) -> None:
        """Records the base's name and commit, and its renamed and resized weights, which saving the adapter needs."""
        config = self.model.active_peft_config
        config.base_model_name_or_path, config.revision = str(source), commit_of(source)
        names = {} if self._from_scratch else vision_language_names(self._base, source)
        # The original of a modules_to_save layer is never used.
        grown = {n for n in self._resized_names() if ".original_module." not in n and not self._state[n].requires_grad}
        BaseChanges(names, BaseChanges.from_model(self.model).weights | grown).attach(self.model)
