"""Turn a settled layout into the figures of a `Plan`."""

from dataclasses import replace

from fullpipe.costs.partition import Recompute
from fullpipe.planner.layout import Layout
from fullpipe.planner.overlap import StepOverlap, step_overlap
from fullpipe.planner.plan import Job, Plan
from fullpipe.schedule import dataflow, simulate


def forecast(
    job: Job,
    layout: Layout,
    rows: int,
    memory_limit: float | None,
    flops: float,
    quantized: bool = False,
    sequence: bool = False,
) -> Plan:
    """`flops` is the model's own arithmetic in one step, with no recomputation."""
    prices, schedule, costs = layout.prices, layout.schedule, layout.costs
    grid, count = prices.grid, schedule.units
    price = layout.cost_table
    step, timeline = layout.evaluator.step_time(price), simulate(schedule, costs)
    parts = price.tp_seconds, price.recomputation, price.reshard_seconds, price.ep_seconds
    exchange, again, resharding, routing = (float(seconds.sum()) * count / grid.pp for seconds in parts)
    running_on = step_overlap(layout) or StepOverlap(timeline.makespan, 0.0, layout.peak_memory())
    if job.inference:
        # A micro-batch's next token starts once its last has come round, and once each stage has served the others.
        schedule = replace(schedule.forward_only(), name="decoding")
        round_trip = sum(costs.forward) + costs.comm * grid.pp * (grid.pp > 1)
        timeline = simulate(schedule, costs)
        running_on = StepOverlap(max(round_trip, count * max(costs.forward)), 0.0, layout.peak_memory())
    summing = grid.dp > 1 and not job.inference
    time = {
        "compute": timeline.busy - exchange - again - resharding - routing,
        "recomputation": again,
        "tensor-parallel traffic": exchange,
        "pipeline bubble": max(0.0, running_on.seconds - timeline.busy),
        "data-parallel traffic": max(0.0, float(step.pipeline[0]) - timeline.makespan) * summing + resharding,
        "tied weights": float(step.tied),
        "optimizer": float(step.update[0]) + running_on.copying,
    }
    if grid.ep > 1:
        hidden = timeline.makespan - pairing.makespan if (pairing := layout.paired_ops(schedule)) else 0.0
        time["expert-parallel traffic"] = routing - min(routing, max(0.0, hidden))
    flow, sent = dataflow(layout.schedule), [0.0] * grid.pp
    for message in flow.producers:
        sent[message.source] += flow.relative_size(message) * (message.source != message.target)
    own = layout.evaluator.stages_of
    traffic = {
        "tp": max(price.tp_bytes[stages].sum() for stages in own) * count,
        "pp": max(sent) * schedule.microbatches * prices.profile.boundary_bytes / grid.tp,
        "dp": max((price.dp_bytes + price.reshard_bytes * count)[stages].sum() for stages in own),
    }
    if grid.ep > 1:
        traffic["ep"] = max(price.ep_bytes[stages].sum() for stages in own) * count
    return Plan(
        job=job,
        tp=grid.tp,
        pp=grid.pp,
        dp=grid.dp,
        fsdp=grid.fsdp,
        schedule=schedule,
        microbatch_size=rows,
        partition=layout.partition,
        recompute=_plainest(layout.recompute_counts, layout.partition),  # type: ignore[arg-type]
        memory_limit=memory_limit,
        capacity=grid.cluster.memory,
        memory=running_on.memory,
        time=time,
        mfu=flops / (sum(time.values()) * grid.gpus * grid.cluster.peak_flops(job.dtype)),
        boundary_bytes=prices.profile.boundary_bytes,
        traffic={axis: round(size) for axis, size in traffic.items()},
        timeline=timeline,
        costs=costs,
        vocab_parallel=grid.vocab_parallel,
        compile=grid.compiled,
        slices=grid.slices,
        quantize="nf4" if quantized else None,
        offload=grid.offload,
        offload_optimizer=grid.offload_optimizer,
        reshard=grid.reshard,
        ep=grid.ep,
        sequence_parallel=sequence and grid.tp > 1,
        host_memory=layout.evaluator.host_memory(price),
    )


def _plainest(again: tuple[int, ...], partition: tuple[int, ...]) -> Recompute:
    if again == partition or not any(again):
        return any(again)
    return max(again) if again == tuple(min(max(again), blocks) for blocks in partition) else again
