"""The dispatch and combine all-to-alls of expert parallelism. A token is sent at most once to each rank."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.distributed.mesh import Mesh
from fullpipe.features.experts.local_experts import RoutedTokens
from fullpipe.launch import watchdog
from fullpipe.models.devices import upload

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class DispatchPlan(NamedTuple):
    """Which of this rank's tokens go to each expert-parallel rank, and how many come from each."""

    token_indices: Tensor  # of the rows that are sent, ordered by destination
    input_splits: list[int]
    output_splits: list[int]
    num_assignments: int  # how many choices of this rank's experts the received tokens have


class AllToAll:
    """The all-to-alls of one expert-parallel group. It calls `while_in_flight` before it waits for tokens."""

    def __init__(self, mesh: Mesh, while_in_flight: Callable[[], None]) -> None:
        self._mesh, self._group = mesh, mesh.submesh("ep").get_group()
        self._while_in_flight = while_in_flight

    def exchange_counts(
        self, routed: RoutedTokens | None, destination_ranks: Tensor | None
    ) -> tuple[DispatchPlan, RoutedTokens] | None:
        """Tells each rank how many tokens it will get. Returns the plan and the tokens, or None if no rank has any.

        A rank that passes None learns the others' widths and dtypes, and gets empty tokens of that form.
        """
        ranks, device = self._mesh.ep, self._mesh.device
        form = [0] * 4  # the hidden size, top-k, and the dtypes of hidden states and weights
        if routed is not None and destination_ranks is not None:
            chooses_rank = destination_ranks == torch.arange(ranks, device=device)[:, None, None]
            dtypes = (_DTYPES.index(tensor.dtype) for tensor in (routed.hidden, routed.weights))
            form = [routed.hidden.shape[1], routed.expert_indices.shape[1], *dtypes]
        else:
            chooses_rank = torch.zeros(ranks, 0, 1, dtype=torch.bool, device=device)
        goes_to_rank = chooses_rank.any(2)
        columns = [goes_to_rank.sum(1), chooses_rank.sum((1, 2)), upload([form] * ranks, device)]
        sent = torch.column_stack(columns).to(self._mesh.comm_device)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._group)
        sent, received = torch.stack([sent, received]).cpu()  # the layer's only sync: NCCL takes sizes from the host
        hidden_size, top_k, hidden_dtype, weights_dtype = received[:, 2:].amax(0).tolist()
        if not top_k:
            return None
        forms = (hidden_size, _DTYPES[hidden_dtype]), (top_k, torch.int64), (top_k, _DTYPES[weights_dtype])
        routed = routed or RoutedTokens(*(torch.zeros(0, size, dtype=dtype, device=device) for size, dtype in forms))
        input_splits, output_splits = sent[:, 0].tolist(), received[:, 0].tolist()
        token_indices = torch.nonzero_static(goes_to_rank, size=sum(input_splits))[:, 1]
        return DispatchPlan(token_indices, input_splits, output_splits, int(received[:, 1].sum())), routed

    def dispatch(self, plan: DispatchPlan, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Sends each token's row of these tensors to its experts' ranks, and returns the rows that this rank gets."""
        rows = [tensor[plan.token_indices] for tensor in tensors]
        return self._all_to_all(rows, plan.input_splits, plan.output_splits)

    def combine(self, plan: DispatchPlan, tensors: Sequence[Tensor], num_tokens: int) -> list[Tensor]:
        """Sends rows back to the ranks that dispatched them, and returns their sum for each of this rank's tokens."""
        totals = []
        for returned in self._all_to_all(tensors, plan.output_splits, plan.input_splits):
            total = returned.new_zeros(num_tokens, returned.shape[1])
            by_rank = zip(plan.token_indices.split(plan.input_splits), returned.split(plan.input_splits), strict=True)
            for token_indices, rows in by_rank:
                total.index_add_(0, token_indices, rows)  # no token twice in one call, so the sum is deterministic
            totals.append(total)
        return totals

    def _all_to_all(self, tensors: Sequence[Tensor], send_splits: list[int], recv_splits: list[int]) -> list[Tensor]:
        """Exchanges the rows of several tensors in one all-to-all, side by side as bytes."""
        widths = [tensor.shape[1] * tensor.itemsize for tensor in tensors]
        parts = [_reinterpret(tensor, torch.uint8, width) for tensor, width in zip(tensors, widths, strict=True)]
        send_buffer = (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).to(self._mesh.comm_device)
        recv_buffer = send_buffer.new_empty(sum(recv_splits), sum(widths))
        handle = dist.all_to_all_single(recv_buffer, send_buffer, recv_splits, send_splits, self._group, async_op=True)
        self._while_in_flight()
        watchdog.wait(handle)
        parts = list(recv_buffer.to(self._mesh.device).split(widths, 1))
        parts = [part.clone(memory_format=torch.contiguous_format) for part in parts] if len(parts) > 1 else parts
        return [_reinterpret(part, like.dtype, like.shape[1]) for part, like in zip(parts, tensors, strict=True)]


def _reinterpret(rows: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    """Views a matrix's bytes as `width` columns of another dtype. It may have no rows."""
    flat = rows.contiguous().view(-1)
    return (flat.view(dtype) if len(flat) else flat.new_empty(0, dtype=dtype)).view(len(rows), width)
