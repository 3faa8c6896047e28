"""Traces which segment of a model each tensor's values come from, while skipping the large computations.

A *segment* is the prelude before the blocks (-1), one block (its index), or the head after them (the block count).
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fullpipe.models import compat
from fullpipe.models.tensors import iter_tensors, map_tensors

PRELUDE = -1

_LARGE_NUMEL = 1 << 20  # elements
_MATMULS = {"linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "einsum", "conv1d"}
_LARGE_OPERAND, _LARGE_EXPANDED_OPERAND = 1 << 17, 1 << 12  # a CPU multiplies by an expanded matrix element by element
# These take only the shape, type or device of their arguments; the second set, of all but the first.
_READS_NO_VALUES = {f"{fill}_like" for fill in ("zeros", "ones", "empty", "full", "rand", "randn", "randint")}
_READS_NO_VALUES |= {f"new_{fill}" for fill in ("zeros", "ones", "empty", "full", "tensor")}
_READS_FIRST_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}


def mutated_inputs(function: str, inputs: list[Tensor]) -> list[Tensor]:
    """Returns the input that the torch function of this name modifies in place, and its base if it is a view."""
    if not inputs or not (function in _IN_PLACE or (function.endswith("_") and not function.endswith("__"))):
        return []
    base = compat.view_base(inputs[0])
    return [base] if base is inputs[0] else [inputs[0], base]


def inputs_read(function: str, inputs: list[Tensor]) -> list[Tensor]:
    """Returns the inputs on whose values the result of the torch function of this name depends."""
    return [] if function in _READS_NO_VALUES else inputs[:1] if function in _READS_FIRST_ONLY else inputs


def _zeros_from_meta(like: Tensor) -> Tensor:
    """Returns zeros in place of a meta tensor. Other tensors pass through."""
    return _zeros(like.shape, like.dtype) if like.is_meta else like


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns zeros, as one expanded value if they are many."""
    zeros = torch.zeros((), dtype=dtype).expand(shape)
    return zeros if zeros.numel() > _LARGE_NUMEL else zeros.contiguous()


def _is_large(function: str, inputs: list[Tensor]) -> bool:
    """Returns whether the torch function of this name would take long: on a large placeholder, or as a large matmul."""
    if function in _MATMULS:
        return any(t.numel() > (_LARGE_OPERAND if any(t.stride()) else _LARGE_EXPANDED_OPERAND) for t in inputs)
    return function != "__get__" and any(t.numel() > _LARGE_NUMEL and not any(t.stride()) for t in inputs)


def _is_plain_linear(name: str, args: Any) -> bool:
    """Returns whether a call is of `linear`, on an input and a weight that fit each other."""
    if name != "linear" or len(args) < 2:
        return False
    return bool(args[0].shape[-1:] == args[1].shape[1:] and args[0].dtype == args[1].dtype)


def _call_for_shapes(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs `function` on meta tensors and returns zeros of the result's shape, to skip work on a large placeholder."""
    try:
        result = function(*map_tensors(lambda t: t.to("meta"), args), **map_tensors(lambda t: t.to("meta"), kwargs))
    except (RuntimeError, NotImplementedError):  # the shape depends on values, or meta tensors lack the op
        return function(*args, **kwargs)
    return map_tensors(_zeros_from_meta, result)


class DataflowTracer(TorchFunctionMode):
    """A torch function mode that records which segments read each weight, and which values cross between segments."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.segment: int = PRELUDE  # also between two blocks: every stage runs that code
        self.readers: dict[str, set[int]] = defaultdict(set)
        self.lookups: set[tuple[str, int]] = set()  # (weight, segment) of each embedding lookup, which is no matmul
        self.crossings: set[tuple[int, int]] = set()  # (segment that made a value, segment that used it)
        self.unregistered_readers: set[int] = set()  # segments that read a parameter which the model does not register
        self.label_counts: list[int] = []  # how many labels each cross-entropy counted
        self.written_outside_blocks = WeakIdKeyDictionary()  # the tensors that the prelude modified in place
        self._names = {id(weight): name for name, weight in weights.items()}
        self._addresses = {weight.data_ptr() for weight in weights.values()}
        self._origins = WeakIdKeyDictionary()

    def new_boundary_tensor(self, tensor: Tensor) -> Tensor:
        """Returns zeros like `tensor` that belong to the current segment, as a received hidden state would."""
        copy = torch.zeros_like(tensor)
        self._origins[copy] = frozenset([self.segment])
        return copy

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        inputs = list(iter_tensors((args, kwargs)))
        large = _is_large(name, inputs)
        written = mutated_inputs(name, inputs)
        if name.endswith("grouped_mm") and (args[0].ndim, args[1].ndim) == (2, 3):  # it rejects zero strides
            result = args[0].new_zeros(len(args[0]), args[1].shape[-1])
        elif large and _is_plain_linear(name, args):  # meta tensors would take several times as long
            result = _zeros((*args[0].shape[:-1], len(args[1])), args[0].dtype)
        elif written and inputs[0].numel() > 1 and not any(inputs[0].stride()):
            result = inputs[0]  # an expanded placeholder cannot be written to
        else:
            result = _call_for_shapes(func, args, kwargs) if large and name != "to" else func(*args, **kwargs)
        if name == "cross_entropy":
            self.label_counts.append(int((inputs[1] != -100).sum()))
        outputs = list(iter_tensors(result))
        if written:
            outputs += written
            if self.segment == PRELUDE:
                for output in outputs:
                    self.written_outside_blocks[output] = True
        elif not outputs:
            return result
        origins = frozenset().union(*(self._record_read(tensor, name) for tensor in inputs_read(name, inputs)))
        if self.segment != PRELUDE:
            self.crossings.update((origin, self.segment) for origin in origins if origin != self.segment)
            origins = frozenset([self.segment])
        for output in outputs:
            # An op such as `contiguous` may return its input itself.
            if written or not any(output is tensor for tensor in inputs):
                self._origins[output] = origins | self.source_segments(output)
        return result

    def source_segments(self, tensor: Tensor) -> frozenset[int]:
        """Returns the segments whose weights or inputs the tensor's values depend on."""
        return frozenset(self._origins.get(tensor, ()))

    def _record_read(self, tensor: Tensor, function: str) -> frozenset[int]:
        """Records that the current segment reads `tensor`, and returns the segments that its values come from."""
        if (weight := self._names.get(id(tensor))) is not None:
            self.readers[weight].add(self.segment)
            if function == "embedding":
                self.lookups.add((weight, self.segment))
            return frozenset([self.segment])
        # DoRA wraps a weight's transpose in a parameter of its own.
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad and tensor.data_ptr() not in self._addresses:
            self.unregistered_readers.add(self.segment)
        return self.source_segments(tensor)
