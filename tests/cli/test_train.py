"""`fullpipe train`, run as a user runs it."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from typer.testing import CliRunner

from fullpipe.cli import app
from fullpipe.schedule.families import build, csv
from tests.cli.test_check import run_here
from tests.training.jobs import arguments, plain_run
from tests.training.tiny import byte_tokenizer

TEXT = "The quick brown fox jumps over the lazy dog.\n" * 40
STEPS = 6
COMMAND = f"train --model model --data book.txt --cache cache --steps {STEPS} --batch-size 4 --lr 1e-2"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=257,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        max_position_embeddings=32,
        tie_word_embeddings=True,
    )
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    (folder / "book.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    (folder / "own.csv").write_text(csv.dumps(build("zbv", 2, 3)))
    return folder


def python(*arguments, cwd=None):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=90)


def train(inputs, out, flags, torchrun=False):
    launcher = []
    if torchrun:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    return python(*launcher, "-m", "fullpipe", *f"{COMMAND} {flags}".split(), "--out", out, cwd=inputs)


@pytest.fixture(scope="module")
def reference(inputs):
    return plain_loop(inputs, batch_size=4)


def plain_loop(inputs, batch_size):
    """The losses and the model that a plain loop in one process gives."""
    return plain_run(inputs, STEPS, batch_size, lambda step: 1e-2)


def assert_follows(out, reference):
    losses, expected = reference
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == list(range(1, STEPS + 1))
    assert [record["loss"] for record in records] == pytest.approx(losses, rel=1e-4)
    assert all(0 <= r["bubble"] < 1 and r["tokens_per_second"] > 0 and r["grad_norm"] > 0 for r in records)

    tokens = AutoTokenizer.from_pretrained(out / "model")("The quick", return_tensors="pt")
    saved = AutoModelForCausalLM.from_pretrained(out / "model")
    torch.testing.assert_close(saved(**tokens).logits, expected(**tokens).logits, atol=1e-3, rtol=1e-3)

    report = (out / "report.html").read_text()
    assert "<b>F</b>" in report and "Gradient norm" in report
    assert f"Step {STEPS}, the last" in report and ">measured<" in report and ">predicted<" in report
    return records


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("flags", "torchrun"),
    [
        ("--schedule own.csv --memory-limit 2", False),
        pytest.param("", True, marks=pytest.mark.sweep),
        pytest.param("--pp 2 --schedule zbv --microbatches 3", False, marks=pytest.mark.sweep),
        pytest.param("--pp 2 --dp 2 --fsdp", False, marks=pytest.mark.sweep),
        pytest.param("--tp 2", True, marks=pytest.mark.sweep),
        pytest.param("", False, marks=pytest.mark.sweep),
    ],
)
def test_training_follows_a_plain_loop_and_is_never_overwritten(inputs, reference, tmp_path, flags, torchrun):
    result = train(inputs, tmp_path, flags, torchrun)
    assert result.returncode == 0, result.stderr
    assert torchrun or result.stderr == ""
    assert re.match(r"training \S+ on \d ranks?; importing torch and transformers \.\.\.\n", result.stdout)
    assert result.stdout.count("tokens/s") == STEPS
    assert_follows(tmp_path, reference)

    metrics = (tmp_path / "metrics.jsonl").read_text()
    assert "already holds a run" in train(inputs, tmp_path, flags).stderr
    assert (tmp_path / "metrics.jsonl").read_text() == metrics


@pytest.mark.parametrize(
    ("size", "flags", "batch_size", "layout"),
    [
        (4, "--dp 2 --fsdp --schedule zbv", 3, "pp=2, dp=2 with FSDP, schedule zbv, 2 micro-batches a replica"),
        (2, "--tp 2 --microbatches 2", 4, "pp=1, tp=2, schedule"),
        (2, "--dp 2", 1, "pp=1, dp=2, schedule"),
        pytest.param(4, "--dp 2 --fsdp", 1, "pp=2, dp=2 with FSDP", marks=pytest.mark.sweep),
        pytest.param(8, "--tp 2 --dp 2 --fsdp", 5, "pp=2, tp=2, dp=2 with FSDP", marks=pytest.mark.sweep),
    ],
)
def test_every_layout_follows_a_plain_loop(ranks, inputs, tmp_path, size, flags, batch_size, layout):
    paths = ["--model", str(inputs / "model"), "--data", str(inputs / "book.txt"), "--out", str(tmp_path)]
    paths += ["--cache", str(inputs / "cache")]
    words = [*paths, *f"--steps {STEPS} --batch-size {batch_size} --lr 1e-2 {flags}".split()]
    (code, output), *others = ranks(size).run(run_here, *words, command="train")
    assert code == 0 and layout in output, output
    assert set(others) == {(0, "")}
    records = assert_follows(tmp_path, plain_loop(inputs, batch_size))
    assert max(record["tokens"] for record in records) == batch_size * 32

    for code, output in ranks(size).run(run_here, *words, command="train"):
        assert code == 2 and "already holds a run" in output


@pytest.mark.sweep
def test_a_config_alone_trains_from_scratch(inputs, tmp_path):
    result = train(inputs, tmp_path, "--model model/config.json --pp 2 --dtype bf16 --recompute")
    assert result.returncode == 0, result.stderr
    assert "from scratch" in result.stdout and "in bf16" in result.stdout
    losses = [json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").dtype == torch.float32


@pytest.mark.sweep
def test_lora_saves_an_adapter_that_peft_opens(ranks, inputs, tmp_path):
    flags = arguments(inputs, tmp_path, "--steps 2 --lora-rank 2 --recompute-blocks 1")
    code, output = ranks(2).run(run_here, *flags, command="train")[0]
    assert code == 0 and "with LoRA of rank 2 on cpu in fp32" in output and "warning" not in output.lower(), output
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(inputs / "model"), tmp_path / "model")
    assert [bool(weight.any()) for name, weight in model.named_parameters() if "lora_B" in name] == [True] * 4 * 7


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data absent.txt", "absent.txt"),
        ("--lr nan", "--lr nan"),
        ("--epochs 2", "--steps and --epochs"),
        ("--resume --force", "--resume and --force"),
        ("--lora-rank 0", "--lora-rank 0"),
        ("--balance-loss -1", "--balance-loss -1"),
        ("--recompute-blocks some", "some"),
        ("--recompute --recompute-blocks 1", "one of the two"),
        ("--memory-limit 0", "--memory-limit 0"),
        ("--schedule absent.csv", "absent.csv"),
        ("--partition two,2", "two,2"),
    ],
)
def test_a_mistake_in_the_flags_is_refused_before_any_rank_starts(inputs, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(inputs)
    monkeypatch.setattr("fullpipe.training.job.launch", lambda *args, **kwargs: pytest.fail("ranks were started"))
    result = CliRunner().invoke(app, [*f"{COMMAND} {flags}".split(), f"--out={tmp_path}/out"], catch_exceptions=False)
    (line,) = result.output.splitlines()
    assert result.exit_code == 2 and line.startswith("error: ") and cause in line
    assert not (tmp_path / "out").exists()


def test_a_mistake_that_only_the_ranks_find_gets_one_line_and_leaves_nothing(ranks, inputs, tmp_path):
    flags = arguments(inputs, tmp_path / "out", f"--model {tmp_path}/absent")
    for code, output in ranks(2).run(run_here, *flags, command="train"):
        assert code == 2 and output.count("error: ") == 1 and "absent" in output, output
    assert not (tmp_path / "out").exists()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("flags", "torchrun", "cause"),
    [
        ("--pp 2 --model ./absent", False, "absent"),
        ("--data absent.txt", True, "absent.txt"),
        ("--pp 2 --schedule 1f1b --partition 1,2", False, "partition"),
        ("--pp 2 --schedule zigzag", False, "zigzag"),
        ("--pp 3", True, "pp"),
        ("--seq-len 33", False, "32 positions"),
        ("--pp 2 --schedule gpipe --memory-limit 1", False, "limit"),
        ("--tp 3", False, "--tp 3 does not divide"),
        ("--model ./absent", True, "absent"),
        ("--schedule 1f1b --partition 1,2", True, "partition"),
        ("--schedule zigzag", True, "zigzag"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(inputs, tmp_path, flags, torchrun, cause):
    result = train(inputs, tmp_path / "out", flags, torchrun)
    assert result.returncode != 0
    lines = result.stderr.splitlines()
    if torchrun:  # it adds its own account of the ranks' exits
        lines = [line for line in lines if line.startswith("error: ") or "FullpipeError" in line]
    assert len(lines) == 1, result.stderr
    assert lines[0].startswith("error: ") and cause in lines[0]
    assert not (tmp_path / "out").exists()
