"""What the release stored opens whole. tests/test_examples.py runs the release's examples."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from fullpipe.cli import app
from tests.cli.test_check import run_here
from tests.cli.test_generate import generate_here
from tests.training.jobs import metrics, weights

STORED = Path(__file__).parent / "stored"
LOSSES = json.loads((STORED / "losses.json").read_text())
RUNS = {"run": "", "adapter-run": "--lora-rank 2"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return Path.cwd()


def train_in(folder, flags):
    with chdir(folder):
        code, output = run_here("--cache=cache", *flags.split(), command="train")
    assert code == 0, output
    return output


def export(flags):
    result = CliRunner().invoke(app, ["export", *flags.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def losses(run):
    return pytest.approx([record["loss"] for record in metrics(run)], rel=1e-5)


def trained(run):
    """The model that the release saved at the end of a run, in plain transformers or peft."""
    if run == "run":
        return AutoModelForCausalLM.from_pretrained(STORED / "run/model")
    base = AutoModelForCausalLM.from_pretrained(STORED / "model")
    return peft.PeftModel.from_pretrained(base, STORED / run / "model")


@pytest.mark.every_case
@pytest.mark.parametrize("pp", [2, 1])
@pytest.mark.parametrize("run", RUNS)
def test_a_run_resumes_to_the_releases_losses(ranks, folder, run, pp):
    output = ranks(pp).run(train_in, folder, f"--job job.toml --out {run} --steps 4 --pp {pp} {RUNS[run]}")[0]
    assert "resuming from" in output
    assert metrics(folder / run)[:2] == metrics(STORED / run)
    assert losses(folder / run) == LOSSES[run]


@pytest.mark.sweep
@pytest.mark.parametrize("run", RUNS)
def test_the_job_file_trains_afresh_to_the_releases_losses(ranks, folder, run):
    ranks(2).run(train_in, folder, f"--job job.toml --out new --steps 4 --pp 2 {RUNS[run]}")
    assert losses(folder / "new") == LOSSES[run]


def test_the_plan_trains_in_its_layout(ranks, folder):
    output = ranks(2).run(train_in, folder, "--plan plan.json --data rows.jsonl --lr 1e-2 --out new --steps 4")[0]
    assert "schedule zbv" in output and "blocks per stage [1, 0, 0, 1]" in output
    assert losses(folder / "new") == LOSSES["run"]


@pytest.mark.parametrize(("run", "flags"), [("run", ""), ("adapter-run", "--base model")])
def test_a_checkpoint_exports_the_weights_that_the_release_saved(folder, run, flags):
    export(f"{run}/checkpoints --out new/model {flags}")
    assert weights(STORED / run)
    torch.testing.assert_close(weights(folder / "new"), weights(STORED / run), rtol=0, atol=0)
    assert (
        AutoTokenizer.from_pretrained("new/model").chat_template == (STORED / "model/chat_template.jinja").read_text()
    )


@pytest.mark.parametrize("adapter", ["adapter-run/checkpoints", "adapter-run/model"])
def test_an_adapter_merges_into_its_moved_base(folder, adapter):
    export(f"{adapter} --out merged --merge --base model")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged.state_dict(), trained("adapter-run").merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("run", "flags"), [("run", "--model run/model"), ("adapter-run", "--model model --adapter adapter-run/model")]
)
def test_a_run_generates_what_plain_transformers_does(ranks, folder, run, flags):
    arguments = [word if word.startswith("--") else folder / word for word in flags.split()]
    code, messages, records = ranks(2).run(generate_here, *arguments, "--prompt=7 squared", "--max-new-tokens=8")[0]
    assert code == 0, messages
    prompt = AutoTokenizer.from_pretrained("model")("7 squared", return_tensors="pt")
    expected = trained(run).generate(**prompt, max_new_tokens=8, do_sample=False)
    assert records[0]["tokens"] == expected[0, prompt.input_ids.shape[1] :].tolist()
