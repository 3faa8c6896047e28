"""What the cost model is told about a job's data, and a plan that follows it."""

from collections.abc import Callable
from typing import Any

from fullpipe.data.batches import sample_statistics
from fullpipe.data.corpus import Corpus
from fullpipe.data.prefixes import estimate_prefix_share
from fullpipe.planner.plan import Job, SearchResult
from fullpipe.training.options import TrainOptions

_WORTH_A_NEW_PLAN = 0.05  # a change in the share of repeated tokens


def data_hints(options: TrainOptions, corpus: Corpus | None) -> dict[str, Any]:
    """Returns the `labelled_share`, `document_length` and `prefix_share` of a corpus, or without one of plain text."""
    if corpus is None:
        return {"labelled_share": 1.0, "document_length": None, "prefix_share": 0.0}
    labelled_share, document_length = sample_statistics(corpus)
    shared = prefix_share(options, corpus, options.dp)
    if "plan" in options.given:  # which has memory only for the prefixes that it was told of
        shared = min(shared, options.prefix_share)
    return {"labelled_share": labelled_share, "document_length": document_length, "prefix_share": shared}


def prefix_share(options: TrainOptions, corpus: Corpus, replicas: int) -> float:
    if options.share_prefixes is False:
        return 0.0
    return estimate_prefix_share(corpus, options.batch_size, replicas, options.seed, options.objective)


def plan_for_data(
    job: Job, options: TrainOptions, corpus: Corpus | None, make_plan: Callable[[Job], SearchResult]
) -> SearchResult:
    """Plans the job, and once more if the replicas that the plan has leave each so few rows that they share less."""
    result = make_plan(job)
    assumed = result.plans[0].job.config.data.prefix_share
    if corpus is None or not assumed:
        return result
    shared = prefix_share(options, corpus, result.plans[0].parallel.dp)
    return make_plan(job.with_options(prefix_share=shared)) if assumed - shared > _WORTH_A_NEW_PLAN else result
