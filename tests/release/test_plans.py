"""A plan of commit 9ab786e still runs, its sharded run resumes, and its cluster file gives the same plan."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fullpipe.cli import app
from tests.release.test_stored import train_in
from tests.training.jobs import metrics

STORED = Path(__file__).parent / "stored-9ab786e"
EXPECTED = [json.loads(line) for line in (STORED / "planned-resumed.jsonl").read_text().splitlines()]


@pytest.mark.sweep
@pytest.mark.parametrize("run", ["planned", "new"])
def test_the_plan_resumes_its_run_and_trains_a_new_one(ranks, tmp_path, run):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    flags = f"--plan plan.json --data chats.jsonl --lr 1e-2 --save-every 2 --keep 1 --resume --out {run} --steps 4"
    output = ranks(4).run(train_in, folder, flags)[0]
    assert ("resuming from" in output) == (run == "planned")
    for key in ("loss", "grad_norm"):
        found = [line[key] for line in metrics(folder / run)]
        assert found == pytest.approx([line[key] for line in EXPECTED], rel=1e-5)


def test_the_cluster_file_gives_the_same_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(STORED)
    flags = (
        "--model model --cluster cluster.toml --gpus 4 --pp 2 --dp 2 --fsdp --reshard --vocab-parallel --slices 2 "
        "--recompute --schedule 1f1b --seq-len 64 --batch-size 4 --dtype fp32"
    )
    result = CliRunner().invoke(app, ["plan", *flags.split(), "--out", str(tmp_path / "plan.json")])
    assert result.exit_code == 0, result.output
    plan, stored = (json.loads((folder / "plan.json").read_text()) for folder in (tmp_path, STORED))
    assert plan.keys() >= stored.keys() and plan["job"].items() >= stored["job"].items()
    layout = ("pp", "tp", "dp", "fsdp", "reshard", "vocab_parallel", "slices", "recompute", "schedule", "cluster")
    assert {key: plan[key] for key in layout} == {key: stored[key] for key in layout}
