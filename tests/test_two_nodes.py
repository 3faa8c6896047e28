"""The two-node command of docs/clusters.md, with a network namespace for each node."""

import json
from itertools import islice

import pytest
import torch
from transformers import AutoModelForCausalLM

from fullpipe.data.batches import iter_batches
from fullpipe.data.preparing import prepare_corpus
from tests.oracle import tiny
from tests.training.tiny import byte_tokenizer
from tests.two_nodes import NoNamespaces, two_nodes

TEXT = "".join(f"{n} times {n} is {n * n}.\n" for n in range(200))
STEPS, ROWS, LENGTH, HIDDEN, LR = 4, 16, 64, 128, 1e-3


@pytest.fixture
def nodes():
    try:
        with two_nodes() as made:
            yield made
    except NoNamespaces as reason:
        pytest.skip(str(reason))


def train_in_one_process(model, folder):
    corpus, _ = prepare_corpus(str(folder / "book.txt"), byte_tokenizer(), LENGTH, cache=folder / "cache")
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0.0)
    for (batch,) in islice(iter_batches(corpus, ROWS, seed=0), STEPS):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.sweep
def test_tensor_parallelism_within_nodes_and_the_pipeline_across(nodes, tmp_path):
    model = tiny(blocks=2, vocab_size=257, hidden_size=HIDDEN)
    model.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "book.txt").write_text(TEXT)

    command = "-m fullpipe train --model model --data book.txt --out run --pp 2 --tp 2 --schedule 1f1b --microbatches 2"
    sizes = f"--steps {STEPS} --batch-size {ROWS} --seq-len {LENGTH} --lr {LR}"
    nodes.torchrun(2, f"{command} {sizes}".split(), tmp_path, time_limit=180)

    records = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [record["loss"] for record in records] == pytest.approx(
        list(train_in_one_process(model, tmp_path)), rel=1e-4
    )
    tokens, saved = torch.arange(LENGTH)[None], AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(saved(tokens).logits, model(tokens).logits, atol=1e-3, rtol=1e-3)

    # Each boundary tensor crosses once each way. A copy for each TP rank would double this.
    boundary = STEPS * ROWS * LENGTH * HIDDEN * torch.float32.itemsize
    for crossed in nodes.traffic():
        assert boundary <= crossed < 1.25 * boundary
