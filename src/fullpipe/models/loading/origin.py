"""Where a model's weights come from: an object, a checkpoint, or the model's own initialisation."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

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
from fullpipe.options import PLAIN_LORA, LoraSettings
from fullpipe.progress import progress
from fullpipe.unsupported import check_features

ModelLike = str | os.PathLike[str] | PreTrainedConfig | nn.Module | AdapterSource


class WeightSource:
    """`model` is the whole model with its adapter, if any. Its weights may be on the meta device; `read` gives them."""

    def __init__(
        self,
        source: ModelLike,
        lora_rank: int | None,
        seed: int,
        tokens: int | None = None,
        labels: int | None = None,
        settings: LoraSettings = PLAIN_LORA,
        trainable_tokens: Sequence[int] = (),
    ) -> None:
        """The model gets embeddings for at least `tokens`. With `labels` it is a classifier."""
        if tokens is not None and (isinstance(tokens, bool) or not isinstance(tokens, int) or tokens < 1):
            raise FullpipeError(f"resize_embeddings={tokens!r} is not a number of tokens; pass len(tokenizer).")
        given: Any = as_adapter_source(source)
        self._saved_adapter = None
        if isinstance(given, AdapterSource):
            self._saved_adapter = SavedAdapter(given, tokens or 0, trainable_tokens=trainable_tokens, labels=labels)
        self._source, self._seed = given.base if self._saved_adapter else given, seed
        self._from_scratch = not isinstance(source, nn.Module) and is_config_only(self._source)
        self._base: Any
        if self._saved_adapter:
            self._base, model = self._saved_adapter.original, self._saved_adapter.model
        else:
            self._base = model = source if isinstance(source, nn.Module) else build_meta_model(given, labels)
        if labels is not None:
            if not is_classifier(model):
                raise FullpipeError(
                    f"num_labels={labels} cannot give a new head to a model object; "
                    "pass the name or folder of the model or of its adapter."
                )
            check_num_labels(model.config, labels)
        read = not isinstance(source, nn.Module)
        self.quantization_config = get_4bit_config(
            read_config(self._source) if read else getattr(source, "config", None)
        )
        if self.quantization_config and not read:
            raise FullpipeError(
                "this model object already has bitsandbytes' layers, which hold the whole model on one device; "
                "pass its name or folder, or that of its adapter."
            )
        new_head = read and is_classifier(model) and not is_classifier_config(read_config(self._source))
        self._new_head = frozenset(classifier_head_names(self._base) if new_head else ())
        self.model: Any = model
        if tokens and get_vocab_size(model) < tokens:
            is_object = isinstance(source, nn.Module)
            check_features({"resize_embeddings": tokens, "a model object with fewer tokens": is_object})
            self.model = resize_vocabulary(model, tokens)
        self._adapted = self._saved_adapter is not None
        is_new = lora_rank is not None and not hasattr(model, "peft_config")
        check_features({"a LoRA setting": settings.given, "no new adapter": not is_new})
        if hasattr(model, "peft_config"):
            rank = getattr(next(iter(model.peft_config.values())), "r", "none")
            check_features({"lora_rank": lora_rank, "an adapter of another rank": rank != lora_rank and rank})
        elif lora_rank is not None:
            new_tokens = range(get_vocab_size(model), tokens or 0)
            self.model = lora.add_adapter(self.model, lora_rank, seed, new_tokens, settings, trainable_tokens)
            self._adapted = True
        if trainable_tokens and not self._adapted:
            check_tokens_are_trained(self.model, trainable_tokens)
        self._state = state_tensors(self.model)
        self._unread: dict[str, int] = {}  # the size of each weight that `loading` waits for, by its stored name
        self._values_read = 0
        self._report_progress: Callable[[float], None] | None = None
        if lora.is_peft(self.model):
            lora.check_adapter(self.model)
        if self._adapted and isinstance(self._source, str | os.PathLike):
            self._record_base(absolute_source(self._source))

    def read(self, dtypes: Mapping[str, torch.dtype], windows: Windows = NO_WINDOWS) -> dict[str, Tensor]:
        """These weights, named as in `state_names`. Those from a checkpoint are read straight into the given types."""
        check_features({"lora_rank": self._adapted, "a model without weights": self._from_scratch})
        if isinstance(self._source, nn.Module):
            return {name: copy_window(self._get_materialized(name), windows.get(name)) for name in dtypes}
        values, larger = {}, self._resized_names()
        # A trainable copy is read apart from its original, so that they share no memory.
        alike: dict[tuple[torch.dtype, bool], dict[str, str]] = {}
        for name, dtype in dtypes.items():
            if is_token_rows(name):
                values[name] = copy_window(self._read_trainable_rows(name, dtype), windows.get(name))
            elif self._saved_adapter and self._saved_adapter.has_weight(name):
                values[name] = copy_window(self._saved_adapter.read(name, dtype), windows.get(name))
            elif (stored := self._base_name(name)) is None:
                values[name] = copy_window(
                    lora.init_lora_weight(name, self._state[name], self._seed), windows.get(name)
                )
            elif name in larger:  # the mean needs all the rows
                whole = pad_with_mean(self._load([stored], torch.float32)[stored], self._state[name].shape)
                values[name] = copy_window(whole, windows.get(name)).to(dtype)
            else:
                kind = dtype if dtype.is_floating_point else torch.float32, ".modules_to_save." in name
                alike.setdefault(kind, {})[name] = stored
        for (dtype, _), names in alike.items():
            slices = {stored: windows[name] for name, stored in names.items() if name in windows}
            loaded = self._load(list(names.values()), dtype, slices)
            values |= {name: loaded[stored] for name, stored in names.items()}
        return values

    @contextmanager
    def loading_progress(self, names: Iterable[str]) -> Iterator[None]:
        """Within this, the share of these weights that has been read is shown."""
        self._unread = {stored: self._state[name].numel() for name in names if (stored := self._base_name(name))}
        with progress("loading the weights", sum(self._unread.values())) as self._report_progress:
            yield

    def read_token_rows(self, name: str, tokens: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Some tokens' rows of the embedding or the head."""
        return read_rows(lambda window: self.read({name: dtype}, {name: window})[name], tokens).to(dtype)

    def _read_trainable_rows(self, name: str, dtype: torch.dtype) -> Tensor:
        """An adapter's trainable rows. Those that it has not saved start as the frozen ones."""
        frozen, tokens = frozen_weight_and_tokens(self.model, name)
        frozen = next(first for first, (_, names) in state_with_aliases(self.model).items() if frozen in names)
        parts = (
            [self._saved_adapter.read(name, dtype)]
            if self._saved_adapter and self._saved_adapter.has_weight(name)
            else []
        )
        if gained := tokens[sum(map(len, parts)) :]:
            parts.append(self.read_token_rows(frozen, gained, dtype))
        return torch.cat(parts)

    def quantized_names(self) -> frozenset[str]:
        """The weights to hold in 4 bits.

        Those that an adapter trains or brings with it stay whole, and so do those that a 4-bit checkpoint stores whole.
        """
        base, changed = self._base, BaseChanges.of(self.model).weights
        if lora.is_peft(base):  # an object, whose layers are wrapped
            base = build_meta_model(base.get_base_model().config)
        stored = find_4bit_weights(self._source, base) if self.quantization_config and not self._from_scratch else None
        wanted, adapted = (
            choose_quantized_weights(base, self.quantization_config or {}, stored),
            lora.is_peft(self.model),
        )
        names = frozenset(
            name
            for name, weight in self._state.items()
            if (lora.base_weight_name(name) if adapted else name) in wanted
            and not (adapted and weight.requires_grad)
            and not (
                name in changed
                or ".modules_to_save." in name
                or (self._saved_adapter and self._saved_adapter.has_weight(name))
            )
        )
        check_adapters_on_quantized(self.model, names)
        return names

    def read_quantized(
        self, dtypes: Mapping[str, torch.dtype], device: torch.device
    ) -> Iterator[tuple[str, QuantizedMatrix]]:
        """These weights in 4 bits. One at a time is held whole, in the given type, unless it is stored in 4 bits."""
        loaders: dict[torch.dtype, TensorLoader] = {}
        for name, dtype in dtypes.items():
            if isinstance(self._source, nn.Module) or self._from_scratch:
                weight = self.read({name: dtype})[name].to(dtype)
            else:
                if dtype not in loaders:
                    loaders[dtype] = TensorLoader(self._source, self._base, dtype, four_bits=True)
                stored = self._base_name(name) or name
                self._report_read(stored)
                if matrix := loaders[dtype].load_4bit(stored):
                    yield name, matrix.to(device)
                    continue
                if self.quantization_config:  # its list of tensors was out of reach when the layout was settled
                    raise FullpipeError(f"{self._source} could not be read in full; check the connection and retry.")
                weight = loaders[dtype].load([stored])[stored]
            transposed = isinstance(self.model.get_submodule(name.removesuffix(".weight")), Conv1D)
            yield name, QuantizedMatrix.quantize(weight.t() if transposed else weight, device)
            del weight

    def _load(self, names: list[str], dtype: torch.dtype, windows: Windows = NO_WINDOWS) -> dict[str, Tensor]:
        if self._from_scratch:
            return initial_tensors(self._base, names, self._seed, windows)
        new = [name for name in names if name in self._new_head]
        made = initial_tensors(self._base, new, self._seed, windows) if new else {}
        stored = [name for name in names if name not in made]
        if not stored:
            return made
        return made | TensorLoader(self._source, self._base, dtype, windows, four_bits=True).load(
            stored, self._report_read
        )

    def _report_read(self, stored: str) -> None:
        self._values_read += self._unread.pop(stored, 0)
        if self._report_progress:
            self._report_progress(self._values_read)

    def _base_name(self, name: str) -> str | None:
        return lora.base_weight_name(name) if self._adapted else name

    def _resized_names(self) -> set[str]:
        """The weights that have more rows than in the source."""
        before = self._base.state_dict()
        names = {name: stored for name in self._state if (stored := self._base_name(name)) in before}
        return {name for name, stored in names.items() if before[stored].shape != self._state[name].shape}

    def _record_base(self, source: str) -> None:
        config = self.model.active_peft_config
        config.base_model_name_or_path, config.revision = str(source), commit_of(source)
        names = {} if self._from_scratch else vision_language_names(self._base, source)
        # A layer of which the adapter has a copy is never used.
        larger = {n for n in self._resized_names() if ".original_module." not in n and not self._state[n].requires_grad}
        BaseChanges(names, BaseChanges.of(self.model).weights | larger).attach(self.model)

    def _get_materialized(self, name: str) -> Tensor:
        if self._state[name].is_meta:
            raise FullpipeError(
                f"the weight {name} is on the meta device; pass the model's name, folder or config instead."
            )
        return self._state[name]
