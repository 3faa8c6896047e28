"""Compares a tiny copy in units with the same copy on whole rows: loss and gradients, on each kind of row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fullpipe.attention.boundaries import IGNORE_INDEX, DocumentFinder
from fullpipe.attention.guard import MAX_POSITIONS, packed_batch, padded_batch, sensitize_config
from fullpipe.attention.interface import AttentionSwitch
from fullpipe.attention.kernels import Documents
from fullpipe.errors import summarize_error
from fullpipe.features.prefixes.carry import Unit
from fullpipe.features.prefixes.cost import StepModel, TokenCosts
from fullpipe.features.prefixes.recurrent import find_mixers, install_forks
from fullpipe.features.prefixes.sharer import Sharer
from fullpipe.features.prefixes.slicer import Slicer
from fullpipe.features.prefixes.trie import Worth
from fullpipe.features.prefixes.units import CuttingMethod, HostMicrobatch
from fullpipe.models import compat
from fullpipe.models.balance import get_router_logits, has_balance_loss
from fullpipe.models.blocks import InterceptedBlocks, find_blocks_name
from fullpipe.models.classifiers import dummy_labels, is_classifier
from fullpipe.models.guard import compute_gradients, gradients_differ, random_input_ids, run_on_tiny_copy

_SLICES = 3
_SLICING_METHODS = (CuttingMethod(), CuttingMethod(counts_positions=True), CuttingMethod(recurrent=True))
_EFFORT = TokenCosts(1, 0)

Batch = dict[str, Tensor]
_Expected = tuple[Tensor, dict[str, Tensor]]  # the loss and the gradients


def find_slicing_method(config: Any, shifts_labels: bool) -> CuttingMethod | str:
    """Returns the first slicing method that is exact on a tiny copy of this config's model, or why none is."""
    return run_on_tiny_copy(config, _try_slices, shifts_labels, edit=sensitize_config)


class SharingVerdict(NamedTuple):
    method: CuttingMethod | str  # the first by which prefixes are shared exactly, or why none is
    default_attention: str  # the implementation that transformers gives such a model
    module_classes: frozenset[type]  # of the tiny copy


def check_sharing(config: Any, shifts_labels: bool) -> SharingVerdict:
    """Runs rows that start alike through a tiny copy of this config's model, as they are and as a tree."""
    return run_on_tiny_copy(config, _judge_sharing, shifts_labels, edit=sensitize_config)


def _judge_sharing(model: Any, shifts_labels: bool) -> SharingVerdict:
    default, classes = compat.get_attn_implementation(model.config), frozenset(map(type, model.modules()))
    return SharingVerdict(_try_sharing(model, shifts_labels), default, classes)


def _try_slices(model: Any, shifts_labels: bool) -> CuttingMethod | str:
    """Returns the first exact method, or the fault of the one that passed the most batches."""
    batches = {"packed rows": packed_batch(model), "padded rows": padded_batch(model)}
    if "'dynamic'" in repr(getattr(model.config.get_text_config(), "rope_parameters", None)):
        ids = random_input_ids(model, 1, 2 * MAX_POSITIONS)
        batches["rows beyond its positions"] = {"input_ids": ids, "labels": ids}
    faults = []
    for method in _SLICING_METHODS:
        slicer = Slicer(_SLICES, _EFFORT, DocumentFinder(shifts_labels, repacks=False), method, _is_balanced(model))
        for passed, (description, batch) in enumerate(batches.items()):
            expected = _whole_rows(model, [batch], [1])
            if fault := _find_fault(model, partial(slicer, batch), expected, f"on {description}", "in slices"):
                faults.append((passed, fault))
                break
        else:
            return method
    return max(faults, key=lambda fault: fault[0])[1]


def _try_sharing(model: Any, shifts_labels: bool) -> CuttingMethod | str:
    """Returns the first exact method. Where positions can be counted, rows with different left padding share too."""
    blocks, classifies = list(model.get_submodule(find_blocks_name(model))), is_classifier(model)
    parts = _tree_batches(model)
    weights = [float(len(part["labels"])) if classifies else _count_labels(part, shifts_labels) for part in parts]
    expected, fault = _whole_rows(model, parts, weights), ""
    install_forks(blocks)
    has_routers = bool(getattr(model.config.get_text_config(), "output_router_logits", False))
    for recurrent in (True, False) if find_mixers(blocks) else (False,):
        for counts_positions in (True, False):
            method = CuttingMethod(recurrent, counts_positions)
            sharer = Sharer(
                DocumentFinder(shifts_labels),
                method,
                _EFFORT,
                StepModel(len(parts), planned_tokens=1 << 10),
                Worth(2, tail=1 + recurrent),
                insists=True,
                has_balance_loss=_is_balanced(model),
                counts_tokens=has_routers,
                classifier_config=model.config if classifies else None,
            )
            cut = partial(_units_of, sharer, parts, weights)
            if not (fault := _find_fault(model, cut, expected, "on rows that start alike", "as a tree")):
                return method
    return fault


