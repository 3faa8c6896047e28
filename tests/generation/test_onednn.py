"""Linear layers through oneDNN."""

import pytest
import torch
from torch import nn

from fullpipe.backward import deferred
from fullpipe.generation.onednn import use_onednn_linears


@pytest.mark.parametrize("shape", [(256,), (1, 1, 256), (5, 256), (2, 3, 256), (0, 256)])
def test_results_are_the_same_and_the_layers_are_left_as_they_were(shape):
    model = nn.Sequential(nn.Linear(256, 300), nn.Linear(300, 256, bias=False), nn.Linear(256, 2))
    deferred.install(model[0])
    before, strided = [layer.forward for layer in model], torch.randn(*shape, 2)[..., 0]
    with torch.no_grad(), use_onednn_linears(model):
        found = model(strided)
    torch.testing.assert_close(found, model(strided))
    assert [layer.forward for layer in model] == before
