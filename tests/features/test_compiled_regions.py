"""What a GPU's blocks do by default, on a CPU: regions, dynamic shapes, the trial, and failures to compile."""

import contextlib
import copy
import logging
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from transformers import AutoConfig

import fullpipe
from fullpipe.backward import deferred
from fullpipe.features.compiled import choice, compiler, linear, regions
from fullpipe.features.compiled.guard import BlockSetup, try_blocks
from fullpipe.features.compiled.shapes import TokenShape
from fullpipe.kernel_guard.compare import KernelMismatchError
from fullpipe.models import compat
from fullpipe.models.op_context import op_context
from fullpipe.models.tiny import build_tiny_copy, build_wide_copy, perturb_constant_weights
from tests.features.test_compiled import graphs, run_alone, start_counting
from tests.oracle import assert_matches, make_batch, make_packed_batch, tiny

sweep = pytest.mark.sweep
AS_ON_A_GPU = mock.patch.object(choice, "_DYNAMIC_DEVICES", ("cpu",))


def of_many_shapes():
    """Packed and repacked rows, one row, and lengths that equal the head size and the width."""
    return [
        make_packed_batch(4, 24)[0],
        make_packed_batch(1, 32, 1)[0],
        make_batch(3, 8, padded=False),
        make_batch(2, 33),
    ]


class Names(list):
    """Stands in for the compiler, and lists the outermost regions that run."""

    depth = 0

    def is_active(self, decodes):
        return not self.depth

    def run(self, name, forward, args, kwargs):
        self.append(name)
        with mock.patch.object(self, "depth", 1):
            return forward(*args, **kwargs)


@pytest.mark.always
@pytest.mark.parametrize(
    ("model_type", "traces_attention", "expected"),
    [
        ("llama", True, {"LlamaDecoderLayer"}),
        ("llama", False, {"LlamaRMSNorm", "the rotary embedding", "LlamaMLP"}),
        ("mixtral", True, {"MixtralRMSNorm", "MixtralAttention", "MixtralTopKRouter", "the experts' activation"}),
        ("lfm2", True, {"Lfm2DecoderLayer", "Lfm2RMSNorm", "Lfm2MLP"}),
    ],
)
def test_a_region_is_the_largest_module_without_experts_or_a_recurrent_layer(model_type, traces_attention, expected):
    kinds = {"layer_types": ["conv", "full_attention"]} if model_type == "lfm2" else {}
    model, names, ids = tiny(model_type, 2, **kinds), Names(), torch.arange(3, 9)[None]
    plain = model(ids, use_cache=False).logits
    regions.install(model.model.layers, names, traces_attention)
    assert torch.equal(model(ids, use_cache=False).logits, plain)
    assert set(names) == expected


def test_a_hook_keeps_its_module_out_of_the_enclosing_graph():
    model, names = tiny(blocks=2), Names()
    regions.install(model.model.layers, names, traces_attention=True)
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    model(torch.arange(3, 9)[None], use_cache=False)
    assert names == ["LlamaDecoderLayer", "LlamaRMSNorm", "LlamaAttention", "LlamaRMSNorm", "LlamaMLP"]


def test_only_token_dimensions_are_dynamic_even_if_others_have_their_size():
    def marked(*inputs, flatten=False):
        found = TokenShape(inputs[0]).mark(inputs, flatten)
        return [(tuple(t.shape), sorted(getattr(t, "_dynamo_hint_overrides", ()))) for t in found]

    hidden, cos, mask = torch.empty(2, 8, 8), torch.empty(1, 8, 8), torch.empty(2, 1, 8, 8)
    assert marked(hidden, cos, mask) == [((2, 8, 8), [0, 1]), ((1, 8, 8), [1]), ((2, 1, 8, 8), [0, 2, 3])]
    assert marked(hidden, cos, flatten=True) == [((1, 16, 8), [1])] * 2
    query, key = (torch.empty(1, 8, heads, 8).transpose(1, 2) for heads in (8, 1))
    assert marked(query, key, cos) == [((1, 8, 8, 8), [2]), ((1, 1, 8, 8), [2]), ((1, 8, 8), [1])]
    assert marked(torch.empty(8, 8)) == [((8, 8), [0])]


def every_shape(model_type, options):
    start_counting()
    with AS_ON_A_GPU:
        assert_matches(tiny(model_type, 2), of_many_shapes(), compile="aot_eager", microbatches=1, **options)
    return graphs(), sum(counters["graph_break"].values())


