"""The formats of a batch: how each is validated, and how much each of its micro-batches weighs in the loss."""

from collections.abc import Mapping
from typing import Any, Protocol

from fullpipe.attention.boundaries import IGNORE_INDEX, DocumentFinder
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.loss_fn import UserLoss
from fullpipe.features.prefixes.slicer import Slicer
from fullpipe.features.prefixes.units import HostMicrobatch
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.meta_model import MetaModel
from fullpipe.runtime.formats.classifier import ClassifierFormat
from fullpipe.runtime.formats.columns import forward_arguments
from fullpipe.runtime.formats.sequential import SequentialFormat
from fullpipe.runtime.formats.tokens import SlicedTokenFormat, TokenFormat

__all__ = ["IGNORE_INDEX", "BatchFormat", "ClassifierFormat", "TokenFormat", "batch_format_of"]


class BatchFormat(Protocol):
    """What batching needs to know about the batches of one kind of model. A part is one micro-batch's columns."""

    @property
    def user_loss(self) -> UserLoss | None: ...

    def is_list(self, batch: Any) -> bool:
        """Returns whether the batch is a list of ready-made micro-batches."""

    def validate(self, batch: Any) -> dict[str, Any]:
        """Checks the batch, and returns it as a dict whose first tensor has a row for each example."""

    def loss_weight(self, part: Mapping[str, Any]) -> float:
        """Returns the denominator of the part's mean loss, such as its number of labelled tokens."""

    def num_tokens(self, part: Mapping[str, Any]) -> int:
        """Returns the part's tokens, padding included, or for an nn.Sequential its examples."""

    def num_real_tokens(self, part: Mapping[str, Any]) -> int:
        """Returns the part's tokens that are no padding."""

    def model_inputs(self, part: dict[str, Any], weight: float) -> list[HostMicrobatch]:
        """Returns what the model is given for the part: one micro-batch, or its slices."""


def batch_format_of(
    meta_model: MetaModel, boundaries: DocumentFinder | None = None, slicer: Slicer | None = None
) -> BatchFormat:
    """Returns the batch format for this kind of model, and tests whether the user's loss_fn is a mean."""
    user_loss = meta_model.loss_fn if isinstance(meta_model.loss_fn, UserLoss) else None
    reduction = getattr(user_loss and user_loss.function, "reduction", "mean")
    if reduction not in ("mean", "batchmean"):
        raise FullpipeError(f"loss_fn has reduction={reduction!r}, but must give a mean; use reduction='mean'.")
    if meta_model.sequential:
        assert user_loss is not None
        return SequentialFormat(user_loss)
    model = meta_model.model
    keywords, arguments = forward_arguments(model, inner=True), forward_arguments(model, inner=False)
    common = meta_model.vocab_size, meta_model.structure.shifts_labels, keywords, boundaries, arguments
    if is_classifier(model):
        return ClassifierFormat(*common, config=model.config)
    tokens = SlicedTokenFormat(*common, slicer=slicer) if slicer else TokenFormat(*common, user_loss)
    if user_loss is not None:
        tokens.probe_loss(user_loss)
    return tokens
