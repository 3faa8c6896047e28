"""The command's loop and its resuming, on ranks that are reused."""

import json
import math
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from fullpipe.data.batches import iter_batches
from fullpipe.runtime.engine import Engine
from tests.cli.test_check import run_here
from tests.training.jobs import (
    arguments,
    assert_same_run,
    corpus_of,
    metrics,
    plain_run,
    train_with_spoiled_steps,
    weights,
    write_inputs,
)

SAVING = "--schedule 1f1b --microbatches 2 --save-every 2"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"), dropout=0.2)


@pytest.fixture(scope="module")
def train(ranks, inputs):
    def run(out, flags, code=0, size=2, inputs=inputs):
        results = ranks(size).run(run_here, *arguments(inputs, out, flags), command="train")
        assert {found for found, _ in results} == {code}, results
        return results[0][1]

    return run


@pytest.fixture(scope="module")
def whole(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    train(out, f"{SAVING} --steps 4")
    return out


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def files(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@pytest.mark.sweep
def test_two_steps_and_two_more_equal_four(train, whole, tmp_path):
    assert "starting afresh" in train(tmp_path, f"{SAVING} --steps 2 --resume")
    assert "resuming from" in train(tmp_path, f"{SAVING} --steps 4 --resume --keep 1")
    assert_same_run(tmp_path, whole)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000004"]
    assert len(AutoTokenizer.from_pretrained(tmp_path / "tokenizer")) == 257


def test_a_truncated_checkpoint_and_half_a_line_heal(train, whole, copy):
    shutil.rmtree(copy / "model")
    file = next((copy / "checkpoints/step-00000004").glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-100])
    (copy / "metrics.jsonl").write_bytes((copy / "metrics.jsonl").read_bytes()[:-30])
    output = train(copy, f"{SAVING} --steps 4 --resume")
    assert "step-00000004 was passed over" in output and output.count("tokens/s") == 2
    assert_same_run(copy, whole)


@pytest.mark.parametrize("harm", ["a byte", "a shard", "the manifest", "all"])
def test_a_run_without_a_whole_checkpoint_is_not_started_afresh(train, copy, harm):
    state = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps(state | {"finished": None}))
    if harm == "the manifest":  # as in a run that recorded no checkpoints
        (copy / "run.json").write_text(json.dumps(state | {"finished": None, "checkpoint": None}))
    for checkpoint in (copy / "checkpoints").iterdir():
        shard = checkpoint / "fullpipe-00001.safetensors"
        if harm == "a byte":
            shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))
        elif harm == "all":
            shutil.rmtree(checkpoint)
        else:
            (shard if harm == "a shard" else checkpoint / "fullpipe-manifest.json").unlink()
    before = files(copy)
    output = train(copy, f"{SAVING} --steps 6 --resume", code=2)
    assert "step-00000004" in output and "--force" in output
    assert ("fullpipe-00001.safetensors" if harm.startswith("a ") else "fullpipe-manifest.json") in output
    assert files(copy) == before


@pytest.mark.sweep
def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(train, copy):
    before = files(copy / "model") | files(copy / "checkpoints/step-00000004")
    flags = "--schedule 1f1b --microbatches 2 --resume --save-every 1 --keep 1"
    output = train(copy, f"{flags} --steps 40 --lr 1e30 --max-grad-norm 0", code=2)
    assert "stopped at step 10" in output and f"good checkpoint is {copy}/checkpoints/step-00000004" in output
    assert files(copy / "model") | files(copy / "checkpoints/step-00000004") == before
    assert (copy / "checkpoints/diverged-step-00000005/fullpipe-manifest.json").exists()
    train(copy, f"{flags} --steps 6")
    assert not any(record["skipped"] for record in metrics(copy))


def test_a_short_run_that_diverges_saves_no_model(train, tmp_path):
    assert "no model was saved" in train(tmp_path, "--schedule 1f1b --steps 2 --lr 1e30 --max-grad-norm 0", code=2)
    assert not (tmp_path / "model").exists()


