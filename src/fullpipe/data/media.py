"""Refuses images, audio and video: a model that is trained on only the text around them learns to answer blind."""

import re
from collections.abc import Mapping
from typing import Any

from fullpipe.data.fields import is_blank, iter_strings, maybe_parse_json
from fullpipe.errors import FullpipeError

_KINDS = "image|img|picture|photo|screenshot|audio|speech|video"
_FIELD = re.compile(rf"(\w+_)?({_KINDS})s?(_?(url|path|file|filename|bytes|data|base64)s?|_?\d+)?|pixel_values\w*")
_PLACEHOLDER = re.compile(rf"<\|?(start_of_)?({_KINDS})(_\w+)?\|?>|\[IMG\]", re.IGNORECASE)
_FILE = re.compile(
    r"data:(image|audio|video)/|.{1,1000}\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|avi|mov|mkv|webm)\Z",
    re.IGNORECASE,
)


def media_error(where: str, what: str) -> FullpipeError:
    return FullpipeError(
        f"{where}: {what}, but only text is read, so the model would learn to answer without it; "
        "remove the rows that have images, audio, video or files."
    )


def is_media_part(part: Mapping[str, Any]) -> bool:
    return str(part["type"]).removeprefix("input_").removesuffix("_url") in ("image", "audio", "video", "file")


def is_media_field(name: str) -> bool:
    """Returns whether a column is named like one that holds media, such as `image_url`."""
    return bool(_FIELD.fullmatch(name))


def has_placeholder(text: str) -> bool:
    """Returns whether the text marks the place of an image or other media, as `<image>` does."""
    return bool(_PLACEHOLDER.search(text))


def refuse_media_fields(fields: Mapping[str, Any], where: str, used: object = None) -> None:
    """Raises FullpipeError if a row or a message has media. A number or a boolean, as in `num_images`, is allowed.

    Where the `used` text has a placeholder, a field of any name is refused if it names a media file.
    """
    for name in filter(is_media_field, fields):
        value = maybe_parse_json(fields[name])
        if not is_blank(value) and not isinstance(value, int | float) and str(value).lower() not in ("true", "false"):
            raise media_error(where, f"it has {name!r}")
    for name, value in fields.items() if used else ():
        if any(map(_FILE.match, iter_strings(value))) and any(map(has_placeholder, iter_strings(used))):
            raise media_error(where, f"it has {name!r}")
