"""The planner's entry point: checks a job's pins, searches, and adds comparisons and advice."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.costs.partition import check_partition, even_partition
from fullpipe.errors import FullpipeError
from fullpipe.planner.plan import Job, SearchResult
from fullpipe.planner.search.advice import dropped_pins, fewest_gpus, smallest_change
from fullpipe.planner.search.savings import search_with_savings
from fullpipe.planner.search.searcher import MAX_PLANS, OP_BUDGET, Searcher
from fullpipe.schedule.families import placement
from fullpipe.schedule.families.custom import has_fixed_size, is_custom, resolve_schedule
from fullpipe.schedule.families.limits import check_num_ops, check_slices
from fullpipe.unsupported import check_features

if TYPE_CHECKING:
    from fullpipe.profiling.planning import ProfiledModel

_MOST_IDLE = 64  # ranks that a pipeline may have though it has no block for each


def search(
    job: Job,
    cluster: Cluster,
    model: "ProfiledModel",
    compare: Sequence[tuple[int, ...]] = (),
    report: Callable[[str], None] = lambda doing: None,
) -> SearchResult:
    """Returns the best plans for a job, the best one's forecast under the partitions in `compare`, and any advice."""
    _check_sizes(job, model.blocks, compare)
    given, job = job, with_implied_pins(job, cluster, compare)
    if job.pin("quantize") == "none" and model.quantized:
        raise FullpipeError("--quantize none was given for a model that is stored in 4 bits; use its 16-bit release.")
    initial = Searcher(job, cluster, model.variant(job, True) if job.pin("quantize") == "nf4" else model, report)
    searcher, plans = search_with_savings(initial, may_quantize=True)
    unsliced = searcher.best_unsliced() if plans[0].schedule.slices > 1 else None
    if unsliced and job.pin("slices") is None and unsliced.sort_key() <= plans[0].sort_key():
        plans, unsliced = [unsliced, *plans], None  # the estimates had put slices first
    best = plans[0]
    partitions = {",".join(map(str, partition)): partition for partition in compare}
    even = even_partition(model.blocks, len(best.partition))
    if even not in (best.partition, *compare) and best.schedule.ops < OP_BUDGET / 8:
        partitions = {"even": even} | partitions
    fewest = None if best.fits else fewest_gpus(searcher)
    return SearchResult(
        cluster,
        model.parameters,
        plans=[plan for plan in plans if plan.fits or not best.fits][:MAX_PLANS],
        other_partitions={label: searcher.with_partition(best, partition) for label, partition in partitions.items()},
        fewest=fewest,
        unsliced=unsliced,
        fewest_drops=dropped_pins(given, fewest) if fewest else (),
        change=None if best.fits else smallest_change(initial, given),
        chose_quantize=searcher.model.quantized and not initial.model.quantized,
    )


def _check_sizes(job: Job, blocks: int, compare: Sequence[tuple[int, ...]]) -> None:
    pp, schedule = job.config.parallel.pp, job.config.schedule
    if pp > max(_MOST_IDLE, blocks + 2):
        raise FullpipeError(f"--pp {pp} leaves most ranks none of this model's {blocks} blocks; use {blocks} or less.")
    check_slices(schedule.slices, job.seq_len, f"--slices {schedule.slices}")
    check_num_ops(pp, schedule.microbatches or 1, schedule.chunks or 1, schedule.slices)
    for partition in filter(None, (schedule.partition, *compare)):
        check_partition(partition, blocks)


def with_implied_pins(job: Job, cluster: Cluster, compare: Sequence[tuple[int, ...]]) -> Job:
    """Returns the job with the pins added that follow from inference, its schedule, its partitions and the device."""

    def pin_if_free(**options: object) -> Job:
        return job.with_options(**{name: value for name, value in options.items() if name not in job.pinned})

    if job.inference:  # every micro-batch holds its KV cache at once, as it holds activations under GPipe
        job = job.with_options(
            schedule="gpipe", fsdp=False, recompute=False, vocab_parallel=False, compile=False, slices=1
        )
    if has_fixed_size(job.schedule):
        fixed = resolve_schedule(job.schedule, job.pin("pp"), job.pin("microbatches"), slices=job.pin("slices"))
        job = pin_if_free(vocab_parallel=fixed.vocab_parallel)
        job = job.with_options(pp=fixed.pp, microbatches=fixed.microbatches)
    elif job.schedule != "auto" and not is_custom(job.schedule):
        placement(job.schedule, 1, job.pin("chunks"))  # refuses an unknown name
    if job.config.schedule.is_pipedream:
        check_features({"pipedream-2bw": True, "fsdp": job.pin("fsdp"), "slices": job.config.schedule.slices > 1})
        job = job.with_options(fsdp=False, slices=1)
    if is_custom(job.schedule):
        job = pin_if_free(slices=1)
    if job.pin("partition") or compare or is_custom(job.schedule):
        job = pin_if_free(vocab_parallel=False)  # those were made with the head in mind
    if compare and not job.pin("partition"):
        if len({len(partition) for partition in compare}) > 1:
            raise FullpipeError("the partitions to compare differ in their number of stages; give them the same.")
        pp = job.pin("pp") or len(compare[0]) // (job.pin("chunks") or 1)
        job = job.with_options(pp=pp, chunks=job.pin("chunks") or max(1, len(compare[0]) // pp))
    return pin_if_free(compile=cluster.gpu)
