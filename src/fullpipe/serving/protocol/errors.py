"""Errors in OpenAI's format."""

from collections.abc import Iterator
from contextlib import contextmanager

from fullpipe.errors import FullpipeError
from fullpipe.serving.tokenizing import TooLongError

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


@contextmanager
def as_bad_request(param: str | None) -> Iterator[None]:
    """Turns a FullpipeError into a 400 error about the request's field `param`."""
    try:
        yield
    except TooLongError as error:
        message = f"{error}, which is over this server's maximum context length; shorten it."
        raise ApiError(400, message, param, "context_length_exceeded") from None
    except FullpipeError as error:
        raise ApiError(400, str(error), param, "invalid_value") from None
