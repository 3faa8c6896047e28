"""What the profiler makes of compiled blocks. tests/cuda/test_planner.py holds it against the real compiler."""

from functools import cache

import pytest
import torch
from torch import nn
from transformers import AutoConfig

from fullpipe.attention.choice import choose_attention
from fullpipe.config import PipelineConfig
from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.hardware.devices import preset
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tiny import build_tiny_copy
from fullpipe.profiling.fusion import compile_passes
from fullpipe.profiling.gpu import Gpu
from fullpipe.profiling.local import scale_timing
from fullpipe.profiling.op_counter import OpCounter
from fullpipe.profiling.profiler import Profiler
from fullpipe.profiling.tracing import Tracer
from tests.oracle import tiny

TOKENS, HIDDEN, MLP = 4096, 256, 1024
MATRIX = 4 * 64 * 64  # bytes
FAMILIES = "gpt2 gpt_neox gemma2 gemma3_text phi3 olmo2 falcon bloom opt mixtral gpt_oss deepseek_v3 mamba2 qwen3_next"


def compiled(function):
    """The forward and backward pass of a function of one matrix, and the bytes that they move."""
    tracer, input, grad = Tracer(), torch.ones(64, 64, requires_grad=True), torch.ones(64, 64)
    with OpCounter(tracer) as counter:
        trace = tracer.start(input)
        output = tracer.run("", function, (input,), {})
        tracer.end_pass(input, output)
        tracer.end_pass(torch.autograd.grad(output, input, grad))
    forward, backward = compile_passes(trace)
    return forward, backward, counter.counted - forward.saving - backward.saving


def test_a_pointwise_chain_saves_only_its_input_and_is_one_kernel_each_way():
    forward, _, work = compiled(lambda x: x.sin().cos().exp().sin())
    assert (forward.level, forward.peak) == (MATRIX, 2 * MATRIX)
    assert (work.ops, work.memory_bytes) == (2, 5 * MATRIX)


def test_no_matmul_is_computed_again_and_what_one_reads_in_the_backward_is_saved():
    frozen, trained = torch.ones(64, 64), torch.ones(64, 64)
    assert compiled(lambda x: (x.sin() @ frozen).sin())[0].level == 2 * MATRIX
    assert compiled(lambda x: (x.sin() @ (trained + x[0])).sin())[0].level == 4 * MATRIX


def test_dropout_saves_a_mask_of_bytes():
    assert compiled(lambda x: torch.native_dropout(x, 0.5, True)[0])[0].level == MATRIX / 4


def test_ops_outside_a_region_are_neither_fused_nor_computed_again():
    tracer, input, grad = Tracer(), torch.ones(64, 64, requires_grad=True), torch.ones(64, 64)
    with OpCounter(tracer):
        trace = tracer.start(input)
        output = tracer.run("", lambda x: nn.functional.silu(x).cos(), (input.sin().sin(),), {}).sin()
        tracer.end_pass(input, output)
        tracer.end_pass(torch.autograd.grad(output, input, grad))
    forward, backward = compile_passes(trace)
    assert (forward.level, forward.saving.ops, backward.saving.ops) == (4 * MATRIX, 1, 3)


@cache
def llama(is_compiled):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": MLP, "num_attention_heads": 4, "num_key_value_heads": 2}
    meta_model = MetaModel(tiny(blocks=2, head_dim=64, **sizes).config, torch.bfloat16)
    choose_attention(meta_model)
    return Profiler(meta_model, ShardingPlan(), Gpu(80 * 10**9, is_compiled)).profile(1, TOKENS)


def test_a_compiled_llama_block_saves_no_fp32_norm_and_no_activated_gate():
    block, eager = llama(True).segments[1], llama(False).segments[1]
    # Two inputs and two outputs of norms, the query, the key and value, attention's output; the gate, up and product.
    assert block.activations == pytest.approx(2 * TOKENS * (7 * HIDDEN + 3 * MLP), rel=0.01)
    assert eager.activations - block.activations == pytest.approx(2 * TOKENS * (4 * HIDDEN + MLP), rel=0.01)
    assert block.deferred_activations == eager.deferred_activations and llama(True).flops == llama(False).flops


def test_a_compiled_block_is_recomputed_whole():
    block, again = llama(True).segments[1], llama(True).recomputed[1]
    assert again.activations == llama(True).boundary_bytes
    assert again.backward == block.forward + block.backward
    assert again.fused_peak == block.activations + block.fused_peak - again.activations


def test_times_of_eager_blocks_shrink_for_compiled_ones_as_their_estimates_do():
    model = CostModel(preset("h100"), PipelineConfig.of(dtype="bf16"))
    embedding, block, _, head = scale_timing([[1.0] * 3] * 4, llama(False), llama(True), model)
    assert embedding == [1, 1, 1] and max(block[:2]) < 0.6 and block[2] == 1 and head[0] < 1


def test_the_final_norm_is_compiled_too():
    head, eager = llama(True).segments[-1], llama(False).segments[-1]
    assert 3 * llama(True).boundary_bytes <= head.forward_peak < eager.forward_peak
    assert head.forward.flops == eager.forward.flops and head.activations == eager.activations


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", FAMILIES.split())
def test_compiling_any_family_keeps_its_arithmetic_and_saves_ops_and_traffic(model_type):
    meta_model = MetaModel(build_tiny_copy(AutoConfig.for_model(model_type), blocks=2).config, torch.bfloat16)
    choose_attention(meta_model)
    eager, fused = (Profiler(meta_model, ShardingPlan(), Gpu(80 * 10**9, on)).profile(2, 16) for on in (False, True))
    assert fused.flops == eager.flops
    for block, plain in zip(fused.segments[1:-1], eager.segments[1:-1], strict=True):
        assert 0 < block.activations <= block.forward_peak
        for work, before in zip(block.passes[:2], plain.passes, strict=False):
            assert 0 < work.ops < before.ops and 0 < work.memory_bytes < before.memory_bytes
