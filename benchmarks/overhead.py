"""The library's own time, on the CPU: per op beside torch's, and for a stage deep in a model.

python -m benchmarks.overhead
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from torch import nn

import fullpipe
from benchmarks import torch_schedules
from benchmarks.timing import hide_gpus, join, positive, print_table, ratios, spread, time_steps, verdict
from benchmarks.workloads import WORKLOADS, Workload
from fullpipe.attention.interface import AttentionSwitch
from fullpipe.attention.kernels import Documents
from fullpipe.backward import deferred
from fullpipe.config import PipelineConfig
from fullpipe.features.tensor.plan import plan_tensor_parallel
from fullpipe.launch.launcher import launch
from fullpipe.models.meta_model import MetaModel
from fullpipe.schedule.families import build
from fullpipe.stages.local_model import LocalModel
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import Stage

RANKS, WIDTH, PASSED_OVER = 2, 8, 120
# An op is an F, a B, a W or a fused BW. Both sides' steps are divided by the same count: this many a stage.
OPS = {"gpipe": 2, "1f1b": 2, "interleaved": 2, "zbv": 3, "dualpipev": 2}
OP_RATIO = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=30)
    parser.add_argument("--microbatches", type=positive, default=32)
    parser.add_argument("--only", choices=("ops", "prelude"))
    args = parser.parse_args()
    hide_gpus()
    if args.only != "prelude":
        print(f"Empty stages: one Linear({WIDTH}, {WIDTH}) each, {RANKS} ranks, {args.microbatches} micro-batches.")
        print_table(
            ("Schedule", "fullpipe, µs an op", "torch, µs an op", "Ours over torch's", f"At most {OP_RATIO}"),
            launch(partial(time_ops, args.microbatches, args.rounds), RANKS, 1),
        )
    if args.only != "ops":
        torch.set_num_threads(1)
        bare, *stages = time_prelude(10 * args.rounds)
        added = (spread([a - b for a, b in zip(one, bare, strict=True)], ".3f", 1000) for one in stages)
        print_table(
            ("Blocks passed over", "A block alone, ms", "Added on a rank's first stage, ms", "On a later one, ms"),
            [(PASSED_OVER, spread(bare, ".3f", 1000), *added)],
        )


def time_ops(microbatches: int, rounds: int) -> list[tuple[str, ...]]:
    join(RANKS)
    torch.manual_seed(0)
    batch, loss_fn, rows = tuple(torch.randn(2, microbatches, WIDTH)), nn.functional.mse_loss, []
    for name, ops in OPS.items():
        stages = len(torch_schedules.placement(name, RANKS))
        pipe = fullpipe.Pipeline(
            _empty(stages), pp=RANKS, schedule=name, microbatches=microbatches, partition=[1] * stages, loss_fn=loss_fn
        )
        peer = torch_schedules.sequential_backward(name, _empty(stages), microbatches, loss_fn)
        steps = {"ours": partial(pipe.train_step, batch), "torch": partial(peer, *batch)}
        steps |= {"bare": partial(_bare, _empty(RANKS)[dist.get_rank()], *batch)} if name == "1f1b" else {}
        mine, theirs, *bare = time_steps(steps, rounds, warm_ups=3).values()
        scale = 1e6 / (ops * microbatches * stages / RANKS)
        for label, seconds in zip((name, "1f1b as a bare loop"), (mine, *bare), strict=False):
            shares = ratios(seconds, theirs)
            figures = spread(seconds, ".0f", scale), spread(theirs, ".0f", scale), spread(shares, ".2f")
            rows.append((label, *figures, verdict(median(shares) <= OP_RATIO)))
    return rows


def _bare(layer: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> None:
    """1F1B on two ranks, with no library: the layer, its loss, autograd and Gloo's calls."""
    first, count = dist.get_rank() == 0, len(inputs)
    buffers = [torch.empty(1, WIDTH) for _ in range(count)]
    receives, sends, outputs = [dist.irecv(buffer, int(first)) for buffer in buffers], [], []
    for index in range(count + first):
        if first and index < count:
            outputs.append(layer(inputs[index : index + 1]))
            sends.append(dist.isend(outputs[-1].detach(), 1))
        if first and index:
            receives[index - 1].wait()
            outputs[index - 1].backward(buffers[index - 1])
        if not first:
            receives[index].wait()
            nn.functional.mse_loss(layer(buffers[index].requires_grad_()), targets[index : index + 1]).backward()
            sends.append(dist.isend(buffers[index].grad, 0))
    for send in sends:
        send.wait()


def time_prelude(rounds: int) -> list[list[float]]:
    """A Llama block's own call, and the forward of two stages of one rank that hold a block each, deep in the model."""
    config = {**WORKLOADS["tiny"].config, "num_hidden_layers": PASSED_OVER + 3, "tie_word_embeddings": False}
    workload = Workload(config, microbatches=1, microbatch_size=1, seq_len=16)
    tokens, plain, device = workload.tokens(0), workload.model().model, torch.device("cpu")
    deferred.install(plain)  # so that both blocks run the same linear layers
    meta_model = MetaModel(workload.model(), None)
    plan = plan_tensor_parallel(meta_model.model, 1)
    layout = PipelineConfig.of(pp=3, partition=(PASSED_OVER, 1, 0, 1, 1, 0), recompute=(0,) * 6)
    local_model = LocalModel(meta_model, layout, build("interleaved", 3, 1), plan, device, pp_rank=1)
    hidden = torch.randn(*tokens.shape, config["hidden_size"])
    documents = Documents.from_lengths((workload.seq_len,), device)
    leaf, angles = hidden.clone().requires_grad_(), plain.rotary_emb(hidden, torch.arange(workload.seq_len)[None])
    bare = partial(AttentionSwitch(plain).call, documents, plain.layers[-1], leaf, position_embeddings=angles)
    seconds = []
    for _ in range(5 + rounds):
        microbatches = [Microbatch({"input_ids": tokens, "labels": tokens}, 1.0, 0, documents=documents)]
        stages = [partial(Stage(cut, microbatches).forward, 0, [hidden]) for cut in local_model.cuts.values()]
        seconds.append([_seconds(call) for call in (bare, *stages)])
    return [list(column) for column in zip(*seconds[5:], strict=True)]


def _empty(stages: int) -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(stages)))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    del result  # freeing the graph is no part of a forward
    return seconds


if __name__ == "__main__":
    from benchmarks import overhead  # ranks find `time_ops` by its module's name

    overhead.main()
