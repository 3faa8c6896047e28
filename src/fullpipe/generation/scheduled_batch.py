"""What the leader tells the other ranks, and what the last stage tells it. Imports no torch."""

from typing import NamedTuple

from fullpipe.generation.requests import SamplingParams, TokenLogprobs

BLOCK_SIZE = 16  # tokens
FREED = -1  # in a table, a page that has left its window
CPU_CHUNK_SIZE = 256  # the most tokens that a turn prefills on a CPU, and the most of scored prompts anywhere
GPU_CHUNK_SIZE = 2048  # past a context of this length it shrinks towards CHUNK, which bounds attention's memory
MAX_PREFILL_ROWS = 64  # rows that prefill in a turn
MAX_DECODE_ROWS = 128  # that decode in a turn, which bounds its logits
MAX_GATHERED_TOKENS = (
    32768  # rows attend together while their padded keys are no more than this, which bounds the memory
)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class KVCacheSpec(NamedTuple):
    """What a model keeps for a request."""

    windows: tuple[int | None, ...] = (None,)  # for each kind of attention layer, which has pages of its own
    recurrent: bool = False  # whether it has a state, which takes one slot
    unchunked_prefill: bool = False  # whether that state can only go on by single tokens


class ScheduledRow(NamedTuple):
    key: int  # unlike a request's id, never used again
    num_computed_tokens: int  # how many of its tokens earlier turns have read
    tokens: tuple[int, ...]
    sampling: SamplingParams | None  # None while more of the prompt is to come
    prompt_hash: int = 0  # tells the draws of different prompts apart
    block_tables: tuple[tuple[int, ...], ...] = ()  # a table for each kind
    slot: int = 0
    prompt: tuple[int, ...] = ()  # if a penalty needs it, as with the next
    output: tuple[int, ...] = ()
    grammar_mask: bytes | None = None  # a bit for each token, lowest first
    num_logprobs: int | None = None  # how many of the likeliest tokens a score lists. None wants no scores.
    logprob_targets: tuple[
        int, ...
    ] = ()  # the prompt's tokens that follow the row's first ones, if they are to be scored
    banned_tokens: tuple[int, ...] = ()  # tokens that must not be drawn


class ScheduledBatch(NamedTuple):
    """One trip through the stages. A row may read pages that an earlier row writes."""

    rows: tuple[ScheduledRow, ...]
    num_blocks: tuple[int, ...]  # how many of each kind have ever been used


class SamplerOutput(NamedTuple):
    """For one row."""

    token: int | None = None
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
