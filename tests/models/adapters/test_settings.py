"""LoRA's alpha, dropout, targets and modules_to_save, against peft given the same config."""

import copy
import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from fullpipe import FullpipeError, Pipeline
from fullpipe.cli import app
from tests.cli.test_check import run_here
from tests.oracle import assert_same_gradients, gather, make_batch, reference_step, tiny
from tests.training.jobs import arguments, assert_same_run, write_inputs

MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}
CASES = {
    "attention": ("llama", {}, "Q_proj, v_proj", [], {"target_modules": ["q_proj", "v_proj"]}),
    "norms": ("llama", {}, "all-linear", ["input_layernorm", "norm"], {"target_modules": "all-linear"}),
    "an untied copy": ("llama", {"tie_word_embeddings": True}, ["o_proj"], ["lm_head"], {"target_modules": ["o_proj"]}),
    "tied ends": (
        *("llama", {"tie_word_embeddings": True}, "o_proj", ["embed_tokens", "lm_head"]),
        {"target_modules": ["o_proj"], "ensure_weight_tying": True},
    ),
    "a linear layer": ("llama", {}, None, ["down_proj"], {"target_modules": "all-linear"}),
    "no experts": ("mixtral", MIXTURE, "q_proj", [], {"target_modules": ["q_proj"]}),
    "experts": (
        *("mixtral", MIXTURE, "q_proj,gate_proj,up_proj", []),
        {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]},
    ),
}


def train_two_steps(folder, case):
    *_, targets, saved, config = CASES[case]
    settings = {"lora_rank": 2, "lora_alpha": 5, "lora_targets": targets, "modules_to_save": saved or None}
    pipe = Pipeline(folder / "base", pp=2, schedule="zbv", microbatches=2, **settings)
    base = AutoModelForCausalLM.from_pretrained(folder / "base")
    reference = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=5, modules_to_save=saved or None, **config))
    for theirs in gather({name: weight.detach() for name, weight in pipe.named_parameters() if ".lora_A." in name}):
        reference.load_state_dict(theirs, strict=False)
    optimizer = torch.optim.SGD([*pipe.parameters(), *reference.parameters()], lr=0.1)
    for _ in range(2):
        torch.testing.assert_close(pipe.train_step(make_batch()), reference_step(reference, make_batch()))
        assert_same_gradients(pipe, reference)
        optimizer.step()
        optimizer.zero_grad()
    pipe.save_pretrained(folder / "adapter")
    return float(pipe.eval_step(make_batch()))


@pytest.mark.every_case
@pytest.mark.parametrize("case", CASES)
def test_the_adapter_trains_as_pefts_does_and_opens_there(ranks, tmp_path, case):
    tiny(CASES[case][0], 4, **CASES[case][1]).save_pretrained(tmp_path / "base")
    loss, _ = ranks(2).run(train_two_steps, tmp_path, case)
    opened = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter"
    )
    assert opened(**make_batch()).loss.item() == pytest.approx(loss, rel=1e-5)
    result = CliRunner().invoke(
        app, ["export", str(tmp_path / "adapter"), "--merge", "--out", str(tmp_path / "merged")]
    )
    assert result.exit_code == 0, result.output
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged(**make_batch()).loss.item() == pytest.approx(loss, rel=1e-5)


def test_dropout_acts_in_training_alone():
    base, losses = tiny(blocks=2), {}
    for dropout in (0.0, 0.5):
        pipe = Pipeline(copy.deepcopy(base), lora_rank=2, lora_dropout=dropout)
        for name, weight in pipe.named_parameters():
            weight.data += 0.1 * (".lora_B." in name)
        losses[dropout] = float(pipe.train_step(make_batch())), float(pipe.eval_step(make_batch()))
    assert losses[0.0][1] == losses[0.5][1] and abs(losses[0.0][0] - losses[0.5][0]) > 1e-3


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("llama", {"lora_targets": "q_proj,v_porj"}, "'v_porj'.*did you mean 'v_proj'.*use some of down_proj"),
        ("llama", {"lora_targets": "embed_tokens"}, "none of the layers"),
        ("llama", {"lora_targets": ","}, "names no layer"),
        ("llama", {"modules_to_save": ["mlp"]}, "'mlp', which is none"),
        ("llama", {"lora_targets": "q_proj", "modules_to_save": "q_proj"}, "is trained whole"),
        ("llama", {"lora_dropout": 1}, "0 to below 1"),
        ("mamba", {"lora_targets": "out_proj"}, "none of the layers"),
        ("mixtral", {"lora_dropout": 0.1}, "name only linear layers"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(model_type, options, message):
    with pytest.raises(FullpipeError, match=message):
        Pipeline(tiny(model_type, 2), lora_rank=2, **options)


@pytest.mark.sweep
def test_a_plan_prices_them_and_a_run_checks_and_resumes_with_them(ranks, tmp_path):
    inputs, shape = write_inputs(tmp_path), "--lora-rank 2 --lora-targets q_proj --modules-to-save lm_head"
    plan = f"plan --model {inputs / 'model'} --pp 2 --dtype fp32 --batch-size 4 --no-compile --json"
    result = CliRunner().invoke(app, f"{plan} {shape} --lora-dropout 0.3 --out {tmp_path / 'plan.json'}".split())
    gradients = sum(rank["gradients"] for rank in json.loads(result.stdout)["memory_bytes"])
    assert (
        0 <= gradients - 4 * 257 * 32 <= 4 * 4 * 2 * 2 * 32
    )  # the head's, and the adapters' if they exist at the peak

    def run(out, flags, command="train"):
        given = arguments(inputs, tmp_path / out, f"--plan {tmp_path / 'plan.json'} --lora-alpha 3 {flags}")
        return ranks(2).run(run_here, *given, command=command)[0]

    assert run("", "", "check")[0] == run("whole", "--steps 4")[0] == run("run", "--steps 2 --save-every 2")[0] == 0
    assert "--lora-alpha was 3.0 and is now 9.0" in run("run", "--steps 4 --resume --lora-alpha 9")[1]
    assert run("run", "--steps 4 --resume")[0] == 0
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    config = peft.LoraConfig.from_pretrained(tmp_path / "run/model")
    assert (config.lora_alpha, config.lora_dropout, config.target_modules) == (3, 0.3, {"q_proj"})
