"""The memory savings that the search tries only when memory is short.

Sequence parallelism, resharding and offload change no number, and compete on time.
Quantizing to 4 bits changes the model, and comes last.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from fullpipe.config import optimizer_features
from fullpipe.errors import FullpipeError
from fullpipe.planner.plan import Plan
from fullpipe.planner.search.searcher import OP_BUDGET, TIE_RATIO, Searcher
from fullpipe.unsupported import Features, check_features

SAVINGS = ("sequence_parallel", "reshard", "offload", "offload_optimizer")
# The features that the pins decide. A refusal of any other pair is left to `Pipeline`, which has the model.
_PINNED_FEATURES = ("tp", "ep", "pipedream-2bw", *SAVINGS)


def search_with_savings(
    searcher: Searcher, may_quantize: bool, op_budget: float = OP_BUDGET
) -> tuple[Searcher, list[Plan]]:
    """Returns the search that found the best plans, and those plans. If nothing fits, they have only pinned savings."""
    base, model = apply_constraints(searcher), searcher.model
    found = _search_exact_savings(base, op_budget) if base.weights_fit() else None
    if found and found[1][0].fits:
        return found
    if may_quantize and searcher.job.pin("quantize") is None and model.adapted and not model.quantized:
        with suppress(FullpipeError):
            quantized = apply_constraints(replace(searcher, model=model.variant(searcher.job, True)))
            if quantized.weights_fit():
                quantized, plans = _search_exact_savings(quantized, op_budget)
                if plans[0].fits:
                    return quantized, plans
    return found or (base, base.plans(op_budget))


def states_fit_with_savings(searcher: Searcher) -> bool:
    """Returns whether some layout has room for weights, gradients and the optimizer's state, with any exact savings."""
    base = apply_constraints(searcher)
    return base.weights_fit() and any(each.states_fit for each in chain([base], _variants(base, combined=True)))


def apply_constraints(searcher: Searcher) -> Searcher:
    """Returns the search with the options pinned off that its pins rule out. Raises FullpipeError if pins conflict."""
    job, model = searcher.job, searcher.model
    features: Features = {
        **{name: value for name, value in job.config.features.items() if name in _PINNED_FEATURES},
        # The size of a free axis is not known yet, so these count as they were pinned.
        "fsdp": job.pin("fsdp") or job.pin("reshard"),
        "vocab_parallel": job.pin("vocab_parallel"),
        "no fsdp": job.pin("fsdp") is False,
        "no tp": job.pin("tp") == 1,
        "quantize": model.quantized,
        **optimizer_features(job.config.training.optimizer, model.only_adapters),
    }
    check_features(features)
    if features["ep"] and (not model.experts or model.experts % job.pin("ep")):
        raise FullpipeError(f"--ep {job.pin('ep')} does not divide this model's {model.experts} experts; leave it out.")
    pins: dict[str, object] = {}
    if model.quantized or features["an optimizer of whole matrices"]:
        pins |= {"tp": 1, "fsdp": False}
    if features["an optimizer of whole experts"] or features["pipedream-2bw"] or job.inference:
        pins["ep"] = 1
    if features["an optimizer of whole embeddings"]:
        pins["vocab_parallel"] = False
    if features["reshard"]:
        pins["fsdp"] = True
    return searcher.with_options(**pins)


def _search_exact_savings(base: Searcher, op_budget: float) -> tuple[Searcher, list[Plan]]:
    """Returns the best of `base` and its variants with savings that change no number, and that search's plans.

    If the estimates show that sequence parallelism gains much, the search without any saving is not even begun.
    """
    shortlist = base.shortlist
    fastest = min(shortlist, key=lambda estimate: estimate.seconds, default=None)
    is_tight = fastest is not None and bool(fastest.overflow or shortlist[0].recompute_seconds)
    first = next(_variants(base, combined=False), None) if is_tight else None
    if first and not _gains_much(first, base):
        first = None
    found = None
    if first:
        with suppress(FullpipeError):
            plans = first.plans(op_budget)
            found = (first, plans) if _fits_device_and_host(plans[0], first) else None
    if not found or found[1][0].step_seconds * TIE_RATIO > shortlist[0].seconds:
        plans = base.plans(op_budget)
        found = found if found and _beats(found[1][0], plans[0]) else (base, plans)
    chosen, plans = found
    if is_tight or not plans[0].fits or plans[0].config.memory.recompute:
        for variant in _variants(base, combined=not plans[0].fits):
            with suppress(FullpipeError):
                if variant != first and _is_promising(variant, base, chosen, plans[0]):
                    new = variant.plans(op_budget / (2 if plans[0].fits else 1), rival=plans[0])
                    if _fits_device_and_host(new[0], variant) and _beats(new[0], plans[0]):
                        chosen, plans = variant, new
    return chosen, plans


def _variants(searcher: Searcher, combined: bool) -> Iterator[Searcher]:
    """Yields the search with each possible saving pinned on, and then, if `combined`, with several at once."""
    job = searcher.job
    has_host = searcher.cluster.host_memory_per_device(job.gpus) > 0
    can_offload = has_host and not (job.inference or job.config.schedule.is_pipedream)
    is_possible = {
        "sequence_parallel": not job.inference and searcher.can_shard_tensors(),
        "reshard": any(candidate.fsdp for candidate in searcher.candidates),
        "offload": can_offload,
        "offload_optimizer": can_offload and not searcher.model.adapted,
    }
    free = tuple(name for name in SAVINGS if is_possible[name] and name not in job.pinned)
    sets: list[tuple[str, ...]] = [(name,) for name in free]
    if combined:
        sets += [tuple(name for name in free if name != "sequence_parallel"), free]
    for names in filter(None, dict.fromkeys(sets)):
        yield searcher.with_options(**dict.fromkeys(names, True))


def _gains_much(variant: Searcher, base: Searcher) -> bool:
    """Returns whether `variant` has sequence parallelism, and is estimated to fit and to beat `base`."""
    with suppress(FullpipeError):
        return bool(variant.job.pin("sequence_parallel")) and variant.may_fit() and _is_estimated_better(variant, base)
    return False


def _is_promising(variant: Searcher, base: Searcher, chosen: Searcher, best: Plan) -> bool:
    """Returns whether `variant` may beat `best`, the best plan so far, which `chosen` found.

    Except for sequence parallelism, a saving can at most make every layout fit with no recomputation.
    """
    if not best.fits:
        return variant.may_fit()
    ideal = min(estimate.seconds - estimate.recompute_seconds for estimate in base.shortlist)
    changes_time = variant.job.pin("sequence_parallel") != base.job.pin("sequence_parallel")
    if not (changes_time or chosen.shortlist[0].overflow) and ideal * TIE_RATIO >= chosen.shortlist[0].seconds:
        return False
    return variant.may_fit() and _is_estimated_better(variant, chosen)


def _is_estimated_better(variant: Searcher, chosen: Searcher) -> bool:
    """Compares two searches' best estimates. An estimate is never compared with a plan, since it errs differently."""
    new, old = variant.shortlist[0], chosen.shortlist[0]
    return new.overflow < old.overflow or new.seconds * TIE_RATIO < old.seconds


def _fits_device_and_host(plan: Plan, searcher: Searcher) -> bool:
    return plan.fits and max(plan.host_memory) <= searcher.cluster.host_memory_per_device(plan.job.gpus)


def _beats(plan: Plan, best: Plan) -> bool:
    """Returns whether `best` does not fit, or `plan` is faster by more than a prediction's error."""
    return not best.fits or plan.step_seconds * TIE_RATIO < best.step_seconds
