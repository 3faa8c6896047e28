"""Records the dataflow between a block's ops, forward and backward, and which of them a compiler could fuse."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fullpipe.costs.profile import PassWork
from fullpipe.declaring import split_list
from fullpipe.models.tensors import iter_tensors

# Inductor generates code for pointwise ops and for these. It calls a library for any other.
_NEVER_RECOMPUTED = frozenset(split_list("cat stack constant_pad_nd native_dropout"))
_FUSIBLE = _NEVER_RECOMPUTED.union(
    split_list(
        """_to_copy clone copy_ fill_ zero_ zeros zeros_like ones ones_like full full_like arange repeat flip
        masked_fill masked_fill_ tril triu slice_backward select_backward sum mean amax var var_mean linalg_vector_norm
        gelu gelu_backward softplus_backward _softmax _softmax_backward_data native_layer_norm
        native_layer_norm_backward native_dropout_backward"""
    )
)
_REDUCTION = 4  # torch's partitioner does not compute a result again whose inputs are over this many times its size


@dataclass(eq=False)
class Value:
    """What a storage holds between two writes."""

    nbytes: int
    owned: bool = True  # whether it counts as the block's memory, which weights and rotary tables do not
    recomputable: bool = False
    eager_end: int = 0  # for the result of an op outside the graph, how many ops had run when Python freed it

    @property
    def allocated(self) -> int:
        return self.nbytes * self.owned


class TracedOp(NamedTuple):
    """An op, or a kernel of several fused ops."""

    reads: frozenset[Value]
    writes: frozenset[Value] = frozenset()
    work: PassWork = PassWork()
    fusible: bool = False


class Trace(NamedTuple):
    """A block's ops from its forward pass on."""

    ops: list[TracedOp]
    ends: list[int]  # the number of ops at the end of the forward and of the backward pass. Those of W follow.


class Tracer:
    """A log of the ops that an `OpCounter` reports to `record`. It stands in for the compiler of regions."""

    def __init__(self) -> None:
        self.in_graph = False  # whether the ops that run now would be part of a compiled graph
        self.start(())

    def start(self, inputs: Any) -> Trace:
        """Begins and returns a new trace, in which these tensors count as the block's memory."""
        storages = {tensor.untyped_storage() for tensor in iter_tensors(inputs)}
        self._values = weakref.WeakKeyDictionary({storage: Value(storage.nbytes()) for storage in storages})
        self._trace = Trace([TracedOp(frozenset(), self._values_of(inputs))], [])
        return self._trace

    def end_pass(self, *held: Any) -> None:
        """Ends a pass, whose caller still holds these tensors."""
        self._trace.ops.append(TracedOp(self._values_of(held)))
        self._trace.ends.append(len(self._trace.ops))

    def record(self, op: Any, inputs: list[Tensor], outputs: list[Tensor], work: PassWork) -> None:
        name, reads = op.overloadpacket.__name__, frozenset(map(self._value_of, inputs))
        fusible = self.in_graph and (name in _FUSIBLE or torch.Tag.pointwise in op.tags)
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if (old := self._values.get(storage)) and not (fusible and old.owned):
                fusible = False  # the compiler turns a write in place into a new value only within the block's own
                continue
            recomputable = fusible and name not in _NEVER_RECOMPUTED and not _is_reduction(inputs, tensor)
            self._values[storage] = value = Value(storage.nbytes(), recomputable=recomputable)
            if not self.in_graph:
                weakref.finalize(storage, _note_end, value, self._trace.ops)
        self._trace.ops.append(TracedOp(reads, frozenset(map(self._value_of, outputs)), work, fusible))

    def is_active(self, decodes: bool) -> bool:
        return not self.in_graph  # a region within another is part of that one's graph

    def run(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls `forward`, and marks its ops and those of its backward pass as one compiled graph."""
        args = self._switch_in_backward(False, args)
        kwargs = {key: self._switch_in_backward(False, value) for key, value in kwargs.items()}
        self.in_graph = True
        try:
            result = forward(*args, **kwargs)
        finally:
            self.in_graph = False
        outputs = self._values_of(result)
        for value in outputs:  # to the next graph they are inputs
            value.recomputable = False
        self._trace.ops.append(TracedOp(outputs))
        return self._switch_in_backward(True, result)

    def _switch_in_backward(self, in_graph: bool, value: Any) -> Any:
        """Returns `value` with views for its tensors, whose gradients set `in_graph`.

        Autograd runs its nodes in reverse order of their creation, so the views enclose a region's backward pass.
        """
        if type(value) is tuple:  # any other container may be one that the model writes to, and must not be copied
            return tuple(self._switch_in_backward(in_graph, item) for item in value)
        if isinstance(value, Tensor) and value.requires_grad:
            value = value.view_as(value)
            value.register_hook(lambda grad: self._cross_in_backward(in_graph))
        return value

    def _cross_in_backward(self, in_graph: bool) -> None:
        if not self._trace.ends:  # the head runs backward within F
            self.end_pass()
        self.in_graph = in_graph

    def _values_of(self, tensors: Any) -> frozenset[Value]:
        return frozenset(map(self._value_of, iter_tensors(tensors)))

    def _value_of(self, tensor: Tensor) -> Value:
        storage = tensor.untyped_storage()
        return self._values.get(storage) or self._values.setdefault(storage, Value(storage.nbytes(), owned=False))


def _is_reduction(inputs: list[Tensor], output: Tensor) -> bool:
    return _REDUCTION * output.nbytes < sum(input.nbytes for input in inputs)


def _note_end(value: Value, ops: list[TracedOp]) -> None:
    value.eager_end = len(ops)
