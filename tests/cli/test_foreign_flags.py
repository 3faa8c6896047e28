import pytest
import typer
from typer.testing import CliRunner

from fullpipe.cli import app, foreign_flags


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("train --learning-rate 1e-4", "use --lr."),
        ("train --learning_rate=1e-4", "use --lr."),
        ("train --max-length 99", "use --seq-len."),
        ("check --gradient-checkpointing", "use --recompute."),
        ("train --gradient-accumulation-steps 4", "use --batch-size, which counts the sequences of a whole step"),
        ("train --tensorboard", "use --report-to tensorboard."),
        ("train --lora_rank 4", "use --lora-rank."),
        ("plan --seq-length 4", "use --seq-len."),
        ("serve --tensor-parallel-size 2", "use --tp."),
    ],
)
def test_another_tools_flag_is_answered_with_ours(line, advice):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 2 and advice in result.output and len(result.output.splitlines()) == 1


def test_a_command_advises_no_flag_that_it_lacks():
    result = CliRunner().invoke(app, ["simulate", "--learning-rate", "1"])
    assert result.exit_code == 2 and "--lr" not in result.output


def test_the_table_leads_from_flags_that_no_command_has_to_those_that_one_has():
    names = {one.name for command in typer.main.get_command(app).commands.values() for one in command.params}
    assert {ours for ours, _ in foreign_flags._EQUIVALENTS.values()} <= names
    assert not foreign_flags._EQUIVALENTS.keys() & names
