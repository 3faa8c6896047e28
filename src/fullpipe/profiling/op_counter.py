"""Counts what torch's ops do: their arithmetic, their memory traffic, and the bytes that stay allocated."""

import math
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.flop_counter import flop_registry

from fullpipe.costs.profile import PassWork
from fullpipe.models.compat import TorchDispatchMode
from fullpipe.models.tensors import iter_tensors
from fullpipe.profiling.fake import FakeOp
from fullpipe.profiling.tracing import Tracer

_ALIASES = {"_unsafe_view", "detach_", "set_", "lift_fresh", "unsafe_split", "unsqueeze_", "squeeze_", "transpose_"}
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}  # they read only what they return
_SCATTERS = {"index_add_", "scatter_add_"}  # they write only what they are given
_UNWRITTEN = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_ATTENTION = {"attend", "attend_backward"}  # their work depends on the values in a table of documents
# By an op and its arguments' shapes: how to run it, and its work unless that depends on values.
_KNOWN_CALLS: dict[Hashable, tuple[FakeOp, PassWork | None]] = {}


class OpCounter(TorchDispatchMode):
    """A dispatch mode that counts work and live bytes, and only pretends to run ops on large tensors.

    It turns oneDNN off, so that a matmul is one op whatever kernel this machine's CPU would get.
    """

    def __init__(self, tracer: Tracer | None = None) -> None:
        super().__init__()
        self._tracer = tracer
        self.grouped_flops = 0.0  # the part of all counted FLOPs that is grouped matmuls'
        self._counted: list[PassWork] = []
        self.live_storages: dict[int, int] = {}  # the size of each storage that was allocated within this
        self.live_bytes = self.peak = 0
        self.kv_sizes: list[tuple[int, int]] = []  # the elements and item size of each key and value given to attention
        self._serials = count()
        self._watched: dict[int, weakref.ref[UntypedStorage]] = {}

    def __enter__(self) -> "OpCounter":
        self._had_onednn = torch.backends.mkldnn.enabled
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        torch.backends.mkldnn.enabled = self._had_onednn

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.is_view or name in _ALIASES:
            return op(*args, **kwargs)
        inputs: list[Tensor] = []
        key = id(op), _signature(args, inputs), _signature(tuple(kwargs.items()), inputs) if kwargs else ()
        fake_op, work = _KNOWN_CALLS.get(key) or (FakeOp(op, args, kwargs), None)
        result = fake_op(args, kwargs, inputs)
        outputs = [result] if isinstance(result, Tensor) else list(iter_tensors(result))
        known = [tensor.untyped_storage() for tensor in inputs]
        for tensor in outputs:
            if (storage := tensor.untyped_storage()) not in known:
                known.append(storage)
                self._track(storage)
        if name == "attend":
            self.kv_sizes += [(tensor.numel(), tensor.itemsize) for tensor in args[1:3]]
        if work is None:
            work = _work(op, args, kwargs, result)
            _KNOWN_CALLS[key] = fake_op, None if fake_op.needs_values or name in _ATTENTION else work
        self._counted.append(work)
        if name == "_grouped_mm":
            self.grouped_flops += work.flops
        if self._tracer:
            self._tracer.record(op, inputs, outputs, work)
        return result

    @property
    def counted(self) -> PassWork:
        """The work since the last `take_work_and_peak`."""
        return PassWork.total(self._counted)

    def forget_work(self) -> None:
        self._counted.clear()

    def take_work_and_peak(self) -> tuple[PassWork, int]:
        """Returns the work and the peak of live bytes since the last call, and resets both."""
        taken = self.counted, self.peak
        self._counted, self.peak = [], self.live_bytes
        return taken

    def _track(self, storage: UntypedStorage) -> None:
        serial = next(self._serials)
        self.live_storages[serial] = size = storage.nbytes()
        self.live_bytes += size
        self.peak = max(self.peak, self.live_bytes)
        self._watched[serial] = weakref.ref(storage, partial(self._forget, serial))

    def _forget(self, serial: int, _: object) -> None:
        self.live_bytes -= self.live_storages.pop(serial)
        del self._watched[serial]


def _signature(values: Sequence[Any], tensors: list[Tensor]) -> Hashable:
    """Returns an op's arguments without the values of their tensors, and appends those tensors to `tensors`."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            found.append((value.shape, value.stride(), value.dtype))
        else:
            found.append(_signature(value, tensors) if type(value) in (tuple, list) else (type(value), value))
    return tuple(found)


def _work(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> PassWork:
    name = op.overloadpacket.__name__
    if name in _UNWRITTEN:
        return PassWork()
    inputs, outputs = list(iter_tensors((args, kwargs))), list(iter_tensors(result))
    flops = _flops(op, name, args, kwargs, result)
    # A matmul's reads hide behind its arithmetic, but for those of its larger operand.
    touched = 2 * outputs if name in _LOOKUPS else 3 * inputs[1:] if name in _SCATTERS else inputs + outputs
    return PassWork(flops, max(map(_bytes, inputs)) if flops else sum(map(_bytes, touched)), 1)


def _bytes(tensor: Tensor) -> int:
    """Returns the bytes that reading a tensor touches. A broadcast dimension counts once."""
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def _flops(op: Any, name: str, args: Any, kwargs: Any, result: Any) -> float:
    """Returns an op's arithmetic. Attention counts in full, causal or not, as it does in published MFU figures."""
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        query, key, value = args[backward : backward + 3]
        scores = math.prod(query.shape[:-1]) * key.shape[-2]
        return float(2 * (1 + backward) * scores * (query.shape[-1] + value.shape[-1]))
    if name in _ATTENTION:
        backward = name.endswith("backward")
        query, (table, _, window, *_) = args[backward], args[-6:]
        scores = sum(length * min(length, window or length) for length in table[table > 0].tolist())
        return float(4 * (1 + backward) * scores * math.prod(query.shape[2:]))
    if name == "_grouped_mm":
        return float(2 * args[0].numel() * args[1].shape[-1])
    if name in ("mm", "addmm", "addmm_"):  # torch's formulas do not take the overloads with an output dtype
        left, right = args[name != "mm" :][:2]
        return float(2 * left.numel() * right.shape[1])
    formula = flop_registry.get(op.overloadpacket)
    return float(formula(*args, **kwargs, out_val=result)) if formula else 0.0
