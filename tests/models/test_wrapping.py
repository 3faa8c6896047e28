import copy
from dataclasses import dataclass

import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from fullpipe.models.wrapping import Around, Within, Wrapper, find_wrapper, replace_lookup, wrap


@dataclass
class Add(Wrapper):
    term: torch.Tensor

    def forward(self, input):
        return self.inner(input) + self.term


class Double(Wrapper):
    def forward(self, input):
        return 2 * self.inner(input)


class Scaler:
    def __init__(self):
        self.factor = torch.tensor(4.0)

    def scale(self, divisor, inner, input):
        return self.factor / divisor * inner(input)


def wrapped():
    layer = nn.Linear(3, 3)
    wrap(layer, Add(torch.randn(3)))
    wrap(layer, Around(Scaler().scale, 2))
    return layer


def expected(layer, input):
    return 2 * (nn.functional.linear(input, layer.weight, layer.bias) + find_wrapper(layer, Add).term)


def test_the_latest_wrapper_is_outermost_and_hooks_see_its_result():
    layer, input, seen = wrapped(), torch.randn(3), []
    layer.register_forward_hook(lambda module, args, output: seen.append(output))
    assert layer(input) is seen[0]
    assert torch.equal(seen[0], expected(layer, input))
    assert (type(layer), list(layer.state_dict())) == (nn.Linear, ["weight", "bias"])


def test_only_what_wraps_a_module_is_found():
    layer = nn.Linear(3, 3)
    assert find_wrapper(layer, Wrapper) is None
    first = wrap(layer, Double())
    assert find_wrapper(layer, Add) is None
    second = wrap(layer, Add(torch.ones(3)))
    assert find_wrapper(layer, Double) is first
    assert find_wrapper(layer, Wrapper) is second


def test_a_copy_computes_with_its_own_weights():
    layer, input = wrapped(), torch.randn(3)
    other = copy.deepcopy(layer)
    nn.init.normal_(other.weight)
    assert find_wrapper(other, Add).module is other
    assert torch.equal(other(input), expected(other, input))
    assert not torch.equal(other(input), layer(input))


def test_like_blocks_share_one_graph():
    counter, input = CompileCounter(), torch.randn(3)
    run = torch.compile(lambda block, input: block(input), backend=counter, fullgraph=True)
    for layer in [wrapped() for _ in range(3)]:
        assert torch.equal(run(nn.Sequential(layer), input), expected(layer, input))
    assert counter.frame_count == 1


def test_within_enters_a_new_manager_for_each_call():
    layer = nn.Linear(3, 3)
    wrap(layer, Within(torch.set_grad_enabled, False))
    assert [layer(torch.randn(3)).requires_grad for _ in range(2)] == [False, False]
    assert torch.is_grad_enabled()


def test_replace_lookup_keeps_the_rest_of_a_subclass():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids) + nn.functional.embedding(ids, torch.ones(4, 3))

    table = Scaled(4, 3)
    replace_lookup(table, lambda ids, weight, **options: weight[ids + 1])
    assert torch.equal(table(torch.tensor([0, 2])), 2 * table.weight[[1, 3]] + 1)
