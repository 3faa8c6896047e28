"""`fullpipe train --objective`, beside TRL's trainers."""

import json
import math
import shutil

import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from fullpipe.config import ParallelConfig
from fullpipe.distributed.mesh import Mesh
from fullpipe.pipeline import Pipeline
from fullpipe.training.data.inputs import DataReader
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.console import run_console
from fullpipe.training.preferences import PreferenceTraining
from tests.cli.test_check import run_here
from tests.oracle import tiny
from tests.training.jobs import assert_same_run, metrics
from tests.training.tiny import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SUMS = [(f"{n} and {n + 1} make", f" {2 * n + 1}" + "!" * n, f" no{' idea' * (n % 3)}") for n in range(6)]


def turn(role, text):
    return [{"role": role, "content": text.strip()}]


PAIRS = {
    "text": [{"prompt": q, "chosen": good, "rejected": bad} for q, good, bad in SUMS],
    "implicit text": [{"chosen": q + good, "rejected": q + bad} for q, good, bad in SUMS],
    "messages": [
        {"prompt": turn("user", q), "chosen": turn("assistant", good), "rejected": turn("assistant", bad)}
        for q, good, bad in SUMS
    ],
}
PAIRS["implicit messages"] = [{s: row["prompt"] + row[s] for s in ("chosen", "rejected")} for row in PAIRS["messages"]]


def rows_for(objective, form):
    if objective != "kto":
        return PAIRS[form]
    sides = ["chosen", "rejected", "chosen"] * 2
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row, side in zip(PAIRS[form], sides, strict=True)
    ]


@pytest.fixture
def folder(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "</s>", "pad_token": "<pad>"})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "model")
    tiny(blocks=2, vocab_size=259, eos_token_id=257, attention_dropout=0.2).save_pretrained(tmp_path / "model")
    return tmp_path


def write(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def our_loss(folder, objective, reference, policy):
    """Of a first batch, with a policy that has moved away from its reference."""
    given = {"objective": objective, "beta": None if objective == "reward" else 0.3, "cache": folder / "cache"}
    options = TrainOptions(str(folder / "model"), (str(folder / "rows.jsonl"),), folder, batch_size=6, **given)
    inputs, pipe = DataReader(options).read(run_console(quiet=True)), Pipeline(reference, microbatches=4)
    preferences = PreferenceTraining(options, pipe, Mesh(ParallelConfig()), inputs)
    preferences.compute_reference(range(6), None, run_console(quiet=True))
    reference.load_state_dict(policy.state_dict())
    (record,) = pipe.fit(
        preferences.batches(range(6)), torch.optim.SGD(pipe.parameters(), lr=0), **preferences.objective
    )
    return record


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("objective", "form"),
    [
        *(("dpo", form) for form in PAIRS),
        *((name, form) for name in ("kto", "reward") for form in ("text", "messages")),
    ],
)
def test_the_loss_of_a_first_batch_is_that_of_trl(folder, objective, form):
    import datasets
    import trl

    rows = rows_for(objective, form)
    rewarding, tokenizer = objective == "reward", AutoTokenizer.from_pretrained(folder / "model")
    auto = AutoModelForSequenceClassification if rewarding else AutoModelForCausalLM
    fields = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id} if rewarding else {}
    ours, reference, policy = (
        auto.from_pretrained(folder / "model", attention_dropout=0.0, **fields) for _ in range(3)
    )
    with torch.no_grad():  # so that all of the answers grow likelier, and KTO's KL term is above 0
        for weight in policy.parameters():
            weight.add_(0.02 * torch.randn_like(weight))
        if not rewarding:
            policy.lm_head.weight.mul_(0.3)
    name = objective.capitalize() if rewarding else objective.upper()
    settings = {"use_cpu": True, "bf16": False, "report_to": [], "per_device_train_batch_size": 6}
    config = getattr(trl, f"{name}Config")(folder / "trl", **settings, **{} if rewarding else {"beta": 0.3})
    given = {"args": config, "train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    trainer = getattr(trl, f"{name}Trainer")(policy, **given, **{} if rewarding else {"ref_model": reference})
    if objective == "kto":  # TRL shuffles the rows before it gives each the answer of the one before
        order = list(trainer.train_dataset["prompt"])
        rows = sorted(rows, key=lambda row: order.index(row["prompt"]))
    write(folder, rows)
    record = our_loss(folder, objective, ours, policy)
    wanted = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader()))).item()
    assert record.loss == pytest.approx(wanted, rel=1e-4)
    assert abs(wanted - (0.5 if objective == "kto" else math.log(2))) > 1e-3 and record.metrics.get("kl", 1) > 0


def train(ranks, folder, out, flags):
    paths = {"model": "model", "data": "rows.jsonl", "cache": "cache", "out": out}
    words = [*(f"--{name}={folder / path}" for name, path in paths.items()), "--batch-size=3", "--lr=3e-3"]
    return ranks(2).run(run_here, *words, *flags.split(), command="train")[0]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("objective", "layout"),
    [("dpo", "--pp 2 --slices 2"), ("kto", "--pp 1 --dp 2 --lora-rank 2"), ("reward", "--pp 2")],
)
def test_a_run_learns_and_resumes_exactly(ranks, folder, objective, layout):
    write(folder, rows_for(objective, "messages"))
    flags = f"--objective {objective} {layout} --save-every 1 --eval-data {folder / 'rows.jsonl'}"
    for out, more in (("whole", "--steps 6"), ("parts", "--steps 1"), ("parts", "--steps 6 --resume")):
        code, output = train(ranks, folder, out, f"{flags} {more}")
        assert code == 0, output
    assert_same_run(folder / "parts", folder / "whole")
    first, *_, last = metrics(folder / "whole")
    assert last["eval_loss"] < first["loss"] and last["eval_margin"] > 0 and last["eval_accuracy"] > 0.5
    if objective == "reward":
        model = AutoModelForSequenceClassification.from_pretrained(folder / "whole/model")
        tokenizer, row = AutoTokenizer.from_pretrained(folder / "whole/model"), PAIRS["implicit messages"]
        sides = [[one[side] for one in row] for side in ("chosen", "rejected")]
        good, bad = (model(**tokenizer.apply_chat_template(s, padding=True, return_tensors="pt")).logits for s in sides)
        assert (good - bad).mean().item() == pytest.approx(last["eval_margin"], rel=1e-3)
    else:
        assert first["loss"] == pytest.approx(0.5 if objective == "kto" else math.log(2), abs=1e-5)


@pytest.mark.sweep
def test_the_reference_is_computed_once_and_again_if_its_file_is_lost(ranks, folder):
    write(folder, PAIRS["text"])
    flags = "--objective dpo --pp 2 --save-every 2 --resume --steps"
    outputs = [train(ranks, folder, "run", f"{flags} 2")[1]]
    shutil.copytree(folder / "run", folder / "damaged")
    (folder / "damaged/reference.safetensors").write_text("no tensors")
    outputs += [train(ranks, folder, out, f"{flags} 4")[1] for out in ("run", "damaged")]
    assert ["reference's log-probabilities" in output for output in outputs] == [True, False, True]
    torch.testing.assert_close(*(load_file(folder / out / "reference.safetensors") for out in ("run", "damaged")))
    code, output = train(ranks, folder, "run", flags.replace("dpo", "reward") + " 6")
    assert code == 2 and "--objective was dpo" in output
