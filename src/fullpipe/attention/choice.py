"""Settle whether a model runs with fullpipe's attention."""

import logging
from functools import cache
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fullpipe.attention.boundaries import DocumentFinder
from fullpipe.attention.guard import INTERFACE_NOT_CALLED, check_attention
from fullpipe.attention.interface import ATTENTION_NAME
from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tiny import NoTinyCopyError

_HARMLESS = ("torch", "peft", "fullpipe")  # their modules stand in a model without being in its tiny copy


def choose_attention(meta_model: MetaModel, announce: bool = False) -> DocumentFinder | None:
    """Set `meta_model.own_attention`, and give the rule for its batches. None if the model keeps its own attention."""
    if meta_model.sequential or meta_model.attention not in ("auto", ATTENTION_NAME):
        return None
    insists, found = meta_model.attention == ATTENTION_NAME, _boundaries(meta_model, meta_model.attention == "auto")
    if isinstance(found, str):
        kind, own = meta_model.structure.model_type, compat.attention_of(meta_model.model.config)
        if insists:
            raise FullpipeError(
                f"attention={ATTENTION_NAME!r} is not proved exact for this {kind} model: {found}; use 'auto'."
            )
        if announce:
            _say_once(f"This {kind} model keeps its {own} attention, as fullpipe's is not proved exact: {found}.")
        return None
    meta_model.uses_fullpipe_attention = found is not None
    return found


def require_document_finder(meta_model: MetaModel) -> DocumentFinder | str:
    """For a method that has a guard of its own, and so can take a model without attention too. Or why there is none."""
    found = _boundaries(meta_model, auto=False)
    if _may_read_padding(meta_model.model):
        return "its own loss or hooks may read whole rows"
    assert found is not None
    return DocumentFinder(meta_model.structure.shifts_labels, repacks=False) if found == INTERFACE_NOT_CALLED else found


def _boundaries(meta_model: MetaModel, auto: bool) -> DocumentFinder | str | None:
    """The rule, or the reason why there is none, or None where the model needs or wants none."""
    model, structure = meta_model.model, meta_model.structure
    own = compat.attention_of(model.config)
    if is_classifier(model):
        return None if auto else "a classifier reads one token of each row, which may be padding"
    if auto and own not in ("sdpa", "eager"):
        return None
    try:
        verdict = check_attention(model.config, structure.shifts_labels)
    except NoTinyCopyError as error:
        return f"it has no tiny copy ({str(error).partition(': ')[2].rstrip('.')})"
    if auto and own != verdict.default:
        return None
    if fault := _untried(model, verdict.classes) or verdict.fault:
        return fault
    padding = verdict.padding and meta_model.loss_fn is None and not _may_read_padding(model)
    repacking = padding and verdict.repacking and not structure.routers and not _sees_rows(model)
    return DocumentFinder(structure.shifts_labels, padding, repacking)


def _untried(model: nn.Module, tried: frozenset[type]) -> str:
    """A tiny copy is built from the config, so it lacks what was done to a model object."""
    for module in model.modules():
        kind = type(module)
        if kind.__module__.partition(".")[0] not in _HARMLESS and (kind not in tried or "forward" in vars(module)):
            return f"its {kind.__name__} is not as its config would build it"
    return ""


def _may_read_padding(model: nn.Module) -> bool:
    """Whether the user's own code may add to the loss what it finds in the logits of any token."""
    wholes = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return any(compat.has_own_loss(one) or compat.has_hooks(one) for one in (model, *wholes))


def _sees_rows(model: Any) -> bool:
    """Whether the user's hooks, or an adapter that starts at certain tokens, would notice rows being repacked."""
    adapters = getattr(model, "peft_config", {}).values()
    invoked = any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters)
    return invoked or any(map(compat.has_hooks, model.modules()))


@cache
def _say_once(line: str) -> None:
    logging.getLogger("fullpipe").warning(line)
