"""What the leader tells the other ranks, and what the last stage tells it. Imports no torch."""

from typing import NamedTuple

from fullpipe.generation.requests import Sampling, Score

PAGE = 16  # tokens
FREED = -1  # in a table, a page that has left its window
CHUNK = 256  # the most tokens that a turn prefills on a CPU, and the most of scored prompts anywhere
GPU_CHUNK = 2048  # past a context of this length it shrinks towards CHUNK, which bounds attention's memory
MOST_PREFILLS = 64  # rows that prefill in a turn
MOST_ROWS = 128  # that decode in a turn, which bounds its logits
GATHERED_TOKENS = 32768  # rows attend together while their padded keys are no more than this, which bounds the memory


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Needs(NamedTuple):
    """What a model keeps for a request."""

    windows: tuple[int | None, ...] = (None,)  # for each kind of attention layer, which has pages of its own
    recurrent: bool = False  # whether it has a state, which takes one slot
    whole_prompts: bool = False  # whether that state can only go on by single tokens


class Row(NamedTuple):
    key: int  # unlike a request's id, never used again
    cached: int  # how many of its tokens earlier turns have read
    tokens: tuple[int, ...]
    sampling: Sampling | None  # None while more of the prompt is to come
    salt: int = 0  # tells the draws of different prompts apart
    pages: tuple[tuple[int, ...], ...] = ()  # a table for each kind
    slot: int = 0
    prompt: tuple[int, ...] = ()  # if a penalty needs it, as with the next
    answer: tuple[int, ...] = ()
    allowed: bytes | None = None  # a bit for each token, lowest first
    top: int | None = None  # how many of the likeliest tokens a score lists. None wants no scores.
    targets: tuple[int, ...] = ()  # the prompt's tokens that follow the row's first ones, if they are to be scored
    banned: tuple[int, ...] = ()  # tokens that must not be drawn


class Turn(NamedTuple):
    """One trip through the stages. A row may read pages that an earlier row writes."""

    rows: tuple[Row, ...]
    pages: tuple[int, ...]  # how many of each kind have ever been used


class Drawn(NamedTuple):
    """For one row."""

    token: int | None = None
    score: Score | None = None
    of_targets: tuple[Score, ...] = ()
