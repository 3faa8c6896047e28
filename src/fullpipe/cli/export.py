"""The `fullpipe export` command."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fullpipe.checkpoint import folder
from fullpipe.checkpoint.export_flags import check_export_flags
from fullpipe.cli.errors import one_line_errors
from fullpipe.declaring import declared_options
from fullpipe.errors import FullpipeError
from fullpipe.launch.preflight import check_model_path, first_line
from fullpipe.options import PipelineOptions

EXAMPLE = "Example: fullpipe export runs/first --out my-model --dtype bf16"
_PATH_HELP = "A run's folder, a checkpoint, or an adapter's folder or hub name."
_DTYPE_HELP = "The type to store the weights in: fp32, bf16 or fp16."
_BASE_HELP = "Where the base model is now, or other weights to merge into."
_TRUST_HELP = declared_options(PipelineOptions)["trust_remote_code"].help
_NO_SOURCE_HELP = "Write the trained weights alone, if the source model is gone for good."


def export(
    path: Annotated[Path | None, Argument(metavar="CHECKPOINT", help=_PATH_HELP, show_default=False)] = None,
    *,
    out: Annotated[Path, Option(help="Where to write the model, as a folder.", show_default=False)],
    checkpoint: Annotated[Path | None, Option(help="The same as CHECKPOINT.", show_default=False)] = None,
    dtype: Annotated[str | None, Option(help=_DTYPE_HELP, show_default="as the run saves them")] = None,
    merge: Annotated[bool, Option("--merge", help="Fold a LoRA adapter into its base model.")] = False,
    best: Annotated[bool, Option("--best", help="Take the checkpoint that train --keep-best kept.")] = False,
    base: Annotated[str | None, Option(help=_BASE_HELP, show_default=False)] = None,
    force: Annotated[bool, Option("--force", help="Replace a model that is in --out.")] = False,
    trust_remote_code: Annotated[bool, Option(help=_TRUST_HELP)] = False,
    without_source: Annotated[bool, Option("--without-source", help=_NO_SOURCE_HELP)] = False,
) -> None:
    """Turn a run, a checkpoint or an adapter into a Hugging Face folder, in one process."""
    with one_line_errors():
        chosen = path or checkpoint
        if chosen is None or (checkpoint and checkpoint != chosen):
            raise FullpipeError("name one checkpoint, as in `fullpipe export runs/first --out my-model`.")
        _check_flags(chosen, out, dtype, force, base)
        typer.echo(first_line(f"exporting {chosen} to {out}"))
        from fullpipe.progress import importing

        with importing():
            from fullpipe.checkpoint.pretrained.export import best_checkpoint
            from fullpipe.checkpoint.pretrained.export import export as write

        chosen = best_checkpoint(chosen) if best else chosen
        lines = write(chosen, out, dtype and dtype.lower(), merge, force, base, trust_remote_code, without_source)
        typer.echo("\n".join(lines))


def _check_flags(path: Path, out: Path, dtype: str | None, force: bool, base: str | None) -> None:
    """Raises FullpipeError for what can be refused without waiting for torch."""
    check_export_flags(out.expanduser(), dtype and dtype.lower(), force)
    check_model_path(base)
    path = path.expanduser()
    may_be_on_hub = len(path.parts) == 2 and not os.path.lexists(path.parts[0])
    if not (may_be_on_hub or os.path.lexists(path)):
        folder.locate(path)  # which says what to pass
