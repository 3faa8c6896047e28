"""The examples, today's and the release's, and the manual's Python, run as they stand.

A folder with the hub model's name holds a tiny model.
"""

import contextlib
import io
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from fullpipe.checkpoint.folder import MANIFEST
from fullpipe.cli import app
from tests.oracle import assert_matches, make_batch, tiny
from tests.serving.models import TEMPLATE
from tests.training.tiny import byte_tokenizer

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/release/examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def folder(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.bos_token, TEMPLATE
    tokenizer.save_pretrained(tmp_path / MODEL)
    tiny(blocks=2, vocab_size=257).save_pretrained(tmp_path / MODEL)
    return tmp_path


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def versions(name, today=None):
    """Gives a test today's `source` of an example, and the release's too if that differs."""
    today = today or (ROOT / "examples" / name).read_text(encoding="utf-8")
    released = (RELEASED / name).read_text(encoding="utf-8")
    sources = {"today and release": today} if today == released else {"today": today, "release": released}
    return pytest.mark.parametrize("source", sources.values(), ids=list(sources))


def execute(folder, *sources):
    """What the sources print, as one script that is started in `folder`."""
    names, cache = {"__name__": "__main__"}, mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder))
    with contextlib.chdir(folder), cache, contextlib.redirect_stdout(io.StringIO()) as printed:
        for source in sources:
            exec(source, names)
    return printed.getvalue()


def run_example(ranks, folder, source):
    """On as many ranks as its docstring's command starts. Only rank 0 may print."""
    size = int(re.search(r"torchrun --nproc-per-node (\d+) examples/", source)[1])
    first, *others = ranks(size).run(execute, folder, source)
    assert not any(others)
    return first


def losses(printed):
    return [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", printed)]


@versions("readme.py", *blocks("README.md"))
def test_the_readme_trains_and_saves(ranks, folder, source):
    assert len([line for line in source.splitlines() if line]) <= 10
    first, second = ranks(2).run(execute, folder, source)
    printed = [float(loss) for loss in re.findall(r"\d+\.\d+", first)]
    assert first == second and printed[-1] < printed[0]
    before, after = (AutoModelForCausalLM.from_pretrained(folder / name) for name in (MODEL, "out"))
    assert not any(map(torch.equal, before.parameters(), after.parameters()))


SETTING = f"""
import fullpipe, torch
from transformers import AutoTokenizer
name = {MODEL!r}
tokenizer, pipe = AutoTokenizer.from_pretrained(name), fullpipe.Pipeline(name, pp=2)
optimizer = torch.optim.AdamW(pipe.parameters())
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
batches = [dict.fromkeys(("input_ids", "labels"), torch.arange(24).view(4, 6))] * 2
pipe.train_step(batches[0])
ids = batches[0]["input_ids"]
"""


@pytest.mark.parametrize(
    ("page", "outcome"),
    [
        ("pipeline", "record.step == 3"),
        ("checkpoints", "extra == {'step': 100}"),
        ("generation", "len(outputs[0]) > 0"),
        ("post-training", "abs(loss - 0.693) < 0.01 and 'accuracy' in pipe.metrics"),
        ("other-models", "loss.isfinite()"),
        ("data", "record.step == 1 + len(batches) and record.labelled_tokens > 0"),
    ],
)
@pytest.mark.every_case
def test_a_pages_python_runs(ranks, folder, page, outcome):
    (folder / "chats.jsonl").write_text('{"prompt": "Name a fruit.", "completion": " A plum."}\n' * 3)
    printed = ranks(2).run(execute, folder, SETTING, *blocks(f"docs/{page}.md"), f"print(bool({outcome}))")
    assert [text.splitlines()[-1] for text in printed] == ["True", "True"]


@versions("own_loop.py")
def test_own_loop_learns_and_goes_on_from_its_checkpoint(ranks, folder, source):
    first, again = (run_example(ranks, folder, source) for _ in range(2))
    assert len(losses(first)) == 12 and losses(first)[-1] < losses(first)[0]
    assert again.startswith("held-out loss") and first.endswith(again)
    assert AutoModelForCausalLM.from_pretrained(folder / "runs/own-loop/model").config.vocab_size == 257


def test_both_objectives_of_the_example_fall(ranks, folder):
    printed = run_example(ranks, folder, (ROOT / "examples/objectives.py").read_text(encoding="utf-8"))
    for name in ("weighted", "distilled"):
        first, *_, last = map(float, re.findall(rf"{name}: loss (\S+)", printed))
        assert last <= first and (name == "distilled" or last < first)


@pytest.mark.sweep
def test_grpo_raises_its_reward(ranks, folder):
    """A tiny model that starts from noise needs a larger rate."""
    source = (ROOT / "examples/grpo.py").read_text(encoding="utf-8").replace("lr=2e-5", "lr=1e-2")
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", run_example(ranks, folder, source))]
    assert sum(rewards[-4:]) > 2 * sum(rewards[:4]) > 0


@pytest.mark.sweep
@versions("three_d.py")
def test_three_d_learns_to_count(ranks, tmp_path, source):
    printed = losses(run_example(ranks, tmp_path, source))
    ids = torch.arange(32)[None]
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "runs/three-d")
    assert max(printed[-1], saved(ids, labels=ids).loss) < 0.75 * printed[0]


