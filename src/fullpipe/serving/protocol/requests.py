"""The request bodies of OpenAI's protocol, with the options that vLLM adds to it."""

import json
import re
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError, model_validator

from fullpipe.errors import FullpipeError
from fullpipe.generation.requests import SamplingParams
from fullpipe.generation.text_stream import TextOptions
from fullpipe.serving.chat.history import read_history
from fullpipe.serving.chat.rendering import ReasoningEffort
from fullpipe.serving.prompts import Messages, as_text
from fullpipe.serving.protocol.errors import ApiError
from fullpipe.serving.protocol.unsupported import is_ignorable_option
from fullpipe.serving.tokenizing import PromptOptions

PromptContent = str | Messages | tuple[int, ...]

_MAX_STOPS, _MAX_STOP_LENGTH = 16, 256
_MAX_LOGPROBS = 20  # of the likeliest tokens
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_NumLogprobs = Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)]
_TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
_LogitBias = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]
_Messages = Annotated[list[dict[str, Any]], Field(max_length=1 << 14)]


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _Function(StrictModel):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(StrictModel):
    type: Literal["function"]
    function: _Function


class _Allowed(StrictModel):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedTools(StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _Schema(StrictModel):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool | None = None


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def required_schema(self) -> dict[str, Any] | None:
        """Returns the JSON schema that the answer must follow, or None for free text."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FullpipeError("response_format needs json_schema with the type json_schema, and with no other.")
        return self.json_schema.schema_ if self.json_schema else None if self.type == "text" else {"type": "object"}


class StructuredOutputs(StrictModel):
    """vLLM's `structured_outputs` field: a JSON schema, a regular expression or a list of choices."""

    json_: dict[str, Any] | Json[dict[str, Any]] | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Annotated[str, Field(min_length=1)] | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None


class _StreamOptions(StrictModel):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class RequestBody(StrictModel):
    model: str | None = None
    user: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """Returns the validated body from its raw JSON, or raises ApiError. Null and ignorable fields are dropped."""
        try:
            fields = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}.", code="invalid_json") from None
        if not isinstance(fields, dict):
            raise ApiError(400, f"the body must be a JSON object, not {fields!r:.60}.", code="invalid_json")
        given = {name: value for name, value in fields.items() if value is not None}
        if given.get("best_of") == given.get("n"):  # all that are sampled are returned
            given.pop("best_of", None)
        for name in [name for name in given if name not in cls.model_fields]:
            if is_ignorable_option(name, given[name]):
                del given[name]
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _validation_api_error(error) from None


