"""However a run of the real command is cut short, resuming ends with the uninterrupted run's weights."""

import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from fullpipe.checkpoint.folder import MANIFEST, find_newest_valid, invalid_reason, step_path
from tests.cli.test_check import run_here
from tests.training.jobs import arguments, assert_same_run, write_inputs

FLAGS = "--pp 2 --schedule zbv --microbatches 2 --warmup 3 --decay cosine --weight-decay 0.1"
STEPS = 40
LIMIT = 120

pytestmark = pytest.mark.sweep


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"), dropout=0.2)


@pytest.fixture(scope="module")
def finish(ranks, inputs):
    def run(out, flags=""):
        code, output = ranks(2).run(
            run_here, *arguments(inputs, out, f"{FLAGS} --resume --steps {STEPS} {flags}"), command="train"
        )[0]
        assert code == 0, output
        return output

    return run


@pytest.fixture(scope="module")
def whole(finish, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    finish(out)
    return out


@contextmanager
def started(inputs, out, flags, launcher=(), mode="--resume"):
    command = [
        sys.executable,
        *launcher,
        "-m",
        "fullpipe",
        "train",
        *arguments(inputs, out, f"{FLAGS} {mode} --steps {STEPS} {flags}"),
    ]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command, env=environment, start_new_session=True, **pipes) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                kill([*job.children(), job])


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def await_steps(job, count):
    seen = []
    while sum("tokens/s" in line for line in seen) < count:
        seen.append(job.stdout.readline())
        assert seen[-1], "".join(seen)
    return "".join(seen)


def await_a_save(out):
    deadline = time.monotonic() + LIMIT
    while (newest := max(out.glob("checkpoints/step-*"), default=None)) is None or (newest / MANIFEST).exists():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def kill_and_resume(inputs, out, kills, flags=""):
    """Every other kill falls in a save. The victim is the launcher, a rank, or all of them."""
    chance = random.Random(0)
    for attempt in range(kills):
        checkpoint, _ = find_newest_valid(out / "checkpoints")
        with started(inputs, out, f"--save-every 2 {flags}") as job:
            assert (f"resuming from {checkpoint}" if checkpoint else "starting afresh") in await_steps(job, 1)
            everyone = [job, *job.children()]
            await_steps(job, chance.randrange(2, 5))
            time.sleep(chance.uniform(0, 0.05)) if attempt % 2 else await_a_save(out)
            kill(chance.choice([everyone, *([process] for process in everyone)]))
            job.communicate(timeout=LIMIT)  # the pipe closes only once every rank is gone
            assert job.returncode != 0


def test_a_kill_within_a_save(inputs, finish, whole, tmp_path):
    kill_and_resume(inputs, tmp_path, 1)
    finish(tmp_path)
    assert_same_run(tmp_path, whole)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_30_kills(inputs, finish, tmp_path):
    kill_and_resume(inputs, tmp_path / "run", 30, "--steps 400")
    assert "resuming from" in finish(tmp_path / "run", "--steps 400")
    finish(tmp_path / "whole", "--steps 400")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_says_how_to_go_on(inputs, finish, whole, tmp_path, number):
    with started(inputs, tmp_path, "") as job:
        await_steps(job, 2)
        os.killpg(job.pid, number)
        output = job.communicate(timeout=LIMIT)[0]
    assert job.returncode == 128 + number and "with --resume" in output and "error" not in output, output
    assert "resuming from" in finish(tmp_path)
    assert_same_run(tmp_path, whole)


def test_a_run_goes_on_when_its_reader_has_left(inputs, whole, tmp_path):
    with started(inputs, tmp_path, "") as job:
        await_steps(job, 1)
        job.stdout.close()
        assert job.wait(LIMIT) == 0
    assert_same_run(tmp_path, whole)


def test_a_full_disk(inputs, finish, whole, tmp_path):
    with started(inputs, tmp_path, "--save-every 2") as job:
        await_steps(job, 5)
        for rank in job.children():
            rank.rlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        output = job.communicate(timeout=LIMIT)[0]
    assert job.returncode != 0 and output.count("error: ") == 1 and "File too large" in output, output
    assert "resuming from" in finish(tmp_path, "--save-every 2")
    assert_same_run(tmp_path, whole)


def test_torchrun_heals_a_job_by_itself_even_under_force(inputs, whole, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --max-restarts 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    with started(inputs, tmp_path, "--save-every 2", torchrun.split(), mode="--force") as job:
        await_steps(job, 5)
        kill([rank for rank in job.children() if rank.environ().get("RANK") == "1"])
        output = job.communicate(timeout=LIMIT)[0]
    assert job.returncode == 0 and "resuming from" in output, output
    assert_same_run(tmp_path, whole)


@pytest.mark.long
def test_kills_under_a_mix_an_adapter_and_a_best_checkpoint(inputs, finish, tmp_path):
    (tmp_path / "more.txt").write_text("".join(f"{n} is {n:b} in binary. " for n in range(40)))
    flags = (
        f"--data {inputs / 'book.txt'} --data {tmp_path / 'more.txt'} --data-weights 2,3 --holdout 0.1 --warmup 0.2 "
        "--eval-on-start --eval-every 3 --keep-best --keep 1 --report-to tensorboard --lr 0.1 --steps 60 --slices 2 "
        "--lora-rank 2 --lora-alpha 3 --lora-dropout 0.1 --lora-targets q_proj,up_proj --modules-to-save norm "
        "--quantize nf4 --offload --optimizer adamw-8bit"
    )
    kill_and_resume(inputs, run := tmp_path / "run", 4, flags)
    assert "resuming from" in finish(run, flags)
    finish(whole := tmp_path / "whole", flags)
    assert_same_run(run, whole)
    best, expected = (json.loads((out / "run.json").read_text())["best"] for out in (run, whole))
    assert best == expected and invalid_reason(step_path(run / "checkpoints", best["step"])) is None
