"""The formats of a batch: how each is checked, and how much each part of it weighs in the loss."""

from collections.abc import Mapping
from typing import Any, Protocol

from fullpipe.attention.boundaries import IGNORED, Boundaries
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.loss_fn import OwnLoss
from fullpipe.features.slices.slicer import Piece, Slicer
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.meta_model import MetaModel
from fullpipe.runtime.formats.classified import Classified
from fullpipe.runtime.formats.columns import arguments_of
from fullpipe.runtime.formats.pairs import Pairs
from fullpipe.runtime.formats.tokens import SlicedTokens, Tokens

__all__ = ["IGNORED", "BatchFormat", "Classified", "Tokens", "batch_format_of"]


class BatchFormat(Protocol):
    @property
    def own_loss(self) -> OwnLoss | None:
        """The user's loss_fn, if there is one."""

    def is_list(self, batch: Any) -> bool:
        """Whether the batch is a list of ready-made micro-batches."""

    def checked(self, batch: Any) -> dict[str, Any]:
        """The batch as a dict, whose first tensor has a row for each example."""

    def weight(self, part: Mapping[str, Any]) -> float:
        """The denominator of the part's mean loss."""

    def tokens(self, part: Mapping[str, Any]) -> int:
        """What throughput counts."""

    def real_tokens(self, part: Mapping[str, Any]) -> int:
        """Those of them that are no padding."""

    def pieces(self, part: dict[str, Any], weight: float) -> list[Piece]:
        """What the model is given for the part: one piece, or its slices."""


def batch_format_of(
    meta_model: MetaModel, boundaries: Boundaries | None = None, slicer: Slicer | None = None
) -> BatchFormat:
    own_loss = meta_model.loss_fn if isinstance(meta_model.loss_fn, OwnLoss) else None
    reduction = getattr(own_loss and own_loss.function, "reduction", "mean")
    if reduction not in ("mean", "batchmean"):
        raise FullpipeError(f"loss_fn has reduction={reduction!r}, but must give a mean; use reduction='mean'.")
    if meta_model.sequential:
        assert own_loss is not None
        return Pairs(own_loss)
    model = meta_model.model
    known = meta_model.vocabulary, meta_model.structure.shifts_labels, arguments_of(model, inner=True), boundaries
    arguments = arguments_of(model, inner=False)
    if is_classifier(model):
        return Classified(*known, arguments, config=model.config)
    tokens = SlicedTokens(*known, arguments, slicer=slicer) if slicer else Tokens(*known, arguments, own_loss)
    if own_loss is not None:
        tokens.try_loss(own_loss)
    return tokens
