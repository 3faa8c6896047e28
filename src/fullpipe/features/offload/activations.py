"""Activation offload: what autograd saved in an F waits in host memory until its B.

Whole storages are copied, so views stay views, and B computes on the same bytes at the same strides.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fullpipe.models.op_context import OpContext
from fullpipe.schedule import Copy, CopyPhase, Instruction, Kind, Op
from fullpipe.stages.recompute import SavedTensor
from fullpipe.stages.work import Tensors, Work

_PAGE_BYTES = 16 << 20  # torch rounds each pinned allocation up to a power of two, so tensors share pages of one
_SCALAR_BYTES = 8  # a storage this small stays on the device

CopyPairs = Sequence[tuple[Tensor, Tensor]]  # (target, source)


class HostPool:
    """Pinned host pages, and the one stream that fills and reads them. A page is free once its last copy is queued."""

    def __init__(self, device: torch.device, page_bytes: int = _PAGE_BYTES) -> None:
        self.device, self.page_bytes = device, page_bytes
        self.free_pages: list[Tensor] = []

    def take_page(self) -> Tensor:
        if self.free_pages:
            return self.free_pages.pop()
        return torch.empty(self.page_bytes, dtype=torch.uint8, device="cpu", pin_memory=self.device.type == "cuda")

    def start_copies(self, pairs: CopyPairs) -> Callable[[], object]:
        """Queues the copies, and returns a function that makes later kernels wait. Keep the tensors until then."""
        if self.device.type != "cuda":
            _copy(pairs)
            return lambda: None
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            _copy(pairs)
        wait: Callable[[], object] = self._stream.record_event().wait
        return wait

    @cached_property
    def _stream(self) -> Any:
        return torch.cuda.Stream(self.device)


def _copy(pairs: CopyPairs) -> None:
    for target, source in pairs:
        target.copy_(source, non_blocking=True)


class _SavedStorage:
    """The storage under some saved tensors, on the device or on the host."""

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.nbytes, self.original = storage.nbytes(), weakref.ref(storage)
        self.device_bytes: Tensor | None = _tensor_over(storage, torch.uint8, tensor.device)
        self.host_parts: list[Tensor] = []


def _tensor_over(storage: Any, dtype: torch.dtype, device: torch.device, *offset_shape_stride: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device).set_(storage, *offset_shape_stride)


class _OffloadedTensor(SavedTensor):
    """A saved tensor whose storage goes to the host and back."""

    storage: _SavedStorage

    def release(self) -> None:
        """Drops the reference to the tensor, and keeps what it takes to rebuild it over the reloaded storage."""
        if (tensor := self.tensor) is not None:
            self._layout = tensor.dtype, tensor.device, tensor.storage_offset(), tensor.shape, tensor.stride()
            self.was_modified, self.tensor = self.is_modified, None

    def rebuild(self) -> Tensor:
        assert self.storage.device_bytes is not None
        return _tensor_over(self.storage.device_bytes.untyped_storage(), *self._layout)


class OffloadedActivations:
    """One stage's activations for one micro-batch. They are held weakly, so B frees them as it always does."""

    def __init__(self, pool: HostPool, resident: dict[int, Any]) -> None:
        """`resident` has the storages that stay on the device, by their ids."""
        self._pool, self._resident = pool, resident
        self._saved = weakref.WeakSet[_OffloadedTensor]()
        self._storages = weakref.WeakValueDictionary[int, _SavedStorage]()
        self._pages: list[Tensor] = []
        self._in_flight: tuple[Callable[[], object], CopyPairs] | None = None

    def pack(self, tensor: Tensor) -> SavedTensor:
        """Saves a tensor for the backward pass, and adds its storage to those that will be offloaded."""
        saved = _OffloadedTensor(tensor)
        is_plain = type(saved.tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_conj()
        if is_plain and tensor.device == self._pool.device:
            storage = tensor.untyped_storage()
            if id(storage) not in self._resident and storage.nbytes() > _SCALAR_BYTES:
                saved.storage = self._storages[id(storage)] = self._storages.get(id(storage)) or _SavedStorage(tensor)
                self._saved.add(saved)
        return saved

    def start_offload(self) -> None:
        room, pairs = torch.empty(0), []
        for storage in self._storages.values():
            rest = storage.device_bytes
            # Sequence parallelism has emptied the storages that it all-gathers again in B.
            if rest is None or not rest.untyped_storage().nbytes():
                continue
            while len(rest):
                if not len(room):
                    room = self._pool.take_page()
                    self._pages.append(room)
                size = min(len(room), len(rest))
                storage.host_parts.append(room[:size])
                pairs.append((room[:size], rest[:size]))
                room, rest = room[size:], rest[size:]
        self._in_flight = self._pool.start_copies(pairs), pairs

    def finish_offload(self) -> None:
        """Waits for the copies to the host, and frees the activations on the device."""
        self._wait()
        for saved in self._saved:
            saved.release()
        for storage in self._storages.values():
            storage.device_bytes = None

    def start_reload(self) -> None:
        device = self._pool.device
        pairs: list[tuple[Tensor, Tensor]] = []
        for storage in self._storages.values():
            original = storage.original()
            if original is not None:  # something else has kept it alive, as later slices do with the keys they read
                storage.device_bytes = _tensor_over(original, torch.uint8, device)
            else:
                storage.device_bytes = torch.empty(storage.nbytes, dtype=torch.uint8, device=device)
                sizes = [len(part) for part in storage.host_parts]
                pairs += zip(storage.device_bytes.split(sizes), storage.host_parts, strict=True)
        self._in_flight = self._pool.start_copies(pairs), pairs

    def close(self) -> None:
        """Waits for any copies in flight, and gives the host pages back to the pool."""
        self._wait()
        self._pool.free_pages += self._pages

    def _wait(self) -> None:
        if self._in_flight:
            self._in_flight[0]()
            self._in_flight = None


class Offloader:
    """Runs a program's `Copy` instructions, which move activations to the host and back."""

    def __init__(self, device: torch.device, context: OpContext) -> None:
        self.pool, self._context = HostPool(device), context
        self._activations: dict[tuple[int, int], OffloadedActivations] = {}  # by stage and micro-batch

    @contextmanager
    def step(self, code: Sequence[Instruction], work: Work, weights: Callable[[], Iterable[Tensor]]) -> Iterator[Work]:
        """Encloses one run of `code`, and yields the work to run it with. The `weights` stay on the device."""
        offloaded = {Op(Kind.F, copy.stage, copy.microbatch) for copy in code if isinstance(copy, Copy)}
        storages = (weight.untyped_storage() for weight in (weights() if offloaded else ()))
        resident = {id(storage): storage for storage in storages}

        def compute(op: Op, inputs: Sequence[Tensors]) -> Sequence[Tensors]:
            if op not in offloaded:
                return work.compute(op, inputs)
            activations = self._activations[op.stage, op.microbatch] = OffloadedActivations(self.pool, resident)
            hooks = saved_tensors_hooks(activations.pack, SavedTensor.unpack)
            with self._context.override(pack_activation=activations.pack), hooks:
                return work.compute(op, inputs)

        try:
            yield SimpleNamespace(flow=work.flow, specs=work.specs, compute=compute) if offloaded else work
        finally:  # a step may fail, or be cancelled
            resident.clear()
            while self._activations:
                self._activations.popitem()[1].close()

    def run(self, copy: Copy) -> None:
        activations = self._activations[copy.stage, copy.microbatch]
        match copy.phase:
            case CopyPhase.OFFLOAD:
                activations.start_offload()
            case CopyPhase.AWAIT_OFFLOAD:
                activations.finish_offload()
            case CopyPhase.RELOAD:
                activations.start_reload()
            case CopyPhase.AWAIT_RELOAD:
                self._activations.pop((copy.stage, copy.microbatch)).close()
