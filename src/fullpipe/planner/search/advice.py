"""What would make a job fit: more GPUs, or the smallest change on the ones that it has."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache
from typing import Any

from fullpipe.declaring import flag, to_argv
from fullpipe.errors import FullpipeError
from fullpipe.planner.plan import Job, Pins, Plan, Remedy
from fullpipe.planner.search.savings import search_with_savings
from fullpipe.planner.search.searcher import OP_BUDGET, Searcher
from fullpipe.schedule.families.custom import is_custom

_MOST_GPUS = 1 << 17
_USUAL_RANK = 16
_GRID: dict[str, Any] = dict.fromkeys(("pp", "dp", "partition", "chunks", "microbatches", "ep"))
_SAVINGS = ("offload", "offload_optimizer", "reshard", "sequence_parallel", "fsdp", "recompute")


def fewest_gpus(searcher: Searcher) -> Plan | None:
    """A plan on the fewest GPUs that fit: any number within a node, whole nodes beyond. It frees the grid's pins."""
    node, pins = searcher.cluster.gpus_per_node, _without_grid(searcher.pins)

    @cache
    def on(gpus: int) -> Searcher:
        return replace(searcher, job=replace(searcher.job, gpus=gpus), pins=pins)

    doubling = (node << power for power in range(int(math.log2(_MOST_GPUS / node)) + 1))
    ceiling = next((gpus for gpus in doubling if on(gpus).may_fit()), None)
    if ceiling is None:
        return None
    counts = [*range(1, node), *range(max(node, ceiling // 2 // node * node), 4 * ceiling + 1, node)]
    for gpus, _ in zip((gpus for gpus in counts if on(gpus).may_fit()), range(6), strict=False):
        if (plan := on(gpus).plans(OP_BUDGET / 8)[0]).fits:
            return plan
    return None


def smallest_change(searcher: Searcher, given: Pins) -> Remedy | None:
    """`given` are the pins as the user gave them."""
    for job, pins, quantize in _changes(searcher, given):
        with suppress(FullpipeError):
            other = Searcher(job, searcher.cluster, pins, searcher.model.variant(job, quantize), searcher.report)
            if other.holds_weights() and (plan := search_with_savings(other, False, OP_BUDGET / 8)[1][0]).fits:
                changed = [
                    name for name in ("optimizer", "lora_rank") if getattr(job, name) != getattr(searcher.job, name)
                ]
                flags = [" ".join(to_argv(name, getattr(job, name))) for name in changed]
                flags += ["--quantize nf4"] * (quantize and not searcher.model.quantized)
                flags += [flag(name) for name in _SAVINGS[:4] if getattr(plan, name) and not getattr(given, name)]
                if (drops := dropped_pins(given, plan)) or flags:
                    return Remedy(tuple(flags), drops, plan)
    return None


def dropped_pins(given: Pins, plan: Plan) -> tuple[str, ...]:
    """The pins that a plan does not keep, as they were typed."""
    found = vars(plan) | {"schedule": plan.schedule.name, "microbatches": plan.schedule.microbatches}
    found |= {"chunks": plan.chunks, "quantize": plan.quantize or "none", "balance": given.balance}
    return tuple(
        " ".join(to_argv(one.name, pin)) or flag(f"no_{one.name}")
        for one in fields(Pins)
        if (pin := getattr(given, one.name)) != one.default and pin != found[one.name]
    )


def _changes(searcher: Searcher, given: Pins) -> Iterator[tuple[Job, Pins, bool]]:
    """First those that leave the numbers as they are, then another optimizer, an adapter, and 4 bits."""
    job, pins, model = searcher.job, searcher.pins, searcher.model
    off: dict[str, Any] = {name: None for name in _SAVINGS if getattr(given, name) is False and not job.inference}
    freed = [replace(pins, **{name: None}) for name in off]  # type: ignore[arg-type]
    freest = replace(_without_grid(pins), tp=None, **off)
    freest = replace(freest, fsdp=None, reshard=None) if given.fsdp and not given.reshard else freest
    yield from ((job, one, model.quantized) for one in dict.fromkeys([*freed, freest]) if one != pins)
    jobs = []
    if not (job.inference or model.adapted):
        optimizers = ["adamw-8bit", "adafactor"] if job.optimizer == "adamw" else ["adafactor"]
        jobs = [replace(job, optimizer=name) for name in optimizers if name != job.optimizer]
        jobs.append(job := replace(job, lora_rank=_USUAL_RANK))
    steps = [(one, False) for one in jobs] + [(job, True)] * (not model.quantized)
    yield from ((one, own, quantize) for one, quantize in steps for own in dict.fromkeys([pins, freest]))


def _without_grid(pins: Pins) -> Pins:
    pins = replace(pins, **_GRID)
    if is_custom(pins.schedule) or isinstance(pins.recompute, tuple):
        return replace(pins, schedule="auto", recompute=None)
    return pins
