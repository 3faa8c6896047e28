"""Render a client's chat as a prompt, reshaping the turns that the model's template would refuse or lose."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from fullpipe.data.chat.messages import REASONING, Message
from fullpipe.data.chat.template import QUESTION, Template, TemplateError
from fullpipe.errors import FullpipeError

# Words that no template writes itself, so that a probe finds where each value went.
CONTENT, THOUGHT, NAME, OTHER_NAME = "zq7content", "zq7thought", "zq7name", "zq7other"


def render_chat(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    variables: Mapping[str, Any],
    opens_answer: bool,
    continues: bool = False,
) -> str:
    """The text ends with the generation prompt if it `opens_answer`, or inside the last message if it `continues`."""
    if not tokenizer.chat_template:
        raise FullpipeError("this model's tokenizer has no chat template; use a plain prompt, or an instruct model.")
    try:
        template = Template(tokenizer, tools="tools" in variables)
        if "tools" in variables and "tools" not in template.source:
            if not renders_calls(template):
                raise FullpipeError(
                    "this model's chat template would leave out the tools; use a model that takes them."
                )
            messages = _with_tools_in_system_message(messages, variables["tools"])
        messages = _fit_calls(template, messages)
        return template.render(template.fit(messages), template.fit_variables(variables), opens_answer, continues)
    except TemplateError as error:
        raise FullpipeError(f"the chat template refuses these messages: {error}.") from None


def probe_call(name: str = NAME, arguments: Mapping[str, Any] | None = None) -> dict[str, Any]:
    return {"type": "function", "id": "call00001", "function": {"name": name, "arguments": dict(arguments or {})}}


def probe_answer(template: Template, **fields: Any) -> str:
    """The text that follows the question when an answer has these fields. It is empty if the template refuses them."""
    chat = template.fit([QUESTION, {"role": "assistant", "content": "", **fields}])
    return template.probe(chat).rpartition(QUESTION["content"])[2]


def renders_calls(template: Template) -> bool:
    return NAME in probe_answer(template, tool_calls=[probe_call()])


def renders_parallel_calls(template: Template) -> bool:
    text = probe_answer(template, tool_calls=[probe_call(), probe_call(OTHER_NAME)])
    return NAME in text and OTHER_NAME in text


def _with_tools_in_system_message(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """DeepSeek-V3's templates write calls and their results, but leave it to the system message to list the tools."""
    listed = "\n".join(["You can call these tools:", *(json.dumps(tool, ensure_ascii=False) for tool in tools)])
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": listed}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{listed}"}, *messages[1:]]


def _fit_calls(template: Template, messages: list[Message]) -> list[Message]:
    if not any(message.get("tool_calls") for message in messages) or not renders_calls(template):
        return messages
    if not renders_parallel_calls(template):
        messages = list(_one_call_per_turn(messages))
    if not probe_answer(template, content=CONTENT, reasoning_content=THOUGHT, tool_calls=[probe_call()]):
        messages = [_with_content_in_reasoning(one) if one.get("tool_calls") else one for one in messages]
    return messages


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
    """gpt-oss's template takes either before a call, and writes both in the same way."""
    thought = next((message[name] for name in REASONING if message.get(name)), None)
    if not (thought and message["content"]):
        return message
    others = {name: value for name, value in message.items() if name not in REASONING}
    return others | {"content": "", "reasoning_content": f"{thought}\n{message['content']}"}
