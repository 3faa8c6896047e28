"""Compare a tiny copy in slices with the same copy on whole rows: loss and gradients, on each kind of row."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fullpipe.attention.boundaries import DocumentFinder
from fullpipe.attention.guard import MAX_POSITIONS, packed_rows, padded_rows, sensitize_config
from fullpipe.attention.interface import AttentionSwitch
from fullpipe.attention.kernels import Documents
from fullpipe.errors import summarize_error
from fullpipe.features.slices.balance import BalancedSlice
from fullpipe.features.slices.cost import TokenCosts
from fullpipe.features.slices.slicer import HostMicrobatch, Slicer, SlicingMethod
from fullpipe.models.balance import get_router_logits, has_balance_loss
from fullpipe.models.blocks import InterceptedBlocks, find_blocks_name
from fullpipe.models.guard import compute_gradients, gradients_differ, random_input_ids, run_on_tiny_copy

_SLICES = 3
_METHODS = (SlicingMethod(), SlicingMethod(counts_positions=True), SlicingMethod(recurrent=True))


def find_slicing_method(config: Any, shifts_labels: bool) -> SlicingMethod | str:
    """Or the reason why none is exact."""
    return run_on_tiny_copy(config, _trial, shifts_labels, edit=sensitize_config)


def _trial(model: Any, shifts_labels: bool) -> SlicingMethod | str:
    batches = {"packed rows": packed_rows(model), "padded rows": padded_rows(model)}
    if "'dynamic'" in repr(getattr(model.config.get_text_config(), "rope_parameters", None)):
        ids = random_input_ids(model, 1, 2 * MAX_POSITIONS)
        batches["rows beyond its positions"] = {"input_ids": ids, "labels": ids}
    routed = getattr(model.config.get_text_config(), "output_router_logits", False) and has_balance_loss(model)
    faults = []
    for method in _METHODS:
        slicer = Slicer(_SLICES, TokenCosts(1, 0), DocumentFinder(shifts_labels, repacks=False), method, routed)
        each = ((passed, _fault(model, slicer, *batch)) for passed, batch in enumerate(batches.items()))
        if not (fault := next((found for found in each if found[1]), None)):
            return method
        faults.append(fault)
    return max(faults, key=lambda fault: fault[0])[1]


def _fault(model: Any, slicer: Slicer, kind: str, batch: dict[str, Tensor]) -> str:
    loss = model(**batch, use_cache=False).loss
    wanted = compute_gradients(model, loss)
    try:
        found = _step(model, slicer(batch))
    except Exception as error:  # a model raises what it likes
        return f"in slices a tiny copy of it raises: {summarize_error(error).partition(';')[0]}"
    grads = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in model.named_parameters()}
    if not torch.isclose(found, loss) or gradients_differ(grads, wanted):
        return f"on {kind} a tiny copy of it gives other results in slices"
    return ""


def _step(model: Any, pieces: list[HostMicrobatch]) -> Tensor:
    def run(piece: Any, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return piece.slice.carrying(index, blocks[index])(*args, **kwargs)

    def take_routers(output: Any) -> None:
        if isinstance(piece.slice, BalancedSlice):
            routers[:], output.router_logits = get_router_logits(output), None

    name, total, losses = find_blocks_name(model), sum(piece.weight for piece in pieces), []
    blocks, routers, balance_loss = list(model.get_submodule(name)), list[Tensor](), torch.zeros(())
    model.zero_grad()
    for piece in pieces:
        with InterceptedBlocks(model, name, partial(run, piece)).intercept(after=take_routers):
            documents = Documents.from_lengths(piece.lengths or (), "cpu")
            loss = AttentionSwitch(model).call(documents, model, **piece.inputs, use_cache=False).loss
        if routers and isinstance(piece.slice, BalancedSlice):
            balance, mask = piece.slice.balance, piece.inputs["attention_mask"]
            loss = loss + balance.add(model, routers, mask, piece.weight / total, piece.slice.last)
            balance_loss += sum(value * weight for value, weight in balance.take_finished())
        losses.append(loss * piece.weight / total)
    for loss in reversed(losses):
        loss.backward()
    return torch.stack(losses).sum().detach() + balance_loss
