"""A model's own code runs on the user's word alone, and then the model is like any other."""

import json
import pickle
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from fullpipe import FullpipeError, Pipeline
from fullpipe.checking.checker import check
from fullpipe.checkpoint.pretrained.export import export
from fullpipe.cli import app
from fullpipe.costs.hardware.devices import preset
from fullpipe.data.tokenizer import load_tokenizer
from fullpipe.models.adapters.sources import pin_revisions
from fullpipe.models.loading.source import build_meta_model, read_config
from fullpipe.models.tiny import build_tiny_copy
from fullpipe.planner.plan import Job
from fullpipe.profiling.planning import make_plan
from fullpipe.profiling.timing import time_segments
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.console import run_console
from fullpipe.training.trainer import train
from tests.hub import NAME, NEW, OLD, offline, open_with_code, point, snapshot, write_with_code
from tests.oracle import assert_same_gradients, make_batch, reference_step, world_size

FLAG = "--trust-remote-code"


def trusted(source):
    return pin_revisions(source, None, True)


def loss(model):
    return model(**make_batch()).loss.item()


def step_and_save(folder):
    pipe = Pipeline(folder / "model", pp=world_size(), trust_remote_code=True)
    reference = open_with_code(folder / "model")
    torch.testing.assert_close(pipe.train_step(make_batch()), reference_step(reference, make_batch()))
    assert_same_gradients(pipe, reference)
    pipe.save_pretrained(folder / "saved")


@pytest.mark.parametrize("own_config", [True, False])
def test_it_trains_exactly_and_is_saved_with_its_code(tmp_path, own_config):
    folder = write_with_code(tmp_path / "model", own_config)
    step_and_save(tmp_path)
    assert loss(open_with_code(tmp_path / "saved")) == loss(open_with_code(folder))
    assert type(build_tiny_copy(read_config(trusted(folder)))).__name__ == "GainForCausalLM"
    if own_config:
        with pytest.raises(FullpipeError, match=FLAG):
            build_meta_model(folder)
    else:
        assert type(build_meta_model(folder)).__name__ == "LlamaForCausalLM"


def test_it_trains_exactly_on_two_ranks(ranks, tmp_path):
    write_with_code(tmp_path / "model")
    ranks(2).run(step_and_save, tmp_path)


def test_the_code_is_saved_from_scratch_and_when_the_source_has_moved(tmp_path):
    folder = write_with_code(tmp_path / "model")
    expected = loss(open_with_code(folder))
    Pipeline(trusted(folder / "config.json")).save_pretrained(tmp_path / "fresh")
    assert type(open_with_code(tmp_path / "fresh")).__name__ == "GainForCausalLM"
    pipe = Pipeline(trusted(folder))
    folder.rename(tmp_path / "moved")
    with pytest.raises(FullpipeError, match="not be a whole model"):
        pipe.save_pretrained(tmp_path / "saved")
    export(tmp_path / "saved-checkpoint", tmp_path / "saved", base=str(tmp_path / "moved"), trusted=True)
    assert loss(open_with_code(tmp_path / "saved")) == expected


def test_no_checkpoint_or_adapter_grants_trust(tmp_path):
    folder = write_with_code(tmp_path / "model")
    pipe = Pipeline(trusted(folder), lora_rank=2)
    pipe.save_checkpoint(tmp_path / "checkpoint")
    pipe.save_pretrained(tmp_path / "adapter")
    with pytest.raises(FullpipeError, match=FLAG):
        Pipeline(tmp_path / "adapter")
    Pipeline(trusted(tmp_path / "adapter"))
    for name in ("checkpoint", "adapter"):
        with pytest.raises(FullpipeError, match=FLAG):
            export(tmp_path / name, tmp_path / "refused", merge=True)
        merged = tmp_path / f"{name}-merged"
        assert (
            CliRunner().invoke(app, ["export", str(tmp_path / name), f"--out={merged}", "--merge", FLAG]).exit_code == 0
        )
        assert loss(open_with_code(merged)) == loss(open_with_code(folder))


def test_a_run_does_not_resume_under_other_code(tmp_path):
    folder = write_with_code(tmp_path / "model", own_config=False)
    (tmp_path / "book.txt").write_text("Some words to learn by heart. " * 20)
    paths = {"data": (str(tmp_path / "book.txt"),), "out": tmp_path / "run", "cache": tmp_path / "cache"}
    options = TrainOptions(str(folder), steps=1, batch_size=2, trust_remote_code=True, **paths)
    assert check(options)[1]
    train(options, run_console(quiet=True), claimed=False)
    assert type(open_with_code(tmp_path / "run/model")).__name__ == "GainForCausalLM"
    with pytest.raises(FullpipeError, match=f"{FLAG} was True and is now False"):
        train(replace(options, resume=True, trust_remote_code=False), run_console(quiet=True), claimed=False)


def test_the_planner_describes_it(tmp_path):
    folder = write_with_code(tmp_path / "model")
    answer = make_plan(Job.of(trusted(folder), 2, 16, 2, pp=2, schedule="1f1b"), preset("h100"))
    assert answer.parameters == open_with_code(folder).num_parameters()
    assert time_segments(pickle.loads(pickle.dumps(answer.plans[0].job)), [(1, 1)], 1)


def test_code_on_the_hub_is_that_of_the_commit(tmp_path):
    for commit in (OLD, NEW):
        write_with_code(snapshot(tmp_path, commit))
    (snapshot(tmp_path, NEW) / "layers.py").write_text("raise RuntimeError('the new code ran')")
    point(tmp_path, "main", NEW)
    with offline(tmp_path):
        assert type(build_meta_model(pin_revisions(NAME, OLD, True))).__name__ == "GainForCausalLM"
        with pytest.raises(FullpipeError, match=r"cannot be imported .*the new code ran"):
            build_meta_model(trusted(NAME))


def test_a_tokenizer_with_its_own_code(tmp_path):
    folder = write_with_code(tmp_path / "model")
    code = "from transformers import PreTrainedTokenizerFast\nclass GainTokenizer(PreTrainedTokenizerFast): pass\n"
    (folder / "words.py").write_text(code)
    fields = {"tokenizer_class": "GainTokenizer", "auto_map": {"AutoTokenizer": [None, "words.GainTokenizer"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))
    with pytest.raises(FullpipeError, match=FLAG):
        load_tokenizer(str(folder))
    assert type(load_tokenizer(trusted(folder))).__name__ == "GainTokenizer"
