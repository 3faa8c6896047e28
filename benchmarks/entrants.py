"""Who is timed. To add a peer, write a function from a Workload and a device to an Entrant; list it in `entrants`."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForCausalLM

import fullpipe
from benchmarks import torch_schedules
from benchmarks.workloads import Split, Workload
from tests.oracle import joined

OURS = "fullpipe"
ALONE = "one process"
# Each rank's rows at once, with the weights kept from forward to backward, is FSDP2's fastest and takes most memory.
_FSDP = {"FSDP2": {"reshard": False}, "FSDP2, resharding": {"reshard": True}}


@dataclass(frozen=True)
class Entrant:
    step: Callable[[Tensor], object]  # trains on a batch of tokens, the optimizer's step included
    parameters: dict[str, nn.Parameter]  # this rank's, under the unsplit model's names
    optimizer: torch.optim.Optimizer
    note: str = ""
    whole: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict  # joins the gradients that ranks have parts of


Builder = Callable[[Workload, torch.device], Entrant]


def entrants(workload: Workload) -> dict[str, Builder]:
    """Those that run by default. A peer's name ends in its blocks per stage, unless they are even."""
    found: dict[str, Builder] = {OURS: ours}
    for name in torch_schedules.SCHEDULES:
        place = torch_schedules.placement(name, workload.ranks)
        two_a_rank = workload.v_shaped if place[-1] == 0 else workload.looped
        picked = workload.linear if len(place) == workload.ranks else two_a_rank
        for suffix, split in _splits(workload, len(place), picked).items():
            found[f"torch {name}{suffix}"] = partial(torch_pipelining, schedule=name, partition=split)
    for suffix, split in _splits(workload, workload.ranks, workload.linear).items():
        found[f"deepspeed{suffix}"] = partial(deepspeed_engine, partition=split)
    for name, options in _FSDP.items():
        found[name] = partial(fsdp2, **options)
    found[f"{ALONE}, whole batch"] = partial(one_process, parts=1)
    found[f"{ALONE}, micro-batches"] = partial(one_process, parts=workload.microbatches)
    return found


def variants() -> dict[str, Builder]:
    """Ours under a named schedule or another method. They run only when asked for."""
    named = {name: {"schedule": name} for name in ("1f1b", "interleaved", "zb1p", "zb2p", "zbv", "dualpipev")}
    others = {"compiled": {"compile": True}, "whole vocabulary": {"vocab_parallel": False}}
    others |= {"sharded vocabulary": {"vocab_parallel": True}, "selective": {"recompute": "selective"}}
    return {f"{OURS} {name}": partial(ours, **options) for name, options in (named | others).items()}


def ours(workload: Workload, device: torch.device, **options: object) -> Entrant:
    options = {"recompute": workload.recompute, "vocab_parallel": workload.vocab_parallel} | options
    pipe = fullpipe.Pipeline(workload.model(), pp=workload.ranks, microbatches=workload.microbatches, **options)
    note = f"{pipe.schedule.name}, blocks {pipe.partition} on ranks {list(pipe.schedule.placement)}"
    entrant = _stepping(
        lambda tokens: pipe.train_step({"input_ids": tokens, "labels": tokens}), dict(pipe.named_parameters()), note
    )
    return replace(entrant, whole=partial(joined, pipe))


def fsdp2(workload: Workload, device: torch.device, reshard: bool) -> Entrant:
    model = workload.model().to(device)
    whole, mesh = (
        _LlamaStage(model, workload.even_partition(1), 0, workload.recompute),
        init_device_mesh(device.type, (workload.ranks,)),
    )
    for part in (*whole.blocks, whole):
        fully_shard(part, mesh=mesh, reshard_after_forward=reshard)

    def backward(tokens: Tensor) -> None:
        own = tokens.chunk(workload.ranks)[dist.get_rank()].to(device)
        _next_token_loss(whole(own), own).backward()

    entrant = _stepping(backward, dict(model.named_parameters()))
    return replace(entrant, whole=lambda grads: {name: grad.full_tensor() for name, grad in grads.items()})


