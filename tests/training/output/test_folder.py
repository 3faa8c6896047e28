import errno
import fcntl
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from fullpipe.errors import FullpipeError
from fullpipe.training.job import run_job
from fullpipe.training.options import TrainOptions
from fullpipe.training.output import lock
from fullpipe.training.output.folder import RunFolder


def claim(out, model="model", data="book.txt", **options):
    with RunFolder(out).claim(TrainOptions(str(model), (str(data),), out, **options)):
        return True


def test_metrics_stay_valid_json_and_hold_each_step_once(tmp_path):
    folder = RunFolder(tmp_path)
    first = '{"step": 1, "loss": null}\n'
    folder.append_metrics({"step": 1, "loss": float("nan")})
    for tail in ('{"step": 2}\n{"step": 3}\n', '{"step": 2, "lo', "\0\0\0"):
        folder.metrics.write_text(folder.metrics.read_text()[: len(first)] + tail)
        assert folder.truncate_metrics(1) == {"step": 1, "loss": None}
        folder.append_metrics({"step": 2, "loss": 1.5})
        assert folder.metrics.read_text() == first + '{"step": 2, "loss": 1.5}\n'


def test_the_lock_refuses_a_second_run_and_dies_with_its_process(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_WAIT_SECONDS", 0)
    code = (
        "import pathlib, fullpipe.training.output.lock as l\nwith l.locked(pathlib.Path()): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        with pytest.raises(FullpipeError, match=rf"in use by a run \(process {holder.pid} "):
            claim(tmp_path, force=True)
        holder.kill()
    assert claim(tmp_path)


def test_the_lock_is_the_flock_that_earlier_versions_take(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_WAIT_SECONDS", 0)
    with lock.locked(tmp_path), (tmp_path / ".lock").open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with (tmp_path / ".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print("process 7 on old", end="", file=file, flush=True)
        for _ in range(2):  # a refusal leaves the name there
            with pytest.raises(FullpipeError, match=r"\(process 7 on old\)"):
                claim(tmp_path)


def test_a_run_waits_for_one_that_is_just_ending(tmp_path):
    (out := tmp_path / "run").mkdir()
    file = (out / ".lock").open("w")
    fcntl.flock(file, fcntl.LOCK_EX)
    ending = threading.Timer(0.2, lambda: (shutil.rmtree(out), file.close()))
    ending.start()
    with lock.locked(out):
        assert f"process {os.getpid()} " in (out / ".lock").read_text()
    ending.join()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_refuses_a_second_run_too(tmp_path, monkeypatch, number):
    monkeypatch.setattr(lock, "_WAIT_SECONDS", 0.2)
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 0.6)
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(number, "no")))
    with lock.locked(tmp_path / "run"), ThreadPoolExecutor() as other, pytest.raises(FullpipeError, match="in use"):
        other.submit(claim, tmp_path / "run").result()
    assert not list(tmp_path.iterdir())


def test_a_claim_leaves_nothing(tmp_path):
    assert claim(tmp_path / "new" / "run") and not list(tmp_path.iterdir())


def test_a_file_in_the_way_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FullpipeError, match="is a file"):
        claim(tmp_path / "file" / "run")


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["report.html", "run.json", "model/model.safetensors", "model/pytorch_model.bin"])
def test_a_users_file_is_never_overwritten(tmp_path, name, resume):
    (tmp_path / "model").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(FullpipeError, match=f"{name} already exists"):
        claim(tmp_path, resume=resume)


def test_a_run_of_a_newer_version_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"version": 2, "identity": []}')
    with pytest.raises(FullpipeError, match="has version 2, but this fullpipe reads up to 1"):
        claim(tmp_path, resume=True)


def test_a_report_that_appears_during_the_run_stays(tmp_path):
    folder = RunFolder(tmp_path)
    folder.report.write_text("mine")
    assert not folder.write_report("page") and folder.report.read_text() == "mine"


def test_inputs_and_outputs_stay_apart(tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(FullpipeError, match="is where this run would write"):
        claim(tmp_path, model=tmp_path / "model", force=True)
    with pytest.raises(FullpipeError, match="would become data"):
        claim(tmp_path / "run", data=tmp_path)


def test_a_missing_tensorboard_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(FullpipeError, match=r"`pip install tensorboard`, or `pip install '.\[tensorboard\]'`"):
        run_job(TrainOptions("model", ("book.txt",), tmp_path, report_to="tensorboard"))


def test_force_removes_the_side_files_that_the_run_copied_and_no_others(tmp_path):
    source, folder = tmp_path / "source", RunFolder(tmp_path / "run")
    (source / "additional_chat_templates").mkdir(parents=True)
    folder.model.mkdir(parents=True)
    for name in ("LICENSE", "README.md", "NOTICE", "preprocessor_config.json", "additional_chat_templates/tools.jinja"):
        (source / name).write_text(name)
    (folder.model / "LICENSE").write_text("LICENSE")  # the user's, from before the run
    identity = {"names": {"model": str(source)}}
    folder.begin(identity, replace=False)
    shutil.copytree(source, folder.model, dirs_exist_ok=True)
    folder.record_finished(identity, {"step": 1})
    folder.begin(identity, replace=False)
    (folder.model / "README.md").write_text("my own card")
    (folder.model / "notes.txt").touch()
    folder.begin({"names": {"model": str(tmp_path / "other")}}, replace=True)
    assert {path.name for path in folder.model.iterdir()} == {"LICENSE", "README.md", "notes.txt"}


def test_a_new_template_is_the_one_that_loads(tmp_path):
    folder, tokenizer = RunFolder(tmp_path), ByT5Tokenizer()
    tokenizer.chat_template = {"default": "old", "tool_use": "old, with tools"}
    tokenizer.save_pretrained(folder.model)
    (folder.model / "chat_template.json").write_text('{"chat_template": "old"}')
    tokenizer.chat_template = "new"
    folder.save_tokenizer(tokenizer, folder.model)
    assert AutoTokenizer.from_pretrained(folder.model).chat_template == "new"
    assert not (folder.model / "chat_template.json").exists()