@versions("sequential.py")
def test_sequential_learns(ranks, tmp_path, source):
    printed = losses(run_example(ranks, tmp_path, source))
    assert printed[-1] < printed[0] / 2


def train_under(schedule):
    return assert_matches(tiny(blocks=2), [make_batch()], schedule=schedule)[0].schedule.name


@versions("custom_schedule.py")
def test_the_custom_schedule_is_exact_and_idles_less_than_1f1b(ranks, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "examples/custom_schedule.py").parent.mkdir()
    script.write_text(source, encoding="utf-8")
    words = shlex.split(runpy.run_path(str(script))["__doc__"].splitlines()[-1])
    result = CliRunner().invoke(app, [*words[1:], "--json"])
    assert json.loads(result.stdout)["bubble"] < 3 / 11
    assert ranks(2).run(train_under, f"{script}:lazy_weights") == ["lazy_weights"] * 2


@versions("demo.py")
def test_the_demo_writes_its_text_and_compares_models(folder, source):
    (folder / "demo.py").write_text(source, encoding="utf-8")
    demo = runpy.run_path(str(folder / "demo.py"))["app"]
    assert CliRunner().invoke(demo, ["write", str(folder / "python.txt")]).exit_code == 0
    assert 'The "while" statement' in (folder / "python.txt").read_text(encoding="utf-8")
    assert CliRunner().invoke(demo, ["compare", *[str(folder / MODEL)] * 2]).stdout.count("held-out loss") == 2


def test_the_slurm_script_builds_its_torchrun_line(tmp_path):
    stubs = {"scontrol": r"printf 'first\nsecond\n'", "srun": 'shift 3; exec "$@"', "torchrun": 'echo "$@"'}
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"GPUS_ON_NODE": 8, "JOB_NODELIST": "", "JOB_ID": 7, "CPUS_PER_TASK": 32, "JOB_NUM_NODES": 2, "NODEID": 1}
    env = {"PATH": f"{tmp_path}:{os.defpath}"} | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    line = subprocess.check_output(
        ["bash", ROOT / "examples/train.slurm", "--out", "run"], env=env, text=True, timeout=30
    )
    assert line == (
        "--node-rank 1 --nnodes 2 --nproc-per-node 8 --master-addr first --master-port 20007 "
        "-m fullpipe train --pp 2 --tp 8 --out run\n"
    )


def under_torchrun(folder, *sources):
    (folder / "train.py").write_text("\n".join(sources))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, "--nproc-per-node=2", "train.py"], cwd=folder, env=env, check=True, timeout=200)


@pytest.mark.sweep
def test_the_readme_runs_under_torchrun(folder):
    under_torchrun(folder, *blocks("README.md"))
    assert AutoModelForCausalLM.from_pretrained(folder / "out").config.vocab_size == 257


SIGNALLED = """
def endless(batch):
    yield batch
    if pipe.rank == 1:
        signal.raise_signal(signal.SIGTERM)
    while True:
        yield batch
batches = endless(batches[0])
"""


@pytest.mark.sweep
def test_a_scripts_own_handler_stops_every_rank_and_saves(folder):
    under_torchrun(folder, SETTING, SIGNALLED, *blocks("docs/failures.md"))
    assert (folder / "checkpoint" / MANIFEST).exists()
