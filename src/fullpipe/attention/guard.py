"""Compare fullpipe's attention with a tiny copy's own: logits, loss and gradients, on each kind of row."""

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
from fullpipe.models.tiny import ConfigFields

# Documents are longer than a tiny copy's windows and chunks. Repacked, the padded rows outgrow its positions.
_LENGTH, MAX_POSITIONS = 24, 28
_PACKED = ((13, 1, 10), (24,))
_PADDED = ((0, 24), (0, 7), (13, 24), (3, 6))
INTERFACE_NOT_CALLED = "it does not call transformers' attention interface"


class AttentionVerdict(NamedTuple):
    fault: str  # why fullpipe's attention is not exact; empty if it is
    padding: bool
    repacking: bool
    default: str  # the attention that transformers gives such a model
    classes: frozenset[type]  # of the modules that were tried


class _Outcome(NamedTuple):
    loss: Tensor
    logits: Tensor  # those that are scored
    gradients: dict[str, Tensor]


def check_attention(config: Any, shifts_labels: bool) -> AttentionVerdict:
    return run_on_tiny_copy(config, _trial, shifts_labels, edit=sensitize_config)


def sensitize_config(fields: ConfigFields) -> ConfigFields:
    """Make a few short rows show what would take long ones, large scores or many steps."""
    sharp = dict(fields)
    for name, value in fields.items():
        if isinstance(value, dict):
            sharp[name] = sensitize_config(value)
        elif type(value) not in (int, float) or value <= 0:
            continue
        elif name in ("max_position_embeddings", "n_positions"):
            sharp[name] = MAX_POSITIONS
        elif name in ("original_max_position_embeddings", "floor_scale"):
            sharp[name] = _LENGTH // 3
        elif re.fullmatch(r".*(loss_coef.*|attn_logit_softcapping)", str(name)):
            sharp[name] = type(value)(1)
    return sharp


def _trial(model: Any, shifts_labels: bool) -> AttentionVerdict:
    in_place, repacking = DocumentFinder(shifts_labels, repacks=False), DocumentFinder(shifts_labels)
    packed, padded = packed_rows(model), padded_rows(model)

    def fault_in(batch: dict[str, Tensor], rule: DocumentFinder, wanted: _Outcome) -> str:
        inputs, lengths = rule.find(batch)
        assert lengths is not None
        try:
            found = _run(model, inputs, rule, Documents.from_lengths(lengths, torch.device("cpu")))
        except Exception as error:  # a model raises what it likes
            return f"a tiny copy of it then raises: {summarize_error(error).partition(';')[0]}"
        wrong = tensors_differ(found.logits, wanted.logits) or not torch.isclose(found.loss, wanted.loss)
        if wrong or gradients_differ(found.gradients, wanted.gradients):
            return "a tiny copy of it then gives other results, so its mask is not causal attention within documents"
        return ""

    default, classes = compat.attention_of(model.config), frozenset(map(type, model.modules()))
    wanted = _run(model, packed, in_place)
    fault = fault_in(packed, in_place, wanted)
    if not fault and not fault_in(packed | {"attention_mask": torch.ones_like(packed["labels"])}, in_place, wanted):
        fault = INTERFACE_NOT_CALLED  # the documents made no difference
    if fault:
        return AttentionVerdict(fault, False, False, default, classes)
    wanted = _run(model, padded, in_place)
    padding = not fault_in(padded, in_place, wanted)
    return AttentionVerdict("", padding, padding and not fault_in(padded, repacking, wanted), default, classes)


def _run(model: Any, inputs: dict[str, Tensor], rule: DocumentFinder, documents: Documents | None = None) -> _Outcome:
    output = AttentionSwitch(model).call(documents, model, **inputs, use_cache=False)
    scored = torch.from_numpy(rule.targets(inputs["labels"].numpy()) != IGNORE_INDEX)
    return _Outcome(output.loss.detach(), output.logits.detach()[scored], compute_gradients(model, output.loss))


def packed_rows(model: Any) -> dict[str, Tensor]:
    ids = random_input_ids(model, len(_PACKED), _LENGTH)
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in _PACKED])
    return {"input_ids": ids, "position_ids": positions, "labels": ids}


def padded_rows(model: Any) -> dict[str, Tensor]:
    ids, places = random_input_ids(model, len(_PADDED), _LENGTH), torch.arange(_LENGTH)
    starts, stops = torch.tensor(_PADDED).T[..., None]
    mask = (starts <= places) & (places < stops)
    labels = ids.masked_fill(~mask | (places == starts), IGNORE_INDEX)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
