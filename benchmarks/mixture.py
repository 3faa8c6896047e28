"""A small mixture of experts on two replicas: with `ep=2`, with and without ops that take turns, and under FSDP."""

from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from transformers import MixtralConfig, MixtralForCausalLM

import fullpipe
from benchmarks.workloads import Workload, llama
from fullpipe.costs.cost_model import CostModel

WORKLOAD = Workload(
    llama(hidden=384, mlp=512, blocks=4, heads=6, kv_heads=2, vocabulary=1024) | {"num_local_experts": 8},
    microbatches=8,  # half of them on each replica
    microbatch_size=2,
    seq_len=128,
)
Step = Callable[[Tensor], Tensor]


def model() -> MixtralForCausalLM:
    torch.manual_seed(0)
    return MixtralForCausalLM(MixtralConfig(**WORKLOAD.config, num_experts_per_tok=2, use_cache=False))


def entrants() -> dict[str, Step]:
    """Each has taken a step. The first is the one that the others are held against."""
    found = {"ep": _ours(ep=2), "fsdp": _ours(fsdp=True, microbatches=1), "FSDP2": _fsdp2()}
    losses = [step(WORKLOAD.tokens(0)) for step in found.values()]
    with mock.patch.object(CostModel, "pairs_ops", False):  # its program is made in its first step
        losses.append(found.setdefault("ep, no turns", _ours(ep=2))(WORKLOAD.tokens(0)))
    torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-4, atol=0)
    return found


def _ours(microbatches: int = WORKLOAD.microbatches // 2, **layout: object) -> Step:
    pipe = fullpipe.Pipeline(model(), dp=2, schedule="1f1b", microbatches=microbatches, **layout)  # type: ignore[arg-type]
    return _stepping(lambda own: pipe.train_step({"input_ids": own, "labels": own}), pipe)


def _fsdp2() -> Step:
    """At its fastest: all rows at once, with the weights kept from forward to backward."""
    whole = model()
    for part in (*whole.model.layers, whole):
        fully_shard(part, reshard_after_forward=False)

    def backward(own: Tensor) -> Tensor:
        (loss := whole(input_ids=own, labels=own).loss).backward()
        dist.all_reduce(loss := loss.detach() / 2)
        return loss

    return _stepping(backward, whole)


def _stepping(backward: Step, owner: fullpipe.Pipeline | torch.nn.Module) -> Step:
    optimizer = torch.optim.AdamW(owner.parameters(), lr=1e-4, fused=True)

    def step(tokens: Tensor) -> Tensor:
        loss = backward(tokens.chunk(2)[dist.get_rank()])
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step
