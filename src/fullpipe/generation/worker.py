"""One rank's part in each tick: its forward passes, and its control messages."""

import math
import pickle
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.distributed.mesh import Mesh
from fullpipe.generation.forward_passes import ForwardPass, forward_passes
from fullpipe.generation.graphs import DecodeGraphs
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_runner import ModelRunner
from fullpipe.generation.program import DecodeProgram
from fullpipe.generation.sampling import sample_batch
from fullpipe.generation.scheduled_batch import SamplerOutput, ScheduledBatch
from fullpipe.launch import watchdog
from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.stages.cut import LanguageModelCut

IDLE, CLOSED = "idle", "closed"  # what the driver broadcasts in place of a batch
_HEADER_BYTES, _FIRST_BYTES = 8, 4096  # what does not fit the first message follows in a second
_TAG = 1  # where Gloo carries the hidden states too, this keeps out of their posting order

_InFlight = dict[int, tuple[ScheduledBatch, Sequence[ForwardPass]]]  # by the tick in which each batch started


class _ControlChannel:
    """A point-to-point channel for small pickled objects, on Gloo."""

    def __init__(self, mesh: Mesh) -> None:
        self._group = mesh.control_group
        self._pending: deque[tuple[int, Tensor, Any]] = deque()  # each send's tick, buffer and work

    def send(self, value: object, targets: list[int], tick: int = 0) -> None:
        """Starts sending `value` to the ranks `targets`. Its buffer is kept until `wait_for_sends` reaches `tick`."""
        body = pickle.dumps(value)
        data = bytearray((len(body).to_bytes(_HEADER_BYTES) + body).ljust(_FIRST_BYTES))
        whole = torch.frombuffer(data, dtype=torch.uint8)
        pieces = [piece for piece in (whole[:_FIRST_BYTES], whole[_FIRST_BYTES:]) if len(piece)]
        for target in targets:
            self._pending += [(tick, piece, dist.isend(piece, target, self._group, _TAG)) for piece in pieces]

    def wait_for_sends(self, until_tick: float) -> None:
        while self._pending and self._pending[0][0] <= until_tick:
            _, _buffer, work = self._pending.popleft()
            watchdog.wait(work)

    def receive(self, source: int) -> Any:
        data = self._read(_FIRST_BYTES, source)
        rest = _HEADER_BYTES + int.from_bytes(data[:_HEADER_BYTES]) - _FIRST_BYTES
        if rest > 0:
            data = data + self._read(rest, source)
        return pickle.loads(data[_HEADER_BYTES:])

    def _read(self, size: int, source: int) -> bytearray:
        data = bytearray(size)
        dist.recv(torch.frombuffer(data, dtype=torch.uint8), source, self._group, _TAG)
        return data


@dataclass
class _InferenceStage:
    """What the executor runs in place of a training stage. A micro-batch's index is the tick of its batch."""

    cut: LanguageModelCut
    batches: _InFlight
    sampled: deque[list[SamplerOutput]] | None  # receives the results, on the rank that samples

    def specs(self, index: int, output: bool) -> list[TensorSpec]:
        """Returns the shapes and dtypes of the hidden states that the stage receives, or with `output` sends."""
        return [self.cut.hidden_spec(*forward.shape, output) for forward in self.batches[index][1]]

    def forward(self, index: int, inputs: list[Tensor]) -> list[Tensor]:
        """Returns the hidden states for the next stage. The last stage samples instead, and returns none."""
        batch, passes = self.batches[index]
        outputs = [forward.run(self.cut, inputs[at] if inputs else None) for at, forward in enumerate(passes)]
        if not self.cut.last:
            return outputs
        if self.sampled is not None:
            self.sampled.append(sample_batch(outputs[0] if len(outputs) == 1 else torch.cat(outputs), batch.rows))
        return []


class Worker:
    """One rank's batches in flight. Batches go out from the driver, and sampled tokens come back to it."""

    def __init__(
        self, runner: ModelRunner, program: DecodeProgram, kv_cache: KVCache, graphs: DecodeGraphs | None
    ) -> None:
        mesh = runner.mesh
        width, offset = mesh.ep * mesh.tp, mesh.ep_rank * mesh.tp + mesh.tp_rank  # a stage's ranks get the same batch
        ranks = [mesh.global_rank_of(pp) - offset + other for pp in range(mesh.pp) for other in range(width)]
        self._driver, *self._followers = ranks
        self._sampler = ranks[runner.placement[-1] * width]
        self.is_driver = mesh.rank == self._driver
        self._runner, self._program = runner, program
        self._kv_cache, self._graphs = kv_cache, graphs
        self._channel = _ControlChannel(mesh)
        self._batches: _InFlight = {}
        self._sampled: deque[list[SamplerOutput]] = deque()
        sampled = self._sampled if mesh.rank == self._sampler else None
        self._stages = {index: _InferenceStage(cut, self._batches, sampled) for index, cut in runner.cuts.items()}

    @watchdog.enforce_timeout("generating")
    def run_tick(self, tick: int, batch: ScheduledBatch | None) -> None:
        """Runs this rank's stages for one tick, in which `batch`, if any, enters the pipeline."""
        if self.is_driver:
            self._channel.send((tick, batch), self._followers, tick)
        self._free_sends(until_tick=tick - self._program.result_lag)
        if batch:
            self._batches[tick] = batch, forward_passes(self._runner.model, self._kv_cache, batch, self._graphs)
        due = self._program.instructions_at(self._runner.mesh.pp_rank, tick)
        self._runner.execute([instruction for start, instruction in due if start in self._batches], self._stages)
        if self._sampled and not self.is_driver:
            self._channel.send(self._sampled.popleft(), [self._driver], tick)

    @watchdog.enforce_timeout("waiting for the last stage's tokens")
    def receive_oldest_outputs(self) -> list[SamplerOutput]:
        """Waits on the driver for the sampler's outputs for the oldest batch in flight."""
        return self._sampled.popleft() if self._sampler == self._driver else self._channel.receive(self._sampler)

    @watchdog.enforce_timeout("generating")
    def broadcast_status(self, status: str) -> None:
        """Tells the other ranks that the engine is idle or closed. No batch may be in flight."""
        self._channel.send(status, self._followers)
        self._free_sends(until_tick=math.inf)

    def follow_driver(self) -> None:
        """Runs the ticks that the driver sends, until it closes. The timeout does not apply while it is idle."""
        message: Any = IDLE
        while message != CLOSED:
            with nullcontext() if message == IDLE else watchdog.enforce_timeout("waiting for the next batch"):
                message = self._channel.receive(self._driver)
            if message in (IDLE, CLOSED):
                self._free_sends(until_tick=math.inf)
            else:
                self.run_tick(*message)

    def _free_sends(self, until_tick: float) -> None:
        """Frees the send buffers of the batches that started up to `until_tick`, which must all have ended."""
        self._channel.wait_for_sends(until_tick)
        for start in [start for start in self._batches if start <= until_tick]:
            self._runner.execute(self._program.free_sends(self._runner.mesh.pp_rank, start), {})
            del self._batches[start]
