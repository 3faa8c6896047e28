"""The format of a sequence classifier's batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fullpipe.attention.boundaries import IGNORE_INDEX
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.scoring import ObjectiveCall, ObjectiveInput
from fullpipe.features.prefixes.units import HostMicrobatch
from fullpipe.runtime.formats.columns import checked_columns
from fullpipe.runtime.formats.tokens import TokenFormat

_CLASSES, _MULTI_LABEL = "single_label_classification", "multi_label_classification"


@dataclass(frozen=True, kw_only=True)
class ClassifierFormat(TokenFormat):
    """The format of batches for a sequence classifier, with one label for each row."""

    config: Any  # the running model's, on which a padding token may yet be set

    def validate(self, batch: Any) -> dict[str, Any]:
        rows, count = self._unlabelled(batch), self.config.num_labels
        labels, length = batch.get("labels"), len(rows["input_ids"])
        floats = isinstance(labels, Tensor) and labels.is_floating_point()
        problem = self.config.problem_type or ("regression" if count == 1 else _MULTI_LABEL if floats else _CLASSES)
        classes = problem == _CLASSES
        shapes = [(length,), (length, 1)] if classes or count == 1 else [(length, count)]
        if not isinstance(labels, Tensor) or labels.shape not in shapes or (classes and floats):
            wanted = "a class" if classes else f"{count} float(s)"
            raise FullpipeError(
                f"for {problem}, a batch needs labels with one entry a row: {wanted}; "
                "for another loss, set pipe.config.problem_type or pass objective=."
            )
        if classes and len(wrong := labels[(labels != IGNORE_INDEX) & ((labels < 0) | (labels >= count))]):
            raise FullpipeError(f"labels holds {int(wrong[0])}, but the model's classes are 0 to {count - 1}.")
        self.config.problem_type = problem  # as the model would, but on every rank
        return rows | {"labels": labels.long() if classes else labels.float()}

    def model_columns(self, batch: Any) -> dict[str, Any]:
        return self._unlabelled(self._select_columns(batch, self.arguments - {"labels"}))

    def loss_weight(self, part: Mapping[str, Any]) -> float:
        if (labels := part.get("labels")) is None or labels.is_floating_point():
            return float(len(part["input_ids"]))
        return float((labels != IGNORE_INDEX).sum())

    def values_shape(self, part: Mapping[str, Any]) -> tuple[int, int]:
        return len(part["input_ids"]), self.config.num_labels

    def attach_objective(self, call: ObjectiveCall, pieces: list[HostMicrobatch]) -> list[ObjectiveInput]:
        return call.expect_scores()

    def _unlabelled(self, batch: Any) -> dict[str, Any]:
        """Validates a batch's columns other than its labels, and returns the batch with `input_ids` first."""
        batch = checked_columns(batch, self.keywords)
        ids = self._checked_ids(batch, "input_ids")
        if len(ids) > 1 and self.config.get_text_config().pad_token_id is None:
            raise FullpipeError(
                "a classifier finds each row's last token by its pad_token_id, and this one has none; "
                "set pipe.config.pad_token_id = tokenizer.pad_token_id."
            )
        return {"input_ids": ids, **batch}
