"""Slices change no gradient."""

import copy
import gc

import pytest
import torch

import fullpipe
from fullpipe.attention.kernels import KVChunk
from fullpipe.models.tiny import build_tiny_copy
from fullpipe.schedule import families as schedules
from tests.architectures import default_config
from tests.live_bytes import LiveBytes, watch_instances
from tests.oracle import assert_matches, make_batch, make_packed_batch, reference_step, tiny

LONGROPE = {
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 12,
    "pad_token_id": 0,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
}
MODELS = {
    "a window": lambda: tiny("mistral", sliding_window=5),
    "soft caps": lambda: tiny("gemma2", sliding_window=5, attn_logit_softcapping=0.5),
    "tied": lambda: tiny(tie_word_embeddings=True),
    "longrope": lambda: tiny("phi3", **LONGROPE),
    "dynamic rope": lambda: tiny(max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 4.0}),
    "learned positions": lambda: tiny("opt", ffn_dim=48, word_embed_proj_dim=32, dropout=0.0, enable_bias=False),
    **{
        name: lambda kind=kind: build_tiny_copy(default_config(kind), 4)
        for name, kind in {"sinks": "gpt_oss", "MLA": "deepseek_v3", "hybrid": "qwen3_5_text", "ssm": "mamba2"}.items()
    },
}


def left_padded(rows=4, length=24):
    batch = make_batch(rows, length)
    mask = batch["attention_mask"] = batch["attention_mask"].flip(1) * (torch.arange(length) >= length // 2)
    return batch | {"labels": batch["input_ids"].masked_fill(mask * mask.roll(1, 1) == 0, -100)}


def batches():
    prompted = make_batch(2, 24, padded=False)
    prompted["labels"][:, :20] = -100
    return [make_batch(3, 24, padded=False), make_batch(4, 24), left_padded(), make_packed_batch()[0], prompted]


def matches(name, **options):
    assert_matches(MODELS[name](), batches(), microbatches=2, **options)


@pytest.mark.every_case
@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_on_each_kind_of_row(ranks, name):
    ranks(2).run(matches, name, slices=4, schedule="zbv", recompute=1)


@pytest.mark.parametrize("schedule", schedules.NAMES)
def test_each_schedule(ranks, schedule):
    ranks(2).run(matches, "a window", slices=3, schedule=schedule)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["tied", "hybrid"])
@pytest.mark.parametrize("options", [{"tp": 2}, {"dp": 2, "fsdp": True}, {"vocab_parallel": True}], ids=str)
def test_with_other_parallelism(ranks, name, options):
    if name == "hybrid" and "tp" in options:
        name = "MLA"
    ranks(4).run(matches, name, slices=3, **options)


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("name", ["tied", "hybrid"])
def test_more_slices_than_tokens(name):
    assert_matches(MODELS[name](), [make_batch(2, 3, padded=False), left_padded(4, 6)], slices=7, microbatches=1)


@pytest.mark.sweep
def test_compiled_blocks():
    assert_matches(tiny(blocks=1), batches()[:1], slices=2, microbatches=1, compile="aot_eager", recompute=1)


def test_shift_labels_are_the_targets():
    model, batch = tiny(), make_batch(2, 12, padded=False)
    batch["shift_labels"] = batch["input_ids"].flip(1)
    wanted = model(**batch).loss
    torch.testing.assert_close(fullpipe.Pipeline(model, slices=3).eval_step(batch), wanted)


def test_dropout_is_the_same_when_recomputed_and_has_the_gradient_of_its_loss():
    model, batch = tiny("gpt2", 2, attn_pdrop=0.3, resid_pdrop=0.2).double(), make_batch(1, 20, padded=False)
    name = "transformer.h.0.attn.c_attn.weight"

    def step(shift=0.0, **options):
        own = copy.deepcopy(model)
        own.get_parameter(name).data += shift
        return fullpipe.Pipeline(own, slices=3, **options).train_step(batch), own.get_parameter(name).grad

    (_, grad), (_, again) = step(), step(recompute=True)
    assert torch.equal(grad, again)
    move = 1e-2 * grad / grad.norm()
    assert float(step(move)[0] - step(-move)[0]) == pytest.approx(2e-2 * float(grad.norm()), rel=1e-2)


