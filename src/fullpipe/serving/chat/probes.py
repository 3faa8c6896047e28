"""Probes that learn what a chat template does by rendering dummy chats with it."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase

from fullpipe.data.chat.template import PROBE_QUESTION, ChatTemplate

# No template writes these words itself, so a probe can find where each value went.
CONTENT, THOUGHT, NAME, OTHER_NAME = "zq7content", "zq7thought", "zq7name", "zq7other"
NO_PARAMETERS = {"type": "object", "properties": {}}
STRICTEST_CALL_ID = "call00001"  # Mistral's templates take only nine letters and digits.


def shared_template(tokenizer: PreTrainedTokenizerBase, tools: bool) -> ChatTemplate:
    """Returns the tokenizer's chat template, as one object for all requests since it caches its probes."""
    return _cached_template(tokenizer, tools, str(tokenizer.chat_template))


@lru_cache(maxsize=8)
def _cached_template(tokenizer: PreTrainedTokenizerBase, tools: bool, source: str) -> ChatTemplate:
    """Returns a cached chat template. `source` is only part of the key, since a tokenizer's template can change."""
    return ChatTemplate(tokenizer, tools)


def probe_call(name: str = NAME, arguments: Mapping[str, Any] | None = None) -> dict[str, Any]:
    function = {"name": name, "arguments": dict(arguments or {})}
    return {"type": "function", "id": STRICTEST_CALL_ID, "function": function}


def probe_answer(template: ChatTemplate, **fields: Any) -> str:
    """Returns the text that the template renders for an answer with these fields, or "" if it refuses them."""
    chat = template.adapt_messages([PROBE_QUESTION, {"role": "assistant", "content": "", **fields}])
    return template.probe(chat).rpartition(PROBE_QUESTION["content"])[2]


def probe_generation_prompt(template: ChatTemplate) -> str:
    """Returns the text that the template puts after the user's message to start an answer."""
    return template.probe([PROBE_QUESTION], prompt=True).rpartition(PROBE_QUESTION["content"])[2]


def renders_tools(template: ChatTemplate) -> bool:
    """Returns whether the template lists the tools in the prompt. Some do so only in a system message."""
    tools = [{"type": "function", "function": {"name": NAME, "description": "A tool.", "parameters": NO_PARAMETERS}}]
    chats = [PROBE_QUESTION], [{"role": "system", "content": "Be brief."}, PROBE_QUESTION]
    return any(template.probe(chat, tools=tools) != template.probe(chat, tools=None) for chat in chats)


def renders_calls(template: ChatTemplate) -> bool:
    return NAME in probe_answer(template, tool_calls=[probe_call()])


def renders_parallel_calls(template: ChatTemplate) -> bool:
    text = probe_answer(template, tool_calls=[probe_call(), probe_call(OTHER_NAME)])
    return NAME in text and OTHER_NAME in text
