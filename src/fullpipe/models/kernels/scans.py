"""The gated delta rule and Mamba's selective scan in plain torch, with no loop along the sequence.

Both are the recurrence `state[i] = decay[i] · state[i - 1] + update[i]`. transformers' references take one step at a
time, with thousands of launches. A parallel scan takes two steps for each doubling of the length.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_Product = Callable[[Tensor, Tensor], Tensor]


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **unused: Any,
) -> tuple[Tensor, Tensor | None]:
    """Computes transformers' `torch_chunk_gated_delta_rule`. Inputs are [rows, length, heads, ...]; `g` is a log."""
    dtype, length, heads = query.dtype, value.shape[1], value.shape[2]

    def chunked(tensor: Tensor) -> Tensor:
        """Returns the tensor in fp32 as [chunks, rows, heads, chunk size, features]."""
        tensor = tensor if tensor.shape[2] == heads else tensor.repeat_interleave(heads // tensor.shape[2], 2)
        tensor = nn.functional.pad(tensor, (0, 0, 0, 0, 0, -length % chunk_size)).unflatten(1, (-1, chunk_size))
        return tensor.permute(1, 0, 3, 2, 4).float().contiguous()

    with torch.autocast(query.device.type, enabled=False):
        query, key, value, g, beta = map(chunked, (query, key, value, g[..., None], beta[..., None]))
        if use_qk_l2norm_in_kernel:
            query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (query, key))
        query = query * query.shape[-1] ** -0.5
        g = g.cumsum(-2)  # the log of the decay since the chunk's start
        is_later = torch.ones(chunk_size, chunk_size, dtype=torch.bool, device=g.device).triu(1)
        pair_decay = (g - g.mT).masked_fill(is_later, -torch.inf).exp()

        # A chunk writes `values - reads @ state` under its keys, where `state` is the one that it starts from.
        system = (key * beta) @ key.mT * pair_decay
        values, reads = (
            torch.linalg.solve_triangular(system, known * beta, upper=False, unitriangular=True)
            for known in (value, key * g.exp())
        )
        keys_at_end = (key * (g[..., -1:, :] - g).exp()).mT
        decay = g[..., -1:, :].exp() * torch.eye(key.shape[-1], device=g.device) - keys_at_end @ reads
        update = keys_at_end @ values
        first = torch.zeros_like(update[0]) if initial_state is None else initial_state.float()
        states = _Recurrence.apply(decay, update, first, torch.matmul)

        written = values - reads @ states[:-1]
        output = (query * g.exp()) @ states[:-1] + (query @ key.mT * pair_decay) @ written
    output = output.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length].to(dtype).contiguous()
    return output, states[-1].clone() if output_final_state else None


def selective_scan(
    hidden: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **unused: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes transformers' `mamba_selective_scan`. Inputs are [rows, channels or state size, length]."""
    dt = dt if delta_bias is None else dt + delta_bias.to(dt.dtype)[..., None]
    dt = nn.functional.softplus(dt) if delta_softplus else dt
    steps, inputs, writes, reads = (tensor.permute(2, 0, 1).float().contiguous() for tensor in (dt, hidden, B, C))
    decay, update = (steps[..., None] * A).exp(), (steps * inputs)[..., None] * writes[:, :, None]
    states = _Recurrence.apply(decay, update, torch.zeros_like(update[0]), torch.mul)
    output = (states[1:] @ reads[..., None]).squeeze(-1).permute(1, 2, 0).to(hidden.dtype)
    output = output if D is None else output + hidden * D[:, None]
    output = output if z is None else output * nn.functional.silu(z)
    return (output, states[-1].clone()) if return_last_state else output


class _Recurrence(torch.autograd.Function):
    """Returns the first state and each later one, along dimension 0. The gradient is the recurrence run backward."""

    @staticmethod
    def forward(ctx: Any, decay: Tensor, update: Tensor, first: Tensor, product: _Product) -> Tensor:
        states = _all_states(decay, update, first, product)
        ctx.save_for_backward(decay, states)
        ctx.product = product
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        decay, states = ctx.saved_tensors
        earlier = states[:-1]
        if ctx.product is torch.matmul:
            decay, earlier = decay.mT, earlier.mT
        grads = _all_states(decay.flip(0), grad[:-1].flip(0), grad[-1], ctx.product).flip(0)
        return ctx.product(grads[1:], earlier), grads[1:], grads[0], None


def _all_states(decay: Tensor, update: Tensor, first: Tensor, product: _Product) -> Tensor:
    states = torch.cat([first[None], update])
    states[1].add_(product(decay[0], first))
    _scan_in_place(decay, states[1:], product)
    return states


def _scan_in_place(decay: Tensor, states: Tensor, product: _Product) -> None:
    """Turns updates into states: it joins neighbouring steps, scans the pairs, and fills in the states between."""
    if len(states) > 1:
        states[1::2].add_(product(decay[1::2], states[:-1:2]))
        _scan_in_place(product(decay[1::2], decay[:-1:2]), states[1::2], product)
        states[2::2].add_(product(decay[2::2], states[1:-1:2]))
