"""Point-to-point messages, written to NCCL's rules: no tags, so posting order alone matches them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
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
    """Sends warm-up messages on every pipeline link, in one global order: NCCL blocks until both peers first meet."""
    if links and mesh.device.type == "cuda":
        warming.warm_up_autograd_thread(mesh.device)
    for low, high in links:
        mesh.connect(low, high)
        for size, (source, target) in product(warming.warmup_sizes(mesh.comm_device), ((low, high), (high, low))):
            if mesh.pp_rank == source:
                watchdog.wait(mesh.isend(torch.zeros(size, device=mesh.comm_device), target))
            elif mesh.pp_rank == target:
                watchdog.wait(mesh.irecv(torch.empty(size, device=mesh.comm_device), source))


class Transport:
    """Sends and receives the messages between stages, and keeps each tensor alive until its message is waited for.

    Tensor-parallel ranks all hold the same boundary tensor. Each sends one piece of it over the link, and the receivers
    all-gather the pieces within their node. Under sequence parallelism each keeps its own piece.

    A message without `specs` travels in an envelope, of the size that both ends remember from the step before. One that
    has grown is sent again out of band, over Gloo under a tag of its own, which keeps it out of the posting order.
    Between GPUs a copy of each header goes that way too, since reading it from the envelope would be a host-device
    sync.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._device = mesh, mesh.comm_device
        self._sending: dict[Message, list[tuple[Tensor, Any]]] = {}
        self._receiving: dict[Message, Callable[[], list[Tensor | None]]] = {}  # each waits, and returns the tensors
        self._sends_host_headers = self._device.type != "cpu"
        self._envelope_sizes: dict[Message, int] = {}

    def send(self, message: Message, tensors: Sequence[Tensor | None], specs: Sequence[TensorSpec] | None) -> None:
        """Posts the message's sends without waiting. A tensor that is None is sent as zeros of its spec."""
        if specs is None:
            self._sending[message] = self._send_envelope(message, tensors)
        else:
            pieces = [self._local_piece(tensor, spec) for tensor, spec in zip(tensors, specs, strict=True)]
            self._sending[message] = [
                (piece, self._mesh.isend(piece, message.target)) for piece in pieces if len(piece)
            ]

    def receive(self, message: Message, specs: Sequence[TensorSpec] | None) -> None:
        """Allocates the message's buffers and posts its receives without waiting."""
        if specs is None:
            expected = self._envelope_sizes.get(message, envelope.MIN_BYTES)
            header = buffer = torch.empty(expected, dtype=torch.uint8, device=self._device)
            handles = [self._mesh.irecv(buffer, message.source)]
            if self._sends_host_headers:
                source = self._mesh.global_rank_of(message.source)
                header = torch.empty(envelope.HEADER_COPY_BYTES, dtype=torch.uint8, device="cpu")
                handles.append(dist.irecv(header, source, self._mesh.control_group, _tag(message)))
            self._receiving[message] = partial(self._receive_envelope, message, buffer, header, handles)
        else:
            posted = [self._post_receive(spec, message.source) for spec in specs]
            self._receiving[message] = lambda: [self._finish_receive(*receive) for receive in posted]

    def await_receive(self, message: Message) -> list[Tensor | None]:
        return self._receiving.pop(message)()

    def free_send(self, message: Message) -> None:
        """Waits for a posted send and frees its buffers."""
        for _, handle in self._sending.pop(message):
            watchdog.wait(handle)

    def _send_envelope(self, message: Message, tensors: Sequence[Tensor | None]) -> list[Any]:
        expected = self._envelope_sizes.get(message, envelope.MIN_BYTES)
        buffer, size = envelope.pack(tensors, expected, self._device)
        self._update_envelope_size(message, size, expected)
        out_of_band = [envelope.header_on_host(tensors)] if self._sends_host_headers else []
        if size > expected:
            out_of_band.append(buffer.cpu())
        sends = [(buffer, self._mesh.isend(buffer[:expected], message.target))]
        target = self._mesh.global_rank_of(message.target)
        return sends + [(t, dist.isend(t, target, self._mesh.control_group, _tag(message))) for t in out_of_band]

    def _receive_envelope(self, message: Message, buffer: Tensor, header: Tensor, handles: Any) -> list[Tensor | None]:
        for handle in handles:
            watchdog.wait(handle)
        size, prefix = envelope.read_header(header)
        self._update_envelope_size(message, size, len(buffer))
        if size > len(buffer):
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
            dist.recv(buffer, self._mesh.global_rank_of(message.source), self._mesh.control_group, _tag(message))
        return envelope.unpack(buffer, prefix, self._mesh.device)

    def _update_envelope_size(self, message: Message, size: int, expected: int) -> None:
        """Changes the size to expect next step if this envelope outgrew it, or filled less than half of it."""
        if not expected / 2 <= size <= expected:
            self._envelope_sizes[message] = max(size, envelope.MIN_BYTES)

    def _num_pieces(self, spec: TensorSpec) -> int:
        """Returns into how many pieces the tensor-parallel ranks split a tensor to send it."""
        return 1 if isinstance(spec, ShardedTensorSpec) else self._mesh.tp

    def _local_piece(self, tensor: Tensor | None, spec: TensorSpec) -> Tensor:
        """Returns the flat piece that this tensor-parallel rank sends, after checking the tensor against `spec`."""
        if tensor is None:
            tensor = torch.zeros(spec.shape, dtype=spec.dtype, device=self._device)
        elif (tensor.shape, tensor.dtype) != spec:  # a short message or another type would pass either backend
            raise FullpipeError(
                f"a stage gave a {tensor.dtype} tensor of shape {tuple(tensor.shape)} where its peer expects "
                f"{spec.dtype} {spec.shape}; a boundary must follow the rows and length of input_ids."
            )
        flat, tp = tensor.contiguous().view(-1), self._num_pieces(spec)
        if tp > 1 and len(flat):
            flat = torch.nn.functional.pad(flat, (0, -len(flat) % tp)).view(tp, -1)[self._mesh.tp_rank].clone()
        return flat.to(self._device)

    def _post_receive(self, spec: TensorSpec, source: int) -> tuple[TensorSpec, Tensor, Any]:
        piece = torch.empty(-(-math.prod(spec.shape) // self._num_pieces(spec)), dtype=spec.dtype, device=self._device)
        return spec, piece, self._mesh.irecv(piece, source) if len(piece) else None

    def _finish_receive(self, spec: TensorSpec, piece: Tensor, handle: Any) -> Tensor:
        """Waits for this rank's piece, all-gathers the other pieces, and returns the tensor in its shape."""
        flat, tp = piece, self._num_pieces(spec)
        if handle is not None:
            watchdog.wait(handle)
            if tp > 1:
                flat = piece.new_empty(tp * len(piece))
                dist.all_gather(list(flat.chunk(tp)), piece, self._mesh.submesh("tp").get_group())
        return flat[: math.prod(spec.shape)].view(spec.shape).to(self._mesh.device)


def _tag(message: Message) -> int:
    """Returns the message's Gloo tag. Only numbers go in, since None and strings hash differently in each process."""
    numbers = message.is_gradient, message.stage, message.microbatch, message.source, message.target
    return 1 + hash(numbers) % ((1 << 31) - 1)
