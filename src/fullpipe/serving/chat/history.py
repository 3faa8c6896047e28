"""Reading a request's messages, among which are earlier answers just as a client's library keeps them."""

from typing import Any

from fullpipe.data.chat.messages import REASONING_FIELDS, Message
from fullpipe.serving.prompts import Messages, as_messages
from fullpipe.serving.protocol.errors import ApiError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
# A client derives these from the rest of a message, a call or a function.
_DERIVED = ("parsed", "parsed_arguments", "annotations", "index")


def read_history(messages: list[Message]) -> Messages:
    """Returns the messages with only the fields that a chat template reads. Raises ApiError for other content."""
    return [_template_fields(message) for message in as_messages(list(map(_as_plain_text, messages)), "messages")]


def _as_plain_text(message: Message) -> Message:
    """Returns the message with a refusal as ordinary text, and with the legacy role `function` as `tool`."""
    message = _without_derived(message)
    content = message.get("content")
    if message.get("role") == "assistant":
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        parts = [*parts, {"type": "refusal", "refusal": message.pop("refusal", "")}]
        message["content"] = list(map(_refusal_as_text, parts))
    if message.get("role") == "function":
        message = {"content": "", **message, "role": "tool"}
    return message


def _refusal_as_text(part: object) -> object:
    if isinstance(part, dict) and part.get("type") == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    return part


def _template_fields(message: Message) -> Message:
    """Returns a message's role, content, reasoning and tool fields. Raises ApiError if it has any others."""
    # Replies have the reasoning under two names, and both come back.
    thoughts = [thought for name in REASONING_FIELDS if (thought := message.pop(name, None))]
    if any(not isinstance(thought, str) or thought != thoughts[0] for thought in thoughts):
        raise _unsupported_error("reasoning that is not one text", "give it as a string in reasoning_content")
    # Reasoning that the model never closed came back as the content too, and was written only once.
    if thoughts and thoughts[0].strip() != str(message["content"]).strip():
        message["reasoning_content"] = thoughts[0]
    if others := [name for name, value in message.items() if value and name not in _FIELDS]:
        raise _unsupported_error(f"{others[0]:.60}", "leave that out")
    if message["role"] not in _ROLES:
        raise _unsupported_error(f"the role {message['role']}", f"use one of {', '.join(_ROLES)}")
    message["tool_calls"] = list(map(_clean_tool_call, message.get("tool_calls", ())))
    role = "system" if message["role"] == "developer" else message["role"]
    return {"content": ""} | {name: message[name] for name in _FIELDS if message.get(name)} | {"role": role}


def _clean_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Returns an earlier tool call without its null and derived fields. Raises ApiError unless it calls a function."""
    call = _without_derived(call)
    if call.get("type", "function") != "function":
        raise _unsupported_error(f"a tool call of type {call['type']!r:.60}", "use function tools")
    if isinstance(call.get("function"), dict):
        call["function"] = _without_derived(call["function"])
    return call


def _without_derived(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields without nulls, and without those that a client's library computes from the others."""
    return {name: value for name, value in fields.items() if value is not None and name not in _DERIVED}


def _unsupported_error(what: str, advice: str) -> ApiError:
    return ApiError(400, f"messages with {what} are not supported; {advice}.", "messages", "unsupported_value")
