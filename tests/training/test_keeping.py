"""A run loses nothing to a crash, a full disk, bad batches or a restart."""

import json
import math
import os
import shutil
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import Glm4MoeConfig, Glm4MoeForCausalLM

from fullpipe.runtime.engine import Engine
from fullpipe.training.output import disk_space as room
from fullpipe.training.output import saver
from fullpipe.training.resuming import job_ids
from fullpipe.training.run import Run
from tests.cli.test_check import run_here
from tests.training.jobs import arguments, metrics, train_with_spoiled_steps, weights, write_inputs

FLAGS = "--schedule 1f1b --microbatches 2"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"), blocks=2)


@pytest.fixture(scope="module")
def three_steps(ranks, inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("three")
    assert (
        ranks(2).run(run_here, *arguments(inputs, out, f"{FLAGS} --steps 3 --save-every 3"), command="train")[0][0] == 0
    )
    return out


def checkpoints(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def with_slow_steps(*flags):
    """Each look at the clock finds that eight minutes have passed on rank 0. The host has no room for a copy."""
    clock = iter(range(0, 10**6, 480 if torch.distributed.get_rank() == 0 else 1))
    with (
        mock.patch.object(saver, "time", SimpleNamespace(monotonic=lambda: next(clock))),
        mock.patch.object(saver, "free_host_memory", lambda: 0),
    ):
        return run_here(*flags, command="train")


def test_checkpoints_come_by_time_by_default_and_the_last_is_not_stale(ranks, inputs, tmp_path):
    code, output = ranks(2).run(with_slow_steps, *arguments(inputs, tmp_path, f"{FLAGS} --steps 5 --keep 9"))[0]
    assert code == 0, output
    assert checkpoints(tmp_path) == ["step-00000002", "step-00000004", "step-00000005"]


def test_the_ranks_look_at_the_clock_rarely_and_are_not_late(monkeypatch):
    now, gathers = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    timer = saver.SaveInterval(15, SimpleNamespace(all_gather_object=lambda value: gathers.append(value) or [value]), 0)
    for step in range(1, 10**5):
        now[0] += 0.125
        if timer.is_due(step, saving=False):
            break
    assert now[0] == 900 and len(gathers) < 30
    assert not timer.is_due(step + 1, saving=True)


def with_free_bytes(free, *flags):
    with mock.patch.object(room.shutil, "disk_usage", lambda path: SimpleNamespace(free=free)):
        return run_here(*flags, command="train")


@pytest.mark.sweep
def test_the_room_is_checked_before_the_first_step(ranks, inputs, three_steps, tmp_path):
    model, checkpoint = (
        sum(file.stat().st_size for file in three_steps.glob(f"{name}/*.safetensors")) for name in ("model", "*/step-*")
    )

    def attempt(free, flags=""):
        return ranks(2).run(with_free_bytes, int(free), *arguments(inputs, tmp_path, f"{FLAGS} --steps 4 {flags}"))[0]

    code, output = attempt(0.9 * (model + 3 * checkpoint))
    assert code == 2 and "3 checkpoints" in output and "--keep 1" in output and not list(tmp_path.iterdir()), output
    assert "--save-minutes 0" in attempt(1.1 * model)[1]
    assert attempt(0.9 * model, "--save-minutes 0")[0] == 2
    assert attempt(1.1 * model, "--save-minutes 0")[0] == 0


def test_bad_batches_at_the_end_leave_the_last_good_weights(ranks, inputs, three_steps, tmp_path):
    code, output = ranks(2).run(train_with_spoiled_steps, [4, 5], *arguments(inputs, tmp_path, f"{FLAGS} --steps 5"))[0]
    assert code == 0 and "2 of 5 steps were not finite" in output, output
    torch.testing.assert_close(weights(tmp_path), weights(three_steps), rtol=0, atol=0)


def test_running_a_batch_again_leaves_the_routers_biases_alone(ranks, tmp_path):
    inputs, sizes = write_inputs(tmp_path, blocks=1), {"hidden_size": 32, "moe_intermediate_size": 16, "head_dim": 16}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "first_k_dense_replace": 0}
    config = Glm4MoeConfig(vocab_size=257, n_routed_experts=4, num_experts_per_tok=2, **sizes, **counts)
    Glm4MoeForCausalLM(config).save_pretrained(inputs / "model")
    flags = arguments(inputs, tmp_path / "run", f"{FLAGS} --seq-len 32 --steps 2 --router-bias-rate 0.25")
    code, output = ranks(2).run(train_with_spoiled_steps, [2], *flags)[0]
    assert code == 0, output
    biases = torch.cat([value for name, value in weights(tmp_path / "run").items() if "correction_bias" in name])
    assert biases.abs().max() == 0.25 and (biases != 0).sum() >= 6


@pytest.mark.sweep
def test_five_bad_batches_stop_the_run_with_a_checkpoint_that_goes_on_after_them(ranks, inputs, three_steps, tmp_path):
    flags = arguments(inputs, tmp_path, f"{FLAGS} --steps 10 --resume")
    code, output = ranks(2).run(train_with_spoiled_steps, range(4, 9), *flags)[0]
    assert code == 2 and "The weights of step 3 are sound" in output, output
    assert ranks(1).run(run_here, str(tmp_path), f"--out={tmp_path}/copy/model", command="export")[0][0] == 0
    torch.testing.assert_close(weights(tmp_path / "copy"), weights(three_steps), rtol=0, atol=0)
    assert ranks(2).run(run_here, *flags, command="train")[0][0] == 0
    assert [(line["step"], line["skipped"]) for line in metrics(tmp_path)] == [(n, 4 <= n <= 8) for n in range(1, 11)]


@pytest.mark.sweep
def test_a_run_that_was_saved_on_a_bad_batch_and_ends_on_more_keeps_its_good_weights(
    ranks, inputs, three_steps, tmp_path
):
    flags = arguments(inputs, tmp_path, f"{FLAGS} --steps 9 --resume")
    assert ranks(2).run(with_bad_batches_after, 3, *flags)[0][0] == 2
    code, output = ranks(2).run(with_bad_batches_after, 3, *flags)[0]
    assert code == 0 and "6 of 9 steps were not finite" in output, output
    torch.testing.assert_close(weights(tmp_path), weights(three_steps), rtol=0, atol=0)


def with_bad_batches_after(step, *flags):
    """The gradient is infinite for the later batches themselves, so also when one of them is run again."""
    batches, take_step, starts = Run._batches, Engine.run, []

    def noted(run, positions):
        starts[:] = positions[::4]
        return batches(run, positions)

    def run_step(engine, *args, **kwargs):
        loss = take_step(engine, *args, **kwargs)
        if starts.pop(0) >= 4 * step:
            next(iter(engine.weights.parameters.values())).grad.fill_(math.inf)
        return loss

    with mock.patch.object(Run, "_batches", noted), mock.patch.object(Engine, "run", run_step):
        return run_here(*flags, command="train")


def in_a_job(environment, *flags):
    with mock.patch.dict(os.environ, environment):
        return run_here(*flags, command="train")


@pytest.mark.sweep
def test_a_restart_resumes_the_run_of_its_own_job_and_replaces_any_other(ranks, inputs, three_steps, tmp_path):
    out = shutil.copytree(three_steps, tmp_path / "run")
    flags = arguments(inputs, out, f"{FLAGS} --steps 2 --save-every 1 --force")

    def attempt(agent, number):
        environment = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": str(number)}
        environment["TORCHELASTIC_ERROR_FILE"] = f"/logs/{agent}/attempt_{number}/0/error.json"
        code, output = ranks(2).run(in_a_job, environment, *flags)[0]
        assert code == 0, output
        return output.count("tokens/s")

    assert attempt("first", 1) == 2  # the attempt before it died before its first step
    shutil.rmtree(out / "model")
    shutil.rmtree(out / "checkpoints/step-00000002")
    assert attempt("first", 2) == 1
    assert attempt("second", 0) == 2
    assert "/logs" not in json.dumps(json.loads((out / "run.json").read_text()))


def test_a_slurm_job_is_a_restart_only_once_it_has_been_requeued(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first = job_ids("train")
    assert first.to_record and not first.to_match
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert job_ids("train").to_match == first.to_record
    assert not job_ids("train --lr 1").to_match & first.to_record
