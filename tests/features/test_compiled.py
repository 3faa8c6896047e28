import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import fullpipe
from fullpipe.backward import deferred
from fullpipe.errors import FullpipeError
from fullpipe.features.compiled import choice, regions
from fullpipe.features.compiled.compiler import Compiler
from fullpipe.models import compat
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.models.op_context import op_context
from fullpipe.models.tiny import perturb_constant_weights
from fullpipe.stages.blocks import run_block
from fullpipe.stages.stage import StageSpec
from tests.oracle import assert_matches, assert_same_gradients, make_batch, make_packed_batch, tiny

ZBV = {"schedule": "zbv", "microbatches": 2, "partition": [1, 1, 1, 1]}
sweep = pytest.mark.sweep


def start_counting():
    torch.compiler.reset()
    counters.clear()


def graphs():
    return counters["stats"]["unique_graphs"]


def run_alone(block, input, recompute):
    stage = StageSpec(range(1), False, False, torch.device("cpu"), frozenset([0] if recompute else []))
    with op_context(block).override(microbatch=object()):
        return run_block(block, input, op_context(block), stage, seed=0, index=0)


def install(block, backend="aot_eager"):
    regions.install([block], Compiler(op_context(block), backend), traces_attention=True)


def two_steps(model_type, backend, options):
    start_counting()
    model = tiny(model_type, blocks=4, pad_token_id=0)
    # A replica's micro-batch is one row, and a full row would go without a mask, into a second graph.
    batches = [make_batch(4, seed=seed, padded="dp" not in options) for seed in (0, 1)]
    assert_matches(model, batches, compile=backend, **ZBV | options)
    assert not any("forward" in vars(module) for module in model.modules())
    return graphs(), sum(counters["graph_break"].values())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "backend", "options"),
    [
        ("llama", "aot_eager", {}),
        pytest.param("gpt2", "aot_eager", {"recompute": True}, marks=sweep),
        pytest.param("llama", "aot_eager", {"schedule": "interleaved"}, marks=sweep),
        pytest.param("llama", "aot_eager", {"dp": 2, "fsdp": True, "partition": [2, 2]}, marks=sweep),
        pytest.param("llama", "aot_eager", {"tp": 2, "partition": [2, 2]}, id="tp"),
        pytest.param("phi3", True, {"tp": 2, "partition": [2, 2], "recompute": True}, marks=sweep, id="inductor-tp"),
        pytest.param("llama", True, {}, marks=sweep, id="inductor"),
        pytest.param("llama", True, {"recompute": True}, marks=sweep, id="inductor-recompute"),
    ],
)
def test_one_whole_graph_serves_all_blocks_and_gives_the_eager_gradients(ranks, model_type, backend, options):
    assert ranks(2).run(two_steps, model_type, backend, options) == [(1, 0)] * 2


def split_with_biases_and_other_packings():
    start_counting()
    batches = [make_packed_batch(seed=seed)[0] for seed in range(3)]
    model = tiny(blocks=2, attention_bias=True, mlp_bias=True)
    perturb_constant_weights(model, 0)
    assert_matches(model, batches, tp=2, compile="aot_eager", microbatches=2)
    return graphs(), sum(counters["graph_break"].values())


@pytest.mark.sweep
def test_under_tensor_parallelism_one_graph_serves_every_packing(ranks):
    assert ranks(2).run(split_with_biases_and_other_packings) == [(1, 0)] * 2


def change_between_siblings():
    def forward(self, x):
        gate = self.gate_proj(x := x.clone())
        return self.down_proj(gate * self.up_proj(x.mul_(2)))

    model = tiny(blocks=1)
    with mock.patch.object(type(model.model.layers[0].mlp), "forward", forward):
        model.model.layers[0].mlp.gate_proj.requires_grad_(False)
        assert_matches(model, [make_batch(2)], tp=2, compile="aot_eager")


@pytest.mark.sweep
def test_under_tensor_parallelism_an_input_that_changes_between_layers_is_not_shared(ranks):
    ranks(2).run(change_between_siblings)


def gradients(model, batches, backend, recompute):
    pipe = fullpipe.Pipeline(copy.deepcopy(model), schedule="gpipe", compile=backend, recompute=recompute)
    pipe.train_step(batches)
    return {name: weight.grad for name, weight in pipe.named_parameters()}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "options"),
    [("gpt2", {"resid_pdrop": 0.5}), pytest.param("mixtral", {"output_router_logits": True}, marks=sweep)],
)
def test_recomputation_changes_no_bit_and_adds_no_graph(model_type, options):
    model, batches = tiny(model_type, blocks=2, **options), [make_batch(2, length, seed=length) for length in (9, 5)]
    results = []
    for recompute in (False, True):
        start_counting()
        results.append((gradients(model, batches, "aot_eager", recompute), graphs()))
    assert results[0][1] >= 2
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_second_run_meets_the_graph_of_the_first_though_a_newer_one_fits(monkeypatch):
    start_counting()
    block, ran = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    monkeypatch.setattr(compat, "compile_graph", lambda graph, *_: lambda *inputs: ran.append(graph) or graph(*inputs))
    install(block)
    outputs = [run_alone(block, torch.randn(rows, 4), recompute=True) for rows in (9, 5)]
    for output in outputs:
        output.sum().backward()
    fixed, dynamic = dict.fromkeys(ran)
    assert ran == [fixed, dynamic, fixed, dynamic]


