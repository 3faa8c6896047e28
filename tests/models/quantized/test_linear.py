"""Against plain transformers and peft on bitsandbytes' own layers."""

import re

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import fullpipe
from fullpipe.errors import FullpipeError
from tests.live_bytes import LiveBytes
from tests.oracle import gather, make_batch, reference_log_probs, reference_step, replica_part, tiny, world_size
from tests.vision_language import tiny_vision_language

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


def in_four_bits(folder, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def with_adapter(base, folder):
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).train()


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    tiny(blocks=4, **WIDE).save_pretrained(folder / "llama")
    tiny("gpt2", blocks=4, hidden_size=64).save_pretrained(folder / "gpt2")
    in_four_bits(folder / "llama", bnb_4bit_use_double_quant=True).save_pretrained(folder / "nested")
    return folder


def trained(source, out, dp=1, **options):
    """One step on, with its adapter saved. Returns the next step's loss and gradients."""
    pipe = fullpipe.Pipeline(source, world_size() // dp, dp=dp, lora_rank=2, microbatches=2, **options)
    batch = replica_part(make_batch(4), pipe)
    list(pipe.fit([batch], torch.optim.SGD(pipe.parameters(), lr=1.0)))
    pipe.save_pretrained(out)
    loss, grads = pipe.train_step(batch), {n: w.grad for n, w in pipe.named_parameters() if w.requires_grad}
    return loss, {name: grad for own in gather(grads) for name, grad in own.items()}


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("llama", {"quantize": "nf4", "schedule": "zbv", "recompute": True}),
        ("llama", {"quantize": "nf4", "dp": 2}),
        ("gpt2", {"quantize": "nf4", "slices": 2}),
        ("nested", {}),
    ],
    ids=str,
)
def test_loss_and_gradients_are_those_of_peft_on_the_4_bit_base(ranks, bases, tmp_path, base, options):
    loss, grads = ranks(2).run(trained, bases / base, tmp_path / "adapter", **options)[0]
    stored = base == "nested"
    plain = (
        AutoModelForCausalLM.from_pretrained(bases / base, device_map="cpu") if stored else in_four_bits(bases / base)
    )
    model = with_adapter(plain, tmp_path / "adapter")
    torch.testing.assert_close(loss, reference_step(model, make_batch(4)), rtol=1e-5, atol=0)
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    torch.testing.assert_close(grads, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.sweep
def test_a_run_resumes_and_generates_and_its_adapter_merges_into_the_whole_base(bases, tmp_path):
    def build():
        pipe = fullpipe.Pipeline(bases / "llama", lora_rank=2, quantize="nf4")
        return pipe, torch.optim.AdamW(pipe.parameters(), lr=1e-2)

    (pipe, optimizer), (other, its_optimizer) = build(), build()
    list(pipe.fit([make_batch()], optimizer))
    pipe.save_checkpoint(tmp_path / "step", optimizer)
    other.load_checkpoint(tmp_path / "step", its_optimizer)
    losses = [[r.loss for r in p.fit([make_batch()] * 2, o)] for p, o in ((pipe, optimizer), (other, its_optimizer))]
    assert losses[0] == losses[1]

    pipe.save_pretrained(tmp_path / "adapter")
    model, ids = with_adapter(in_four_bits(bases / "llama"), tmp_path / "adapter"), [5, 6, 7]
    for _ in range(4):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    served = fullpipe.Pipeline(tmp_path / "adapter", inference=True, quantize="nf4")
    assert [one.generate([ids[:3]], 4, stop_tokens=[]) for one in (pipe, served)] == [[ids[3:]]] * 2

    whole = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(
        whole(**make_batch()).loss, fullpipe.Pipeline(tmp_path / "adapter", quantize="none").eval_step(make_batch())
    )


@pytest.mark.parametrize("compiled", [False, pytest.param("aot_eager", marks=pytest.mark.sweep)])
def test_no_dequantised_weight_waits_for_the_backward(tmp_path, compiled):
    model = tiny(blocks=8, hidden_size=256, intermediate_size=512, head_dim=64)
    model.save_pretrained(tmp_path)
    whole, saved = sum(weight.nbytes for weight in model.model.layers.parameters()), []
    pipe = fullpipe.Pipeline(tmp_path, lora_rank=1, quantize="nf4", compile=compiled, microbatches=1)
    local = pipe._local_model
    assert sum(one.codes.nbytes + one.scales.nbytes for one in local.matrices.values()) < 0.15 * whole
    assert not any(name in local.matrices for name, _ in pipe.named_parameters())

    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.nbytes * t.is_floating_point()) or t.detach(), lambda t: t
    ):
        pipe.train_step(make_batch(1, 3, padded=False))
    assert sum(saved) < 0.1 * whole
    if not compiled:
        with LiveBytes() as live:
            pipe.train_step(make_batch(1, 3, padded=False))
        assert live.peak < 0.25 * whole


@pytest.mark.parametrize("spelling", ["model.language_model.layers.{}.mlp", "language_model.model.layers.{}.mlp", None])
def test_what_a_checkpoint_stores_whole_stays_whole_whatever_its_config_calls_it(tmp_path, spelling):
    tiny_vision_language("gemma3", blocks=3).save_pretrained(tmp_path / "whole")
    skipped = ["lm_head", *(f"model.language_model.layers.{block}.mlp" for block in (0, 2))]
    stored = in_four_bits(tmp_path / "whole", llm_int8_skip_modules=skipped)
    stored.config.quantization_config.llm_int8_skip_modules = spelling and [spelling.format(block) for block in (0, 2)]
    stored.save_pretrained(tmp_path / "stored")
    pipe, batch = fullpipe.Pipeline(tmp_path / "stored", inference=True), make_batch(2, padded=False)
    blocks = (re.search(r"language_model\.layers\.(\d)\.mlp", name) for name in pipe._local_model.quantized)
    assert {block[1] for block in blocks if block} == {"1"}
    torch.testing.assert_close(pipe.log_probs(batch), reference_log_probs(stored, batch), rtol=1e-4, atol=1e-5)


def test_what_cannot_work_on_a_4_bit_checkpoint_is_refused(bases):
    with pytest.raises(FullpipeError, match="add lora_rank"):
        fullpipe.Pipeline(bases / "nested")
    with pytest.raises(FullpipeError, match="stored in 4 bits"):
        fullpipe.Pipeline(bases / "nested", lora_rank=2, quantize="none")
    with pytest.raises(FullpipeError, match="already has bitsandbytes' layers"):
        fullpipe.Pipeline(in_four_bits(bases / "llama"), lora_rank=2)