class GenerationBody(RequestBody):
    """The fields that chat completions and completions have in common."""

    is_chat: ClassVar[bool]
    prompt_field: ClassVar[str]  # the field that holds what is to be answered

    max_tokens: Annotated[int, Field(ge=0)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] = Field(default_factory=lambda: secrets.randbits(62))
    n: Annotated[int, Field(ge=1, le=128)] = 1
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[_LogitBias, Field(max_length=1024)] = Field(default_factory=dict)

    stop: Any = None
    stop_token_ids: Annotated[list[_TokenId], Field(max_length=1024)] = Field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs(json=None)
    # These three are vLLM's older names for fields of structured_outputs.
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    service_tier: Literal["auto", "default", "flex", "scale", "priority", "fast"] | None = None

    @model_validator(mode="after")
    def _normalize_format(self) -> Self:
        """Moves a JSON schema to `response_format`, however it was given, and any other to `structured_outputs`."""
        older = {name: getattr(self, f"guided_{name}") for name in ("json", "regex", "choice")}
        given = [(name, value) for name, value in older.items() if value is not None]
        given += self.structured_outputs.model_dump(by_alias=True, exclude_defaults=True).items()
        if len(given) + (self.response_format.type != "text") > 1:
            message = "an answer can follow one format; give only one in response_format or structured_outputs."
            raise ApiError(400, message, "structured_outputs", "invalid_value")
        try:
            outputs = self.structured_outputs = StructuredOutputs.model_validate(dict(given))
            if outputs.json_ is not None:
                self.response_format = ResponseFormat(type="json_schema", json_schema=_Schema(schema=outputs.json_))
            elif outputs.json_object:
                self.response_format = ResponseFormat(type="json_object")
        except ValidationError as error:
            raise _validation_api_error(error, "structured_outputs") from None
        return self

    @property
    def regex(self) -> str | None:
        """The regular expression that the answer must match, in Rust's syntax, if there is one."""
        if (choices := self.structured_outputs.choice) is None:
            return self.structured_outputs.regex
        return "|".join(re.sub(r"\W", lambda found: f"\\x{{{ord(found[0]):x}}}", text) for text in choices)

    @property
    def echoes(self) -> bool:
        """Whether the response starts with the prompt."""
        return False

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """Returns a copy with the model's values for the sampling options that the request leaves out."""
        unset = type(self).model_fields.keys() - self.model_fields_set
        return self.model_copy(update={name: value for name, value in defaults.items() if name in unset})

    def num_logprobs(self) -> int | None:
        """Returns how many top logprobs to list with each token, or None if no logprobs are wanted."""
        raise NotImplementedError

    def prompt_options(self) -> PromptOptions:
        return PromptOptions(add_special_tokens=self.add_special_tokens)

    def prompts(self) -> list[PromptContent]:
        """Returns the request's validated prompts, each a text, a chat or token ids."""
        raise NotImplementedError

    def token_limit(self) -> int | None:
        """Returns the most tokens to generate, or None if the request does not say."""
        return self.max_tokens

    def sampling_params(self, index: int) -> SamplingParams:
        """Returns the sampling parameters of the choice with this index, which has a seed of its own."""
        return SamplingParams(
            temperature=self.temperature if self.top_p else 0.0,
            top_k=max(0, self.top_k),
            top_p=self.top_p or 1.0,
            seed=(self.seed + index) % (1 << 63),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=tuple({int(token): value for token, value in self.logit_bias.items()}.items()),
        )

    def text_options(self) -> TextOptions:
        stops = [] if self.stop is None else self.stop if isinstance(self.stop, list) else [self.stop]
        if len(stops) > _MAX_STOPS or not all(isinstance(s, str) and 0 < len(s) <= _MAX_STOP_LENGTH for s in stops):
            wanted = f"up to {_MAX_STOPS} strings of 1 to {_MAX_STOP_LENGTH} characters"
            raise ApiError(400, f"stop is {self.stop!r:.60}; give {wanted}.", "stop", "invalid_value")
        return TextOptions(stops, self.include_stop_str_in_output, self.min_tokens, self.skip_special_tokens)


class CompletionBody(GenerationBody):
    is_chat, prompt_field = False, "prompt"

    prompt: Any
    echo: bool = False
    logprobs: _NumLogprobs | Literal[False] = False

    @property
    def echoes(self) -> bool:
        return self.echo

    def num_logprobs(self) -> int | None:
        return None if self.logprobs is False else self.logprobs

    def prompts(self) -> list[PromptContent]:
        several = isinstance(self.prompt, list) and self.prompt and not _is_token_list(self.prompt)
        prompts = self.prompt if several else [self.prompt]
        return [tuple(prompt) if _is_token_list(prompt) else as_text(prompt, "prompt") for prompt in prompts]


