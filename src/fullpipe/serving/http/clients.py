"""Tell clients apart, by their address and the request's `user`."""

import hashlib
import ipaddress
from contextlib import suppress

from fastapi import Request

from fullpipe.generation.fairness import Client


def remote_host(request: Request) -> str:
    """Behind a proxy in FORWARDED_ALLOW_IPS, uvicorn has put the address from X-Forwarded-For here."""
    return request.client.host if request.client else ""


def client_id(host: str, name: str) -> Client:
    """One machine can take any address of its IPv6 /64, so those count as the users of one address."""
    network = host
    with suppress(ValueError):
        address = ipaddress.IPv6Address(host)
        network = str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
    user = hashlib.blake2b(f"{host} {name}".encode(errors="surrogatepass"), digest_size=16)
    return network, user.hexdigest()
