"""The format of an nn.Sequential's batches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fullpipe.attention.boundaries import IGNORE_INDEX
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.loss_fn import UserLoss
from fullpipe.features.prefixes.units import HostMicrobatch
from fullpipe.models.tensors import iter_tensors
from fullpipe.runtime.formats.columns import count_rows

_TRIED_TARGETS, _TRIED_CLASSES = 4096, 32  # keep the probe of a loss small


@dataclass
class SequentialFormat:
    """The format of batches that are (inputs, targets) for an nn.Sequential. Either may be a tuple of tensors."""

    user_loss: UserLoss
    # A mean over rows is one over targets until rows differ in how many of theirs count, so each case is tried once.
    _tried: set[bool] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.user_loss.mean_over = "targets"

    def is_list(self, batch: Any) -> bool:
        # A DataLoader gives a pair as a list, so only a list of tuples is a list of micro-batches.
        return isinstance(batch, list) and all(isinstance(part, tuple) for part in batch)

    def validate(self, batch: Any) -> dict[str, Any]:
        pair = isinstance(batch, tuple | list) and len(batch) == 2
        if not pair or not all(any(tensor.ndim for tensor in iter_tensors(side)) for side in batch):
            raise FullpipeError("a batch for an nn.Sequential must be (inputs, targets), both with a row an example.")
        if isinstance(batch[1], Tensor) and len(batch[1]) > 1 and len(self._tried) < 2:
            is_uneven = not batch[1].is_floating_point() and bool((batch[1] == IGNORE_INDEX).any())
            if is_uneven not in self._tried:
                self._tried.add(is_uneven)
                self._probe_loss(batch[1])
        return {"inputs": batch[0], "targets": batch[1]}

    def loss_weight(self, part: Mapping[str, Any]) -> float:
        targets = next(tensor for tensor in iter_tensors(part["targets"]) if tensor.ndim)
        loss_fn: object = self.user_loss.function
        if targets.is_floating_point():
            return len(targets) if getattr(loss_fn, "reduction", "") == "batchmean" else targets.numel()
        counted = targets[targets != getattr(loss_fn, "ignore_index", IGNORE_INDEX)]
        classes = getattr(loss_fn, "weight", None) if hasattr(loss_fn, "ignore_index") else None
        return len(counted) if classes is None else float(classes.cpu()[counted.cpu()].sum())

    def num_tokens(self, part: Mapping[str, Any]) -> int:
        return count_rows(part)

    num_real_tokens = num_tokens

    def model_inputs(self, part: dict[str, Any], weight: float) -> list[HostMicrobatch]:
        return [HostMicrobatch(part, weight)]

    def _probe_loss(self, targets: Tensor) -> None:
        """Tests whether the loss is a mean, on a batch's real targets. Integers are taken for classes."""
        targets = targets[: max(2, _TRIED_TARGETS // max(1, targets[0].numel()))].detach().cpu()
        trials = [(tuple(targets.shape), targets)]
        if targets.dtype == torch.int64 and targets.numel():
            clamped = targets.clamp(max=_TRIED_CLASSES - 1)
            classes = max(2, int(clamped.max()) + 1)
            shapes = [(len(targets), classes, *targets.shape[1:]), (*targets.shape, classes)]
            # The highest target is first left as it is, since it may be one that the loss ignores, such as 255.
            with_highest = clamped.where(targets < targets.max(), targets)
            trials = [(shape, tried) for tried in (with_highest, clamped) for shape in shapes]
        for shape, tried in trials:
            if self.user_loss.probe(shape, tried, lambda part: self.loss_weight({"targets": part})):
                break
