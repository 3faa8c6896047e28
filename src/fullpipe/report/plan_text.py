"""The sentences and table cells that the terminal and the HTML page both show for a plan."""

from collections.abc import Sequence
from itertools import groupby

from fullpipe.config import SELECTIVE
from fullpipe.costs.partition import limit_recompute, recompute_by_stage
from fullpipe.formatting import byte_unit, format_bytes, format_count, format_rough_duration, pluralize
from fullpipe.planner.plan import Memory, Plan, Remedy, SearchResult
from fullpipe.schedule import Schedule

_MOST_LISTED = 16
_CHOSE_QUANTIZE = (
    "Nothing fits with whole weights, so these plans have --quantize nf4 (QLoRA), which rounds the frozen weights and "
    "so changes the model a little. --quantize none rules that out."
)


def title(result: SearchResult) -> str:
    job = result.plans[0].job
    return f"{job.model} on {job.gpus:,} × {result.cluster.name}"


def notes(result: SearchResult) -> list[str]:
    """Returns the sentences under the title: the workload, where the figures come from, and any caveats."""
    best, cluster = result.plans[0], result.cluster
    job, config = best.job, best.config
    method = ", the linear layers in 4 bits" if config.model.quantize else ""
    if config.lora.lora_rank is not None:
        method += f", LoRA rank {config.lora.lora_rank}"
    if config.training.optimizer != "adamw":
        method += f", {config.training.optimizer}"
    batch = f"{pluralize(job.batch_size, 'sequence')} of {pluralize(job.seq_len, 'token')}"
    batch += " in the cache, and a step makes one token for each" if job.inference else " a step"
    source = "blocks timed on this machine" if cluster.measured and not job.inference else "the device's figures"
    model = f"{format_count(result.parameters)} parameters in {job.dtype}{method}"
    blocks = ", with compiled blocks" if config.model.compile else ", with --no-compile"
    sentences = [
        f"{model}; {format_bytes(best.capacity)} a device; {batch}.",
        f"These figures are predictions, from {source}{blocks if cluster.gpu and not job.inference else ''}.",
    ]
    if share := job.config.data.prefix_share:
        sentences.append(f"{share:.0%} of the tokens repeat a prefix of another row, and are not computed again.")
    if result.chose_quantize:
        sentences.append(_CHOSE_QUANTIZE)
    host = cluster.host_memory_per_device(job.gpus)
    if max(best.host_memory, default=0) > host:
        sentences.append(
            f"Offload needs more host memory than the {format_bytes(host)} a device that are assumed; "
            "see --host-memory."
        )
    return sentences


def plans_heading(result: SearchResult) -> str:
    if result.plans[0].fits:
        return "The best plans" if len(result.plans) > 1 else "The plan"
    return "The plans that come closest" if len(result.plans) > 1 else "The plan that comes closest"


def table_row(plan: Plan) -> dict[str, str]:
    """Returns a plan's row in the table of plans, by column heading."""
    parallel, schedule = plan.parallel, plan.schedule
    suffix = f"/{parallel.ep}" * (parallel.ep > 1) + " fsdp" * parallel.fsdp + " v" * bool(parallel.vocab_parallel)
    return {
        "tp×pp×dp": f"{parallel.tp}×{parallel.pp}×{parallel.dp}{suffix}",
        "schedule": schedule.name + (f" ×{plan.chunks}" if plan.chunks > 1 else ""),
        "M×rows": f"{schedule.microbatches}×{plan.microbatch_size}" + f"/{schedule.slices}" * (schedule.slices > 1),
        "recomp": _recomputation(plan)[0],
        "step": format_rough_duration(plan.step_seconds),
        "tok/s": format_count(plan.tokens_per_second),
        "MFU": f"{plan.mfu:.1%}",
        "bubble": f"{plan.bubble:.1%}",
        "memory": format_bytes(max(plan.peak_memory)) + ("" if plan.fits else "!"),
    }


def table_legend(plans: Sequence[Plan]) -> str:
    parts = ["×n: chunks a rank."] if any(plan.chunks > 1 for plan in plans) else []
    parts += ["dp/n: n replicas share the experts."] if any(plan.parallel.ep > 1 for plan in plans) else []
    parts += ["v: vocabulary parallel."] if any(plan.parallel.vocab_parallel for plan in plans) else []
    parts += ["/K: slices of each micro-batch."] if any(plan.schedule.slices > 1 for plan in plans) else []
    parts += ["M: micro-batches. recomp: blocks recomputed in a stage, or sel for selective."]
    parts += ["bubble: idle share of the pipeline's own time. memory: the fullest device's peak."]
    return " ".join(parts if all(plan.fits for plan in plans) else [*parts, "!: does not fit."])


