"""What `fullpipe train` chooses by itself, and what a resumed run keeps."""

import json
import math
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import fullpipe
from fullpipe.cli import app
from fullpipe.training import trainer
from fullpipe.training.options import TrainOptions
from fullpipe.training.resuming import with_resumed_settings
from tests.cli.test_check import run_here
from tests.data.tools import save
from tests.training.jobs import arguments, metrics, write_inputs


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("inputs"), blocks=2, positions=2048)
    save(folder, [{"prompt": "rule " * 158 + f"{n}:", "completion": f" {2 * n}"} for n in range(4)])
    return folder


def bare(inputs, out, flags=""):
    return f"--model {inputs}/model --data {inputs}/rows.jsonl --cache {inputs}/cache --out {out} {flags}".split()


def train(ranks, flags, function=run_here):
    code, output = ranks(2).run(function, *flags, command="train")[0]
    assert code == 0, output
    return " ".join(output.split())


@pytest.mark.parametrize(
    ("objective", "whole", "lora"),
    [("sft", 2e-5, 2e-4), ("dpo", 1e-6, 1e-5), ("kto", 1e-6, 1e-5), ("reward", 1e-4, 1e-3)],
)
def test_the_learning_rate_follows_the_objective_and_lora(objective, whole, lora):
    def options(**more):
        return TrainOptions("model", ("data",), Path(), objective=objective, **more)

    assert options().learning_rate() == whole
    assert options(lora_rank=8).learning_rate() == options().learning_rate(adapter=True) == lora
    assert options(lora_rank=8, lr=0.0).learning_rate() == 0


@pytest.mark.sweep
def test_the_choices_are_printed_and_a_resumed_run_keeps_them_and_its_settings(ranks, inputs, tmp_path):
    settings = "--batch-size 2 --warmup 4 --save-every 1 --keep 3"
    output = train(ranks, bare(inputs, tmp_path, f"--lora-rank 2 --steps 1 {settings}"))
    for line in (
        "--seq-len 832 chosen to hold the longest row",
        "--lr 0.0002 the default for sft with LoRA",
        "--dtype fp32 the default on this CPU",
        "0 rows cut short",
        f"loading {inputs}/model ...",
        "saving the adapter ...",
    ):
        assert line in output
    output = train(ranks, bare(inputs, tmp_path, "--lora-rank 2 --steps 3 --resume"))
    assert "--seq-len 832 kept from the run" in output and "--batch-size 2 --keep 3 --warmup 4" in output
    assert [line["lr"] for line in metrics(tmp_path)] == pytest.approx([5e-5, 1e-4, 1.5e-4])
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3
    further = [f"--model={tmp_path}/model", f"--out={tmp_path}/further", "--steps=1", "--batch-size=1"]
    output = train(ranks, [*bare(inputs, tmp_path), *further])
    assert "--lr 0.0002 the default for sft with LoRA" in output and "--save-minutes 15 the default" in output


@pytest.mark.parametrize(
    ("recorded", "finished", "length"),
    [
        ({"steps": 12, "epochs": 3.0}, None, (None, 3.0)),
        ({"steps": 9, "epochs": None}, None, (9, None)),
        ({"steps": 4, "epochs": None}, None, (None, None)),  # the default, as an earlier release recorded it
        ({"steps": 2, "epochs": None}, {"step": 2}, (None, None)),
    ],
)
def test_an_unfinished_run_keeps_its_length(tmp_path, recorded, finished, length):
    launch = {"options": recorded | {"batch_size": 2}}
    state = {"identity": {"data": {"sequences": 7}}, "finished": finished, "launches": [launch]}
    (tmp_path / "run.json").write_text(json.dumps(state))

    def resumed(**given):
        options = with_resumed_settings(TrainOptions("model", ("data",), tmp_path, resume=True, **given), [])
        return options.steps, options.epochs

    assert resumed() == length and resumed(steps=20) == (20, None) and resumed(epochs=5) == (None, 5)