class _ChatTemplateFields(RequestBody):
    """The fields that decide how messages become a prompt."""

    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: ReasoningEffort | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _keep_allowed_tools(self) -> Self:
        """Resolves a `tool_choice` of type `allowed_tools`: keeps only those tools, with its mode as the choice."""
        if isinstance(self.tool_choice, AllowedTools):
            allowed = self.tool_choice.allowed_tools
            names = {tool.function.name for tool in allowed.tools}
            self.tools = [tool for tool in self.tools if tool.function.name in names]
            self.tool_choice = allowed.mode
            if unknown := names - {tool.function.name for tool in self.tools}:
                message = f"tool_choice allows {min(unknown)!r:.60}, which is not among tools; list it there."
                raise ApiError(400, message, "tool_choice", "invalid_value")
        return self

    def template_variables(self) -> dict[str, Any]:
        """Returns the chat template's variables: tools, documents, reasoning effort and `chat_template_kwargs`."""
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice != "none"]
        fields = {name: getattr(self, name) for name in ("documents", "reasoning_effort", "verbosity")}
        given = {name: value for name, value in (fields | {"tools": tools}).items() if value}
        others = self.chat_template_kwargs.get("tools") or []
        if not isinstance(others, list) or not all(isinstance(tool, dict) for tool in others):
            message = f"chat_template_kwargs has tools={others!r:.60}; give a list of objects, in the field tools."
            raise ApiError(400, message, "chat_template_kwargs", "invalid_value")
        for name, value in given.items():
            if self.chat_template_kwargs.get(name, value) != value:
                message = f"{name} is also in chat_template_kwargs, with another value; give it once."
                raise ApiError(400, message, name, "invalid_value")
        return self._effort_variables() | self.chat_template_kwargs | given

    def prompt_options(self) -> PromptOptions:
        continues = self.continue_final_message
        if continues and self.add_generation_prompt:
            message = "continue_final_message leaves no room for a new turn; leave add_generation_prompt out."
            raise ApiError(400, message, "continue_final_message", "invalid_value")
        opens = not continues and self.add_generation_prompt is not False
        return PromptOptions(self.template_variables(), opens, continues, self.add_special_tokens)

    def _effort_variables(self) -> dict[str, Any]:
        """Returns `reasoning_effort` under the other names by which chat templates take it."""
        effort, switches = self.reasoning_effort, ("enable_thinking", "thinking")
        if effort is None:
            return {}
        levels = {
            "reasoning_strength": effort,
            "low_effort": effort in ("minimal", "low"),
            "medium_effort": effort in ("minimal", "low", "medium"),
        }
        switched = self.chat_template_kwargs.keys() & switches
        return levels if switched else levels | dict.fromkeys(switches, effort != "none")


class ChatBody(_ChatTemplateFields, GenerationBody):
    is_chat, prompt_field = True, "messages"

    messages: _Messages
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _NumLogprobs = 0
    parallel_tool_calls: bool = True
    separate_reasoning: bool | None = None
    include_reasoning: bool = True

    @property
    def forces_tool_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def prompts(self) -> list[PromptContent]:
        return [read_history(self.messages)]

    def token_limit(self) -> int | None:
        return min((cap for cap in (self.max_tokens, self.max_completion_tokens) if cap is not None), default=None)

    def num_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true.", "top_logprobs", "invalid_value")
        return self.top_logprobs if self.logprobs else None


class TokenizeBody(_ChatTemplateFields):
    prompt: str | None = None
    messages: _Messages | None = None
    return_token_strs: bool = False

    def content(self) -> str | Messages:
        """Returns the text or the chat to tokenize. Raises FullpipeError unless exactly one is given."""
        if (self.prompt is None) == (self.messages is None):
            raise FullpipeError("give either prompt or messages.")
        if self.prompt is None:
            return read_history(self.messages or [])
        return self.prompt.encode(errors="replace").decode()


class DetokenizeBody(RequestBody):
    tokens: Annotated[list[_TokenId], Field(max_length=1 << 18)]


def _validation_api_error(error: ValidationError, *within: str) -> ApiError:
    """Returns a 400 error for the first field that pydantic refused. `within` is the path to a nested model."""
    # Of a union's errors, the one that got furthest says most.
    errors = error.errors(include_url=False)
    first = max((item for item in errors if item["loc"][:1] == errors[0]["loc"][:1]), key=lambda item: len(item["loc"]))
    parts = [str(part) for part in (*within, *first["loc"])]
    # pydantic also lists the member of a union that it tried.
    members = ("constrained-int", "str", Tool.__name__, AllowedTools.__name__)
    name = ".".join(part for part in parts if "[" not in part and part not in members)[:100]
    if first["type"] == "extra_forbidden":
        return ApiError(400, f"the option {name} is unknown or not supported; leave it out.", name, "unknown_parameter")
    if first["type"] == "missing":
        return ApiError(400, f"{name} is missing.", name, "missing_required_parameter")
    return ApiError(400, f"{name} is {first['input']!r:.60}. {first['msg']}.", name, "invalid_value")


def _is_token_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)