def changing_lengths():
    start_counting()
    batches = [[make_batch(2, length, seed=length) for length in step] for step in ((9, 5), (11, 7))]
    assert_matches(tiny(blocks=4), batches, compile="aot_eager", recompute=True, **ZBV)
    return graphs()


@sweep
def test_a_newer_graph_does_not_upset_the_recomputation_of_an_earlier_microbatch(ranks):
    assert ranks(2).run(changing_lengths) == [2, 2]


def lora():
    model = add_adapter(tiny(blocks=4), 2, 0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.1)
    assert_matches(model, [make_batch(4)], compile="aot_eager", **ZBV)


def against_eager(model_type, tolerance, options):
    pipes = [fullpipe.Pipeline(tiny(model_type, 4), pp=2, compile=c, **ZBV | options) for c in ("aot_eager", False)]
    for step in (fullpipe.Pipeline.train_step, fullpipe.Pipeline.eval_step):
        torch.testing.assert_close(*(step(pipe, make_batch(4)) for pipe in pipes), rtol=tolerance, atol=0)
    for (name, ours), theirs in zip(pipes[0].named_parameters(), pipes[1].parameters(), strict=True):
        assert ours.grad.dtype == torch.float32
        assert (ours.grad - theirs.grad).norm() <= tolerance * theirs.grad.norm(), name


@sweep
def test_lora(ranks):
    ranks(2).run(lora)


@sweep
@pytest.mark.parametrize(
    ("model_type", "tolerance", "options"),
    [
        ("llama", 2e-2, {"dtype": torch.bfloat16}),
        ("mixtral", 1e-4, {"balance_loss": 0.5}),
        ("mixtral", 1e-4, {"balance_loss": 0.5, "recompute": True}),
    ],
    ids=["bf16", "experts", "experts-recompute"],
)
def test_matches_the_eager_pipeline(ranks, model_type, tolerance, options):
    ranks(2).run(against_eager, model_type, tolerance, options)


def test_generation_compiles_nothing():
    start_counting()
    ours, theirs = (fullpipe.Pipeline(tiny(blocks=2), compile=c).generate([[3, 4, 5]], 4) for c in ("aot_eager", False))
    assert (ours, graphs()) == (theirs, 0)


class Scale(nn.Module):
    """A user's layer that defers by the public hook."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, weight):
            ctx.input, ctx.weight = input.detach(), weight
            return input * weight

        @staticmethod
        def backward(ctx, grad):
            fullpipe.defer_weight_gradient(ctx.weight, lambda: (grad * ctx.input).sum(0))
            return grad * ctx.weight, None

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))

    def forward(self, input):
        return self.Function.apply(input, self.weight)


def sequential(recompute):
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    model = nn.Sequential(nn.Embedding(9, 4), inner, Scale(), nn.ELU(inplace=True), nn.Linear(4, 4))
    reference, ids, targets, loss = copy.deepcopy(model), torch.arange(8), torch.randn(8, 4), nn.functional.mse_loss
    options = ZBV | {"partition": [1, 1, 2, 1], "recompute": recompute}
    pipe = fullpipe.Pipeline(model, pp=2, loss_fn=loss, compile="aot_eager", **options)
    pipe.train_step((ids, targets))
    loss(reference(ids), targets).backward()
    assert_same_gradients(pipe, reference)


@pytest.mark.parametrize("recompute", [False, True])
def test_sequential(ranks, recompute):
    ranks(2).run(sequential, recompute)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=sweep)])
@pytest.mark.parametrize("again", [False, True])
def test_b_leaves_the_weights_to_w_and_dropout_replays(backend, again):
    start_counting()
    block, queue = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Dropout(0.5), nn.Linear(8, 8, bias=False)), []
    first, second = block[0].weight, nn.init.eye_(block[2].weight)
    deferred.install(block)
    install(block, backend)
    input = torch.randn(16, 8)  # it needs no gradient
    output = run_alone(block, input, again)
    with op_context(block).override(weight_grad_jobs=queue):
        output.sum().backward()
    assert (first.grad, second.grad, graphs()) == (None, None, 1)
    for job in queue:
        job()
    torch.testing.assert_close(first.grad, 2.0 * (output != 0).t() @ input)
    torch.testing.assert_close(second.grad, output.detach().sum(0).expand(8, 8))


@pytest.mark.parametrize(
    ("compile", "message"),
    [("cudagraphs", "compile='cudagraphs'"), (True, "'no-such-compiler'")],
)
def test_refusals(monkeypatch, compile, message):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(FullpipeError, match=message):
        choice.choose_backend(compile, torch.device("cpu"))
