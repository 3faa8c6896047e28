"""`python -m benchmarks.features` runs, and finds that fullpipe and its peers give the same results."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.features.contest import WORK, Contest, Row, Run, require_equal, run_contest


def entrant(name, seconds, calls, result="same"):
    return lambda: calls.append(name) or Run({WORK: seconds}, result)


def test_entrants_alternate_and_the_fastest_peer_counts():
    calls = []
    row = Row("saving", "Pipeline", WORK, entrant("ours", 2.0, calls))
    peers = {"slow": entrant("slow", 8.0, calls), "fast": entrant("fast", 3.0, calls)}
    contest = Contest("tiny", "1M", [row], peers, lambda *results: require_equal("tensors", *results), ["slow"])
    (line,) = run_contest(contest, [row], rounds=2, every_setting=True)
    assert line[4:] == ("fast", "3", "2", "1.50 (1.50–1.50)", "equal tensors")
    assert calls == ["ours", "slow", "fast", "slow", "fast", "ours"]
    assert run_contest(contest, [row], rounds=1, every_setting=False)[0][4] == "slow"
    with pytest.raises(AssertionError, match="the tensors differ"):
        run_contest(contest, [row._replace(ours=entrant("ours", 2.0, calls, "other"))], 1, every_setting=False)


@pytest.mark.parametrize(
    ("only", "rows"),
    [
        pytest.param("^DPO|chats Pipeline|loading|merging|generating Pipeline", 6, marks=pytest.mark.sweep),
        pytest.param("", 22, marks=pytest.mark.long),
    ],
)
def test_the_table_at_the_tiny_size(only, rows):
    command = [sys.executable, "-m", "benchmarks.features", "--sizes", "tiny", "--only", only]
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}  # other tests may be using the cores
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len([line for line in done.stdout.splitlines() if line.startswith("|")][2:]) == rows
