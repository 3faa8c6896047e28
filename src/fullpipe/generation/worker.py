"""One rank's forward passes in each tick."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fullpipe.generation.forward_passes import ForwardPass, forward_passes
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_runner import ModelRunner
from fullpipe.generation.program import DecodeProgram
from fullpipe.generation.sampling import sample_batch
from fullpipe.generation.scheduled_batch import SamplerOutput, ScheduledBatch
from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.stages.cut import LanguageModelCut

_InFlight = dict[int, tuple[ScheduledBatch, Sequence[ForwardPass]]]  # by the tick in which each batch started


@dataclass
class _InferenceStage:
    """What the executor runs in place of a training stage. A micro-batch's index is the tick of its batch."""

    cut: LanguageModelCut
    batches: _InFlight
    sampled: list[list[SamplerOutput]] | None  # receives the results, on the rank that samples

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
    """The batches in flight on one rank, which it moves through its stages tick by tick."""

    def __init__(self, runner: ModelRunner, program: DecodeProgram, kv_cache: KVCache, samples: bool) -> None:
        self._runner, self._program = runner, program
        self._kv_cache = kv_cache
        self._batches: _InFlight = {}
        self._sampled: list[list[SamplerOutput]] = []
        sampled = self._sampled if samples else None
        self._stages = {index: _InferenceStage(cut, self._batches, sampled) for index, cut in runner.cuts.items()}

    def run_tick(self, tick: int, batch: ScheduledBatch | None) -> list[SamplerOutput] | None:
        """Runs one tick. On the rank that samples, returns the outputs of the batch that left the pipeline, if any."""
        self.free_batches(until_tick=tick - self._program.result_lag)
        if batch:
            self._batches[tick] = batch, forward_passes(self._runner.model, self._kv_cache, batch)
        due = self._program.instructions_at(self._runner.mesh.pp_rank, tick)
        self._runner.execute([instruction for start, instruction in due if start in self._batches], self._stages)
        return self._sampled.pop() if self._sampled else None

    def free_batches(self, until_tick: float) -> None:
        """Frees the send buffers of the batches that started up to `until_tick`, which must all have ended."""
        for start in [start for start in self._batches if start <= until_tick]:
            self._runner.execute(self._program.free_sends(self._runner.mesh.pp_rank, start), {})
            del self._batches[start]
