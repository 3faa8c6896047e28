"""Failures, refusals, and what counts as a checkpoint."""

import errno
import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent import futures
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fullpipe
from fullpipe import FullpipeError
from fullpipe.checkpoint import folder
from tests.oracle import tiny

FIXTURE = Path(__file__).parents[1] / "release" / "checkpoint-format-1"
PART = "fullpipe-00000.safetensors"


def build(width=3, kind=torch.optim.AdamW, **options):
    model = nn.Sequential(nn.Linear(2, width), nn.Linear(width, 1))
    for weight in model.parameters():
        weight.data = torch.linspace(-1, 1, weight.numel()).view_as(weight)
    pipe = fullpipe.Pipeline(model, schedule="1f1b", microbatches=1, loss_fn=nn.functional.mse_loss, **options)
    optimizer = kind(pipe.parameters(), lr=0.1)
    return pipe, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])


def step(pipe, optimizer, scheduler):
    loss = pipe.train_step((torch.arange(8.0).view(4, 2), torch.ones(4, 1)))
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    return loss.item()


def save(path, **options):
    """The fixture is this function's output on two ranks, with pp=2."""
    pipe, optimizer, scheduler = run = build(**options)
    step(*run)
    step(*run)
    pipe.save_checkpoint(path, optimizer, scheduler=scheduler, extra={"step": 2})
    return run


def test_format_1_still_opens(tmp_path):
    reference = save(tmp_path)
    pipe, optimizer, scheduler = run = build()
    assert pipe.load_checkpoint(FIXTURE, optimizer, scheduler=scheduler) == {"step": 2} == folder.read_extra(FIXTURE)
    assert [step(*run) for _ in range(3)] == pytest.approx([step(*reference) for _ in range(3)], rel=1e-5)


def test_any_optimizer_state_keeps_its_type(tmp_path):
    pipe, optimizer, _ = build()
    state = {"n": 3, "note": ("a", {1: None}), "counts": torch.arange(5), "half": torch.ones(3, 2).bfloat16()}
    optimizer.state[next(pipe.parameters())] = state
    pipe.save_checkpoint(tmp_path, optimizer)
    pipe, optimizer, _ = build()
    pipe.load_checkpoint(tmp_path, optimizer)
    assert repr(list(optimizer.state.values())) == repr([state])
    optimizer.state[next(pipe.parameters())]["n"] = object()
    with pytest.raises(FullpipeError, match=r"'n' for 0\.weight is a object"):
        pipe.save_checkpoint(tmp_path / "other", optimizer)


def edit_manifest(path, **fields):
    manifest = path / folder.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fields))


def flip(path):
    content = (path / PART).read_bytes()
    (path / PART).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


DAMAGE = {
    "checksum": flip,
    "has 10 bytes": lambda path: os.truncate(path / PART, 10),
    "cannot be read": lambda path: (path / PART).unlink(),
    "no manifest": lambda path: (path / folder.MANIFEST).unlink(),
    "manifest is damaged": lambda path: os.truncate(path / folder.MANIFEST, 10),
}


def assert_refused(path, message, **options):
    pipe, optimizer, scheduler = build(**options)
    before = [weight.clone() for weight in pipe.parameters()]
    with pytest.raises(FullpipeError, match=message):
        pipe.load_checkpoint(path, optimizer, scheduler=scheduler)
    assert all(map(torch.equal, before, pipe.parameters()))
    assert not optimizer.state


@pytest.mark.parametrize("reason", DAMAGE)
def test_damage_is_refused_passed_over_and_saved_over(tmp_path, reason):
    old, new = (shutil.copytree(FIXTURE, folder.step_path(tmp_path, step)) for step in (1, 2))
    DAMAGE[reason](new)
    assert_refused(new, reason)
    newest, (line,) = folder.find_newest_valid(tmp_path)
    assert newest == old
    assert reason in line
    save(new)
    assert folder.find_newest_valid(tmp_path) == (new, [])
    assert len(list(new.iterdir())) == 3


def test_what_does_not_fit_is_refused(ranks, tmp_path):
    assert_refused(FIXTURE, r"0.weight is \[3, 2\] there but \[4, 2\] here", width=4)
    assert_refused(FIXTURE, "is AdamW, but this one is SGD", kind=torch.optim.SGD)
    path = shutil.copytree(FIXTURE, folder.step_path(tmp_path, 1))
    with pytest.raises(FullpipeError, match="overwrite=True"):
        save(path)
    flip(path)
    ranks(2).run(assert_refused, path, "checksum", pp=2)
    edit_manifest(path, format=folder.FORMAT + 1)
    assert_refused(tmp_path, f"format {folder.FORMAT + 1}")


