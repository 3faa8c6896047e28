"""Filters on an answer's text: special tokens before the response parser, and white space after it."""

import re
from collections.abc import Collection, Mapping

from fullpipe.serving.chat.calls import Json

# A noncharacter, which Unicode keeps for internal use. No delimiter matches across it.
ESCAPE = "\ufdd0"


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Returns a regex that matches any of the literal texts, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class SpecialTokenFilter:
    """A filter that drops special tokens not in `markup`, and puts `ESCAPE` into plain text that spells such markup."""

    def __init__(self, special_tokens: Mapping[int, str], markup: Collection[str], keep_all: bool) -> None:
        self._special_tokens, self._markup = special_tokens, markup
        self._keep_all = keep_all
        self._spelled = any_of(markup)
        self._longest = max(map(len, markup), default=1)
        self._recent = ""  # the end of the ordinary text so far

    def feed(self, text: str, token: int) -> str:
        """Returns the filtered text of one token. A special token's text must come with that token's id."""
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
        """Returns the text with `ESCAPE` inside whatever spells a markup token, also across earlier calls."""
        escaped = self._spelled.sub(lambda match: match[0][:-1] + ESCAPE + match[0][-1], self._recent + text)
        new = escaped[len(self._recent) :]
        self._recent = escaped[-self._longest :]
        return new


class WhitespaceTrimmer:
    """A filter that drops the white space around markup, and holds back the rest until text follows it."""

    def __init__(self) -> None:
        self.after_markup = False  # whether reasoning or a call has come before the content
        self._held: dict[str, list[str]] = {"content": [], "reasoning_content": []}
        self.started_fields: set[str] = set()  # the fields that have had text

    def add(self, field: str, text: str) -> list[Json]:
        """Returns the deltas for new text of a message's field, without its trailing white space."""
        text = text.replace(ESCAPE, "")
        if not (words := text.rstrip()):
            self._held[field].append(text)
            return []
        shown = "".join(self._held[field]) + words
        self._held[field] = [text[len(words) :]]
        if field not in self.started_fields:
            self.started_fields.add(field)
            if field == "reasoning_content":
                shown = shown.lstrip()
            elif self.after_markup:  # The first line keeps its indentation.
                shown = re.sub(r"\A\s*\n", "", shown)
        return [{field: shown}]

    def start_line(self, field: str) -> None:
        """Makes the field's next text start on a new line, if it already has text."""
        if field in self.started_fields and not any(self._held[field]):
            self._held[field] = ["\n"]

    def finish(self, template_suffix: str) -> list[Json]:
        """Returns the content's trailing white space, less what the chat template writes before the end of a turn."""
        space = "".join(self._held["content"]).removesuffix(template_suffix)
        return [{"content": space}] if space and ("content" in self.started_fields or not self.after_markup) else []
