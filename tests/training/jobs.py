"""A tiny job, and ways to run it and to read what it wrote."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from fullpipe.data.batches import iter_batches
from fullpipe.data.preparing import prepare_corpus
from fullpipe.runtime.engine import Engine
from tests.cli.test_check import run_here
from tests.training.tiny import byte_tokenizer

SEQ_LEN = 32


def write_inputs(folder, dropout=0.0, seed=0, blocks=4, positions=SEQ_LEN):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": blocks, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=257, max_position_embeddings=positions, attention_dropout=dropout, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    (folder / "book.txt").write_text("".join(f"{number} squared is {number**2}.\n" for number in range(100)))
    return folder


def arguments(inputs, out, flags):
    paths = {"model": inputs / "model", "data": inputs / "book.txt", "cache": inputs / "cache", "out": out}
    if "--data" in flags.split():
        del paths["data"]
    return [*(f"--{name}={path}" for name, path in paths.items()), "--batch-size=4", "--lr=1e-2", *flags.split()]


def train_with_spoiled_steps(steps, *flags):
    """The command, with an infinite gradient in the steps of these numbers, counted within this launch."""
    run, calls = Engine.run, []

    def spoiled(engine, *args, **kwargs):
        loss = run(engine, *args, **kwargs)
        calls.append(None)
        if len(calls) in steps and engine.mesh.rank == 1:
            next(iter(engine.weights.parameters.values())).grad.fill_(math.inf)
        return loss

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "run", spoiled)
        return run_here(*flags, command="train")


def corpus_of(inputs, name="book.txt", **options):
    return prepare_corpus(str(inputs / name), byte_tokenizer(), SEQ_LEN, cache=inputs / "cache", **options)[0]


def plain_run(inputs, steps, batch_size, lr_at, weight_decay=0.0):
    """The losses and the model that a plain loop in one process gives."""
    model = AutoModelForCausalLM.from_pretrained(inputs / "model")
    matrices, vectors = ([weight for weight in model.parameters() if weight.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors}], weight_decay=0
    )
    losses = []
    for step, (batch,) in enumerate(iter_batches(corpus_of(inputs), batch_size, seed=0, stop=steps * batch_size)):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = lr_at(step)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def weights(out):
    return {name: value for file in (out / "model").glob("*.safetensors") for name, value in load_file(file).items()}


def assert_same_run(out, expected):
    """Bit for bit, with each step logged once."""
    keys = "step", "loss", "grad_norm", "lr", "eval_loss"
    evaluated = {line["step"] for line in metrics(expected) if "eval_loss" in line}  # a shorter run ends with one more
    found, wanted = (
        [list(map(r.get, keys[: 4 + (r["step"] in evaluated)])) for r in metrics(run)] for run in (out, expected)
    )
    assert found == wanted
    assert weights(out)
    torch.testing.assert_close(weights(out), weights(expected), rtol=0, atol=0)
    assert (out / "report.html").read_text().endswith("</html>")
