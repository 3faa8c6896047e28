"""Settle whether a pipeline spreads its vocabulary."""

from collections.abc import Callable
from contextlib import suppress

from fullpipe.errors import FullpipeError
from fullpipe.features.vocabulary.trial import Split, check_room, find_split
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.meta_model import MetaModel
from fullpipe.options import PipelineOptions
from fullpipe.planner.layout import Layout
from fullpipe.planner.prices import Prices
from fullpipe.schedule.families.custom import is_custom, is_fixed, resolve
from fullpipe.unsupported import Features

_LEAST_GAIN = 0.03  # of a step. It costs messages, and a checkpoint that takes longer.


def choose_layout(
    priced_by: Callable[[Prices], Layout],
    prices: Prices,
    meta_model: MetaModel,
    options: PipelineOptions,
    features: Features,
) -> tuple[Layout, Split | None]:
    """Left to itself, it keeps off a partition or an order that the user has made with the head in mind."""

    def spread() -> tuple[Layout, Split]:
        split = find_split(meta_model)
        check_room(meta_model, split.ends, options.pp, options.tp)
        return priced_by(prices.with_vocab_parallel()), split

    wanted = options.vocab_parallel
    if wanted is None and is_fixed(options.schedule):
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
            (layout, split), (overflow, seconds, _) = spread(), whole.standing
            if layout.standing[:2] < (overflow, seconds * (1 - _LEAST_GAIN)):
                return layout, split
    return whole, None
