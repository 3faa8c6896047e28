"""Vocabulary parallelism on real ranks. The combination sweep has it with every schedule, grid and adapter."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import fullpipe
from fullpipe.checking.parity import step_and_compare, unsplit_step
from fullpipe.errors import FullpipeError
from fullpipe.features.vocabulary import softmax
from fullpipe.models.tiny import perturb_constant_weights
from tests.oracle import VOCABULARY, assert_matches, gather, joined, make_batch, tiny, world_size


def spread(model, **options):
    return fullpipe.Pipeline(model, **{"pp": world_size(), "microbatches": 3, "vocab_parallel": True} | options)


def weights(pipe):
    own = joined(pipe, dict(pipe.named_parameters()))
    return {name: one for theirs in gather({n: w.detach() for n, w in own.items()}) for name, one in theirs.items()}


def tied_and_capped():
    model = tiny("gemma2", tie_word_embeddings=True, final_logit_softcapping=2.0)
    small, softmax._CHUNK_ABOVE = softmax._CHUNK_ABOVE, 50
    try:
        pipe, _ = assert_matches(
            model, [make_batch(seed=seed) for seed in (0, 1)], schedule="1f1b", vocab_parallel=True
        )
    finally:
        softmax._CHUNK_ABOVE = small
    return len(dict(pipe.named_parameters())["model.embed_tokens.weight"]), pipe._weights.ties


@pytest.mark.sweep
def test_each_rank_has_a_part_of_a_tied_table_and_nothing_is_exchanged(ranks):
    rows, ties = zip(*ranks(3).run(tied_and_capped), strict=True)
    assert sum(rows) == VOCABULARY and max(rows) - min(rows) <= 1
    assert ties == ([], [], [])


def in_bf16():
    model, batch = tiny(), make_batch()
    expected = unsplit_step(model, batch, 3, torch.bfloat16)
    return step_and_compare(
        spread(model, dtype=torch.bfloat16, attention="sdpa"), batch, expected, torch.bfloat16
    ).mismatched


def test_bf16(ranks):
    assert ranks(2).run(in_bf16) == [[], []]


def step(pipe, optimizer, seed):
    loss = pipe.train_step(make_batch(seed=seed))
    optimizer.step()
    optimizer.zero_grad()
    return float(loss)


def resume(folder, tied, before, after):
    pipes = [spread(tiny(tie_word_embeddings=tied), **options) for options in (before, after)]
    optimizers = [torch.optim.AdamW(pipe.parameters(), lr=1e-2) for pipe in pipes]
    step(pipes[0], optimizers[0], 0)
    pipes[0].save_checkpoint(folder, optimizers[0])
    pipes[1].load_checkpoint(folder, optimizers[1])
    torch.testing.assert_close(*map(weights, pipes), rtol=0, atol=0)
    losses = [[step(*pair, seed) for seed in (1, 2)] for pair in zip(pipes, optimizers, strict=True)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("size", "tied", "before", "after"),
    [
        (2, True, {}, {"vocab_parallel": False}),
        (2, False, {"vocab_parallel": False}, {"schedule": "zbv"}),
        (4, True, {"pp": 2, "tp": 2}, {}),
        (4, False, {}, {"pp": 2, "dp": 2, "fsdp": True}),
    ],
)
def test_a_checkpoint_goes_on_in_any_layout(ranks, tmp_path, size, tied, before, after):
    ranks(size).run(resume, tmp_path / "checkpoint", tied, before, after)


def save_and_generate(folder, tied, options):
    model = tiny(tie_word_embeddings=tied)
    perturb_constant_weights(model, 0)
    pipe = spread(copy.deepcopy(model), **options)
    optimizer = torch.optim.SGD(pipe.parameters(), lr=0.5)
    step(pipe, optimizer, 0)
    pipe.save_pretrained(folder)
    saved = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(dict(saved.named_parameters()), weights(pipe), rtol=0, atol=0)
    assert not torch.equal(saved.lm_head.weight, model.lm_head.weight)
    expected = saved.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert pipe.generate([[5, 6, 7]], 6, stop_tokens=[]) == expected[:, 3:].tolist()
    assert step(pipe, optimizer, 1) == pytest.approx(saved(**make_batch(seed=1)).loss.item(), rel=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("size", "tied", "options"),
    [
        (2, True, {"schedule": "1f1b"}),
        (2, False, {"schedule": "zbv"}),
        (4, False, {"pp": 2, "tp": 2}),
        (4, True, {"pp": 2, "dp": 2, "fsdp": True}),
    ],
)
def test_the_saved_model_is_whole_and_generation_is_its_own(ranks, tmp_path, size, tied, options):
    ranks(size).run(save_and_generate, tmp_path / "model", tied, options)


def chosen(vocabulary, options):
    pipe = spread(tiny(blocks=4, vocab_size=vocabulary), **{"vocab_parallel": None} | options)
    return pipe.schedule.vocab_parallel


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("vocabulary", "options", "expected"),
    [
        (4000, {}, True),
        (8, {}, False),
        (4000, {"partition": [4, 0]}, False),
        (4000, {"loss_fn": torch.nn.functional.cross_entropy}, False),
        (4000, {"pp": 1, "dp": 2, "vocab_parallel": True}, False),
    ],
)
def test_left_to_itself_it_is_on_where_it_pays(ranks, vocabulary, options, expected):
    assert ranks(2).run(chosen, vocabulary, options) == [expected] * 2


def refusals():
    with pytest.raises(FullpipeError, match="turn vocab_parallel on"):
        fullpipe.Pipeline(tiny(), pp=2, schedule=spread(tiny()).schedule)
    model = tiny(vocab_size=4000)
    model.lm_head = torch.nn.Sequential(model.lm_head)
    with pytest.raises(FullpipeError, match="its head is a Sequential"):
        spread(model)
    assert not spread(model, vocab_parallel=None).schedule.vocab_parallel


def test_what_cannot_be_spread_is_refused_by_name(ranks):
    ranks(2).run(refusals)
