"""Parses sizes, rates and times as people type them. GB is decimal and GiB is binary.

Each function takes the text, and the name of its flag or key for the error message.
"""

import re
from decimal import Decimal

from fullpipe.errors import FullpipeError

_QUANTITY = re.compile(r"([+-]?(?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?)\s*(.*)", re.DOTALL)
_SIZE = re.compile(r"(?:([kmgtp])(i?))?(?:b|bytes?)?", re.IGNORECASE)
_BANDWIDTH = re.compile(r"(?:([kmgtp])(i?))?(b|bits?|bytes?)(ps|/s|/sec)", re.IGNORECASE)
_FLOPS = re.compile(r"([kmgtp])?flops?(?:/s)?|([kmgtp])f?", re.IGNORECASE)
_TIME = re.compile(r"([nuµμm]?)s(?:ecs?)?", re.IGNORECASE)
_TIME_EXPONENTS = {"": 0, "m": -3, "u": -6, "µ": -6, "μ": -6, "n": -9}
_LARGEST = 1e30


def parse_size(text: object, name: str = "size") -> int:
    """Returns a size such as "80GB" in bytes. Memory is never counted in bits, so the case of the B does not matter."""
    example = "80GB or 80GiB"
    number, unit = _split(text, name, _SIZE, example)
    return int(_in_range((number * _scale(unit[1], unit[2])).to_integral_value(), 1, text, name, example))


def parse_bandwidth(text: object, name: str = "bandwidth") -> float:
    """Returns a bandwidth such as "400Gbps" or "50GB/s" in bytes a second."""
    example = "400Gbps (bits) or 50GB/s (bytes)"
    number, unit = _split(text, name, _BANDWIDTH, example)
    prefix, binary, word, per = unit.groups()
    # Where a unit is typed all in one case, its b says nothing. Only "gbps" is bits by custom.
    all_lower = word == "b" and per != "ps" and prefix and prefix.islower() and prefix != "k"
    if all_lower or (word == "B" and per.isupper()):
        raise FullpipeError(f"{name} {text!r} could mean bits or bytes; write it like {example}.")
    bits = word == "b" or word.lower().startswith("bit")
    return float(_in_range(number * _scale(prefix, binary) / (8 if bits else 1), 1, text, name, example))


def parse_flops(text: object, name: str = "rate") -> float:
    example = "989TFLOPS"
    number, unit = _split(text, name, _FLOPS, example)
    return float(_in_range(number * _scale(unit[1] or unit[2], None), 1, text, name, example))


def parse_seconds(text: object, name: str = "time") -> float:
    example = "5us or 0.2ms"
    number, unit = _split(text, name, _TIME, example)
    return float(_in_range(number.scaleb(_TIME_EXPONENTS[unit[1].lower()]), 0, text, name, example))


def _split(text: object, name: str, units: re.Pattern[str], example: str) -> tuple[Decimal, re.Match[str]]:
    """Returns a quantity's number and the match of its unit. Raises FullpipeError if either is malformed."""
    quantity = _QUANTITY.fullmatch(str(text).strip())
    if not quantity:
        fault = "is not a number with a unit"
    elif not quantity[2]:
        fault = "has no unit"
    elif "," in quantity[2]:
        fault = "has a comma, which could mark decimals or thousands"
    elif unit := units.fullmatch("".join(quantity[2].split())):
        return Decimal(quantity[1].replace("_", "")), unit
    else:
        fault = f"has the unit {quantity[2]!r}, which does not fit here"
    raise FullpipeError(f"{name} {text!r} {fault}; write it like {example}.")


def _scale(prefix: str | None, binary: str | None) -> Decimal:
    """Returns the factor of a prefix such as G, or Gi if `binary`."""
    return Decimal(1024 if binary else 1000) ** ("kmgtp".index(prefix.lower()) + 1 if prefix else 0)


def _in_range(value: Decimal, least: int, text: object, name: str, example: str) -> Decimal:
    if not least <= value <= _LARGEST:
        fault = "negative" if value < 0 else "too small" if value < least else "too large"
        raise FullpipeError(f"{name} {text!r} is {fault}; write it like {example}.")
    return value
