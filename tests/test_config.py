"""The nested config and its flat faces are derived from one declaration."""

from dataclasses import FrozenInstanceError

import pytest

from fullpipe import Pipeline
from fullpipe.config import SECTION_OF, PipelineConfig
from fullpipe.declaring import declared_options
from fullpipe.options import PipelineOptions
from fullpipe.planner.plan import Job
from tests.oracle import tiny


def test_every_argument_is_a_field_of_exactly_one_section():
    values = {name: f"the {name}" for name in declared_options(PipelineOptions)}
    config = PipelineOptions("model", **values).config
    assert config.flat() == values and values.keys() == SECTION_OF.keys()
    assert sum(len(vars(section)) for section in vars(config).values()) == len(values)


def test_a_config_is_frozen_and_overridden_by_flat_names():
    config = PipelineConfig.of(pp=2)
    changed = config.override(tp=4, lora_rank=8)
    assert (changed.parallel.ranks, changed.lora.lora_rank, config.parallel.tp) == (8, 8, 1)
    with pytest.raises(FrozenInstanceError):
        config.parallel.pp = 3


def test_switches_without_ranks_to_shard_over_are_normalized_off():
    switches = dict.fromkeys(("fsdp", "reshard", "sequence_parallel", "vocab_parallel"), True)
    assert PipelineConfig.of(**switches).normalized() == PipelineConfig()
    wide = PipelineConfig.of(pp=2, tp=2, dp=2, **switches)
    assert wide.normalized() == wide


def test_a_pipeline_runs_with_a_resolved_config():
    pipe = Pipeline(tiny(blocks=2), fsdp=True, recompute=1, vocab_parallel=None)
    config = pipe.pipeline_config
    assert (config.schedule.schedule, config.schedule.partition) == (pipe.schedule, (2,))
    assert (config.parallel.fsdp, config.parallel.vocab_parallel, config.recomputed_blocks) == (False, False, {0})


def test_a_job_tells_a_pin_from_a_default_and_none_frees_it():
    free = Job.of("model", 8, 512, 8)
    pinned = free.with_options(tp=1, fsdp=False)
    assert [pinned.pin(name) for name in ("tp", "fsdp", "pp")] == [1, False, None]
    assert pinned != free == pinned.with_options(tp=None, fsdp=None)
