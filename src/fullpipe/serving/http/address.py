"""The API server's listening socket."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fullpipe.errors import FullpipeError
from fullpipe.serving.options import ServeOptions


def resolve_address(options: ServeOptions) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """Returns the address to listen on. Refuses a public one without an API key or --allow-unauthenticated."""
    with _explain_socket_errors(options):
        found = socket.getaddrinfo(options.host.strip("[]"), options.port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (options.api_key or options.allow_unauthenticated or ipaddress.ip_address(address[0]).is_loopback):
        raise FullpipeError(
            f"anyone who can reach --host {options.host} could use this server, since it has no API key; "
            "set FULLPIPE_API_KEY or --api-key, or ask for an open server with --allow-unauthenticated."
        )
    return family, address


def bind_socket(options: ServeOptions) -> socket.socket:
    """Returns a bound socket that does not listen yet, so that clients are refused at once while the model loads."""
    family, address = resolve_address(options)
    with _explain_socket_errors(options), ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        on_failure.pop_all()
    return listener


@contextmanager
def _explain_socket_errors(options: ServeOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise FullpipeError(
            f"cannot listen on {options.host}, port {options.port} ({getattr(error, 'strerror', None) or error}); "
            "use an address of this machine, and another --port or --port 0 for a free one."
        ) from None
