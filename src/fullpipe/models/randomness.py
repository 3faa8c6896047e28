"""Seeds that depend on what is computed, and not on the rank or the order in which it is computed."""

import hashlib

import torch


def derive_seed(*parts: int | str) -> int:
    """Returns a 56-bit seed that is a stable hash of `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def reseed(device: torch.device, *parts: int | str) -> None:
    """Seeds the device's generator from `parts`. Unlike `torch.manual_seed`, this is quick enough for every block."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(derive_seed(*parts))
