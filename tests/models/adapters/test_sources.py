"""A hub name stands for one commit: on all ranks, in a resumed run, and in all that is saved."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from fullpipe import FullpipeError, Pipeline
from fullpipe.checking.checker import check
from fullpipe.checkpoint.pretrained.export import export
from fullpipe.cli import app
from fullpipe.cli.planned import train_options
from fullpipe.config import ParallelConfig
from fullpipe.data.tokenizer import load_tokenizer
from fullpipe.distributed.commits import pin_commit_on_all_ranks
from fullpipe.distributed.mesh import Mesh
from fullpipe.models.adapters.sources import pin_revisions, pinned_commits
from fullpipe.models.loading.source import read_config
from fullpipe.options import PipelineOptions
from fullpipe.serving.loading import find_model, pin_model
from fullpipe.serving.options import ModelOptions
from fullpipe.training.job import _join_job, run_job
from fullpipe.training.options import TrainOptions
from tests.hub import NAME, NEW, OLD, offline, point, publish, snapshot
from tests.oracle import tiny
from tests.training.jobs import weights
from tests.training.tiny import BOS


@pytest.fixture
def hub(tmp_path):
    with offline(publish(tmp_path / "hub")) as cache:
        yield cache


def job(folder, **options):
    (folder / "book.txt").write_text("Some words to learn by heart. " * 20)
    paths = {"data": (str(folder / "book.txt"),), "out": folder / "run", "cache": folder / "cache"}
    return TrainOptions(**{"model": NAME, "batch_size": 2, "steps": 1, "save_every": 1, **paths, **options})


def train(options):
    _join_job(options)


def norm_of(folder):
    """1 at the old commit, and 2 at the new one."""
    return round(AutoModelForCausalLM.from_pretrained(folder).model.norm.weight.mean().item())


def test_all_files_come_from_the_commit_although_main_moves(hub, tmp_path):
    source = pickle.loads(pickle.dumps(pin_revisions(NAME, None, False)))
    point(hub, "main", NEW)
    assert load_tokenizer(source).encode("") == [] and load_tokenizer(NAME).encode("") == [BOS]
    with pytest.warns(UserWarning, match="only those in the cache"):
        Pipeline(source).save_pretrained(tmp_path / "out")
    assert norm_of(tmp_path / "out") == 1 and (tmp_path / "out/README.md").read_text() == OLD
    assert [pin_revisions(NAME, revision, False).commit for revision in (None, "v1", OLD)] == [NEW, OLD, OLD]


def commits_on_a_rank(folder, revisions):
    mesh = Mesh(ParallelConfig(pp=2))
    with offline(folder / str(mesh.rank)):
        try:
            return pinned_commits(
                pin_commit_on_all_ranks(PipelineOptions(NAME, revision=revisions[mesh.rank]), mesh).model
            )
        except FullpipeError as error:
            return str(error)


def test_ranks_whose_caches_differ_take_the_commit_of_rank_0(ranks, tmp_path):
    publish(tmp_path / "0")
    point(publish(tmp_path / "1"), "main", NEW)
    assert ranks(2).run(commits_on_a_rank, tmp_path, [None, None]) == [{NAME: OLD}] * 2
    assert all("different revisions" in text for text in ranks(2).run(commits_on_a_rank, tmp_path, ["v1", None]))
    assert all("at revision v9" in text for text in ranks(2).run(commits_on_a_rank, tmp_path, ["v9", "v9"]))


def test_a_revision_of_what_is_not_on_the_hub_is_refused(hub):
    folder = snapshot(hub, OLD)
    for model in (folder, str(folder), folder / "config.json", "llama3-8b", tiny(blocks=1), tiny(blocks=1).config):
        with pytest.raises(FullpipeError, match="'v1' is for a model on the hub"):
            Pipeline(model, revision="v1")
    for revision, trusted, message in [("", False, "names no"), (1, False, "names no"), (None, "no", "neither True")]:
        with pytest.raises(FullpipeError, match=message):
            pin_revisions(NAME, revision, trusted)


@pytest.mark.sweep
def test_a_resume_keeps_its_commit_and_refuses_another(hub, tmp_path, capsys):
    options = job(tmp_path, lora_rank=2)
    train(options)
    assert json.loads((options.out / "run.json").read_text())["identity"]["model"]["commit"] == OLD
    point(hub, "main", NEW)
    resumed = replace(options, resume=True, steps=2)
    with pytest.raises(FullpipeError, match=f"commit was {OLD} and is now {NEW}"):
        train(replace(resumed, revision="main"))
    train(resumed)
    train(replace(resumed, revision="v1", steps=3))
    capsys.readouterr()
    for preview, commit in ((resumed, OLD), (options, NEW), (replace(options, revision="v1"), OLD)):
        run_job(replace(preview, preview=True))
        assert commit in "".join(capsys.readouterr())
    assert weights(options.out)
    for index, path in enumerate((options.out, options.out / "model", options.out / "checkpoints")):
        export(path, merged := tmp_path / f"merged{index}", merge=True)
        assert norm_of(merged) == 1 and (merged / "README.md").read_text() == OLD
        export(path, adapter := tmp_path / f"adapter{index}")
        assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == OLD


def test_a_run_without_a_commit_resumes_and_gains_one(hub, tmp_path):
    options = job(tmp_path)
    train(options)
    state = json.loads((options.out / "run.json").read_text())
    del state["identity"]["model"]["commit"], state["identity"]["model"]["adapter's commit"]
    (options.out / "run.json").write_text(json.dumps(state))
    train(replace(options, resume=True, steps=2))
    assert json.loads((options.out / "run.json").read_text())["identity"]["model"]["commit"] == OLD


def test_an_adapter_stays_on_the_commit_of_its_base(hub, tmp_path):
    pipe, adapter = Pipeline(NAME, lora_rank=2), str(tmp_path / "adapter")
    pipe.save_pretrained(adapter)
    pipe.save_checkpoint(tmp_path / "checkpoint")
    point(hub, "main", NEW)
    (norm,) = (weight for name, weight in Pipeline(adapter).named_parameters() if name.endswith("model.norm.weight"))
    assert torch.equal(norm, torch.ones_like(norm))
    with pytest.raises(FullpipeError, match=f"build it with revision='{OLD}'"):
        Pipeline(NAME, lora_rank=2).load_checkpoint(tmp_path / "checkpoint")
    Pipeline(NAME, lora_rank=2, revision=OLD).load_checkpoint(tmp_path / "checkpoint")

    shutil.copytree(adapter, snapshot(hub, NEW, "someone/adapter"))
    point(hub, "v2", NEW, "someone/adapter")
    assert pinned_commits(pin_revisions("someone/adapter", "v2", False)) == {"someone/adapter": NEW, NAME: OLD}
    for options, commit in [
        (ModelOptions(adapter), OLD),
        (ModelOptions(NAME, adapter=adapter), OLD),
        (ModelOptions(NAME, adapter=adapter, revision="main"), NEW),
        (ModelOptions(NAME, revision="v1"), OLD),
    ]:
        found = find_model(pin_model(options, Mesh(ParallelConfig())))
        assert pinned_commits(found.model) == {NAME: commit} and found.tokenizer_source.commit == commit


def test_a_plan_keeps_its_revision_and_grants_no_trust(hub, tmp_path):
    def plan(*flags):
        given = [
            "plan",
            "--model",
            NAME,
            "--revision=v1",
            "--trust-remote-code",
            "--gpus=1",
            "--batch-size=1",
            "--json",
        ]
        return json.loads(CliRunner().invoke(app, [*given, *flags], catch_exceptions=False).stdout)["command"]

    point(hub, "main", "0" * 40)
    assert f"--model {NAME} --revision v1 --trust-remote-code " in plan()
    assert "plan.json --trust-remote-code " in plan(f"--out={tmp_path / 'plan.json'}")
    options = train_options(tmp_path / "plan.json", data=("book.txt",), out=tmp_path)
    assert (options.revision, options.trust_remote_code) == ("v1", False)
    assert train_options(tmp_path / "plan.json", model="other", data=("book.txt",), out=tmp_path).revision is None


def test_check_reads_the_revision(hub, tmp_path):
    point(hub, "main", "0" * 40)
    assert check(job(tmp_path, revision="v1"))[1]


def test_a_model_on_the_real_hub():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = pin_revisions(name, "main", False)
    assert len(source.commit) == 40 and pin_revisions(name, source.commit, False).commit == source.commit
    assert read_config(source).num_hidden_layers == 30 and load_tokenizer(source).chat_template


def test_a_save_says_that_its_source_has_lost_its_weights(tmp_path):
    tiny(blocks=1).save_pretrained(tmp_path / "model")
    pipe = Pipeline(tmp_path / "model")
    pipe.save_checkpoint(tmp_path / "checkpoint")
    (tmp_path / "model/model.safetensors").unlink()
    with pytest.warns(UserWarning, match="has lost its weight files"):
        pipe.save_pretrained(tmp_path / "out")
    assert norm_of(tmp_path / "out") == 1
    assert "has lost its weight files" in export(tmp_path / "checkpoint", tmp_path / "exported")[0]
