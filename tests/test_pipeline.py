"""The pipeline changes no gradient."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import fullpipe
from fullpipe.schedule import families as schedules
from tests.oracle import (
    assert_matches,
    assert_same_gradients,
    gather,
    make_batch,
    reference_step,
    tiny,
    world_size,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def matches(batches=None, model=None, **options):
    pipe, _ = assert_matches(tiny(**model or {}), batches or [make_batch()], **options)
    return pipe.partition


@pytest.mark.every_case
@pytest.mark.parametrize("pp", [3, *(pytest.param(pp, marks=pytest.mark.sweep) for pp in (1, 2, 4))])
@pytest.mark.parametrize("schedule", schedules.NAMES)
def test_every_schedule_gives_the_unsplit_gradients(ranks, schedule, pp):
    for microbatches in (1, 3, 5, 9) if pp == 4 else (1, 2, 8):
        model = {"blocks": 8 if pp == 4 else 5, "tie_word_embeddings": True}
        ranks(pp).run(
            matches, [make_batch(rows=9 if pp == 4 else 8)], model, schedule=schedule, microbatches=microbatches
        )


@pytest.mark.parametrize("chunks", [1, 2, 3, 4])
def test_interleaving_never_takes_an_activation_for_a_gradient(ranks, chunks):
    batches = [make_batch(padded=False)]  # equal shapes, and the next rank is also the previous one
    ranks(2).run(matches, batches, {"blocks": 8}, schedule="interleaved", chunks=chunks, microbatches=4)


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.parametrize(
    "model",
    [
        {"model_type": "qwen3"},
        {"model_type": "gemma2", "sliding_window": 4, "final_logit_softcapping": 2.0},
        {"model_type": "gpt2"},
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    ],
    ids=lambda model: model["model_type"],
)
def test_architectures(ranks, model, schedule):
    ranks(3).run(matches, model=model, schedule=schedule, microbatches=3)


@pytest.mark.parametrize(
    "partition", [[5, 0, 0], [0, 5, 0], [0, 0, 5], [2, 0, 3], [0, 0, 1, 4, 0, 0], [1, 0, 0, 0, 0, 4]]
)
def test_stages_without_a_block(ranks, partition):
    schedule = "zb1p" if len(partition) == 3 else "zbv"
    assert ranks(3).run(matches, schedule=schedule, partition=partition)[0] == partition


def test_the_default_partition_prices_the_head(ranks):
    model = {"blocks": 8, "vocab_size": 1000}  # the head costs about four blocks
    assert ranks(2).run(matches, model=model, schedule="1f1b")[0] == [5, 3]  # for labels on half the tokens
    assert ranks(2).run(matches, model=model, schedule="1f1b", labelled_share=1)[0] == [6, 2]


def block_owners():
    pipe = fullpipe.Pipeline(tiny(), pp=world_size())
    return [name for name, _ in pipe.named_parameters() if name.endswith("q_proj.weight")]


@pytest.mark.parametrize("pp", [2, 3, 4])
def test_every_block_is_owned_once(ranks, pp):
    owned = sorted(name for names in ranks(pp).run(block_owners) for name in names)
    assert owned == [f"model.layers.{block}.self_attn.q_proj.weight" for block in range(5)]


@pytest.mark.parametrize("microbatches", [1, 4])
def test_one_denominator_over_all_labelled_tokens(ranks, microbatches):
    batch = make_batch(rows=4, padded=False)
    for row, labelled in enumerate([1, 7, 0, 3]):
        batch["labels"][row, 1 + labelled :] = -100
    ranks(2).run(matches, [batch], microbatches=microbatches)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zbv", "auto"])
def test_uneven_batches_and_shapes_that_change(ranks, schedule):
    ragged = [make_batch(rows, length) for rows, length in [(2, 8), (1, 3), (3, 11), (1, 5), (2, 4)]]
    batches = [make_batch(rows=8), make_batch(rows=2, length=12), ragged[:3], ragged]
    ranks(2).run(matches, batches, schedule=schedule, microbatches=3)


def test_left_padding_and_packed_rows(ranks):
    left = {key: value.flip(1) for key, value in make_batch().items()}
    left["labels"][left["attention_mask"].roll(1, 1) == 0] = -100
    packed = make_batch(padded=False) | {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1]])}
    ranks(2).run(matches, [left, packed], microbatches=3)


def train_beside_reference(schedule):
    """Two batches a step, clipped: gradients add up, and a tied weight counts once."""
    model = tiny(tie_word_embeddings=True)
    reference = copy.deepcopy(model)
    pipe = fullpipe.Pipeline(model, pp=world_size(), schedule=schedule, microbatches=3)
    optimizers = [torch.optim.SGD(owner.parameters(), lr=0.5) for owner in (pipe, reference)]
    for step in range(3):
        for batch in (make_batch(seed=step), make_batch(seed=10 + step)):
            pipe.train_step(batch)
            reference_step(reference, batch)
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        assert norm > 0.5
        torch.testing.assert_close(pipe.clip_grad_norm_(0.5), norm, rtol=1e-5, atol=0)
        assert_same_gradients(pipe, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    tied = dict(pipe.named_parameters()).get("model.embed_tokens.weight")
    return None if tied is None else tied.detach().numpy().tobytes()


@pytest.mark.parametrize(("schedule", "copies"), [("1f1b", 2), ("interleaved", 2), ("zbv", 1)])
def test_tied_weights_stay_bit_equal_through_accumulation_and_clipping(ranks, schedule, copies):
    held = [tied for tied in ranks(3).run(train_beside_reference, schedule) if tied]
    assert len(held) == copies
    assert len(set(held)) == 1


def shared_weight(schedule, first, second):
    model = tiny()
    model.model.layers[second].mlp = model.model.layers[first].mlp
    assert_matches(model, [make_batch()], schedule=schedule, partition=[3, 2])


@pytest.mark.parametrize("schedule", ["1f1b", "zb1p"])
@pytest.mark.parametrize("blocks", [(0, 1), (1, 4)], ids=["within a stage", "across stages"])
def test_a_weight_used_twice(ranks, schedule, blocks):
    ranks(2).run(shared_weight, schedule, *blocks)


def count_hook_calls():
    model, calls = tiny(), []
    for index, block in enumerate(model.model.layers):
        block.register_forward_pre_hook(lambda _, args, index=index: calls.append(("F", index)))
        block.register_full_backward_hook(lambda *_, index=index: calls.append(("B", index)))
    pipe = fullpipe.Pipeline(model, pp=2, schedule="zbv", microbatches=4)
    calls.clear()
    for step in range(3):
        pipe.train_step(make_batch(seed=step))
    return calls


def test_hooks_fire_once_a_microbatch(ranks):
    calls = [call for calls in ranks(2).run(count_hook_calls) for call in calls]
    assert sorted(calls) == sorted([(kind, block) for kind in "FB" for block in range(5)] * 12)


def evaluate():
    model, batch = tiny("gpt2", resid_pdrop=0.5), make_batch()
    pipe = fullpipe.Pipeline(model, pp=world_size(), schedule="zbv", microbatches=3)
    loss = pipe.eval_step(batch)
    assert all(weight.grad is None for weight in pipe.parameters())
    torch.testing.assert_close(loss, model.eval()(**batch).loss)
    assert abs(pipe.train_step(batch) - loss) > 1e-3  # dropout is back on


def test_eval_step_has_no_dropout_and_no_gradients(ranks):
    ranks(3).run(evaluate)


def idle_rank():
    pipe = fullpipe.Pipeline(tiny(), pp=3, schedule="1f1b", partition=[2, 0, 3])
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.01, fused=True)
    before = pipe.train_step(make_batch())
    assert math.isfinite(pipe.clip_grad_norm_(1.0))
    optimizer.step()
    assert pipe.eval_step(make_batch()) < before


def test_a_rank_without_weights_runs_the_same_loop(ranks):
    ranks(3).run(idle_rank)


def unlabelled():
    pipe, batch = fullpipe.Pipeline(tiny(tie_word_embeddings=True), pp=2, schedule="1f1b"), make_batch()
    batch["labels"][:] = -100
    return pipe.train_step(batch).item(), pipe.clip_grad_norm_(1.0).item()


def test_a_batch_without_labels_gives_zero_and_no_nan(ranks):
    assert ranks(2).run(unlabelled) == [(0.0, 0.0)] * 2


def measured():
    pipe = fullpipe.Pipeline(tiny(), pp=2, schedule="zbv", microbatches=4)
    pipe.train_step(make_batch())
    return pipe.timeline(), pipe.schedule


def test_the_timeline_records_what_ran(ranks):
    (timeline, schedule), (other, _) = ranks(2).run(measured)
    assert timeline == other
    assert tuple(tuple(event.op for event in events) for events in timeline.events) == schedule.orders
    for events in timeline.events:
        times = [time for event in events for time in (event.start, event.end)]
        assert times == sorted(times)
    assert 0 < timeline.bubble < 1


def test_one_plain_process_needs_no_group_and_leaves_the_model_and_generator_alone():
    model = tiny()
    state = torch.get_rng_state()
    assert_matches(model, [make_batch()])
    assert torch.equal(state, torch.get_rng_state())
    assert not dist.is_initialized()
    assert not any("forward" in vars(module) for module in model.modules())


def smol(folder):
    # Not shorter: a CPU matmul of one or two rows rounds a hundred times as much, in plain transformers too.
    batch = make_batch(rows=4, length=24, vocabulary=49152)
    pipe = fullpipe.Pipeline(SMOL, pp=2, schedule="zbv", microbatches=2)
    reference = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    torch.testing.assert_close(pipe.train_step(batch), reference_step(reference, batch), rtol=1e-5, atol=0)
    assert_same_gradients(pipe, reference)
    torch.optim.SGD(pipe.parameters(), lr=1e-3).step()
    pipe.save_pretrained(folder)
    saved = dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())
    assert all(torch.equal(saved[name], weight) for name, weight in pipe.named_parameters())


@pytest.mark.sweep
def test_smollm2_matches_on_a_padded_batch_and_saves_for_transformers(ranks, tmp_path):
    ranks(2).run(smol, tmp_path / "out")


def refusal(**options):
    with pytest.raises(fullpipe.FullpipeError) as caught:
        fullpipe.Pipeline(**{"model": tiny(), "pp": 2} | options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"partition": [2, 2]}, "adds up to 4 blocks, but the model has 5"),
        ({"partition": [6, -1]}, "0 or more"),
        ({"partition": [2, 3], "schedule": "zbv"}, "has 2 stages"),
        ({"schedule": "zvb"}, "zvb"),
        ({"microbatches": 0}, "microbatches"),
        ({"pp": 3}, "world size is 2"),
        ({"model": "./no/such/folder"}, "no/such/folder"),
        ({"model": 3}, "no hub name"),
    ],
)
def test_bad_options_get_one_line_on_every_rank(ranks, options, cause):
    for message in ranks(2).run(refusal, **options):
        assert cause in message
        assert "\n" not in message


def disagree():
    assert "different models or options" in refusal(microbatches=2 + dist.get_rank())
    pipe = fullpipe.Pipeline(tiny(), pp=2)
    with pytest.raises(fullpipe.FullpipeError, match="different batches"):
        pipe.train_step(make_batch(seed=dist.get_rank()))
    with pytest.raises(fullpipe.FullpipeError, match=r"different batches|needs input_ids"):
        pipe.train_step(make_batch() if dist.get_rank() else {})
    assert len(set(gather(pipe.train_step(make_batch()).item()))) == 1


def test_ranks_that_disagree_all_raise_and_can_go_on(ranks):
    ranks(2).run(disagree)


def last_in_first_out(pp, microbatches):
    """Rank 0 holds both ends of the model, so the ranks have different numbers of stages."""
    forward = [[("F", stage, m) for m in range(microbatches)] for stage in range(3)]
    backward = [[(kind, stage, m) for m in reversed(range(microbatches)) for kind in "BW"] for stage in range(3)]
    return [forward[0] + forward[2] + backward[2] + backward[0], forward[1] + backward[1]]


def test_a_schedule_of_ones_own(ranks):
    batches = [make_batch(), make_batch(rows=2), [make_batch(2, length) for length in (3, 4, 5, 6)]]
    ranks(2).run(matches, batches, schedule=last_in_first_out, microbatches=3)
