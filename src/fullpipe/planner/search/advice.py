"""Advice for a job that does not fit: more GPUs, or the smallest change on the ones that it has."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice

from fullpipe.declaring import flag, to_argv
from fullpipe.errors import FullpipeError
from fullpipe.planner.plan import SEARCHED, Job, Plan, Remedy
from fullpipe.planner.search.savings import SAVINGS, search_with_savings, states_fit_with_savings
from fullpipe.planner.search.searcher import OP_BUDGET, Searcher
from fullpipe.schedule.families.custom import is_custom

_MOST_GPUS = 1 << 17
_MOST_COUNTS_TRIED = 6
_USUAL_LORA_RANK = 16
_SWITCHES = sorted(SAVINGS)


def fewest_gpus(searcher: Searcher) -> Plan | None:
    """Returns a plan on the fewest GPUs that fit, in whole nodes beyond one. Pins that depend on it are freed."""
    node, job = searcher.cluster.gpus_per_node, _without_mesh_pins(searcher.job)

    @cache
    def search_on(gpus: int) -> Searcher:
        return replace(searcher, job=replace(job, gpus=gpus))

    doubling = (node << power for power in range(int(math.log2(_MOST_GPUS / node)) + 1))
    ceiling = next((gpus for gpus in doubling if search_on(gpus).may_fit()), None)
    if ceiling is None:
        return None
    counts = [*range(1, node), *range(max(node, ceiling // 2 // node * node), 4 * ceiling + 1, node)]
    for promising in islice(filter(Searcher.may_fit, map(search_on, counts)), _MOST_COUNTS_TRIED):
        if plan := promising.fitting_plan(OP_BUDGET / 8):
            return plan
    return None


def smallest_change(searcher: Searcher, given: Job) -> Remedy | None:
    """Returns the least invasive change of flags that makes the job fit. `given` has only the user's own pins."""
    for job, quantize in _changed_jobs(searcher, given):
        with suppress(FullpipeError):
            other = replace(searcher, job=job, model=searcher.model.variant(job, quantize))
            if not states_fit_with_savings(other):
                continue
            _, (plan, *_) = search_with_savings(other, False, OP_BUDGET / 8)
            changed = [name for name in ("optimizer", "lora_rank") if job.config.get(name) != given.config.get(name)]
            flags = [" ".join(to_argv(name, job.config.get(name))) for name in changed]
            flags += ["--quantize nf4"] * (quantize and not searcher.model.quantized)
            flags += [flag(name) for name in _SWITCHES if plan.config.get(name) and not given.pin(name)]
            dropped = dropped_pins(given, plan)
            if plan.fits and (dropped or flags):
                return Remedy(tuple(flags), dropped, plan)
    return None


def dropped_pins(given: Job, plan: Plan) -> tuple[str, ...]:
    """Returns the user's pins that a plan does not keep, as flags."""
    chosen = plan.config.flat() | {"schedule": plan.schedule.name, "chunks": plan.chunks}
    chosen["quantize"] = chosen["quantize"] or "none"
    return tuple(
        " ".join(to_argv(name, given.pin(name))) or flag(f"no_{name}")
        for name in dict.fromkeys(("tp", *SEARCHED))
        if given.pin(name) not in (None, "auto", chosen[name])
    )


def _changed_jobs(searcher: Searcher, given: Job) -> Iterator[tuple[Job, bool]]:
    """Yields (job, whether to quantize) from the mildest change on.

    First pins are freed, which changes no number. Then come another optimizer, an adapter, and 4 bits.
    """
    job, model = searcher.job, searcher.model
    pinned_off = [name for name in (*_SWITCHES, "fsdp", "recompute") if given.pin(name) is False and not job.inference]
    freest = _without_mesh_pins(job).with_options(tp=None, **dict.fromkeys(pinned_off))
    if given.pin("fsdp") and not given.pin("reshard"):
        freest = freest.with_options(fsdp=None, reshard=None)
    for freed in dict.fromkeys([*(job.with_options(**{name: None}) for name in pinned_off), freest]):
        if freed != job:
            yield freed, model.quantized
    changes: list[tuple[dict[str, object], bool]] = []
    adapter: dict[str, object] = {}
    if not (job.inference or model.adapted):
        current, adapter = job.config.training.optimizer, {"lora_rank": _USUAL_LORA_RANK}
        smaller = ["adamw-8bit", "adafactor"] if current == "adamw" else ["adafactor"]
        changes += [({"optimizer": name}, False) for name in smaller if name != current]
        changes.append((adapter, False))
    if not model.quantized:
        changes.append((adapter, True))
    for options, quantize in changes:
        for base in dict.fromkeys([job, freest]):
            yield base.with_options(**options), quantize


def _without_mesh_pins(job: Job) -> Job:
    """Frees the pins that hold only for one number of GPUs or of stages."""
    job = job.with_options(pp=None, dp=None, ep=None, partition=None, chunks=None, microbatches=None)
    if is_custom(job.schedule) or isinstance(job.pin("recompute"), tuple):
        return job.with_options(schedule=None, recompute=None)
    return job
