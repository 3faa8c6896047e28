"""Identifying clients, and reading their request bodies in bounded memory and without holding up other clients."""

import asyncio
import hashlib
import ipaddress
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import TypeVar

from fastapi import Request

from fullpipe.generation.fairness import Client
from fullpipe.serving.fair_semaphore import FairSemaphore
from fullpipe.serving.options import ServeOptions
from fullpipe.serving.protocol.errors import ApiError

T = TypeVar("T")

LARGE_BODY_BYTES = 1 << 15
LARGE_BODY_COOLDOWN = 3  # so one client's large bodies keep a thread busy for a quarter of the time
_MAX_UPLOADS = 4  # large bodies of like size that one address sends at once. The others wait in their sockets.
_UPLOAD_SECONDS = 60


class BodyReader:
    """Reads and parses request bodies, sharing the upload slots and the parser fairly between client addresses.

    `user` is not known yet, so an address's small bodies queue by route and its large ones by size.
    """

    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self._uploading = FairSemaphore(_MAX_UPLOADS)
        self._small, self._large = FairSemaphore(), FairSemaphore(cooldown=LARGE_BODY_COOLDOWN)

    async def read(self, request: Request, parse: Callable[[bytes], T], is_quick: bool) -> tuple[T, int]:
        """Returns `parse(body)` and the body's length. It parses in a thread, unless quick and small."""
        # A browser lets any page post a form to loopback, but not JSON.
        if "origin" in request.headers and not request.headers.get("content-type", "").startswith("application/json"):
            raise ApiError(400, "a request from a web page must have Content-Type: application/json.")
        body, parts = bytearray(), request.stream()
        if await self._read_up_to(body, parts, LARGE_BODY_BYTES):
            if is_quick:
                return parse(bytes(body)), len(body)
            client = client_id(remote_host(request), request.url.path)
            return await self._small.run_in_thread(client, parse, bytes(body)), len(body)
        length = int(request.headers.get("content-length") or self._options.max_body_bytes)
        self._check_length(length)
        client = client_id(remote_host(request), str(length.bit_length() // 2))
        if self._uploading.num_waiting(client) >= self._options.max_requests:
            message = "too many large bodies from this address are waiting; try again soon."
            raise ApiError(429, message, code="queue_full")
        async with self._uploading.acquire(client):
            await self._read_up_to(body, parts, self._options.max_body_bytes)
            return await self._large.run_in_thread(client, parse, bytes(body)), len(body)

    async def _read_up_to(self, body: bytearray, parts: AsyncIterator[bytes], limit: int) -> bool:
        """Reads into `body` until the upload ends, and returns True, or until it exceeds `limit`, and returns False."""
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for part in parts:
                    body += part
                    self._check_length(len(body))
                    if len(body) > limit:
                        return False
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {_UPLOAD_SECONDS} seconds; send it again.") from None
        return True

    def _check_length(self, length: int) -> None:
        if length > (limit := self._options.max_body_bytes):
            raise ApiError(413, f"the body is over the limit of {limit} bytes; send less.", code="request_too_large")


def remote_host(request: Request) -> str:
    """Returns the client's IP address. Behind a proxy in FORWARDED_ALLOW_IPS, that is from X-Forwarded-For."""
    return request.client.host if request.client else ""


def client_id(host: str, name: str) -> Client:
    """Returns the (address, user) by which fairness is counted. The hosts of an IPv6 /64 are one address's users."""
    network = host
    with suppress(ValueError):
        address = ipaddress.IPv6Address(host)
        network = str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
    user = hashlib.blake2b(f"{host} {name}".encode(errors="surrogatepass"), digest_size=16)
    return network, user.hexdigest()