@pytest.mark.parametrize("frozen", [False, True])
def test_no_keys_outlive_a_step(frozen):
    model = tiny()
    model.model.embed_tokens.requires_grad_(not frozen), model.model.layers[0].requires_grad_(not frozen)
    pipe = fullpipe.Pipeline(model, slices=3, recompute=2)
    keys = watch_instances(KVChunk)
    gc.disable()
    try:
        for step in (pipe.train_step, pipe.eval_step):
            step(make_batch(2, 12))
            assert not keys()
    finally:
        gc.enable()


def peak(slices, recompute):
    model, batch = tiny(blocks=4, max_position_embeddings=512), make_batch(4, 512, padded=False)
    options = {"schedule": "1f1b", "microbatches": 4, "partition": [2, 1, 1, 0], "microbatch_shape": (1, 512)}
    pipe = fullpipe.Pipeline(model, pp=4, slices=slices, recompute=recompute, **options)
    pipe.train_step(make_batch(1, 16))  # makes the gradients
    with LiveBytes() as live:
        pipe.train_step(batch)
    predicted = pipe._engine.layout.peak_memory()[pipe.rank]
    return live.peak, predicted.activations + predicted.logits + predicted.buffers


@pytest.mark.sweep
@pytest.mark.parametrize("recompute", [False, True])
def test_the_first_rank_holds_less_and_the_planner_knows_how_much(ranks, recompute):
    (whole, _), (sliced, predicted) = (ranks(4).run(peak, slices, recompute)[0] for slices in (1, 8))
    assert sliced < whole * (1 if recompute else 0.5)
    assert predicted == pytest.approx(sliced, rel=0.1)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("mamba", "other results in slices"), ("roberta", "on padded rows"), ("bloom", "need fullpipe's attention")],
)
def test_a_model_that_slices_would_change_is_refused(kind, reason):
    with pytest.raises(fullpipe.FullpipeError, match=f"slices=2 is not proved exact for this {kind} model: .*{reason}"):
        fullpipe.Pipeline(build_tiny_copy(default_config(kind), 2), slices=2)


def test_a_model_with_a_loss_of_its_own_is_refused():
    model = tiny()
    model.loss_function = lambda logits, labels, **others: logits.logsumexp(1).mean()
    with pytest.raises(fullpipe.FullpipeError, match="may read whole rows"):
        fullpipe.Pipeline(model, slices=2)


@pytest.mark.parametrize("slices", [0, -1, 2.0, "2", None])
def test_slices_must_be_a_count(slices):
    with pytest.raises(fullpipe.FullpipeError, match="whole number"):
        fullpipe.Pipeline(tiny(), slices=slices)


def test_a_batch_that_needs_a_mask_is_refused_before_any_work():
    pipe, batch = fullpipe.Pipeline(model := tiny("gpt2"), slices=2), make_batch(2, 8, padded=False)
    holed = torch.ones(2, 8, dtype=torch.long).index_fill(1, torch.tensor(3), 0)
    for more, message in (
        ({"attention_mask": holed}, "pad only at the ends"),
        ({"token_type_ids": holed}, "token_type"),
    ):
        with pytest.raises(fullpipe.FullpipeError, match=message):
            pipe.train_step(batch | more)
    assert all(weight.grad is None for weight in pipe.parameters())
    torch.testing.assert_close(pipe.train_step(batch), reference_step(model, batch))


def resumes(folder):
    batch, sliced = make_batch(2, 16), fullpipe.Pipeline(tiny(), pp=2, slices=4)
    sliced.train_step(batch)
    torch.optim.SGD(sliced.parameters(), lr=0.1).step()
    sliced.save_checkpoint(folder / "one")
    whole = fullpipe.Pipeline(tiny(), pp=2)
    whole.load_checkpoint(folder / "one")
    torch.testing.assert_close(whole.eval_step(batch), sliced.eval_step(batch))
    assert whole.generate([[5, 6, 7]], 4) == sliced.generate([[5, 6, 7]], 4)


def test_a_checkpoint_and_generation_know_nothing_of_slices(ranks, tmp_path):
    ranks(2).run(resumes, tmp_path)
