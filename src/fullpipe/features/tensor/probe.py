"""Hold a split against the model's own forward, in one pass on a few tokens and without weights.

Between a column layer and its row layer, tensors are *split*: each rank has other values. That is exact if they
fit the model's shapes, are not reduced or cut along the split, meet no whole activation, and end in a row layer.
A weight that meets a split tensor has a partial gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers.pytorch_utils import Conv1D

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.features.tensor.styles import ParallelLayer, ParallelStyle, base_layer, use_one_kv_head
from fullpipe.models.attention_backend import use_cpu_attention
from fullpipe.models.classifiers import dummy_labels
from fullpipe.models.inspection.dataflow import DataflowTracer, inputs_read, mutated_inputs
from fullpipe.models.inspection.structure import PROBE_SHAPE
from fullpipe.models.tensors import copy_with_tensors, iter_tensors, placeholder_like, state_with_aliases
from fullpipe.models.wrapping import Wrapper, wrap

_ACROSS_FEATURES = {
    *("mean", "sum", "var", "std", "max", "amax", "topk", "sort", "cumsum", "softmax", "logsumexp"),
    *("norm", "linalg_vector_norm", "normalize", "layer_norm", "rms_norm", "group_norm"),
    *("chunk", "split", "narrow", "roll", "flip", "__getitem__"),
}


@dataclass(frozen=True)
class _Mark:
    """What a tensor was made from."""

    split: frozenset[str] = frozenset()  # the parents of the column layers
    weights: frozenset[str] = frozenset()  # replicated weights
    activation: bool = False
    flat: bool = False  # it still has a column layer's shape
    rotary: int = 0  # how many of its last features count as split, since their gradient is summed over ranks


def parent_name(name: str) -> str:
    return name.rpartition(".")[0]


@dataclass
class _Probed(Wrapper):
    visit: Callable[..., Tensor]

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        return self.visit(self, *args, **kwargs)


class ShardingProbe(TorchFunctionMode):
    """`unfit` are the modules whose tensors cannot stay split. If there are none, `partial` is complete."""

    def __init__(self, model: nn.Module, tp: int, layers: Mapping[str, ParallelLayer], dims: Mapping[str, int]) -> None:
        super().__init__()
        self.unshardable: set[str] = set()
        self.uncalled = set(layers)
        self._tp, self._dims = tp, dims
        self._marks = WeakIdKeyDictionary()
        self._beside_split: dict[str, frozenset[str]] = defaultdict(frozenset)
        self._beside_whole: set[str] = set()
        self._open: str | None = None  # the module that made the latest split tensor
        self._in_embedding = False
        self._run(self._weightless(model, layers))
        for name in self._beside_whole & self._beside_split.keys():
            self.unshardable |= self._beside_split[name]
        self.partial_grads = frozenset(self._beside_split)

    def _weightless(self, model: nn.Module, layers: Mapping[str, ParallelLayer]) -> nn.Module:
        weights = {}
        for name, (tensor, _) in state_with_aliases(model).items():
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            weights[name] = placeholder_like(tensor, 0.0, dtype, torch.device("cpu"))
            if isinstance(tensor, nn.Parameter):
                self._marks[weights[name]] = _Mark(weights=frozenset([name]))
        weightless = use_cpu_attention(copy_with_tensors(model, weights))
        for module in weightless.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu") if buffer.is_meta else buffer.cpu())
        for name, layer in layers.items():
            visit = self._embed if layer.style is ParallelStyle.EMBEDDING else partial(self._linear, name, layer)
            wrap(weightless.get_submodule(name), _Probed(visit))
            if layer.shared_kv_heads:
                use_one_kv_head(weightless.get_submodule(parent_name(name)), self._tp)
        return weightless

    def _run(self, weightless: nn.Module) -> None:
        ids = torch.zeros(PROBE_SHAPE, dtype=torch.long)
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), DataflowTracer({}), self:
                weightless(input_ids=ids, labels=dummy_labels(weightless, ids), use_cache=False)
        except FullpipeError:
            raise
        except Exception as error:
            if self._open is None:
                raise FullpipeError(
                    f"this model's forward fails once split ({summarize_error(error)}); use tp=1."
                ) from error
            self.unshardable.add(self._open)
            self.uncalled.clear()

    def _embed(self, table: Wrapper, /, *args: Any, **kwargs: Any) -> Tensor:
        self._in_embedding = True
        rows: Tensor = table.inner(*args, **kwargs)
        self._in_embedding = False
        self._marks[rows] = _Mark(activation=True)
        return rows

    def _linear(self, name: str, layer: ParallelLayer, linear: Wrapper, input: Tensor) -> Tensor:
        self.uncalled.discard(name)
        own, mark = frozenset([parent_name(name)]), self._marks.get(input, _Mark())
        self._beside_whole |= mark.weights
        if layer.style is not ParallelStyle.ROWWISE:
            self.unshardable |= mark.split
        elif not mark.split or input.shape[-1] * self._tp != layer.width:
            self.unshardable |= own | mark.split
        split = layer.style in (ParallelStyle.COLWISE, ParallelStyle.SHARED_KV_HEADS)
        base = base_layer(linear.module)
        width = base.weight.shape[isinstance(base, Conv1D)]
        output = input.new_zeros(*input.shape[:-1], width // (layer.shared_kv_heads or self._tp) if split else width)
        if layer.style is ParallelStyle.MLA_KV_A_PROJ:
            self._marks[output] = _Mark(split=own, rotary=layer.width)
        else:
            self._marks[output] = _Mark(split=own, flat=True) if split else _Mark(activation=True)
        self._open = parent_name(name) if split else self._open
        return output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, inputs = getattr(func, "__name__", ""), list(iter_tensors((args, kwargs)))
        if name == "scaled_dot_product_attention" and not all(tensor.numel() for tensor in inputs):
            raise ValueError("attention is left with no heads")  # torch 2.11's kernel would end the process
        result = func(*args, **kwargs or {})
        outputs = [*iter_tensors(result), *mutated_inputs(name, inputs)]
        read = [tensor for tensor in inputs_read(name, inputs) if tensor in self._marks]
        if outputs and (latent := next((self._marks[t] for t in read if self._marks[t].rotary), None)):
            if name != "split" or outputs[-1].shape[-1] != latent.rotary:
                self.unshardable |= latent.split
            for output in outputs:
                self._marks[output] = _Mark(split=latent.split) if output is outputs[-1] else _Mark(activation=True)
        elif outputs and read:
            mark = self._combine(name, [self._marks[tensor] for tensor in read])
            flat = [tensor.shape for tensor in read if self._marks[tensor].flat]
            for output in outputs:
                if mark.split or output.is_floating_point():  # no gradient flows through an index or a mask
                    self._marks[output] = replace(mark, flat=output.shape in flat)
        return result

    def _combine(self, function: str, marks: list[_Mark]) -> _Mark:
        split = frozenset().union(*(mark.split for mark in marks))
        weights = frozenset().union(*(mark.weights for mark in marks))
        activation = any(mark.activation for mark in marks)
        if divided := weights & self._dims.keys():
            if self._in_embedding and function == "embedding":
                return _Mark(activation=True)
            raise FullpipeError(f"this model reads {min(divided)} outside its layer, so it cannot be split; use tp=1.")
        if not split:
            self._beside_whole |= weights if activation else set()
            return _Mark(activation=True) if activation else _Mark(weights=weights)
        if activation or (function in _ACROSS_FEATURES and marks[0].flat):
            self.unshardable |= split
        for name in weights:
            self._beside_split[name] |= split
        return _Mark(split=split)
