from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, ByT5Tokenizer
from typer.testing import CliRunner

import fullpipe
from fullpipe.checkpoint.folder import step_path
from fullpipe.cli import app
from fullpipe.models.loading.files import ModelFiles
from tests.oracle import make_batch, tiny


def export(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)


def train(run, model, **options):
    """The loss on a batch, after one step and a checkpoint."""
    pipe = fullpipe.Pipeline(model, schedule="1f1b", microbatches=1, **options)
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.02)
    pipe.train_step(make_batch())
    optimizer.step()
    pipe.save_checkpoint(step_path(run / "checkpoints", 1), optimizer)
    return float(pipe.eval_step(make_batch()))


def loss(model):
    return pytest.approx(model.eval()(**make_batch()).loss.item(), rel=1e-5)


def train_tied(run):
    return train(run, tiny(blocks=2, tie_word_embeddings=True), pp=2, tp=2)


def test_a_split_model_opens_in_transformers_with_the_runs_tokenizer(ranks, tmp_path):
    expected = ranks(4).run(train_tied, tmp_path / "run")[0]
    ByT5Tokenizer().save_pretrained(tmp_path / "run" / "tokenizer")
    assert export(tmp_path / "run", "--out", tmp_path / "out").exit_code == 0
    assert expected == loss(AutoModelForCausalLM.from_pretrained(tmp_path / "out"))
    assert (tmp_path / "out" / "tokenizer_config.json").is_file()


def test_fused_experts_are_stored_as_transformers_stores_them(tmp_path):
    expected = train(tmp_path, tiny("mixtral", blocks=2, num_local_experts=2))
    result = export("--checkpoint", tmp_path / "checkpoints", "--out", tmp_path / "out")
    assert "no tokenizer was written" in result.output
    assert b"experts.1.w1.weight" in (tmp_path / "out" / "model.safetensors").read_bytes()
    assert expected == loss(AutoModelForCausalLM.from_pretrained(tmp_path / "out"))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_becomes_an_adapter_or_a_merged_model(tmp_path, kind):
    base = tmp_path / "base"
    tiny(kind, blocks=2, vocab_size=384).save_pretrained(base)  # peft grows a vocabulary to its tokenizer's
    ByT5Tokenizer().save_pretrained(base)
    expected = train(tmp_path, base, lora_rank=2)
    assert export(tmp_path, "--out", tmp_path / "adapter").exit_code == 0
    assert expected == loss(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"))
    assert export(tmp_path, "--out", tmp_path / "merged", "--merge").exit_code == 0
    assert expected == loss(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))
    assert "is the base model" in export(tmp_path, "--out", base, "--merge", "--force").output
    base.rename(tmp_path / "moved")
    assert "needs its base model" in export(tmp_path, "--out", tmp_path / "other", "--merge").output


def test_merging_asks_for_the_bases_weights_a_fixed_number_of_times(tmp_path):
    """For a model on the hub, each time would be a request."""
    tiny(blocks=2).save_pretrained(tmp_path / "base")
    train(tmp_path, tmp_path / "base", lora_rank=2)
    with mock.patch.object(ModelFiles, "fetch", autospec=True, side_effect=ModelFiles.fetch) as fetch:
        assert export(tmp_path, "--out", tmp_path / "merged", "--merge").exit_code == 0
    assert [call.args[1] for call in fetch.call_args_list].count("model.safetensors") == 3  # to compare, read and copy


def test_a_peft_object_merges_with_its_saved_modules(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True, modules_to_save=["lm_head"])
    expected = train(tmp_path, peft.get_peft_model(tiny(blocks=2), config))
    assert export(tmp_path, "--out", tmp_path / "merged", "--merge").exit_code == 0
    assert expected == loss(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))


def test_bad_requests_are_refused_and_force_replaces(tmp_path):
    out = tmp_path / "out"
    train(tmp_path, tiny(blocks=2))
    for arguments, message in [
        ([], "name one checkpoint"),
        ([tmp_path / "absent"], "does not exist"),
        ([tmp_path, "--dtype", "int4"], "'int4' is not supported"),
        ([tmp_path, "--merge"], "no adapter to merge"),
    ]:
        result = export(*arguments, "--out", out)
        assert (result.exit_code, out.exists()) == (2, False)
        assert message in result.output
    export(tmp_path, "--out", out)
    assert "--force" in export(tmp_path, "--out", out).output
    export(tmp_path, "--out", out, "--force", "--dtype", "bf16")
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
