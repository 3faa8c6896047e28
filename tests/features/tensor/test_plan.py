import peft
import pytest
import torch
from torch import nn

from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.plan import ShardingPlan, plan_tensor_parallel
from fullpipe.features.tensor.styles import ParallelStyle
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.models.tiny import build_tiny_copy
from tests.architectures import default_config
from tests.oracle import tiny

ATTENTION = "model.layers.0.self_attn"


def test_one_rank_needs_no_plan():
    assert plan_tensor_parallel(nn.Sequential(nn.Linear(2, 2)), 1) == ShardingPlan()


def test_a_model_on_meta_is_split_by_heads_width_and_vocabulary():
    with torch.device("meta"):
        model = tiny(blocks=1, attention_bias=True)
    dims = {
        name.removeprefix("model.layers.0."): dim for name, dim in plan_tensor_parallel(model, 2).shard_dims.items()
    }
    columns = [f"self_attn.{side}_proj.{kind}" for side in "qkv" for kind in ("weight", "bias")]
    columns += ["mlp.gate_proj.weight", "mlp.up_proj.weight", "model.embed_tokens.weight", "lm_head.weight"]
    assert dims == dict.fromkeys(columns, 0) | {"self_attn.o_proj.weight": 1, "mlp.down_proj.weight": 1}


@pytest.mark.parametrize(("width", "size"), [(96, 2), (97, 2), (97, 4), (10, 4)])
def test_windows_are_those_of_chunk(width, size):
    plan, whole = ShardingPlan(size, {"split": 1}), torch.arange(width)[None]
    for rank, part in enumerate(whole.chunk(size, 1)):
        assert torch.equal(whole.narrow(*plan.shard_window("split", whole.shape, rank)), part)
    assert plan.shard_window("replicated", whole.shape, 0) is None


def test_lora_splits_the_outer_matrix_and_sums_the_other():
    plan = plan_tensor_parallel(add_adapter(tiny(blocks=1), 4, seed=0), 2)
    name = f"base_model.model.{ATTENTION}.{{}}_proj.lora_{{}}.default.weight".format
    assert (plan.shard_dims[name("q", "B")], plan.shard_dims[name("o", "A")]) == (0, 1)
    assert {name("q", "A"), name("o", "B")} <= plan.partial_grads
    assert not plan.partial_grads & plan.shard_dims.keys()


def test_a_weight_among_split_tensors_is_partial_even_if_the_plan_leaves_it_out():
    model = tiny("qwen3", blocks=1)
    model.tp_plan = {name: style for name, style in model.tp_plan.items() if "norm" not in name}
    assert plan_tensor_parallel(model, 2).partial_grads == {f"{ATTENTION}.q_norm.weight", f"{ATTENTION}.k_norm.weight"}


@pytest.mark.parametrize(("model_type", "fused"), [("phi3", "mlp.gate_up_proj"), ("olmo2", "self_attn.q_proj")])
def test_a_plan_that_would_be_wrong_gathers_instead(model_type, fused):
    model = tiny(model_type, blocks=1, pad_token_id=0)
    model.tp_plan = {name: style.partition("_")[0] for name, style in model.tp_plan.items() if "layers" in name}
    assert plan_tensor_parallel(model, 2).layers[f"model.layers.0.{fused}"].style is ParallelStyle.COLWISE_GATHER_OUTPUT


def test_latent_attention_stays_split_only_if_its_rotary_key_is_shared():
    model = build_tiny_copy(default_config("deepseek_v3"), 1)
    if not any("self_attn" in name for name in model.tp_plan):
        pytest.skip("this transformers leaves DeepSeek's attention whole")
    assert plan_tensor_parallel(model, 2).layers[f"{ATTENTION}.o_proj"].style is ParallelStyle.ROWWISE
    model.tp_plan = {name: style for name, style in model.tp_plan.items() if "kv_a_proj" not in name}
    assert plan_tensor_parallel(model, 2).layers[f"{ATTENTION}.o_proj"].style is ParallelStyle.ROWWISE_SPLIT_INPUT


def test_a_width_that_tp_does_not_divide_stays_whole():
    assert not [
        name for name in plan_tensor_parallel(tiny(blocks=1, intermediate_size=49), 2).shard_dims if "mlp" in name
    ]


def adapted(config):
    return peft.get_peft_model(tiny(blocks=1), config)


@pytest.mark.parametrize(
    ("build", "tp", "message"),
    [
        (
            lambda: tiny(blocks=1, hidden_size=36, num_attention_heads=9, num_key_value_heads=3),
            2,
            "tp=2 does not divide this model's 9 attention heads; use tp=1, tp=3 or tp=9.",
        ),
        (
            lambda: tiny(blocks=1, hidden_size=48, num_attention_heads=6),
            3,
            "2 key-value heads; use tp=1, tp=2 or tp=6.",
        ),
        (lambda: tiny("gpt2", blocks=1), 2, "gpt2 model has none; use tp=1"),
        (lambda: nn.Sequential(nn.Linear(2, 2)), 2, "Sequential model has none; use tp=1"),
        (lambda: adapted(peft.LoraConfig(target_modules=["q_proj"], use_dora=True)), 2, "use plain LoRA"),
        (lambda: adapted(peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])), 2, "use plain LoRA"),
    ],
)
def test_a_refusal_says_what_would_work(build, tp, message):
    with pytest.raises(FullpipeError, match=message):
        plan_tensor_parallel(build(), tp)