@sweep
@pytest.mark.parametrize(
    ("model_type", "options", "expected"),
    [
        ("llama", {"schedule": "zb1p", "recompute": True}, 2),
        ("mixtral", {"schedule": "zb1p"}, 4),
        ("qwen3", {"slices": 2}, 2),
    ],
)
def test_one_graph_of_each_region_serves_every_shape(model_type, options, expected):
    assert every_shape(model_type, options) == (expected, 0)


@sweep
@pytest.mark.parametrize(
    ("sequence_parallel", "expected"), [(False, 2), (True, 3)]
)  # the latter's blocks are not whole
def test_tensor_parallel_graphs_serve_every_length(ranks, sequence_parallel, expected):
    options = {"tp": 2, "sequence_parallel": sequence_parallel}
    assert ranks(2).run(every_shape, "llama", options, time_limit=100) == [(expected, 0)] * 2


@sweep
def test_qlora_gives_the_eager_gradients_with_biases_and_a_scale_that_rounds(tmp_path):
    start_counting()
    model, found = tiny(blocks=1, attention_bias=True), []
    perturb_constant_weights(model, 0)
    model.save_pretrained(tmp_path)
    for compile in ("aot_eager", False):
        options = {"lora_rank": 3, "lora_alpha": 4, "quantize": "nf4", "microbatches": 1}
        with AS_ON_A_GPU:
            pipe = fullpipe.Pipeline(tmp_path, compile=compile, **options)
        for name, weight in pipe.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
        loss = pipe.train_step(make_batch(2))
        found.append([loss, *(weight.grad for weight in pipe.parameters() if weight.requires_grad)])
    assert graphs() == 2
    torch.testing.assert_close(*found)


def small_block(backend="aot_eager"):
    start_counting()
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    reference = copy.deepcopy(block)
    regions.install([block], compiler.Compiler(op_context(block), backend), traces_attention=True)
    return block, reference


def assert_recomputes_exactly(block, reference, between):
    """Runs two shapes forward, calling `between` after the first, and only then backward."""
    inputs = torch.randn(9, 4), torch.randn(5, 4)
    first = run_alone(block, inputs[0], recompute=True)
    with between:
        second = run_alone(block, inputs[1], recompute=True)
        (first.sum() + second.sum()).backward()
    reference(torch.cat(inputs)).sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (block, reference)))


@pytest.mark.always
@pytest.mark.parametrize("cause", ["compiler", "limit"])
def test_a_failure_in_mid_run_is_said_once_and_keeps_the_earlier_graphs(caplog, cause):
    crash = mock.patch.object(compat, "compile_graph", side_effect=OSError("No space left on device"))
    limit = mock.patch.object(compiler, "RECOMPILE_LIMIT", 1)
    assert_recomputes_exactly(*small_block(), crash if cause == "compiler" else limit)
    (said,) = (record.message for record in caplog.records if record.name == "fullpipe")
    assert "Sequential could not be compiled" in said and ("No space left" in said) == (cause == "compiler")


@sweep
def test_a_backward_that_cannot_be_compiled_is_found_before_the_forward_runs(caplog):
    from torch._inductor import compile_fx

    def all_but_backward(graph, inputs, *, is_backward=False, **options):
        assert not is_backward, "no backward today"
        return graph

    block, reference = small_block("inductor")
    real = compile_fx.compile_fx
    with (
        mock.patch.object(
            compile_fx, "compile_fx", lambda *a, **k: real(*a, **{"inner_compile": all_but_backward} | k)
        ),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        assert_recomputes_exactly(block, reference, mock.MagicMock())
    assert "no backward today" in caplog.text


def test_an_error_of_the_running_graph_is_raised():
    block, _ = small_block()
    graph = mock.Mock(side_effect=torch.OutOfMemoryError())
    with mock.patch.object(compat, "compile_graph", return_value=graph), pytest.raises(torch.OutOfMemoryError):
        run_alone(block, torch.randn(3, 4), recompute=False)
    assert graph.call_count == 1


def fail_on_one_rank():
    real, logger = compat.compile_graph, logging.getLogger("fullpipe")

    def compile_graph(graph, inputs, *options):
        if torch.distributed.get_rank() == 1 and any("exchange" in str(node.target) for node in all_nodes(graph)):
            raise OSError("No space left on device")
        return real(graph, inputs, *options)

    def all_nodes(graph):
        return [node for module in graph.modules() for node in module.graph.nodes]

    start_counting()
    with mock.patch.object(compat, "compile_graph", compile_graph), mock.patch.object(logger, "warning") as warning:
        assert_matches(tiny(blocks=1), [make_batch(2)], tp=2, compile="aot_eager", microbatches=1)
    return [call.args[0].split()[0] for call in warning.call_args_list]


@sweep
def test_tensor_parallel_ranks_fall_back_together(ranks):
    assert ranks(2).run(fail_on_one_rank) == [["LlamaDecoderLayer", "LlamaAttention", "LlamaMLP"]] * 2


def step_with_a_hook_on_one_rank():
    start_counting()
    pipe, calls = fullpipe.Pipeline(tiny(blocks=1), tp=2, compile="aot_eager", microbatches=1), []
    with contextlib.ExitStack() as stack:
        if torch.distributed.get_rank() == 0:
            stack.enter_context(pipe.module.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1)))
        hooked, before = pipe.train_step(make_batch(2)), graphs()
    torch.testing.assert_close(pipe.train_step(make_batch(2)), hooked)
    return len(calls), before, graphs()


