"""Checks a tensor-parallel plan against the model's own forward, in one pass on a few tokens and without weights.

Between a column-parallel layer and its row-parallel layer, activations are sharded. That is exact if they fit the
model's shapes, are not reduced or sliced along the sharded dimension, meet no replicated activation, and end in a
row-parallel layer. A replicated weight that meets a sharded activation has a partial gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers.pytorch_utils import Conv1D

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.features.tensor.styles import ParallelLayer, ParallelStyle, use_one_kv_head
from fullpipe.models.adapters.layers import base_layer
from fullpipe.models.attention_backend import use_cpu_attention
from fullpipe.models.classifiers import dummy_labels
from fullpipe.models.inspection.dataflow import DataflowTracer, inputs_read, mutated_inputs
from fullpipe.models.inspection.structure import PROBE_SHAPE
from fullpipe.models.tensors import copy_with_tensors, iter_tensors, placeholder_like, state_tensors
from fullpipe.models.wrapping import Around, wrap

_ACROSS_FEATURES = {
    *("mean", "sum", "var", "std", "max", "amax", "topk", "sort", "cumsum", "softmax", "logsumexp"),
    *("norm", "linalg_vector_norm", "normalize", "layer_norm", "rms_norm", "group_norm"),
    *("chunk", "split", "narrow", "roll", "flip", "__getitem__"),
}


@dataclass(frozen=True)
class _Origin:
    """What a tensor was computed from."""

    sharded_by: frozenset[str] = frozenset()  # the modules whose column-parallel layers made it sharded
    weights: frozenset[str] = frozenset()  # replicated weights
    activation: bool = False  # whether it is a replicated activation
    flat: bool = False  # whether it still has the shape of a column-parallel layer's output
    rotary: int = 0  # how many of its last features count as sharded, since their gradient is summed over ranks


def parent_name(name: str) -> str:
    return name.rpartition(".")[0]


class ShardingProbe(TorchFunctionMode):
    """Runs a weightless copy of the model when it is built, and tracks which tensors the given layers shard.

    `unshardable` names the modules whose activations cannot stay sharded, and `uncalled` the layers that never ran.
    `partial_grads` names the weights with partial gradients, and is complete if no module is unshardable.
    """

    def __init__(self, model: nn.Module, tp: int, layers: Mapping[str, ParallelLayer], sharded: Iterable[str]) -> None:
        super().__init__()
        self.unshardable: set[str] = set()
        self.uncalled = set(layers)
        self._tp, self._sharded_weights = tp, frozenset(sharded)
        self._origins = WeakIdKeyDictionary()
        self._met_sharded: dict[str, frozenset[str]] = defaultdict(frozenset)
        self._met_replicated: set[str] = set()
        self._last_sharding_module: str | None = None  # the module that made the latest sharded tensor
        self._in_embedding = False
        self._trace_forward(self._build_weightless(model, layers))
        for name in self._met_replicated & self._met_sharded.keys():
            self.unshardable |= self._met_sharded[name]
        self.partial_grads = frozenset(self._met_sharded)

    def _build_weightless(self, model: nn.Module, layers: Mapping[str, ParallelLayer]) -> nn.Module:
        weights = {}
        for name, tensor in state_tensors(model).items():
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            weights[name] = placeholder_like(tensor, 0.0, dtype, torch.device("cpu"))
            if isinstance(tensor, nn.Parameter):
                self._origins[weights[name]] = _Origin(weights=frozenset([name]))
        weightless = use_cpu_attention(copy_with_tensors(model, weights))
        for module in weightless.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu") if buffer.is_meta else buffer.cpu())
        for name, layer in layers.items():
            module = weightless.get_submodule(name)
            if layer.style is ParallelStyle.EMBEDDING:
                wrap(module, Around(self._trace_embedding))
            else:
                wrap(module, Around(self._trace_linear, name, layer, base_layer(module)))
            if layer.shared_kv_heads:
                use_one_kv_head(weightless.get_submodule(parent_name(name)), self._tp)
        return weightless

    def _trace_forward(self, weightless: nn.Module) -> None:
        ids = torch.zeros(PROBE_SHAPE, dtype=torch.long)
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), DataflowTracer({}), self:
                weightless(input_ids=ids, labels=dummy_labels(weightless, ids), use_cache=False)
        except FullpipeError:
            raise
        except Exception as error:
            if self._last_sharding_module is None:
                reason = summarize_error(error)
                raise FullpipeError(f"this model's forward fails once split ({reason}); use tp=1.") from error
            self.unshardable.add(self._last_sharding_module)
            self.uncalled.clear()

    def _trace_embedding(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        self._in_embedding = True
        rows = forward(*args, **kwargs)
        self._in_embedding = False
        self._origins[rows] = _Origin(activation=True)
        return rows

    def _trace_linear(self, name: str, layer: ParallelLayer, base: Any, forward: object, input: Tensor) -> Tensor:
        """Stands in for a parallel layer: checks how its input is sharded, and returns zeros of its output's shape."""
        self.uncalled.discard(name)
        parent, origin = frozenset([parent_name(name)]), self._origins.get(input, _Origin())
        self._met_replicated |= origin.weights
        if layer.style is not ParallelStyle.ROWWISE:
            self.unshardable |= origin.sharded_by
        elif not origin.sharded_by or input.shape[-1] * self._tp != layer.width:
            self.unshardable |= parent | origin.sharded_by
        is_sharded = layer.style in (ParallelStyle.COLWISE, ParallelStyle.SHARED_KV_HEADS)
        width = base.weight.shape[isinstance(base, Conv1D)]
        num_shards = (layer.shared_kv_heads or self._tp) if is_sharded else 1
        output = input.new_zeros(*input.shape[:-1], width // num_shards)
        if layer.style is ParallelStyle.MLA_KV_A_PROJ:
            self._origins[output] = _Origin(sharded_by=parent, rotary=layer.width)
        else:
            self._origins[output] = _Origin(sharded_by=parent, flat=True) if is_sharded else _Origin(activation=True)
        self._last_sharding_module = parent_name(name) if is_sharded else self._last_sharding_module
        return output

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs = getattr(func, "__name__", ""), list(iter_tensors((args, kwargs)))
        if name == "scaled_dot_product_attention" and not all(tensor.numel() for tensor in inputs):
            raise ValueError("attention is left with no heads")  # torch 2.11's kernel would end the process
        result = func(*args, **kwargs or {})
        outputs = [*iter_tensors(result), *mutated_inputs(name, inputs)]
        read = [tensor for tensor in inputs_read(name, inputs) if tensor in self._origins]
        latent = next((self._origins[tensor] for tensor in read if self._origins[tensor].rotary), None)
        if outputs and latent:
            if name != "split" or outputs[-1].shape[-1] != latent.rotary:
                self.unshardable |= latent.sharded_by
            for output in outputs[:-1]:
                self._origins[output] = _Origin(activation=True)
            self._origins[outputs[-1]] = _Origin(sharded_by=latent.sharded_by)
        elif outputs and read:
            origin = self._merge_origins(name, [self._origins[tensor] for tensor in read])
            flat = [tensor.shape for tensor in read if self._origins[tensor].flat]
            for output in outputs:
                if origin.sharded_by or output.is_floating_point():  # no gradient flows through an index or a mask
                    self._origins[output] = replace(origin, flat=output.shape in flat)
        return result

    def _merge_origins(self, function: str, origins: list[_Origin]) -> _Origin:
        """Returns the origin of a torch function's output from those of its inputs, and records any inexact use."""
        sharded_by = frozenset().union(*(origin.sharded_by for origin in origins))
        weights = frozenset().union(*(origin.weights for origin in origins))
        activation = any(origin.activation for origin in origins)
        if sharded_weights := weights & self._sharded_weights:
            if self._in_embedding and function == "embedding":
                return _Origin(activation=True)
            example = min(sharded_weights)
            raise FullpipeError(f"this model reads {example} outside its layer, so it cannot be split; use tp=1.")
        if not sharded_by:
            self._met_replicated |= weights if activation else set()
            return _Origin(activation=True) if activation else _Origin(weights=weights)
        if activation or (function in _ACROSS_FEATURES and origins[0].flat):
            self.unshardable |= sharded_by
        for name in weights:
            self._met_sharded[name] |= sharded_by
        return _Origin(sharded_by=sharded_by)
