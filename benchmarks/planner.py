"""What `fullpipe plan --device local` predicts, against what two ranks then do: `python -m benchmarks.planner`."""

import json
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.timing import print_table
from benchmarks.workloads import WORKLOADS
from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.launch.launcher import launch
from fullpipe.planner.forecast import forecast
from fullpipe.planner.layout import Layout
from fullpipe.planner.plan import Job, Plan
from fullpipe.planner.search.answer import search
from fullpipe.planner.stage_costs import StageCosts
from fullpipe.profiling.local import local_cluster, with_timings
from fullpipe.profiling.planning import ProfiledModel
from fullpipe.profiling.timing import Timing, timed_rounds
from tests.planned import peak_bytes, trainer

ROUNDS = 5
BATCH, LENGTH = 8, 64
_NO_TOKENS = {"bos_token_id": None, "eos_token_id": None}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 512, "num_hidden_layers": 4}


def _pp(schedule: str, microbatches: int, *partition: int, recompute: bool = False) -> dict:
    mesh = {"tp": 1, "pp": 2, "dp": 1, "fsdp": False}
    return mesh | {"schedule": schedule, "microbatches": microbatches, "partition": partition, "recompute": recompute}


# The first of each model's layouts leaves everything to the planner.
CASES = {
    "Llama": (
        {"model_type": "llama", **WORKLOADS["small"].config},
        [
            {},
            _pp("1f1b", 4, 4, 4),
            _pp("1f1b", 8, 2, 6),
            _pp("zbv", 4, 2, 2, 2, 2),
            _pp("interleaved", 4, 2, 2, 2, 2, recompute=True),
            {"tp": 1, "pp": 1, "dp": 2, "fsdp": False, "microbatches": 2},
            {"tp": 2, "pp": 1, "dp": 1, "fsdp": False, "microbatches": 2},
        ],
    ),
    "GPT-2": (
        {"model_type": "gpt2", "n_embd": 384, "n_layer": 6, "n_head": 6, "vocab_size": 12000} | _NO_TOKENS,
        [{}, _pp("1f1b", 4, 3, 3), _pp("zb1p", 8, 4, 2), _pp("v-half", 4, 1, 2, 2, 1)],
    ),
    "Mixtral": (
        {"model_type": "mixtral", **WORKLOADS["small"].config, **_EXPERTS},
        [{}, _pp("gpipe", 2, 2, 2), _pp("zbv", 4, 1, 1, 1, 1, recompute=True)],
    ),
}


def measure(plans: list[Plan]) -> tuple[list[tuple[float, list[int]]], dict[tuple[int, int], Timing]]:
    """Each plan's median step and each rank's peak. The plans take turns with each other and with timing the blocks."""
    peaks, pairs = (
        [peak_bytes(plan) for plan in plans],
        sorted({(plan.parallel.tp, plan.microbatch_size) for plan in plans}),
    )
    steps, seconds = [trainer(plan) for plan in plans], [[] for _ in plans]
    timings = []
    for timing in islice(timed_rounds(plans[0].job, pairs, 2), 1 + ROUNDS):
        timings.append(timing)
        for step, taken in zip(steps, seconds, strict=True):
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            taken.append(time.perf_counter() - start)
    every = torch.zeros(dist.get_world_size(), len(plans), dtype=torch.int64)
    every[dist.get_rank()] = torch.tensor(peaks)
    dist.all_reduce(every)
    results = list(zip((median(taken[1:]) for taken in seconds), every.T.tolist(), strict=True))
    return results, dict(zip(pairs, np.mean(timings[1:], 0).tolist(), strict=True))


def _repriced(plan: Plan, model: ProfiledModel, cluster: Cluster, timing: Timing) -> float:
    costs = CostModel(cluster, plan.config)
    profile = with_timings(model.profile(plan.parallel.tp, plan.microbatch_size), timing, costs)
    layout = Layout(StageCosts(profile, costs))
    return forecast(plan.job, layout, plan.microbatch_size, 0.0).step_seconds


def _label(plan: Plan) -> str:
    axis = (
        "tp=2" if plan.parallel.tp > 1 else "FSDP" if plan.parallel.fsdp else "dp=2" if plan.parallel.dp > 1 else None
    )
    cut = axis or f"{plan.schedule.name} {','.join(map(str, plan.partition))}"
    cut += ", vocabulary parallel" * plan.parallel.vocab_parallel
    return f"{cut}, M={plan.schedule.microbatches}{', recomputed' if plan.config.memory.recompute else ''}"


def main() -> None:
    columns = "Model", "Layout", "Measured step", "Error", "Error without drift", "Worst rank's memory error"
    print_table(columns, [])
    time_errors, memory_errors, regrets = [], [], {}
    for name, (config, layouts) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "config.json")).write_text(json.dumps(config))
            job, cluster = Job.of(str(path), 2, LENGTH, BATCH, dtype="fp32"), local_cluster(2, refresh=True)
            model = ProfiledModel(job, cluster)
            plans = [search(job.with_options(**pins), cluster, model).plans[0] for pins in layouts]
            results, timings = launch(partial(measure, plans), 2)
        for plan, (seconds, peaks) in zip(plans, results, strict=True):
            predicted = plan.peak_memory * (2 // plan.parallel.pp)
            again = _repriced(plan, model, cluster, timings[plan.parallel.tp, plan.microbatch_size])
            time_errors.append((plan.step_seconds / seconds - 1, again / seconds - 1))
            memory_errors.append(max((guess / peak - 1 for guess, peak in zip(predicted, peaks, strict=True)), key=abs))
            cells = f"{seconds:.2f} s | " + " | ".join(
                f"{error:+.1%}" for error in (*time_errors[-1], memory_errors[-1])
            )
            print(f"| {name} | {_label(plan)}{' (chosen)' if plan is plans[0] else ''} | {cells} |", flush=True)
        regrets[name] = results[0][0] / min(seconds for seconds, _ in results) - 1
    planned, steady = (median(map(abs, errors)) for errors in zip(*time_errors, strict=True))
    print(f"\nMedian error of the step time: {planned:.1%}, and without drift {steady:.1%}")
    print(f"Worst error of the peak memory: {max(map(abs, memory_errors)):.1%}")
    print("The chosen plan over the fastest measured:", ", ".join(f"{k} {v:+.1%}" for k, v in regrets.items()))


if __name__ == "__main__":
    from benchmarks import planner  # ranks find `measure` by its module's name

    planner.main()
