"""Loads chosen entries of a model's state dict, and nothing else, from a hub name or a folder."""

from collections.abc import Callable, Collection, Iterable
from itertools import chain

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models import compat
from fullpipe.models.loading.files import PICKLED_WEIGHTS_NAMES, SAFETENSORS_NAMES, ModelFiles, NameOrFolder
from fullpipe.models.loading.shards import SafetensorsCheckpoint, StoredTensor
from fullpipe.models.loading.window import NO_WINDOWS, Windows, copy_window, window_shape
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.models.quantized.stored import StoredQuantizedTensor, is_4bit_key, read_4bit_matrix


def has_weights(name_or_folder: NameOrFolder) -> bool:
    """Returns whether the source holds weights and not only a config. Downloads nothing.

    Formats that `TensorLoader` refuses count too, so that no caller mistakes them for a wish to train from scratch.
    """
    files = ModelFiles(name_or_folder)
    if files.first_existing((*SAFETENSORS_NAMES, *PICKLED_WEIGHTS_NAMES)):
        return True
    patterns = ("*.safetensors", "*.bin", "*.gguf", "*.pth", "*.pt", "*.ckpt", "*.h5", "*.msgpack", "*.onnx")
    return files.folder is not None and any(chain.from_iterable(map(files.folder.glob, patterns)))


def tied_names(model: PreTrainedModel) -> dict[str, list[str]]:
    """Returns, for each key of the state dict, all the keys that name the same weight, itself included."""
    state = model.state_dict(keep_vars=True)
    ties = compat.declared_ties(model)
    groups: dict[int, list[str]] = {}
    owner = {name: id(state.get(ties.get(name, name), tensor)) for name, tensor in state.items()}
    for name in state:
        groups.setdefault(owner[name], []).append(name)
    return {name: groups[owner[name]] for name in state}


