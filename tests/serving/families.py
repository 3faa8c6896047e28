"""Tokenizers with the chat templates that TRL ships, and the answers that those templates render."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from fullpipe.generation.requests import TokenOutput
from fullpipe.generation.text_stream import TextOptions
from fullpipe.serving.output_processor import OutputProcessor
from tests.training.tiny import byte_tokenizer

TEMPLATES = {
    path.stem: path for path in sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
}
# Real tokenizers have one token for each of these tags. Most are special, but Qwen's and GLM's are only added.
_SPECIAL = r"<[|\uff5c][^<>\s]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</s>"
_ADDED = r"</?(?:think|tool_call|arg_key|arg_value|assistant)>"


def family_tokenizer(name, with_tokens=True, eos="<eos>"):
    """Without `with_tokens`, the template's tags are ordinary text, as when a base model is given a new template."""
    tokenizer, source = byte_tokenizer(), TEMPLATES[name].read_text()
    if with_tokens:
        harmony = ["<|constrain|>"] * name.startswith("gptoss")
        tokenizer.add_tokens(sorted({*re.findall(_SPECIAL, source), *harmony}), special_tokens=True)
        tokenizer.add_tokens(sorted(set(re.findall(_ADDED, source))))
    tokenizer.add_special_tokens({"eos_token": eos})
    tokenizer.chat_template = source
    return tokenizer


def feed_tokens(parser, tokenizer, tokens, finish="stop"):
    """The deltas from feeding a parser one token at a time, as the server does."""
    answer = OutputProcessor(tokenizer, (), TextOptions(), parser)
    finishes = [None] * (len(tokens) - 1) + [finish]
    return [
        delta for token, end in zip(tokens, finishes, strict=True) for delta in answer.add(TokenOutput(0, token, end))
    ]


def message_of(deltas):
    """The content, the reasoning and the calls that deltas add up to."""
    content, reasoning = ("".join(delta.get(name, "") for delta in deltas) for name in ("content", "reasoning_content"))
    functions = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    return content, reasoning, [(function["name"], json.loads(function["arguments"])) for function in functions]
