"""Turns declared options into typer flags, and parses what was typed into their values."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from fullpipe.config import SELECTIVE
from fullpipe.costs.partition import Recompute
from fullpipe.declaring import GENERAL, PANELS, TUNING, Option, declared_options, flag, split_list
from fullpipe.errors import FullpipeError
from fullpipe.launch.launcher import joined_world_size
from fullpipe.options import CommandOptions, options_used_by
from fullpipe.schedule.families import custom
from fullpipe.serving.options import ModelOptions
from fullpipe.training.options import TrainOptions

Command = TypeVar("Command", bound=Callable[..., None])

MODEL_HELP = (
    "A model's hub name or folder; or, to start from scratch, a config.json or one of the shapes "
    "llama3-8b, llama3-70b, llama3-405b, gpt-1t, deepseek-v3 and qwen3-235b-a22b."
)
ServedModel = Annotated[
    str, typer.Option(help="A model's hub name or folder, or those of a LoRA adapter that names its base.")
]

LISTS = frozenset({"lora_targets", "modules_to_save", "report_to", "data_weights"})

# Those of `train`, which are also the keys of a job file.
JOB_FLAGS = {
    "model": Option(MODEL_HELP, GENERAL, kind=str, default_text="the plan's"),
    **{name: option for name, option in declared_options(TrainOptions).items() if option.panel},
    "job": Option("A TOML file with any of these options as keys. Flags win over it.", GENERAL, kind=Path),
    "plan": Option("Run the model, layout and order of ops that `fullpipe plan --out` wrote.", GENERAL, kind=Path),
    "recompute_blocks": Option(
        "Blocks to recompute in each stage: a number, selective, or a list such as 4,selective,0.", TUNING, kind=str
    ),
}
_FIRST = ("model", "data", "out", "layout", "batch_size", "seq_len", "steps", "epochs", "lr", "objective")
JOB_FLAGS = {name: JOB_FLAGS[name] for name in _FIRST} | JOB_FLAGS
JOB_FLAGS["pp"] = JOB_FLAGS["pp"]._replace(default_text="torchrun's ranks / (tp × dp), a CSV's, or 1")
# Those of `generate` and `serve`: a pipeline's that concern them, and their own.
MODEL_FLAGS = {
    name: option._replace(default_text="1, or torchrun's") if name == "pp" else option
    for name, option in declared_options(ModelOptions).items()
    if name in options_used_by("serve") or option != declared_options(CommandOptions).get(name)
}


def with_option_flags(options: Mapping[str, Option], after: str | None = None) -> Callable[[Command], Command]:
    """Returns a decorator that replaces a command's `**flags` by a flag for each of these options.

    Help lists them last, or `after` one of its own parameters. A flag that was left out is None, so that a file can
    fill it in.
    """

    def decorate(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
        place = [parameter.name for parameter in parameters].index(after) + 1 if after else len(parameters)
        order: dict[str | None, int] = {panel: index for index, panel in enumerate(PANELS)}
        names = sorted(options, key=lambda name: order.get(options[name].panel, len(order)))
        parameters[place:place] = [_parameter(name, options[name]) for name in names]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        return command

    return decorate


def _parameter(name: str, option: Option) -> inspect.Parameter:
    spelling = f"{flag(name)}/{flag(f'no_{name}')}" if option.kind is bool else flag(name)
    plain = option.default not in (None, ()) and option.default is not False
    shown = option.default_text or (plain and ("on" if option.default is True else str(option.default)))
    typed = typer.Option(
        spelling,
        help=option.help or None,
        metavar=option.metavar,
        show_default=shown,
        readable=False,
        case_sensitive=False,
        rich_help_panel=option.panel,
    )
    annotation: Any = Annotated[option.kind | None, typed]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags that were given, with lists and schedule names in one spelling."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    given |= {name: ",".join(split_list(given[name])) for name in given.keys() & LISTS}
    return given | {name: custom.normalize_name(given[name]) for name in given.keys() & {"schedule"}}


def model_options(model: str, flags: Mapping[str, Any]) -> ModelOptions:
    given = {name: value for name, value in given_flags(flags).items() if name in MODEL_FLAGS}
    given["pp"] = pipeline_ranks(given.get("pp"), given.get("tp", 1), given.get("ep", 1), "1f1b")
    given["partition"] = parse_partition(given.get("partition"))
    return ModelOptions(model, **given)


def pipeline_ranks(pp: int | None, tp: int, dp: int, schedule: str) -> int:
    """Returns `--pp`, which by default takes up the ranks that torchrun started, or else those that a CSV lists."""
    if pp is not None:
        return pp
    if world := joined_world_size():
        return max(1, world // max(1, tp * dp))
    return custom.resolve_schedule(schedule, None, None).pp if custom.has_fixed_size(schedule) else 1


def parse_partition(text: str | None, flag: str = "--partition") -> tuple[int, ...] | None:
    """Returns the block counts in a text such as "18,12". `flag` names it in the error."""
    if text is None:
        return None
    try:
        return tuple(map(int, split_list(text)))
    except ValueError:
        raise FullpipeError(f"{flag} {text!r} is not a list of block counts; write it like 18,12.") from None


def parse_recompute(everything: bool, blocks: str | None) -> Recompute:
    """Returns `Pipeline`'s `recompute` for the flags `--recompute` and `--recompute-blocks`."""
    if blocks is None:
        return everything
    if everything:
        raise FullpipeError(f"--recompute means all blocks, but --recompute-blocks says {blocks}; give one of the two.")
    words = split_list(blocks.lower())
    if not words or not all(word.isdecimal() or word == SELECTIVE for word in words):
        raise FullpipeError(
            f"--recompute-blocks {blocks!r} is not a count of blocks; write it like 4 or {SELECTIVE}, or 4,0 by stage."
        )
    entries = tuple(word if word == SELECTIVE else int(word) for word in words)
    return entries[0] if len(entries) == 1 else entries
