from pathlib import Path

import pytest

from fullpipe.errors import FullpipeError
from fullpipe.training.options import TrainOptions


def options(**changes):
    return TrainOptions("model", "book.txt", Path("out"), **changes)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", float("nan")),
        ("lr", float("inf")),
        ("lr", -1.0),
        ("steps", 0),
        ("pp", 0),
        ("seq_len", 1),
        ("seed", -1),
        ("holdout", 1.0),
        ("epochs", 0.0),
        ("keep", 0),
        ("warmup", -1),
        ("timeout", float("nan")),
        ("decay_floor", 0.1),
        ("eval_every", 2),
        ("max_grad_norm", -1.0),
    ],
)
def test_a_bad_value_is_named_with_its_flag(name, value):
    with pytest.raises(FullpipeError, match=f"--{name.replace('_', '-')} {value} "):
        options(**{name: value})


def test_the_sequence_length_stays_within_the_models_positions():
    assert [options().seq_len_without_data(positions) for positions in (64, 8192, None)] == [64, 512, 512]
    assert options(seq_len=64).seq_len_without_data(64) == 64
    with pytest.raises(FullpipeError, match="--seq-len 65 is beyond this model's 64 positions"):
        options(seq_len=65).seq_len_without_data(64)
