"""What a rank's ops compute, and what the messages between them hold."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.schedule import Dataflow, Kind, Message, Op

Tensors = list[Any]  # of one message. A gradient may be None.


class Work(Protocol):
    """The computation behind the ops of one step, which the executor calls."""

    flow: Dataflow

    def compute(self, op: Op, inputs: Sequence[Tensors], /) -> Sequence[Tensors]:
        """Runs an op on its input messages, and returns its output messages. Both are in the order of `flow`."""

    def specs(self, message: Message, sending: bool) -> list[TensorSpec] | None:
        """Returns the shapes and dtypes of a message's tensors, or None if only the sender can tell."""


class StageWork:
    """The `Work` that runs F, R, B and W on a rank's stages. `stages` are `Stage`s, or act like them."""

    def __init__(self, stages: Mapping[int, Any], flow: Dataflow) -> None:
        self.stages, self.flow = stages, flow

    @property
    def losses(self) -> list[tuple[Tensor, float]]:
        """Each micro-batch's mean loss with its weight in the step, on the rank that has them."""
        return [pair for stage in self.stages.values() for pair in stage.losses]

    @property
    def accuracies(self) -> list[tuple[Tensor, float]]:
        return [pair for stage in self.stages.values() for pair in stage.accuracies]

    def compute(self, op: Op, inputs: Sequence[Tensors], /) -> Sequence[Tensors]:
        kind, stage = op.kind, self.stages[op.stage]
        tensors = inputs[0] if inputs else []
        if kind is Kind.F:
            return [stage.forward(op.microbatch, tensors)]
        if kind is Kind.W or kind is Kind.R:
            (stage.backward_weights if kind is Kind.W else stage.recompute)(op.microbatch)
            return []
        return [(stage.backward_input if kind is Kind.B else stage.backward)(op.microbatch, tensors)]

    def specs(self, message: Message, sending: bool) -> list[TensorSpec] | None:
        stage = self.stages[message.stage + sending * (1 if message.is_gradient else -1)]
        specs: list[TensorSpec] | None = stage.specs(message.microbatch, message.is_gradient != sending)
        return specs
