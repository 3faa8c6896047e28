"""A `--help` with about a line a flag, for the commands that have dozens."""

from collections import defaultdict
from pathlib import Path
from shutil import get_terminal_size
from typing import Any, Literal, get_args, get_origin

import typer

from fullpipe.cli.foreign_flags import FlagHintingCommand
from fullpipe.cli.options import JOB_FLAGS

_MAX_WIDTH = 120
_METAVARS = {bool: "", int: " N", float: " X", Path: " PATH"}


class CompactHelpCommand(FlagHintingCommand):
    """A command whose --help groups its flags by panel, with about one line for each."""

    def format_help(self, ctx: Any, unused: Any) -> None:
        """Prints the help itself, as typer's own method does, and so ignores the formatter that it is given."""
        formatter = ctx.make_formatter()
        formatter.width = max(60, min(_MAX_WIDTH, get_terminal_size((_MAX_WIDTH, 0)).columns))
        self.format_usage(ctx, formatter)
        formatter.write_paragraph()
        formatter.write_text(f"{self.help} A switch is turned off with --no-, as in --no-pack.")
        panels: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for option in self.params:
            panels[getattr(option, "rich_help_panel", "")].append(_help_row(option))
        for panel, rows in panels.items():
            with formatter.section(panel):
                if any(text for _, text in rows):
                    formatter.write_dl(rows)
                else:
                    formatter.write_text(" ".join(name.split()[0] for name, _ in rows))
        formatter.write_paragraph()
        typer.echo(f"{formatter.getvalue()}{self.epilog}")


def _help_row(option: Any) -> tuple[str, str]:
    kind, text = JOB_FLAGS[option.name].kind, option.help or ""
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    if text and any(choice not in text for choice in choices):
        text += f" One of {', '.join(choices)}."
    default = f" [{option.show_default}]" if isinstance(option.show_default, str) else ""
    return option.opts[0] + _METAVARS.get(kind, " TEXT"), text + default
