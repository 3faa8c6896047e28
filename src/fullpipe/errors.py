"""The error that fullpipe raises for input it cannot work with."""

from collections.abc import Iterator
from contextlib import contextmanager

from fullpipe.limits import limit_complaint


class FullpipeError(ValueError):
    """The error for input that fullpipe refuses. Its message names the cause and what would work."""


def check_count(name: str, value: object) -> None:
    """Raises FullpipeError unless `value` is a whole number from 1 up to the limit, if any, in `fullpipe.limits`."""
    if type(value) is not int or value < 1:
        raise FullpipeError(f"{name}={value!r} must be a whole number, 1 or more.")
    if fault := limit_complaint(name, value):
        raise FullpipeError(f"{name}={value} {fault}.")


def summarize_error(error: BaseException) -> str:
    """Returns another library's error message as one short line, to quote inside a FullpipeError."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


@contextmanager
def translate_errors(problem: str, advice: str, *kinds: type[Exception]) -> Iterator[None]:
    """Re-raises an error of these kinds, by default of any, as a FullpipeError: "problem (its message); advice"."""
    caught = kinds or (Exception,)
    try:
        yield
    except caught as error:
        raise FullpipeError(f"{problem} ({summarize_error(error)}); {advice}") from error