def torch_pipelining(workload: Workload, device: torch.device, schedule: str, partition: Sequence[int]) -> Entrant:
    model, place = workload.model(), torch_schedules.placement(schedule, workload.ranks)
    modules = {
        stage: _LlamaStage(model, partition, stage, workload.recompute).to(device)
        for stage in torch_schedules.own_stages(schedule)
    }
    run = torch_schedules.backward_of(schedule, modules, workload.microbatches, _next_token_loss, device)
    parameters = _named(model, nn.ModuleList(modules.values()))
    # torch leaves a tied weight to its user: one parameter where a rank has both ends, else two whose gradients add.
    apart = model.config.tie_word_embeddings and place[0] != place[-1]
    ends = dist.new_group([place[0], place[-1]]) if apart else None
    table = parameters.get("model.embed_tokens.weight") if apart else None

    def backward(tokens: Tensor) -> None:
        tokens = tokens.to(device)
        run(tokens, tokens)
        if table is not None:
            dist.all_reduce(table.grad, group=ends)

    return _stepping(backward, parameters)


def deepspeed_engine(workload: Workload, device: torch.device, partition: Sequence[int]) -> Entrant:
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # it builds an extension with ninja
    import deepspeed
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    deepspeed.init_distributed(dist.get_backend())
    model, rank = workload.model(), dist.get_rank()
    stage = _LlamaStage(model, partition, rank, workload.recompute).to(device)
    # One layer a rank gives any partition. The other ranks' layers only hold their places.
    layers = [stage if index == rank else nn.Identity() for index in range(workload.ranks)]
    if model.config.tie_word_embeddings:
        for end in (0, -1):
            layers[end] = TiedLayerSpec("table", _TiedStage, layers[end])
    module = PipelineModule(layers, num_stages=workload.ranks, loss_fn=_next_token_loss, partition_method="uniform")
    parameters = _named(model, stage)
    optimizer = _adamw(parameters)
    config = {
        "train_micro_batch_size_per_gpu": workload.microbatch_size,
        "gradient_accumulation_steps": workload.microbatches,
        "gradient_clipping": 0.0,
        "steps_per_print": sys.maxsize,
    }
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)

    def step(tokens: Tensor) -> None:
        engine.train_batch((part, part) for part in tokens.chunk(workload.microbatches))

    return Entrant(step, parameters, optimizer)


def one_process(workload: Workload, device: torch.device, parts: int) -> Entrant:
    """Every rank trains the whole model by itself, so that the machine is as busy as under a pipeline."""
    model = workload.model().to(device)
    whole = _LlamaStage(model, workload.even_partition(1), 0, workload.recompute)

    def backward(tokens: Tensor) -> None:
        for part in tokens.to(device).chunk(parts):
            (_next_token_loss(whole(part), part) / parts).backward()

    return _stepping(backward, dict(model.named_parameters()))


class _LlamaStage(nn.Module):
    """A run of a Llama's blocks, cut by hand as torch.distributed.pipelining recommends."""

    def __init__(self, model: LlamaForCausalLM, partition: Sequence[int], index: int, recompute: bool) -> None:
        super().__init__()
        start = sum(partition[:index])
        self.embed = model.model.embed_tokens if index == 0 else nn.Identity()
        self.rotary = model.model.rotary_emb
        self.blocks = model.model.layers[start : start + partition[index]]
        self.head = nn.Sequential(model.model.norm, model.lm_head) if index == len(partition) - 1 else nn.Identity()
        self.recompute = recompute

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.embed(inputs)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        for block in self.blocks:
            run = partial(checkpoint, block, use_reentrant=False) if self.recompute else block
            hidden = run(hidden, position_embeddings=angles)
        return self.head(hidden)


class _TiedStage(nn.Sequential):
    """Shows DeepSpeed the weight that the first and the last stage share."""

    @property
    def weight(self) -> nn.Parameter:
        stage = self[0]
        return (stage.embed if isinstance(stage.embed, nn.Embedding) else stage.head[1]).weight


def _next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    labels = nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _splits(workload: Workload, stages: int, picked: Sequence[Split]) -> dict[str, Sequence[int]]:
    return {"": workload.even_partition(stages), **{" " + ",".join(map(str, split)): split for split in picked}}


def _named(model: nn.Module, part: nn.Module) -> dict[str, nn.Parameter]:
    own = set(part.parameters())
    return {name: parameter for name, parameter in model.named_parameters() if parameter in own}


def _adamw(parameters: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters.values(), lr=1e-4, fused=True)


def _stepping(backward: Callable[[Tensor], object], parameters: dict[str, nn.Parameter], note: str = "") -> Entrant:
    optimizer = _adamw(parameters)

    def step(tokens: Tensor) -> None:
        backward(tokens)
        optimizer.step()
        optimizer.zero_grad()

    return Entrant(step, parameters, optimizer, note)
