"""Checkpoints from when `lora_rank` meant `all-linear`, which passes some experts by and adapts vision towers."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from fullpipe import Pipeline
from fullpipe.checkpoint.pretrained.export import export
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.targets import LoraTargets
from fullpipe.models.tiny import build_tiny_copy
from tests.architectures import default_config
from tests.oracle import make_batch, world_size


class Run:
    def __init__(self, source, all_linear=False, rank=2, schedule="1f1b"):
        options = {"pp": world_size(), "schedule": schedule, "microbatches": 2, "lora_rank": rank}
        if all_linear:
            with mock.patch(
                "fullpipe.models.adapters.targets.find_default_targets", return_value=LoraTargets(None, [], [])
            ):
                self.pipe = Pipeline(source, **options)
        else:
            self.pipe = Pipeline(source, **options)
        self.optimizer = torch.optim.AdamW(self.pipe.parameters(), lr=0.02)

    def step(self):
        self.optimizer.zero_grad()
        self.pipe.train_step(make_batch())
        self.optimizer.step()
        return self

    def loss(self):
        return self.pipe.eval_step(make_batch())


def small(model_type, seed=0):
    return build_tiny_copy(default_config(model_type), 2, seed)


def resume(folder, model_type, as_object):
    old = Run(small(model_type) if as_object else folder / "base", all_linear=True).step().step()
    old.pipe.save_checkpoint(folder / "saved", old.optimizer)
    expected = old.loss()
    new = Run(small(model_type, seed=1) if as_object else folder / "base").step()  # all of which loading must undo
    new.pipe.load_checkpoint(folder / "saved", new.optimizer)
    torch.testing.assert_close(new.loss(), expected)
    before = dict(old.step().pipe.named_parameters())
    for name, weight in new.step().pipe.named_parameters():
        if weight.requires_grad and name in before:
            torch.testing.assert_close(weight, before[name])
        elif "lora_B" in name:
            assert weight.any() and new.optimizer.state[weight]["step"] == 1
    return expected.item()


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize(("model_type", "as_object"), [("gpt_oss", False), ("gpt_oss", True), ("gemma3", True)])
def test_they_resume_and_merge(tmp_path, recwarn, model_type, as_object):
    small(model_type).save_pretrained(tmp_path / "base")
    expected = resume(tmp_path, model_type, as_object)
    assert any("has no adapter on 6 of the layers" in str(w.message) for w in recwarn) == (model_type == "gpt_oss")
    export(tmp_path / "saved", tmp_path / "merged", merge=True)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged(**make_batch()).loss.item() == pytest.approx(expected, rel=1e-5)


def test_they_resume_in_a_pipeline(ranks, tmp_path):
    small("gpt_oss").save_pretrained(tmp_path / "base")
    ranks(2).run(resume, tmp_path, "gpt_oss", False)


def resume_fit(folder, schedule):
    old, new = (Run(folder / "base", all_linear, schedule=schedule) for all_linear in (True, False))
    for run in (old, new):
        list(run.pipe.fit([make_batch()] * 3, run.optimizer))
    old.pipe.save_checkpoint(folder / "saved", old.optimizer)
    new.pipe.load_checkpoint(folder / "saved", new.optimizer)
    expected, losses = (
        [record.loss for record in run.pipe.fit([make_batch()] * 3, run.optimizer)] for run in (old, new)
    )
    assert losses[0] == pytest.approx(expected[0], rel=1e-6) and losses[2] < losses[0]


@pytest.mark.parametrize("schedule", ["zb2p", "pipedream-2bw"])
def test_they_resume_where_steps_run_into_each_other(ranks, tmp_path, schedule):
    small("gpt_oss").save_pretrained(tmp_path / "base")
    ranks(2).run(resume_fit, tmp_path, schedule)


def test_no_trained_adapter_is_dropped_and_no_other_rank_taken(tmp_path):
    Run(small("gpt_oss")).step().pipe.save_checkpoint(tmp_path / "saved")
    with pytest.raises(FullpipeError, match=r"it has .*lora_A.*, which this model lacks"):
        Run(small("gpt_oss"), all_linear=True).pipe.load_checkpoint(tmp_path / "saved")
    with pytest.raises(FullpipeError, match="another model"):
        Run(small("gpt_oss"), rank=4).pipe.load_checkpoint(tmp_path / "saved")