@pytest.mark.always
@pytest.mark.parametrize(("recorded", "given", "expected"), [(False, None, False), (False, True, True), (None,) * 3])
def test_a_run_that_was_not_compiled_resumes_so(tmp_path, recorded, given, expected):
    state = json.loads((Path(__file__).parents[1] / "release/stored-9ab786e/sft/run.json").read_text())
    state["launches"][-1]["options"]["compile"] = recorded
    (tmp_path / "run.json").write_text(json.dumps(state))
    lora_rank = state["launches"][-1]["options"]["lora_rank"]
    options = TrainOptions("model", ("data",), tmp_path, resume=True, compile=given, lora_rank=lora_rank)
    assert with_resumed_settings(options, []).compile is expected


@pytest.mark.sweep
def test_a_plans_default_length_cuts_no_row_unasked(ranks, inputs, tmp_path):
    planning = f"--model {inputs}/model --device h100 --gpus 2 --pp 2 --batch-size 1 --out {tmp_path}/plan.json"
    assert CliRunner().invoke(app, ["plan", *planning.split()]).exit_code == 0
    save(tmp_path, [{"prompt": "Q", "completion": "long " * 120}])
    flags = f"--plan {tmp_path}/plan.json --data {tmp_path}/rows.jsonl --cache {tmp_path} --out {tmp_path}/run".split()
    code, output = ranks(2).run(run_here, *flags, command="train")[0]
    assert code == 2 and "--seq-len 512, which cuts 1 row short" in output, output
    assert "1 row cut short" in train(ranks, [*flags, "--seq-len=512"])


def with_little_memory(*flags, command):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "longest_row_that_fits", lambda options, mesh: 800)
        return run_here(*flags, command=command)


def test_the_length_stays_within_the_memory(ranks, inputs, tmp_path):
    output = train(ranks, bare(inputs, tmp_path, "--steps 1 --batch-size 1"), with_little_memory)
    assert "--seq-len 800 the most that is predicted to fit the memory" in output
    assert json.loads((tmp_path / "run.json").read_text())["launches"][0]["options"]["seq_len"] == 800


def longest_in_a_script(inputs):
    pipe = fullpipe.Pipeline(inputs / "model", pp=2)
    (step,) = fullpipe.load_batches(pipe, inputs / "rows.jsonl", cache=inputs / "cache")
    return sum(int((part["labels"] != -100).sum()) for part in step)


def test_load_batches_holds_the_longest_row_too(ranks, inputs):
    assert ranks(2).run(longest_in_a_script, inputs) == [4 * len(" 0")] * 2


def stopped_after(steps, *flags):
    from fullpipe.launch import signals
    from fullpipe.runtime.engine import Engine

    run, calls = Engine.run, []

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == steps:
            signals.STOP.set()
        return run(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "run", counted)
        try:
            return run_here(*flags, command="train")
        finally:
            signals.STOP.clear()


@pytest.mark.sweep
@pytest.mark.parametrize("sizes", [(1, 4, 2), (4, 1, 2)])
def test_a_decay_goes_on_from_where_it_was_under_another_batch_size(ranks, tmp_path, sizes):
    inputs, out = write_inputs(tmp_path, blocks=2), tmp_path / "run"
    (inputs / "book.txt").write_text("x" * (31 * 16))
    flags = arguments(inputs, out, "--decay cosine --schedule 1f1b --resume --batch-size")
    for size in sizes:
        code, output = ranks(2).run(stopped_after, 4 // size if size != 2 else 0, *flags, str(size))[0]
        assert code == (0 if size == 2 else 143), output
    lines = metrics(out)
    done = torch.tensor([0.0] + [line["epoch"] for line in lines[:-1]], dtype=torch.float64)
    assert lines[-1]["epoch"] == 1 and len(lines) == 1 + 4 + 4
    assert [line["lr"] for line in lines] == pytest.approx((1e-2 * (1 + torch.cos(math.pi * done)) / 2).tolist())
