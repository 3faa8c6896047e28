from pathlib import Path

import pytest
import torch

from fullpipe.training.optimizer import lr_factor, make_optimizer
from fullpipe.training.options import TrainOptions
from fullpipe.training.state import TrainState


def test_a_linear_decay_follows_the_warm_up():
    options = TrainOptions("", "", Path(), warmup=2, decay="linear", decay_floor=0.2)
    assert [lr_factor(options, 6, done) for done in range(7)] == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4, 0.2])


def test_norms_and_biases_have_no_decay_whatever_their_shape():
    shapes = {"q_proj.weight": (2, 2), "ln_f.weight": (2,), "experts.down_proj_bias": (2, 2), "q_norm.weight": (2, 2)}
    named = {name: torch.nn.Parameter(torch.ones(shape)) for name, shape in shapes.items()}
    optimizer, _ = make_optimizer(
        named.items(), TrainOptions("", "", Path(), lr=0.5, weight_decay=1.0), TrainState(1, 1)
    )
    for weight in named.values():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    assert [weight.mean().item() for weight in named.values()] == [0.5, 1, 1, 1]
