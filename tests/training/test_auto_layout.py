"""`--layout auto`"""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from fullpipe import FullpipeError
from fullpipe.cli import app
from fullpipe.costs.hardware.devices import preset
from fullpipe.profiling.planning import ProfiledModel
from fullpipe.training import auto_layout
from fullpipe.training.options import TrainOptions
from tests.cli.test_check import run_here
from tests.training.jobs import arguments, metrics, plain_run, write_inputs


def chosen(monkeypatch, gpus, device="h100", model="llama3-8b", **given):
    monkeypatch.setattr(auto_layout, "_ranks", lambda options: gpus)
    monkeypatch.setattr(auto_layout, "_cluster", lambda ranks: replace(preset(device), host_memory=0))
    given |= {"dtype": "bf16", "seq_len": 1024}
    return auto_layout.choose_layout(TrainOptions(model, (), Path(), layout="auto", given=frozenset(given), **given))


@pytest.mark.sweep
def test_what_is_given_is_kept_and_pairs_stay_whole(monkeypatch):
    options = chosen(monkeypatch, 4, pp=2, schedule="1f1b", objective="dpo", batch_size=4, compile=True)
    assert (options.ranks, options.pp, options.schedule, options.compile) == (4, 2, "1f1b", True)
    assert options.microbatches <= options.rows_per_replica and options.batch_size == 4 and sum(options.partition) == 32


@pytest.mark.sweep
def test_new_tokens_and_eager_attention_are_priced(monkeypatch):
    jobs, make_plan = [], auto_layout.make_plan
    monkeypatch.setattr(auto_layout, "make_plan", lambda job, *a, **k: jobs.append(job) or make_plan(job, *a, **k))
    given = {"pp": 2, "schedule": "1f1b", "lora_rank": 8, "optimizer": "adafactor", "attention": "eager"}
    assert not chosen(monkeypatch, 2, resize_embeddings=True, **given).vocab_parallel
    eager, own = (ProfiledModel(jobs[0].with_options(attention=name), preset("h100")) for name in ("eager", "auto"))
    assert (
        eager.profile(1, 1).segments[1].activations > own.profile(1, 1).segments[1].activations + 32 * 1024 * 1024 * 2
    )


@pytest.mark.sweep
def test_the_model_is_never_rounded_unasked(monkeypatch):
    with pytest.raises(FullpipeError, match="add --quantize nf4"):
        chosen(monkeypatch, 4, "rtx4090", "llama3-70b", lora_rank=16, pp=4, schedule="1f1b")


def test_nodes_of_known_gpus_take_their_preset_and_others_are_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(FullpipeError, match="fullpipe plan --out"):
        auto_layout._cluster(8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA A100-SXM4-40GB")
    monkeypatch.setattr(auto_layout, "memory_per_rank", lambda ranks: 37e9)
    assert auto_layout._cluster(8) == replace(preset("a100"), memory=37e9, gpus_per_node=4)


def on_two_devices(cache, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache))
        patch.setattr("fullpipe.profiling.machine.available_cores", lambda: 2)
        return run_here(*flags, command="train")


@pytest.mark.sweep
@pytest.mark.parametrize("joined", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_run_in_the_chosen_layout_has_the_plain_loops_losses(ranks, tmp_path, monkeypatch, joined):
    inputs, out = write_inputs(tmp_path), tmp_path / "run"
    flags = arguments(inputs, out, "--layout AUTO --steps 3")
    if joined:
        code, output = ranks(2).run(on_two_devices, tmp_path, *flags)[0]
    else:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setattr("fullpipe.profiling.machine.available_cores", lambda: 2)
        result = CliRunner().invoke(app, ["train", *flags], catch_exceptions=False)
        code, output = result.exit_code, result.output
    assert code == 0 and "--layout auto chose" in output, output
    options = json.loads((out / "run.json").read_text())["launches"][0]["options"]
    assert options["pp"] * options["tp"] * options["dp"] == 2
    losses, _ = plain_run(inputs, 3, 4, lambda step: 1e-2)
    assert [line["loss"] for line in metrics(out)] == pytest.approx(losses, rel=1e-5)
