import copy
import sys
from collections import ChainMap

import peft
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from fullpipe import Pipeline
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.models.op_context import OpContext
from tests.oracle import assert_matches, assert_same_gradients, make_batch, reference_step, tiny, world_size

CASES = {
    "all": {"target_modules": "all-linear"},
    "last block": {"target_modules": ["v_proj"], "layers_to_transform": [4]},
    "first block": {"target_modules": ["v_proj"], "layers_to_transform": [0]},
    "head saved": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]},
    "tie saved": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "embedding": {"target_modules": ["embed_tokens", "lm_head"]},
    "dora": {"target_modules": ["up_proj"], "use_dora": True},
    "dora on the embedding": {"target_modules": ["embed_tokens"], "use_dora": True},
    "unfrozen": {"target_modules": ["q_proj"]},
}


def adapted(case):
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **CASES[case])
    model = peft.get_peft_model(tiny(tie_word_embeddings=True), config)
    if case == "unfrozen":
        model.get_input_embeddings().requires_grad_()
        model.get_decoder().layers[3].self_attn.requires_grad_()
    return model


def step_and_save(pipe, reference, folder):
    """After an update, the saved adapter over a fresh base gives the very logits of the pipeline's weights."""
    for weights in (pipe.parameters(), reference.parameters()):
        torch.optim.SGD(weights, lr=0.5).step()
    parts = [None] * world_size()
    dist.all_gather_object(parts, {name: weight.detach() for name, weight in pipe.named_parameters()})
    for name, weight in ChainMap(*parts).items():
        torch.testing.assert_close(weight, reference.get_parameter(name).data)
        reference.get_parameter(name).data.copy_(weight)
    pipe.save_pretrained(folder)
    ids = make_batch()["input_ids"]
    return lambda base: torch.testing.assert_close(
        peft.PeftModel.from_pretrained(base, folder)(ids).logits, reference(ids).logits, atol=0, rtol=0
    )


def match_and_save(case, folder, **options):
    pipe, reference = assert_matches(adapted(case), [make_batch()], microbatches=4, **options)
    assert all(weight.grad.any() for weight in pipe.parameters() if weight.requires_grad and weight.numel())
    step_and_save(pipe, reference, folder)(tiny(tie_word_embeddings=True))
    with pytest.raises(FullpipeError, match="already holds"):
        pipe.save_pretrained(folder)
    pipe.save_pretrained(folder, overwrite=True)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("schedule", "recompute"), [("1f1b", False), ("1f1b", True), ("zbv", True)])
def test_a_peft_model_trains_exactly_and_saves_whole(ranks, tmp_path, case, schedule, recompute):
    ranks(2).run(match_and_save, case, tmp_path, schedule=schedule, recompute=recompute)
    assert {file.name for file in tmp_path.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "generation_config.json",
    }


def match_by_rank(folder, as_object):
    base = AutoModelForCausalLM.from_pretrained(folder / "base").train()
    before = copy.deepcopy(base)
    reference = add_adapter(base, 2, seed=5)
    source = base if as_object else folder / "base"
    pipe = Pipeline(source, pp=world_size(), schedule="zbv", microbatches=4, lora_rank=2, seed=5)
    assert sum(weight.numel() for weight in pipe.parameters()) < reference.num_parameters()
    for step in range(2):  # A has no gradient until B has left zero
        for weight in [*pipe.parameters(), *reference.parameters()]:
            weight.grad = None
        torch.testing.assert_close(pipe.train_step(make_batch()), reference_step(reference, make_batch()))
        assert_same_gradients(pipe, reference)
        step_and_save(pipe, reference, folder / str(step))(copy.deepcopy(before))
    assert str(base) == str(before) and all(w.requires_grad and w.grad is None for w in base.parameters())
    torch.testing.assert_close(base.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "as_object"),
    [("llama", True), ("llama", False), ("gpt2", False), ("mixtral", False), ("mamba", False)],
)
def test_lora_rank_adapts_a_folder_or_an_object(ranks, tmp_path, model_type, as_object):
    tiny(model_type, blocks=4).save_pretrained(tmp_path / "base")
    ranks(2).run(match_by_rank, tmp_path, as_object)
    trained = {name: weight for name, weight in Pipeline(tmp_path / "0").named_parameters() if weight.requires_grad}
    assert trained and all("lora_" in name and weight.any() for name, weight in trained.items())


def test_frozen_weights_cost_nothing_and_the_balancing_knows(monkeypatch):
    pipe, multiplied = Pipeline(tiny(), schedule="zb1p", microbatches=1, lora_rank=2), []
    defer = OpContext.defer
    monkeypatch.setattr(OpContext, "defer", lambda context, job: multiplied.append(defer(context, job)))
    optimizer = torch.optim.AdamW(pipe.parameters())
    pipe.train_step(make_batch())
    optimizer.step()
    for name, weight in pipe.named_parameters():
        assert ("lora_" in name) == (weight.grad is not None) == (weight in optimizer.state), name
    assert len(multiplied) == len(optimizer.state) == 5 * 7 * 2
    light, full = pipe.predicted()[1], Pipeline(tiny(), schedule="zb1p", microbatches=1).predicted()[1]
    assert light.weight[0] / light.forward[0] < 0.2 * full.weight[0] / full.forward[0]


@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_learning_is_refused(method):
    with pytest.raises(FullpipeError, match="virtual tokens"):
        Pipeline(peft.get_peft_model(tiny(), method(task_type="CAUSAL_LM", num_virtual_tokens=2)))


def test_activated_lora_is_refused():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", alora_invocation_tokens=[5, 6])
    with pytest.raises(FullpipeError, match="activated LoRA cannot be cut"):
        Pipeline(peft.get_peft_model(tiny(), config))


def test_mistakes_are_named(monkeypatch, tmp_path):
    for model, rank, message in [
        (tiny(), 0, "lora_rank=0 must be a whole number"),
        (adapted("all"), 3, "has an adapter of rank 2"),
        (tiny().config, 2, "random"),
    ]:
        with pytest.raises(FullpipeError, match=message):
            Pipeline(model, lora_rank=rank)
    tiny().save_pretrained(tmp_path)
    with pytest.raises(FullpipeError, match="holds a whole model"):
        Pipeline(adapted("all")).save_pretrained(tmp_path, overwrite=True)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(FullpipeError, match="pip install peft"):
        Pipeline(tiny(), lora_rank=2)
