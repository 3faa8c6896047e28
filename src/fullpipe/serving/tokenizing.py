"""Tokenizing a prompt or a chat."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from fullpipe.data.chat.template import PROBE_QUESTION, PROBE_WORD
from fullpipe.errors import FullpipeError
from fullpipe.generation.detokenizer import decode
from fullpipe.serving.chat.rendering import render_chat
from fullpipe.serving.prompts import Messages

_CHARACTERS_PER_TOKEN = 8  # A long text's first piece has this many for each token that is allowed.
_UNSTABLE_TOKENS = 64  # What follows a piece may change this many tokens at its end.


class TooLongError(FullpipeError):
    """The error for a text that has too many tokens to be tokenized to its end."""


@dataclass(frozen=True)
class PromptOptions:
    """The options for applying the chat template and tokenizing, named as in transformers."""

    variables: Mapping[str, Any] = field(default_factory=dict)  # the chat template's
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # None adds them to a string, since a chat template writes its own


def encode(
    tokenizer: PreTrainedTokenizerBase,
    prompt: str | Messages,
    options: PromptOptions = PromptOptions(),
    max_tokens: int | None = None,
) -> tuple[int, ...]:
    """Returns the token ids of a text or a chat. Raises TooLongError early on a text far over `max_tokens`."""
    opens, continues = options.add_generation_prompt, options.continue_final_message
    text = prompt if isinstance(prompt, str) else render_chat(tokenizer, prompt, options.variables, opens, continues)
    size = _CHARACTERS_PER_TOKEN * ((max_tokens or 0) + _UNSTABLE_TOKENS)
    while max_tokens and size < len(text):
        if len(tokenizer.encode(text[:size], verbose=False)) > max_tokens + _UNSTABLE_TOKENS:
            raise TooLongError(f"the prompt has more than {max_tokens} tokens")
        size *= 2
    if not (isinstance(prompt, str) if options.add_special_tokens is None else options.add_special_tokens):
        return tuple(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    encoded = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    tokens, added = encoded["input_ids"], encoded["special_tokens_mask"]
    if all(added):
        return tuple(tokens)
    start, end = added.index(0), len(added) - added[::-1].index(0)
    inner = tokens[start:end]
    before, after = tokens[:start], tokens[end:]
    # Nothing is added that the text spells out itself.
    return (*(before if inner[:start] != before else ()), *inner, *(after if inner[-len(after) :] != after else ()))


def end_of_turn_tokens(tokenizer: PreTrainedTokenizerBase, prompt: object) -> frozenset[int]:
    """Returns the tokenizer's EOS id if the prompt is a chat, since a config may list only the end of a document."""
    token = tokenizer.eos_token_id
    return frozenset([token] if isinstance(prompt, list) and isinstance(token, int) else [])


def template_spaces_answers(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Returns whether the chat template puts a space before an answer's content, as after Mistral's `[/INST]`.

    The model then writes that space, but it is no part of the content: sent back as history, it would be doubled.
    """
    chat = [PROBE_QUESTION, {"role": "assistant", "content": PROBE_WORD}]
    try:
        prompt = encode(tokenizer, chat[:1])
        whole = encode(tokenizer, chat, PromptOptions(add_generation_prompt=False))
    except FullpipeError:
        return False
    return decode(tokenizer, whole).startswith(f"{decode(tokenizer, prompt)} {PROBE_WORD}")
