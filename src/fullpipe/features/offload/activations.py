"""Let what autograd saved in an F wait in host memory until its B.

Whole storages travel, so views stay views, and B computes on the same bytes at the same strides.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.schedule import Copy, CopyPhase

_PAGE = 16 << 20  # bytes. torch rounds each pinned allocation up to a power of two, so tensors share pages of one.
_ONE_NUMBER = 8  # bytes

Pairs = Sequence[tuple[Tensor, Tensor]]  # (target, source)


class HostPool:
    """Pinned pages, and the one stream that fills and reads them. A page is free once its last copy is queued."""

    def __init__(self, device: torch.device, page: int = _PAGE) -> None:
        self.device, self.page_bytes = device, page
        self.free_pages: list[Tensor] = []

    def take_page(self) -> Tensor:
        if self.free_pages:
            return self.free_pages.pop()
        return torch.empty(self.page_bytes, dtype=torch.uint8, device="cpu", pin_memory=self.device.type == "cuda")

    def start_copies(self, pairs: Pairs) -> Callable[[], object]:
        """Returns what makes later kernels wait for the copies. Their tensors must live until that is called."""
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


def _copy(pairs: Pairs) -> None:
    for target, source in pairs:
        target.copy_(source, non_blocking=True)


class _Storage:
    """The bytes under some saved tensors."""

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.size, self.original = storage.nbytes(), weakref.ref(storage)
        self.bytes: Tensor | None = _over(storage, torch.uint8, tensor.device)
        self.parts: list[Tensor] = []  # on the host


def _over(storage: Any, dtype: torch.dtype, device: torch.device, *form: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device).set_(storage, *form)


class SavedTensor:
    """A tensor for the backward pass; call it for its value. Under hooks, autograd checks no version, so this does."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.storage: _Storage | None = None
        self._version, self._changed = tensor._version, False

    def let_go(self) -> None:
        if (tensor := self.tensor) is not None:
            self._form = tensor.dtype, tensor.device, tensor.storage_offset(), tensor.shape, tensor.stride()
            self._changed, self.tensor = self.is_changed, None

    @property
    def is_changed(self) -> bool:
        return self._changed if self.tensor is None else self.tensor._version != self._version

    def __call__(self) -> Tensor:
        if self.is_changed:
            raise FullpipeError("a tensor that the backward pass needs was changed in place; change a copy of it.")
        if self.tensor is not None:
            return self.tensor
        assert self.storage is not None and self.storage.bytes is not None
        return _over(self.storage.bytes.untyped_storage(), *self._form)


class OffloadedActivations:
    """Of one stage's activations for one micro-batch. It holds them weakly, so B frees them as it always does."""

    def __init__(self, pool: HostPool, staying: dict[int, Any]) -> None:
        self._pool, self._staying = pool, staying
        self._saved = weakref.WeakSet[SavedTensor]()
        self._storages = weakref.WeakValueDictionary[int, _Storage]()
        self._pages: list[Tensor] = []
        self._under_way: tuple[Callable[[], object], Pairs] | None = None

    def save(self, tensor: Tensor) -> SavedTensor:
        saved = SavedTensor(tensor)
        plain = type(saved.tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_conj()
        if plain and tensor.device == self._pool.device:
            storage = tensor.untyped_storage()
            if id(storage) not in self._staying and storage.nbytes() > _ONE_NUMBER:
                saved.storage = self._storages[id(storage)] = self._storages.get(id(storage)) or _Storage(tensor)
                self._saved.add(saved)
        return saved

    def offload(self) -> None:
        room, pairs = torch.empty(0), []
        for storage in self._storages.values():
            # Sequence parallelism has emptied what it gathers again.
            rest = storage.bytes if storage.bytes is not None and storage.bytes.untyped_storage().nbytes() else None
            while rest is not None and len(rest):
                if not len(room):
                    self._pages.append(room := self._pool.take_page())
                size = min(len(room), len(rest))
                storage.parts.append(room[:size])
                pairs.append((room[:size], rest[:size]))
                room, rest = room[size:], rest[size:]
        self._under_way = self._pool.start_copies(pairs), pairs

    def let_go(self) -> None:
        self.wait()
        for saved in self._saved:
            saved.let_go()
        for storage in self._storages.values():
            storage.bytes = None

    def reload(self) -> None:
        device, pairs = self._pool.device, list[tuple[Tensor, Tensor]]()
        for storage in self._storages.values():
            if (kept := storage.original()) is not None:  # by another, as the keys that later slices read are
                storage.bytes = _over(kept, torch.uint8, device)
            else:
                storage.bytes = torch.empty(storage.size, dtype=torch.uint8, device=device)
                pairs += zip(storage.bytes.split(list(map(len, storage.parts))), storage.parts, strict=True)
        self._under_way = self._pool.start_copies(pairs), pairs

    def wait(self) -> None:
        if self._under_way:
            self._under_way[0]()
            self._under_way = None

    def end(self) -> None:
        self.wait()
        self._pool.free_pages += self._pages


# Autograd calls these from within a compiled block wherever its graph breaks.
compat.never_compile(OffloadedActivations.save, SavedTensor.__init__, _Storage.__init__, _over)
_saving: OffloadedActivations | None = None


def save(tensor: Tensor) -> SavedTensor:
    """For what must last until B but is not saved through autograd."""
    return _saving.save(tensor) if _saving else SavedTensor(tensor)


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self.pool = HostPool(device)
        self._trips: dict[tuple[int, int], OffloadedActivations] = {}
        self._staying: dict[int, Any] = {}

    @contextmanager
    def step(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Autograd saves `weights` too, and those stay."""
        self._staying = {id(storage): storage for storage in (weight.untyped_storage() for weight in weights)}
        try:
            yield
        finally:  # a step may fail, or be called off
            self._staying = {}
            while self._trips:
                self._trips.popitem()[1].end()

    @contextmanager
    def saving(self, stage: int, microbatch: int) -> Iterator[None]:
        """Around the F whose activations will travel."""
        global _saving
        _saving = self._trips[stage, microbatch] = OffloadedActivations(self.pool, self._staying)
        try:
            with saved_tensors_hooks(_saving.save, SavedTensor.__call__):
                yield
        finally:
            _saving = None

    def run(self, copy: Copy) -> None:
        trip = self._trips[copy.stage, copy.microbatch]
        match copy.phase:
            case CopyPhase.OFFLOAD:
                trip.offload()
            case CopyPhase.AWAIT_OFFLOAD:
                trip.let_go()
            case CopyPhase.RELOAD:
                trip.reload()
            case CopyPhase.AWAIT_RELOAD:
                self._trips.pop((copy.stage, copy.microbatch)).end()
