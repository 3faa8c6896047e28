"""Renders messages with the tokenizer's chat template, each value in the shape that the template reads."""

import inspect
import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from fullpipe.data.chat.loops import with_early_exits
from fullpipe.data.chat.messages import REASONING_FIELDS, Message, as_function, is_plain
from fullpipe.data.fields import maybe_parse_json
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models import compat

# The arguments of apply_chat_template that are not variables of the template.
_RESERVED = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_RESERVED -= {"tools", "documents"}
_DATE_CODES = [f"%{flag}{code}" for flag in ("", "-") for code in "aAbBcCdDefFgGhHIjmMpRSTuUVwWxXyY"]

PROBE_WORD = "zq7probe"
PROBE_QUESTION: Message = {"role": "user", "content": "Why?"}
_PROBE_OBJECT = {"key": PROBE_WORD}
_THINK, _END_THINK = "<think>", "</think>"
_HIDDEN_END_THINK = "<zq7/think>"


class TemplateError(FullpipeError):
    """The error for a chat that the template refuses or fails on."""


class ChatTemplate:
    """One of the tokenizer's chat templates: the one for chats with tools, or the one for chats without.

    `today` fixes the date that it prints. With `keep_reasoning`, the newest answer keeps its reasoning even under a
    template that strips it from every turn.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        tools: bool = False,
        today: datetime | None = None,
        keep_reasoning: bool = False,
    ) -> None:
        self._tokenizer, self._restores_reasoning = tokenizer, False
        self._probe_variables = {"tools": [as_function(_dummy_tool("probe"))]} if tools else {}
        try:
            self.source: str = tokenizer.get_chat_template(tools=[] if tools else None)
        except ValueError as error:
            raise TemplateError(summarize_error(error)) from None
        date_macro = _fixed_date_macro(today) if today and "strftime_now" in self.source else ""
        self._rewritten = date_macro + with_early_exits(self.source)
        self._probed: dict[str, str] = {}
        # Some templates read content only as a list of parts.
        self._needs_content_parts = False
        question = {"role": "user", "content": PROBE_WORD}
        if PROBE_WORD not in self.probe([question]):
            self._needs_content_parts = PROBE_WORD in self.probe([question | {"content": _as_parts(PROBE_WORD)}])
        self._restores_reasoning = keep_reasoning and self._strips_all_reasoning()

    def render(
        self, messages: list[Message], variables: Mapping[str, Any], prompt: bool = False, continues: bool = False
    ) -> str:
        """Returns the chat's text. `prompt` is `add_generation_prompt`, and `continues` is `continue_final_message`."""
        if reserved := sorted(_RESERVED & variables.keys()):
            raise TemplateError(f"chat_template_kwargs cannot set {reserved[0]}; remove it")
        if self._restores_reasoning and not prompt and messages and messages[-1]["role"] == "assistant":
            messages = [*messages[:-1], _with_hidden_tag(messages[-1])]
        if self._needs_content_parts:
            messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        try:
            text = self._apply(messages, variables, prompt, continues).replace(_HIDDEN_END_THINK, _END_THINK)
            return text if text.isascii() else text.encode().decode()  # a tool call may hold half of a character
        except Exception as error:  # a template may raise anything
            raise TemplateError(summarize_error(error)) from None

    def probe(self, messages: list[Message], prompt: bool = False, **variables: Any) -> str:
        """Returns the text of a made-up chat, cached, or "" if the template refuses it."""
        if (key := repr((messages, prompt, variables))) not in self._probed:
            try:
                self._probed[key] = self.render(messages, self._probe_variables | variables, prompt)
            except TemplateError:
                self._probed[key] = ""
        return self._probed[key]

    def adapt_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the template's variables, with bare tools wrapped as functions if the template needs that."""
        tools = variables.get("tools")
        bare = isinstance(tools, list) and all(isinstance(tool, dict) and "function" not in tool for tool in tools)
        if bare and PROBE_WORD not in self.probe([PROBE_QUESTION], tools=[_dummy_tool(PROBE_WORD)]):
            return {**variables, "tools": list(map(as_function, variables["tools"]))}
        return dict(variables)

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Returns the messages with each value reshaped that the template would lose, refuse or escape twice."""
        adapted = [dict(message) for message in messages]
        for message in adapted:
            given = _filled_reasoning_fields(message) if message["role"] == "assistant" else []
            if given and self._reasoning_fields and not set(given) & set(self._reasoning_fields):
                message[self._reasoning_fields[0]] = message.pop(given[0])
            if "tool_calls" in message:
                message["tool_calls"] = list(map(self._adapt_call, message["tool_calls"]))
            is_object = not isinstance(message["content"], str)
            if is_object and not _has_probe_json(self._probe_call(_PROBE_OBJECT, result=True)):
                message["content"] = _as_json(message["content"])
        # Some files spell out the token that the template starts with.
        bos, first = self._tokenizer.bos_token, adapted[0]["content"] if adapted else None
        if bos and isinstance(first, str) and first.startswith(bos) and self.probe([PROBE_QUESTION]).startswith(bos):
            adapted[0]["content"] = first.removeprefix(bos)
        return adapted

    def _apply(self, messages: list[Message], variables: Mapping[str, Any], prompt: bool, continues: bool) -> str:
        if messages and not (variables or continues) and all(map(is_plain, messages)) and self._render_plain:
            return self._render_plain(messages, prompt)
        text = self._tokenizer.apply_chat_template(
            messages,
            chat_template=self._rewritten,
            tokenize=False,
            add_generation_prompt=prompt,
            continue_final_message=continues,
            **variables,
        )
        return str(text)

    @cached_property
    def _render_plain(self) -> Callable[[list[Message], bool], str] | None:
        return compat.plain_chat_renderer(self._tokenizer, self._rewritten)

    @cached_property
    def _reasoning_fields(self) -> list[str]:
        """The message fields from which the template reads reasoning. Some templates write it only before a call."""
        call = as_function(_dummy_call("probe", {}))
        answers: list[Message] = [{"content": "Yes."}, {"content": "", "tool_calls": [call]}]

        def is_read(name: str, answer: Message) -> bool:
            return PROBE_WORD in self.probe([PROBE_QUESTION, {"role": "assistant", name: PROBE_WORD, **answer}])

        return [name for name in REASONING_FIELDS if any(is_read(name, answer) for answer in answers)]

    def _strips_all_reasoning(self) -> bool:
        """Returns whether the prompt expects a reasoning block that the template strips even from the newest answer."""
        inline = {"role": "assistant", "content": f"{_THINK}{PROBE_WORD}{_END_THINK}Yes."}
        strips_inline = _END_THINK in self.source and PROBE_WORD not in self.probe([PROBE_QUESTION, inline])
        if not strips_inline or self._reasoning_fields:
            return False
        prompt = self.probe([PROBE_QUESTION], prompt=True)
        answer = {"role": "assistant", "content": "Yes.", "reasoning": PROBE_WORD}
        return _END_THINK not in prompt and self.probe([PROBE_QUESTION, _with_hidden_tag(answer)]).startswith(prompt)

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Returns a tool call wrapped, and with its arguments as a string or an object, as the template needs."""
        if not isinstance(call.get("function"), dict):
            if "name" not in call:
                return call
            bare = {"role": "assistant", "content": "", "tool_calls": [_dummy_call(PROBE_WORD, {})]}
            if PROBE_WORD not in self.probe([PROBE_QUESTION, bare]):
                call = as_function(call)
        function = call["function"] if isinstance(call.get("function"), dict) else call
        arguments = function.get("arguments")
        as_string = self._probe_call(json.dumps(_PROBE_OBJECT), bare=function is call)
        as_object = self._probe_call(_PROBE_OBJECT, bare=function is call)
        if isinstance(arguments, str) and _has_probe_json(as_object) and _unspaced(as_string) != _unspaced(as_object):
            arguments = maybe_parse_json(arguments) if arguments.strip() else {}
        elif isinstance(arguments, dict) and not _has_probe_json(as_object) and json.dumps(_PROBE_OBJECT) in as_string:
            arguments = _as_json(arguments)
        else:
            return call
        changed = function | {"arguments": arguments}
        return changed if function is call else call | {"function": changed}

    def _probe_call(self, value: object, bare: bool = False, result: bool = False) -> str:
        """Returns the text of a made-up tool call that has `value` as its arguments, or with `result` as its result."""
        call = _dummy_call("probe", {} if result else value)
        caller = {"role": "assistant", "content": "", "tool_calls": [call if bare else as_function(call)]}
        response = {"role": "tool", "content": value, "name": "probe", "tool_call_id": call["id"]}
        return self.probe([PROBE_QUESTION, caller, response] if result else [PROBE_QUESTION, caller])


