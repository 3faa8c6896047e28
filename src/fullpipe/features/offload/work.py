"""The part of activation offload that wraps a step's work."""

from collections.abc import Sequence

from fullpipe.features.offload.activations import Offloader
from fullpipe.schedule import Copy, Instruction, Kind, Op
from fullpipe.stages.work import Tensors, Work


class OffloadingWork:
    """A `Work` that lets the offloader capture each F whose activations the program copies to the host."""

    def __init__(self, work: Work, offloader: Offloader, code: Sequence[Instruction]) -> None:
        self._work, self._offloader = work, offloader
        self.flow, self.specs = work.flow, work.specs
        self.offloaded_ops = {Op(Kind.F, copy.stage, copy.microbatch) for copy in code if isinstance(copy, Copy)}

    def compute(self, op: Op, inputs: Sequence[Tensors], /) -> Sequence[Tensors]:
        if op not in self.offloaded_ops:
            return self._work.compute(op, inputs)
        with self._offloader.capture(op.stage, op.microbatch):
            return self._work.compute(op, inputs)
