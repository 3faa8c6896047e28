"""Rewrites `Pipeline`'s argument names as flags in the errors that a command prints."""

import re

from fullpipe.declaring import declared_options, flag
from fullpipe.options import PipelineOptions
from fullpipe.training.options import TrainOptions

_OPTIONS = {name: option for name, option in declared_options(TrainOptions).items() if option.panel}
_PIPELINE_ARGUMENTS = declared_options(PipelineOptions).keys()
_VALUE = r"'[^']*'|[\[(][^\])]*[\])]|[\w+-]+(?:[./][\w+-]+)*"
# An argument with its value, or one whose name is no word of English. One within a path, a key or quotes is neither.
_ARGUMENT = re.compile(
    rf"(?<![\w./'\"`(=-])(?<!in Python )(?P<name>{'|'.join(_OPTIONS)})(?:=(?P<value>{_VALUE})|(?![\w/=(-]|\.\w))"
)


def spell_as_flags(message: str) -> str:
    """Returns `message` with arguments as flags: `lora_rank=4 ... fsdp=False` becomes `--lora-rank 4 ... --no-fsdp`.

    A message about a job, plan or cluster file stays as it is, since it names that file's keys.
    """
    return message if re.search(r"\.toml\b|^\S+\.json: ", message) else _ARGUMENT.sub(_as_flag, message)


def _as_flag(match: re.Match[str]) -> str:
    name, value = match["name"], match["value"]
    if value is None:
        return flag(name) if "_" in name and name in _PIPELINE_ARGUMENTS else name  # chat_template is also a file's key
    if _OPTIONS[name].kind is bool:
        return flag(f"no_{name}") if value in ("False", "None") else flag(name)
    return f"{flag(name)} {value.strip('[]()').replace(', ', ',').replace(chr(39), '')}"
