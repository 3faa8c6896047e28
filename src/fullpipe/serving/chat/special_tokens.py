"""Tell special tokens from text that only spells them."""

import re
from collections.abc import Collection, Mapping

# A noncharacter, which Unicode keeps for internal use. No delimiter matches across it.
ESCAPE = "\ufdd0"


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class SpecialTokenFilter:
    """Drops special tokens that are not `markup`, and puts `ESCAPE` into text that spells those that are."""

    def __init__(self, special_tokens: Mapping[int, str], markup: Collection[str], keep_all: bool) -> None:
        self._special_tokens, self._markup, self._keep_all = special_tokens, markup, keep_all
        self._spelled = any_of(markup)
        self._longest = max(map(len, markup), default=1)
        self._recent = ""  # the end of the ordinary text so far

    def feed(self, text: str, token: int) -> str:
        """A special token's text must come with that token."""
        spelling = self._special_tokens.get(token)
        if not spelling or spelling not in text:
            return self._escape(text)
        before, _, after = text.rpartition(spelling)
        passed = self._escape(before)
        if self._keep_all or spelling in self._markup:
            passed += spelling
            self._recent = ""
        return passed + self._escape(after)

    def _escape(self, text: str) -> str:
        escaped = self._spelled.sub(lambda match: match[0][:-1] + ESCAPE + match[0][-1], self._recent + text)
        new = escaped[len(self._recent) :]
        self._recent = escaped[-self._longest :]
        return new
