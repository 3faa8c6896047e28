"""The text of a prompt that a completion starts with, token by token."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from fullpipe.generation.detokenizer import Detokenizer


class PromptEcho(NamedTuple):
    texts: list[str]  # one for each token
    decoded: bool  # if so, the answer may yet change the last ones, by completing a character

    def final_texts(self, tail: Sequence[str]) -> list[str]:
        """The texts, given those that the prompt's last tokens turned out to have."""
        return [*self.texts[: len(self.texts) - len(tail)], *tail] if self.decoded else self.texts


def prompt_echo(tokenizer: PreTrainedTokenizerBase, prompt: object, tokens: Sequence[int]) -> PromptEcho:
    """A string is echoed as it was given, unless it was truncated. Token ids are decoded, the special ones too."""
    if isinstance(prompt, str) and (texts := _split_by_offsets(tokenizer, prompt, list(tokens))):
        return PromptEcho(texts, decoded=False)
    skips = isinstance(prompt, str)
    detokenizer = Detokenizer(tokenizer, skips)
    pieces = [piece for token in tokens for piece in detokenizer.add(token)] + detokenizer.flush()
    return PromptEcho(["" if skips and piece.special else piece.text for piece in pieces], decoded=True)


def _split_by_offsets(tokenizer: PreTrainedTokenizerBase, prompt: str, tokens: list[int]) -> list[str] | None:
    """Cuts the string where the tokenizer did, since decoding undoes neither normalisation nor an added space."""
    if not tokenizer.is_fast:
        return None
    encoded = tokenizer(prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    own, spans = encoded["input_ids"], encoded["offset_mapping"]
    added = len(tokens) - len(own)
    before = next((start for start in range(added + 1) if tokens[start : start + len(own)] == own), None)
    if before is None or not own:
        return None
    # Spans overlap within a character, and some tokenizers leave white space out of them.
    cuts = [0]
    for (_, end), (start, _) in pairwise(spans):
        cuts.append(max(cuts[-1], min(start, end)))
    texts = [prompt[start:end] for start, end in pairwise([*cuts, len(prompt)])]
    return [""] * before + texts + [""] * (added - before)
