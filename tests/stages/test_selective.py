"""Selective recomputation repeats no matmul and no attention, and changes no gradient."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fullpipe
from fullpipe.models.op_context import op_context
from fullpipe.schedule import families as schedules
from fullpipe.stages import selective
from fullpipe.stages.blocks import run_block
from fullpipe.stages.stage import StageSpec
from tests.combinations import MODELS
from tests.live_bytes import LiveBytes
from tests.oracle import assert_matches, assert_same_gradients, make_batch, tiny


class Costly(TorchDispatchMode):
    """Counts matmuls, attention and collectives by name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name.rstrip("_").endswith("mm") or any(part in name for part in ("attention", "allreduce", "alltoall")):
            self.counts[name] += 1
        return func(*args, **kwargs or {})


def compare_with_no_recomputation(model_type, overrides, options):
    found = []
    for recompute in (False, "selective"):
        model = tiny(model_type, blocks=2, **MODELS[model_type] | overrides).train()
        pipe = fullpipe.Pipeline(model, microbatches=2, schedule="zb1p", recompute=recompute, **options)
        pipe.train_step(make_batch(4))  # gives an adapter's second matrix a gradient, and then a value
        optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1)
        optimizer.step()
        optimizer.zero_grad()
        with Costly() as costly:
            pipe.train_step(make_batch(4, seed=1))
        grads = {name: weight.grad for name, weight in pipe.named_parameters() if weight.grad is not None}
        found.append((costly.counts, {name: getattr(grad, "to_local", grad.clone)() for name, grad in grads.items()}))
    (plain_counts, plain_grads), (counts, grads) = found
    assert counts == plain_counts
    torch.testing.assert_close(grads, plain_grads, rtol=0, atol=0)


DROPOUT = {"resid_pdrop": 0.3, "attn_pdrop": 0.3}


@pytest.mark.parametrize(
    ("model_type", "overrides", "options"),
    [
        ("llama", {}, {}),
        ("mixtral", {}, {}),
        ("gpt2", DROPOUT, {}),
        ("gpt2", DROPOUT, {"attention": "eager"}),
        ("qwen3", {}, {"attention": "sdpa", "dtype": torch.bfloat16}),
        ("phi3", {"resid_pdrop": 0.2}, {"lora_rank": 2, "lora_dropout": 0.5}),
        pytest.param("llama", {}, {"lora_rank": 2, "quantize": "nf4"}, marks=pytest.mark.sweep),
        pytest.param("gemma2", {}, {"slices": 2}, marks=pytest.mark.sweep),
    ],
)
def test_it_repeats_nothing_costly_and_gives_the_same_bits(model_type, overrides, options):
    compare_with_no_recomputation(model_type, overrides, options)


@pytest.mark.every_case
@pytest.mark.parametrize(("model_type", "options"), [("llama", {"tp": 2}), ("mixtral", {"dp": 2, "ep": 2})])
def test_it_repeats_no_all_reduce_and_no_all_to_all(ranks, model_type, options):
    ranks(2).run(compare_with_no_recomputation, model_type, {}, options)


def matches(**options):
    assert_matches(tiny(blocks=6), [make_batch()], microbatches=4, **options)


@pytest.mark.parametrize("schedule", schedules.NAMES)
def test_under_every_schedule(ranks, schedule):
    ranks(2).run(matches, schedule=schedule, recompute="selective")


def test_each_stage_may_have_its_own_kind(ranks):
    ranks(2).run(matches, schedule="zbv", recompute=["selective", 1, 0, "selective"])


def bytes_held(**options):
    """Returns what a step's second micro-batch adds to the peak."""
    peaks, model = [], tiny(blocks=4, hidden_size=64, intermediate_size=224, head_dim=16)
    pipe = fullpipe.Pipeline(model, schedule="gpipe", microbatches=8, **options)
    batches = [make_batch(2, 32, seed, padded=False) for seed in range(8)]
    pipe.train_step(batches)
    for count in (7, 8):
        with LiveBytes() as live:
            pipe.train_step(batches[:count])
        peaks.append(live.peak)
    return peaks[1] - peaks[0]


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_it_holds_under_six_tenths_of_the_activations(options):
    assert bytes_held(recompute="selective", **options) < 0.6 * bytes_held(**options)


def run_selectively(block, input):
    op_context(block)
    selective.install(block)
    stage = StageSpec(range(1), False, False, torch.device("cpu"), frozenset([0]), selective=True)
    return run_block(block, input, op_context(block), stage, seed=0, index=0)


def test_the_layers_of_a_sequential():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0))
    reference, (inputs, targets) = copy.deepcopy(model), torch.randn(2, 3, 5, 4)
    pipe = fullpipe.Pipeline(model, microbatches=1, loss_fn=nn.functional.mse_loss, recompute="selective")
    pipe.train_step((inputs, targets))
    nn.functional.mse_loss(reference(inputs), targets).backward()
    assert_same_gradients(pipe, reference)


def test_a_result_that_the_model_overwrites_is_computed_again():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(4, 6), nn.SiLU(inplace=True), nn.Linear(6, 4), nn.Tanh())
    reference, input = copy.deepcopy(block), torch.randn(3, 4)
    run_selectively(block, input).sum().backward()
    reference(input).sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (block, reference)))


def test_a_block_that_takes_another_path_the_second_time_is_refused():
    block, rows = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), iter((3, 2))
    block.register_forward_pre_hook(lambda _, args: args[0][: next(rows)])
    with pytest.raises(fullpipe.FullpipeError, match="block 0 did other work when it ran again"):
        run_selectively(block, torch.randn(3, 4)).sum().backward()


@pytest.mark.parametrize("value", ["selectiv", "full", ["selective", "all"]])
def test_another_word_is_refused(value):
    with pytest.raises(fullpipe.FullpipeError, match='use True, "selective"'):
        fullpipe.Pipeline(tiny(), schedule="interleaved", recompute=value)
