"""The all-to-alls of expert parallelism. A token goes once to each rank that has any of its experts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.distributed.mesh import Mesh
from fullpipe.features.experts.local_experts import RoutedTokens
from fullpipe.launch import watchdog

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class DispatchPlan(NamedTuple):
    token_indices: Tensor  # the rows that are sent, by destination
    input_splits: list[int]  # for each rank
    output_splits: list[int]


class AllToAll:
    """`meanwhile` runs while rows are under way."""

    def __init__(self, mesh: Mesh, meanwhile: Callable[[], None]) -> None:
        self._mesh, self._group, self._meanwhile = mesh, mesh.submesh("ep").get_group(), meanwhile

    def exchange_counts(
        self, routed: RoutedTokens | None, destinations: Tensor | None
    ) -> tuple[DispatchPlan, RoutedTokens] | None:
        """Tell the others what they will get. A rank without tokens learns their form, and gets an empty `RoutedTokens`.

        None if no rank has any.
        """
        ranks, device = self._mesh.ep, self._mesh.device
        header, tokens = torch.zeros(ranks, 5, dtype=torch.int64, device="cpu"), torch.zeros(0, device=device).long()
        if routed is not None and destinations is not None:
            goes = (destinations == torch.arange(ranks, device=device)[:, None, None]).any(2)
            tokens, header[:, 0] = goes.nonzero()[:, 1], goes.sum(1).cpu()
            dtypes = (_DTYPES.index(tensor.dtype) for tensor in (routed.hidden, routed.weights))
            header[:, 1:] = header.new_tensor([routed.hidden.shape[1], routed.expert_indices.shape[1], *dtypes])
        theirs = torch.empty_like(header, device=self._mesh.comm_device)
        dist.all_to_all_single(theirs, header.to(theirs.device), group=self._group)
        theirs = theirs.cpu()
        width, choices, of_hidden, of_weights = theirs[:, 1:].amax(0).tolist()
        if not choices:
            return None
        forms = (width, _DTYPES[of_hidden]), (choices, torch.int64), (choices, _DTYPES[of_weights])
        routed = routed or RoutedTokens(*(torch.zeros(0, size, dtype=dtype, device=device) for size, dtype in forms))
        return DispatchPlan(tokens, header[:, 0].tolist(), theirs[:, 0].tolist()), routed

    def dispatch(self, route: DispatchPlan, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The rows that the ranks send to this one."""
        return self._exchange(
            [tensor[route.token_indices] for tensor in tensors], route.input_splits, route.output_splits
        )

    def combine(self, route: DispatchPlan, tensors: Sequence[Tensor], count: int) -> list[Tensor]:
        """For each of this rank's `count` tokens, the sum of what its destinations made of it."""
        totals = []
        for returned in self._exchange(tensors, route.output_splits, route.input_splits):
            totals.append(total := returned.new_zeros(count, returned.shape[1]))
            for tokens, rows in zip(
                route.token_indices.split(route.input_splits), returned.split(route.input_splits), strict=True
            ):
                total.index_add_(0, tokens, rows)  # no token twice at a time, so the sum has one order
        return totals

    def _exchange(self, tensors: Sequence[Tensor], sent: list[int], received: list[int]) -> list[Tensor]:
        """The tensors travel side by side, as bytes."""
        widths = [tensor.shape[1] * tensor.itemsize for tensor in tensors]
        parts = [_as(tensor, torch.uint8, width) for tensor, width in zip(tensors, widths, strict=True)]
        given = (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).to(self._mesh.comm_device)
        taken = given.new_empty(sum(received), sum(widths))
        work = dist.all_to_all_single(taken, given, received, sent, self._group, async_op=True)
        self._meanwhile()
        watchdog.wait(work)
        parts = list(taken.to(self._mesh.device).split(widths, 1))
        parts = [part.clone(memory_format=torch.contiguous_format) for part in parts] if len(parts) > 1 else parts
        return [_as(part, like.dtype, like.shape[1]) for part, like in zip(parts, tensors, strict=True)]


def _as(rows: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    flat = rows.contiguous().view(-1)
    return (flat.view(dtype) if len(flat) else flat.new_empty(0, dtype=dtype)).view(len(rows), width)
