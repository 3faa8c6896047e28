"""The engine's control messages between ranks."""

import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.distributed.mesh import Mesh
from fullpipe.launch import watchdog

PendingSends = list[tuple[Tensor, Any]]

_HEADER_BYTES, _FIRST_BYTES = 8, 4096  # what does not fit the first message follows in a second
_TAG = 1  # where Gloo carries the hidden states too, this keeps out of their posting order


class ControlChannel:
    """A point-to-point channel for small pickled objects, on Gloo."""

    def __init__(self, mesh: Mesh) -> None:
        self._group = mesh.control_group

    def send(self, value: object, targets: list[int]) -> PendingSends:
        """Starts sending `value` to the ranks `targets`. The caller must keep the result until `wait_for_sends`."""
        body = pickle.dumps(value)
        data = bytearray((len(body).to_bytes(_HEADER_BYTES) + body).ljust(_FIRST_BYTES))
        whole = torch.frombuffer(data, dtype=torch.uint8)
        pieces = [piece for piece in (whole[:_FIRST_BYTES], whole[_FIRST_BYTES:]) if len(piece)]
        return [(piece, dist.isend(piece, target, self._group, _TAG)) for target in targets for piece in pieces]

    def receive(self, source: int) -> Any:
        """Waits for the next object from the rank `source`."""
        data = self._read(_FIRST_BYTES, source)
        rest = _HEADER_BYTES + int.from_bytes(data[:_HEADER_BYTES]) - _FIRST_BYTES
        if rest > 0:
            data = data + self._read(rest, source)
        return pickle.loads(data[_HEADER_BYTES:])

    def _read(self, size: int, source: int) -> bytearray:
        data = bytearray(size)
        dist.recv(torch.frombuffer(data, dtype=torch.uint8), source, self._group, _TAG)
        return data


def wait_for_sends(sends: PendingSends) -> None:
    while sends:
        watchdog.wait(sends.pop()[1])
