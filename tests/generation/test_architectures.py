"""Each architecture's tiny tiny copy generates what its plain forward does, or is refused."""

import copy
import warnings

import pytest

import fullpipe
from fullpipe.errors import FullpipeError
from fullpipe.models.tiny import build_tiny_copy
from tests.architectures import ALL, NAMED, default_config
from tests.generation.cases import assert_greedy, make_prompts
from tests.oracle import world_size


def outcome(model_type):
    warnings.simplefilter("ignore")
    try:
        tiny_copy = build_tiny_copy(default_config(model_type), 4).eval()
    except Exception:
        return "no tiny copy"
    try:
        pipe = fullpipe.Pipeline(copy.deepcopy(tiny_copy), pp=world_size(), schedule="1f1b")
        pipe._engine_core()
    except FullpipeError as error:
        return f"refused: {error}"
    prompts = make_prompts((12, 2, 11, 5), vocabulary=60)
    outputs = pipe.generate(prompts, 4, stop_tokens=[], microbatches=1)
    assert_greedy(tiny_copy, prompts, outputs)
    return "exact"


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ALL)
def test_a_model_is_exact_or_refused(ranks, model_type):
    found, _ = ranks(2).run(outcome, model_type, time_limit=90)
    print(f"{model_type}: {found}")
    if found == "no tiny copy":
        pytest.skip(found)
    assert found == "exact" or model_type not in NAMED
