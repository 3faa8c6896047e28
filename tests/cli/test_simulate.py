"""`fullpipe simulate`, run as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fullpipe.cli import app
from fullpipe.schedule.families import NAMES


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate(flags, **environment):
    environment = {"COLUMNS": "80", "FORCE_COLOR": None, "NO_COLOR": None, **environment}
    return CliRunner().invoke(app, ["simulate", *flags.split()], env=environment, catch_exceptions=False)


def test_slices_are_timed_numbered_and_drawn():
    found = figures("--schedule 1f1b --pp 8 --microbatches 4 --slices 8 --svg s.svg --trace t.json --html p.html")
    assert (found["microbatches"], found["slices"], found["bubble"]) == (4, 8, pytest.approx(7 / 39))
    assert found["orders"][7][8] == {"kind": "BW", "stage": 7, "microbatch": 0, "slice": 7}
    assert "micro-batch.slice" in Path("s.svg").read_text() and '"BW 3.7"' in Path("t.json").read_text()
    assert "F1.0" in simulate("--schedule 1f1b --pp 2 --microbatches 2 --slices 2").stdout


def figures(flags):
    result = simulate(f"{flags} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_figures_equal_the_closed_forms():
    naive, plain, looped = (
        figures(f"--schedule {name} --microbatches 32") for name in ("naive", "1f1b", "interleaved")
    )
    assert naive["bubble"] == pytest.approx(0.75)
    assert (plain["makespan"], plain["bubble"], plain["bubble_overhead"]) == pytest.approx((105, 3 / 35, 3 / 32))
    assert (plain["version"], plain["placement"], plain["peak_memory"]) == (1, [0, 1, 2, 3], [4, 3, 2, 1])
    assert plain["messages_per_boundary"] == [{"ranks": [rank, rank + 1], "messages": 64} for rank in range(3)]
    assert plain["orders"][3][:2] == [{"kind": kind, "stage": 3, "microbatch": 0} for kind in ("F", "BW")]
    assert plain["gap"] == pytest.approx(105 / plain["lower_bound"] - 1)
    assert (looped["bubble_overhead"], looped["messages"]) == pytest.approx((3 / 64, 7 * 64))


def test_costs_are_three_numbers_or_four():
    assert figures("--schedule naive --pp 2 --microbatches 1 --costs 1,2,3")["makespan"] == 12
    assert figures("--schedule naive --pp 2 --microbatches 1 --costs 1,2,3,0.5")["makespan"] == 13


def test_without_a_schedule_all_are_compared_and_auto_leads():
    result = figures("--memory-limit 4 --costs 1,1.2,0.7,0.1")
    entries = {entry["schedule"]: entry for entry in result["schedules"]}
    assert entries.keys() == set(NAMES)
    assert result["schedule"] == "auto" and result["makespan"] == entries["auto"]["makespan"]
    assert not entries["gpipe"]["fits"] and "limit" in entries["gpipe"]["reason"]
    for entry in entries.values():
        assert not entry["fits"] or (
            max(entry["peak_memory"]) <= 4 and entry["lower_bound"] <= entry["makespan"] + 1e-9
        )


def test_the_comparison_fits_the_terminal_and_names_what_does_not_fit():
    lines = simulate("--chunks 2").stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert any(line.startswith("1f1b") and "does not fit" in line for line in lines)
    assert any(line.startswith("zbv") and "%" in line for line in lines)


def test_colour_is_for_terminals_and_those_who_ask():
    assert "\x1b" not in simulate("--schedule 1f1b").stdout
    assert "\x1b" in simulate("--schedule 1f1b", FORCE_COLOR="1").stdout
    assert "\x1b" not in simulate("--schedule 1f1b", FORCE_COLOR="1", NO_COLOR="1").stdout


def test_a_written_csv_simulates_alike_and_sets_the_sizes():
    written = figures("--schedule zbv --pp 3 --microbatches 5 --csv own.csv --html a.html --svg a.svg --trace a.json")
    read = figures("--schedule own.csv --schedule 1f1b")
    assert (read["orders"], read["makespan"]) == (written["orders"], written["makespan"])
    assert read["schedules"][1]["placement"] == [0, 1, 2]
    assert [Path(name).read_text()[:4] for name in ("a.html", "a.svg", "a.json")] == ["<!do", "<svg", '{"di']


def test_a_function_that_prints_leaves_the_json_whole():
    Path("own.py").write_text("def order(pp, m):\n    print('hello')\n    return [[('F', 0, 0), ('BW', 0, 0)]]\n")
    assert figures("--schedule own.py:order --pp 1 --microbatches 1")["makespan"] == 3


def test_a_file_is_replaced_only_by_force():
    Path("a.svg").write_text("mine")
    assert "--force" in simulate("--schedule 1f1b --svg a.svg").stderr
    assert Path("a.svg").read_text() == "mine"
    assert simulate("--schedule 1f1b --svg a.svg --force").exit_code == 0
    assert Path("a.svg").read_text().startswith("<svg")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--costs 1,2", "1,2"),
        ("--costs 1,,1,1", "1,,1,1"),
        ("--costs 1,-1,1", "-1"),
        ("--costs 1,1,1,nan", "nan"),
        ("--costs 1e308,1,1", "1e308"),
        ("--costs 0,0,0,1", "no work"),
        ("--w-memory 2", "--w-memory 2"),
        ("--memory-limit 0.1", "0.1"),
        ("--memory-limit nan", "nan"),
        ("--schedule gpipe --memory-limit 2", "limit"),
        ("--pp 0", "--pp 0"),
        ("--microbatches 1000000000", "ops"),
        ("--schedule zigzag", "zigzag"),
        ("--schedule absent.csv", "absent.csv"),
        ("--pp 0 --html absent/a.html", "no folder absent"),
        ("--html . --force", "is a folder"),
        ("--html ./a.svg", "also the file for --html"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(flags, cause):
    result = simulate(f"{flags} --svg a.svg")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1 and cause in result.stderr
    assert not list(Path().iterdir())


def test_nothing_heavy_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "fullpipe", "simulate"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert not imported & {"torch", "transformers", "numpy", "jinja2", "rich"}