def _filled_reasoning_fields(answer: Message) -> list[str]:
    return [name for name in REASONING_FIELDS if isinstance(answer.get(name), str) and answer[name].strip()]


def _with_hidden_tag(answer: Message) -> Message:
    """Returns the answer with its reasoning in a think block whose closing tag the template does not recognise."""
    content, fields = answer["content"], _filled_reasoning_fields(answer)
    if _END_THINK not in content:
        if not fields:
            return answer
        content = f"{answer[fields[0]].strip()}\n{_END_THINK}\n\n{content}"
    opened = content if content.lstrip().startswith(_THINK) else f"{_THINK}\n{content}"
    return answer | {"content": opened.replace(_END_THINK, _HIDDEN_END_THINK)}


def _dummy_tool(name: str) -> dict[str, Any]:
    return {"name": name, "description": "A tool.", "parameters": {"type": "object", "properties": {}, "required": []}}


def _dummy_call(name: str, arguments: object) -> dict[str, Any]:
    return {"name": name, "arguments": arguments, "id": "call00001"}  # some templates want nine characters


def _has_probe_json(text: str) -> bool:
    """Returns whether the text contains the probe's object in some other spelling than Python's repr."""
    return PROBE_WORD in text and repr(_PROBE_OBJECT) not in text


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _fixed_date_macro(today: datetime) -> str:
    """Returns a Jinja macro that shadows `strftime_now` with a fixed date. A template cannot be passed a function."""
    replacements = "".join(f" | replace({code!r}, {today.strftime(code)!r})" for code in _DATE_CODES)
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n"
