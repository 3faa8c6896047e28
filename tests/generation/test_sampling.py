import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fullpipe.generation.requests import SamplingParams
from fullpipe.generation.sampling import exponential_noise, sample, sample_batch
from fullpipe.generation.scheduled_batch import ScheduledRow

LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.5, 0.9, 1.1])


@pytest.mark.parametrize(
    "sampling", [SamplingParams(0.7), SamplingParams(1.5, top_k=3), SamplingParams(1.0, top_k=5, top_p=0.6)]
)
def test_draws_follow_the_distribution_of_transformers(sampling):
    scores = TemperatureLogitsWarper(sampling.temperature)(None, LOGITS[None])
    scores = TopKLogitsWarper(sampling.top_k or len(LOGITS))(None, scores)
    chances, draws = TopPLogitsWarper(sampling.top_p)(None, scores)[0].softmax(-1), 100_000
    counts = sample(LOGITS.expand(draws, -1), sampling, torch.arange(draws)).bincount(minlength=len(LOGITS))
    assert ((counts - draws * chances).abs() <= 4 * (draws * chances * (1 - chances)).sqrt()).all()


@pytest.mark.parametrize(
    "sampling", [SamplingParams(1e-320), SamplingParams(5.0, top_p=1e-320), SamplingParams(5.0, top_k=1)]
)
def test_the_extremes_are_greedy(sampling):
    assert set(sample(LOGITS.expand(20, -1), sampling, torch.arange(20)).tolist()) == {1}


def test_a_banned_token_stays_banned_at_any_temperature():
    logits = torch.tensor([-torch.inf, 0.0, 5.0]).expand(100, -1)
    assert set(sample(logits, SamplingParams(1e300), torch.arange(100)).tolist()) == {1, 2}


def test_the_tail_of_a_large_vocabulary_gets_its_due():
    size, draws = 20_000, 400
    logits = torch.zeros(size)
    logits[0] = torch.tensor(size - 1.0).log()  # as likely as all the others
    tokens = sample(logits.expand(draws, -1), SamplingParams(1.0), torch.arange(draws))
    tail = tokens[tokens > 0]
    assert abs(len(tail) - draws / 2) < 4 * (draws / 4) ** 0.5
    assert abs(tail.float().mean() / size - 0.5) < 4 / (12 * len(tail)) ** 0.5


def test_noise_is_exponential_and_unrelated_between_seeds_and_tokens():
    noise = exponential_noise(torch.arange(300), 1000)
    chances = 1 - (-noise).exp()
    assert (
        chances.flatten().sort().values - torch.linspace(0, 1, noise.numel())
    ).abs().max() < 2 / noise.numel() ** 0.5
    for pair in ((chances[1:], chances[:-1]), (chances[:, 1:], chances[:, :-1])):
        assert torch.stack(pair).flatten(1).corrcoef()[0, 1].abs() < 4 / noise.numel() ** 0.5


OPTIONS = [st.sampled_from(values) for values in ([0.0, 0.7, 2.0], [0, 5], [1.0, 0.8], [0, 1, -(2**70)])]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.builds(SamplingParams, *OPTIONS), min_size=1, max_size=9))
def test_a_row_draws_in_a_batch_what_it_draws_alone(options):
    rows = [ScheduledRow(key, key % 2, (1,), sampling, key % 3) for key, sampling in enumerate(options)]
    logits = torch.randn(len(rows), 50, generator=torch.Generator().manual_seed(0))
    before = logits.clone()
    alone = [sample_batch(scores[None], [row])[0] for scores, row in zip(logits, rows, strict=True)]
    assert sample_batch(logits[[bool(one) for one in options]], rows) == alone
    assert [one.token is not None for one in alone] == list(map(bool, options))
    assert torch.equal(logits, before)


def test_penalties_and_min_p_are_those_of_transformers_and_openai():
    def chosen(**options):
        return sample_batch(
            LOGITS[None], [ScheduledRow(0, 0, (1,), SamplingParams(**options), prompt=(3,), output=(1, 1, 5))]
        )[0].token

    repeated = RepetitionPenaltyLogitsProcessor(2.5)(torch.tensor([[3, 1, 5]]), LOGITS[None].clone())
    assert chosen(repetition_penalty=2.5) == repeated.argmax() == 4
    assert [chosen(presence_penalty=0.4), chosen(frequency_penalty=0.4), chosen(logit_bias=((2, 3.1),))] == [1, 3, 2]
    kept = MinPLogitsWarper(0.35)(None, LOGITS[None])[0].isfinite().nonzero().flatten().tolist()
    assert sample(LOGITS.expand(500, -1), SamplingParams(1.0, min_p=0.35), torch.arange(500)).unique().tolist() == kept


def test_sampling_needs_no_value_on_the_host():
    logits, seeds = torch.empty(4, 50, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
    assert sample(logits, SamplingParams(0.7, 5, 0.8), seeds).shape == (4,)


def test_a_banned_token_is_never_drawn():
    rows = [ScheduledRow(0, 0, (0,), SamplingParams(), banned_tokens=banned) for banned in ((), (1, len(LOGITS)))]
    assert [drawn.token for drawn in sample_batch(LOGITS.expand(2, -1), rows)] == [1, 3]


@pytest.mark.parametrize(("top_p", "kept"), [(0.3, {2}), (0.55, {0, 2}), (0.7, {0, 1, 2}), (0.9, {0, 1, 2, 3, 4})])
def test_top_p_keeps_the_first_of_equally_likely_tokens(top_p, kept):
    logits = torch.tensor([0.125, 0.125, 0.5, 0.125, 0.125]).log().expand(400, -1)
    assert set(sample(logits, SamplingParams(1.0, top_p=top_p), torch.arange(400)).tolist()) == kept
