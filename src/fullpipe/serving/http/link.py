"""What rank 0 and the HTTP process say to each other.

    clients <-> front (HTTP, tokenizer) <-> back (rank 0's source) <-> the other ranks

The front is a process of its own, so that it outlives any rank's death long enough to tell the clients, and so that
parsing and tokenising never take rank 0's interpreter lock. Up go `Submit`, `Masks` and `Cancel`, and the
rest go down.
"""

from collections.abc import Mapping
from typing import NamedTuple

from fullpipe.generation.requests import Request, Token
from fullpipe.generation.scheduler import Load
from fullpipe.serving.options import ServeOptions


class Start(NamedTuple):
    options: ServeOptions
    tokenizer_home: str


class Ready(NamedTuple):
    longest: int  # a prompt and its answer together, in tokens
    cache_tokens: int
    stop_tokens: frozenset[int]
    vocabulary: int
    model_type: str
    generation_defaults: Mapping[str, float] = {}


class Submit(NamedTuple):
    requests: list[Request]  # which the front has checked


class Masks(NamedTuple):
    masks: dict[int, bytes]  # for the next token of requests that follow a grammar, by their ids


class Cancel(NamedTuple):
    requests: set[int]


class Progress(NamedTuple):
    tokens: list[Token]
    load: Load
    step_seconds: float = 0.0


class Stop(NamedTuple):
    """The front lets its open requests end, then hangs up."""
