"""Decides whether a model runs with fullpipe's attention or with its native one."""

import logging
from functools import cache

from torch import nn
from transformers import PreTrainedModel

from fullpipe.attention.boundaries import DocumentFinder
from fullpipe.attention.guard import INTERFACE_NOT_CALLED, check_attention, describe_missing_copy
from fullpipe.attention.interface import ATTENTION_NAME
from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tiny import NoTinyCopyError

_TRUSTED_PACKAGES = ("torch", "peft", "fullpipe")  # a model may hold their modules although its tiny copy does not


def choose_attention(meta_model: MetaModel, announce: bool = False) -> DocumentFinder | None:
    """Sets `meta_model.uses_fullpipe_attention`, and returns the model's finder, or None for native attention."""
    if meta_model.sequential or meta_model.attention not in ("auto", ATTENTION_NAME):
        return None
    auto = meta_model.attention == "auto"
    finder = _finder_or_reason(meta_model, auto)
    if isinstance(finder, str):
        kind = meta_model.structure.model_type
        if not auto:
            raise FullpipeError(
                f"attention={ATTENTION_NAME!r} is not proved exact for this {kind} model: {finder}; use 'auto'."
            )
        if announce:
            native = compat.get_attn_implementation(meta_model.model.config)
            warn_once(f"This {kind} model keeps its {native} attention, as fullpipe's is not proved exact: {finder}.")
        return None
    meta_model.uses_fullpipe_attention = finder is not None
    return finder


def require_document_finder(meta_model: MetaModel) -> DocumentFinder | str:
    """Returns the finder for a feature that needs fullpipe's attention, or the reason why the model can have none.

    The feature must have a guard of its own, so a model that has no attention at all is accepted too.
    """
    finder = _finder_or_reason(meta_model, auto=False)
    if may_read_padding(meta_model.model):
        return "its own loss or hooks may read whole rows"
    assert finder is not None
    if finder == INTERFACE_NOT_CALLED:
        return DocumentFinder(meta_model.structure.shifts_labels, repacks=False)
    return finder


def _finder_or_reason(meta_model: MetaModel, auto: bool) -> DocumentFinder | str | None:
    """Returns the model's finder, or why fullpipe's attention is not exact, or None if `auto` has no use for it."""
    model, structure = meta_model.model, meta_model.structure
    native = compat.get_attn_implementation(model.config)
    if is_classifier(model):
        return None if auto else "a classifier reads one token of each row, which may be padding"
    if auto and native not in ("sdpa", "eager"):
        return None
    try:
        verdict = check_attention(model.config, structure.shifts_labels)
    except NoTinyCopyError as error:
        return describe_missing_copy(error)
    if auto and native != verdict.default_attention:
        return None
    if fault := find_foreign_module(model, verdict.module_classes) or verdict.fault:
        return fault
    skips_padding = verdict.skips_padding and meta_model.loss_fn is None and not may_read_padding(model)
    has_hooks = any(map(compat.has_hooks, model.modules()))  # they would notice that rows are repacked
    repacks = skips_padding and verdict.repacks and not structure.routers and not has_hooks
    return DocumentFinder(structure.shifts_labels, skips_padding, repacks)


def find_foreign_module(model: nn.Module, classes: frozenset[type]) -> str:
    """Says which module a tiny copy with these `classes` cannot vouch for, or returns ""."""
    for module in model.modules():
        kind = type(module)
        is_trusted = kind.__module__.partition(".")[0] in _TRUSTED_PACKAGES
        if not is_trusted and (kind not in classes or "forward" in vars(module)):
            return f"its {kind.__name__} is not as its config would build it"
    return ""


def may_read_padding(model: nn.Module) -> bool:
    """Returns whether a user's hook or loss function may add to the loss what it finds in any token's logits."""
    submodels = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return any(compat.has_custom_loss_function(module) or compat.has_hooks(module) for module in (model, *submodels))


@cache
def warn_once(message: str) -> None:
    logging.getLogger("fullpipe").warning(message)
