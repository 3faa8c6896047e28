"""Settle whether a pipeline spreads its vocabulary."""

from collections.abc import Callable
from contextlib import suppress

from fullpipe.errors import FullpipeError
from fullpipe.features.vocabulary.plan import VocabPlan, check_vocab_size, plan_vocab_parallel
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.meta_model import MetaModel
from fullpipe.options import PipelineOptions
from fullpipe.planner.layout import Layout
from fullpipe.planner.prices import StageCosts
from fullpipe.schedule.families.custom import has_fixed_size, is_custom, resolve
from fullpipe.unsupported import Features

_LEAST_GAIN = 0.03  # of a step. It costs messages, and a checkpoint that takes longer.


def choose_layout(
    priced_by: Callable[[StageCosts], Layout],
    prices: StageCosts,
    meta_model: MetaModel,
    options: PipelineOptions,
    features: Features,
) -> tuple[Layout, VocabPlan | None]:
    """Left to itself, it keeps off a partition or an order that the user has made with the head in mind."""

    def spread() -> tuple[Layout, VocabPlan]:
        split = plan_vocab_parallel(meta_model)
        check_vocab_size(meta_model, split.layers, options.pp, options.tp)
        return priced_by(prices.with_vocab_parallel()), split

    wanted = options.vocab_parallel
    if wanted is None and has_fixed_size(options.schedule):
        wanted = resolve(options.schedule, None, None, slices=options.slices).vocab_parallel
    if wanted and options.pp > 1:
        return spread()
    whole = priced_by(prices)
    given: object = (
        options.partition or is_custom(options.schedule) or options.loss_fn or is_classifier(meta_model.model)
    )
    given = given or features["an optimizer of whole embeddings"]
    if wanted is None and options.pp > 1 and not (given or options.inference or meta_model.sequential):
        with suppress(FullpipeError):
            (layout, split), (overflow, seconds, _) = spread(), whole.score
            if layout.score[:2] < (overflow, seconds * (1 - _LEAST_GAIN)):
                return layout, split
    return whole, None
