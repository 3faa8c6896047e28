"""The public interface, pinned. A change here is a change for every user."""

import ast
import inspect
import pydoc
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import pytest
import typer

import fullpipe
from fullpipe.checkpoint.storage import TensorShard
from fullpipe.cli import app
from fullpipe.config import PipelineConfig
from fullpipe.options import PipelineOptions
from fullpipe.pipeline import ModelInfo
from fullpipe.runtime.record import StepRecord

METHODS = {
    "__init__": "(model, pp=1, tp=1, dp=1, fsdp=False, schedule='auto', microbatches=None, chunks=None, "
    "partition=None, *, recompute=False, compile=None, dtype=None, seed=0, memory_limit=None, loss_fn=None, "
    "balance_loss=None, lora_rank=None, microbatch_shape=None, timeout=None, inference=False, "
    "resize_embeddings=None, attention='auto', revision=None, trust_remote_code=False, labelled_share=None, "
    "document_length=None, vocab_parallel=False, slices=1, num_labels=None, quantize=None, offload=False, "
    "offload_optimizer=False, reshard=False, optimizer='adamw', ep=1, sequence_parallel=False, "
    "router_bias_rate=None, lora_alpha=None, lora_dropout=None, lora_targets=None, modules_to_save=None, "
    "trainable_tokens=None, share_prefixes=None, prefix_share=0.0)",
    "named_parameters": "()",
    "parameters": "()",
    "local_shards": "(*, saved=False)",
    "all_gather_object": "(value)",
    "dry_run": "(batch, objective=None, group_size=1)",
    "train_step": "(batch, objective=None, group_size=1)",
    "eval_step": "(batch, objective=None, group_size=1)",
    "evaluate": "(batches)",
    "log_probs": "(batch, *, adapter=True)",
    "scores": "(batch)",
    "clip_grad_norm_": "(max_norm)",
    "fit": "(batches, optimizer, max_grad_norm=None, *, scheduler=None, stop=None, post_validation=None, "
    "objective=None, group_size=1)",
    "generate": "(prompts, max_new_tokens=64, *, temperature=0.0, top_k=0, top_p=1.0, seed=None, stop_tokens=None, "
    "stop=(), tokenizer=None, microbatches=None, cache_tokens=None, n=1)",
    "save_pretrained": "(path, overwrite=False, *, dtype=None, fallback_checkpoint=True)",
    "save_checkpoint": "(path, optimizer=None, *, scheduler=None, extra=None, background=False, overwrite=False)",
    "load_checkpoint": "(path, optimizer=None, *, scheduler=None)",
    "timeline": "()",
    "predicted": "()",
}
PROPERTIES = {"rank", "dp_rank", "dp_size", "device", "config", "flops_per_token", "partition", "schedule", "metrics"}
PROPERTIES |= {"pipeline_config", "module", "model_info"}
RECORD = [
    "step",
    "loss",
    "grad_norm",
    "skipped",
    "lr",
    "tokens",
    "seconds",
    "bubble",
    "peak_memory",
    "metrics",
    "expert_imbalance",
    "real_tokens",
    "labelled_tokens",
    "token_accuracy",
    "busy_seconds",
    "shared_tokens",
]

LAYOUT = """--pp --tp --dp --fsdp --no-fsdp --schedule --microbatches --chunks --memory-limit --partition --recompute
    --no-recompute --recompute-blocks --dtype --lora-rank --vocab-parallel --no-vocab-parallel --compile --no-compile
    --slices --quantize --offload --no-offload --offload-optimizer --no-offload-optimizer --reshard --no-reshard
    --optimizer --ep --sequence-parallel --no-sequence-parallel --lora-dropout --lora-targets --modules-to-save
    --share-prefixes --no-share-prefixes"""
SOURCE = "--revision --trust-remote-code --no-trust-remote-code"
JOB = f"""{LAYOUT} {SOURCE} --attention
    --model --data --out --job --plan --seed --batch-size --seq-len --pack --no-pack --cache --eval-data
    --holdout --eval-every --steps --epochs --lr --warmup --decay --decay-floor --weight-decay --max-grad-norm
    --save-every --keep --resume --no-resume --force --no-force --timeout --save-minutes
    --balance-loss --chat-template --resize-embeddings --no-resize-embeddings --preview --no-preview
    --save-dtype --objective --beta --betas --router-bias-rate --lora-alpha --data-weights --eval-on-start
    --no-eval-on-start --keep-best --no-keep-best --report-to --layout"""
INFERENCE = f"""--model --adapter --pp --tp --partition --dtype --microbatches --cache-tokens --timeout --quantize --ep
    --max-new-tokens --attention {SOURCE}"""
FLAGS = {
    "train": JOB,
    "check": JOB,
    "plan": f"""{LAYOUT} {SOURCE}
        --model --device --gpus --seq-len --batch-size --inference --balance --cluster --memory --flops
        --fp32-flops --memory-bandwidth --gpus-per-node --inside-bandwidth --inside-latency --between-bandwidth
        --node-bandwidth --host-bandwidth --host-memory
        --between-latency --refresh --compare --json --out --html --force --document-length --labelled-share
        --prefix-share --data --objective""",
    "simulate": """--schedule --pp --microbatches --chunks --steps --costs --memory-limit --w-memory --json --html --svg
        --trace --csv --force --head --vocab-parallel --slices""",
    "export": "--checkpoint --out --dtype --merge --best --force --base --trust-remote-code --no-trust-remote-code "
    "--without-source",
    "generate": f"""{INFERENCE} --prompt --prompts --format --chat --temperature --top-k --top-p --seed --stop
        --stop-token""",
    "serve": f"{INFERENCE} --host --port --api-key --name --max-requests --max-body-bytes "
    "--allow-unauthenticated --no-allow-unauthenticated",
}
# A flag that commands share has one help text, but for these. Theirs start alike, and go on to the command's own case.
STEMS = {
    "--model": "A model's hub name or folder",
    "--schedule": "One of naive, ",
    "--microbatches": "Micro-batches in a ",
    "--steps": "Optimizer steps",
    "--dtype": "The type to ",
    "--out": "Where to write ",
    "--force": "Replace ",
    "--max-new-tokens": "The most tokens in an answer",
}


