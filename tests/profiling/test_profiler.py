import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig, MambaConfig

from fullpipe.features.tensor.plan import ShardingPlan, plan_tensor_parallel
from fullpipe.models import matmul
from fullpipe.models.meta_model import MetaModel
from fullpipe.profiling import fake
from fullpipe.profiling.gpu import Gpu
from fullpipe.profiling.profiler import Profiler
from tests.oracle import make_batch, tiny


def profile(model, tp=1, rows=2, length=16):
    meta_model = MetaModel(model.config, None)
    return Profiler(meta_model, plan_tensor_parallel(meta_model.model, tp), gpu=None).profile(rows, length)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2"])
def test_flops_and_weights_are_the_real_models(model_type):
    model = tiny(model_type)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(**make_batch(2, 16, padded=False)).loss.backward()
    described = profile(model)
    assert described.flops == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert sum(weight.grad_bytes for weight in described.weights) == sum(p.nbytes for p in model.parameters())
    assert described.boundary_bytes == 2 * 16 * 32 * 4


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "gemma2", "mamba"])
def test_fake_tensors_are_described_as_real_tensors_are(model_type, monkeypatch):
    real = profile(tiny(model_type, blocks=2))
    monkeypatch.setattr(fake, "_LARGE", 70)
    pretended = profile(tiny(model_type, blocks=2))
    assert pretended.flops == real.flops
    for one, other in zip(pretended.segments, real.segments, strict=True):
        assert one[3:] == pytest.approx(other[3:], rel=0.02)


def test_dense_and_expert_blocks_differ():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0, 2]}
    _, dense, sparse, dense_again, _ = profile(tiny("qwen3_moe", blocks=3, **experts)).segments
    assert dense == dense_again
    assert sparse.forward.flops - dense.forward.flops == 2 * 32 * 32 * (3 * (2 * 64 - 48) + 4)


def test_a_tensor_parallel_rank_does_its_share_and_exchanges_four_boundaries_a_block():
    whole, half = (profile(tiny(), tp) for tp in (1, 2))
    assert half.segments[1].weight.flops == whole.segments[1].weight.flops / 2
    assert [work.all_reduce_bytes for work in half.segments[1][:3]] == [
        2 * whole.boundary_bytes,
        2 * whole.boundary_bytes,
        0,
    ]


def test_a_recomputed_block_holds_its_input_alone():
    described = profile(tiny())
    plain, again = described.segments[1], described.recomputed[1]
    assert again.activations == described.boundary_bytes < plain.activations
    last_matmul = 2 * (2 * 16) * 48 * 32
    assert again.backward.flops == plain.backward.flops + plain.forward.flops - last_matmul


def test_a_terabyte_takes_no_memory():
    assert float(fake.fake_tensor((1 << 20, 1 << 19), torch.bfloat16)[5, 7]) == 0


def test_a_profile_does_not_depend_on_the_cpus_matmul(monkeypatch):
    meta_model = MetaModel(LlamaConfig(num_hidden_layers=1), torch.bfloat16)
    profiles = []
    for lacks_bf16 in (False, True):
        monkeypatch.setattr(matmul, "lacks_bf16", lambda lacks=lacks_bf16: lacks)
        profiles.append(Profiler(meta_model, ShardingPlan(), gpu=None).profile(1, 128))
    assert profiles[0] == profiles[1] and torch.backends.mkldnn.enabled


def test_a_gpus_scan_takes_no_op_for_each_token():
    meta_model = MetaModel(MambaConfig(num_hidden_layers=1), torch.bfloat16)
    profiler = Profiler(meta_model, ShardingPlan(), Gpu(80 * 10**9))
    assert profiler.profile(1, 1024).segments[1].forward.ops < 256


@pytest.mark.parametrize("gpu", [None, Gpu(1 << 36, compiled=True)], ids=["eager", "compiled"])
def test_a_selectively_recomputed_block_holds_less_for_no_more_arithmetic(gpu):
    meta_model = MetaModel(tiny().config, None)
    described = Profiler(meta_model, ShardingPlan(), gpu).profile(2, 16, selective=True)
    plain, full, partly = (variant[1] for variant in described.variants)
    assert full.activations < partly.activations < 0.8 * plain.activations
    assert [work.flops for work in partly.passes] == [work.flops for work in plain.passes]
