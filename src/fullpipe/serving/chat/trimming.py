"""Drop the white space that only sets markup apart, and keep what belongs to the answer."""

import re

from fullpipe.serving.chat.calls import Json
from fullpipe.serving.chat.special_tokens import ESCAPE


class WhitespaceTrimmer:
    """Turns a field's text into deltas. White space is held back until it is known to be the answer's own."""

    def __init__(self) -> None:
        self.after_markup = False  # whether reasoning or a call has come before the content
        self._held: dict[str, list[str]] = {"content": [], "reasoning_content": []}
        self.started_fields: set[str] = set()  # the fields that have had text

    def add(self, field: str, text: str) -> list[Json]:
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
        if field in self.started_fields and not any(self._held[field]):
            self._held[field] = ["\n"]

    def finish(self, templates_space: str) -> list[Json]:
        """The content's last white space, less what the template itself writes before the end of a turn."""
        space = "".join(self._held["content"]).removesuffix(templates_space)
        return [{"content": space}] if space and ("content" in self.started_fields or not self.after_markup) else []
