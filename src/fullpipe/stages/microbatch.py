"""The unit of work that passes through the stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fullpipe.attention.kernels import Documents
from fullpipe.models.devices import upload

BlockArguments = tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs, with None for the hidden state


class MicrobatchObjective(Protocol):
    """One micro-batch's part in a user's objective."""

    def __call__(self, logits: Tensor) -> Tensor:
        """Records the labels' log-probabilities, and returns a surrogate loss that brings the objective's gradient."""

    def take(self, values: Tensor) -> None:
        """Records the log-probabilities of the labels, in their order."""

    def gradient(self) -> Tensor:
        """Returns the objective's gradient with respect to those log-probabilities."""


class Continuation(Protocol):
    """What ties a micro-batch to the tokens that it continues, and to the micro-batches that continue it."""

    @property
    def shares_balance_loss(self) -> bool:
        """Whether the routers' balance loss is taken over whole rows, in place of the model's own."""

    def bind_block(self, index: int, block: nn.Module) -> Callable[..., Any]:
        """Returns a function that runs the block with the keys, values and state that earlier tokens left in it."""

    def bind_model(self, model: nn.Module) -> Callable[..., Any]:
        """Returns the function that the last stage calls in place of the model."""

    def loss(self, output: Any, inputs: dict[str, Any], label_counts: Tensor | None) -> Tensor:
        """Returns the model's mean loss, with the `label_counts` that its head has not applied."""

    def add_to_balance_loss(self, model: nn.Module, routers: Sequence[Tensor], step_weight: float) -> Tensor:
        """Counts this micro-batch's router logits, and returns a surrogate loss that brings their gradient."""

    def pop_finished_losses(self) -> list[tuple[Tensor, float]]:
        """Returns the shared losses that this micro-batch's forward has completed, each with its weight."""


@dataclass(frozen=True)
class Microbatch:
    """The model's inputs for one forward pass, and what a stage needs to know about them."""

    inputs: dict[str, Any]  # keyword arguments of the model, labels included
    loss_weight: float  # its fraction of the step's labelled tokens, by which its mean loss is scaled
    seed: int  # for dropout
    num_labels: int | None = None  # counted on the host
    documents: Documents | None = None  # for fullpipe's attention; without them the model uses its native one
    host_inputs: dict[str, Any] | None = None  # the inputs before they went to the device
    continuation: Continuation | None = None  # if it holds only some tokens of its rows
    objective: MicrobatchObjective | None = None
    step_weight: float = 1.0  # the labelled tokens of the whole step
    # Where rows share tokens: how many rows have each label, in the labels' order, and how many have each token.
    label_counts: Tensor | None = None
    row_counts: Tensor | None = None
    # What the model passed to the blocks of this rank's later stages, by block.
    block_arguments: dict[int, BlockArguments] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def token_counts(self) -> Tensor | None:
        """How often each token counts, flat: never if it is padding. None if each counts once."""
        ids, mask = self.inputs["input_ids"], self.inputs.get("attention_mask")
        if self.row_counts is not None:
            return upload(self.row_counts, ids.device)
        if self.documents and min(self.documents.lengths) < 0:
            lengths = torch.tensor(self.documents.lengths, device="cpu")
            return upload((lengths > 0).repeat_interleave(lengths.abs()), ids.device)
        return mask.reshape(-1) != 0 if mask is not None and mask.shape == ids.shape else None
