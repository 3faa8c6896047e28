"""A model's weights under the keys, and in the types, that they have in the checkpoint that they were read from."""

from collections.abc import Collection, Iterable, Iterator

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from fullpipe.checkpoint.pretrained.casting import DtypeCaster
from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.classifiers import classifier_head_names, is_classifier
from fullpipe.models.loading.files import ModelFiles
from fullpipe.models.loading.shards import SafetensorsCheckpoint
from fullpipe.models.loading.source import read_config
from fullpipe.models.loading.tensors import tied_names
from fullpipe.models.quantized.stored import is_4bit_key, read_4bit_matrix


class SourceWeights:
    """Built for the `names` that this rank writes and, with `rest`, for the tensors that no rank holds.

    Only the files that hold those are fetched, and all before anything is written. What the source stores in 4 bits is
    written whole, in the type that its config names.
    """

    def __init__(
        self, source: str, model: PreTrainedModel, saved: Collection[str], names: Collection[str], rest: bool
    ) -> None:
        self._model, self._tied = model, tied_names(model)
        self._shards = SafetensorsCheckpoint(ModelFiles(source))
        self._conversions = compat.plan_conversions(model, model.state_dict(), self._shards)
        self._saved, self._buffers = saved, {name for name, _ in model.named_buffers(remove_duplicate=False)}
        head = set(map(id, getattr(model.get_output_embeddings(), "parameters", tuple)()))  # it may have been untied
        new = [name for name in classifier_head_names(model) if not self._aliases(name)] if is_classifier(model) else []
        for name, weight in model.named_parameters():
            if id(weight) not in head and name not in new and not self._aliases(name):
                raise FullpipeError(f"its weights lack {name}.")
        written = {key for name in saved for key in self._keys(name)}
        unwritten = [key for key in self._shards if key not in written and not self._is_scale(key)]
        self._rest = unwritten if rest and not new else []  # a new head takes the place of the old one
        needed = (*self._rest, *(key for name in names for key in self._keys(name)))
        self._stored = {key: self._shards[key] for key in needed}
        self._packed = {key for key in needed if is_4bit_key(self._shards, key)}
        named = read_config(source).dtype if self._packed else None
        self._unpacked_dtype = named if isinstance(named, torch.dtype) else torch.bfloat16

    def entries(
        self, blocks: Iterable[dict[str, Tensor]], untrained: Collection[str], cast: DtypeCaster, source_dtypes: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """The blocks, then what the model does not load, such as a tower or layers that predict further tokens."""
        for block in blocks:
            yield from self._block(block, untrained, cast, source_dtypes)
        yield from ((key, cast(key, self._read(key))) for key in self._rest)

    def _block(
        self, block: dict[str, Tensor], untrained: Collection[str], cast: DtypeCaster, source_dtypes: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """A block's weights as the source stores them. A buffer that it leaves out stays out."""
        values = {alias: tensor for name, tensor in block.items() for alias in self._aliases(name)}
        conversions = {id(self._conversions[name]): self._conversions[name] for name in values}
        for conversion in conversions.values():
            shape, names = self._stored[conversion.keys[0]].shape, conversion.targets
            as_read = all(any(alias in untrained for alias in self._tied[name]) for name in names)
            for key, tensor in conversion.revert(self._model, values, shape).items():
                if as_read and key not in self._packed and self._stored[key].equals(tensor.contiguous()):
                    yield key, cast(key, self._read(key), None, names)
                else:
                    yield key, cast(key, tensor, self._dtype_of(key) if source_dtypes else None, names)
        new = {name: tensor for name, tensor in block.items() if not self._aliases(name) and name not in self._buffers}
        if new:
            like = self._dtype_of(next(iter(self._stored))) if source_dtypes and self._stored else None
            new = {name: cast(name, tensor, like) for name, tensor in new.items()}
            yield from compat.to_checkpoint_layout(self._model, new).items()

    def _dtype_of(self, key: str) -> torch.dtype | None:
        return self._unpacked_dtype if key in self._packed else self._stored[key].dtype

    def _is_scale(self, key: str) -> bool:
        """Whether it is part of the quantisation state of a weight in 4 bits."""
        layer, weight, _ = key.partition(".weight.")
        return bool(weight) and is_4bit_key(self._shards, f"{layer}.weight")

    def _aliases(self, name: str) -> list[str]:
        """The names under which the source stores this weight, but for those that are saved in their own right."""
        aliases = [alias for alias in self._tied[name] if alias in self._conversions]
        first = next((alias for alias in self._tied[name] if alias in self._saved), name)
        return [alias for alias in aliases if alias == name or (name == first and alias not in self._saved)]

    def _keys(self, name: str) -> list[str]:
        return [key for alias in self._aliases(name) for key in self._conversions[alias].keys]

    def _read(self, key: str) -> Tensor:
        if key in self._packed:
            return read_4bit_matrix(self._shards, key).dequantize(self._unpacked_dtype)
        stored = self._stored[key]
        if stored.dtype is not None:
            return stored.read(stored.dtype)
        with safe_open(stored.path, "pt") as file:
            tensor: Tensor = file.get_tensor(key).clone()
        return tensor
