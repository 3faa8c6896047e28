"""The `fullpipe` command. A subcommand is one file, which imports torch only once it runs."""

from typing import Annotated

import typer

from fullpipe.cli import check, export, generate, plan, serve, simulate, train
from fullpipe.cli.foreign_flags import FlagHintingCommand
from fullpipe.cli.help import CompactHelpCommand

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=CompactHelpCommand, epilog=check.EXAMPLE, no_args_is_help=True)(check.check)
app.command(cls=FlagHintingCommand, epilog=export.EXAMPLE, no_args_is_help=True)(export.export)
app.command(cls=FlagHintingCommand, epilog=generate.EXAMPLE, no_args_is_help=True)(generate.generate)
app.command(cls=FlagHintingCommand, epilog=plan.EXAMPLE, no_args_is_help=True)(plan.plan)
app.command(cls=FlagHintingCommand, epilog=serve.EXAMPLE, no_args_is_help=True)(serve.serve)
app.command(cls=FlagHintingCommand, epilog=simulate.EXAMPLE)(simulate.simulate)
app.command(cls=CompactHelpCommand, epilog=train.EXAMPLE, no_args_is_help=True)(train.train)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import PackageNotFoundError, version

        try:
            typer.echo(f"fullpipe {version('fullpipe')}")
        except PackageNotFoundError:
            typer.echo("fullpipe, from a source tree that is not installed")
        raise typer.Exit


@app.callback(epilog=train.EXAMPLE)
def _fullpipe(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Pipeline parallelism for unmodified Hugging Face models, with exact gradients."""


def main() -> None:
    app(prog_name="fullpipe")
