"""One rank's part of each beat."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fullpipe.generation.forward_passes import ForwardPass, forward_passes
from fullpipe.generation.kv_cache.padded import RecurrentStates
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_runner import ModelRunner
from fullpipe.generation.program import DecodeProgram
from fullpipe.generation.sampling import sample_batch
from fullpipe.generation.scheduled_batch import SamplerOutput, ScheduledBatch
from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.stages.cut import LanguageModelCut


@dataclass
class _InferenceStage:
    """What the executor runs in place of a training stage. Its micro-batches are turns."""

    cut: LanguageModelCut
    turns: dict[int, tuple[ScheduledBatch, Sequence[ForwardPass]]]
    drawn: list[list[SamplerOutput]] | None  # where the results go, on the rank that draws them

    def specs(self, index: int, output: bool) -> list[TensorSpec]:
        return [self.cut.hidden_spec(*part.shape, output) for part in self.turns[index][1]]

    def forward(self, index: int, inputs: list[Tensor]) -> list[Tensor]:
        turn, parts = self.turns[index]
        outputs = [part.run(self.cut, inputs[at] if inputs else None) for at, part in enumerate(parts)]
        if not self.cut.last:
            return outputs
        if self.drawn is not None:
            self.drawn.append(sample_batch(outputs[0] if len(outputs) == 1 else torch.cat(outputs), turn.rows))
        return []


class Worker:
    def __init__(self, host: ModelRunner, route: DecodeProgram, store: KVCache, draws: bool) -> None:
        self._host, self._route, self._rank = host, route, host.mesh.pp_rank
        self._store, self._states = store, RecurrentStates()
        self._turns: dict[int, tuple[ScheduledBatch, Sequence[ForwardPass]]] = {}  # by the beat in which they started
        self._drawn: list[list[SamplerOutput]] = []
        self._stages = {
            index: _InferenceStage(cut, self._turns, self._drawn if draws else None) for index, cut in host.cuts.items()
        }

    def run(self, beat: int, turn: ScheduledBatch | None) -> list[SamplerOutput] | None:
        """The results of the turn that ended in this beat, on the rank that draws them."""
        self.free(beat - self._route.result_lag)
        if turn:
            self._turns[beat] = turn, forward_passes(self._host.model, self._store, self._states, turn)
        work = self._route.instructions_at(self._rank, beat)
        self._host.execute([instruction for start, instruction in work if start in self._turns], self._stages)
        return self._drawn.pop() if self._drawn else None

    def free(self, until: float) -> None:
        """The turns up to this beat have ended."""
        for start in [start for start in self._turns if start <= until]:
            self._host.execute(self._route.free_sends(self._rank, start), {})
            del self._turns[start]
