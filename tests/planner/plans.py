"""Answers with made-up figures, for the code that stores and runs a plan."""

from dataclasses import replace

from fullpipe.config import PipelineConfig
from fullpipe.costs.hardware.devices import preset
from fullpipe.planner.plan import Job, Memory, Plan, SearchResult
from fullpipe.schedule import Costs, simulate
from fullpipe.schedule.families import build


def answer_for(model="my model", tp=1, dp=1, memory_limit=None, **changes):
    schedule = build("zbv", 2, 4)
    costs = Costs.uniform(schedule.placement)
    layout = {
        "schedule": schedule,
        "microbatches": 4,
        "chunks": 2,
        "partition": (1, 2, 1, 0),
        "recompute": (1, 0, 0, 0),
    }
    plan = Plan(
        job=Job.of(model, gpus=2 * tp * dp, seq_len=16, batch_size=4 * dp, dtype="fp32"),
        config=PipelineConfig.of(tp=tp, pp=2, dp=dp, dtype="fp32", memory_limit=memory_limit, **layout),
        microbatch_size=1,
        capacity=100,
        memory=(Memory(1, 2, 3, 4, 5, 6),) * 2,
        time={"compute": 1.0, "bubble": 0.5},
        mfu=0.4,
        boundary_bytes=2048,
        traffic={"tp": 0, "pp": 8192, "dp": 0},
        timeline=simulate(schedule, costs),
        costs=costs,
    )
    return SearchResult(preset("h100"), 1000, [replace(plan, **changes), plan], {"even": plan})
