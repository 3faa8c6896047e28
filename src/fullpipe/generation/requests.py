"""The engine's requests and outputs. Imports no torch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from operator import index
from typing import Any, Literal, NamedTuple, Protocol

from fullpipe.errors import FullpipeError, check_count
from fullpipe.generation.fairness import Client

NO_TOKEN = -1  # ends a request that asked for none


@dataclass(frozen=True)
class SamplingParams:
    """A request's sampling options. Bias and penalties apply first, then temperature, top-k, top-p and min-p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # these two count the output's tokens, as OpenAI's do
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this counts the prompt's tokens too, as transformers' does
    logit_bias: tuple[tuple[int, float], ...] = ()

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def __post_init__(self) -> None:
        if not _is_number(self.temperature) or not 0 <= self.temperature < math.inf:
            raise FullpipeError(f"temperature={self.temperature!r} must be a number, 0 or more; 0 is greedy.")
        if type(self.top_k) is not int or self.top_k < 0:
            raise FullpipeError(f"top_k={self.top_k!r} must be a whole number, 0 or more; 0 keeps all tokens.")
        if not _is_number(self.top_p) or not 0 < self.top_p <= 1:
            raise FullpipeError(f"top_p={self.top_p!r} must be above 0 and at most 1; 1 keeps all tokens.")
        if type(self.seed) is not int:
            raise FullpipeError(f"seed={self.seed!r} must be a whole number.")


@dataclass(frozen=True)
class Request:
    """One sequence to generate: its prompt's token ids, and how to sample and stop."""

    id: int
    prompt: tuple[int, ...]
    max_new_tokens: int
    sampling: SamplingParams
    stop_tokens: frozenset[int]
    group: int = 0  # shared by the requests of one HTTP request. A client's groups take turns.
    num_logprobs: int | None = None  # how many top logprobs to list with each token. None asks for no logprobs.
    prompt_logprobs: bool = False  # if set, `max_new_tokens` may be 0
    min_tokens: int = 0  # no stop token is sampled until the output has this many
    client: Client = ()
    # A bit for each token that may come first, lowest first. Each later token then waits for a mask from the source.
    grammar_mask: bytes | None = None

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_new_tokens

    def check(self, vocab_size: int, max_positions: int | None, cache_tokens: int) -> None:
        """Raises FullpipeError if the request is empty, too long, or has token ids outside the vocabulary."""
        prompt, new = self.prompt, self.max_new_tokens
        if not prompt:
            raise FullpipeError("the prompt is empty; give at least one token.")
        if not (self.prompt_logprobs and new == 0):
            check_count("max_new_tokens", new)
        size = f"a prompt of {len(prompt)} tokens and up to {new} new ones come to {self.max_length}"
        if max_positions is not None and self.max_length > max_positions:
            raise FullpipeError(
                f"{size}, but the model has {max_positions} positions; shorten the prompt or ask for fewer tokens."
            )
        if self.max_length > cache_tokens:
            raise FullpipeError(
                f"{size}, but the cache holds {cache_tokens}; "
                "shorten the prompt, ask for fewer tokens or raise cache_tokens."
            )
        for token, _ in self.sampling.logit_bias:
            if not 0 <= token < vocab_size:
                raise FullpipeError(f"logit_bias has the token id {token}; the model knows 0 to {vocab_size - 1}.")
        for token in prompt:
            if type(token) is not int or not 0 <= token < vocab_size:
                raise FullpipeError(
                    f"the prompt holds the token id {token!r}, but the model knows 0 to {vocab_size - 1}; "
                    "use the model's own tokenizer."
                )


class TokenLogprobs(NamedTuple):
    """A token's logprob under the model's raw logits, before any bias, penalty, grammar or temperature."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, each with its logprob


class TokenOutput(NamedTuple):
    request_id: int
    token: int
    finish_reason: Literal["stop", "length"] | None
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()  # only with the first token; from the prompt's second token on


class RequestUpdates(NamedTuple):
    """What a request source has for the engine since the last poll."""

    requests: Sequence[Request] = ()
    cancelled: Sequence[int] = ()  # ids; those of requests that have ended are ignored
    closed: bool = False  # no more requests will come, though cancellations may
    masks: Sequence[tuple[int, bytes]] = ()  # pairs of a request's id and the mask for its next token


class RequestSource(Protocol):
    """The engine's supplier of requests and receiver of tokens. Only the engine's thread calls it."""

    def poll(self, block: bool) -> RequestUpdates:
        """Returns what is new since the last call. With `block` the engine is idle, and this may wait a few seconds."""

    def emit(self, outputs: list[TokenOutput]) -> None:
        """Receives the next token of some requests. A request gets none once `poll` has cancelled it."""


def as_token_ids(name: str, values: Iterable[Any]) -> tuple[int, ...]:
    """Returns a list, array or tensor as a tuple of ints. Raises FullpipeError about the argument `name` otherwise."""
    try:
        return tuple(map(index, values))
    except TypeError:
        raise FullpipeError(
            f"{name} must be a list of token ids, such as tokenizer(text).input_ids, but is {values!r:.60}."
        ) from None


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
