"""From declared options to a command's flags, and from what was typed to their values."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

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
    **{name: one for name, one in declared_options(TrainOptions).items() if one.panel},
    "job": Option("A TOML file with any of these options as keys. Flags win over it.", GENERAL, kind=Path),
    "plan": Option("Run the model, layout and order of ops that `fullpipe plan --out` wrote.", GENERAL, kind=Path),
    "recompute_blocks": Option(
        "Blocks to recompute in each stage: one number, or a list such as 4,0.", TUNING, kind=str
    ),
}
_FIRST = ("model", "data", "out", "layout", "batch_size", "seq_len", "steps", "epochs", "lr", "objective")
JOB_FLAGS = {name: JOB_FLAGS[name] for name in _FIRST} | JOB_FLAGS
JOB_FLAGS["pp"] = JOB_FLAGS["pp"]._replace(default_text="torchrun's ranks / (tp × dp), a CSV's, or 1")
# Those of `generate` and `serve`: a pipeline's that concern them, and their own.
MODEL_FLAGS = {
    name: one._replace(default_text="1, or torchrun's") if name == "pp" else one
    for name, one in declared_options(ModelOptions).items()
    if name in options_used_by("serve") or one != declared_options(CommandOptions).get(name)
}


def with_option_flags(options: Mapping[str, Option], after: str | None = None) -> Callable[[Command], Command]:
    """Give a command's `**flags` these options, which its help lists last or `after` one of its own parameters.

    A flag that was left out is None, so that a file can fill it in.
    """

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        own = [one.replace(kind=one.KEYWORD_ONLY) for one in own]
        place = [one.name for one in own].index(after) + 1 if after else len(own)
        order: dict[str | None, int] = {panel: index for index, panel in enumerate(PANELS)}
        names = sorted(options, key=lambda name: order.get(options[name].panel, len(order)))
        own[place:place] = [_parameter(name, options[name]) for name in names]
        vars(command)["__signature__"] = inspect.Signature(own)
        return command

    return decorate


def _parameter(name: str, one: Option) -> inspect.Parameter:
    spelling = f"{flag(name)}/{flag(f'no_{name}')}" if one.kind is bool else flag(name)
    plain = one.default not in (None, ()) and one.default is not False
    shown = one.default_text or (plain and ("on" if one.default is True else str(one.default)))
    typed = typer.Option(
        spelling,
        help=one.help or None,
        show_default=shown,
        readable=False,
        case_sensitive=False,
        rich_help_panel=one.panel,
    )
    annotation: Any = Annotated[one.kind | None, typed]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were given, each in one spelling."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    given |= {name: ",".join(split_list(given[name])) for name in given.keys() & LISTS}
    return given | {name: custom.normalize_name(given[name]) for name in given.keys() & {"schedule"}}


def model_options(model: str, flags: Mapping[str, Any]) -> ModelOptions:
    given = {name: value for name, value in given_flags(flags).items() if name in MODEL_FLAGS}
    given["pp"] = pipeline_ranks(given.get("pp"), given.get("tp", 1), given.get("ep", 1), "1f1b")
    given["partition"] = parse_partition(given.get("partition"))
    return ModelOptions(model, **given)


def pipeline_ranks(pp: int | None, tp: int, dp: int, schedule: str) -> int:
    """`--pp`, which by default takes up the ranks that torchrun started, or else those that a CSV lists."""
    if pp is not None:
        return pp
    if world := joined_world_size():
        return max(1, world // max(1, tp * dp))
    return custom.resolve(schedule, None, None).pp if custom.has_fixed_size(schedule) else 1


def parse_partition(text: str | None, flag: str = "--partition") -> tuple[int, ...] | None:
    if text is None:
        return None
    try:
        return tuple(map(int, split_list(text)))
    except ValueError:
        raise FullpipeError(f"{flag} {text!r} is not a list of block counts; write it like 18,12.") from None


def parse_recompute(everything: bool, blocks: str | None) -> bool | int | tuple[int, ...]:
    """`--recompute` and `--recompute-blocks`, as `Pipeline` takes them."""
    if blocks is None:
        return everything
    if everything:
        raise FullpipeError(f"--recompute means all blocks, but --recompute-blocks says {blocks}; give one of the two.")
    counts = split_list(blocks)
    if not counts or not all(count.isdecimal() for count in counts):
        raise FullpipeError(
            f"--recompute-blocks {blocks!r} is not a count of blocks; write it like 4, or 4,0 by stage."
        )
    return int(counts[0]) if len(counts) == 1 else tuple(map(int, counts))
