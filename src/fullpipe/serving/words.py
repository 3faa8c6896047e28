"""From a prompt to tokens, and from tokens to an answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from fullpipe.data.chat.template import Template, TemplateError
from fullpipe.errors import FullpipeError
from fullpipe.generation.requests import NO_TOKEN, Token
from fullpipe.generation.text import TextStream
from fullpipe.serving.prompts import Messages

_CHARACTERS = 8  # that are tried first for each token that a text may have
_UNSURE = 64  # tokens at the end of a text's beginning, which what follows may change


class TooLongError(FullpipeError):
    """A text was not tokenised to its end."""


def encode(
    tokenizer: PreTrainedTokenizerBase,
    prompt: str | Messages,
    variables: Mapping[str, Any] | None = None,
    most: int | None = None,
    opens_answer: bool = True,
) -> tuple[int, ...]:
    """`variables` are the chat template's. A text is refused as soon as its beginning has more tokens than `most`."""
    text = prompt if isinstance(prompt, str) else _render(tokenizer, prompt, variables or {}, opens_answer)
    size = _CHARACTERS * ((most or 0) + _UNSURE)
    while most and size < len(text):
        if len(tokenizer.encode(text[:size], verbose=False)) > most + _UNSURE:
            raise TooLongError(f"the prompt has more than {most} tokens")
        size *= 2
    if not isinstance(prompt, str):  # a template writes its own special tokens
        return tuple(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    encoded = tokenizer(prompt, return_special_tokens_mask=True, verbose=False)
    tokens, added = encoded["input_ids"], encoded["special_tokens_mask"]
    if all(added):
        return tuple(tokens)
    start, end = added.index(0), len(added) - added[::-1].index(0)
    before, own, after = tokens[:start], tokens[start:end], tokens[end:]
    # Nothing is added that the text spells out itself.
    return (*(before if own[:start] != before else ()), *own, *(after if own[-len(after) :] != after else ()))


def end_of_turn(tokenizer: PreTrainedTokenizerBase, prompt: object) -> frozenset[int]:
    """A chat model's config may know only the token that ends a document."""
    token = tokenizer.eos_token_id
    return frozenset([token] if isinstance(prompt, list) and isinstance(token, int) else [])


def _render(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, variables: Mapping[str, Any], opens_answer: bool
) -> str:
    if not tokenizer.chat_template:
        raise FullpipeError("this model's tokenizer has no chat template; use a plain prompt, or an instruct model.")
    try:
        template = Template(tokenizer, tools="tools" in variables)
        if "tools" in variables and "tools" not in template.source:
            raise FullpipeError("this model's chat template would leave out the tools; use a model that takes them.")
        return template.render(template.fit(messages), template.fit_variables(variables), prompt=opens_answer)
    except TemplateError as error:
        raise FullpipeError(f"the chat template refuses these messages: {error}.") from None


class Answer:
    """One request's tokens so far. A stop token counts among them, but adds no text unless `markup` is set."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop: Sequence[str], markup: bool = False) -> None:
        self._stream, self._markup = TextStream(tokenizer, stop, markup), markup
        self.text = ""
        self.tokens: list[int] = []
        self.finish: str | None = None

    def add(self, token: Token) -> str:
        """The new text. If `finish` is then set and the token's is not, the request must be cancelled."""
        if token.token == NO_TOKEN:
            self.finish = token.finish
            return ""
        self.tokens.append(token.token)
        text = "" if token.finish == "stop" and not self._markup else self._stream.add(token.token)
        if token.finish and not self._stream.stopped:
            text += self._stream.finish()
        self.finish = "stop" if self._stream.stopped else token.finish
        self.text += text
        return text
