"""Rendering a client's chat as a prompt, with the variables reshaped that the template would refuse or lose."""

import json
from collections.abc import Mapping
from typing import Any, Literal, get_args

from transformers import PreTrainedTokenizerBase

from fullpipe.data.chat.messages import Message
from fullpipe.data.chat.template import PROBE_QUESTION, ChatTemplate, TemplateError
from fullpipe.errors import FullpipeError
from fullpipe.serving.chat.past_calls import adapt_past_calls
from fullpipe.serving.chat.probes import NO_PARAMETERS, renders_calls, renders_tools, shared_template

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORTS = get_args(ReasoningEffort)


def render_chat(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    variables: Mapping[str, Any],
    opens_answer: bool,
    continues: bool = False,
) -> str:
    """Returns the prompt's text: with the generation prompt if `opens_answer`, or left unclosed if `continues`."""
    if not tokenizer.chat_template:
        raise FullpipeError("this model's tokenizer has no chat template; use a plain prompt, or an instruct model.")
    try:
        template = shared_template(tokenizer, tools="tools" in variables)
        if variables.get("tools") and not renders_tools(template):
            if not renders_calls(template):
                message = "this model's chat template would leave out the tools; use a model that takes them."
                raise FullpipeError(message)
            messages = _with_tools_in_system_message(messages, variables["tools"])
        messages = template.adapt_messages(adapt_past_calls(template, messages))
        variables = template.adapt_variables(variables)
        try:
            return template.render(messages, variables, opens_answer, continues)
        except TemplateError:
            if (adapted := _adapted_variables(template, variables)) == variables:
                raise
            return template.render(messages, adapted, opens_answer, continues)
    except TemplateError as error:
        raise FullpipeError(f"the chat template refuses these messages: {error}.") from None


def _with_tools_in_system_message(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Returns the messages with the tools listed in the system message, which DeepSeek-V3's templates expect."""
    listed = "\n".join(["You can call these tools:", *(json.dumps(tool, ensure_ascii=False) for tool in tools)])
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": listed}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{listed}"}, *messages[1:]]


def _adapted_variables(template: ChatTemplate, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the variables adapted to a template that takes less than OpenAI's protocol allows."""
    adapted = dict(variables)
    if variables.get("tools"):
        adapted["tools"] = list(map(_with_optional_fields, variables["tools"]))
    if variables.get("reasoning_effort") in _EFFORTS:
        adapted["reasoning_effort"] = _nearest_effort(template, variables["reasoning_effort"])
    return adapted


def _with_optional_fields(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns the tool with its optional fields filled in, since some templates assume that they exist."""
    if not isinstance(tool.get("function"), dict):
        return tool
    function = tool["function"]
    parameters = function.get("parameters") or NO_PARAMETERS
    if isinstance(parameters, dict) and isinstance(properties := parameters.get("properties"), dict):
        parameters = parameters | {"properties": {name: _with_text_default(item) for name, item in properties.items()}}
    return tool | {"function": function | {"description": function.get("description", ""), "parameters": parameters}}


def _with_text_default(schema: Any) -> Any:
    """Returns the schema with an enum's or a union's default as a string, which gpt-oss's template needs."""
    is_choice = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"])}


def _nearest_effort(template: ChatTemplate, effort: str) -> str:
    """Returns the nearest effort that the template accepts. A tie goes up, and only `none` stops reasoning."""
    wanted = _EFFORTS.index(effort)
    others = sorted(_EFFORTS[:0:-1], key=lambda level: abs(_EFFORTS.index(level) - wanted))
    for level in (effort, *others):
        if template.probe([PROBE_QUESTION], prompt=True, reasoning_effort=level):
            return level
    return effort
