"""The format of a language model's batches, whole or in slices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from fullpipe.attention.boundaries import IGNORE_INDEX, TOKEN_COLUMNS, DocumentFinder
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.loss_fn import UserLoss
from fullpipe.features.objectives.scoring import ObjectiveCall, ObjectiveInput
from fullpipe.features.prefixes.slicer import Slicer
from fullpipe.features.prefixes.units import HostMicrobatch
from fullpipe.runtime.formats.columns import check_spelling, checked_columns

_MOST_PADDING_LABELS = 64  # that are tried, since any token may happen to end a row twice


@dataclass(frozen=True)
class TokenFormat:
    """The format of batches that are dicts of a language model's keyword arguments."""

    vocab_size: int
    shifts_labels: bool
    keywords: frozenset[str] = TOKEN_COLUMNS  # the columns that the model takes
    boundaries: DocumentFinder | None = None
    arguments: frozenset[str] = TOKEN_COLUMNS  # under an objective, the columns that are the model's too
    user_loss: UserLoss | None = None
    _tried_padding: set[int] = field(default_factory=set, init=False, compare=False)

    def is_list(self, batch: Any) -> bool:
        return isinstance(batch, list | tuple)

    def validate(self, batch: Any) -> dict[str, Any]:
        batch = checked_columns(batch, self.keywords)
        ids, labels = (self._checked_ids(batch, key) for key in ("input_ids", "labels"))
        if labels.shape != ids.shape:
            raise FullpipeError(
                f"labels have shape {tuple(labels.shape)} and input_ids {tuple(ids.shape)}; "
                "give them the same, unshifted."
            )
        if self.user_loss and labels.numel():  # it may leave out a padding token by itself, which the weights count
            for label in _padding_labels(labels, batch.get("attention_mask")):
                self.probe_loss(self.user_loss, label)
        return {"input_ids": ids, **batch, "labels": labels.long()}

    def model_columns(self, batch: Any) -> dict[str, Any]:
        """Returns the validated columns that go to the model under an objective. Any other is the objective's."""
        if isinstance(batch, Mapping) and batch.get("shift_labels") is not None:
            raise FullpipeError("log-probabilities are those of labels, so a batch cannot hold shift_labels for them.")
        columns = self._select_columns(batch, self.arguments)
        if not self.shifts_labels:  # its logits at t are scored against label t, which must then be the next token
            columns = TokenFormat.validate(self, columns)
            columns["labels"] = nn.functional.pad(columns["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)
        return self.validate(columns)

    def values_shape(self, part: Mapping[str, Any]) -> tuple[int, int]:
        """Returns the shape of the log-probabilities or scores that an objective gets for this part."""
        rows, length = part["input_ids"].shape
        return rows, length

    def attach_objective(self, call: ObjectiveCall, pieces: list[HostMicrobatch]) -> list[ObjectiveInput]:
        """Makes the objective's call take its values from these pieces of a micro-batch, and returns their inputs."""
        return call.expect_log_probs(pieces, self.shifts_labels)

    def loss_weight(self, part: Mapping[str, Any]) -> float:
        labels = part.get("shift_labels")
        if labels is None:
            labels = part["labels"][:, 1:] if self.shifts_labels else part["labels"]
        return int((labels != IGNORE_INDEX).sum())

    def num_tokens(self, part: Mapping[str, Any]) -> int:
        return int(part["input_ids"].numel())

    def num_real_tokens(self, part: Mapping[str, Any]) -> int:
        """Counts all tokens but those that a mask hides, or in a packed row a last document that has no label."""
        ids = part["input_ids"]
        mask, positions, labels = (part.get(key) for key in ("attention_mask", "position_ids", "labels"))
        if _is_like(mask, ids):
            return int(mask.count_nonzero())
        if not (_is_like(positions, ids) and _is_like(labels, ids) and ids.numel()):
            return int(ids.numel())
        lengths, places = positions[:, -1] + 1, torch.arange(ids.shape[1], 0, -1, device=ids.device)
        is_padding = (lengths < ids.shape[1]) & ((labels == IGNORE_INDEX) | (places > lengths[:, None])).all(1)
        return int(ids.numel() - (lengths * is_padding).sum())

    def model_inputs(self, part: dict[str, Any], weight: float) -> list[HostMicrobatch]:
        inputs, lengths = self.boundaries.find(part) if self.boundaries else (part, None)
        return [HostMicrobatch(inputs, weight, lengths)]

    def probe_loss(self, user_loss: UserLoss, padding: int = IGNORE_INDEX) -> None:
        """Tests whether the loss is a mean, on two rows of which one is mostly labelled `padding`. Once a label."""
        if padding in self._tried_padding or len(self._tried_padding) > _MOST_PADDING_LABELS:
            return
        self._tried_padding.add(padding)
        labels = torch.arange(16, device="cpu").view(2, 8) % self.vocab_size
        labels[1, :6] = padding
        user_loss.probe((*labels.shape, self.vocab_size), labels, lambda part: self.loss_weight({"labels": part}))

    def _select_columns(self, batch: Any, names: frozenset[str]) -> Any:
        if not isinstance(batch, Mapping):
            return batch
        check_spelling(batch)
        return {key: value for key, value in batch.items() if key in names}

    def _checked_ids(self, batch: Mapping[str, Any], key: str) -> Tensor:
        """Returns the column `key`, after checking that it is a 2-D tensor of ids within the vocabulary."""
        value = batch.get(key)
        if not isinstance(value, Tensor) or value.ndim != 2 or value.dtype not in (torch.int64, torch.int32):
            raise FullpipeError(
                f"a batch needs {key}, an integer tensor of shape (rows, length); "
                f"labels are the unshifted input_ids with {IGNORE_INDEX} wherever no loss is wanted."
            )
        used = value[value != IGNORE_INDEX] if key == "labels" else value
        if len(wrong := used[(used < 0) | (used >= self.vocab_size)]):
            raise FullpipeError(
                f"{key} holds {int(wrong[0])}, outside the model's vocabulary of {self.vocab_size}; "
                "use the model's own tokenizer."
            )
        return value


def _padding_labels(labels: Tensor, mask: object) -> list[int]:
    """Returns the labels at the ends of rows that look like padding: they are masked, or come twice in a row."""
    if labels.shape[1] < 2:
        return []
    ends = labels[:, [0, -1]]
    is_padding = ends == labels[:, [1, -2]]
    if _is_like(mask, labels):
        is_padding |= mask[:, [0, -1]] == 0
    found: list[int] = ends[is_padding].unique().tolist()
    return found


def _is_like(column: object, ids: Tensor) -> TypeGuard[Tensor]:
    """Returns whether `column` is a tensor of the shape of `ids` and on the same device."""
    return isinstance(column, Tensor) and column.shape == ids.shape and column.device == ids.device


@dataclass(frozen=True, kw_only=True)
class SlicedTokenFormat(TokenFormat):
    """The format of batches that are sliced along the sequence. Slices have no mask, so none may be needed."""

    slicer: Slicer

    def validate(self, batch: Any) -> dict[str, Any]:
        given = {key: value for key, value in super().validate(batch).items() if value is not None}
        for key in sorted(given.keys() - TOKEN_COLUMNS):
            allowed = ", ".join(sorted(TOKEN_COLUMNS))
            raise FullpipeError(f"the batch's column {key} cannot be sliced; keep to {allowed}.")
        if given["input_ids"].numel() and self.slicer.finder.find(given)[1] is None:
            raise FullpipeError(
                "this batch needs an attention mask that slices cannot apply; give every column the shape of "
                f"input_ids, pad only at the ends of a row, and label padding and the token after it {IGNORE_INDEX}."
            )
        return given

    def model_inputs(self, part: dict[str, Any], weight: float) -> list[HostMicrobatch]:
        return self.slicer(part)
