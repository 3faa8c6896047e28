"""A run keeps the choices that an earlier release made for it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.release.test_stored import STORED, train_in
from tests.training.jobs import metrics

BEGUN = Path(__file__).parent / "stored-9ab786e"


@pytest.mark.sweep
@pytest.mark.every_case
@pytest.mark.parametrize(("run", "flags"), [("sft", ""), ("dpo", "--data pairs.jsonl --objective dpo")])
def test_a_run_goes_on_with_its_length_and_its_learning_rate(ranks, tmp_path, run, flags):
    folder = shutil.copytree(BEGUN, tmp_path / "stored")
    output = " ".join(ranks(2).run(train_in, folder, f"--job job.toml --out {run} --steps 4 {flags}")[0].split())
    assert "--seq-len 512 kept from the run" in output and "--lr 2e-05 kept from the run" in output
    expected = [json.loads(line) for line in (BEGUN / f"{run}-resumed.jsonl").read_text().splitlines()]
    for key in ("loss", "grad_norm", "lr"):
        assert [line[key] for line in metrics(folder / run)] == pytest.approx([one[key] for one in expected], rel=1e-5)

    first, second = json.loads((folder / run / "run.json").read_text())["launches"]
    assert "tensorboard" not in first["options"] and "--tensorboard" not in first["command"]
    assert ("--report-to tensorboard" in first["command"]) == (first["options"]["report_to"] == "tensorboard")
    assert (first["options"]["report_to"] == "tensorboard") == (run == "sft")
    assert second["options"]["report_to"] == "tensorboard" and any((folder / run / "tensorboard").iterdir())


def test_a_run_that_recorded_no_options_keeps_those_that_its_checkpoint_shows(ranks, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    ranks(2).run(train_in, folder, "--model model --data rows.jsonl --out run --batch-size 4 --steps 4 --resume")
    expected = json.loads((STORED / "losses.json").read_text())["run"]
    assert [line["loss"] for line in metrics(folder / "run")] == pytest.approx(expected, rel=1e-5)
