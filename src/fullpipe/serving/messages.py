"""The messages between the API server and the engine on rank 0.

    clients <-> API server (HTTP, tokenizer) <-> rank 0 <-> the other ranks

The API server is a process of its own, so that it outlives any rank's death long enough to tell the clients, and so
that parsing and tokenizing never take rank 0's GIL. It sends `RequestUpdates`, with requests that it has checked. It
receives its options and its tokenizer's source while the model loads, and then the messages below.
"""

from collections.abc import Mapping
from typing import NamedTuple

from fullpipe.generation.requests import TokenOutput
from fullpipe.generation.scheduler import SchedulerStats


class EngineInfo(NamedTuple):
    """The facts about the model and the KV cache, which tell the API server that the engine is ready."""

    max_model_len: int  # a prompt and its answer together, in tokens
    cache_tokens: int
    stop_tokens: frozenset[int]
    vocab_size: int
    model_type: str
    generation_defaults: Mapping[str, float] = {}


class OutputMessage(NamedTuple):
    tokens: list[TokenOutput]
    stats: SchedulerStats
    step_seconds: float = 0.0


class StopMessage(NamedTuple):
    """Tells the API server to let its open requests finish, and then to close the connection."""
