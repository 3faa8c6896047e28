"""Reshaping the tool calls in a chat's history, where the model's template would refuse or lose them."""

import hashlib
import json
from collections.abc import Iterator

from fullpipe.data.chat.messages import REASONING_FIELDS, Message
from fullpipe.data.chat.template import ChatTemplate
from fullpipe.data.fields import maybe_parse_json
from fullpipe.serving.chat import probes
from fullpipe.serving.chat.probes import CONTENT, STRICTEST_CALL_ID, THOUGHT, probe_answer, probe_call


def adapt_past_calls(template: ChatTemplate, messages: list[Message]) -> list[Message]:
    """Returns the messages with their tool calls in a form that this chat template renders in full."""
    if not any(message.get("tool_calls") for message in messages):
        return messages
    if not probes.renders_calls(template):
        return [_with_calls_in_content(message, tagged="<tool_call>" in template.source) for message in messages]
    if not probes.renders_parallel_calls(template):
        messages = list(_one_call_per_turn(messages))
    if not probe_answer(template, content=CONTENT, reasoning_content=THOUGHT, tool_calls=[probe_call()]):
        messages = list(map(_with_content_in_reasoning, messages))
    if not probe_answer(template, tool_calls=[probe_call() | {"id": f"call_{STRICTEST_CALL_ID}"}]):
        messages = list(map(_with_short_ids, messages))
    return messages


def _with_calls_in_content(message: Message, tagged: bool) -> Message:
    """Returns the message with its tool calls written into its content: in tags if `tagged`, or as a JSON list."""
    if not message.get("tool_calls"):
        return message
    given = [call["function"] if isinstance(call.get("function"), dict) else call for call in message["tool_calls"]]
    calls = [{"name": call.get("name"), "arguments": maybe_parse_json(call.get("arguments") or {})} for call in given]
    if tagged:
        texts = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    else:
        texts = [json.dumps(calls, ensure_ascii=False)]
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], *texts]))}


def _one_call_per_turn(messages: list[Message]) -> Iterator[Message]:
    """Splits parallel calls into turns, each followed by its result. Llama 3 refuses them; gpt-oss keeps the first."""
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        calls = message.get("tool_calls") or []
        results = messages[position : position + len(calls)]
        if len(calls) < 2 or [result["role"] for result in results] != ["tool"] * len(calls):
            yield message
            continue
        position += len(calls)
        order = {str(call.get("id")): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(str(result.get("tool_call_id")), 0))
        for call, result in zip(calls, results, strict=True):
            yield message | {"tool_calls": [call]}
            yield result
            message = {"role": "assistant", "content": ""}


def _with_content_in_reasoning(message: Message) -> Message:
    """Returns a message with calls with its content moved into its reasoning, since gpt-oss takes only one of them."""
    thought = next((message[name] for name in REASONING_FIELDS if message.get(name)), None)
    if not (message.get("tool_calls") and thought and message["content"]):
        return message
    others = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    return others | {"content": "", "reasoning_content": f"{thought}\n{message['content']}"}


def _with_short_ids(message: Message) -> Message:
    """Returns the message with its tool call ids shortened to the nine characters that Mistral's templates need."""
    if "tool_call_id" in message:
        return message | {"tool_call_id": _short_id(message["tool_call_id"])}
    if message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": _short_id(call.get("id"))} for call in message["tool_calls"]]}
    return message


def _short_id(given: object) -> str:
    length = len(STRICTEST_CALL_ID)
    if isinstance(given, str) and given.isalnum() and len(given) == length:
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:length]
