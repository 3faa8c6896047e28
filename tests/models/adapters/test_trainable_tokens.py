"""Rows of the embedding and the head that an adapter trains. The oracle is plain peft."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

import fullpipe
from fullpipe.checkpoint.pretrained.export import export
from fullpipe.errors import FullpipeError
from fullpipe.head.logits import LazyLogits
from tests.oracle import (
    assert_matches,
    gather,
    make_batch,
    reference_log_probs,
    reference_step,
    replica_part,
    tiny,
    whole,
    world_size,
)

TOKENS = [5, 90]
BASES = {
    "tied": {"tie_word_embeddings": True, "pad_token_id": 5},
    "untied": {},
    "scaled and capped": {"model_type": "gemma2", "query_pre_attn_scalar": 8, "final_logit_softcapping": 3.0},
}


def batch_with_tokens():
    batch = make_batch(4)
    for key in ("input_ids", "labels"):
        batch[key][::2, 1], batch[key][1::2, 1] = TOKENS
    batch["input_ids"][:, 0] = torch.tensor(TOKENS * 2)
    return batch


def train_a_little(pipe):
    list(pipe.fit([replica_part(batch_with_tokens(), pipe)], torch.optim.SGD(pipe.parameters(), lr=0.5)))


def opened(folder, adapter="adapter", **loading):
    base = AutoModelForCausalLM.from_pretrained(folder / "base", attn_implementation="eager", **loading)
    return peft.PeftModel.from_pretrained(base, folder / adapter, is_trainable=True)


def step_on(folder, tp=1, dp=1, **options):
    """After one update: the next loss and gradients, the log-probabilities with the adapter off, and a generation."""
    layout = {"pp": world_size() // (tp * dp), "tp": tp, "dp": dp, "microbatches": 2}
    pipe = fullpipe.Pipeline(folder / "base", lora_rank=2, trainable_tokens=TOKENS, **layout, **options)
    train_a_little(pipe)
    pipe.save_pretrained(folder / "adapter")
    loss = pipe.train_step(batch := replica_part(batch_with_tokens(), pipe))
    grads = {name: whole(weight.grad) for name, weight in pipe.named_parameters() if weight.requires_grad}
    return loss, gather(grads), pipe.log_probs(batch, adapter=False), pipe.generate([[7, *TOKENS]], 3, stop_tokens=[])


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("tied", {"schedule": "zbv"}),
        ("tied", {"tp": 2, "sequence_parallel": True}),
        ("untied", {"dp": 2, "fsdp": True, "reshard": True}),
        ("scaled and capped", {"vocab_parallel": True}),
        ("untied", {"vocab_parallel": True, "quantize": "nf4"}),
    ],
    ids=str,
)
def test_each_layout_computes_what_peft_does_with_the_saved_adapter(ranks, tmp_path, base, options):
    tiny(blocks=4 if "schedule" in options else 2, **BASES[base]).save_pretrained(tmp_path / "base")
    loss, grads, without_adapter, (generated,) = ranks(2).run(step_on, tmp_path, **options)[0]
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = opened(tmp_path, **{"quantization_config": four_bits, "device_map": "cpu"} if "quantize" in options else {})
    model.train()  # in eval mode, bitsandbytes repacks its weights for a bf16 kernel on CPUs with AVX-512
    torch.testing.assert_close(loss, reference_step(model, batch_with_tokens()), rtol=1e-5, atol=0)
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    rows = [grad for name, grad in expected.items() if "trainable_tokens" in name]
    assert len(rows) == 1 + (base == "untied") and all(grad.any(1).all() for grad in rows)
    assert {name for own in grads for name in own} == expected.keys()
    for name, grad in (named for own in grads for named in own.items()):
        assert (grad - expected[name]).norm() <= 1e-4 * expected[name].norm(), name
    ids = [7, *TOKENS]
    for _ in range(3):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    assert generated == ids[3:]
    with model.disable_adapter():
        frozen = reference_log_probs(model, batch_with_tokens())[:: options.get("dp", 1)]
    torch.testing.assert_close(without_adapter, frozen)


def match_a_peft_model():
    settings = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False, "trainable_token_indices": TOKENS}
    model = peft.get_peft_model(tiny(blocks=2, tie_word_embeddings=True), peft.LoraConfig(**settings))
    with torch.no_grad():
        model.get_input_embeddings().token_adapter.trainable_tokens_delta["default"].mul_(-2)
    seen = []
    model.lm_head.register_forward_hook(lambda _, args, logits: seen.append(type(logits)))
    assert_matches(model, [batch_with_tokens()], tp=2, microbatches=2)
    assert LazyLogits in seen and "forward" not in vars(model.lm_head)


def test_a_peft_models_own_tokens_are_split_too_and_leave_the_logits_lazy(ranks):
    ranks(2).run(match_a_peft_model)


@pytest.mark.parametrize("base", ["tied", "untied"])
def test_rows_are_resumed_gained_and_merged(tmp_path, base):
    def build(source="base", **options):
        pipe = fullpipe.Pipeline(tmp_path / source, lora_rank=2, **options)
        return pipe, torch.optim.AdamW(pipe.parameters(), lr=1e-2)

    def losses(pipe, optimizer):
        return [record.loss for record in pipe.fit([batch] * 2, optimizer)]

    tiny(blocks=1, **BASES[base]).save_pretrained(tmp_path / "base")
    batch, first, resumed = batch_with_tokens(), build(trainable_tokens=[90]), build(trainable_tokens=[90])
    losses(*first)
    first[0].save_checkpoint(tmp_path / "step", first[1])
    resumed[0].load_checkpoint(tmp_path / "step", resumed[1])
    export(tmp_path / "step", tmp_path / "merged step", merge=True)
    at_step = losses(*first)
    assert losses(*resumed) == at_step
    first[0].save_pretrained(tmp_path / "first")

    more = build("first", trainable_tokens=[5])
    assert more[0].eval_step(batch).item() == pytest.approx(first[0].eval_step(batch).item(), rel=1e-6)
    losses(*more)
    more[0].save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "merged", merge=True)
    original, merged, merged_step = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("base", "merged", "merged step")
    )
    assert merged_step(**batch).loss.item() == pytest.approx(at_step[0], rel=1e-5)
    for model in (merged, opened(tmp_path)):
        assert model(**batch).loss.item() == pytest.approx(more[0].eval_step(batch).item(), rel=1e-5)
    for name in ("model.embed_tokens", "lm_head"):
        changed = (merged.get_submodule(name).weight != original.get_submodule(name).weight).any(1)
        assert changed.nonzero().flatten().tolist() == TOKENS
    assert merged.config.tie_word_embeddings == (base == "tied")


@pytest.mark.parametrize(
    ("base", "options", "layers"),
    [
        ("untied", {"modules_to_save": "lm_head"}, ["model.embed_tokens"]),
        ("tied", {"modules_to_save": "embed_tokens"}, ["lm_head"]),
        ("tied", {"lora_targets": "lm_head,q_proj"}, []),
        ("untied", {"resize_embeddings": 99}, []),
    ],
    ids=str,
)
def test_a_layer_that_is_trained_anyway_gets_no_rows(tmp_path, base, options, layers):
    tiny(blocks=1, **BASES[base]).save_pretrained(tmp_path / "base")
    pipe = fullpipe.Pipeline(tmp_path / "base", lora_rank=2, trainable_tokens=TOKENS, **options)
    train_a_little(pipe)
    pipe.save_pretrained(tmp_path / "adapter")
    given = json.loads((tmp_path / "adapter/adapter_config.json").read_text())["trainable_token_indices"]
    assert (given or {}) == dict.fromkeys(layers, TOKENS)
    again = fullpipe.Pipeline(tmp_path / "adapter", trainable_tokens=TOKENS)
    torch.testing.assert_close(again.eval_step(make_batch()), pipe.eval_step(make_batch()))


def test_tokens_that_cannot_be_trained_are_refused():
    adapted = peft.get_peft_model(tiny(blocks=1), peft.LoraConfig(target_modules=["q_proj"]))
    for model, options, message in [
        (tiny(blocks=1), {"trainable_tokens": [5]}, "add lora_rank"),
        (tiny(blocks=1), {"trainable_tokens": [97], "lora_rank": 2}, "has 97 tokens"),
        (adapted, {"trainable_tokens": [5]}, r"lacks rows for \[5\]"),
    ]:
        with pytest.raises(FullpipeError, match=message):
            fullpipe.Pipeline(model, **options)


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("tied", {"trainable_tokens": TOKENS}),
        ("untied", {"trainable_tokens": TOKENS}),
        ("tied", {"modules_to_save": "embed_tokens,lm_head"}),
        ("untied", {"lora_targets": "lm_head,q_proj"}),
    ],
    ids=str,
)
def test_a_language_models_adapter_goes_on_as_a_classifiers(tmp_path, base, options):
    tiny(blocks=1, **BASES[base] | {"pad_token_id": 0}).save_pretrained(tmp_path / "base")
    tuned = fullpipe.Pipeline(tmp_path / "base", lora_rank=2, **options)
    train_a_little(tuned)
    tuned.save_pretrained(tmp_path / "adapter")

    ids, pipe = batch_with_tokens()["input_ids"], fullpipe.Pipeline(tmp_path / "adapter", num_labels=1)
    (head,) = (weight for name, weight in pipe.named_parameters() if "score" in name and weight.requires_grad)
    hidden = opened(tmp_path)(input_ids=ids, output_hidden_states=True).hidden_states[-1]
    torch.testing.assert_close(before := pipe.scores({"input_ids": ids}), hidden[:, -1] @ head.T)
    optimizer = torch.optim.SGD(pipe.parameters(), lr=0.01)
    list(pipe.fit([{"input_ids": ids}], optimizer, objective=lambda scores, _: scores.sum()))
    pipe.save_pretrained(tmp_path / "reward")
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=1)
    scores = peft.PeftModel.from_pretrained(classifier, tmp_path / "reward")(input_ids=ids).logits
    assert scores.sum() < before.sum()
    torch.testing.assert_close(scores, pipe.scores({"input_ids": ids}))
