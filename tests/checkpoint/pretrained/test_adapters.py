"""An adapter is never a dead end: it merges, exports, generates and trains on, and plain peft agrees."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from fullpipe import FullpipeError, Pipeline
from fullpipe.checkpoint.folder import step_path
from fullpipe.costs.hardware.devices import preset
from fullpipe.models.adapters.sources import resolve_base_model
from fullpipe.models.loading.files import ModelFiles
from fullpipe.planner.plan import Job
from fullpipe.profiling.planning import ProfiledModel
from tests.cli.test_check import run_here
from tests.cli.test_export import export, loss
from tests.oracle import assert_same_gradients, make_batch, reference_step, tiny
from tests.serving.test_loading import save_adapter
from tests.training.tiny import byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIMPLE = {"schedule": "1f1b", "microbatches": 2}


def step(pipe, batch=None):
    """The loss after one step."""
    batch = batch or make_batch()
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.02)
    pipe.train_step(batch)
    optimizer.step()
    optimizer.zero_grad()
    return float(pipe.eval_step(batch))


def exported(source, out, *flags):
    result = export(source, "--out", out, *flags)
    assert result.exit_code == 0, result.output
    return out


def finish(run, last):
    (run / "run.json").write_text(json.dumps({"version": 1, "finished": last and {"step": last}, "identity": {}}))


def with_peft(base, adapter, auto=AutoModelForCausalLM, **options):
    return peft.PeftModel.from_pretrained(auto.from_pretrained(base), adapter, **options)


@pytest.fixture
def base(tmp_path):
    tiny(blocks=2).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_finished_run_gives_its_final_model_and_a_stopped_one_its_checkpoint(base, tmp_path, lora_rank):
    run, flags = tmp_path / "run", ["--force", *(["--merge"] if lora_rank else [])]
    pipe = Pipeline(base, lora_rank=lora_rank, **SIMPLE)
    first = step(pipe)
    pipe.save_checkpoint(step_path(run / "checkpoints", 1))
    second = step(pipe)
    pipe.save_pretrained(run / "model")

    def loss_of(source):
        return loss(AutoModelForCausalLM.from_pretrained(exported(source, tmp_path / "out", *flags)))

    finish(run, None)
    assert first == loss_of(run)
    finish(run, 2)
    assert second == loss_of(run)
    pipe.save_checkpoint(step_path(run / "checkpoints", 2))
    assert second == loss_of(run)
    shutil.rmtree(run / "checkpoints")
    assert second == loss_of(run)
    assert second == loss_of(run / "model")
    assert "is being exported" in export(run, "--out", run / "model", *flags).output
    if lora_rank:
        assert second == loss(with_peft(base, exported(run, tmp_path / "adapter")))


def test_an_adapter_on_the_hub_merges(base, tmp_path, monkeypatch):
    reference = save_adapter(base, tmp_path / "adapter")
    monkeypatch.chdir(base)
    init = ModelFiles.__init__

    def mirrored(files, name):
        init(files, tmp_path / "adapter" if name == "someone/adapter" else name)

    monkeypatch.setattr(ModelFiles, "__init__", mirrored)
    merged = exported("someone/adapter", tmp_path / "merged", "--merge")
    assert reference.eval()(**make_batch()).loss.item() == loss(AutoModelForCausalLM.from_pretrained(merged))


def test_only_an_adapter_names_a_base(base):
    others = [base, base / "config.json", base / "absent", "llama3-8b", "", tiny(blocks=1).config]
    assert [resolve_base_model(model) for model in others] == [None] * len(others)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [5, 6]},
        {"rank_pattern": {"q_proj": 3}, "use_rslora": True, "layers_to_transform": 1, "target_modules": ["q_proj"]},
    ],
)
def test_an_adapter_that_peft_wrote_merges_and_trains_on(base, tmp_path, options):
    reference = save_adapter(base, tmp_path / "first", **options)
    merged = exported(tmp_path / "first", tmp_path / "merged", "--merge")
    assert reference.eval()(**make_batch()).loss.item() == loss(AutoModelForCausalLM.from_pretrained(merged))
    pipe = Pipeline(tmp_path / "first", **SIMPLE)
    expected = step(pipe)
    pipe.save_checkpoint(tmp_path / "checkpoint")
    shutil.rmtree(tmp_path / "first")
    assert expected == loss(with_peft(base, exported(tmp_path / "checkpoint", tmp_path / "second")))
    merged = exported(tmp_path / "checkpoint", merged, "--merge", "--force")
    assert expected == loss(AutoModelForCausalLM.from_pretrained(merged))


def test_an_adapter_in_a_bin_file_merges(base, tmp_path):
    reference = save_adapter(base, tmp_path / "unused")
    reference.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    merged = exported(tmp_path / "adapter", tmp_path / "merged", "--merge")
    assert reference.eval()(**make_batch()).loss.item() == loss(AutoModelForCausalLM.from_pretrained(merged))


def test_base_weights_that_came_with_an_adapter_stay_with_it(base, tmp_path):
    model = save_adapter(base, tmp_path / "unused")
    model.get_base_model().model.norm.weight.requires_grad_()
    pipe = Pipeline(model, **SIMPLE)
    step(pipe)
    pipe.save_pretrained(tmp_path / "first")
    pipe = Pipeline(tmp_path / "first", **SIMPLE)
    expected = step(pipe)
    pipe.save_pretrained(tmp_path / "second")
    pipe.save_checkpoint(tmp_path / "checkpoint")
    assert expected == loss(with_peft(base, tmp_path / "second"))
    assert expected == loss(with_peft(base, exported(tmp_path / "checkpoint", tmp_path / "third")))


def train_on(base, adapter, out, layout):
    pipe = Pipeline(adapter, lora_rank=2, **layout, **SIMPLE)
    reference = with_peft(base, adapter, is_trainable=True)
    torch.testing.assert_close(pipe.train_step(make_batch()), reference_step(reference, make_batch()))
    assert_same_gradients(pipe, reference)
    assert sum(w.numel() for w in pipe._local_model.working.values()) < reference.num_parameters()
    expected = step(pipe)
    pipe.save_checkpoint(out / "checkpoint")
    resumed = Pipeline(adapter, **layout, **SIMPLE)
    resumed.load_checkpoint(out / "checkpoint")
    resumed.save_pretrained(out / "second")
    return expected


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [{"pp": 2}, {"tp": 2}])
def test_ranks_train_an_adapter_on_with_pefts_gradients(ranks, base, tmp_path, layout):
    save_adapter(base, tmp_path / "adapter")
    expected = ranks(2).run(train_on, base, tmp_path / "adapter", tmp_path, layout)[0]
    assert expected == loss(with_peft(base, tmp_path / "second"))


def test_another_rank_is_refused(base, tmp_path):
    save_adapter(base, tmp_path / "adapter")
    with pytest.raises(FullpipeError, match=r"lora_rank=4 .* of rank 2"):
        Pipeline(tmp_path / "adapter", lora_rank=4)


def test_check_and_plan_see_the_adapter(ranks, base, tmp_path):
    reference = save_adapter(base, tmp_path / "adapter", target_modules=["q_proj"], lora_dropout=0.1)
    code, output = ranks(2).run(run_here, "--model", str(tmp_path / "adapter"), "--pp", "2")[0]
    assert (code, "the loss and 4 gradients match" in output) == (0, True), output
    described = ProfiledModel(Job.of(str(tmp_path / "adapter"), 2, 16, 4), preset("h100"))
    assert described.parameters == reference.num_parameters()
    trained = sum(weight.nbytes for name, weight in reference.named_parameters() if ".lora_" in name)
    assert sum(weight.grad_bytes for weight in described.profile(1, 1).weights) == trained


def test_the_tokenizer_and_the_stop_tokens_reach_the_merge(tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    tiny(blocks=2, vocab_size=257).save_pretrained(base)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "old"
    tokenizer.save_pretrained(base)
    (base / "LICENSE").write_text("kept")
    pipe = Pipeline(base, lora_rank=2, **SIMPLE)
    first = pipe.generate([[5, 6]], 1)[0]
    pipe._local_model.model.generation_config.eos_token_id = [2, *first]
    pipe.save_checkpoint(step_path(run / "checkpoints", 1))
    pipe.save_pretrained(run / "model")
    tokenizer.chat_template = "new"
    for name in ("model", "tokenizer"):
        tokenizer.save_pretrained(run / name)
    assert Pipeline(run / "model", inference=True).generate([[5, 6]], 4) == [first]
    for source in (run, run / "model"):
        for flags in (["--merge"], []):
            out = exported(source, tmp_path / f"{source.name}{len(flags)}", *flags)
            assert AutoTokenizer.from_pretrained(out).chat_template == "new"
            assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [2, *first]
            assert (out / "LICENSE").exists() == bool(flags)


def test_merges_and_exports_of_a_bf16_run_have_the_sources_types(tmp_path):
    tiny(blocks=2).bfloat16().save_pretrained(tmp_path / "base")
    for index, (options, flags, expected) in enumerate(
        [
            ({"lora_rank": 2}, ["--merge"], torch.bfloat16),
            ({"lora_rank": 2}, ["--merge", "--dtype", "fp32"], torch.float32),
            ({"dtype": torch.bfloat16}, [], torch.bfloat16),
            ({}, [], torch.float32),
        ]
    ):
        Pipeline(tmp_path / "base", **options, **SIMPLE).save_checkpoint(tmp_path / f"checkpoint{index}")
        out = exported(tmp_path / f"checkpoint{index}", tmp_path / f"out{index}", *flags)
        assert {tensor.dtype for tensor in load_file(out / "model.safetensors").values()} == {expected}


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_the_adapter_of_a_mixture_of_experts_trains_on_and_merges(tmp_path, kind):
    tiny(kind, blocks=2, num_local_experts=2, num_experts_per_tok=2).save_pretrained(tmp_path / "base")
    pipe = Pipeline(tmp_path / "base", lora_rank=2, **SIMPLE)
    before = step(pipe)
    pipe.save_pretrained(tmp_path / "first")
    pipe = Pipeline(tmp_path / "first", lora_rank=2, **SIMPLE)
    assert float(pipe.eval_step(make_batch())) == before
    expected = step(pipe)
    pipe.save_pretrained(tmp_path / "second")
    assert expected == loss(with_peft(tmp_path / "base", tmp_path / "second"))
    merged = exported(tmp_path / "second", tmp_path / "merged", "--merge")
    assert expected == loss(AutoModelForCausalLM.from_pretrained(merged))


def save_seeing(folder, kind):
    text = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "head_dim": 8}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "mistral3":
        text, vision = text | {"model_type": "mistral"}, vision | {"model_type": "pixtral", "image_size": 32}
    else:
        text |= {"layer_types": ["linear_attention", "full_attention", "full_attention"], "linear_key_head_dim": 8}
        text |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    if kind == "qwen3_5_moe":
        text |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        text |= {"shared_expert_intermediate_size": 8}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "mistral3"])
def test_the_adapter_of_a_vision_language_model_loads_on_the_original(tmp_path, kind):
    base = save_seeing(tmp_path / "base", kind)
    pipe = Pipeline(base, lora_rank=2, **SIMPLE)
    step(pipe)
    pipe.save_pretrained(tmp_path / "first")
    pipe = Pipeline(tmp_path / "first", **SIMPLE)
    expected = step(pipe)
    pipe.save_pretrained(tmp_path / "second")
    pipe.save_checkpoint(tmp_path / "checkpoint")
    for adapter in (tmp_path / "second", exported(tmp_path / "checkpoint", tmp_path / "third")):
        original = with_peft(base, adapter, AutoModelForImageTextToText)
        assert expected == loss(original)
        assert all(".language_model." in name for name, _ in original.named_parameters() if ".lora_" in name)
    for name in ("second", "checkpoint"):
        merged = exported(tmp_path / name, tmp_path / f"{name}-merged", "--merge")
        assert expected == loss(AutoModelForImageTextToText.from_pretrained(merged))
        assert load_file(merged / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()


def test_pefts_adapters_of_a_vision_language_model_are_read_under_either_class(tmp_path):
    base = save_seeing(tmp_path / "base", "qwen3_5")
    save_adapter(base, tmp_path / "text")
    config = peft.LoraConfig(r=2, target_modules="all-linear", rank_pattern={"language_model.*q_proj": 3})
    whole = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config)
    for name, weight in whole.named_parameters():
        if "language_model" in name and "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    whole.save_pretrained(tmp_path / "whole")
    for name, reference in (("text", with_peft(base, tmp_path / "text")), ("whole", whole)):
        assert float(Pipeline(tmp_path / name, **SIMPLE).eval_step(make_batch())) == loss(reference)


@pytest.mark.parametrize("kind", ["qwen3_5", "mistral3"])
def test_an_adapter_that_changes_a_tower_merges_as_in_peft(tmp_path, kind):
    base = save_seeing(tmp_path / "base", kind)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    whole = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config)
    whole.save_pretrained(tmp_path / "adapter")
    with pytest.raises(FullpipeError, match="not in the language model; merge it first"):
        Pipeline(tmp_path / "adapter")
    merged = exported(tmp_path / "adapter", tmp_path / "merged", "--merge")
    expected = whole.merge_and_unload().state_dict()
    torch.testing.assert_close(AutoModelForImageTextToText.from_pretrained(merged).state_dict(), expected)


def test_an_adapter_from_before_experts_were_fused_merges_as_in_peft(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    tiny("mixtral", blocks=2, num_local_experts=2).save_pretrained(base)
    targets = ["q_proj", "w1", "w2", "w3"]
    peft.LoraConfig(r=2, target_modules=targets, base_model_name_or_path=str(base)).save_pretrained(adapter)
    tensors = {}
    for key, weight in load_file(base / "model.safetensors").items():
        if key.split(".")[-2] in targets:
            layer = f"base_model.model.{key.removesuffix('.weight')}"
            tensors[f"{layer}.lora_A.weight"] = 0.1 * torch.randn(2, weight.shape[1])
            tensors[f"{layer}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 2)
    save_file(tensors, adapter / "adapter_model.safetensors")
    merged = AutoModelForCausalLM.from_pretrained(exported(adapter, tmp_path / "merged", "--merge"))
    torch.testing.assert_close(merged.state_dict(), with_peft(base, adapter).merge_and_unload().state_dict())
    assert float(Pipeline(adapter, **SIMPLE).eval_step(make_batch())) == loss(merged)
