"""The columns that no reader took: refused if the row needs their text, and else named."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fullpipe.data.fields import blank, from_json
from fullpipe.errors import FullpipeError

SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
ANSWERS = ("completion", "output", "response", "answer", "target")
# The names under which data sets keep what an answer replies to.
_PROMPT = re.compile(
    r"(system|user|human|input)_(prompt|message|instruction|input|query|text)"
    r"|(prompt|instruction|input|question|query|problem|context|passage|article|document|choice|option)s?"
    r"|system|(chat_|conversation_)?history|conversations?|dialog(ue)?|messages|tools"
)
_REASONING = r"reasoning(_content|_details|_trace)?|think(ing)?|thoughts?|cot|chain_of_thought"
# One word under these names is a person's name or a switch, such as "on".
_TEXT_OR_WORD = re.compile(rf"user|human|((chosen|rejected)_)?({_REASONING})")
_WORD = re.compile(r"[!-~]*")
_NOT_TEXT = ("role", "from", "type", "id", "tool_call_id")


def check_unused(fields: Mapping[str, Any], used: object, where: str, also: Collection[str] = ()) -> list[str]:
    """The note on the columns that are left, such as an id or a score.

    One that is named as a part of a prompt, or is among `also`, is refused unless it only repeats what is `used`.
    With None for that, none is refused.
    """
    unused = [name for name, value in fields.items() if not blank(value)]
    for name in unused if used is not None else ():
        if (name in also or _is_text(name, fields[name])) and not repeats(fields[name], used):
            raise unused_error(name, fields[name], where)
    if not unused:
        return []
    names = f"{', '.join(map(repr, unused)):.500}"
    return [f"the column {names} is not used" if len(unused) == 1 else f"the columns {names} are not used"]


def unused_error(name: str, value: object, where: str) -> FullpipeError:
    return FullpipeError(
        f"{where}: the column {name!r} holds text ({value!r:.60}) that the model would be trained without; "
        f"{'add --objective dpo, ' * (name == 'chosen')}move it into the prompt, the messages or the text, "
        "or remove the column."
    )


def repeats(value: object, used: object) -> bool:
    """Whether each text in `value` also stands in `used`, apart from spacing. A value with no text does."""
    missing = ["".join(text.split()) for text in texts_in(value)]
    whole = "".join("".join(texts_in(used, numbers=True)).split()) if missing else ""
    return all(text in whole for text in missing)


def is_reasoning(name: str, value: object) -> bool:
    """Whether a field is named as reasoning is, and holds more than a switch."""
    return bool(re.fullmatch(_REASONING, name)) and _is_text(name, value)


def _is_text(name: str, value: object) -> bool:
    if _TEXT_OR_WORD.fullmatch(name):
        return not _WORD.fullmatch(str(value).strip())
    return bool(_PROMPT.fullmatch(name))


def texts_in(value: object, numbers: bool = False) -> Iterator[str]:
    """The strings in a value, at any depth. A table's cell may spell a value in JSON."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        parsed = from_json(item)
        if isinstance(parsed, dict):
            waiting += reversed([inner for key, inner in parsed.items() if key not in _NOT_TEXT])
        elif isinstance(parsed, list):
            waiting += reversed(parsed)
        if isinstance(parsed, str) or (numbers and not isinstance(item, dict | list | None)):
            yield str(item)
