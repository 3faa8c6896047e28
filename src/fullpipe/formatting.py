"""Formats numbers, times and sizes for people to read."""


def format_number(value: float) -> str:
    """Returns about four significant digits, with no exponent at everyday sizes."""
    return f"{value:.0f}" if 1e4 <= value < 1e12 else f"{value:.4g}" if value < 100 else f"{value:.5g}"


def format_duration(value: float, seconds: bool) -> str:
    """Returns a time with "s" or "ms" if it is in `seconds`, and otherwise as a bare number."""
    if not seconds:
        return format_number(value)
    return f"{format_number(value)} s" if value >= 1 else f"{format_number(value * 1000)} ms"


def format_rough_duration(seconds: float) -> str:
    """Returns a time to four digits at most, which is more than a prediction is good for."""
    return format_duration(float(f"{seconds:.4g}"), seconds=True)


def byte_unit(value: float) -> tuple[str, float]:
    """Returns the name of the decimal unit that suits this many bytes, and the bytes in that unit."""
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    return next(((name, unit) for name, unit in units if value >= 0.9995 * unit), ("B", 1.0))


def format_bytes(value: float) -> str:
    """Returns a size to three digits with a decimal unit, as in 1.25 GB."""
    name, unit = byte_unit(value)
    return f"{value / unit:.3g} {name}"


def format_count(value: float) -> str:
    """Returns a count to three digits with a suffix, as in 70.6B."""
    for suffix, unit in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * unit:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}"


def pluralize(number: int, noun: str) -> str:
    """Returns the number and the noun, as in "1 row" or "8 micro-batches"."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"
