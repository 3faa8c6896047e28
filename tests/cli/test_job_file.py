from dataclasses import fields
from pathlib import Path

import pytest

from fullpipe.cli.job_file import given_options, job_options
from fullpipe.cli.options import JOB_FLAGS
from fullpipe.errors import FullpipeError
from fullpipe.training.options import TrainOptions

JOB = """version = 1
model = "owner/name"
data = "book.txt"
out = "runs/a"
steps = 5
lr = 1
pack = false
resume = true
partition = [2, 1]
recompute-blocks = 1
[eval]
data = "./held.txt"
"""


def load(folder, text, **flags):
    (folder / "book.txt").touch()
    (folder / "job.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return job_options(given_options({"job": folder / "job.toml", **flags}))


def test_every_option_has_a_flag():
    of_scripts = {"loss_fn", "microbatch_shape", "inference", "labelled_share", "document_length", "num_labels"}
    of_scripts |= {"trainable_tokens", "prefix_share"}
    names = {field.name for field in fields(TrainOptions)} - of_scripts - {"command", "given", "kept", "job_ids"}
    assert names == JOB_FLAGS.keys() - {"job", "plan", "recompute_blocks"}


def test_paths_start_at_the_file(tmp_path):
    found = load(tmp_path, JOB)
    assert (found.model, found.data, found.out) == ("owner/name", (f"{tmp_path}/book.txt",), tmp_path / "runs/a")
    assert (found.eval_data, found.partition, found.recompute, found.pack) == (
        (f"{tmp_path}/held.txt",),
        (2, 1),
        1,
        False,
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [('recompute = "Selective"', "selective"), ('recompute-blocks = ["selective", 2]', ("selective", 2))],
)
def test_recomputation_may_be_selective(tmp_path, line, expected):
    assert load(tmp_path, JOB.replace("recompute-blocks = 1", line)).recompute == expected


def test_flags_win_and_displace_their_rivals(tmp_path):
    found = load(tmp_path, JOB, lr=0.0, pack=True, epochs=2.0, force=True, recompute=True, seed=None)
    assert (found.lr, found.pack, found.steps, found.epochs, found.resume) == (0.0, True, None, 2.0, False)
    assert found.recompute is True


@pytest.mark.parametrize(
    ("lines", "trackers"),
    [
        ("tensorboard = true", ["tensorboard"]),
        ('tensorboard = true\nreport_to = ["wandb"]', ["wandb", "tensorboard"]),
        ("tensorboard = false", []),
    ],
)
def test_the_former_tensorboard_key_is_migrated(tmp_path, lines, trackers):
    assert load(tmp_path, f"{lines}\n{JOB}").trackers == trackers


def test_a_models_path_stays_as_short_as_it_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs/base").mkdir(parents=True)
    assert load(Path("jobs"), JOB.replace("owner/name", "base")).model == "jobs/base"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("save_evry = 2", "did you mean 'save_every'"),
        ("learning-rate = 2", "unknown key 'learning-rate'; use the key of --lr"),
        ('tensorboard = "yes"', "true or false"),
        ("version = 2", "reads version = 1"),
        ("steps = true", "steps = True is not valid; use a whole number"),
        ("steps = 1.5", "a whole number"),
        ('lr = "1e-4"', "a number, without quotes"),
        ('resume = "false"', "true or false"),
        ('decay = "cosin"', "did you mean 'cosine'"),
        ("out = 3", "a path in quotes"),
        ('data = "C:\\temp"', "backslash"),
        ("partition = [1.5]", "counts of blocks"),
    ],
)
def test_refusals(tmp_path, line, message):
    with pytest.raises(FullpipeError, match=message):
        load(tmp_path, line)
