"""`fullpipe plan`: from flags to the question, and from the answer to output. The planner is a stand-in."""

import json
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from fullpipe.cli import app
from fullpipe.costs.hardware.devices import preset
from fullpipe.planner.plan import Job
from fullpipe.planner.plan_file import read_plan
from tests.planner.plans import answer_for


@pytest.fixture
def asked(monkeypatch, tmp_path):
    questions = []

    def make_plan(*question):
        print("a library's notice")
        questions.append(question[:-1])  # the last one shows progress
        return answer_for(capacity=1)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "fullpipe.profiling.planning", SimpleNamespace(make_plan=make_plan))
    return questions


def plan(flags):
    return CliRunner().invoke(app, ["plan", "--model", "llama3-8b", *flags.split()], catch_exceptions=False)


def test_defaults_and_json_when_nothing_fits(asked):
    result = plan("--json")
    assert result.exit_code == 0 and json.loads(result.stdout)["fits"] is False
    assert asked == [(Job.of("llama3-8b", 8, 512, 8), preset("h100"), [])]


@pytest.mark.parametrize(("flags", "gpus"), [("--pp 2 --tp 2", 4), ("--tp 2", 8), ("--tp 8 --dp 4", 32)])
def test_pins_give_the_number_of_gpus(asked, flags, gpus):
    plan(f"--json {flags}")
    assert asked[0][0].gpus == gpus


def test_flags_reach_the_planner(asked):
    plan("--json --no-fsdp --no-recompute --balance memory --compare 1,2 --compare 2,1 --device A100 --memory 1GiB")
    ((job, cluster, cuts),) = asked
    assert (cluster.name, cluster.memory, cuts) == ("a100", 2**30, [(1, 2), (2, 1)])
    assert job == Job.of("llama3-8b", 8, 512, 8, fsdp=False, recompute=False, balance="memory")


@pytest.mark.parametrize("flags", ["--recompute selective", "--recompute=Selective", "--recompute-blocks selective"])
def test_recompute_takes_the_word_selective(asked, flags):
    plan(f"{flags} --json")
    assert asked[0][0].pin("recompute") == "selective"


def test_local_is_measured(asked, monkeypatch):
    local = SimpleNamespace(local_cluster=lambda gpus, refresh: preset("l40s") if refresh and gpus == 2 else None)
    monkeypatch.setitem(sys.modules, "fullpipe.profiling.local", local)
    plan("--json --device local --refresh --pp 2")
    assert asked[0][1] == preset("l40s")


def test_files_are_written_once(asked, tmp_path):
    assert "on 2 × h100" in plan("--out plan.json --html plan.html").stdout
    assert read_plan(tmp_path / "plan.json").pinned["pp"] == 2 and (tmp_path / "plan.html").stat().st_size
    assert "already exists" in plan("--out plan.json").stderr and len(asked) == 1
    assert "--plan plan.json" in json.loads(plan("--out plan.json --force --json").stdout)["command"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 0", "--gpus 0 is too small"),
        ("--batch-size 0", "--batch-size 0 is too small"),
        ("--gpus 8 --pp 3", "a multiple of 3"),
        ("--gpus 8 --pp 2 --tp 2 --dp 1", "make it 4"),
        ("--device h10", "did you mean 'h100'"),
        ("--schedule zvb", "unknown schedule"),
        ("--memory 80", "--memory '80' has no unit"),
        ("--compare a,b", "--compare 'a,b'"),
        ("--no-recompute --recompute-blocks 2", "give one of them"),
        ("--recompute selective --recompute-blocks 2", "give one of the two"),
        ("--refresh", "add --device local"),
        ("--objective dpo", "says how to read --data"),
        ("--data a.jsonl --prefix-share 0.5", "--prefix-share is taken from --data"),
        ("--prefix-share 0.5 --no-share-prefixes", "saves nothing"),
        ("--prefix-share 1", "out of range"),
        ("--inference --data a.jsonl", "--data is for training"),
    ],
)
def test_refusals(asked, flags, message):
    result = plan(flags)
    assert result.exit_code == 2 and message in result.stderr and not asked
