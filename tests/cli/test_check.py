"""`fullpipe check`, run as a user runs it."""

import inspect
import json
import os
import subprocess
import sys

import pytest
from transformers import AutoConfig
from typer.testing import CliRunner

from fullpipe.cli import app, check, train
from fullpipe.errors import FullpipeError
from fullpipe.pipeline import Pipeline
from fullpipe.planner.layout import Layout
from tests.training.tiny import byte_tokenizer


def config_folder(folder, model_type, **fields):
    AutoConfig.for_model(model_type, **fields).save_pretrained(folder)
    return str(folder)


def run_here(*arguments, command="check"):
    """The command within a process that is one of the ranks already, as under torchrun."""
    import torch.distributed as dist

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", str(dist.get_rank()))
        patch.setenv("WORLD_SIZE", str(dist.get_world_size()))
        result = CliRunner().invoke(app, [command, *arguments], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("llama", "--objective dpo --slices 2 --dtype bf16"),
        ("mixtral", "--objective kto --beta 0.3 --balance-loss 0.1"),
        ("qwen3", "--objective reward --lora-rank 2"),
        ("mixtral", "--slices 3 --balance-loss 0.1"),
    ],
)
def test_objectives_and_slices_are_checked(ranks, tmp_path, model_type, flags):
    model = config_folder(tmp_path, model_type, num_hidden_layers=2)
    code, output = ranks(2).run(run_here, "--model", model, "--pp", "2", *flags.split())[0]
    assert code == 0 and "not used" not in output and ("made-up pairs" in output) == ("objective" in flags), output


def run_with_a_planted_fault(factor, *arguments):
    train_step = Pipeline.train_step

    def faulty_step(pipe, batch):
        loss = train_step(pipe, batch)
        for name, weight in pipe.named_parameters():
            if name == "model.norm.weight":
                weight.grad *= factor
        return loss

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pipeline, "train_step", faulty_step)
        return run_here(*arguments)


def test_it_takes_every_option_of_train():
    assert inspect.signature(train.train).parameters.keys() <= inspect.signature(check.check).parameters.keys()


@pytest.mark.sweep
def test_a_pasted_train_command_checks_a_7b_model_from_its_config(ranks, tmp_path):
    model = config_folder(tmp_path / "model", "llama")
    unused = [f"--data={tmp_path}/absent.txt", f"--out={tmp_path}/run", "--lr=1e-4"]
    code, output = ranks(2).run(run_here, "--model", model, "--pp", "2", *unused)[0]
    assert code == 0, output
    assert "not used  --out, --lr" in output and "not read, so train may cut otherwise" in output
    assert "32 blocks" in output and "worst relative error" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.sweep
def test_it_starts_its_own_ranks(tmp_path):
    model = config_folder(tmp_path, "llama", num_hidden_layers=2)
    command = [sys.executable, "-m", "fullpipe", "check", "--model", model, "--pp", "2"]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and "gradients match" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("llama", "--schedule 1f1b --partition 5,1 --recompute-blocks 3,0"),
        ("llama", "--schedule zbv --lora-rank 4 --recompute"),
        ("llama", "--recompute selective"),
        ("llama", "--schedule zbv --dtype bf16"),
        ("mixtral", "--schedule zbv --balance-loss 0.5"),
    ],
)
def test_options_reach_the_tiny_copy(ranks, tmp_path, model_type, flags):
    model = config_folder(tmp_path, model_type, num_hidden_layers=6)
    (code, output), (_, other) = ranks(2).run(run_here, "--model", model, "--microbatches", "4", *flags.split())
    assert code == 0 and "gradients match" in output, output
    assert other == ""


@pytest.mark.sweep
@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_planted_fault_fails_on_every_rank(ranks, tmp_path, factor):
    model = config_folder(tmp_path, "llama", num_hidden_layers=4)
    (code, output), (other_code, _) = ranks(2).run(run_with_a_planted_fault, factor, "--model", model)
    assert code == other_code == 1
    assert "MISMATCH  in 1 of" in output and "in model.norm.weight" in output


@pytest.mark.parametrize(
    ("size", "flags", "layout"),
    [
        (2, "--dp 2 --dtype bf16", "pp=1, dp=2"),
        (4, "--tp 4", "pp=1, tp=4"),
        (4, "--dp 2 --fsdp --schedule zbv", "pp=2, dp=2 with FSDP, vocabulary parallel"),
        pytest.param(3, "--tp 3", "pp=1, tp=3", marks=pytest.mark.sweep),
        pytest.param(4, "--tp 2 --dp 2 --fsdp --lora-rank 4", "pp=1, tp=2, dp=2 with FSDP", marks=pytest.mark.sweep),
        pytest.param(4, "--tp 2 --dtype bf16 --recompute", "pp=2, tp=2, vocabulary parallel", marks=pytest.mark.sweep),
    ],
)
def test_every_layout_is_checked(ranks, tmp_path, size, flags, layout):
    sizes = {"hidden_size": 3072, "num_attention_heads": 24, "num_key_value_heads": 12, "intermediate_size": 8448}
    model = config_folder(tmp_path, "llama", num_hidden_layers=4, tie_word_embeddings=True, **sizes)
    (code, output), *others = ranks(size).run(run_here, "--model", model, "--microbatches", "2", *flags.split())
    assert code == 0 and "gradients match" in output and f"{layout}, 2 micro-batches" in output, output
    assert set(others) == {(0, "")}