@sweep
def test_a_hook_on_one_tensor_parallel_rank_makes_all_run_that_step_eagerly(ranks):
    assert ranks(2).run(step_with_a_hook_on_one_rank) == [(1, 0, 1), (0, 0, 1)]


def test_the_default_compiles_nothing_on_a_cpu():
    start_counting()
    pipe = fullpipe.Pipeline(tiny(blocks=1), microbatches=1)
    pipe.train_step(make_batch(2))
    assert (pipe.pipeline_config.model.compile, graphs()) == (False, 0)


def test_the_trials_model_has_the_real_widths_and_a_block_of_each_kind():
    config = tiny("gemma2", 6, hidden_size=96, head_dim=64, intermediate_size=200, vocab_size=3000).config
    wide = build_wide_copy(config)
    assert (len(wide.model.layers), wide.config.vocab_size) == (2, build_tiny_copy(config).config.vocab_size)
    assert wide.model.layers[0].self_attn.q_proj.weight.shape == (4 * 64, 96)
    assert wide.model.layers[0].mlp.up_proj.weight.shape == (200, 96)


@sweep
def test_the_trials_model_is_shallow_even_if_the_config_describes_each_block():
    config = AutoConfig.for_model("gemma4_unified_text", hidden_size=32, intermediate_size=48, num_hidden_layers=12)
    with mock.patch("fullpipe.models.tiny._MAX_WIDE_PARAMETERS", 0):
        assert build_wide_copy(config).config.layer_types == config.layer_types[:6]


def run_trial(model_type="llama", lora_rank=None):
    start_counting()
    setup = BlockSetup(torch.bfloat16, lora_rank, has_documents=True, traces_attention=True, flattens=True)
    try_blocks(torch.device("cpu"), tiny(model_type, 2).config, setup, "aot_eager")
    return graphs()


@sweep
@pytest.mark.parametrize(("model_type", "lora_rank", "expected"), [("llama", 4, 2), ("mixtral", None, 4)])
def test_the_trial_passes(model_type, lora_rank, expected):
    assert run_trial(model_type, lora_rank) == expected


@sweep
def test_the_trial_finds_an_operand_that_was_overwritten_before_w():
    def accumulate(weight, left, right, real=linear.accumulate_weight_grad):
        real(weight, left.flip(0), right)

    with (
        mock.patch.object(linear, "accumulate_weight_grad", accumulate),
        pytest.raises(KernelMismatchError, match=r"in LlamaDecoderLayer, the gradient of .*q_proj"),
    ):
        run_trial()


@sweep
def test_inductor_does_not_scatter_into_a_gradient_that_waits_for_w():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)

        def forward(self, input, index):
            hidden = self.first(input).index_put((index,), input.new_zeros(()))
            return (hidden + self.second(input)).tanh()

    start_counting()
    block, jobs, inputs = Block(), [], (torch.randn(6, 8), torch.tensor([1, 4]))
    reference = copy.deepcopy(block)
    reference(*inputs).sum().backward()
    deferred.install(block)
    regions.install([block], compiler.Compiler(op_context(block), "inductor"), traces_attention=True)
    with op_context(block).override(microbatch=object(), weight_grad_jobs=jobs):
        block(*inputs).sum().backward()
    for job in jobs:
        job()
    assert (graphs(), len(jobs)) == (1, 2)
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (block, reference)))