def describe_layout(plan: Plan) -> str:
    """Returns a plan's parallelism, schedule and micro-batches as one phrase."""
    parallel, schedule = plan.parallel, plan.schedule
    mesh = f"tp={parallel.tp}, pp={parallel.pp}, dp={parallel.dp}"
    mesh += " with FSDP" * parallel.fsdp + " block by block" * parallel.reshard
    mesh += f", ep={parallel.ep}" * (parallel.ep > 1) + ", sequence parallel" * parallel.sequence_parallel
    mesh_note, batch_note = schedule_notes(schedule)
    chunks = f" with {plan.chunks} chunks a rank" if plan.chunks > 1 else ""
    batch = f"{pluralize(schedule.microbatches, 'micro-batch')} of {pluralize(plan.microbatch_size, 'row')}"
    return f"{mesh}{mesh_note}; {schedule.name}{chunks}; {batch}{batch_note}"


def schedule_notes(schedule: Schedule) -> tuple[str, str]:
    """Returns what a schedule adds to a phrase on the parallelism, and to one on the micro-batches. Often nothing."""
    return ", vocabulary parallel" * schedule.vocab_parallel, f" in {schedule.slices} slices" * (schedule.slices > 1)


def details(plan: Plan, unsliced: Plan | None = None) -> dict[str, str]:
    """Returns the labelled lines that describe one plan, with a comparison to the best plan without slices."""
    traffic = ", ".join(f"{axis} {format_bytes(sent) if sent else 'none'}" for axis, sent in plan.traffic.items())
    rows = {
        "layout": describe_layout(plan),
        "partition": f"{format_per_stage(plan.partition)} blocks a stage",
        "recompute": _recomputation(plan)[1],
        "traffic": f"{traffic}, from the busiest device in a step",
    }
    if moved := ["activations"] * plan.config.memory.offload + ["the optimizer"] * plan.config.memory.offload_optimizer:
        most = format_bytes(max(plan.host_memory))
        rows["offload"] = f"{' and '.join(moved)}; up to {most} of host memory for a device"
    if plan.parallel.pp > 1:
        rows["boundary"] = f"{format_bytes(plan.boundary_bytes)} for one micro-batch across one cut"
    if unsliced:
        costs = f"bubble {unsliced.bubble:.1%}, recomputing {_recomputation(unsliced)[1]}"
        rows["unsliced"] = f"at best {describe_layout(unsliced)}; {costs}; {compare_to_best(unsliced, plan)}"
    return rows


def format_per_stage(values: Sequence[int | str]) -> str:
    """Returns a number for each stage as the flags take them, or with runs folded if that is too long to read."""
    listed = ",".join(map(str, values))
    if len(values) <= _MOST_LISTED:
        return listed
    runs = [(value, len(list(run))) for value, run in groupby(values)]
    folded = ", ".join(f"{value} (×{times})" if times > 2 else ", ".join([str(value)] * times) for value, times in runs)
    return min(folded, listed, key=len)


def time_breakdown(plan: Plan) -> list[tuple[str, str, float]]:
    """Returns (cause, time, share of the step) for each cause that takes any time, the largest first."""
    taken = sorted(plan.time.items(), key=lambda item: -item[1])
    return [(cause, format_rough_duration(time), time / plan.step_seconds) for cause, time in taken if time > 0]


def partitions(result: SearchResult) -> list[tuple[str, Plan]]:
    """Returns (label, plan) for the chosen partition, and then for those that it is compared with."""
    return [("chosen", result.plans[0]), *result.other_partitions.items()]


def describe_fit(plan: Plan) -> str:
    """Returns a phrase on whether a plan fits, and by how many bytes."""
    peaks = plan.peak_memory
    over = [rank for rank, peak in enumerate(peaks) if peak > plan.capacity]
    if not over:
        return f"fits, with {format_bytes(plan.capacity - max(peaks))} to spare on rank {plan.fullest_rank}"
    excess = format_bytes(max(peaks) - plan.capacity)
    if len(over) == 1:
        return f"does not fit: rank {over[0]} overflows by {excess}"
    return f"does not fit: ranks {_format_ranks(over)} overflow by up to {excess}"


def compare_to_best(plan: Plan, best: Plan) -> str:
    """Returns a phrase with a plan's step time relative to the best plan's, and whether it fits."""
    change = plan.step_seconds / best.step_seconds - 1
    beside = f" ({change:+.1%})" if abs(change) >= 0.0005 else ""
    return f"step {format_rough_duration(plan.step_seconds)}{beside}; {describe_fit(plan)}"