@pytest.mark.sweep
def test_sharded_experts_and_4_bit_weights_are_checked(ranks, tmp_path):
    for model_type, flags in (("mixtral", "--dp 2 --ep 2"), ("llama", "--lora-rank 2 --quantize nf4")):
        model = config_folder(tmp_path / model_type, model_type, num_hidden_layers=2)
        code, output = ranks(2).run(run_here, "--model", model, *flags.split())[0]
        assert code == 0 and "gradients match" in output and ("4 bits" in output) == ("nf4" in flags), output


def test_a_fault_in_a_sharded_gradient_is_found(ranks, tmp_path):
    model = config_folder(tmp_path, "llama", num_hidden_layers=2)
    code, output = ranks(2).run(run_with_a_planted_fault, 1.001, "--model", model, "--dp", "2", "--fsdp")[0]
    assert code == 1 and "MISMATCH  in 1 of" in output and "in model.norm.weight" in output


def test_tp_is_refused_by_the_real_models_heads(ranks, tmp_path):
    model = config_folder(tmp_path, "llama", hidden_size=576, num_attention_heads=9, num_key_value_heads=3)
    code, output = ranks(2).run(run_here, "--model", model, "--tp", "2")[0]
    assert code == 2 and "9 attention heads" in output


def test_a_refusal_gives_the_reason(ranks, tmp_path):
    code, output = ranks(2).run(run_here, "--model", config_folder(tmp_path, "opt", layerdrop=0.1))[0]
    assert code == 2 and "layerdrop" in output


def settled_layout(command, memory, *arguments):
    """The first layout that the command settles, on ranks with so many bytes. The command goes no further."""
    settle, found = Layout.__init__, []

    def record(layout, *args, **kwargs):
        settle(layout, *args, **kwargs)
        found.append((layout.schedule, layout.partition, layout.config.recomputed_blocks, layout.peak_memory()))
        raise FullpipeError("settled.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Layout, "__init__", record)
        patch.setattr("fullpipe.building.memory_per_rank", lambda ranks: memory)
        _, output = run_here(*arguments, command=command)
    assert found, output
    return found[0]


LONG_ROWS_DIFFER = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
LONG_ROWS_DIFFER |= {"short_factor": [1.0] * 8, "long_factor": [8.0] * 8}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("fields", "flags", "memory"),
    [
        ({"vocab_size": 2048}, "--seq-len 1024 --batch-size 32", 2**40),
        ({"vocab_size": 2048}, "--seq-len 256 --schedule 1f1b", 2**22),
        ({"vocab_size": 16}, "--seq-len 32 --resize-embeddings", 2**40),
        ({"vocab_size": 257, "rope_parameters": LONG_ROWS_DIFFER}, "--seq-len 64 --batch-size 12", 2**40),
    ],
    ids=["long rows", "little memory", "new tokens", "rows that run alone"],
)
def test_it_settles_the_layout_that_train_does(ranks, tmp_path, fields, flags, memory):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 8, "num_attention_heads": 2}
    model = config_folder(tmp_path / "model", "llama", **sizes, **fields)
    byte_tokenizer().save_pretrained(model)
    (tmp_path / "book.txt").write_text("The quick brown fox. " * 200)
    paths = [f"--model={model}", f"--data={tmp_path}/book.txt", f"--out={tmp_path}/run", f"--cache={tmp_path}/cache"]
    checked, trained = (
        ranks(2).run(settled_layout, name, memory, *paths, *flags.split()) for name in ("check", "train")
    )
    assert checked == trained


@pytest.mark.sweep
def test_both_give_the_heads_rank_more_blocks_when_few_tokens_are_labelled(ranks, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8, "num_attention_heads": 2}
    model = config_folder(tmp_path / "model", "llama", vocab_size=16000, **sizes)
    byte_tokenizer().save_pretrained(model)
    found = []
    for prompt in (1, 120):
        (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "p" * prompt, "completion": "c" * (128 - prompt)}))
        flags = [f"--model={model}", f"--data={tmp_path}/rows.jsonl", f"--out={tmp_path}/run", f"--cache={tmp_path}"]
        checked, trained = (
            ranks(2).run(settled_layout, name, 10**12, *flags, "--schedule=1f1b") for name in ("check", "train")
        )
        assert checked == trained
        found.append(checked[0][1])
    assert found[1][-1] > found[0][-1]
