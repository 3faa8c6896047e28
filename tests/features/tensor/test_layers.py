"""Tensor parallelism changes no gradient, and costs what Megatron's scheme costs."""

import copy
import re
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import fullpipe
from fullpipe.backward import deferred
from fullpipe.checking.batches import padded_batch
from fullpipe.checking.compare import StepResult, compare
from fullpipe.checking.parity import unsplit_step
from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.models.tiny import NoTinyCopyError, build_tiny_copy, perturb_constant_weights
from fullpipe.stages.stage import Stage
from tests.architectures import ALL, EXACT, NO_TINY_COPY, REFUSED, WRONG, Result, default_config
from tests.head.test_loss import Squares
from tests.oracle import gather, make_batch, reference_step, tiny, whole

BLOCKS, MICROBATCHES = 2, 2
BIASED = {"attention_bias": True, "mlp_bias": True}
MODELS = {
    "llama": BIASED | {"tie_word_embeddings": True, "pad_token_id": 60},
    "qwen3": {"vocab_size": 98},
    "gemma2": {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "phi": {},
    "phi3": {"pad_token_id": 5},
    "olmo2": {},
    "gpt_neox": {},
    "mixtral": {"output_router_logits": True},
}
# In fp32, one rounding of the weights moves these tiny copies' own gradients past the tolerance.
IN_FLOAT64 = ["gemma3n_text"]
ADAPTERS = {
    "linear": {"target_modules": "all-linear"},
    "some": {"target_modules": ["v_proj", "down_proj"], "bias": "all"},
    "ends": {"target_modules": ["embed_tokens", "q_proj", "lm_head"]},
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head", "o_proj"]},
}


def build(model_type="llama", adapter=None):
    model = tiny(model_type, BLOCKS, **BIASED if adapter and model_type == "llama" else MODELS[model_type])
    if adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **ADAPTERS[adapter]))
    perturb_constant_weights(model, 0)
    return model


def split(model, **options):
    return fullpipe.Pipeline(model, tp=2, pp=dist.get_world_size() // 2, microbatches=MICROBATCHES, **options)


def step_against(pipe, batch, expected, dtype=torch.float32):
    loss = pipe.train_step(batch).item()
    own = StepResult(loss, {name: whole(weight.grad) for name, weight in pipe.named_parameters()})
    return compare(gather(own), expected, dtype)


def matches(model_type="llama", adapter=None, dtype=torch.float32, **options):
    model, batch = build(model_type, adapter), make_batch()
    expected = unsplit_step(model, batch, MICROBATCHES, dtype)
    pipe = split(model, dtype=dtype, **options)
    comparison = step_against(pipe, batch, expected, dtype)
    assert not comparison.mismatched, comparison.worst
    balanced = getattr(model.config, "output_router_logits", False)  # which an evaluation leaves out
    wanted = model(**batch, output_router_logits=False).loss.item() if balanced else expected.loss
    assert float(pipe.eval_step(batch)) == pytest.approx(wanted, rel=comparison.tolerance)


@pytest.mark.parametrize("model_type", MODELS)
def test_gradients_are_the_unsplit_models(ranks, model_type):
    ranks(2).run(matches, model_type, schedule="zb1p")


@pytest.mark.parametrize(("model_type", "adapter"), [*(("llama", adapter) for adapter in ADAPTERS), ("phi3", "linear")])
def test_adapters(ranks, model_type, adapter):
    ranks(2).run(matches, model_type, adapter)


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "1f1b"},
        {"schedule": "zbv", "recompute": True},
        {"schedule": "zbv", "recompute": True, "adapter": "linear"},
        {"schedule": "zb1p", "dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_within_a_pipeline(ranks, options):
    ranks(4).run(matches, **options)


def custom_loss(logits, labels):
    return Squares.apply(logits) + logits.logsumexp(-1).mean()


def smoothed_loss(logits, labels, vocab_size, **_):
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1)


def other_losses_match():
    for own in (False, True):
        model, batch = build(), make_batch(padded=False)
        if own:
            model.loss_function = smoothed_loss
        reference = copy.deepcopy(model)
        output = reference(**batch)
        loss = output.loss if own else custom_loss(output.logits, batch["labels"])
        loss.backward()
        expected = StepResult(loss.item(), {name: weight.grad for name, weight in reference.named_parameters()})
        assert not step_against(split(model, loss_fn=None if own else custom_loss), batch, expected).mismatched


def test_a_loss_that_needs_whole_logits_gets_them(ranks):
    ranks(2).run(other_losses_match)


