"""Decides whether a pipeline uses vocabulary parallelism."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from fullpipe.config import PipelineConfig
from fullpipe.errors import FullpipeError
from fullpipe.features.vocabulary.plan import VocabPlan, check_vocab_size, plan_vocab_parallel
from fullpipe.models.meta_model import MetaModel
from fullpipe.schedule.families.custom import has_fixed_size, is_custom, resolve_schedule
from fullpipe.unsupported import Feature, Features

if TYPE_CHECKING:
    from fullpipe.planner.layout import Layout

_LEAST_GAIN = 0.03  # of a step. It costs messages, and a checkpoint that takes longer.
_RIVALS: tuple[Feature, ...] = ("loss_fn", "a classifier", "an optimizer of whole embeddings", "inference")


def choose_layout(
    build_layout: Callable[[bool], "Layout"], meta_model: MetaModel, config: PipelineConfig, features: Features
) -> tuple["Layout", VocabPlan | None]:
    """Returns `build_layout(vocab_parallel)` for the value that is asked for or pays, and the vocabulary's sharding.

    With `vocab_parallel=None`, it stays off for a partition or a schedule that the user made with the head in mind.
    """
    parallel, schedule = config.parallel, config.schedule

    def sharded() -> tuple["Layout", VocabPlan]:
        plan = plan_vocab_parallel(meta_model)
        check_vocab_size(meta_model, plan.layers, parallel.pp, parallel.tp)
        return build_layout(True), plan

    wanted = parallel.vocab_parallel
    if wanted is None and has_fixed_size(schedule.schedule):
        wanted = resolve_schedule(schedule.schedule, None, None, slices=schedule.slices).vocab_parallel
    if wanted and parallel.pp > 1:
        return sharded()
    unsharded = build_layout(False)
    is_users_own = schedule.partition or is_custom(schedule.schedule)
    is_ruled_out = meta_model.sequential or any(features[name] for name in _RIVALS)
    if wanted is None and parallel.pp > 1 and not (is_users_own or is_ruled_out):
        with suppress(FullpipeError):
            layout, plan = sharded()
            overflow, seconds, _ = unsharded.score
            if layout.score[:2] < (overflow, seconds * (1 - _LEAST_GAIN)):
                return layout, plan
    return unsharded, None
