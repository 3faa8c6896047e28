import pytest
import torch

from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.plan import plan_tensor_parallel
from fullpipe.models.attention_backend import check_attention_runs, use_cpu_attention
from fullpipe.models.meta_model import MetaModel
from tests.oracle import tiny


def attending_with(name, model_type="llama", **fields):
    model = tiny(model_type, blocks=2, **fields)
    model.config._attn_implementation = name
    return model


@pytest.mark.parametrize("name", ["flash_attention_2", "flex_attention", "someone/kernel"])
def test_a_model_with_a_gpu_kernel_is_probed_as_a_plain_one_and_keeps_its_kernel(name):
    model, plain = attending_with(name), attending_with("sdpa")
    assert MetaModel(model, None).structure == MetaModel(plain, None).structure
    assert plan_tensor_parallel(model, 2) == plan_tensor_parallel(plain, 2)
    assert model.config._attn_implementation == name


def test_a_model_that_sdpa_cannot_serve_gets_eager_attention():
    model = attending_with("flash_attention_3", "gpt_oss", num_local_experts=2, num_experts_per_tok=1)
    assert use_cpu_attention(model).config._attn_implementation == "eager"


def test_flash_attention_is_refused_on_a_cpu_alone():
    model = attending_with("flash_attention_2")
    check_attention_runs(model, torch.device("cuda", 0))
    with pytest.raises(FullpipeError, match="'flash_attention_2', which does not run on a CPU"):
        check_attention_runs(model, torch.device("cpu"))