@pytest.mark.sweep
def test_a_model_that_cannot_be_saved_leaves_a_checkpoint(train, tmp_path):
    flags = "--schedule 1f1b --steps 1 --lr 1e6 --resume"
    assert "The run is kept" in train(tmp_path, f"{flags} --save-dtype fp16", code=2)
    assert "tokens/s" not in train(tmp_path, flags)
    assert weights(tmp_path)


def test_a_kill_within_the_models_save_heals(train, whole, copy):
    state = (copy / "run.json").read_text()
    (copy / "run.json").write_text(state.replace('"finished"', '"finished": null, "was"'))
    (copy / "model/.incomplete").mkdir()
    next((copy / "model").glob("*.safetensors")).write_bytes(b"half")
    (copy / "report.html").write_text("<!doc")
    assert "tokens/s" not in train(copy, f"{SAVING} --steps 4 --resume")
    assert_same_run(copy, whole)


def test_a_kill_after_the_last_checkpoint_heals_under_pipedream(train, tmp_path):
    flags = "--schedule pipedream-2bw --microbatches 2 --steps 2 --save-every 2 --resume"
    train(tmp_path / "whole", flags)
    out = shutil.copytree(tmp_path / "whole", tmp_path / "run")
    shutil.rmtree(out / "model")
    train(out, flags)
    assert_same_run(out, tmp_path / "whole")


def test_a_finished_run_is_left_alone(train, copy):
    shutil.rmtree(copy / "checkpoints")
    before = files(copy)
    assert "has finished its 4 steps" in train(copy, "--steps 4 --resume")
    assert "no whole checkpoint to go on from" in train(copy, "--steps 5 --resume", code=2)
    assert "beyond --steps 3" in train(copy, "--steps 3 --resume", code=2)
    assert "already holds a run" in train(copy, "--steps 4", code=2)
    assert "partition" in train(copy, "--force --schedule 1f1b --partition 1,1", code=2)
    assert files(copy) == before


def test_another_model_or_other_data_is_refused_with_the_difference(train, copy, tmp_path):
    write_inputs(tmp_path / "deeper", dropout=0.2, blocks=6)
    write_inputs(tmp_path / "retrained", dropout=0.2, seed=1)
    (tmp_path / "other.txt").write_text("Other words. " * 40)
    before = files(copy)
    for flags, difference in {
        f"--model {tmp_path}/deeper/model": "config.num_hidden_layers was 4 and is now 6",
        f"--model {tmp_path}/retrained/model": "weights was digest",
        f"--data {tmp_path}/other.txt": "other.txt): sequences was",
        "--seq-len 16": "sequence length was 32 and is now 16",
        "--seed 1": "--seed was 0 and is now 1",
    }.items():
        assert difference in train(copy, f"--steps 6 --resume {flags}", code=2)
    assert files(copy) == before


def test_force_removes_only_what_a_run_writes(train, copy):
    mine = [copy / name for name in ("notes.txt", "model/README.md", "checkpoints/step-00000002/notes.txt")]
    for file in mine:
        file.write_text("mine")
    train(copy, "--steps 1 --force --schedule 1f1b")
    assert len(metrics(copy)) == 1 and not list(copy.rglob("fullpipe-*"))
    assert [file.read_text() for file in mine] == ["mine"] * 3


