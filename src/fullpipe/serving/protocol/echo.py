"""The `echo` option: the text of the prompt, token by token, with which a completion starts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from fullpipe.generation.detokenizer import Detokenizer


class PromptEcho(NamedTuple):
    """The text of each of a prompt's tokens."""

    texts: list[str]  # one for each token
    decoded: bool  # if so, the answer may yet change the last ones, by completing a character


def prompt_echo(tokenizer: PreTrainedTokenizerBase, prompt: object, tokens: Sequence[int]) -> PromptEcho:
    """Returns a prompt's echo: a string as given, unless it was truncated, or token ids decoded, special ones too."""
    if isinstance(prompt, str) and (texts := _split_by_offsets(tokenizer, prompt, list(tokens))):
        return PromptEcho(texts, decoded=False)
    skips = isinstance(prompt, str)
    detokenizer = Detokenizer(tokenizer, skips)
    pieces = [piece for token in tokens for piece in detokenizer.add(token)] + detokenizer.flush()
    return PromptEcho(["" if skips and piece.special else piece.text for piece in pieces], decoded=True)


def _split_by_offsets(tokenizer: PreTrainedTokenizerBase, prompt: str, tokens: list[int]) -> list[str] | None:
    """Returns the string split at its tokens' offsets, or None. Decoding would not undo the tokenizer's normalizer."""
    if not tokenizer.is_fast:
        return None
    encoded = tokenizer(prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, spans = encoded["input_ids"], encoded["offset_mapping"]
    added = len(tokens) - len(ids)
    before = next((start for start in range(added + 1) if tokens[start : start + len(ids)] == ids), None)
    if before is None or not ids:
        return None
    # Spans overlap within a character, and some tokenizers leave white space out of them.
    cuts = [0]
    for (_, end), (start, _) in pairwise(spans):
        cuts.append(max(cuts[-1], min(start, end)))
    texts = [prompt[start:end] for start, end in pairwise([*cuts, len(prompt)])]
    return [""] * before + texts + [""] * (added - before)
