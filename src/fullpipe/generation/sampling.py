"""The sampler. A sample depends only on the request, its seed and the position, and not on the rest of the batch."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate, count, islice, pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from fullpipe.costs.decoding import GPU_SAMPLED_LOGITS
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
    """Returns each row's sampled token and logprobs. `logits` holds those at each row's `logits_indices`, in order.

    All results come to the host in one transfer, which is the only sync.
    """
    spans = list(starmap(range, pairwise(accumulate((len(logits_indices(row)) for row in rows), initial=0))))
    sampled = {span[-1]: row for row, span in zip(rows, spans, strict=True) if row.sampling}  # by index in `logits`
    scored: dict[int, list[int]] = defaultdict(list)  # the indices that need logprobs, by how many top ones
    for row, span in zip(rows, spans, strict=True):
        if row.num_logprobs is not None:
            scored[min(row.num_logprobs, logits.shape[-1])] += span
    if not sampled and not any(scored.values()):
        return [SamplerOutput()] * len(rows)
    if len(sampled) == len(logits):
        tokens = _sample_tokens(logits, list(sampled.values()))
    else:
        targets = [token for row in rows for token in (*row.logprob_targets, *[0] * bool(row.sampling))]
        tokens = upload(targets, logits.device)
        if sampled:
            indices = upload(list(sampled), logits.device)
            tokens[indices] = _sample_tokens(logits[indices], list(sampled.values()))
    found, logprobs = _read_results(logits, tokens, scored)
    outputs = []
    for row, span in zip(rows, spans, strict=True):
        own = [] if row.num_logprobs is None else [logprobs[at] for at in span]
        of_token = own.pop() if own and row.sampling else None
        outputs.append(SamplerOutput(found[span[-1]] if row.sampling else None, of_token, tuple(own)))
    return outputs


def _sample_tokens(logits: Tensor, rows: Sequence[ScheduledRow]) -> Tensor:
    """Returns a token for each row. Rows with equal parameters are sampled together."""
    groups: dict[tuple[float, int, float, float], dict[int, int]] = defaultdict(dict)  # each row's seed, by its index
    for index, row in enumerate(rows):
        params = row.sampling
        assert params
        if params.temperature:
            shared = params.temperature, params.top_k, params.top_p, params.min_p
            groups[shared][index] = derive_seed(params.seed, row.prompt_hash, row.positions.stop)
    logits = _process_logits(logits, rows)
    tokens = logits.argmax(-1)
    for (temperature, top_k, top_p, min_p), group in groups.items():
        sampling = SamplingParams(temperature, top_k, top_p, min_p=min_p)
        for indices, seeds in upload([list(group), list(group.values())], logits.device).split(
            _rows_at_once(logits), 1
        ):
            tokens[indices] = sample(logits[indices], sampling, seeds)
    return tokens


def _rows_at_once(logits: Tensor) -> int:
    return -(-(_CPU_LOGITS if logits.is_cpu else GPU_SAMPLED_LOGITS) // logits.shape[-1])


def _process_logits(logits: Tensor, rows: Sequence[ScheduledRow]) -> Tensor:
    """Returns the logits after each row's logit bias, penalties, banned tokens and grammar mask, in that order."""
    width, device = logits.shape[-1], logits.device
    biases, factors, shifts = dict[int, float](), dict[int, float](), dict[int, float]()  # by index in the flat logits
    for start, row in zip(count(0, width), rows):
        params = row.sampling
        assert params
        if not (params.logit_bias or params.has_penalties or row.banned_tokens):
            continue
        biases.update((start + token, bias) for token, bias in params.logit_bias)
        if params.repetition_penalty != 1:
            factors.update((start + token, params.repetition_penalty) for token in {*row.prompt, *row.output})
        for token, repeats in Counter(row.output).items() if row.output else ():
            shifts[start + token] = -params.presence_penalty - params.frequency_penalty * repeats
        # A tokenizer may know more tokens than its model.
        shifts.update((start + token, -math.inf) for token in row.banned_tokens if token < width)
    masks = {index: row.grammar_mask for index, row in enumerate(rows) if row.grammar_mask is not None}
    if not (biases or factors or shifts or masks):
        return logits
    logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    flat = logits.view(-1)
    for changes, apply in ((biases, operator.add), (factors, _penalize_repetition), (shifts, operator.add)):
        if changes:
            indices = upload(torch.from_numpy(np.fromiter(changes, np.int64)), device)
            amounts = upload(torch.from_numpy(np.fromiter(changes.values(), np.float32)), device)
            flat[indices] = apply(flat[indices], amounts)
    for index, mask in masks.items():
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=width, bitorder="little")
        logits[index].masked_fill_(upload(torch.from_numpy(bits == 0), device), -torch.inf)
    return logits


def _penalize_repetition(logits: Tensor, penalties: Tensor) -> Tensor:
    return torch.where(logits < 0, logits * penalties, logits / penalties)


def _read_results(
    logits: Tensor, tokens: Tensor, scored: dict[int, list[int]]
) -> tuple[list[int], dict[int, TokenLogprobs]]:
    """Returns `tokens`, and at each scored index the logprobs of its token and of the likeliest ones."""
    parts = []  # each has a row for each index: its token's logprob, the top ids, and their logprobs
    for num_top, indices in scored.items():
        for part in upload(indices, logits.device).split(_rows_at_once(logits)) if indices else ():
            logprobs = logits[part].float().log_softmax(-1).nan_to_num_(_IMPOSSIBLE, neginf=_IMPOSSIBLE)
            top = logprobs.topk(num_top)
            parts.append(torch.cat([logprobs.gather(1, tokens[part, None]), top.indices.double(), top.values], 1))
    if not parts:
        return tokens.tolist(), {}
    numbers = iter(torch.cat([tokens.double(), *(part.double().flatten() for part in parts)]).tolist())
    found, results = list(map(int, islice(numbers, len(tokens)))), {}
    for num_top, indices in scored.items():
        for index in indices:
            chosen, *top_ids = islice(numbers, 1 + num_top)
            results[index] = TokenLogprobs(chosen, tuple(zip(map(int, top_ids), islice(numbers, num_top), strict=True)))
    return found, results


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
