"""One micro-batch under an objective, on the rank that has the head.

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
    """`rows` has all the micro-batch's columns, and the values have `shape`. It may have no piece at all."""

    def __init__(
        self,
        objective: Objective,
        rows: dict[str, Any],
        shape: tuple[int, int],
        device: torch.device,
        training: bool,
        findings: LossTracker,
    ) -> None:
        self._objective, self._rows, self._shape, self.device = objective, rows, shape, device
        self._training, self._tracker = training, findings
        self.inputs: list[ObjectiveInput] = []
        self.unlabelled_before: list[ObjectiveCall] = []
        self.unlabelled_after: list[ObjectiveCall] = []
        self.has_gradient = False  # whether the objective's result had one

    def expect_scores(self) -> None:
        self.inputs = [ObjectiveInput(self, np.arange(self._shape[0] * self._shape[1]))]

    def expect_log_probs(self, pieces: Sequence[HostMicrobatch], shifts: bool) -> None:
        """Repacking and slicing move the labelled tokens, but each row keeps their order."""
        labelled = self._rows["labels"].cpu().numpy() != IGNORE_INDEX
        labelled[:, 0] = False
        targets = [_targets(piece.inputs, shifts) for piece in pieces]
        real = [(own != IGNORE_INDEX) & bool(piece.weight) for own, piece in zip(targets, pieces, strict=True)]
        turns = np.hstack(real).cumsum().reshape(len(real[0]), -1) - 1
        turns_of = np.hsplit(turns, np.cumsum([own.shape[1] for own in real])[:-1])
        self.inputs = [
            ObjectiveInput(self, np.flatnonzero(labelled)[turn[scored]], own)
            for turn, scored, own in zip(turns_of, real, targets, strict=True)
        ]

    def values(self) -> Tensor:
        """As the objective gets them."""
        taken = [share.values for share in self.inputs if share.values is not None]
        flat = torch.zeros(self._shape, dtype=taken[0].dtype if taken else None, device=self.device).view(-1)
        if taken:
            places = upload(torch.from_numpy(np.concatenate([share.indices for share in self.inputs])), self.device)
            flat = flat.index_copy(0, places, torch.cat(taken))
        return flat.view(self._shape)

    @cached_property
    def result(self) -> tuple[Tensor, Metrics]:
        """The micro-batch's parts of the loss and of the metrics. Ask once all values are taken."""
        for earlier in self.unlabelled_before:
            _ = earlier.result
        taken = [share.values.requires_grad_(self._training) for share in self.inputs if share.values is not None]
        try:
            outcome = self._call()
        except FullpipeError as error:
            self._tracker.record_failure(error)
            outcome = torch.zeros((), device=self.device), {}
        for values in taken:
            values.requires_grad_(False)
        for later in self.unlabelled_after:
            _ = later.result
        return outcome

    def _call(self) -> tuple[Tensor, Metrics]:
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


def chain_unlabelled(scorings: Sequence[ObjectiveCall]) -> None:
    """A micro-batch without labels passes no stage, so the objective gets it next to a neighbour that does."""
    labelled = [scoring for scoring in scorings if scoring.inputs]
    waiting: list[ObjectiveCall] = []
    for scoring in scorings:
        if scoring.inputs:
            scoring.unlabelled_before, waiting = waiting, []
        else:
            waiting.append(scoring)
    if labelled:
        labelled[-1].unlabelled_after = waiting


@dataclass(eq=False)
class ObjectiveInput:
    """One piece's values: a classifier's scores, or the log-probabilities of its `targets` that are labels."""

    call: ObjectiveCall
    indices: Any  # of the values among the micro-batch's. A slice that was only lent a label has none.
    targets: Any = None
    values: Tensor | None = None
    _count: int = 0  # of those that were taken, a lent label's included

    def __call__(self, logits: Tensor) -> Tensor:
        """A loss of 0, whose backward brings the objective's gradient, whatever its own is."""
        if self.targets is None:
            values = logits.flatten().to(torch.promote_types(logits.dtype, torch.float32))
        else:
            scored = np.flatnonzero(self.targets != IGNORE_INDEX)
            places, targets = upload(torch.from_numpy(np.stack([scored, self.targets.ravel()[scored]])), logits.device)
            values = log_probs(logits, places, targets)
        self.take(values.detach())
        return surrogate_loss(values, self.gradient)

    def take(self, values: Tensor) -> None:
        """Of a step that is run twice, the first values count."""
        self._count = len(values)
        self.values = values[: len(self.indices)].detach() if self.values is None else self.values

    def gradient(self) -> Tensor:
        assert self.values is not None
        _ = self.call.result  # which leaves the gradients
        grad = torch.zeros_like(self.values) if self.values.grad is None else self.values.grad
        return torch.nn.functional.pad(grad, (0, self._count - len(grad)))


def _targets(inputs: dict[str, Any], shifts: bool) -> Any:
    """The label that each token's logits are scored against."""
    if (given := inputs.get("shift_labels")) is not None:
        return given.numpy()
    labels = inputs["labels"].cpu().numpy()
    return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE_INDEX) if shifts else labels
