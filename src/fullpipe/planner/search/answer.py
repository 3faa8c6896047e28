"""Find the best plans for a job."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.costs.partition import check_partition, even_partition
from fullpipe.errors import FullpipeError
from fullpipe.planner.plan import Job, Pins, SearchResult
from fullpipe.planner.search.advice import dropped_pins, fewest_gpus, smallest_change
from fullpipe.planner.search.savings import search_with_savings
from fullpipe.planner.search.searcher import MAX_PLANS, OP_BUDGET, SearchedModel, Searcher, is_stale
from fullpipe.schedule.families import placement
from fullpipe.schedule.families.custom import has_fixed_size, is_custom, resolve
from fullpipe.schedule.families.limits import check_num_ops, check_slices
from fullpipe.unsupported import check_features

_MOST_IDLE = 64  # ranks that a pipeline may have though it has no block for each


def _check_sizes(job: Job, pins: Pins, blocks: int) -> None:
    if (pp := pins.pp or 1) > max(_MOST_IDLE, blocks + 2):
        raise FullpipeError(f"--pp {pp} leaves most ranks none of this model's {blocks} blocks; use {blocks} or less.")
    slices = pins.slices or 1
    check_slices(slices, job.seq_len, f"--slices {slices}")
    check_num_ops(pp, pins.microbatches or 1, pins.chunks or 1, slices)


def search(
    job: Job,
    cluster: Cluster,
    pins: Pins,
    model: SearchedModel,
    compare: Sequence[tuple[int, ...]] = (),
    report: Callable[[str], None] = lambda doing: None,
) -> SearchResult:
    given = pins
    _check_sizes(job, pins, model.blocks)
    for partition in filter(None, (pins.partition, *compare)):
        check_partition(partition, model.blocks)
    if job.inference:  # every micro-batch holds its cache at once, as it holds activations under GPipe
        pins = replace(
            pins, schedule="gpipe", fsdp=False, recompute=False, vocab_parallel=False, compile=False, slices=1
        )
    if has_fixed_size(pins.schedule):
        own = resolve(pins.schedule, pins.pp, pins.microbatches, slices=pins.slices)
        pins = replace(
            pins,
            pp=own.pp,
            microbatches=own.microbatches,
            vocab_parallel=own.vocab_parallel if pins.vocab_parallel is None else pins.vocab_parallel,
        )
    elif pins.schedule != "auto" and not is_custom(pins.schedule):
        placement(pins.schedule, 1, pins.chunks)  # refuses an unknown name
    if is_stale(pins):
        check_features({"pipedream-2bw": True, "fsdp": pins.fsdp, "slices": (pins.slices or 1) > 1})
        pins = replace(pins, fsdp=False)
    if pins.slices is None and (is_stale(pins) or is_custom(pins.schedule)):
        pins = replace(pins, slices=1)
    if pins.vocab_parallel is None and (pins.partition or compare or is_custom(pins.schedule)):
        pins = replace(pins, vocab_parallel=False)  # those were made with the head in mind
    if pins.compile is None:
        pins = replace(pins, compile=cluster.unfused < 1)
    if compare and not pins.partition:
        if len({len(partition) for partition in compare}) > 1:
            raise FullpipeError("the partitions to compare differ in their number of stages; give them the same.")
        pp = pins.pp or len(compare[0]) // (pins.chunks or 1)
        pins = replace(pins, pp=pp, chunks=pins.chunks or max(1, len(compare[0]) // pp))
    if pins.quantize == "none" and model.quantized:
        raise FullpipeError("--quantize none was given for a model that is stored in 4 bits; use its 16-bit release.")
    asked = Searcher(job, cluster, pins, model.variant(job, True) if pins.quantize == "nf4" else model, report)
    searcher, plans = search_with_savings(asked, may_quantize=True)
    unsliced = searcher.unsliced() if plans[0].slices > 1 else None
    if unsliced and pins.slices is None and searcher.rank(unsliced) <= searcher.rank(plans[0]):
        plans, unsliced = [unsliced, *plans], None  # the guesses had put slices first
    best = plans[0]
    others, plain = {",".join(map(str, p)): p for p in compare}, even_partition(model.blocks, len(best.partition))
    if plain not in (best.partition, *compare) and best.schedule.ops < OP_BUDGET / 4:
        others = {"even": plain} | others
    cuts = {label: searcher.recut(best, partition) for label, partition in others.items()}
    shown = [plan for plan in plans if plan.fits or not best.fits][:MAX_PLANS]
    fewest, change = (None, None) if best.fits else (fewest_gpus(searcher), smallest_change(asked, given))
    drops, chose = dropped_pins(given, fewest) if fewest else (), searcher.model.quantized and not asked.model.quantized
    return SearchResult(cluster, model.parameters, shown, cuts, fewest, unsliced, drops, change, chose)
