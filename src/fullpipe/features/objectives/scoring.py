"""The call of an objective on one micro-batch, on the rank that has the head.

    F of each slice    its values -> `take`                 after the last, the objective runs on them all
    B of each slice    <- `gradient`

A schedule runs a row's last F before its first B, so every gradient is there when it is asked for.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fullpipe.attention.boundaries import IGNORE_INDEX
from fullpipe.backward.graph import surrogate_loss
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.features.objectives.loss_tracker import LossTracker, graph_nodes
from fullpipe.features.objectives.objective import Metrics, Objective
from fullpipe.features.slices.slicer import HostMicrobatch
from fullpipe.head.log_probs import log_probs
from fullpipe.models.devices import upload
from fullpipe.models.tensors import map_tensors


class ObjectiveCall:
    """One micro-batch's call of the objective, made once the head has given all its log-probabilities or scores.

    `rows` has all the micro-batch's columns, and the values have `shape`. A micro-batch without labels has no inputs.
    """

    def __init__(
        self,
        objective: Objective,
        rows: dict[str, Any],
        shape: tuple[int, int],
        device: torch.device,
        training: bool,
        tracker: LossTracker,
    ) -> None:
        self._objective, self._rows = objective, rows
        self._shape, self.device = shape, device
        self._training, self._tracker = training, tracker
        self.inputs: list[ObjectiveInput] = []
        self.unlabelled_before: list[ObjectiveCall] = []
        self.unlabelled_after: list[ObjectiveCall] = []
        self.has_gradient = False  # whether the objective's result had one

    def expect_scores(self) -> None:
        """Sets up one input, which takes a classifier's scores for all rows."""
        self.inputs = [ObjectiveInput(self, np.arange(self._shape[0] * self._shape[1]))]

    def expect_log_probs(self, pieces: Sequence[HostMicrobatch], shifts: bool) -> None:
        """Sets up an input for each piece of the micro-batch, and maps its labelled tokens to their places in the rows.

        Repacking and slicing move the labelled tokens, but each row keeps their order.
        """
        labelled = self._rows["labels"].cpu().numpy() != IGNORE_INDEX
        labelled[:, 0] = False
        targets = [_targets(piece.inputs, shifts) for piece in pieces]
        real = [(ids != IGNORE_INDEX) & bool(piece.weight) for ids, piece in zip(targets, pieces, strict=True)]
        ordinals = np.hstack(real).cumsum().reshape(len(real[0]), -1) - 1
        ordinals_by_piece = np.hsplit(ordinals, np.cumsum([ids.shape[1] for ids in real])[:-1])
        self.inputs = [
            ObjectiveInput(self, np.flatnonzero(labelled)[ordinal[scored]], ids)
            for ordinal, scored, ids in zip(ordinals_by_piece, real, targets, strict=True)
        ]

    def values(self) -> Tensor:
        """Returns the log-probabilities or scores as the objective gets them, with 0 where there is no label."""
        parts = [source.values for source in self.inputs if source.values is not None]
        flat = torch.zeros(self._shape, dtype=parts[0].dtype if parts else None, device=self.device).view(-1)
        if parts:
            indices = upload(torch.from_numpy(np.concatenate([source.indices for source in self.inputs])), self.device)
            flat = flat.index_copy(0, indices, torch.cat(parts))
        return flat.view(self._shape)

    @cached_property
    def result(self) -> tuple[Tensor, Metrics]:
        """The micro-batch's terms of the loss and metrics. Read it once all values are in: it runs the objective."""
        for earlier in self.unlabelled_before:
            _ = earlier.result
        leaves = [source.values.requires_grad_(self._training) for source in self.inputs if source.values is not None]
        try:
            outcome = self._call()
        except FullpipeError as error:
            self._tracker.record_failure(error)
            outcome = torch.zeros((), device=self.device), {}
        for values in leaves:
            values.requires_grad_(False)
        for later in self.unlabelled_after:
            _ = later.result
        return outcome

    def _call(self) -> tuple[Tensor, Metrics]:
        """Runs the objective and its backward, and turns any exception of the user's code into a FullpipeError."""
        with torch.set_grad_enabled(self._training), torch.autocast(self.device.type, enabled=False):
            values, rows = self.values(), map_tensors(lambda t: t.to(self.device, copy=True), self._rows)
            inputs = graph_nodes(values)
            try:
                with self._tracker.checking_collectives("the objective"):
                    loss, metrics = self._objective(values, rows)
                self.has_gradient = loss.requires_grad
                if loss.requires_grad:
                    self._tracker.record_parameters(loss, inputs)
                    loss.backward()
            except FullpipeError:
                raise
            except Exception as error:  # a user's code raises what it likes
                raise FullpipeError(
                    f"on values of shape {self._shape} and the columns {', '.join(map(str, rows))}, the objective "
                    f"raises {type(error).__name__} ({summarize_error(error)}); mend it, or the batch."
                ) from error
        return loss.detach(), metrics


def chain_unlabelled(calls: Sequence[ObjectiveCall]) -> None:
    """Attaches each call without labels, which passes no stage, to a neighbour, so that all calls run in order."""
    labelled = [call for call in calls if call.inputs]
    waiting: list[ObjectiveCall] = []
    for call in calls:
        if call.inputs:
            call.unlabelled_before, waiting = waiting, []
        else:
            waiting.append(call)
    if labelled:
        labelled[-1].unlabelled_after = waiting


@dataclass(eq=False)
class ObjectiveInput:
    """The values that one micro-batch or slice gives the objective: scores, or its labels' log-probabilities."""

    call: ObjectiveCall
    indices: Any  # of the values among the micro-batch's. Empty if the slice's only label is a dummy.
    targets: Any = None
    values: Tensor | None = None
    _count: int = 0  # of the values that the head gave, a dummy label's included

    def __call__(self, logits: Tensor) -> Tensor:
        """Takes the values from `logits`, and returns a loss of 0 whose backward brings the objective's gradient."""
        if self.targets is None:
            values = logits.flatten().to(torch.promote_types(logits.dtype, torch.float32))
        else:
            scored = np.flatnonzero(self.targets != IGNORE_INDEX)
            places, targets = upload(torch.from_numpy(np.stack([scored, self.targets.ravel()[scored]])), logits.device)
            values = log_probs(logits, places, targets)
        self.take(values.detach())
        return surrogate_loss(values, self.gradient)

    def take(self, values: Tensor) -> None:
        """Stores the values for the objective. If a step runs forward twice, the first values count."""
        self._count = len(values)
        self.values = values[: len(self.indices)].detach() if self.values is None else self.values

    def gradient(self) -> Tensor:
        """Returns the objective's gradient for these values, and runs the objective if it has not run yet."""
        assert self.values is not None
        _ = self.call.result  # which leaves the gradients
        grad = torch.zeros_like(self.values) if self.values.grad is None else self.values.grad
        return torch.nn.functional.pad(grad, (0, self._count - len(grad)))


def _targets(inputs: dict[str, Any], shifts: bool) -> Any:
    """Returns the label that each token's logits are scored against, as a numpy array."""
    if (given := inputs.get("shift_labels")) is not None:
        return given.numpy()
    labels = inputs["labels"].cpu().numpy()
    return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE_INDEX) if shifts else labels