def _units_of(sharer: Sharer, parts: Sequence[Batch], weights: Sequence[float]) -> list[HostMicrobatch]:
    tree = sharer(parts, weights, keeps_parts=True)
    assert tree is not None
    return [unit for unit, _ in tree.units()]


def _tree_batches(model: Any) -> list[Batch]:
    """Returns two micro-batches with a common prefix, branches, equal rows, and labels that only some rows have.

    The first has more tokens than the copy has positions, even as a tree. The second has a left-padded row.
    """
    length, trunk, branch = MAX_POSITIONS - 4, 7, 13
    ids, columns = random_input_ids(model, 6, length), torch.arange(length)
    ids[:, :trunk], ids[1, :branch], ids[3] = ids[0, :trunk], ids[0, :branch].clone(), ids[2]
    ids[5] = ids[5].roll(5)
    starts, stops, labelled = torch.tensor([[0, 0, 0, 0, 0, 5], [24, 24, 20, 20, 12, 24], [3, 10, 5, 16, 9, 9]])[
        ..., None
    ]
    mask = (starts <= columns) & (columns < stops)
    labels = ids.masked_fill(~mask | (columns < labelled), IGNORE_INDEX)
    if is_classifier(model):
        labels = dummy_labels(model, ids)
        ids = ids.masked_fill(~mask, model.config.get_text_config().pad_token_id)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return [{name: column[rows] for name, column in batch.items()} for rows in (slice(4), slice(4, None))]


def _count_labels(batch: Batch, shifts_labels: bool) -> int:
    return int((batch["labels"][:, int(shifts_labels) :] != IGNORE_INDEX).sum())


def _is_balanced(model: Any) -> bool:
    return getattr(model.config.get_text_config(), "output_router_logits", False) and has_balance_loss(model)


def _whole_rows(model: Any, batches: Sequence[Batch], weights: Sequence[float]) -> _Expected:
    losses = [model(**batch, use_cache=False).loss * weight for batch, weight in zip(batches, weights, strict=True)]
    loss = torch.stack(losses).sum() / sum(weights)
    return loss.detach(), compute_gradients(model, loss)


def _find_fault(model: Any, cut: Callable[[], list[HostMicrobatch]], expected: _Expected, rows: str, way: str) -> str:
    """Returns how the loss or the gradients go wrong in the units that `cut` returns, or "" if they do not."""
    try:
        loss = _forward_backward(model, cut())
    except Exception as error:  # a model may raise anything
        return f"{way} a tiny copy of it raises: {summarize_error(error).partition(';')[0]}"
    grads = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in model.named_parameters()}
    if not torch.isclose(loss, expected[0]) or gradients_differ(grads, expected[1]):
        return f"{rows} a tiny copy of it gives other results {way}"
    return ""


def _forward_backward(model: Any, parts: list[HostMicrobatch]) -> Tensor:
    """Runs units forward in order and backward in reverse. Returns the loss, and sets `.grad`."""
    blocks_name = find_blocks_name(model)
    blocks = list(model.get_submodule(blocks_name))
    routers: list[Tensor] = []

    def run_block(unit: Unit, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return unit.bind_block(index, blocks[index])(*args, **kwargs)

    def take_router_logits(unit: Unit, output: Any) -> None:
        if unit.shares_balance_loss:
            routers[:], output.router_logits = get_router_logits(output), None

    attention, total = AttentionSwitch(model), sum(part.weight for part in parts)
    losses, balance_loss = [], torch.zeros(())
    model.zero_grad()
    for part in parts:
        unit, counts = part.unit, None if part.label_counts is None else torch.from_numpy(part.label_counts)
        assert unit is not None and part.lengths is not None
        documents = Documents.from_lengths(part.lengths, "cpu", in_tree=True)
        intercepted = InterceptedBlocks(model, blocks_name, partial(run_block, unit))
        with intercepted.intercept(after=partial(take_router_logits, unit)):
            output = attention.call(documents, unit.bind_model(model), **part.inputs, use_cache=False)
        loss = unit.loss(output, part.inputs, counts)
        if routers:
            loss = loss + unit.add_to_balance_loss(model, routers, total)
            balance_loss += sum(value * fraction for value, fraction in unit.pop_finished_losses())
        losses.append(loss * part.weight / total)
    for loss in reversed(losses):
        loss.backward()
    return torch.stack(losses).sum().detach() + balance_loss