class TensorLoader:
    """A reader of single weights from a safetensors checkpoint, converted to the layout that `model` has.

    `model` gives names, shapes and ties, and is not modified. Floats are returned in `dtype`, and bitsandbytes' 4-bit
    weights are dequantized. Of a weight in `windows` only that slice is kept, and unless the weight needs a conversion
    only that slice is read.
    """

    def __init__(
        self,
        name_or_folder: NameOrFolder,
        model: PreTrainedModel,
        dtype: torch.dtype = torch.float32,
        windows: Windows = NO_WINDOWS,
    ) -> None:
        files = ModelFiles(name_or_folder)
        if getattr(model.config, "quantization_config", None):
            raise _quantized_error(files.name)
        self.source = files.name
        self.model, self.dtype = model, dtype
        self.shards = SafetensorsCheckpoint(files)
        self.state: dict[str, Tensor] = model.state_dict()
        self.conversions = compat.plan_conversions(model, self.state, self.shards)
        self.tied = tied_names(model)
        self.windows = {alias: window for name, window in windows.items() for alias in self.tied.get(name, ())}

    def load(self, names: Collection[str], on_read: Callable[[str], None] | None = None) -> dict[str, Tensor]:
        """Returns contiguous CPU tensors for these keys, shared if tied, and calls `on_read` with each name read."""
        if unknown := [name for name in names if name not in self.tied]:
            raise FullpipeError(f"{self.source} has no weight called {unknown[0]}; use the keys of its state_dict().")
        stored = {name: [alias for alias in self.tied[name] if alias in self.conversions] for name in names}
        absent = [name for name in names if not stored[name]]
        loaded = self._default_buffers(absent) if absent else {}
        wanted = dict.fromkeys(aliases[0] for aliases in stored.values() if aliases)
        # Conversions need scratch memory, so they go first and largest first, while little else is held.
        for name in sorted(wanted, key=lambda n: (self.conversions[n].converter is None, -self.state[n].numel())):
            if name not in loaded:
                loaded |= self._read(self.conversions[name], wanted)
            for alias in self.tied[name]:
                if alias != name and alias in self.conversions:
                    self._check_tie(name, loaded[name], alias)
                if on_read:
                    on_read(alias)
        return {name: loaded[stored[name][0] if stored[name] else name] for name in names}

    def load_4bit(self, name: str) -> QuantizedMatrix | None:
        """Returns a linear layer's weight as it is stored in 4 bits, or None if it is stored in any other way."""
        conversion = self.conversions.get(name)
        if not conversion or conversion.converter or not is_4bit_key(self.shards, conversion.keys[0]):
            return None
        stored = self._dequantized(conversion.keys[0], name)
        self._check_shape(name, stored.shape)
        return stored.matrix

    def _dequantized(self, key: str, name: str) -> StoredQuantizedTensor:
        layer = self.model.get_submodule(name.rpartition(".")[0])
        return StoredQuantizedTensor(read_4bit_matrix(self.shards, key), isinstance(layer, Conv1D))

    def _default_buffers(self, absent: list[str]) -> dict[str, Tensor]:
        """Returns the model's own values for buffers that checkpoints may omit. Any other absent name is an error."""
        buffers = {name for name, buffer in self.model.named_buffers(remove_duplicate=False) if not buffer.is_meta}
        if missing := [name for name in absent if name not in buffers or not compat.may_be_absent(self.model, name)]:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise self._mismatch_error(f"lack {missing[0]}{others}")
        values = {name: copy_window(self.state[name], self.windows.get(name)) for name in absent}
        return {name: value.to("cpu", self._dtype_of(name), copy=True).contiguous() for name, value in values.items()}

    def _read(self, conversion: compat.Conversion, wanted: Collection[str]) -> dict[str, Tensor]:
        """Reads one conversion's checkpoint tensors, and returns those of its target weights that are `wanted`."""
        name = conversion.targets[0]
        if conversion.converter is None:
            stored = self._stored(conversion.keys[0], name)
            self._check_shape(name, stored.shape)
            return {name: stored.read(self._dtype_of(name), self.windows.get(name))}
        if conversion.stacks_experts:
            return {name: self._read_stacked_experts(conversion)}
        sources = [(pattern, key) for pattern, keys in conversion.sources.items() for key in keys]
        converted = self._convert(conversion, sources)
        tensors = {}
        for target in conversion.targets:
            if target in wanted:
                tensor = converted[target]
                self._check_shape(target, tensor.shape)
                tensor = copy_window(tensor, self.windows.get(target))
                owns_memory = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
                tensors[target] = tensor if owns_memory else tensor.clone(memory_format=torch.contiguous_format)
        return tensors

    def _read_stacked_experts(self, conversion: compat.Conversion) -> Tensor:
        """Fuses experts one at a time. Fused all at once, the largest tensor of a block would be held twice."""
        name = conversion.targets[0]
        shape, window = self.state[name].shape, self.windows.get(name)
        tensor = torch.empty(window_shape(shape, window), dtype=self._dtype_of(name), device="cpu")
        for pattern, keys in conversion.sources.items():
            if len(keys) != shape[0]:
                raise self._mismatch_error(f"hold {len(keys)} of {pattern} where {name} needs {shape[0]}")
        rows = list(zip(*conversion.sources.values(), strict=True))
        if window is not None and window[0] % len(shape) == 0:
            rows, window = rows[window[1] : window[1] + window[2]], None
        for row, keys_of_row in enumerate(rows):
            part = self._convert(conversion, zip(conversion.sources, keys_of_row, strict=True))[name]
            self._check_shape(name, (shape[0], *part.shape[1:]))
            tensor[row] = copy_window(part, window)[0]
            del part
        return tensor

    def _convert(self, conversion: compat.Conversion, sources: Iterable[tuple[str, str]]) -> dict[str, Tensor]:
        """Reads the checkpoint tensors that these (pattern, key) pairs name, and applies the conversion to them."""
        name = conversion.targets[0]
        tensors = ((pattern, self._stored(key, name).read(self._dtype_of(name))) for pattern, key in sources)
        try:
            return conversion.apply(self.model, tensors)
        except FullpipeError:
            raise
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            raise self._mismatch_error(f"do not convert to {name} ({summarize_error(error)})") from error

    def _stored(self, key: str, name: str) -> StoredTensor | StoredQuantizedTensor:
        """Returns a handle on the checkpoint tensor `key`, which holds the model's weight `name` or a part of it."""
        if is_4bit_key(self.shards, key):
            return self._dequantized(key, name)
        stored = self.shards[key]
        packed = stored.dtype in (torch.int8, torch.uint8, torch.int32) and self.state[name].is_floating_point()
        if stored.dtype is None or packed:
            raise _quantized_error(self.source)
        return stored

    def _dtype_of(self, name: str) -> torch.dtype:
        return self.dtype if self.state[name].is_floating_point() else self.state[name].dtype

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != self.state[name].shape:
            raise FullpipeError(
                f"{name} is {list(shape)} in the weights of {self.source} but {list(self.state[name].shape)} "
                "by its config; check that config.json belongs to them."
            )

    def _mismatch_error(self, problem: str) -> FullpipeError:
        return FullpipeError(f"the weights of {self.source} {problem}; check that config.json belongs to them.")

    def _check_tie(self, name: str, tensor: Tensor, alias: str) -> None:
        """Raises FullpipeError if the checkpoint stores other values under `alias` than under `name`, its tied twin."""
        conversion = self.conversions[alias]
        if conversion.converter is None:
            stored = self._stored(conversion.keys[0], alias)
            equal = stored.shape == self.state[name].shape and stored.equals(tensor, self.windows.get(name))
        else:
            equal = torch.equal(self._read(conversion, [alias])[alias], tensor)
        if not equal:
            raise FullpipeError(
                f"the config of {self.source} ties {alias} to {name}, but its weights hold different values for them; "
                'set "tie_word_embeddings": false in config.json.'
            )


def _quantized_error(source: str) -> FullpipeError:
    return FullpipeError(f"{source} is quantized, but not in bitsandbytes' 4 bits; use its fp32, bf16 or fp16 release.")
