"""Small objects between the ranks of one replica, on Gloo. Sending does not block."""

import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.distributed.mesh import Mesh
from fullpipe.launch import watchdog

PendingSends = list[tuple[Tensor, Any]]

_HEADER, _FIRST = 8, 4096  # bytes; what does not fit the first message follows in a second
_TAG = 1  # where Gloo carries the hidden states too, this keeps out of their posting order


class ControlChannel:
    def __init__(self, mesh: Mesh) -> None:
        self._group = mesh.control_group

    def send(self, value: object, targets: list[int]) -> PendingSends:
        """Keep the result until `finish`."""
        body = pickle.dumps(value)
        data = bytearray((len(body).to_bytes(_HEADER) + body).ljust(_FIRST))
        whole = torch.frombuffer(data, dtype=torch.uint8)
        pieces = [piece for piece in (whole[:_FIRST], whole[_FIRST:]) if len(piece)]
        return [(piece, dist.isend(piece, target, self._group, _TAG)) for target in targets for piece in pieces]

    def receive(self, source: int) -> Any:
        data = self._read(_FIRST, source)
        if (rest := _HEADER + int.from_bytes(data[:_HEADER]) - _FIRST) > 0:
            data = data + self._read(rest, source)
        return pickle.loads(data[_HEADER:])

    def _read(self, size: int, source: int) -> bytearray:
        data = bytearray(size)
        dist.recv(torch.frombuffer(data, dtype=torch.uint8), source, self._group, _TAG)
        return data


def wait_for_sends(sending: PendingSends) -> None:
    while sending:
        watchdog.wait(sending.pop()[1])
