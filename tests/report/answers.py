"""Answers with made-up figures, so that the reports are tested apart from the search."""

from fullpipe.config import PipelineConfig
from fullpipe.costs.hardware.cluster import Cluster, Link
from fullpipe.planner.plan import Job, Memory, Plan, SearchResult
from fullpipe.schedule import Costs, simulate
from fullpipe.schedule.families import build

GB = 10**9
CLUSTER = Cluster("H100", 80 * GB, 989e12, 67e12, 3.35e12, 8, Link(450e9, 5e-6), Link(50e9, 1e-5))
COMMAND = "torchrun --nnodes 16 --nproc-per-node 8 -m fullpipe train --model llama-3-70b --data DATA --plan plan.json"


def plan(peaks, partition, schedule="1f1b", model="llama-3-70b", **changes):
    """`peaks` are in GB, a rank each."""
    pp = len(peaks)
    built = build(schedule, pp, 2 * pp)
    costs = Costs.uniform(built.placement, 0.1, 0.1, 0.1)
    timeline = simulate(built, costs)
    idle = timeline.makespan * timeline.bubble
    logits = [0] * (pp - 1) + [9]
    memory = tuple(
        Memory(*(round(part * GB) for part in (6, 6, 30, peak - 43 - own, own, 1)))
        for peak, own in zip(peaks, logits, strict=True)
    )
    time = {"compute": timeline.makespan - idle, "recomputation": 0.0, "pipeline bubble": idle, "optimizer": 0.05}
    time["tensor-parallel traffic"] = 0.4
    config = PipelineConfig.of(tp=8, pp=pp, dp=4, schedule=built, partition=partition).override(**changes)
    job, traffic = Job.of(model, 32 * pp, 8192, 512), {"tp": 340 * GB, "pp": 2 * GB, "dp": 0}
    return Plan(job, config, 1, 80 * GB, memory, time, 0.41, 2**27, traffic, timeline, costs)


def fitting(model="llama-3-70b"):
    best = plan([77, 76, 72, 75], (19, 21, 21, 19), model=model)
    other = plan([79, 70, 70, 70], (10,) * 8, "interleaved", fsdp=True, recompute=True)
    cuts = {"even split": plan([84.2, 72, 66, 82], (20,) * 4), "given": plan([73, 79, 75, 71], (18, 22, 22, 18))}
    return SearchResult(CLUSTER, 70_553_706_496, [best, other], cuts)


def overflowing():
    fewest = plan([70] * 8, (10,) * 8, recompute=3)
    return SearchResult(CLUSTER, 70_553_706_496, [plan([96, 88, 79, 91], (20,) * 4, recompute=True)], fewest=fewest)


def deep():
    peaks = [78 if rank == 21 else 75 - rank / 4 for rank in range(64)]
    best = plan(peaks, (0, *[1] * 126, 0), "interleaved", "llama-3-405b", dp=128, fsdp=True, recompute=(1, 0) * 64)
    even = plan([85 - rank / 2 for rank in range(63)] + [83], (*[1] * 126, 0, 0), "interleaved")
    return SearchResult(CLUSTER, 405 * GB, [best], {"even split": even})
