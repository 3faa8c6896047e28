"""Small chat templates in the manner of real ones, and what becomes of a row under each."""

import re
from itertools import groupby

from fullpipe.data.encoding import Encoder
from fullpipe.data.rows import parse_row
from fullpipe.data.store import LABEL_BIT, START_BIT
from tests.data.tools import tokenizer

PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"


def turns(body, before="", after=PROMPT):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + after


PLAIN = turns("<|{{ m.role }}|>{{ m.content }}<|end|>\n")
CALLING = turns("<|{{ m.role }}|>{{ m.content }}" + CALLS + "<|end|>\n", TOOLS)
# The next header ends a turn.
HEADERS = turns("<|{{ m.role }}|>{{ m.content }}" + CALLS, TOOLS)
# Only the last turn keeps its reasoning, and the prompt opens the block.
THINKING = turns(
    "<|{{ m.role }}|>{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}" + CALLS + "<|end|>",
    after="{% if add_generation_prompt %}<|assistant|><think>{% if enable_thinking is false %}</think>{% endif %}"
    "{% endif %}",
)
# Channels, with one end for calls, one for the last answer and one for all else. A result repeats the call's name.
CHANNELS = turns(
    "<|{{ m.role }}|>{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}<|say|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}{{ loop.previtem.tool_calls[0].function.name }}<|say|>{{ m.content }}<|end|>"
    "{% elif m.role != 'assistant' %}{{ m.content }}<|end|>"
    "{% elif not loop.last %}final<|say|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking %}analysis<|say|>{{ m.thinking }}<|end|><|assistant|>{% endif %}"
    "final<|say|>{{ m.content }}<|return|>{% endif %}"
)
HEADS = ("<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>")


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def result(content):
    return {"role": "tool", "content": content}


def call(arguments, content=None, **fields):
    function = {"name": "sky", "arguments": arguments}
    return answer(content, tool_calls=[{"type": "function", "function": function, **fields}])


def using(template, adds_bos=False):
    made = tokenizer(adds_bos, template)
    made.add_tokens(sorted({*HEADS, *re.findall(r"<\|\w+\|>", str(template))}), special_tokens=True)
    return made


class Seen:
    """A row as the model sees it: its sequences, its runs of labelled text, its stop tokens and the notes on it."""

    def __init__(self, row, template=CALLING, stops=(), seq_len=512, adds_bos=False):
        made = using(template, adds_bos)
        encoder = Encoder(made, seq_len, None, made.convert_tokens_to_ids(list(stops)))
        row = parse_row({"messages": row} if isinstance(row, list) else row, "row")
        documents = list(encoder.split(encoder.tokenize([row])))
        self.texts = [made.decode((document.tokens % START_BIT).tolist()) for document in documents]
        self.text = self.texts[-1]
        tokens = [token for document in documents for token in document.tokens.tolist()]
        runs = groupby(tokens, lambda token: token >= LABEL_BIT)
        self.learned = [made.decode([token % START_BIT for token in run]) for learned, run in runs if learned]
        self.stops = set(made.convert_ids_to_tokens([token for one in documents for token in one.stop_tokens]))
        self.notes = "\n".join(documents[0].notes)
