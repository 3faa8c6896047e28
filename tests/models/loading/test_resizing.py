"""`resize_embeddings`, against transformers' own resizing with the new rows set to the mean."""

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from fullpipe import FullpipeError, Pipeline
from fullpipe.models.loading.resizing import pad_with_mean
from tests.checkpoint.pretrained.test_adapters import SIMPLE, exported, save_seeing, step
from tests.oracle import VOCABULARY, assert_same_gradients, make_batch, reference_step, replica_part, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = 104
KINDS = {"tied": {"tie_word_embeddings": True}, "untied": {}, "bias": {"model_type": "phi"}}


def batch(tokens=TOKENS):
    made = make_batch(vocabulary=tokens)
    made["input_ids"][:, 1] = made["labels"][:, 1] = tokens - 1
    return made


def loss(model, tokens=TOKENS):
    return pytest.approx(model.eval()(**batch(tokens)).loss.item(), rel=1e-5)


def save_base(folder, kind):
    model = tiny(blocks=2, **KINDS[kind])
    if kind == "bias":
        torch.nn.init.normal_(model.lm_head.bias)
    model.save_pretrained(folder)
    return folder


def resized_by_transformers(folder, tokens=TOKENS):
    model = AutoModelForCausalLM.from_pretrained(folder)
    old = model.config.vocab_size
    model.resize_token_embeddings(tokens, mean_resizing=False)
    for weight in (model.get_input_embeddings().weight, *model.lm_head.parameters()):
        weight.data[old:] = weight.data[:old].mean(0)
    return model.train()


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 9000), st.integers(0, 3), st.integers(0, 1))
def test_old_rows_stay_and_new_ones_are_their_mean(rows, more, dim):
    weight = torch.randn(rows, 3, generator=torch.Generator().manual_seed(rows))
    result = pad_with_mean(weight.movedim(0, dim), [rows + more, 3][:: 1 - 2 * dim]).movedim(dim, 0)
    assert torch.equal(result[:rows], weight)
    torch.testing.assert_close(result[rows:], weight.mean(0).expand(more, 3))


def train_resized(base, out, layout):
    pipe, reference = Pipeline(base, resize_embeddings=TOKENS, **layout, **SIMPLE), resized_by_transformers(base)
    torch.testing.assert_close(pipe.train_step(replica_part(batch(), pipe)), reference_step(reference, batch()))
    assert_same_gradients(pipe, reference)
    expected = step(pipe, replica_part(batch(), pipe))
    pipe.save_pretrained(out / "model")
    pipe.save_checkpoint(out / "checkpoint")
    return expected


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("tied", {"pp": 2}), ("untied", {"tp": 2}), ("tied", {"tp": 2}), ("bias", {"dp": 2, "fsdp": True})],
)
def test_every_layout_trains_and_saves_the_same_larger_model(ranks, tmp_path, kind, layout):
    expected = ranks(2).run(train_resized, save_base(tmp_path / "base", kind), tmp_path, layout)[0]
    for folder in (tmp_path / "model", exported(tmp_path / "checkpoint", tmp_path / "export")):
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert (model.config.vocab_size, expected) == (TOKENS, loss(model))


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_trains_the_new_rows_and_merges_and_trains_on(tmp_path, kind):
    base = save_base(tmp_path / "base", kind)
    pipe = Pipeline(base, lora_rank=2, resize_embeddings=TOKENS, **SIMPLE)
    assert float(pipe.eval_step(batch())) == loss(resized_by_transformers(base))
    before = step(pipe, batch())
    pipe.save_pretrained(tmp_path / "first")
    pipe = Pipeline(tmp_path / "first", **SIMPLE)
    assert float(pipe.eval_step(batch())) == before
    expected = step(pipe, batch())
    pipe.save_pretrained(tmp_path / "second")
    pipe.save_checkpoint(tmp_path / "checkpoint")
    assert expected == loss(peft.PeftModel.from_pretrained(resized_by_transformers(base), tmp_path / "second"))
    for name in ("second", "checkpoint"):
        merged = AutoModelForCausalLM.from_pretrained(exported(tmp_path / name, tmp_path / f"{name}-merged", "--merge"))
        assert expected == loss(merged)
    assert not torch.equal(*merged.get_input_embeddings().weight[-2:])
    prompt = [5, TOKENS - 1]
    said = merged.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0, 2:].tolist()
    assert Pipeline(tmp_path / "second", inference=True).generate([prompt], 3) == [said]


def train_resized_adapter(base, out, layout):
    losses = []
    for model, name in ((base, "first"), (out / "first", "second")):
        pipe = Pipeline(model, lora_rank=2, resize_embeddings=TOKENS, **layout, **SIMPLE)
        losses += [float(pipe.eval_step(replica_part(batch(), pipe))), step(pipe, replica_part(batch(), pipe))]
        pipe.save_pretrained(out / name)
    return losses


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [{"pp": 2}, {"tp": 2}, {"dp": 2, "fsdp": True}])
def test_every_layout_trains_tied_new_rows_under_an_adapter(ranks, tmp_path, layout):
    base = save_base(tmp_path / "base", "tied")
    start, saved, loaded, end = ranks(2).run(train_resized_adapter, base, tmp_path, layout)[0]
    assert (start, saved) == (loss(resized_by_transformers(base)), loaded)
    merged = AutoModelForCausalLM.from_pretrained(exported(tmp_path / "second", tmp_path / "merged", "--merge"))
    assert (end, merged.config.tie_word_embeddings) == (loss(merged), True)


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("first", [None, TOKENS])
@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_a_saved_adapter_gains_tokens(tmp_path, kind, first):
    base, tokens = save_base(tmp_path / "base", kind), TOKENS + 2
    pipe = Pipeline(base, lora_rank=2, resize_embeddings=first, **SIMPLE)
    step(pipe)
    pipe.save_pretrained(tmp_path / "first")
    merged = exported(tmp_path / "first", tmp_path / "merged", "--merge")
    pipe = Pipeline(tmp_path / "first", resize_embeddings=tokens, **SIMPLE)
    assert float(pipe.eval_step(batch(tokens))) == loss(resized_by_transformers(merged, tokens), tokens)
    expected = step(pipe, batch(tokens))
    pipe.save_pretrained(tmp_path / "second")
    reference = peft.PeftModel.from_pretrained(resized_by_transformers(base, tokens), tmp_path / "second")
    assert expected == loss(reference, tokens)


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["qwen3_5", "mistral3"])
def test_a_vision_language_model_grows_under_an_adapter(tmp_path, kind):
    pipe = Pipeline(save_seeing(tmp_path / "base", kind), lora_rank=2, resize_embeddings=TOKENS, **SIMPLE)
    expected = step(pipe, batch())
    pipe.save_pretrained(tmp_path / "adapter")
    merged = exported(tmp_path / "adapter", tmp_path / "merged", "--merge")
    assert expected == loss(AutoModelForImageTextToText.from_pretrained(merged))
    original = AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    original.resize_token_embeddings(TOKENS, mean_resizing=False)
    assert expected == loss(peft.PeftModel.from_pretrained(original, tmp_path / "adapter"))


def test_a_model_never_shrinks_and_a_config_grows():
    assert Pipeline(tiny(blocks=2), resize_embeddings=VOCABULARY - 1).config.vocab_size == VOCABULARY
    config = tiny(blocks=2).config
    assert (Pipeline(config, resize_embeddings=TOKENS).config.vocab_size, config.vocab_size) == (TOKENS, VOCABULARY)
    with pytest.raises(FullpipeError, match="resize_embeddings=True is not a number"):
        Pipeline(config, resize_embeddings=True)
