"""Sizes that no job has, pins that no layout keeps, and values in any letter case."""

import json
import os
import resource
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from fullpipe.cli import app
from fullpipe.cli.job_file import read_job
from fullpipe.costs.hardware.devices import preset
from fullpipe.models.loading.source import read_config
from fullpipe.planner.plan import Job
from fullpipe.profiling.planning import ProfiledModel
from fullpipe.profiling.short_model import ShortModel
from tests.oracle import tiny


def config_with(folder, **fields):
    (path := folder / "config.json").write_text(json.dumps(read_config("llama3-8b").to_dict() | fields))
    return path


def run(capfd, line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    return result.exit_code, result.output + capfd.readouterr().err


TRAIN = "train --model unread --data unread --out unwritten"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan --model llama3-70b --pp 100000", "--pp 100000 is too large"),
        ("plan --model {small} --pp 1000", "none of this model's 4 blocks"),
        ("plan --model {million}", "num_hidden_layers=1000000, and the most is 1024"),
        ("plan --model llama3-70b --seq-len 1000000000", "--seq-len 1000000000 is too large"),
        ("plan --model llama3-70b --gpus 1000000000", "--gpus 1000000000 is too large"),
        ("plan --model {small} --pp 2 --chunks 1000000", "--chunks 1000000 is too large"),
        ("plan --model {small} --pp 2 --chunks 1000 --microbatches 1000", "ops, and the most is"),
        ("simulate --slices 10000", "--slices 10000 is too large; use 1,024 or less"),
        ("simulate --chunks 10000 --microbatches 1", "--chunks 10000 is too large"),
        ("simulate --slices 1000 --steps 1000", "--slices 1000, --steps 1000 and --microbatches 8 make"),
        ("generate --model unread --prompt a --max-new-tokens 1000000000", "--max-new-tokens 1000000000 is too large"),
        ("generate --model unread --prompt a --microbatches 2000", "--microbatches 2000 is too large"),
        ("serve --model unread --cache-tokens 1000000000000", "--cache-tokens 1000000000000 is too large"),
        ("check --model unread --slices 1000 --seq-len 64", "use 32 or less"),
        (f"{TRAIN} --slices 1000000000", "--slices 1000000000 is too large"),
        (f"{TRAIN} --slices 1000 --seq-len 64", "--slices 1000 is more than a row of 64 tokens has; use 32 or less"),
        (f"{TRAIN} --microbatches 1000000000", "ops, and the most is"),
        (f"{TRAIN} --lora-rank 1000000000", "--lora-rank 1000000000 is too large"),
        ("plan --model {small} --pp 2 --slices 1000", "use 256 or less"),
        ("plan --model {small} --pp 2 --microbatches 64", "--microbatches 64 needs as many sequences"),
        ("plan --model {small} --pp 2 --fsdp", "--fsdp needs a dp above 1"),
        ("plan --model {small} --gpus 1 --reshard", "--fsdp needs a dp above 1"),
        ("plan --model {small} --gpus 1 --vocab-parallel", "--vocab-parallel needs a pp above 1"),
        ("plan --model {small} --gpus 1 --sequence-parallel", "--sequence-parallel needs a tp above 1"),
        (f"{TRAIN} --batch-size 1000000000", "--batch-size 1000000000 is too large"),
        (f"{TRAIN} --batch-size 100000 --seq-len 8192", "use --batch-size 32768 or less"),
        (f"{TRAIN} --warmup 2.5", "a whole number of steps, or a share"),
        (f"{TRAIN} --keep-best --holdout 0.1", "add --eval-every"),
        (f"{TRAIN} --eval-on-start", "--eval-on-start has nothing to evaluate"),
        (f"{TRAIN} --report-to wand", "did you mean 'wandb'"),
        (f"{TRAIN} --data-weights 1,2", "2 number(s) for 1 source(s)"),
        (f"{TRAIN} --data more --data-weights 1,0", "numbers above 0"),
        (f"{TRAIN} --layout auto --plan unread", "give one of the two"),
    ],
)
def test_it_is_refused_with_its_cause(tmp_path, capfd, line, message):
    config = config_with(tmp_path, num_hidden_layers=10**6 if "million" in line else 4)
    code, output = run(capfd, line.format(small=config, million=config))
    assert code == 2 and message in output, output


def test_a_pin_is_kept_where_a_faster_layout_would_lack_it(tmp_path, capfd):
    config = config_with(tmp_path, num_hidden_layers=4)
    _, output = run(capfd, f"plan --model {config} --gpus 2 --tp 1 --fsdp --microbatches 4 --json")
    found = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    assert {(plan["fsdp"], plan["microbatches"]) for plan in (found, *found["alternatives"])} == {(True, 4)}


def test_balance_by_memory_lowers_the_peak():
    plan = "plan --model llama3-8b --pp 4 --tp 1 --schedule 1f1b --seq-len 4096 --no-vocab-parallel --microbatches 8"
    found = (CliRunner().invoke(app, f"{plan} --json --balance {goal}".split()).stdout for goal in ("memory", "time"))
    lowest, fastest = (max(json.loads(text)["peak_memory_bytes"]) for text in found)
    assert lowest < 0.9 * fastest


@pytest.mark.sweep
def test_values_may_have_any_letter_case(tmp_path, capfd):
    flags = "--pp 2 --tp 1 --schedule ZBV --dtype BF16 --balance Memory --optimizer MUON --device H100 --quantize None"
    plan = f"plan --model {config_with(tmp_path, num_hidden_layers=4)} --json"
    for command, given in ((plan, flags), ("simulate", "--schedule V-Half")):
        upper, lower = (CliRunner().invoke(app, f"{command} {one}".split()) for one in (given, given.lower()))
        assert upper.exit_code == 0 and upper.stdout == lower.stdout
    (job := tmp_path / "job.toml").write_text('decay = "Cosine"\nobjective = "DPO"\nlora-targets = ["a", "b"]')
    assert read_job(job) == {"decay": "cosine", "objective": "dpo", "lora_targets": "a,b"}


@pytest.mark.sweep
def test_a_limit_on_the_address_space_changes_no_plan():
    job = "plan --model llama3-70b --gpus 32 --pp 8 --tp 4 --schedule 1f1b --seq-len 8192 --json"
    words = f"{job} --microbatches 8 --slices 1 --memory 1TB".split()
    limited = subprocess.run(
        [sys.executable, "-m", "fullpipe", *words],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (8_000_000 * 1024,) * 2),
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        timeout=200,
    )
    assert limited.returncode == 0, limited.stderr
    assert json.loads(limited.stdout) == json.loads(CliRunner().invoke(app, words).stdout)


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "fields", "lora_rank"),
    [
        ("llama", {"tie_word_embeddings": True}, None),
        ("gemma2", {"sliding_window": 4}, 2),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [0]}, None),
    ],
)
def test_a_few_blocks_give_the_profile_of_all(tmp_path, model_type, fields, lora_rank):
    tiny(model_type, 8, **fields).config.save_pretrained(tmp_path)
    short, whole = (ProfiledModel(Job.of(str(tmp_path), 2, 16, 2, lora_rank=lora_rank), preset("h100")) for _ in "ab")
    whole._short = ShortModel.whole(whole._meta_model)
    assert short._short.model.structure.blocks < 4
    found, wanted = (vars(model.profile(2, 2)) for model in (short, whole))
    assert found | {"weights": sorted(found["weights"])} == wanted | {"weights": sorted(wanted["weights"])}
