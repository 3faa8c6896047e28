"""OpenAI's requests."""

import json
import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError

from fullpipe.errors import FullpipeError
from fullpipe.generation.requests import Sampling
from fullpipe.serving.http.errors import ApiError
from fullpipe.serving.http.tools import Format, Strict, Tool, schema_of_calls
from fullpipe.serving.prompts import Messages, as_messages, as_text

Content = str | Messages | tuple[int, ...]

_MOST_STOPS, _LONGEST_STOP = 16, 256
_LABELS = ("metadata", "safety_identifier", "prompt_cache_key")  # these never change an answer
_OF_A_MESSAGE = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
# Options that are not supported, and the values at which they ask for nothing.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "store": (False,),
    # Each of these is supported by one of the two routes.
    "echo": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
}
_MOST_LISTED = 20  # of the likeliest tokens
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Listed = Annotated[int, Field(ge=0, le=_MOST_LISTED)]


class _StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Annotated[bool, Field(le=False)] | None = None


class Parsed(Strict):
    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            fields = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}.", code="invalid_json") from None
        if not isinstance(fields, dict):
            raise ApiError(400, f"the body must be a JSON object, not {fields!r:.60}.", code="invalid_json")
        given = {name: value for name, value in fields.items() if value is not None}
        given = {name: value for name, value in given.items() if name in cls.model_fields or _matters(name, value)}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _invalid(error) from None


class Body(Parsed):
    chat: ClassVar[bool]
    param: ClassVar[str]  # the field that holds what is to be answered

    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] = Field(default_factory=lambda: secrets.randbits(62))
    stop: Any = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Annotated[int, Field(ge=1, le=128)] = 1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=1024),
    ] = Field(default_factory=dict)
    response_format: Format = Format(type="text")
    ignore_eos: bool = False
    return_token_ids: bool = False
    user: str | None = None
    skip_special_tokens: bool = True

    @property
    def regex(self) -> str | None:
        return None

    @property
    def echoes(self) -> bool:
        return False

    def listed(self) -> int | None:
        """How many of the likeliest tokens to give with each. None wants no log-probabilities."""
        raise NotImplementedError

    def variables(self) -> dict[str, Any]:
        """For the chat template."""
        return {}

    def wanted_schema(self) -> dict[str, Any] | None:
        return self.response_format.wanted()

    def contents(self) -> list[Content]:
        raise NotImplementedError

    def limit(self) -> int | None:
        return self.max_tokens

    def sampling(self, index: int) -> Sampling:
        seed = (self.seed + index) % (1 << 63)
        spread = (self.temperature, self.top_k, self.top_p) if self.top_p else (0.0, 0, 1.0)
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty
        bias = {int(token): value for token, value in self.logit_bias.items()}
        return Sampling(*spread, seed, self.min_p, *penalties, tuple(bias.items()))

    def stops(self) -> list[str]:
        stops = [] if self.stop is None else self.stop if isinstance(self.stop, list) else [self.stop]
        if len(stops) > _MOST_STOPS or not all(isinstance(s, str) and 0 < len(s) <= _LONGEST_STOP for s in stops):
            wanted = f"up to {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters"
            raise ApiError(400, f"stop is {self.stop!r:.60}; give {wanted}.", "stop", "invalid_value")
        return stops


class CompletionBody(Body):
    chat, param = False, "prompt"

    prompt: Any
    echo: bool = False
    logprobs: _Listed | Literal[False] = False

    @property
    def echoes(self) -> bool:
        return self.echo

    def listed(self) -> int | None:
        return None if self.logprobs is False else self.logprobs

    def contents(self) -> list[Content]:
        several = isinstance(self.prompt, list) and self.prompt and not _is_tokens(self.prompt)
        prompts = self.prompt if several else [self.prompt]
        return [tuple(prompt) if _is_tokens(prompt) else as_text(prompt, "prompt") for prompt in prompts]


class ChatBody(Body):
    chat, param = True, "messages"

    messages: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _Listed = 0
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    separate_reasoning: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def contents(self) -> list[Content]:
        return [_chat(self.messages)]

    def limit(self) -> int | None:
        return min((one for one in (self.max_tokens, self.max_completion_tokens) if one is not None), default=None)

    def listed(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true.", "top_logprobs", "invalid_value")
        return self.top_logprobs if self.logprobs else None

    def variables(self) -> dict[str, Any]:
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice != "none"]
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return effort | self.chat_template_kwargs | ({"tools": tools} if tools else {})

    def wanted_schema(self) -> dict[str, Any] | None:
        of_answer = super().wanted_schema()
        chosen = self.tool_choice if isinstance(self.tool_choice, Tool) else None
        return schema_of_calls(self.tools, chosen, self.parallel_tool_calls) if self.must_call else of_answer


class TokenizeBody(Parsed):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    tools: list[Tool] = Field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def content(self) -> str | Messages:
        if (self.prompt is None) == (self.messages is None) or (self.messages and self.add_special_tokens):
            raise FullpipeError("give either prompt or messages, and add_special_tokens only with a prompt.")
        return _chat(self.messages or []) if self.prompt is None else self.prompt.encode(errors="replace").decode()


class DetokenizeBody(Parsed):
    tokens: list[Annotated[int, Field(ge=0, lt=1 << 31)]]


def _matters(name: str, value: object) -> bool:
    if name not in _HARMLESS:
        return name not in _LABELS
    if any(type(value) is type(harmless) and value == harmless for harmless in _HARMLESS[name]):
        return False
    advice = f"leave it out, or set it to {json.dumps(_HARMLESS[name][0])}"
    raise ApiError(400, f"{name}={value!r:.60} is not supported; {advice}.", name, "unsupported_value")


def _invalid(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False)[0]
    name = ".".join(str(part) for part in first["loc"] if "[" not in str(part) and part != "constrained-int")[:100]
    if first["type"] == "extra_forbidden":
        return ApiError(400, f"the option {name} is unknown or not supported; leave it out.", name, "unknown_parameter")
    if first["type"] == "missing":
        return ApiError(400, f"{name} is missing.", name, "missing_required_parameter")
    return ApiError(400, f"{name} is {first['input']!r:.60}. {first['msg']}.", name, "invalid_value")


def _is_tokens(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def _chat(messages: list[dict[str, Any]]) -> Messages:
    return [_plain(message) for message in as_messages(messages, "messages")]


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """Clients send earlier answers back whole, with their empty fields."""
    others = [name for name, value in message.items() if value and name not in _OF_A_MESSAGE]
    if others or message["role"] not in ("system", "developer", "user", "assistant", "tool"):
        what = f"{others[0]:.60}" if others else f"the role {message['role']}"
        advice = "send text from system, user, assistant and tool"
        raise ApiError(400, f"messages with {what} are not supported; {advice}.", "messages", "unsupported_value")
    role = "system" if message["role"] == "developer" else message["role"]
    return {"content": ""} | {name: message[name] for name in _OF_A_MESSAGE if message.get(name)} | {"role": role}
