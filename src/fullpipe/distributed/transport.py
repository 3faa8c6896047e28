"""Point-to-point messages, written to NCCL's rules: no tags, so posting order alone matches them."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.distributed import envelope, warming
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.launch import watchdog
from fullpipe.models.inspection.structure import ShardedTensorSpec, TensorSpec
from fullpipe.schedule.instructions import Message


def warm_up_links(mesh: Mesh, links: Sequence[tuple[int, int]]) -> None:
    """Make first contact on every link, in one global order: NCCL blocks there until both peers are present."""
    if links and mesh.device.type == "cuda":
        warming.warm_up_autograd_thread(mesh.device)
    for low, high in links:
        for size, (source, target) in product(warming.warmup_sizes(mesh.comm_device), ((low, high), (high, low))):
            if mesh.pp_rank == source:
                dist.send(torch.zeros(size, device=mesh.comm_device), mesh.global_rank_of(target))
            elif mesh.pp_rank == target:
                dist.recv(torch.empty(size, device=mesh.comm_device), mesh.global_rank_of(source))


class Transport:
    """The messages that are under way. A handle and its tensor live until the message is awaited.

    Tensor-parallel ranks all hold the same boundary tensor. Each sends one piece of it over the link, and the receivers
    put the pieces together within their node. Under sequence parallelism each keeps its own piece.

    A message without `specs` travels in an envelope, of the size that both ends remember from the step before. One that
    has grown follows on the side, over Gloo under a tag of its own, and so keeps out of the posting order. Between
    GPUs a copy of each header goes that way too, since reading it from the envelope would make the host wait.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._wire = mesh, mesh.comm_device
        self._sending: dict[Message, list[tuple[Tensor, Any]]] = {}
        self._receiving: dict[Message, list[tuple[TensorSpec, Tensor, Any]]] = {}
        self._envelopes: dict[Message, tuple[Tensor, Any]] = {}
        self._previews: dict[Message, tuple[Tensor, Any]] = {}
        self._previewing = self._wire.type != "cpu"
        self._sizes: dict[Message, int] = {}

    def send(self, message: Message, tensors: Sequence[Tensor | None], specs: Sequence[TensorSpec] | None) -> None:
        target = self._mesh.global_rank_of(message.target)
        if specs is None:
            self._sending[message] = self._send_envelope(message, tensors, target)
        else:
            pieces = [
                self._piece(self._checked(tensor, spec), self._ways(spec))
                for tensor, spec in zip(tensors, specs, strict=True)
            ]
            self._sending[message] = [(piece, dist.isend(piece, target)) for piece in pieces if piece.numel()]

    def receive(self, message: Message, specs: Sequence[TensorSpec] | None) -> None:
        if specs is None:
            buffer = torch.empty(self._sizes.get(message, envelope.MIN_BYTES), dtype=torch.uint8, device=self._wire)
            self._envelopes[message] = buffer, dist.irecv(buffer, self._mesh.global_rank_of(message.source))
            if self._previewing:
                header, source = (
                    torch.empty(envelope.HEADER_COPY_BYTES, dtype=torch.uint8, device="cpu"),
                    message.source,
                )
                handle = dist.irecv(header, self._mesh.global_rank_of(source), self._mesh.control_group, _tag(message))
                self._previews[message] = header, handle
        else:
            self._receiving[message] = [self._post(spec, message.source) for spec in specs]

    def await_receive(self, message: Message) -> list[Tensor | None]:
        if message in self._envelopes:
            return self._open_envelope(message, *self._envelopes.pop(message))
        return [self._join(*posted) for posted in self._receiving.pop(message)]

    def free_send(self, message: Message) -> None:
        for _, handle in self._sending.pop(message):
            watchdog.wait(handle)

    def _send_envelope(self, message: Message, tensors: Sequence[Tensor | None], target: int) -> list[Any]:
        expected = self._sizes.get(message, envelope.MIN_BYTES)
        buffer, size = envelope.pack(tensors, expected, self._wire)
        self._remember(message, size, expected)
        start, aside = buffer[:expected], [envelope.header_on_host(tensors)] if self._previewing else []
        if size > expected:
            aside.append(buffer.cpu())
        return [
            (start, dist.isend(start, target)),
            *((part, dist.isend(part, target, self._mesh.control_group, _tag(message))) for part in aside),
        ]

    def _open_envelope(self, message: Message, buffer: Tensor, handle: Any) -> list[Tensor | None]:
        watchdog.wait(handle)
        header = buffer
        if self._previewing:
            header, handle = self._previews.pop(message)
            watchdog.wait(handle)
        (size, start), expected = envelope.read_header(header), buffer.numel()
        self._remember(message, size, expected)
        if size > expected:
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
            dist.recv(buffer, self._mesh.global_rank_of(message.source), self._mesh.control_group, _tag(message))
        return envelope.unpack(buffer, start, self._mesh.device)

    def _remember(self, message: Message, size: int, expected: int) -> None:
        if not expected / 2 <= size <= expected:
            self._sizes[message] = max(size, envelope.MIN_BYTES)

    def _ways(self, spec: TensorSpec) -> int:
        return 1 if isinstance(spec, ShardedTensorSpec) else self._mesh.tp

    def _piece(self, tensor: Tensor, tp: int) -> Tensor:
        flat = tensor.contiguous().view(-1)
        if tp > 1 and len(flat):
            flat = torch.nn.functional.pad(flat, (0, -len(flat) % tp)).view(tp, -1)[self._mesh.tp_rank].clone()
        return flat.to(self._wire)

    def _post(self, spec: TensorSpec, source: int) -> tuple[TensorSpec, Tensor, Any]:
        piece = torch.empty(-(-math.prod(spec.shape) // self._ways(spec)), dtype=spec.dtype, device=self._wire)
        return spec, piece, dist.irecv(piece, self._mesh.global_rank_of(source)) if len(piece) else None

    def _join(self, spec: TensorSpec, piece: Tensor, handle: Any) -> Tensor:
        flat, tp = piece, self._ways(spec)
        if handle is not None:
            watchdog.wait(handle)
            if tp > 1:
                flat = piece.new_empty(tp * len(piece))
                dist.all_gather(list(flat.chunk(tp)), piece, self._mesh.submesh("tp").get_group())
        return flat[: math.prod(spec.shape)].view(spec.shape).to(self._mesh.device)

    def _checked(self, tensor: Tensor | None, spec: TensorSpec) -> Tensor:
        if tensor is None:
            return torch.zeros(spec.shape, dtype=spec.dtype, device=self._wire)
        # Neither backend checks this: a short message or another type would pass in silence.
        if (tensor.shape, tensor.dtype) != spec:
            raise FullpipeError(
                f"a stage gave a {tensor.dtype} tensor of shape {tuple(tensor.shape)} where its peer expects "
                f"{spec.dtype} {spec.shape}; a boundary must follow the rows and length of input_ids."
            )
        return tensor


def _tag(message: Message) -> int:
    """A tuple of numbers has the same hash in every process. None and strings do not."""
    numbers = message.is_gradient, message.stage, message.microbatch, message.source, message.target
    return 1 + hash(numbers) % ((1 << 31) - 1)
