"""The batches that the scheduler sends to all ranks, and the outputs that the last stage returns. Imports no torch."""

from typing import NamedTuple

from fullpipe.generation.requests import SamplingParams, TokenLogprobs

BLOCK_SIZE = 16  # tokens in a block of the KV cache
FREED = -1  # stands in a block table for a block that has left the sliding window
MAX_GATHERED_TOKENS = 32768  # padded keys that one attention call gathers, which bounds its memory


def blocks_for(tokens: int) -> int:
    """Returns the number of KV blocks that so many tokens take."""
    return -(-tokens // BLOCK_SIZE)


class KVCacheSpec(NamedTuple):
    """What a model caches for a request. Layers with equal windows form a cache group, with its own block pool."""

    windows: tuple[int | None, ...] = (None,)  # each cache group's sliding window; None is full attention
    recurrent: bool = False  # whether the model has a recurrent state, which takes one slot
    unchunked_prefill: bool = False  # whether that state can only be continued by single tokens
    paged: bool = False  # whether kernels read the blocks in place, so that a step's memory does not grow with context

    @property
    def spare_blocks(self) -> int:
        """The blocks at the end of each pool that no request gets, for the rows that pad a CUDA graph's batch."""
        return int(self.paged)


class ScheduledRow(NamedTuple):
    """One request's part of a batch: a chunk of its prompt to prefill, or one token to decode."""

    key: int  # identifies the request. Unlike a request's id, it is never reused.
    num_computed_tokens: int  # by earlier batches
    tokens: tuple[int, ...]
    sampling: SamplingParams | None = None  # None for a chunk that does not end the prompt
    prompt_hash: int = 0  # gives different prompts different random numbers under one seed
    block_tables: tuple[tuple[int, ...], ...] = ()  # one for each cache group
    slot: int = 0  # of the recurrent state
    prompt: tuple[int, ...] = ()  # only if a penalty needs it
    output: tuple[int, ...] = ()  # the tokens generated so far, only if a penalty needs them
    grammar_mask: bytes | None = None  # a bit for each allowed token, lowest first
    num_logprobs: int | None = None  # how many top logprobs to list. None asks for no logprobs.
    logprob_targets: tuple[int, ...] = ()  # for prompt logprobs: the prompt token that follows each of `tokens`
    banned_tokens: tuple[int, ...] = ()

    @property
    def positions(self) -> range:
        return range(self.num_computed_tokens, self.num_computed_tokens + len(self.tokens))


class ScheduledBatch(NamedTuple):
    """The rows of one forward pass through all stages. A row may read blocks that an earlier row writes."""

    rows: tuple[ScheduledRow, ...]
    num_blocks: tuple[int, ...]  # for each cache group, how many blocks its pools must hold


class SamplerOutput(NamedTuple):
    """The sampled token and the logprobs of one row. `token` is None for a chunk that does not end the prompt."""

    token: int | None = None
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
