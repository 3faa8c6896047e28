"""Selects the tokens that have a label, without a device-to-host sync to count them.

The host has counted the batch's labels, but it is the model's own code that makes targets of them. So the first count
is read back and compared, and a model that has more targets keeps all its rows. Later counts are checked on the device.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fullpipe.models import compat

_TOO_MANY = (
    "the model's loss has more targets than this batch has labels, unlike on earlier batches; "
    "pass that loss to Pipeline as loss_fn=, which gets the logits of all tokens."
)


@dataclass
class LabelCount:
    """The host's count of one micro-batch's labels, which its cross entropies are expected not to exceed."""

    num_labels: int
    columns: frozenset[str]  # the batch's; one such as `shift_labels` may change how targets are made
    num_losses: int = 0  # cross entropies so far


def expect_labels(inputs: Mapping[str, Any], num_labels: int | None) -> LabelCount | None:
    """Returns the count to hold a micro-batch's cross entropies to, or None if it is unknown or of no use."""
    ids = inputs.get("input_ids")
    # A batch that is labelled throughout saves nothing, and does not show whether the model heeds labels.
    if num_labels and ids is not None and num_labels < ids.numel() - len(ids):
        return LabelCount(num_labels, frozenset(inputs) - {"attention_mask", "position_ids"})
    return None


class LabelledRows:
    """Selects the labelled rows for one head, and remembers which of its cross entropies keep to the host's count."""

    def __init__(self) -> None:
        self._keeps_to_count: dict[Hashable, bool] = {}

    def select(self, has_target: Tensor, count: LabelCount | None) -> Tensor | None:
        """Returns the indices of the rows with a target, filled up to `count` with others, or None for all rows."""
        if count is None:
            return None
        count.num_losses += 1
        if count.num_labels >= len(has_target):
            return None
        key = count.columns, count.num_losses
        within_count = has_target.sum() <= count.num_labels
        if key not in self._keeps_to_count:
            self._keeps_to_count[key] = bool(within_count)
        if not self._keeps_to_count[key]:
            return None
        compat.assert_async(within_count, _TOO_MANY)
        return first_labelled(has_target, count.num_labels)


def first_labelled(has_target: Tensor, count: int) -> Tensor:
    """Returns `count` indices without a sync: those of the rows with a target, in order, and then others."""
    return has_target.to(torch.uint8).argsort(descending=True, stable=True)[:count]
