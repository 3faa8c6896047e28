"""The call of an objective on one micro-batch, on the rank that has the head.

    F of each unit    its values -> `take`                 after the last, the objective runs on them all
    B of each unit    <- `gradient`

A micro-batch's tokens may lie in several units, slices or the trunk, and the trunk's tokens in several micro-batches.
A schedule runs a row's last F before its first B, so every gradient is there when it is asked for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fullpipe.attention.boundaries import IGNORE_INDEX
from fullpipe.backward.graph import surrogate_loss
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.features.objectives.loss_tracker import LossTracker, graph_nodes
from fullpipe.features.objectives.objective import Metrics, Objective
from fullpipe.features.prefixes.units import HostMicrobatch
from fullpipe.head.log_probs import log_probs
from fullpipe.models.devices import to_device, upload
from fullpipe.models.tensors import map_tensors


@dataclass(eq=False)
class ObjectiveCall:
    """One micro-batch's call of the objective, made once the head has given all its log-probabilities or scores."""

    objective: Objective
    rows: dict[str, Any]  # all the micro-batch's columns
    shape: tuple[int, int]  # of the values
    device: torch.device
    training: bool
    tracker: LossTracker
    inputs: list["_Source"] = field(default_factory=list)  # a micro-batch without labels has none
    unlabelled_before: Sequence["ObjectiveCall"] = ()
    unlabelled_after: Sequence["ObjectiveCall"] = ()
    has_gradient: bool = False  # whether the objective's result had one

    def take_from(self, input: "ObjectiveInput", picks: Any, indices: Any) -> None:
        """Takes the values `picks` of a unit for these flat `indices`. Of a classifier's scores, both count rows."""
        if input.targets is None:
            picks, indices = (
                (rows[:, None] * self.shape[1] + np.arange(self.shape[1])).ravel() for rows in (picks, indices)
            )
        self.inputs.append(_Source(input, picks, indices))
        input.calls.append(self)

    def expect_scores(self) -> list["ObjectiveInput"]:
        """Returns one input, which takes a classifier's scores for all rows."""
        self.take_from(input := ObjectiveInput(), np.arange(self.shape[0]), np.arange(self.shape[0]))
        return [input]

    def expect_log_probs(self, pieces: Sequence[HostMicrobatch], shifts: bool) -> list["ObjectiveInput"]:
        """Returns an input for each piece of the micro-batch, and maps its labelled tokens to their places in the rows.

        Repacking and slicing move the labelled tokens, but each row keeps their order.
        """
        labelled = self.rows["labels"].cpu().numpy() != IGNORE_INDEX
        labelled[:, 0] = False
        inputs = [ObjectiveInput.of(piece.inputs, shifts) for piece in pieces]
        real = [(own.targets != IGNORE_INDEX) & bool(piece.weight) for own, piece in zip(inputs, pieces, strict=True)]
        ordinals = np.hstack(real).cumsum().reshape(len(real[0]), -1) - 1
        ordinals_by_piece = np.hsplit(ordinals, np.cumsum([ids.shape[1] for ids in real])[:-1])
        for input, ordinal, scored in zip(inputs, ordinals_by_piece, real, strict=True):
            self.take_from(input, np.arange(scored.sum()), np.flatnonzero(labelled)[ordinal[scored]])
        return inputs

    def values(self) -> Tensor:
        """Returns the log-probabilities or scores as the objective gets them, with 0 where there is no label."""
        given = [(input.values, picks, indices) for input, picks, indices in self.inputs if input.values is not None]
        flat = torch.zeros(self.shape, dtype=given[0][0].dtype if given else None, device=self.device).view(-1)
        for values, *places in given:
            picks, indices = upload(torch.from_numpy(np.stack(places)), self.device)
            flat = flat.index_copy(0, indices, values.index_select(0, picks))
        return flat.view(self.shape)

    @cached_property
    def result(self) -> tuple[Tensor, Metrics]:
        """The micro-batch's terms of the loss and metrics. Read it once all values are in: it runs the objective."""
        for earlier in self.unlabelled_before:
            _ = earlier.result
        leaves = [input.values.requires_grad_(self.training) for input, _, _ in self.inputs if input.values is not None]
        try:
            outcome = self._call()
        except FullpipeError as error:
            self.tracker.record_failure(error)
            outcome = torch.zeros((), device=self.device), {}
        for values in leaves:
            values.requires_grad_(False)
        for later in self.unlabelled_after:
            _ = later.result
        return outcome

    def _call(self) -> tuple[Tensor, Metrics]:
        """Runs the objective and its backward, and turns any exception of the user's code into a FullpipeError."""
        with torch.set_grad_enabled(self.training), torch.autocast(self.device.type, enabled=False):
            values, rows = self.values(), map_tensors(lambda t: to_device(t, self.device, copy=True), self.rows)
            inputs = graph_nodes(values)
            try:
                with self.tracker.checking_collectives("the objective"):
                    loss, metrics = self.objective(values, rows)
                self.has_gradient = loss.requires_grad
                if loss.requires_grad:
                    self.tracker.record_parameters(loss, inputs)
                    loss.backward()
            except FullpipeError:
                raise
            except Exception as error:  # a user's code raises what it likes
                raise FullpipeError(
                    f"on values of shape {self.shape} and the columns {', '.join(map(str, rows))}, the objective "
                    f"raises {type(error).__name__} ({summarize_error(error)}); mend it, or the batch."
                ) from error
        return loss.detach(), metrics


def chain_unlabelled(calls: Sequence[ObjectiveCall]) -> None:
    """Attaches each call without labels, which passes no stage, to a neighbour, so that all calls run in order."""
    labelled = [index for index, call in enumerate(calls) if call.inputs]
    for previous, index in pairwise([-1, *labelled]):
        calls[index].unlabelled_before = calls[previous + 1 : index]
    if labelled:
        calls[labelled[-1]].unlabelled_after = calls[labelled[-1] + 1 :]


class _Source(NamedTuple):
    input: "ObjectiveInput"
    picks: Any  # which of its values; none if its only label is a dummy
    indices: Any  # and their places among the micro-batch's


@dataclass(eq=False)
class ObjectiveInput:
    """The values that one unit gives the objective: its labels' log-probabilities, or without `targets` its scores."""

    targets: Any = None
    calls: list[ObjectiveCall] = field(default_factory=list)  # those that read them
    values: Tensor | None = None

    @classmethod
    def of(cls, inputs: dict[str, Any], shifts: bool, is_classifier: bool = False) -> "ObjectiveInput":
        return cls(None if is_classifier else _targets(inputs, shifts))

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
        self.values = values.detach() if self.values is None else self.values

    def gradient(self) -> Tensor:
        """Returns the objective's gradient for these values, and runs those of its calls that have not run yet."""
        assert self.values is not None
        for call in self.calls:
            _ = call.result  # which leaves the gradients
        return torch.zeros_like(self.values) if self.values.grad is None else self.values.grad


def _targets(inputs: dict[str, Any], shifts: bool) -> Any:
    """Returns the label that each token's logits are scored against, as a numpy array."""
    if (given := inputs.get("shift_labels")) is not None:
        return given.numpy()
    labels = inputs["labels"].cpu().numpy()
    return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE_INDEX) if shifts else labels
