"""The messages between the API server and the engine on rank 0.

    clients <-> API server (HTTP, tokenizer) <-> rank 0 <-> the other ranks

The API server is a process of its own, so that it outlives any rank's death long enough to tell the clients, and so
that parsing and tokenizing never take rank 0's GIL. It sends `SubmitMessage`, `MasksMessage` and `CancelMessage`, and
receives the others.
"""

from collections.abc import Mapping
from typing import NamedTuple

from fullpipe.generation.requests import Request, TokenOutput
from fullpipe.generation.scheduler import SchedulerStats
from fullpipe.serving.options import ServeOptions


class StartMessage(NamedTuple):
    """The first message to the API server, which it gets while the model loads."""

    options: ServeOptions
    tokenizer_source: str


class EngineInfo(NamedTuple):
    """The facts about the model and the KV cache, which tell the API server that the engine is ready."""

    max_model_len: int  # a prompt and its answer together, in tokens
    cache_tokens: int
    stop_tokens: frozenset[int]
    vocab_size: int
    model_type: str
    generation_defaults: Mapping[str, float] = {}


class SubmitMessage(NamedTuple):
    requests: list[Request]  # which the API server has checked


class MasksMessage(NamedTuple):
    masks: dict[int, bytes]  # for the next token of requests that follow a grammar, by their ids


class CancelMessage(NamedTuple):
    request_ids: set[int]


class OutputMessage(NamedTuple):
    """The new tokens of one batch, with the scheduler's statistics."""

    tokens: list[TokenOutput]
    stats: SchedulerStats
    step_seconds: float = 0.0


class StopMessage(NamedTuple):
    """Tells the API server to let its open requests finish, and then to close the connection."""
