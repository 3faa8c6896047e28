"""Random numbers that depend on what is computed, not on where or when."""

import hashlib

import torch


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def reseed(device: torch.device, *parts: int | str) -> None:
    """Seed the device's generator. Unlike `torch.manual_seed`, this is quick enough to do for every block."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(derive_seed(*parts))
