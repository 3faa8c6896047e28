from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes
from transformers import AutoModelForSequenceClassification

import fullpipe
from fullpipe.errors import FullpipeError
from fullpipe.features.tensor import collectives
from fullpipe.features.tensor.plan import plan_tensor_parallel, with_sequence_parallel
from fullpipe.features.tensor.sequence_plan import _probe_sublayers
from fullpipe.models.tensors import iter_tensors, map_tensors
from fullpipe.runtime.executor import Executor
from tests.oracle import assert_matches, make_batch, tiny
from tests.planned import Resizable


def matches(model_type, config, **options):
    model, batches = tiny(model_type, 3, **config), [make_batch(length=9), make_batch(2, 3, padded=False)]
    pipe, reference = assert_matches(model, batches, microbatches=2, **options)
    expected = reference.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, eos_token_id=None)[0, 3:]
    assert pipe.generate([[5, 6, 7]], 3, stop_tokens=[]) == [expected.tolist()]
    return pipe


def split(model_type, config=(), **options):
    matches(model_type, dict(config), tp=2, sequence_parallel=True, **options)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"config": {"attention_bias": True, "mlp_bias": True}, "schedule": "zbv"}),
        ("gemma2", {"recompute": 1, "schedule": "gpipe", "offload": True}),
        ("phi3", {"config": {"pad_token_id": 0}, "schedule": "1f1b", "partition": [0, 3]}),
        ("gpt_neox", {"schedule": "1f1b", "partition": [3, 0]}),
    ],
    ids=str,
)
def test_gradients_with_rows_that_the_ranks_do_not_divide(ranks, model_type, options):
    ranks(4).run(split, model_type, **options)


@pytest.mark.long
def test_compiled(ranks):
    ranks(2).run(split, "llama", compile="aot_eager", time_limit=200)


def shared_heads(heads, **options):
    pipe = matches("qwen3", {"num_key_value_heads": heads}, tp=4, **options)
    weight = dict(pipe.named_parameters())["model.layers.0.self_attn.k_proj.weight"]
    assert weight.to_local().shape == (heads * 8 // 4, 32)
    assert pipe._local_model.plan.layers["model.layers.0.self_attn.k_proj"].shared_kv_heads == heads


@pytest.mark.sweep
@pytest.mark.parametrize(("heads", "options"), [(2, {}), (1, {"sequence_parallel": True})], ids=str)
def test_more_ranks_than_key_value_heads(ranks, heads, options):
    ranks(4).run(shared_heads, heads, **options)


def on_uncounted_copies(collective):
    """Gloo's worker thread may hold a collective's tensors for a moment after it ends, so it gets copies of them."""

    def run(*args, **kwargs):
        with _disable_current_modes():
            copies = map_tensors(torch.clone, args)
            collective(*copies, **kwargs)
            for tensor, result in zip(iter_tensors(args), iter_tensors(copies), strict=True):
                tensor.data.copy_(result)

    return run


def held_by_a_block(**options):
    """The difference that two more blocks make to what is alive after the first F."""
    found, compute = [], Executor._compute
    for blocks in (1, 3):
        model = tiny(blocks=blocks, hidden_size=128, intermediate_size=448, head_dim=16, num_attention_heads=8)
        pipe, levels = fullpipe.Pipeline(model, tp=2, schedule="1f1b", microbatches=1, **options), []

        def noting(*args, levels=levels):
            compute(*args)
            levels.append(live.alive())

        pipe.train_step(batch := make_batch(1, 64, padded=False))
        with Resizable() as live, mock.patch.object(Executor, "_compute", noting):
            pipe.train_step(batch)
        found.append(levels[0])
    return (found[1] - found[0]) / 2


def savings():
    copying = {
        name: on_uncounted_copies(getattr(dist, name)) for name in ("all_reduce", "all_gather", "reduce_scatter")
    }
    with mock.patch.object(collectives, "dist", SimpleNamespace(**copying)):
        return [
            1 - held_by_a_block(dtype=dtype, sequence_parallel=True) / held_by_a_block(dtype=dtype)
            for dtype in (torch.float32, torch.bfloat16)
        ]


@pytest.mark.sweep
def test_a_block_with_llamas_proportions_saves_a_fifth_of_its_activations(ranks):
    first, second = ranks(2).run(savings)
    assert first == second and min(first) >= 0.2


def test_plain_layers_need_no_all_reduce_and_norms_have_partial_gradients():
    model = tiny(blocks=1)
    plan = with_sequence_parallel(plan_tensor_parallel(model, 2), model, "model.layers")
    assert [(len(one.input_layers), one.output_layer.split(".")[-1]) for one in plan.sublayers.values()] == [
        (3, "o_proj"),
        (2, "down_proj"),
    ]
    assert {name.split(".")[-2] for name in plan.partial_grads} == {"input_layernorm", "post_attention_layernorm"}


def test_a_block_whose_own_code_mixes_tokens_is_refused():
    model = tiny(blocks=2)
    model.model.layers[1].input_layernorm.register_forward_hook(lambda _, args, output: output - output.mean(1, True))
    with pytest.raises(ValueError, match="tokens meet outside"):
        _probe_sublayers(model)
    with pytest.raises(FullpipeError, match="cannot be split along the sequence"):
        with_sequence_parallel(mock.Mock(tp=2, layers={}), tiny("opt", 1, ffn_dim=48), "model.decoder.layers")


def test_a_classifier_without_a_padding_token_can_be_split():
    model = AutoModelForSequenceClassification.from_config(tiny(blocks=1, pad_token_id=None).config)
    assert len(with_sequence_parallel(plan_tensor_parallel(model, 2), model, "model.layers").sublayers) == 2
