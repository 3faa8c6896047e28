"""An adapter resumes, opens and merges on the base that it was trained on, held as it was then."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from fullpipe import FullpipeError, Pipeline
from fullpipe.checkpoint.pretrained.export import export
from fullpipe.models.loading.digests import tensors_digest
from fullpipe.training.output.model_card import _publishable_name
from tests.checkpoint.pretrained.test_adapters import SIMPLE, step
from tests.cli.test_export import export as command
from tests.cli.test_export import loss
from tests.models.quantized.test_linear import WIDE, in_four_bits
from tests.oracle import make_batch, tiny, world_size
from tests.release.test_stored import STORED
from tests.training.tiny import byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SAVED = ("adapter", "checkpoint")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny(blocks=2, **WIDE).save_pretrained("base")


def train_and_save(folder, source, **options):
    pipe = Pipeline(source, **{"lora_rank": 2, **SIMPLE, **options})
    expected = step(pipe)
    pipe.save_pretrained(folder / "adapter")
    pipe.save_checkpoint(folder / "checkpoint")
    return expected


def change_one_value(folder):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors[next(key for key in tensors if "down_proj" in key)][3, 5] += 1
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def merged_loss(source, **options):
    export(source, out := source.with_name("merged"), merge=True, force=True, **options)
    return loss(AutoModelForCausalLM.from_pretrained(out))


def test_a_base_is_recorded_as_it_was_given_and_is_found_from_elsewhere(tmp_path, monkeypatch):
    expected = train_and_save(tmp_path / "runs", "base")
    monkeypatch.chdir(tmp_path / "base")
    tiny(blocks=1).save_pretrained("base")  # another model of that name
    Pipeline(tmp_path / "runs/adapter").save_pretrained(tmp_path / "runs/again")
    for name in SAVED:
        assert expected == merged_loss(tmp_path / "runs" / name)
        export(tmp_path / "runs" / name, tmp_path / "runs" / f"{name}-exported")
    for name in ("adapter", "again", "adapter-exported", "checkpoint-exported", "merged"):
        folder = tmp_path / "runs" / name
        assert not any(str(tmp_path).encode() in file.read_bytes() for file in folder.iterdir()), name
        assert name == "merged" or peft.LoraConfig.from_pretrained(folder).base_model_name_or_path == "base"


def test_a_base_may_move_and_be_sharded_otherwise(tmp_path):
    expected = train_and_save(tmp_path, "base")
    AutoModelForCausalLM.from_pretrained("base").save_pretrained("moved", max_shard_size="50KB")
    shutil.rmtree("base")
    with pytest.raises(FullpipeError, match=r"'base', is not found.* --base FOLDER"):
        Pipeline("adapter")
    for name in SAVED:
        assert "--base" in command(name, "--merge", "--out", "refused").output
        assert expected == merged_loss(tmp_path / name, base="moved")
    export(tmp_path / "adapter", tmp_path / "new", base="moved")
    resumed = Pipeline("moved", lora_rank=2)
    resumed.load_checkpoint("checkpoint")
    assert [float(pipe.eval_step(make_batch())) for pipe in (resumed, Pipeline("new"))] == pytest.approx([expected] * 2)


def test_a_base_that_has_changed_is_refused_unless_it_is_named(tmp_path):
    train_and_save(tmp_path, "base")
    change_one_value(tmp_path / "base")
    with pytest.raises(FullpipeError, match="base has other weights than adapter was trained on"):
        Pipeline("adapter")
    expected = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")(**make_batch()).loss.item()
    for name in SAVED:
        with pytest.raises(FullpipeError, match=r"has other weights.* --base"):
            merged_loss(tmp_path / name)
        output = command(name, "--merge", "--base", "base", "--out", "merged", "--force").output
        assert "has other weights" in output and "merging the adapter ..." in output
        assert expected == loss(AutoModelForCausalLM.from_pretrained("merged"))


def refuse_other_bases(folder):
    Pipeline(folder / "base", pp=world_size(), lora_rank=2).save_checkpoint(folder / "checkpoint")
    with pytest.raises(FullpipeError, match=r"other has others; build the pipeline on the base"):
        Pipeline(folder / "other", pp=world_size(), lora_rank=2).load_checkpoint(folder / "checkpoint")


def test_all_ranks_refuse_a_checkpoint_of_another_base(ranks, tmp_path):
    change_one_value(shutil.copytree(tmp_path / "base", tmp_path / "other"))
    ranks(2).run(refuse_other_bases, tmp_path)


def test_a_checkpoint_is_refused_under_other_scaling_quantisation_or_an_objects_weights(tmp_path):
    def adapted(scale=1.0, **config):
        model = AutoModelForCausalLM.from_pretrained("base")
        for weight in model.parameters():
            weight.data *= scale
        return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", **config))

    train_and_save(tmp_path, "base")
    Pipeline(adapted()).load_checkpoint("checkpoint")
    for model, options, message in [
        ("base", {"lora_rank": 2, "lora_alpha": 8}, "trained with lora_alpha=4, but this pipeline has lora_alpha=8"),
        ("base", {"lora_rank": 2, "quantize": "nf4"}, "trained with quantize='none'"),
        (adapted(use_rslora=True), {}, "use_rslora=False"),
        (adapted(alpha_pattern={"q_proj": 9}), {}, "alpha_pattern"),
        (adapted(scale=1.1), {}, "has others"),
    ]:
        with pytest.raises(FullpipeError, match=message):
            Pipeline(model, **options).load_checkpoint("checkpoint")


def test_a_run_of_the_first_release_is_checked_by_its_identity(tmp_path):
    stored = shutil.copytree(STORED, tmp_path / "stored")
    Pipeline(stored / "model", lora_rank=2).load_checkpoint(stored / "adapter-run")
    change_one_value(stored / "model")
    with pytest.raises(FullpipeError, match="has others"):
        Pipeline(stored / "model", lora_rank=2).load_checkpoint(stored / "adapter-run")


def test_a_digest_sees_each_tensor_of_a_model_that_is_too_large_to_read(tmp_path, monkeypatch):
    monkeypatch.setattr("fullpipe.models.loading.digests._TOTAL_VALUES", 1024)
    tensors, digests = load_file("base/model.safetensors"), {tensors_digest("base")}
    (tmp_path / "other").mkdir()
    for key in tensors:
        save_file(tensors | {key: tensors[key] + 1}, "other/model.safetensors")
        digests.add(tensors_digest("other"))
    assert len(digests) == len(tensors) + 1


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["llama", "gpt2", "stored in 4 bits"])
def test_an_adapter_trained_in_4_bits_opens_and_merges_as_the_trained_model(tmp_path, kind):
    if kind == "gpt2":
        tiny("gpt2", blocks=2, hidden_size=64).save_pretrained("base")
    shutil.copytree("base", "whole")
    if kind == "stored in 4 bits":
        shutil.rmtree("base")
        in_four_bits("whole", bnb_4bit_use_double_quant=True).save_pretrained("base")
    expected = train_and_save(tmp_path, "base", quantize="nf4")
    on_whole = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("whole"), "adapter")
    on_whole = on_whole(**make_batch()).loss.item()
    assert abs(on_whole - expected) > 1e-3
    assert float(Pipeline("adapter", inference=True).eval_step(make_batch())) == pytest.approx(expected, rel=1e-5)
    for name in SAVED:
        assert expected == merged_loss(tmp_path / name)
        assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
        assert load_file("merged/model.safetensors").keys() == load_file("whole/model.safetensors").keys()
        assert on_whole == merged_loss(tmp_path / name, base="whole")
    (tmp_path / "base").rename("moved")
    assert expected == merged_loss(tmp_path / "adapter", base="moved")


def test_a_reward_adapter_scores_as_trained_however_it_is_opened(tmp_path):
    tokenizer = byte_tokenizer()
    tiny(blocks=2, vocab_size=len(tokenizer), pad_token_id=7).save_pretrained("base")
    tokenizer.save_pretrained("base")
    assert tokenizer.pad_token_id is None
    texts = [f"a longer answer{tokenizer.eos_token}", f"no{tokenizer.eos_token}"]
    rows = [tokenizer(text).input_ids for text in texts]
    batch = {"input_ids": torch.tensor([row + [7] * (len(rows[0]) - len(row)) for row in rows])}
    pipe = Pipeline("base", lora_rank=2, num_labels=1, **SIMPLE)
    step(pipe, batch | {"labels": torch.tensor([1.0, -1.0])})
    pipe.save_pretrained("adapter")
    pipe.save_checkpoint("checkpoint")
    for name in SAVED:
        export(tmp_path / name, tmp_path / f"{name}-exported")
        export(tmp_path / name, tmp_path / f"{name}-merged", merge=True)
    for name in ("adapter", "adapter-exported", "checkpoint-exported", "adapter-merged", "checkpoint-merged"):
        saved = AutoTokenizer.from_pretrained(name)
        if "merged" in name:
            model = AutoModelForSequenceClassification.from_pretrained(name)
        else:
            opened = {"num_labels": 1, "pad_token_id": saved.pad_token_id}
            model = peft.AutoPeftModelForSequenceClassification.from_pretrained(name, **opened)
        scores = model(**saved(texts, padding=True, return_tensors="pt")).logits
        torch.testing.assert_close(scores, pipe.scores(batch), rtol=1e-4, atol=1e-5)
    other = Pipeline("base", lora_rank=2, num_labels=1)
    other.config.pad_token_id = 9
    other.load_checkpoint("checkpoint")
    assert other.config.pad_token_id == 7


def test_an_adapters_template_and_stop_tokens_outlast_further_training_and_a_replaced_model(tmp_path):
    tokenizer = byte_tokenizer()
    for folder, template in (("base", "old"), ("first", "new"), ("merged", {"default": "other", "tools": "other"})):
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
    first = Pipeline("base", lora_rank=2)
    first._local_model.model.generation_config.eos_token_id = [2, 9]
    first.save_pretrained("first")
    train_and_save(tmp_path, "first")
    for name in SAVED:
        export(tmp_path / name, tmp_path / "merged", merge=True, force=True)
        assert AutoTokenizer.from_pretrained("merged").chat_template == "new"
        assert AutoModelForCausalLM.from_pretrained("merged").generation_config.eos_token_id == [2, 9]
    resumed = Pipeline("base", lora_rank=2)
    resumed.load_checkpoint("checkpoint")
    assert resumed._local_model.model.generation_config.eos_token_id == [2, 9]


def test_a_card_names_no_folder_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = {
        "someone/chats:train": "someone/chats:train",
        "/home/me/data/*.jsonl": "*.jsonl",
        "/home/me/moved-base": "moved-base",
        "base/config.json": "config.json",
        "https://me:secret@example.org/a/rows.jsonl?token=abc": "rows.jsonl",
        ".": "a local folder",
        str(tmp_path): "a local folder",
    }
    assert {name: _publishable_name(name) for name in names} == names
