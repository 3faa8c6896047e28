"""Checkpoints that transformers wrote, through a whole pipeline."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from fullpipe import Pipeline
from tests.oracle import make_batch, tiny, world_size

TEXTS = ["The quick brown fox jumps over the lazy dog, twice.", "A pipeline cuts a model along its depth into stages."]


def loss_of(source, batch, out=None):
    pipe = Pipeline(source, pp=world_size(), schedule="1f1b", microbatches=2)
    if out:
        pipe.save_pretrained(out)
    return pipe.eval_step(batch).item()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "EleutherAI/pythia-70m"]
)
def test_real_weights_give_the_loss_of_transformers(ranks, name):
    ids = torch.tensor([row[:10] for row in AutoTokenizer.from_pretrained(name)(TEXTS).input_ids])
    batch = {"input_ids": ids, "labels": ids}
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(**batch).loss.item()
    # Pythia's logits are near 1000, where fp32 rounds at 1e-4.
    assert ranks(3).run(loss_of, name, batch) == pytest.approx([expected] * 3, rel=1e-4)


def stored(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def test_mixtral_loads_by_stage_and_saves_back_identical(ranks, tmp_path):
    model, batch = tiny("mixtral"), make_batch()
    model.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    losses = ranks(3).run(loss_of, tmp_path / "in", batch, tmp_path / "out")
    assert losses == pytest.approx([model(**batch).loss.item()] * 3, rel=1e-5)
    torch.testing.assert_close(stored(tmp_path / "out"), stored(tmp_path / "in"), rtol=0, atol=0)
