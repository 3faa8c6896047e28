"""Spell `Pipeline`'s arguments as flags in the refusals that a command prints."""

import re

from fullpipe.declaring import declared_options, flag
from fullpipe.options import PipelineOptions
from fullpipe.training.options import TrainOptions

_OPTIONS = {name: one for name, one in declared_options(TrainOptions).items() if one.panel}
_OF_PIPELINE = declared_options(PipelineOptions).keys()
_VALUE = r"'[^']*'|[\[(][^\])]*[\])]|[\w+-]+(?:[./][\w+-]+)*"
# An argument with its value, or one whose name is no word of English. One within a path, a key or quotes is neither.
_ARGUMENT = re.compile(
    rf"(?<![\w./'\"`(=-])(?<!in Python )(?P<name>{'|'.join(_OPTIONS)})(?:=(?P<value>{_VALUE})|(?![\w/=(-]|\.\w))"
)


def spell_as_flags(message: str) -> str:
    """`lora_rank=4 ...; use fsdp=False` becomes `--lora-rank 4 ...; use --no-fsdp`.

    A message about a job, plan or cluster file stays as it is, since it names that file's keys.
    """
    return message if re.search(r"\.toml\b|^\S+\.json: ", message) else _ARGUMENT.sub(_as_flag, message)


def _as_flag(match: re.Match[str]) -> str:
    name, value = match["name"], match["value"]
    if value is None:
        return flag(name) if "_" in name and name in _OF_PIPELINE else name  # chat_template is also a file's key
    if _OPTIONS[name].kind is bool:
        return flag(f"no_{name}") if value in ("False", "None") else flag(name)
    return f"{flag(name)} {value.strip('[]()').replace(', ', ',').replace(chr(39), '')}"
