"""Compares a tiny copy in slices with the same copy on whole rows: loss and gradients, on each kind of row."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fullpipe.attention.boundaries import DocumentFinder
from fullpipe.attention.guard import MAX_POSITIONS, packed_batch, padded_batch, sensitize_config
from fullpipe.attention.interface import AttentionSwitch
from fullpipe.attention.kernels import Documents
from fullpipe.errors import summarize_error
from fullpipe.features.prefixes.carry import Slice
from fullpipe.features.prefixes.cost import TokenCosts
from fullpipe.features.prefixes.slicer import HostMicrobatch, Slicer, SlicingMethod
from fullpipe.models.balance import get_router_logits, has_balance_loss
from fullpipe.models.blocks import InterceptedBlocks, find_blocks_name
from fullpipe.models.guard import compute_gradients, gradients_differ, random_input_ids, run_on_tiny_copy

_SLICES = 3
_METHODS = (SlicingMethod(), SlicingMethod(counts_positions=True), SlicingMethod(recurrent=True))


def find_slicing_method(config: Any, shifts_labels: bool) -> SlicingMethod | str:
    """Returns the first slicing method that is exact on a tiny copy of this config's model, or why none is."""
    return run_on_tiny_copy(config, _try_methods, shifts_labels, edit=sensitize_config)


def _try_methods(model: Any, shifts_labels: bool) -> SlicingMethod | str:
    """Returns the first exact method, or the fault of the one that passed the most batches."""
    config = model.config.get_text_config()
    batches = {"packed rows": packed_batch(model), "padded rows": padded_batch(model)}
    if "'dynamic'" in repr(getattr(config, "rope_parameters", None)):
        ids = random_input_ids(model, 1, 2 * MAX_POSITIONS)
        batches["rows beyond its positions"] = {"input_ids": ids, "labels": ids}
    balanced = getattr(config, "output_router_logits", False) and has_balance_loss(model)
    faults = []
    for method in _METHODS:
        slicer = Slicer(_SLICES, TokenCosts(1, 0), DocumentFinder(shifts_labels, repacks=False), method, balanced)
        for passed, (description, batch) in enumerate(batches.items()):
            if fault := _find_fault(model, slicer, description, batch):
                faults.append((passed, fault))
                break
        else:
            return method
    return max(faults, key=lambda fault: fault[0])[1]


def _find_fault(model: Any, slicer: Slicer, description: str, batch: dict[str, Tensor]) -> str:
    """Returns how the batch's loss or gradients go wrong in slices, or "" if they do not."""
    expected_loss = model(**batch, use_cache=False).loss
    expected_grads = compute_gradients(model, expected_loss)
    try:
        loss = _forward_backward(model, slicer(batch))
    except Exception as error:  # a model may raise anything
        return f"in slices a tiny copy of it raises: {summarize_error(error).partition(';')[0]}"
    grads = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in model.named_parameters()}
    if not torch.isclose(loss, expected_loss) or gradients_differ(grads, expected_grads):
        return f"on {description} a tiny copy of it gives other results in slices"
    return ""


def _forward_backward(model: Any, parts: list[HostMicrobatch]) -> Tensor:
    """Runs a micro-batch's slices forward in order and backward in reverse. Returns the loss, and sets `.grad`."""
    blocks_name = find_blocks_name(model)
    blocks = list(model.get_submodule(blocks_name))
    routers: list[Tensor] = []

    def run_block(slice: Slice, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return slice.bind_block(index, blocks[index])(*args, **kwargs)

    def take_router_logits(slice: Slice, output: Any) -> None:
        if slice.shares_balance_loss:
            routers[:], output.router_logits = get_router_logits(output), None

    attention, total = AttentionSwitch(model), sum(part.weight for part in parts)
    losses, balance_loss = [], torch.zeros(())
    model.zero_grad()
    for inputs, weight, lengths, slice in parts:
        assert slice is not None and lengths is not None
        intercepted = InterceptedBlocks(model, blocks_name, partial(run_block, slice))
        with intercepted.intercept(after=partial(take_router_logits, slice)):
            loss = attention.call(Documents.from_lengths(lengths, "cpu"), model, **inputs, use_cache=False).loss
        if routers:
            loss = loss + slice.add_to_balance_loss(model, routers, inputs["attention_mask"], weight / total)
            balance_loss += sum(value * fraction for value, fraction in slice.pop_finished_losses())
        losses.append(loss * weight / total)
    for loss in reversed(losses):
        loss.backward()
    return torch.stack(losses).sum().detach() + balance_loss
