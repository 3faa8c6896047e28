"""A step's work, with the activations that its program copies to the host saved so that they can travel."""

from collections.abc import Sequence

from fullpipe.features.offload.activations import Offloader
from fullpipe.schedule import Copy, Instruction, Kind, Op
from fullpipe.stages.work import Tensors, Work


class OffloadingWork:
    def __init__(self, work: Work, offloader: Offloader, code: Sequence[Instruction]) -> None:
        self._work, self._offloader, self.flow, self.specs = work, offloader, work.flow, work.specs
        self.chosen = {Op(Kind.F, one.stage, one.microbatch) for one in code if isinstance(one, Copy)}

    def compute(self, op: Op, given: Sequence[Tensors]) -> Sequence[Tensors]:
        if op not in self.chosen:
            return self._work.compute(op, given)
        with self._offloader.saving(op.stage, op.microbatch):
            return self._work.compute(op, given)
