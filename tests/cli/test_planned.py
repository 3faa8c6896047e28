"""`train --plan` and `check --plan`."""

import json
from dataclasses import replace

import pytest
from transformers import LlamaConfig
from typer.testing import CliRunner

from fullpipe.cli import app
from fullpipe.cli.planned import train_options
from fullpipe.errors import FullpipeError
from fullpipe.planner.plan_file import dumps
from tests.cli.test_check import run_here
from tests.planner.plans import answer_for
from tests.training.tiny import byte_tokenizer


def options(tmp_path, answer, **flags):
    (tmp_path / "plan.json").write_text(dumps(answer))
    return train_options(tmp_path / "plan.json", data=tmp_path, out=tmp_path, **flags)


def test_the_plan_gives_all_but_what_agrees_or_is_open(tmp_path):
    answer = answer_for(memory_limit=2.0)
    found = options(tmp_path, answer, model="weights", pp=2, schedule="zbv", memory_limit=2, lr=0.5, fsdp=False)
    assert (found.model, found.lr, found.seq_len, found.batch_size, found.dtype) == ("weights", 0.5, 16, 4, "fp32")
    assert found.schedule == answer.plans[0].schedule and found.partition == (1, 2, 1, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"pp": 1}, "--pp 1 contradicts .* has --pp 2"),
        ({"schedule": "auto"}, "--schedule auto contradicts .* has --schedule zbv"),
        ({"batch_size": 8}, "--batch-size 8 contradicts .* has --batch-size 4"),
        ({"fsdp": True}, "--fsdp contradicts .* has no --fsdp"),
        ({"recompute": True}, "--recompute contradicts .* has --recompute-blocks 1,0,0,0"),
    ],
)
def test_a_contradiction_is_refused(tmp_path, flags, message):
    with pytest.raises(FullpipeError, match=message):
        options(tmp_path, answer_for(), **flags)


def test_a_plans_rows_are_counted_in_pairs_if_its_micro_batches_hold_them(tmp_path):
    answer = answer_for()
    with pytest.raises(FullpipeError, match="has 4 rows in 4; plan with twice as many rows"):
        options(tmp_path, answer, objective="dpo")
    answer.plans[0] = replace(answer.plans[0], job=replace(answer.plans[0].job, batch_size=8))
    assert [options(tmp_path, answer, objective=name).batch_size for name in ("dpo", "kto")] == [4, 8]


def test_a_plan_that_does_not_fit_warns(tmp_path, capsys):
    options(tmp_path, answer_for(capacity=1))
    assert "does not fit" in capsys.readouterr().err


def test_a_plan_runs_compiled_blocks_only_if_it_priced_them(tmp_path, capsys):
    eager = answer_for()
    compiled = answer_for(config=eager.plans[0].config.override(compile=True))
    assert [options(tmp_path, answer).compile for answer in (eager, compiled)] == [False, None]
    assert options(tmp_path, eager, compile=True).compile and not capsys.readouterr().err
    assert options(tmp_path, compiled, compile=False).compile is False
    assert "is for compiled blocks" in capsys.readouterr().err


def test_a_large_plan_needs_its_ranks(tmp_path, monkeypatch):
    with pytest.raises(FullpipeError, match=r"512 ranks.*torchrun"):
        options(tmp_path, answer_for(dp=256))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(FullpipeError, match="512 ranks, but 8 were started"):
        options(tmp_path, answer_for(dp=256))


def test_a_model_is_needed_without_a_plan():
    with pytest.raises(FullpipeError, match="give --model, or --plan"):
        train_options(None, model=None)


def train_here(*arguments):
    return run_here(*arguments, command="train")


@pytest.mark.sweep
def test_a_long_row_is_planned_checked_and_trained_in_slices(ranks, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaConfig(vocab_size=257, max_position_embeddings=2048, **sizes).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "book.txt").write_text("The quick brown fox. " * 8)
    job = f"--gpus 2 --pp 2 --batch-size 1 --seq-len 2048 --flops 1GFLOPS --no-compile --model {tmp_path}/model"
    shown = CliRunner().invoke(app, ["plan", *job.split(), "--json", "--out", f"{tmp_path}/plan.json"]).stdout
    plan = json.loads(shown)
    assert plan["slices"] == 4 and plan["step_seconds"] < 0.7 * plan["unsliced"]["step_seconds"]
    flags = [f"--plan={tmp_path}/plan.json", f"--data={tmp_path}/book.txt", f"--out={tmp_path}/run", "--steps=1"]
    for command in (run_here, train_here):
        code, output = ranks(2).run(command, *flags)[0]
        assert code == 0 and "in 4 slices" in output, output


@pytest.mark.sweep
def test_a_plan_is_checked_and_trained(ranks, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    LlamaConfig(vocab_size=257, **sizes).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "book.txt").write_text("The quick brown fox. " * 8)
    (tmp_path / "plan.json").write_text(dumps(answer_for(str(tmp_path / "model"))))
    flags = [f"--plan={tmp_path}/plan.json", f"--data={tmp_path}/book.txt", f"--out={tmp_path}/run", "--steps=1"]
    code, output = ranks(2).run(run_here, *flags)[0]
    assert code == 0 and "zbv, pp=2, 4 micro-batches: verified" in output, output
    code, output = ranks(2).run(train_here, *flags)[0]
    assert code == 0 and "schedule zbv, 4 micro-batches, blocks per stage [1, 2, 1, 0]" in output, output