def spelled(method):
    _, *parameters = inspect.signature(method).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def test_the_public_names():
    assert fullpipe.__all__ == ["FullpipeError", "Pipeline", "defer_weight_gradient", "load_batches"]
    assert spelled(fullpipe.load_batches) == (
        "(data, batch_size=8, *, seq_len=None, steps=None, epochs=None, start=0, seed=0, pack=True, data_weights=None, "
        "pairs=False, for_objective=False, tokenizer=None, cache=None)"
    )
    assert [getattr(fullpipe, name).__name__ for name in fullpipe.__all__] == fullpipe.__all__


def test_the_methods_and_properties_of_a_pipeline():
    public = {name: one for name, one in vars(fullpipe.Pipeline).items() if name[0] != "_" or name == "__init__"}
    assert {name for name, one in public.items() if isinstance(one, property)} == PROPERTIES
    assert {name: spelled(one) for name, one in public.items() if name not in PROPERTIES} == METHODS


def test_each_argument_of_a_pipeline_reaches_the_builder(monkeypatch):
    def build_engine(options):
        raise LookupError(options)

    monkeypatch.setattr("fullpipe.pipeline.build_engine", build_engine)
    names = list(inspect.signature(fullpipe.Pipeline).parameters)
    with pytest.raises(LookupError) as caught:
        fullpipe.Pipeline(**{name: name for name in names})
    assert caught.value.args == (PipelineOptions(**{name: name for name in names}),)


def test_help_describes_each_argument_of_a_pipeline():
    text = pydoc.render_doc(fullpipe.Pipeline, renderer=pydoc.plaintext)
    _, *names = inspect.signature(fullpipe.Pipeline).parameters
    assert "`model` is a hub name" in text and "*args" not in text
    assert [name for name in names if not re.search(rf"^ \| +{name}: \w", text, re.MULTILINE)] == []


def test_the_fields_of_a_record():
    assert [field.name for field in fields(StepRecord)] == RECORD
    assert [name for name in vars(StepRecord) if name[0] != "_"] == [*RECORD[10:], "tokens_per_second"]


def options_by_command():
    commands = typer.main.get_command(app).commands
    return {name: [one for one in command.params if one.opts[0].startswith("-")] for name, command in commands.items()}


def test_the_flags_of_each_command():
    found = {
        command: sorted(flag for option in options for flag in (*option.opts, *option.secondary_opts))
        for command, options in options_by_command().items()
    }
    assert found == {command: sorted(flags.split()) for command, flags in FLAGS.items()}


def test_a_flag_means_the_same_in_every_command():
    uses = defaultdict(list)
    for options in options_by_command().values():
        for option in options:
            uses[option.opts[0]].append(option)
    for flag, options in uses.items():
        texts = {option.help for option in options if option.help}  # `check` describes only those that it uses
        if flag in STEMS:
            assert all(text.startswith(STEMS[flag]) for text in texts), flag
        else:
            assert len(texts) == 1, flag


RUN_WITHOUT_TORCH = """
import contextlib, sys
from fullpipe.cli import app
for line in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        app(line.split(), prog_name="fullpipe")
    print("<end>")
import fullpipe.checking.job, fullpipe.training.job
assert not {"torch", "transformers"} & set(sys.modules)
"""


def test_help_shows_an_example_and_neither_it_nor_the_launcher_needs_torch():
    commands = ["", *FLAGS]
    arguments = [sys.executable, "-c", RUN_WITHOUT_TORCH, *(f"{command} --help" for command in commands)]
    *pages, _ = subprocess.check_output(arguments, text=True, timeout=60).split("<end>")
    for command, page in zip(commands, pages, strict=True):
        assert f"Example: fullpipe {command}" in " ".join(page.split())


@pytest.mark.parametrize("command", FLAGS)
def test_an_example_uses_only_flags_that_exist(command):
    words = typer.main.get_command(app).commands[command].epilog.split()
    assert {word for word in words if word.startswith("--")} <= set(FLAGS[command].split())


def test_the_version():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    output = subprocess.check_output([sys.executable, "-m", "fullpipe", "--version"], text=True, timeout=60)
    assert output == f"fullpipe {project['version']}\n"


def private_reads(path):
    """Yields each `x._name` in a file whose `x` is not `self` or `cls`, but for the methods of named tuples."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            owner = ast.unparse(node.value)
            if owner not in ("self", "cls", "os", "sys") and node.attr not in ("_replace", "_asdict", "_fields"):
                yield f"{path.name}:{node.lineno}: {owner}.{node.attr}"


@pytest.mark.parametrize("folder", ["cli", "training", "serving", "checking"])
def test_the_commands_read_no_private_attribute_of_another_object(folder):
    files = sorted((Path(fullpipe.__file__).parent / folder).rglob("*.py"))
    assert files and [read for path in files for read in private_reads(path)] == []


def test_the_fields_of_what_a_pipeline_returns():
    assert [field.name for field in fields(ModelInfo)] == ["name", "source", "shapes", "quantized"]
    assert [field.name for field in fields(TensorShard)] == ["tensor", "offsets", "shape"]
    assert list(vars(PipelineConfig())) == ["parallel", "schedule", "memory", "model", "lora", "training", "data"]