def test_pruning_counts_only_whole_checkpoints_and_leaves_what_is_not_ours(tmp_path):
    paths = [shutil.copytree(FIXTURE, folder.step_path(tmp_path, step)) for step in range(7)]
    edit_manifest(paths[0], format=folder.FORMAT + 1)
    (paths[1] / "notes.txt").touch()
    flip(paths[4])
    (paths[6] / folder.MANIFEST).unlink()
    folder.prune(tmp_path, 2)
    assert sorted(tmp_path.iterdir()) == [paths[step] for step in (0, 1, 3, 5, 6)]
    assert list(paths[1].iterdir()) == [paths[1] / "notes.txt"]


def fill_the_disk(path):
    pipe, optimizer, _ = save(path / "old", pp=2)
    before = sorted(path.rglob("*"))
    dist.barrier()
    fsync = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")) if dist.get_rank() else os.fsync
    with mock.patch("os.fsync", fsync):
        for name in ("new", "old"):
            saving = pipe.save_checkpoint(path / name, optimizer, background=True, overwrite=True)
            with pytest.raises(FullpipeError, match=r"rank 1 cannot save .*No space left"):
                saving.result()
    assert sorted(path.rglob("*")) == before
    assert pipe.load_checkpoint(path / "old", optimizer) == {"step": 2}
    pipe.save_checkpoint(path / "old", extra={"step": 3}, overwrite=True)
    assert len(list(path.rglob("*"))) == len(before)
    return folder.read_extra(path / "old")


def test_a_full_disk_on_one_rank_fails_on_all_and_loses_nothing(ranks, tmp_path):
    assert ranks(2).run(fill_the_disk, tmp_path) == [{"step": 3}] * 2


def nobody_asks(path):
    pipe, optimizer, _ = run = build(pp=2)
    batch = torch.ones(4, 2), torch.ones(4, 1)
    for call in (
        lambda: step(*run),
        lambda: list(pipe.fit([batch] * 3, optimizer, post_validation=True)),
        lambda: pipe.save_checkpoint(path / "next"),
        lambda: pipe.load_checkpoint(FIXTURE),
    ):
        fsync = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")) if dist.get_rank() else os.fsync
        with mock.patch("os.fsync", fsync):
            futures.wait([pipe.save_checkpoint(path / "lost", optimizer, background=True)])
        with pytest.raises(FullpipeError, match=r"not saved in the background: rank 1 .*No space left"):
            call()
        step(*run)  # it is raised once


def test_a_failed_background_save_is_raised_by_the_next_call_on_all_ranks(ranks, tmp_path):
    ranks(2).run(nobody_asks, tmp_path)


def test_a_failed_background_save_fails_the_program_at_its_exit(tmp_path):
    code = "import sys; from fullpipe.checkpoint import background; background.run(lambda: 1 / 0, True); "
    code += "log = open(sys.argv[1], 'w'); log.write('buffered')"
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "log"], capture_output=True, text=True)
    assert done.returncode == 1 and "a checkpoint was not saved" in done.stderr
    assert (tmp_path / "log").read_text() == "buffered"


def test_a_background_save_holds_the_state_of_its_call(tmp_path):
    pipe, optimizer, _ = run = build()
    go, write = threading.Event(), folder.write_file
    with mock.patch.object(folder, "write_file", lambda *arguments: go.wait(20) and write(*arguments)):
        saving = pipe.save_checkpoint(tmp_path, optimizer, background=True)
        first = step(*run)
        assert not saving.done()
        go.set()
        pipe.load_checkpoint(tmp_path, optimizer)
    assert step(*run) == first


class Plant:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_planted_pickles_are_never_opened(tmp_path):
    path, plant = shutil.copytree(FIXTURE, tmp_path / "saved"), pickle.dumps(Plant(tmp_path / "ran"))
    for name in (".metadata", "__0_0.distcp"):
        (path / name).write_bytes(plant)
    pipe, *_ = build()
    assert pipe.load_checkpoint(path) == {"step": 2}
    entry = {"size": len(plant), "sha256": hashlib.sha256(plant).hexdigest()}
    for name in (PART, "fullpipe-metadata.json"):
        (path / name).write_bytes(plant)
        edit_manifest(path, files=folder.read_manifest(path)["files"] | {name: entry})
        with pytest.raises(FullpipeError, match="read"):
            pipe.load_checkpoint(path)
    tiny().config.save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "pytorch_model.bin").write_bytes(plant)
    with pytest.raises(FullpipeError, match="only pickled"):
        fullpipe.Pipeline(tmp_path / "model")
    assert not (tmp_path / "ran").exists()
