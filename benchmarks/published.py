"""The planner's step times against published runs: `python -m benchmarks.published [--fit]`.

Each run is planned in its own layout. Memory is not limited, since Megatron-LM and Llama's trainer hold fewer
activations than an unmodified Hugging Face model does. The runs of 2021 are priced with torch's plain ops, as on a
CPU: nothing is compiled, and a weight's gradient is written and then added. The later ones are priced as compiled.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.costs.hardware.devices import preset
from fullpipe.costs.partition import even_partition
from fullpipe.planner.plan import Job
from fullpipe.planner.search.answer import search
from fullpipe.profiling.planning import ProfiledModel

# Narayanan et al., 2021, Table 1, with micro-batch and chunk sizes from NVIDIA's scripts for it. A100 80GB with a
# 200 Gb/s adapter each, sequence 2048, vocabulary 51200, full recomputation, which the TFLOP/s count.
# hidden, heads, blocks, tp, pp, GPUs, batch, rows of a micro-batch, chunks, TFLOP/s a GPU, used in the fit
GPT = {
    "GPT 1.7B": (2304, 24, 24, 1, 1, 32, 512, 16, 1, 137, True),
    "GPT 3.6B": (3072, 32, 30, 2, 1, 64, 512, 16, 1, 138, False),
    "GPT 7.5B": (4096, 32, 36, 4, 1, 128, 512, 16, 1, 142, False),
    "GPT 18B": (6144, 48, 40, 8, 1, 256, 1024, 8, 1, 135, True),
    "GPT 39B": (8192, 64, 48, 8, 2, 512, 1536, 4, 1, 138, False),
    "GPT 76B": (10240, 80, 60, 8, 4, 1024, 1792, 2, 3, 140, False),
    "GPT 146B": (12288, 96, 80, 8, 8, 1536, 2304, 2, 2, 148, True),
    "GPT 310B": (16384, 128, 96, 8, 16, 1920, 2160, 1, 2, 155, False),
    "GPT 530B": (20480, 128, 105, 8, 35, 2520, 2520, 1, 3, 163, False),
    "GPT 1T": (25600, 160, 128, 8, 64, 3072, 3072, 1, 1, 163, True),
}
# The Llama 3 Herd of Models, 2024, Table 4. H100, tp 8, pp 16, FSDP, sequence 8192, 2048 sequences a step, an
# interleaved schedule with one block a stage, no recomputation.
# GPUs, TFLOP/s a GPU
LLAMA = {"Llama 405B on 8,192": (8192, 430), "Llama 405B on 16,384": (16384, 400)}
# github.com/yanring/Megatron-MoE-ModelZoo, best_practice/Qwen3/readme.md. Qwen3-235B-A22B in bf16 on 256 H100s with
# 50 GB/s each between nodes, sequence 4096, 2048 sequences a step. Its EP counts the tensor-parallel ranks too, so it
# is our ep × tp. Its recomputation of norms and activations alone counts as none. No figure was fitted to these.
# tp, pp, ep, chunks, rows of a micro-batch, FSDP with full recomputation, seconds a step
QWEN = {
    "Qwen3-235B, EP 32, PP 8": (2, 8, 16, 4, 1, False, 17.6),
    "Qwen3-235B, EP 8, PP 32": (2, 32, 4, 3, 1, False, 24.2),
    "Qwen3-235B, EP 8, TP 4": (4, 8, 2, 4, 1, False, 29.0),
    "Qwen3-235B, EP 8, FSDP": (2, 1, 4, 1, 4, True, 17.6),
}


class Run(NamedTuple):
    name: str
    job: Job
    cluster: Cluster
    seconds: float
    fitted: bool


def gpt(name: str, folder: Path) -> Run:
    hidden, heads, blocks, tp, pp, gpus, batch, rows, chunks, rate, fitted = GPT[name]
    config = {"model_type": "gpt_neox", "hidden_size": hidden, "intermediate_size": 4 * hidden, "vocab_size": 51200}
    config |= {"num_attention_heads": heads, "num_hidden_layers": blocks, "use_parallel_residual": False}
    (path := folder / f"{hidden}.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    flops = 96 * batch * 2048 * blocks * hidden**2 * (1 + 2048 / (6 * hidden) + 51200 / (16 * blocks * hidden))  # eq. 3
    dp, schedule, cluster = gpus // tp // pp, "interleaved" if chunks > 1 else "1f1b", preset("a100")
    job = Job.of(str(path), gpus, 2048, batch, tp=tp, pp=pp, dp=dp, fsdp=False, recompute=True, slices=1)
    job = job.with_options(
        schedule=schedule,
        microbatches=batch // dp // rows,
        chunks=chunks,
        partition=even_partition(blocks, pp * chunks),
    )
    cluster = replace(cluster, memory=10**15, gpu=False, between=replace(cluster.between, bandwidth=25e9))
    return Run(name, job, cluster, flops / (gpus * rate * 1e12), fitted)


def llama(name: str) -> Run:
    gpus, rate = LLAMA[name]
    flops = 2048 * 8192 * (6 * 403.7e9 + 12 * 126 * 16384 * 8192)
    job = Job.of("llama3-405b", gpus, 8192, 2048, tp=8, pp=16, dp=gpus // 128, fsdp=True, recompute=False, slices=1)
    job = job.with_options(
        schedule="interleaved", microbatches=2048 * 128 // gpus, chunks=8, partition=(0, *[1] * 126, 0)
    )
    cluster = replace(preset("h100"), memory=10**15)
    return Run(name, job, cluster, flops / (gpus * rate * 1e12), False)


def qwen(name: str) -> Run:
    tp, pp, ep, chunks, rows, sharded, seconds = QWEN[name]
    dp, stages = 256 // tp // pp, pp * chunks
    blocks = list(even_partition(96, stages))  # the embedding and the head each take the place of a block
    blocks[0], blocks[-1] = blocks[0] - 1 - (stages == 1), blocks[-1] - 1 - (stages == 1)
    job = Job.of("qwen3-235b-a22b", 256, 4096, 2048, tp=tp, pp=pp, dp=dp, ep=ep, fsdp=True, sequence_parallel=True)
    job = job.with_options(schedule="interleaved" if pp > 1 else "1f1b", microbatches=2048 // dp // rows, chunks=chunks)
    job = job.with_options(partition=tuple(blocks), slices=1, recompute=sharded, reshard=sharded)
    return Run(name, job, replace(preset("h100"), memory=10**15), seconds, False)


def runs(folder: Path) -> list[Run]:
    return [*(gpt(name, folder) for name in GPT), *map(llama, LLAMA)]


def predict(run: Run, model: ProfiledModel | None = None) -> float:
    return search(run.job, run.cluster, model or ProfiledModel(run.job, run.cluster)).plans[0].step_seconds


def fit(chosen: list[Run], constant: str, values: list[float]) -> None:
    models = [ProfiledModel(run.job, run.cluster) for run in chosen]

    def worst(value: float) -> float:
        changed = (run._replace(cluster=replace(run.cluster, **{constant: value})) for run in chosen)
        return max(abs(predict(run, model) / run.seconds - 1) for run, model in zip(changed, models, strict=True))

    error, value = min((worst(value), value) for value in values)
    print(f"{chosen[0].cluster.name}: {constant} = {value}; the worst error is {error:.1%}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        every = runs(Path(folder))
        if "--fit" in sys.argv:
            fit([run for run in every if run.fitted], "matmul_efficiency", [share / 100 for share in range(64, 80, 2)])
            return
        print("| Run | Published step | Predicted | Error | Fitted on |\n| --- | --- | --- | --- | --- |")
        for run in [*every, *map(qwen, QWEN)]:
            seconds = predict(run)
            cells = f"{run.seconds:.2f} s | {seconds:.2f} s | {seconds / run.seconds - 1:+.1%}"
            print(f"| {run.name} | {cells} | {'yes' if run.fitted else ''} |", flush=True)


if __name__ == "__main__":
    main()
