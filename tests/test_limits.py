"""`Pipeline` and its methods obey the table of limits that the commands obey."""

import pytest

from fullpipe import FullpipeError, Pipeline
from fullpipe.declaring import declared_options
from fullpipe.limits import LIMITS
from fullpipe.options import PipelineOptions
from tests.oracle import make_batch, tiny

HUGE = 10**12


@pytest.fixture(scope="module")
def model():
    return tiny(blocks=1)


def test_each_size_of_a_pipeline_is_refused_by_name(model):
    options = declared_options(PipelineOptions)
    counts = {name for name, one in options.items() if one.kind is int} - {"seed"}
    for name in sorted(counts | (options.keys() & LIMITS.keys())):
        with pytest.raises(FullpipeError, match=rf"{name}={HUGE} (is too large|make)"):
            Pipeline(model, **{name: HUGE})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slices": 1000, "microbatch_shape": (1, 64)}, "slices=1000 is more than a row of 64 tokens has"),
        ({"slices": 1000, "microbatches": 1000}, "ops, and the most is"),
        ({"microbatch_shape": (1, HUGE)}, "microbatch_shape=.* is too large"),
        ({"microbatch_shape": (10**6, 10**6)}, "microbatch_shape=.* is too large"),
        ({"lora_rank": 2, "lora_alpha": "16"}, "lora_alpha='16' must be a number"),
        ({"seed": 0.5}, "seed=0.5 must be a whole number"),
    ],
)
def test_sizes_together_and_values_that_are_no_numbers(model, options, message):
    with pytest.raises(FullpipeError, match=message):
        Pipeline(model, **options)


def test_the_sizes_of_its_methods(model):
    pipe = Pipeline(model)
    for name in ("n", "max_new_tokens", "cache_tokens", "microbatches"):
        with pytest.raises(FullpipeError, match=f"{name}={HUGE} is too large"):
            pipe.generate([[3]], temperature=1, **{name: HUGE})
    with pytest.raises(FullpipeError, match="100,000,000 answers"):
        pipe.generate([[3]] * 10**4, temperature=1, n=10**4)
    with pytest.raises(FullpipeError, match=f"group_size={HUGE} is too large"):
        pipe.train_step(make_batch(), lambda log_probs, rows: log_probs.sum(), HUGE)
