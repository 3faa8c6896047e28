"""Probing a chat template for how the model marks its reasoning and ends its turn."""

import re
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, takewhile
from typing import Any, Literal, NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import ResponseParser

from fullpipe.data.chat.messages import REASONING_FIELDS
from fullpipe.data.chat.template import ChatTemplate, TemplateError
from fullpipe.errors import summarize_error
from fullpipe.generation.detokenizer import decode
from fullpipe.models import compat
from fullpipe.serving.chat import probes
from fullpipe.serving.chat.probes import CONTENT, NAME, THOUGHT, probe_answer, probe_call

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_TAIL_TOKENS = 256  # More than any generation prompt has, even in bytes.


class ReasoningTags(NamedTuple):
    """The text before and after reasoning. A format with channels also has a header before the content."""

    open: str
    close: str
    content_header: str = ""


THINK = ReasoningTags("<think>", "</think>")


class AnswerPrefix(NamedTuple):
    """The end of a prompt, and whether it has already opened or closed the answer's reasoning."""

    text: str
    reasoning: Literal["unopened", "open", "closed"]
    continues: bool = False  # whether the client wrote the answer's beginning


class ChatMarkup:
    """The tags that a model writes in its answers, as probed once from its tokenizer and chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.response_template = _tokenizer_response_template(tokenizer)
        self._plain_template = _template_or_none(tokenizer, tools=False)
        self.tool_template = _template_or_none(tokenizer, tools=True)

    @cached_property
    def reasoning(self) -> ReasoningTags | None:
        """The tags around the model's reasoning, or None if neither its template nor its vocabulary has any."""
        source = str(self.tokenizer.chat_template)
        reasoned = self._render_answer(content=CONTENT, reasoning_content=THOUGHT)
        declared = list(_reasoning_tags_in(self.response_template or {}))
        for known in chain(declared, [THINK], _library_reasoning_tags(source)):
            if known.close in (reasoned if THOUGHT in reasoned else source):
                return known
        if found := self._infer_reasoning_tags(reasoned):
            return found
        if declared:
            return declared[0]
        return THINK if THINK.open in source or THINK.close in self.added_tokens else None

    @cached_property
    def end_of_turn_tags(self) -> list[str]:
        """The tags that end a turn, each with the white space that the template puts before it."""
        called = self._render_answer(content=CONTENT, tool_calls=[probe_call()])
        after_content = (answer.partition(CONTENT)[2] for answer in (self._render_answer(content=CONTENT), called))
        found = [re.match(rf"\s*(?:{TAG})", text) for text in after_content if NAME not in text]
        # A turn with calls may end with a tag of its own, such as GLM's `<|observation|>`.
        found.append(re.search(r"<\|\w+\|>\Z", called.rstrip()))
        return list(dict.fromkeys(match[0] for match in found if match))

    @cached_property
    def end_of_calls_tokens(self) -> frozenset[int]:
        """The special token that ends a turn with calls, such as gpt-oss's `<|call|>`. A config may not list it."""
        calls = [probe_call(), probe_call()]
        answer = self._render_answer(tool_calls=calls) or self._render_answer(tool_calls=calls[:1])
        text = answer.partition(NAME)[2].rstrip()
        special = self.special_tokens.items()
        return frozenset(token for token, tag in special if tag and text.endswith(tag) and text.count(tag) == 1)

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return dict(self.tokenizer.get_added_vocab())

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The text of each token that decoding leaves out by default."""
        added = [token for token, entry in self.tokenizer.added_tokens_decoder.items() if entry.special]
        return {token: decode(self.tokenizer, [token]) for token in {*added, *self.tokenizer.all_special_ids}}

    def answer_prefix(self, prompt: Sequence[int], continues: bool = False) -> AnswerPrefix:
        """Returns how the prompt begins the answer. `continues` says that the client wrote the answer's start."""
        text = decode(self.tokenizer, prompt if continues else prompt[-_TAIL_TOKENS:])
        opening, closing, content_header = self.reasoning or THINK
        if continues:
            return AnswerPrefix(text, "open" if text.rfind(opening) > text.rfind(closing) else "closed", continues)
        if text.rstrip().endswith(opening.rstrip()):
            return AnswerPrefix(text, "open")
        # Between channels, what closes reasoning also closes the user's turn.
        return AnswerPrefix(text, "closed" if text.rstrip().endswith(closing) and not content_header else "unopened")

    def _render_answer(self, **fields: Any) -> str:
        """Returns what the chat template writes for an assistant's message with these fields, or "" if it fails."""
        template = self.tool_template if "tool_calls" in fields else self._plain_template
        return probe_answer(template, **fields) if template else ""

    def _infer_reasoning_tags(self, reasoned: str) -> ReasoningTags | None:
        """Returns the reasoning tags found in a rendered dummy answer that has reasoning and then content."""
        before, _, after = reasoned.partition(THOUGHT)
        if CONTENT not in after or self._plain_template is None:
            return None
        prompt = probes.probe_generation_prompt(self._plain_template)
        # The turn's header is the longest text that both start with and that splits no tag.
        pairs = zip(*(re.findall(rf"(?s){TAG}|.", text) for text in (prompt, before)), strict=False)
        header = "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        opening = before.removeprefix(header)
        if not re.search(TAG, opening):  # The generation prompt opens the reasoning.
            opening = "".join(re.split(f"({TAG})", before)[-2:])
        between = after.partition(CONTENT)[0]
        content_header = self._render_answer(content=CONTENT).partition(CONTENT)[0].removeprefix(header)
        closing = between.removesuffix(content_header)
        if closing != between and closing.strip() and content_header.strip():
            return ReasoningTags(opening, closing, content_header)
        return ReasoningTags(opening.strip(), between.strip()) if opening and between.strip() else None


def _tokenizer_response_template(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any] | None:
    """Returns the tokenizer's response template, or None if it has none that this transformers can read."""
    template: dict[str, Any] | None = getattr(tokenizer, "response_template", None)
    if not template:
        return None
    try:
        ResponseParser(template, prefix="")
    except (ValueError, TypeError) as error:
        rejection = f"transformers rejects the tokenizer's response_template ({summarize_error(error)})"
        warnings.warn(f"{rejection}, so it is not used.", stacklevel=1)
        return None
    return template


def _template_or_none(tokenizer: PreTrainedTokenizerBase, tools: bool) -> ChatTemplate | None:
    try:
        return probes.shared_template(tokenizer, tools)
    except TemplateError:
        return None


def _library_reasoning_tags(chat_template: str) -> Iterator[ReasoningTags]:
    """Yields the reasoning tags of transformers' response templates, if the chat template mentions reasoning."""
    if any(name in chat_template for name in REASONING_FIELDS):  # Other models are spared the import.
        for response_template in compat.transformers_response_templates():
            yield from _reasoning_tags_in(response_template)


def _reasoning_tags_in(response_template: dict[str, Any]) -> Iterator[ReasoningTags]:
    for name in REASONING_FIELDS:
        field = response_template.get("fields", {}).get(name, {})
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            yield ReasoningTags(field["open"], field["close"])
