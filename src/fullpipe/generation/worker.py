"""One rank's part of each beat."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fullpipe.generation.cache.padded import States
from fullpipe.generation.cache.store import Store
from fullpipe.generation.host import Host
from fullpipe.generation.parts import Part, parts_of
from fullpipe.generation.program import Route
from fullpipe.generation.sampling import draw
from fullpipe.generation.turn import Drawn, Turn
from fullpipe.models.inspection.structure import Spec
from fullpipe.stages.cut import LanguageModelCut


@dataclass
class _Stage:
    """What the executor runs in place of a training stage. Its micro-batches are turns."""

    cut: LanguageModelCut
    turns: dict[int, tuple[Turn, Sequence[Part]]]
    drawn: list[list[Drawn]] | None  # where the results go, on the rank that draws them

    def specs(self, index: int, output: bool) -> list[Spec]:
        return [self.cut.hidden_spec(*part.shape, output) for part in self.turns[index][1]]

    def forward(self, index: int, inputs: list[Tensor]) -> list[Tensor]:
        turn, parts = self.turns[index]
        outputs = [part.run(self.cut, inputs[at] if inputs else None) for at, part in enumerate(parts)]
        if not self.cut.last:
            return outputs
        if self.drawn is not None:
            self.drawn.append(draw(outputs[0] if len(outputs) == 1 else torch.cat(outputs), turn.rows))
        return []


class Worker:
    def __init__(self, host: Host, route: Route, store: Store, draws: bool) -> None:
        self._host, self._route, self._rank = host, route, host.mesh.pp_rank
        self._store, self._states = store, States()
        self._turns: dict[int, tuple[Turn, Sequence[Part]]] = {}  # by the beat in which they started
        self._drawn: list[list[Drawn]] = []
        self._stages = {
            index: _Stage(cut, self._turns, self._drawn if draws else None) for index, cut in host.cuts.items()
        }

    def run(self, beat: int, turn: Turn | None) -> list[Drawn] | None:
        """The results of the turn that ended in this beat, on the rank that draws them."""
        self.free(beat - self._route.wait)
        if turn:
            self._turns[beat] = turn, parts_of(self._host.model, self._store, self._states, turn)
        work = self._route.work(self._rank, beat)
        self._host.execute([instruction for start, instruction in work if start in self._turns], self._stages)
        return self._drawn.pop() if self._drawn else None

    def free(self, until: float) -> None:
        """The turns up to this beat have ended."""
        for start in [start for start in self._turns if start <= until]:
            self._host.execute(self._route.frees(self._rank, start), {})
            del self._turns[start]
