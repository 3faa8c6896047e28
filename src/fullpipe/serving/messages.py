"""What rank 0 and the HTTP process say to each other.

    clients <-> front (HTTP, tokenizer) <-> back (rank 0's source) <-> the other ranks

The front is a process of its own, so that it outlives any rank's death long enough to tell the clients, and so that
parsing and tokenising never take rank 0's interpreter lock. Up go `SubmitMessage`, `MasksMessage` and `CancelMessage`, and the
rest go down.
"""

from collections.abc import Mapping
from typing import NamedTuple

from fullpipe.generation.requests import Request, TokenOutput
from fullpipe.generation.scheduler import SchedulerStats
from fullpipe.serving.options import ServeOptions


class StartMessage(NamedTuple):
    options: ServeOptions
    tokenizer_home: str


class EngineInfo(NamedTuple):
    max_model_len: int  # a prompt and its answer together, in tokens
    cache_tokens: int
    stop_tokens: frozenset[int]
    vocab_size: int
    model_type: str
    generation_defaults: Mapping[str, float] = {}


class SubmitMessage(NamedTuple):
    requests: list[Request]  # which the front has checked


class MasksMessage(NamedTuple):
    masks: dict[int, bytes]  # for the next token of requests that follow a grammar, by their ids


class CancelMessage(NamedTuple):
    request_ids: set[int]


class OutputMessage(NamedTuple):
    tokens: list[TokenOutput]
    stats: SchedulerStats
    step_seconds: float = 0.0


class StopMessage(NamedTuple):
    """The front lets its open requests end, then hangs up."""
