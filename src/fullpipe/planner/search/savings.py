"""The ways to save memory that a search takes only when memory asks for them.

Sequence parallelism, resharding and offload change no number, and compete on time.
Four bits change the model, and come last.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from fullpipe.config import optimizer_features
from fullpipe.errors import FullpipeError
from fullpipe.planner.plan import Plan
from fullpipe.planner.search.searcher import OP_BUDGET, TIE_RATIO, Searcher, is_stale
from fullpipe.unsupported import Features, check_features

_EACH = ("sequence_parallel", "reshard", "offload", "offload_optimizer")


def search_with_savings(searcher: Searcher, may_quantize: bool, ops: float = OP_BUDGET) -> tuple[Searcher, list[Plan]]:
    """The best plans, and the search that found them. If nothing fits, they are those with no saving but the pinned."""
    start, model = apply_constraints(searcher), searcher.model
    found = _best(start, ops) if start.holds_weights() else None
    if may_quantize and not (found and found[1][0].fits) and searcher.pins.quantize is None:
        with suppress(FullpipeError):
            if model.adapted and not model.quantized:
                small = apply_constraints(replace(searcher, model=model.variant(searcher.job, True)))
                if small.holds_weights() and (in_four_bits := _best(small, ops))[1][0].fits:
                    return in_four_bits
    return found or (start, start.plans(ops))


def _best(start: Searcher, ops: float) -> tuple[Searcher, list[Plan]]:
    """Where the guesses show that a saving gains much, the search without any is not even begun."""
    guesses, found = start.shortlist, None
    is_tight = bool(guesses) and bool(min(guesses, key=lambda guess: guess.seconds).overflow or guesses[0].recomputing)
    others = list(_with_each(start, together=False)) if is_tight else []
    if first := next((other for other in others[:1] if _gains_much(other, start)), None):
        with suppress(FullpipeError):
            found = (first, plans) if _is_usable(plans := first.plans(ops), first) else None
    if not found or found[1][0].step_seconds * TIE_RATIO > guesses[0].seconds:
        plans = start.plans(ops)
        found = found if found and _pays(found[1][0], plans[0]) else (start, plans)
    chosen, plans = found
    if is_tight or not plans[0].fits or plans[0].recompute:
        for other in _with_each(start, together=not plans[0].fits):
            with suppress(FullpipeError):
                if other != first and _is_promising(other, start, chosen, plans[0]):
                    new = other.plans(ops)
                    if _is_usable(new, other) and _pays(new[0], plans[0]):
                        chosen, plans = other, new
    return chosen, plans


def apply_constraints(searcher: Searcher) -> Searcher:
    """Refuses pins that do not go together, and pins off what the others rule out."""
    pins, model = searcher.pins, searcher.model
    features: Features = {
        "quantize": model.quantized,
        "tp": (pins.tp or 1) > 1 and pins.tp,
        "fsdp": pins.fsdp or pins.reshard,
        "whole replicas": pins.fsdp is False,
        "vocab_parallel": pins.vocab_parallel,
        "pipedream-2bw": is_stale(pins),
        "offload": pins.offload,
        "offload_optimizer": pins.offload_optimizer,
        "reshard": pins.reshard,
        "ep": (pins.ep or 1) > 1 and pins.ep,
        "sequence_parallel": pins.sequence_parallel,
        "whole layers": pins.tp == 1,
        **optimizer_features(searcher.job.optimizer, model.only_adapters),
    }
    check_features(features)
    if model.quantized or features["an optimizer of whole matrices"]:
        pins = replace(pins, tp=1, fsdp=False)
    if features["ep"] and (not model.experts or model.experts % (pins.ep or 1)):
        raise FullpipeError(f"--ep {pins.ep} does not divide this model's {model.experts} experts; leave it out.")
    if features["an optimizer of whole experts"] or is_stale(pins) or searcher.job.inference:
        pins = replace(pins, ep=1)
    if features["an optimizer of whole embeddings"]:
        pins = replace(pins, vocab_parallel=False)
    return replace(searcher, pins=replace(pins, fsdp=True) if pins.reshard else pins)


def _with_each(searcher: Searcher, together: bool) -> Iterator[Searcher]:
    pins, job = searcher.pins, searcher.job
    host = not (job.inference or is_stale(pins)) and searcher.cluster.host_memory_per_device(job.gpus) > 0
    possible = {
        "sequence_parallel": any(guess.shape.tp > 1 for guess in searcher.shortlist) and not job.inference,
        "reshard": any(guess.shape.fsdp for guess in searcher.shortlist),
        "offload": host,
        "offload_optimizer": host and not searcher.model.adapted,
    }
    free = {name for name, can in possible.items() if can and getattr(pins, name) is None}
    tried = [*((name,) for name in _EACH), *((_EACH[1:], _EACH) if together else ())]
    for names in filter(None, dict.fromkeys(tuple(name for name in names if name in free) for names in tried)):
        yield replace(searcher, pins=replace(pins, **dict.fromkeys(names, True)))  # type: ignore[arg-type]


def _gains_much(other: Searcher, start: Searcher) -> bool:
    with suppress(FullpipeError):
        return bool(other.pins.sequence_parallel) and other.may_fit() and _is_ahead(other, start)
    return False


def _is_promising(other: Searcher, start: Searcher, chosen: Searcher, best: Plan) -> bool:
    """But for sequence parallelism, a saving can at best make every layout fit with no recomputation."""
    if not best.fits:
        return other.may_fit()
    ideal = min(guess.seconds - guess.recomputing for guess in start.shortlist)
    is_new = other.pins.sequence_parallel != start.pins.sequence_parallel
    if not (is_new or chosen.shortlist[0].overflow) and ideal * TIE_RATIO >= chosen.shortlist[0].seconds:
        return False
    return other.may_fit() and _is_ahead(other, chosen)


def _is_ahead(other: Searcher, chosen: Searcher) -> bool:
    """A guess is compared with a guess, since both err alike."""
    new, old = other.shortlist[0], chosen.shortlist[0]
    return new.overflow < old.overflow or new.seconds * TIE_RATIO < old.seconds


def _is_usable(plans: list[Plan], searcher: Searcher) -> bool:
    return plans[0].fits and max(plans[0].host_memory) <= searcher.cluster.host_memory_per_device(plans[0].job.gpus)


def _pays(plan: Plan, best: Plan) -> bool:
    return not best.fits or plan.step_seconds * TIE_RATIO < best.step_seconds
