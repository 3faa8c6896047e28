"""The error that fullpipe raises for input it cannot work with."""

from fullpipe.limits import limit_complaint


class FullpipeError(ValueError):
    """Input that fullpipe refuses. The message names the cause and what would work."""


def check_count(name: str, value: object) -> None:
    """Refuse all but a whole number from 1 up to the limit that `name` has in `fullpipe.limits`, if it has one."""
    if type(value) is not int or value < 1:
        raise FullpipeError(f"{name}={value!r} must be a whole number, 1 or more.")
    if fault := limit_complaint(name, value):
        raise FullpipeError(f"{name}={value} {fault}.")


def summarize_error(error: BaseException) -> str:
    """Another library's message, fit to quote inside one of ours."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
