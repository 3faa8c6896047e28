"""Compares fullpipe's attention with the native one on a tiny copy: logits, loss and gradients, on each kind of row."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fullpipe.attention.boundaries import IGNORE_INDEX, DocumentFinder
from fullpipe.attention.interface import AttentionSwitch
from fullpipe.attention.kernels import Documents
from fullpipe.errors import summarize_error
from fullpipe.models import compat
from fullpipe.models.guard import (
    compute_gradients,
    gradients_differ,
    random_input_ids,
    run_on_tiny_copy,
    tensors_differ,
)
from fullpipe.models.tiny import ConfigFields, NoTinyCopyError

# Documents are longer than a tiny copy's windows and chunks. Repacked, the padded rows outgrow its positions.
_LENGTH, MAX_POSITIONS = 24, 28
_PACKED_LENGTHS = ((13, 1, 10), (24,))
_PADDED_SPANS = ((0, 24), (0, 7), (13, 24), (3, 6))
INTERFACE_NOT_CALLED = "it does not call transformers' attention interface"

_Outputs = tuple[Tensor, Tensor, dict[str, Tensor]]  # the loss, the logits that have a target, and the gradients


class AttentionVerdict(NamedTuple):
    """Whether fullpipe's attention, and each shortcut of `DocumentFinder`, is exact for one kind of model."""

    fault: str  # why fullpipe's attention is not exact; empty if it is
    skips_padding: bool
    repacks: bool
    default_attention: str  # the implementation that transformers gives such a model
    module_classes: frozenset[type]  # of the tiny copy


def check_attention(config: Any, shifts_labels: bool) -> AttentionVerdict:
    """Compares the two attentions on a tiny copy of this config's model. Raises NoTinyCopyError if it has none."""
    return run_on_tiny_copy(config, _compare_attentions, shifts_labels, edit=sensitize_config)


def describe_missing_copy(error: NoTinyCopyError) -> str:
    """Returns the error as a clause that says why a feature is not proved exact for a model."""
    return f"it has no tiny copy ({str(error).partition(': ')[2].rstrip('.')})"


def sensitize_config(fields: ConfigFields) -> ConfigFields:
    """Returns config fields under which short rows show errors that take long rows, large scores or many steps."""
    edited = dict(fields)
    for name, value in fields.items():
        if isinstance(value, dict):
            edited[name] = sensitize_config(value)
        elif type(value) not in (int, float) or value <= 0:
            continue
        elif name in ("max_position_embeddings", "n_positions"):
            edited[name] = MAX_POSITIONS
        elif name in ("original_max_position_embeddings", "floor_scale"):
            edited[name] = _LENGTH // 3
        elif re.fullmatch(r".*(loss_coef.*|attn_logit_softcapping)", str(name)):
            edited[name] = type(value)(1)
    return edited


def _compare_attentions(model: Any, shifts_labels: bool) -> AttentionVerdict:
    in_place, repacking = DocumentFinder(shifts_labels, repacks=False), DocumentFinder(shifts_labels)
    packed, padded = packed_batch(model), padded_batch(model)

    def find_fault(batch: dict[str, Tensor], finder: DocumentFinder, expected: _Outputs) -> str:
        expected_loss, expected_logits, expected_grads = expected
        inputs, lengths = finder.find(batch)
        assert lengths is not None
        try:
            loss, logits, grads = _forward_backward(model, inputs, finder, Documents.from_lengths(lengths, "cpu"))
        except Exception as error:  # a model may raise anything
            return f"a tiny copy of it then raises: {summarize_error(error).partition(';')[0]}"
        outputs_differ = tensors_differ(logits, expected_logits) or not torch.isclose(loss, expected_loss)
        if outputs_differ or gradients_differ(grads, expected_grads):
            return "a tiny copy of it then gives other results, so its mask is not causal attention within documents"
        return ""

    default, classes = compat.get_attn_implementation(model.config), frozenset(map(type, model.modules()))
    expected = _forward_backward(model, packed, in_place)
    fault = find_fault(packed, in_place, expected)
    without_documents = packed | {"attention_mask": torch.ones_like(packed["labels"])}
    if not fault and not find_fault(without_documents, in_place, expected):
        fault = INTERFACE_NOT_CALLED  # the documents made no difference
    if fault:
        return AttentionVerdict(fault, False, False, default, classes)
    expected = _forward_backward(model, padded, in_place)
    skips_padding = not find_fault(padded, in_place, expected)
    repacks = skips_padding and not find_fault(padded, repacking, expected)
    return AttentionVerdict("", skips_padding, repacks, default, classes)


def _forward_backward(
    model: Any, inputs: dict[str, Tensor], finder: DocumentFinder, documents: Documents | None = None
) -> _Outputs:
    """Runs the model with fullpipe's attention over `documents`, or without them with its native attention."""
    output = AttentionSwitch(model).call(documents, model, **inputs, use_cache=False)
    has_target = torch.from_numpy(finder.targets(inputs["labels"].numpy()) != IGNORE_INDEX)
    return output.loss.detach(), output.logits.detach()[has_target], compute_gradients(model, output.loss)


def packed_batch(model: Any) -> dict[str, Tensor]:
    """Returns a random batch in which `position_ids` mark several documents in a row."""
    ids = random_input_ids(model, len(_PACKED_LENGTHS), _LENGTH)
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in _PACKED_LENGTHS])
    return {"input_ids": ids, "position_ids": positions, "labels": ids}


def padded_batch(model: Any) -> dict[str, Tensor]:
    """Returns a random batch whose rows are padded on the left, on the right, on both sides and not at all."""
    ids, columns = random_input_ids(model, len(_PADDED_SPANS), _LENGTH), torch.arange(_LENGTH)
    starts, stops = torch.tensor(_PADDED_SPANS).T[..., None]
    mask = (starts <= columns) & (columns < stops)
    labels = ids.masked_fill(~mask | (columns == starts), IGNORE_INDEX)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