def widest_allocation(model_type):
    """In floats a token, on a vocabulary whose logits outweigh every other tensor."""
    pipe, batch = split(tiny(model_type, 1, vocab_size=4001)), make_batch(rows=8, length=32, padded=False)
    with torch.profiler.profile(profile_memory=True) as profile:
        pipe.train_step(batch)
    largest = max(event.self_cpu_memory_usage for event in profile.events() if event.name != "[memory]")
    return largest / (batch["input_ids"].numel() // MICROBATCHES * 4)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_whole_logits_are_never_made(ranks, model_type):
    assert ranks(2).run(widest_allocation, model_type) == [2001, 2000]


def work_by_phase(adapter):
    """The all-reduces of activations and the weight matmuls in each phase, for one micro-batch."""
    counts, phase = Counter(), []

    def within(name):
        method = getattr(Stage, name)

        def run(*args):
            phase.append(name)
            return method(*args)

        return mock.patch.object(Stage, name, run)

    def counted(owner, name):
        function = getattr(owner, name)

        def run(*args):
            counts[phase[-1], name] += 1 / MICROBATCHES
            return function(*args)

        return mock.patch.object(owner, name, run)

    pipe = split(build(adapter=adapter), schedule="zb1p")
    with (
        within("forward"),
        within("backward_input"),
        within("backward_weights"),
        counted(TensorParallelGroup, "all_reduce"),
        counted(deferred, "accumulate_weight_grad"),
    ):
        pipe.train_step(make_batch())
    return counts


@pytest.mark.parametrize("adapter", [None, "linear"])
def test_a_block_takes_two_all_reduces_each_way_and_b_no_weight_matmul(ranks, adapter):
    counts = ranks(2).run(work_by_phase, adapter)[0]
    embedding, loss, head = 1, 2, 1
    assert counts["forward", "all_reduce"] == 2 * BLOCKS + embedding + loss + head
    # Under an adapter the embedding is frozen, so the first block's attention owes its input no gradient.
    assert counts["backward_input", "all_reduce"] == 2 * BLOCKS - bool(adapter)
    assert counts["backward_weights", "accumulate_weight_grad"] == 7 * BLOCKS * (2 if adapter else 1)
    assert counts["backward_input", "accumulate_weight_grad"] == counts["backward_weights", "all_reduce"] == 0


def replicated_gradients_under_dropout(recompute):
    model = tiny("phi3", BLOCKS, pad_token_id=0, resid_pdrop=0.5, attention_dropout=0.5)
    torch.manual_seed(dist.get_rank())
    pipe = split(model, recompute=recompute)
    pipe.train_step(make_batch())
    return [weight.grad.to_local().tolist() for name, weight in pipe.named_parameters() if "norm" in name]


def test_ranks_draw_the_same_dropout_masks(ranks):
    first, *others = (
        grads for again in (False, True) for grads in ranks(2).run(replicated_gradients_under_dropout, again)
    )
    assert others == [first] * 3


def try_type(model_type):
    """Only building the pipeline may refuse: an error within a step is a failure."""
    warnings.simplefilter("ignore")
    try:
        config = default_config(model_type)
    except Exception:
        return Result(NO_TINY_COPY)
    batch = padded_batch(4)
    try:
        tiny_copy = build_tiny_copy(config, BLOCKS)
        if model_type in IN_FLOAT64:
            tiny_copy.double()
        pipe = split(copy.deepcopy(tiny_copy), schedule="zb1p")
        if model_type in IN_FLOAT64:
            loss = reference_step(tiny_copy, batch).item()
            expected = StepResult(loss, {name: weight.grad for name, weight in tiny_copy.named_parameters()})
        else:
            expected = unsplit_step(tiny_copy, batch, MICROBATCHES, torch.float32)
    except FullpipeError as error:
        return Result(NO_TINY_COPY if isinstance(error, NoTinyCopyError) else REFUSED, str(error))
    comparison = step_against(pipe, batch, expected)
    return Result(WRONG if comparison.mismatched else EXACT, *comparison.worst)


def test_a_whole_rotary_key_copied_among_split_heads_keeps_its_gradient(ranks):
    assert ranks(2).run(try_type, "deepseek_v3")[0].verdict == EXACT


def expected_verdicts(model_type):
    """The one in verdicts.txt. Another transformers has other plans, so there only the types in MODELS are fixed."""
    text = re.sub(r"#.*", "", Path(__file__).with_name("verdicts.txt").read_text(encoding="utf-8"))
    table = {title: words.split() for title, words in re.findall(r"\[(.+)\]([^[]*)", text)}
    if table.pop("transformers") != [transformers.__version__] and model_type not in MODELS:
        return {EXACT, REFUSED, NO_TINY_COPY}
    return {next((verdict for verdict, names in table.items() if model_type in names), EXACT)}


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ALL)
def test_each_type_has_the_verdict_in_the_table(ranks, model_type):
    result, _ = ranks(2).run(try_type, model_type)
    assert result.verdict in expected_verdicts(model_type), result
