"""The unit of work that passes through the stages."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from fullpipe.attention.kernels import Documents
from fullpipe.features.slices.carry import Slice


class MicrobatchObjective(Protocol):
    """A micro-batch's or a slice's side of an objective."""

    def __call__(self, logits: Tensor) -> Tensor:
        """In place of the model's own loss. It takes the values and brings their gradient itself."""

    def take(self, values: Tensor) -> None:
        """The log-probabilities of the labels, in their order."""

    def gradient(self) -> Tensor: ...


@dataclass(frozen=True)
class Microbatch:
    inputs: dict[str, Any]  # keyword arguments of the model, labels included
    loss_weight: float  # its part of the step's labelled tokens, by which its mean loss is scaled
    seed: int  # for dropout
    num_labels: int | None = None  # how many labels it has, counted on the host
    documents: Documents | None = None  # for fullpipe's attention; without them the model uses its own
    host_inputs: dict[str, Any] | None = None  # the inputs before they went to the device
    continuation: Slice | None = None  # if it is only a part of its rows
    objective: MicrobatchObjective | None = None
    # What the model passed to blocks of this rank's later stages, beside the hidden state, by block.
    block_arguments: dict[int, tuple[tuple[Any, ...], dict[str, Any]]] = field(
        default_factory=dict, init=False, compare=False
    )
