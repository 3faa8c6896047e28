import math

import pytest
import torch

from fullpipe.checking.compare import LOSS, StepResult, compare

RIGHT = {"large": torch.ones(100), "small": torch.full((10,), 1e-2), "key_bias": torch.full((10,), 1e-9), "idle": None}


def wrong(loss=2.0, **changes):
    return compare([StepResult(loss, RIGHT | changes)], StepResult(2.0, RIGHT), torch.float32).mismatched


def test_rounding_passes_even_where_the_gradient_is_nothing_else():
    assert wrong(large=RIGHT["large"] * (1 + 1e-6), key_bias=-RIGHT["key_bias"], idle=torch.zeros(3)) == []


@pytest.mark.parametrize(
    ("name", "gradient"),
    [
        ("small", RIGHT["small"] * 1.001),
        ("small", None),
        ("small", torch.full((1,), 1e-2)),
        ("large", torch.full((100,), math.nan)),
        ("key_bias", torch.full((10,), 1e-5)),
        ("idle", torch.ones(3)),
        ("stranger", torch.ones(3)),
    ],
)
def test_a_wrong_gradient_is_named(name, gradient):
    assert wrong(**{name: gradient}) == [name]


@pytest.mark.parametrize("loss", [2.001, math.nan])
def test_a_wrong_loss_is_named(loss):
    assert wrong(loss) == [LOSS]


def test_every_copy_counts_and_every_parameter_needs_one():
    ranks = [StepResult(2.0, {"large": RIGHT["large"]}), StepResult(2.0, {"large": RIGHT["large"] / 2, "idle": None})]
    assert compare(ranks, StepResult(2.0, RIGHT), torch.float32).mismatched == ["large", "small", "key_bias"]


def test_a_scalar_whose_terms_cancel_is_held_to_the_rounding_of_its_like():
    def outcome(scale):
        scales = {"layers.0.scale": torch.tensor([1.0]), "layers.1.scale": torch.tensor([scale])}
        return StepResult(1.0, scales | {"layers.0.weight": torch.full((100, 100), 0.01)})

    assert not compare([outcome(1e-4 + 2e-7)], outcome(1e-4), torch.float32).mismatched
    assert compare([outcome(1e-4 + 2e-6)], outcome(1e-4), torch.float32).mismatched == ["layers.1.scale"]


def test_other_kernels_may_round_as_much_as_the_unsplit_model_does_and_no_more():
    def scaled(factor):
        return {"weight": torch.full((8, 8), factor)}

    expected = StepResult(1.0, scaled(1.0), in_fp32=scaled(0.97))
    assert compare([StepResult(1.0, scaled(1.025))], expected._replace(in_fp32=None), torch.bfloat16).mismatched
    assert not compare([StepResult(1.0, scaled(1.025))], expected, torch.bfloat16).mismatched
    assert compare([StepResult(1.0, scaled(1.035))], expected, torch.bfloat16).mismatched
