"""Declares options as dataclass fields, validates their values, and spells them as flags."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, field, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

from fullpipe.errors import FullpipeError
from fullpipe.limits import limit_complaint
from fullpipe.schedule.families.limits import check_num_ops, check_slices

# The panels of `--help`, in their order.
PANELS = GENERAL, DATA, OPTIMIZER, LORA, EVALUATION, LONG_RUNS, SERVER, METHOD, LAYOUT, TUNING = (
    "Options",
    "Data",
    "Optimizer",
    "LoRA",
    "Evaluation and logging",
    "Long runs",
    "Server",
    "Method",
    "Layout",
    "Memory and speed",
)
# "serve" stands for `generate` too. "plan file" means that a plan holds the value, and that no flag may contradict it.
Use = Literal["serve", "plan", "plan file"]
PLANNED: tuple[Use, ...] = ("plan", "plan file")
EVERYWHERE: tuple[Use, ...] = ("serve", *PLANNED)
_NUMBERS = {int: (Integral, "a whole number"), float: (Real, "a number")}


class Check(NamedTuple):
    """A test of an option's value, and the words with which a value that fails it is refused."""

    is_valid: Callable[[Any], bool]
    complaint: str  # what follows the option and its value in a refusal


def at_least(least: int) -> Check:
    return Check(lambda value: value >= least, f"is too small; use {least} or more")


def within(is_valid: Callable[[float], bool], valid: str) -> Check:
    """Returns a range check, whose error message describes the allowed values as `valid`."""
    return Check(is_valid, f"is out of range; use {valid}")


class Option(NamedTuple):
    """The declaration of an option: its help, its validation, and the commands and files that take it."""

    help: str
    panel: str | None = None  # without one there is no flag
    check: Check | None = None
    flag_check: Check | None = None  # for the flag alone, where `Pipeline` takes more or has a refusal of its own
    also: tuple[Use, ...] = ()  # beside `train` and `check`, which take every flag
    kind: Any = None  # the flag's type, if it is not the field's
    default_text: str | None = None  # the default in words
    doc: str | None = None  # for `help(Pipeline)`, where Python takes more than the flag
    searched: bool = False  # whether the planner chooses the value, unless the user pins it
    metavar: str | None = None
    default: Any = None


def option(default: Any, help: str, panel: str | None = None, check: Check | None = None, **more: Any) -> Any:
    """Returns a dataclass field that carries an `Option`. `more` are further fields of `Option`."""
    return field(default=default, metadata={"option": Option(help, panel, check, **more)})


def declared_options(cls: type) -> dict[str, Option]:
    """Returns a dataclass's options in its `listing_order`. A field that only changes a type or default inherits."""
    options = {}
    for base in reversed(cls.__mro__[:-1]):
        for member in fields(base):
            if declared := member.metadata.get("option"):
                kind = get_args(member.type)[0] if type(None) in get_args(member.type) else member.type
                options[member.name] = declared._replace(kind=declared.kind or kind)
    defaults = {member.name: member.default for member in fields(cls) if member.default is not MISSING}
    names = dict.fromkeys([*getattr(cls, "listing_order", ()), *options])
    return {name: options[name]._replace(default=defaults.get(name)) for name in names if name in options}


def split_list(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """Returns the items of a list that was typed with commas or spaces, as a repeated flag, or both."""
    texts = [value] if isinstance(value, str) else value or ()
    return tuple(item for text in texts for item in str(text).strip("[]() ").replace(",", " ").split())


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def to_argv(name: str, value: Any) -> list[str]:
    """Returns the command-line words that give an option this value. None and False give no words."""
    if value is None or isinstance(value, bool):
        return [flag(name)] if value else []
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return [flag("recompute_blocks" if name == "recompute" else name), text]


def check_flags(options: Mapping[str, Option], values: Mapping[str, Any]) -> None:
    """Raises FullpipeError, naming the flag, if a value fails its option's check or exceeds its limit."""
    for name, declared in options.items():
        check, value = declared.flag_check or declared.check, values.get(name)
        if check and value is not None and not check.is_valid(value):
            raise FullpipeError(f"{flag(name)} {value} {check.complaint}.")
    _check_limits(values, lambda name, value: f"{flag(name)} {value}")


def check_arguments(options: Mapping[str, Option], values: Mapping[str, Any]) -> None:
    """Like `check_flags` for the arguments of a Python call, whose numeric types are checked too."""
    for name, declared in options.items():
        if (value := values[name]) is None:
            continue
        kind, wanted = _NUMBERS.get(declared.kind, (None, ""))
        if kind and (isinstance(value, bool) or not isinstance(value, kind)):
            raise FullpipeError(f"{name}={value!r} must be {wanted}.")
        if declared.check and not declared.check.is_valid(value):
            raise FullpipeError(f"{name}={value!r} {declared.check.complaint}.")
    _check_limits(values, lambda name, value: f"{name}={value!r}")


def _check_limits(values: Mapping[str, Any], spell: Callable[[str, Any], str]) -> None:
    """Raises FullpipeError if sizes exceed their limits, alone or together. `spell` writes one as it was given."""
    for name, value in values.items():
        if complaint := limit_complaint(name, value):
            raise FullpipeError(f"{spell(name, value)} {complaint}.")
    pp, microbatches, chunks, slices = (values.get(name) or 1 for name in ("pp", "microbatches", "chunks", "slices"))
    if seq_len := values.get("seq_len"):
        check_slices(slices, seq_len, spell("slices", slices))
    check_num_ops(pp, microbatches, chunks, slices)
