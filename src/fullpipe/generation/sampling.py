"""The sampler. A sample depends only on the request, its seed and the position, and not on the rest of the batch."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fullpipe.generation.requests import SamplingParams, TokenLogprobs
from fullpipe.generation.scheduled_batch import SamplerOutput, ScheduledRow
from fullpipe.models.devices import upload
from fullpipe.models.randomness import derive_seed

_IMPOSSIBLE = -9999.0  # OpenAI's logprob for an impossible token, since JSON has no infinity
_CPU_LOGITS = 1 << 17  # that a CPU samples from at once, so that they stay in its cache
_FLOAT = torch.finfo(torch.float32)
# SplitMix64 (Steele et al., 2014), with its constants as signed numbers: a stride, then shifts and multipliers.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def logits_indices(row: ScheduledRow) -> range:
    """Returns the indices of the row's tokens whose logits are needed, to sample from or for prompt logprobs."""
    length = len(row.tokens)
    return range(0 if row.logprob_targets else length - 1, length if row.sampling else len(row.logprob_targets))


def sample_batch(logits: Tensor, rows: Sequence[ScheduledRow]) -> list[SamplerOutput]:
    """Returns each row's sampled token and logprobs. `logits` holds those at each row's `logits_indices`, in order."""
    ends = list(accumulate(len(logits_indices(row)) for row in rows))
    sampled = {index: row for index, row in enumerate(rows) if row.sampling}
    tokens = _sample_tokens(logits[[ends[index] - 1 for index in sampled]], list(sampled.values())) if sampled else []
    token_of_row = dict(zip(sampled, tokens, strict=True))
    outputs = []
    for index, (row, end) in enumerate(zip(rows, ends, strict=True)):
        token, logprobs = token_of_row.get(index), list[TokenLogprobs]()
        targets = [*row.logprob_targets, *([] if token is None else [token])]
        if row.num_logprobs is not None and targets:
            logprobs = _compute_logprobs(logits[end - len(targets) : end], targets, row.num_logprobs)
        of_token = logprobs.pop() if logprobs and token is not None else None
        outputs.append(SamplerOutput(token, of_token, tuple(logprobs)))
    return outputs


def _sample_tokens(logits: Tensor, rows: Sequence[ScheduledRow]) -> list[int]:
    """Returns a token for each row, and may overwrite `logits`. Rows with equal parameters are sampled together."""
    groups: dict[SamplingParams, dict[int, int]] = defaultdict(dict)  # each row's seed, by its index
    logits = logits.float()
    for index, row in enumerate(rows):
        params = row.sampling
        assert params
        _apply_logits_processors(logits[index], row, params)
        if params.temperature:
            shared = SamplingParams(params.temperature, params.top_k, params.top_p, min_p=params.min_p)
            groups[shared][index] = derive_seed(params.seed, row.prompt_hash, row.positions.stop)
    tokens = logits.argmax(-1)
    at_once = -(-_CPU_LOGITS // logits.shape[-1]) if logits.device.type == "cpu" else len(rows)
    for sampling, group in groups.items():
        for indices, seeds in upload([list(group), list(group.values())], logits.device).split(at_once, 1):
            tokens[indices] = sample(logits[indices], sampling, seeds)
    found: list[int] = tokens.tolist()  # the only device-to-host sync
    return found


def _apply_logits_processors(logits: Tensor, row: ScheduledRow, sampling: SamplingParams) -> None:
    """Applies one row's logit bias, penalties, banned tokens and grammar mask to its logits, in place."""
    if sampling.logit_bias:
        tokens, biases = zip(*sampling.logit_bias, strict=True)
        logits[list(tokens)] += logits.new_tensor(biases)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = list({*row.prompt, *row.output})
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    if counts := Counter(row.output):
        repeats = logits.new_tensor(list(counts.values()))
        logits[list(counts)] -= sampling.presence_penalty + sampling.frequency_penalty * repeats
    banned = [token for token in row.banned_tokens if token < len(logits)]  # a tokenizer may know more than its model
    if banned:
        logits[banned] = -torch.inf
    if row.grammar_mask is not None:
        bits = np.unpackbits(np.frombuffer(row.grammar_mask, np.uint8), count=len(logits), bitorder="little")
        logits.masked_fill_(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)


def _compute_logprobs(logits: Tensor, tokens: list[int], num_top: int) -> list[TokenLogprobs]:
    """Returns, for each row of `logits`, the logprob of its entry in `tokens` and of the `num_top` likeliest tokens."""
    logprobs = logits.float().log_softmax(-1).nan_to_num(_IMPOSSIBLE, neginf=_IMPOSSIBLE)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(num_top, logits.shape[-1])))
    return [TokenLogprobs(chosen[row], tuple(zip(ids[row], values[row], strict=True))) for row in range(len(tokens))]


def sample(logits: Tensor, sampling: SamplingParams, seeds: Tensor) -> Tensor:
    """Samples a token from each row of `logits` with that row's seed, after temperature, top-k, top-p and min-p."""
    temperature = min(max(sampling.temperature, _FLOAT.tiny), 1 / _FLOAT.tiny)
    scores = (logits.float() - logits.amax(-1, keepdim=True)).div_(temperature)
    if 0 < sampling.top_k < scores.shape[-1]:
        scores.masked_fill_(scores < scores.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        scores.masked_fill_(_outside_nucleus(scores.softmax(-1), max(sampling.top_p, _FLOAT.tiny)), -torch.inf)
    if sampling.min_p:  # the best score is 0
        scores.masked_fill_(scores < math.log(sampling.min_p), -torch.inf)
    # Gumbel noise for each token: rounding then changes a sample only when the best two all but tie.
    return scores.sub_(exponential_noise(seeds, scores.shape[-1]).log_()).argmax(-1)


def _outside_nucleus(probs: Tensor, top_p: float) -> Tensor:
    """Returns a mask of the tokens that top-p drops. Of equally likely tokens, the lowest ids are kept."""
    if probs.device.type != "cpu":
        ranked, order = probs.sort(descending=True, stable=True)
        beyond = ranked.cumsum(-1).sub_(ranked) >= top_p
        return beyond.scatter(-1, order, beyond)
    # numpy sorts bare values with vector instructions, many times as fast as torch sorts them with their indices.
    ranked = torch.from_numpy(np.sort(probs.numpy())).flip(-1)
    kept = (ranked.cumsum(-1).sub_(ranked) >= top_p).logical_not_().sum(-1, keepdim=True)
    least = ranked.gather(-1, kept - 1)
    ties, ties_kept = probs == least, kept - (probs > least).sum(-1, keepdim=True)
    return (probs < least) | (ties & (ties.cumsum(-1) > ties_kept))


def exponential_noise(seeds: Tensor, size: int) -> Tensor:
    """Returns `size` Exp(1) variates for each seed, hashed from the seed and the index so that rows are independent."""
    bits = seeds[:, None] + torch.arange(1, size + 1, device=seeds.device) * _STRIDE
    for shift, multiplier in _ROUNDS:
        bits ^= (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # the mask drops the copies of the sign
        bits *= multiplier
    # The smallest numbers win, and near 0 a float32 keeps all its digits.
    uniform = bits.float().abs_().mul_(2.0**-63).clamp_(2.0**-64, 1 - _FLOAT.eps)
    return uniform.neg_().log1p_().neg_()
