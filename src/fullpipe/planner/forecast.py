"""Predicts the step time, memory and traffic of a resolved layout."""

from dataclasses import replace

from fullpipe.costs.partition import Recompute, StageRecompute, limit_recompute
from fullpipe.features.experts.lowering import find_pairs
from fullpipe.planner.layout import Layout
from fullpipe.planner.overlap import StepOverlap, step_overlap
from fullpipe.planner.plan import Job, Plan
from fullpipe.schedule import dataflow, simulate


def forecast(job: Job, layout: Layout, rows: int, flops: float) -> Plan:
    """Returns the plan for a layout with `rows` in a micro-batch. `flops` is a step's, without recomputation."""
    schedule, costs, table = layout.schedule, layout.costs, layout.cost_table
    parallel, cluster = layout.config.parallel, layout.stage_costs.cost_model.cluster
    step, timeline = layout.evaluator.step_time(table), simulate(schedule, costs)
    units, busy = schedule.units, timeline.busy
    tp_seconds, recomputation, resharding, ep_seconds = (
        float(seconds.sum()) * units / parallel.pp
        for seconds in (table.tp_seconds, table.recomputation, table.reshard_seconds, table.ep_seconds)
    )
    steady = step_overlap(layout) or StepOverlap(timeline.makespan, 0.0, layout.peak_memory())
    if job.inference:
        # A micro-batch's next token starts once its last has come round, and once each stage has served the others.
        schedule = replace(schedule.forward_only(), name="decoding")
        round_trip = sum(costs.forward) + costs.comm * parallel.pp * (parallel.pp > 1)
        timeline = simulate(schedule, costs)
        busy = timeline.busy
        steady = StepOverlap(max(round_trip, units * max(costs.forward)), 0.0, layout.peak_memory())
    reduces_grads = parallel.dp > 1 and not job.inference
    time = {
        "compute": busy - tp_seconds - recomputation - resharding - ep_seconds,
        "recomputation": recomputation,
        "tensor-parallel traffic": tp_seconds,
        "pipeline bubble": max(0.0, steady.pipeline_seconds - busy),
        "data-parallel traffic": max(0.0, float(step.pipeline[0]) - timeline.makespan) * reduces_grads + resharding,
        "tied weights": float(step.tied),
        "optimizer": float(step.update[0]) + steady.copy_seconds,
    }
    if parallel.ep > 1:
        gain = layout.overlap_gain
        pairing = None if gain is None else find_pairs(schedule, costs, gain)
        hidden = timeline.makespan - pairing.makespan if pairing else 0.0
        time["expert-parallel traffic"] = ep_seconds - min(ep_seconds, max(0.0, hidden))
    recompute = _simplest_recompute(layout.recompute, layout.partition)
    return Plan(
        job=job,
        config=layout.config.override(schedule=schedule, recompute=recompute),
        microbatch_size=rows,
        capacity=cluster.memory,
        memory=steady.memory,
        host_memory=layout.evaluator.host_memory(table),
        time=time,
        mfu=flops / (sum(time.values()) * parallel.ranks * cluster.peak_flops(job.dtype)),
        boundary_bytes=layout.stage_costs.profile.boundary_bytes,
        traffic=_traffic(layout),
        timeline=timeline,
        costs=costs,
    )


def _traffic(layout: Layout) -> dict[str, int]:
    """Returns the bytes that the busiest device sends in a step, along each axis."""
    schedule, parallel, table = layout.schedule, layout.config.parallel, layout.cost_table
    flow, messages = dataflow(schedule), [0.0] * parallel.pp
    for message in flow.producers:
        messages[message.source] += flow.relative_size(message) * (message.source != message.target)
    ranks, units = layout.evaluator.stages_of, schedule.units
    traffic = {
        "tp": max(table.tp_bytes[stages].sum() for stages in ranks) * units,
        "pp": max(messages) * schedule.microbatches * layout.stage_costs.profile.boundary_bytes / parallel.tp,
        "dp": max((table.dp_bytes + table.reshard_bytes * units)[stages].sum() for stages in ranks),
    }
    if parallel.ep > 1:
        traffic["ep"] = max(table.ep_bytes[stages].sum() for stages in ranks) * units
    return {axis: round(size) for axis, size in traffic.items()}


def _simplest_recompute(by_stage: tuple[StageRecompute, ...], partition: tuple[int, ...]) -> Recompute:
    """Returns the shortest value of `recompute` that gives these entries: a bool, one entry for all, or each one."""
    if by_stage == partition or not any(by_stage):
        return any(by_stage)
    alike = (each for each in by_stage if by_stage == tuple(limit_recompute(each, blocks) for blocks in partition))
    return next(alike, by_stage)