def test_a_resume_takes_new_settings_and_loses_no_sequence(train, inputs, copy):
    train(copy, "--resume --epochs 1 --batch-size 16 --lr 1e-3 --dp 2")
    left = len(corpus_of(inputs)) - 16
    assert [record["lr"] for record in metrics(copy)] == [1e-2] * 4 + [1e-3] * math.ceil(left / 16)
    assert sum(record["tokens"] for record in metrics(copy)[:-1]) == 32 * (16 + 16 * ((left - 1) // 16))


def test_schedule_decay_evaluation_and_tensorboard_follow_a_plain_loop(train, tmp_path):
    inputs, out = write_inputs(tmp_path), tmp_path / "run"
    (inputs / "eval.jsonl").write_text("".join(f'{{"text": "{"word " * size}"}}\n' for size in range(1, 14)))
    flags = "--dp 2 --steps 5 --warmup 2 --decay cosine --decay-floor 0.1 --weight-decay 0.5 --report-to tensorboard"
    train(out, f"{flags} --eval-data {inputs}/eval.jsonl --eval-every 3", inputs=inputs)
    rates, records = [5e-3, 1e-2, 1e-2, 7.75e-3, 3.25e-3], metrics(out)
    losses, model = plain_run(inputs, 5, 4, rates.__getitem__, weight_decay=0.5)
    assert [record["lr"] for record in records] == pytest.approx(rates)
    assert [record["loss"] for record in records] == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(weights(out)["model.norm.weight"], model.model.norm.weight.data, rtol=1e-4, atol=0)
    assert all(record["mfu"] > 0 and len(record["peak_memory"]) == 2 for record in records)

    held_out = corpus_of(inputs, "eval.jsonl")
    ((batch,),) = iter_batches(held_out, len(held_out), seed=None, stop=len(held_out))
    loss = AutoModelForCausalLM.from_pretrained(out / "model")(**batch, use_cache=False).loss.item()
    assert [record["step"] for record in records if "eval_loss" in record] == [3, 5]
    assert (records[-1]["eval_loss"], records[-1]["eval_perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-5)

    assert "<b>BW</b>" in (page := (out / "report.html").read_text()) or "<b>B</b>" in page  # not the evaluation
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses, rel=1e-4)
    assert {"mfu", "bubble", "lr", "grad_norm", "eval_loss", "peak_memory/rank_1"} <= set(events.Tags()["scalars"])


def test_a_step_that_is_not_finite_is_logged(ranks, inputs, tmp_path):
    flags = arguments(inputs, tmp_path, "--steps 3 --schedule 1f1b --no-pack --holdout 0.2")
    code, output = ranks(2).run(train_with_spoiled_steps, [2], *flags)[0]
    assert code == 0 and "skipped: not finite" in output and "1 of 3 steps" in output, output
    assert [(r["skipped"], r["grad_norm"] is None) for r in metrics(tmp_path)] == [(n == 1, n == 1) for n in range(3)]
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())


@pytest.mark.sweep
@pytest.mark.parametrize(("size", "layout"), [(4, ""), (2, "--tp 2"), (1, "")])
def test_a_run_goes_on_in_another_layout(train, tmp_path, size, layout):
    inputs, out = write_inputs(tmp_path), tmp_path / "run"
    train(out, "--dp 2 --steps 2 --save-every 2 --weight-decay 0.1", size=4, inputs=inputs)
    train(out, f"{layout} --steps 5 --resume --weight-decay 0.1", size=size, inputs=inputs)
    losses, _ = plain_run(inputs, 5, 4, lambda step: 1e-2, weight_decay=0.1)
    assert [record["loss"] for record in metrics(out)] == pytest.approx(losses, rel=1e-5)


@pytest.mark.sweep
@pytest.mark.long
@pytest.mark.timeout(900)
def test_500_steps_follow_a_single_process_and_memory_does_not_creep(ranks, tmp_path):
    inputs, out = write_inputs(tmp_path), tmp_path / "run"
    # At 1e-3 the run is chaotic: a plain loop drifts 10% from itself when its rate changes by a millionth.
    flags = arguments(inputs, out, "--steps 500 --lr 2e-4 --schedule zbv --microbatches 4 --save-every 20")
    (code, resident), (_, other) = ranks(2).run(train_and_watch_memory, *flags, time_limit=800)
    losses, _ = plain_run(inputs, 500, 4, lambda step: 2e-4)
    assert code == 0 and losses[-1] < losses[0] / 2
    assert [record["loss"] for record in metrics(out)] == pytest.approx(losses, rel=1e-4)
    assert max(max(sizes[400:]) - max(sizes[100:200]) for sizes in (resident, other)) < 4e6


def train_and_watch_memory(*flags):
    import psutil

    run, resident = Engine.run, []

    def watched(*args, **kwargs):
        resident.append(psutil.Process().memory_info().rss)
        return run(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "run", watched)
        return run_here(*flags, command="train")[0], resident