def memory_rows(plan: Plan) -> tuple[str, list[list[str]]]:
    """Returns the name of a unit, and a table in that unit of each rank's memory by kind, headings first."""
    name, unit = byte_unit(max(plan.peak_memory))
    rows = [
        [str(rank), *(f"{value / unit:.1f}" for value in (*held, sum(held), plan.capacity - sum(held)))]
        for rank, held in enumerate(plan.memory)
    ]
    return name, [["rank", *plan.memory_kinds, "total", "free"], *rows]


def explain_overflow(result: SearchResult) -> list[str]:
    """Returns sentences on why no plan fits, and on what would."""
    best = result.plans[0]
    rank = best.fullest_rank
    held = best.memory[rank]
    kinds = sorted(zip(best.memory_kinds, held, strict=True), key=lambda item: -item[1])
    room = ", ".join(f"{kind} {format_bytes(value)}" for kind, value in kinds if value)
    dropped = f" This drops your {', '.join(result.fewest_drops)}." if result.fewest_drops else ""
    return [
        f"The closest plan {describe_fit(best)}.",
        f"Rank {rank} needs {format_bytes(sum(held))} and has {format_bytes(best.capacity)}: {room}.",
        *([_describe_change(result.change)] if result.change else []),
        _advise_gpus(result.fewest, best, held) + dropped,
    ]


def _describe_change(change: Remedy) -> str:
    plan, steps = change.plan, [f"add {' '.join(change.flags)}"] * bool(change.flags)
    steps += [f"drop your {', '.join(change.dropped)}"] * bool(change.dropped)
    return (
        f"The smallest change that fits these GPUs: {', and '.join(steps)}. That gives {describe_layout(plan)}; "
        f"a step of {format_rough_duration(plan.step_seconds)}, "
        f"and a peak of {format_bytes(max(plan.peak_memory))}."
    )


def _advise_gpus(fewest: Plan | None, best: Plan, held: Memory) -> str:
    """Returns a sentence on the fewest GPUs that fit, or on which flags to change if no number does."""
    if fewest is not None:
        return (
            f"The fewest GPUs that would do: {fewest.job.gpus:,}, with {describe_layout(fewest)}; recomputing "
            f"{_recomputation(fewest)[1]}. "
            f"A step then takes {format_rough_duration(fewest.step_seconds)}, and memory peaks at "
            f"{format_bytes(max(fewest.peak_memory))}."
        )
    weights_fill = held.weights + held.gradients + held.optimizer > sum(held) / 2
    if best.config.model.quantize or best.job.config.training.optimizer != "adamw":
        change = "Raise or unpin --pp" if weights_fill else "Shorten --seq-len, raise or unpin --microbatches"
        obstacle = "--quantize" if best.config.model.quantize else "--optimizer"
        change += f", leave out {obstacle} to allow --tp and --fsdp"
    elif weights_fill:
        change = "Raise or unpin --tp or --pp, allow --fsdp, train with LoRA"
    else:
        change = "Shorten --seq-len, raise or unpin --microbatches or --tp, allow --recompute"
    return f"No number of GPUs fits under these pins. {change}, or choose a device with more memory."


def _recomputation(plan: Plan) -> tuple[str, str]:
    """Returns how many blocks each stage recomputes, as a table's cell and as a phrase."""
    partition = plan.partition
    given = recompute_by_stage(plan.config.memory.recompute, len(partition), sum(partition))
    entries = tuple(map(limit_recompute, given, partition))
    counts = tuple(entry for entry in entries if isinstance(entry, int))
    if set(given) == {SELECTIVE}:
        return "sel", "selective, in every block"
    if SELECTIVE in entries:
        return f"sel/{max(counts, default=0)}", f"{format_per_stage(entries)} by stage"
    if not any(counts):
        return "none", "no blocks"
    if counts == partition:
        return "all", "every block"
    if len(set(counts)) == 1:
        return str(counts[0]), f"{pluralize(counts[0], 'block')} a stage"
    return f"{min(counts)}-{max(counts)}", f"{format_per_stage(counts)} blocks a stage"


def _format_ranks(ranks: Sequence[int]) -> str:
    """Returns ranks with their runs folded, as in "0-5, 7 and 63"."""
    names: list[str] = []
    for _, group in groupby(enumerate(ranks), key=lambda item: item[1] - item[0]):
        run = [str(rank) for _, rank in group]
        names += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
