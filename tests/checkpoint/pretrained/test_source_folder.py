"""The saved folder is the source folder with new weights."""

import json
import shutil
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from fullpipe import Pipeline
from fullpipe.checkpoint.pretrained.configs import apply_config_diff
from fullpipe.checkpoint.pretrained.export import export
from fullpipe.checkpoint.pretrained.model import save_pretrained
from fullpipe.checkpoint.pretrained.side_files import select_model_files
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.names import original_names
from fullpipe.models.loading.source import build_meta_model
from fullpipe.models.tiny import build_tiny_copy
from tests.architectures import default_config
from tests.oracle import make_batch, reference_step, tiny, world_size
from tests.vision_language import TYPES, tiny_vision_language

BATCH = make_batch(rows=4, vocabulary=60)


def stored(folder):
    return {key: t.clone() for file in folder.glob("*.safetensors") for key, t in load_file(file).items()}


def restore(folder, tensors):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def fields(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def layout(tensors):
    return {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}


def assert_equal(tensors, expected):
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


def trained(source, **options):
    pipe = Pipeline(source, microbatches=2, **options)
    pipe.train_step(BATCH)
    torch.optim.SGD(pipe.parameters(), lr=0.1).step()
    return pipe


def train_and_save(source, out, options):
    pipe = trained(source, pp=world_size() // options.get("tp", options.get("dp", 1)), **options)
    pipe.save_pretrained(out)
    return pipe.eval_step(BATCH).item()


@pytest.fixture
def source(tmp_path):
    """In bf16 but for one norm, with a layer that transformers does not load."""
    tiny(blocks=2).bfloat16().save_pretrained(tmp_path / "in")
    tensors = stored(tmp_path / "in")
    tensors |= {"model.norm.weight": tensors["model.norm.weight"].float(), "mtp.steps": torch.arange(3)}
    tensors |= {"mtp.fc.weight": torch.randn(4, 4).half(), "mtp.fp8": torch.ones(4).to(torch.float8_e4m3fn)}
    restore(tmp_path / "in", tensors)
    return tmp_path / "in"


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("model_type", TYPES)
def test_a_vision_language_model_trains_its_text_and_keeps_the_rest(tmp_path, model_type):
    source, out = tmp_path / "in", tmp_path / "out"
    tiny_vision_language(model_type).bfloat16().save_pretrained(source)
    reference = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32).train()
    expected, weights = reference_step(reference, BATCH), dict(reference.named_parameters())

    pipe = Pipeline(source, microbatches=2)
    torch.testing.assert_close(pipe.train_step(BATCH), expected, rtol=1e-5, atol=0)
    names = original_names(build_meta_model(source), source)
    gradients = {names[name]: weight.grad for name, weight in pipe.named_parameters() if weight.grad is not None}
    assert gradients.keys() == {name for name, weight in weights.items() if weight.grad is not None}
    for name, gradient in gradients.items():
        assert (gradient - weights[name].grad).norm() <= 1e-4 * weights[name].grad.norm(), name
    torch.optim.SGD(pipe.parameters(), lr=0.1).step()
    pipe.save_pretrained(out)

    before, after = stored(source), stored(out)
    assert after.keys() == before.keys() and fields(out)["architectures"] == [type(reference).__name__]
    tower = [key for key in before if "vis" in key or "projector" in key]
    assert tower
    assert_equal([after[key] for key in tower], [before[key] for key in tower])
    opened, info = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert not any(info.values()), info
    torch.testing.assert_close(opened(**BATCH).loss, pipe.eval_step(BATCH), rtol=1e-5, atol=0)


@pytest.mark.parametrize("model_type", ["mistral3", "qwen2_5_vl", "llava"])
def test_a_vision_language_model_generates(tmp_path, model_type):
    model = tiny_vision_language(model_type, blocks=2).eval()
    model.save_pretrained(tmp_path)
    prompts = [[5, 6, 7, 8], [20, 21]]
    expected = [model.generate(input_ids=torch.tensor([p]), max_new_tokens=4)[0, len(p) :].tolist() for p in prompts]
    assert Pipeline(tmp_path, inference=True).generate(prompts, 4) == expected


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "options"),
    [("mistral3", {}), ("qwen3_5", {}), ("llava", {"dp": 2, "fsdp": True}), ("qwen2_5_vl", {"tp": 2})],
)
def test_ranks_save_a_vision_language_model(ranks, tmp_path, model_type, options):
    tiny_vision_language(model_type).save_pretrained(tmp_path / "in", max_shard_size="100KB")
    loss, _ = ranks(2).run(train_and_save, tmp_path / "in", tmp_path / "out", options)
    assert layout(stored(tmp_path / "out")) == layout(stored(tmp_path / "in"))
    assert fields(tmp_path / "out") == fields(tmp_path / "in")
    opened = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert opened(**BATCH).loss.item() == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("form", ["unprefixed", "stored head", "only the head", "per expert", "fused"])
def test_tensors_keep_their_names(tmp_path, form):
    source, out = tmp_path / "in", tmp_path / "out"
    experts = form in ("per expert", "fused")
    model = tiny("mixtral", blocks=2, num_local_experts=12) if experts else tiny("gpt2", blocks=2)
    model.save_pretrained(source, save_original_format=form != "fused")
    tensors = stored(source)
    if form == "unprefixed":
        tensors = {key.removeprefix("transformer."): t for key, t in tensors.items()} | {"h.0.attn.bias": torch.ones(2)}
    elif not experts:
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()
        if form == "only the head":
            del tensors["transformer.wte.weight"]
    restore(source, tensors)
    pipe = trained(source)
    pipe.save_pretrained(out)
    assert layout(stored(out)) == layout(tensors)
    assert_equal(dict(AutoModelForCausalLM.from_pretrained(out).named_parameters()), dict(pipe.named_parameters()))


def test_a_run_in_bf16_keeps_each_type(source, tmp_path):
    pipe = trained(source, dtype=torch.bfloat16)
    pipe.save_pretrained(tmp_path / "out")
    before, after = stored(source), stored(tmp_path / "out")
    assert layout(after) == layout(before) and fields(tmp_path / "out") == fields(source)
    assert_equal(after, before | {name: weight.to(before[name].dtype) for name, weight in pipe.named_parameters()})


def test_a_run_in_fp32_keeps_fp32_for_what_it_trained(source, tmp_path):
    pipe = Pipeline(source, microbatches=2)
    dict(pipe.named_parameters())["lm_head.weight"].requires_grad_(False)
    pipe.save_pretrained(tmp_path / "out")
    weights = {name: weight for name, weight in pipe.named_parameters() if weight.requires_grad}
    assert_equal(stored(tmp_path / "out"), stored(source) | weights)
    assert fields(tmp_path / "out") == fields(source) | {"dtype": "float32"}


def test_dtype_overrides_and_fp16_must_not_overflow(source, tmp_path):
    pipe = trained(source, dtype=torch.bfloat16)
    pipe.save_pretrained(tmp_path / "out", dtype=torch.float16)
    assert {t.dtype for t in stored(tmp_path / "out").values()} == {torch.float16, torch.int64, torch.float8_e4m3fn}
    assert fields(tmp_path / "out")["dtype"] == "float16"
    dict(pipe.named_parameters())["lm_head.weight"].data[0, 0] = 1e6
    with pytest.raises(FullpipeError, match=r"lm_head\.weight has values too large for fp16"):
        pipe.save_pretrained(tmp_path / "large", dtype=torch.float16)
    with pytest.raises(FullpipeError, match="dtype='bf16'"):
        pipe.save_pretrained(tmp_path / "large", dtype="bf16")


def test_an_adapter_is_saved_in_the_type_asked_for(source, tmp_path):
    trained(source, lora_rank=2).save_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert {tensor.dtype for tensor in stored(tmp_path / "out").values()} == {torch.bfloat16}


def test_the_config_keeps_its_keys(tmp_path):
    source = tmp_path / "in"
    tiny("mixtral", blocks=2).bfloat16().save_pretrained(source)
    old = {key: value for key, value in fields(source).items() if key not in ("rope_parameters", "dtype")}
    old |= {"rope_theta": 5e5, "rope_scaling": None, "torch_dtype": "bfloat16", "transformers_version": "4.40.0"}
    (source / "config.json").write_text(json.dumps(old))
    trained(source, balance_loss=0.5).save_pretrained(tmp_path / "out")
    changes = {"torch_dtype": "float32", "output_router_logits": True, "router_aux_loss_coef": 0.5}
    assert fields(tmp_path / "out") == old | changes


@pytest.mark.parametrize("has_file", [True, False])
def test_stop_tokens_reach_the_generation_config(source, tmp_path, has_file):
    (source / "generation_config.json").unlink()
    if has_file:
        (source / "generation_config.json").write_text('{"eos_token_id": 2, "top_k": 50, "mine": 1}')
    pipe = Pipeline(source)
    pipe.save_pretrained(tmp_path / "same")
    assert files(tmp_path / "same") == files(source)
    pipe._local_model.model.generation_config.eos_token_id = [2, 9]
    pipe.save_pretrained(tmp_path / "out")
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 9]
    if has_file:
        assert fields(tmp_path / "out", "generation_config.json") == {"eos_token_id": [2, 9], "top_k": 50, "mine": 1}


def test_side_files_are_copied_and_old_weights_named(source):
    put(source, "tokenizer.model", "preprocessor_config.json", "LICENSE", "additional_chat_templates/tool_use.jinja")
    wanted = files(source)
    put(source, "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "trainer_state.json", ".git/HEAD", ".env")
    pipe = Pipeline(source)
    for _ in range(2):
        with pytest.warns(UserWarning, match=r": onnx/, pytorch_model\.bin, trainer_state\.json\.$"):
            pipe.save_pretrained(source / "tuned", overwrite=True)
        assert files(source / "tuned") == wanted
    assert (source / "tuned" / "tokenizer.model").read_text() == "tokenizer.model"


def test_tensors_outside_the_index_are_kept_unless_they_are_old_weights(source, tmp_path):
    save_file({"draft.weight": torch.ones(2)}, source / "draft.safetensors")
    save_file({"output.weight": torch.ones(2)}, source / "consolidated.safetensors")
    shutil.copy(source / "model.safetensors", source / "ema.safetensors")
    save_file({"log_probs": torch.ones(2)}, source / "private.safetensors")
    with pytest.warns(UserWarning, match=r": consolidated\.safetensors, ema\.safetensors, private\.safetensors\.$"):
        Pipeline(source).save_pretrained(tmp_path / "out")
    assert (tmp_path / "out" / "draft.safetensors").read_bytes() == (source / "draft.safetensors").read_bytes()


def test_a_tokenizer_that_was_saved_first_stays(source, tmp_path):
    put(source, "tokenizer_config.json", "chat_template.jinja")
    (tmp_path / "tokenizer_config.json").write_text("mine")
    with pytest.warns(UserWarning, match=r"not copied: tokenizer_config\.json, chat_template\.jinja"):
        Pipeline(source).save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer_config.json").read_text() == "mine" and "chat_template.jinja" not in files(tmp_path)


def test_saving_over_the_source(source):
    put(source, "tokenizer.model", "onnx/model.onnx")
    before, names, pipe = stored(source), files(source), trained(source)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            pipe.save_pretrained(source, overwrite=True)
    assert files(source) == names
    assert_equal(stored(source), before | dict(pipe.named_parameters()))


def save_after_a_move(source, moved, out):
    pipe = trained(source, pp=world_size())
    if pipe.rank == 0:
        source.rename(moved)
    loss = pipe.eval_step(BATCH).item()
    with pytest.raises(FullpipeError, match=r"not be a whole model.* kept in .*out-checkpoint.* --base FOLDER"):
        pipe.save_pretrained(out)
    return loss


def test_a_source_that_has_moved_leaves_a_checkpoint_and_no_incomplete_model(ranks, tmp_path):
    source, moved, out, kept = (tmp_path / name for name in ("in", "moved", "out", "out-checkpoint"))
    tiny_vision_language("qwen3_5").save_pretrained(source)
    put(source, "LICENSE")
    loss, _ = ranks(2).run(save_after_a_move, source, moved, out)
    with pytest.raises(FullpipeError, match="--base, or add --without-source"):
        export(kept, out)
    assert not out.exists()
    export(kept, out, base=str(moved))
    assert files(out) >= {"LICENSE"} and stored(out).keys() == stored(moved).keys()
    assert AutoModelForImageTextToText.from_pretrained(out)(**BATCH).loss.item() == pytest.approx(loss, rel=1e-5)
    assert "lacks what only" in export(kept, tmp_path / "text", without_source=True)[0]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "text")(**BATCH).loss.item() == pytest.approx(loss, rel=1e-5)


def test_a_source_that_has_lost_a_file_or_changed_an_untrained_tensor_is_refused(source, tmp_path):
    put(source, "LICENSE")
    pipe = Pipeline(source)
    (source / "LICENSE").unlink()
    with pytest.raises(FullpipeError, match=r"it lacks LICENSE.* kept in .*out-checkpoint;"):
        pipe.save_pretrained(tmp_path / "out")
    put(source, "LICENSE")
    restore(source, stored(source) | {"mtp.steps": torch.ones(3)})
    with pytest.raises(FullpipeError, match=r"such as mtp\..* have changed.* kept in .*out-checkpoint-2;"):
        pipe.save_pretrained(tmp_path / "out")


def test_a_source_that_had_only_the_loaded_weights_may_go(tmp_path):
    tiny(blocks=1).save_pretrained(tmp_path / "in")
    pipe = trained(tmp_path / "in")
    shutil.rmtree(tmp_path / "in")
    with pytest.warns(UserWarning, match="has the names and types that transformers gives"):
        pipe.save_pretrained(tmp_path / "out")
    assert_equal(stored(tmp_path / "out"), dict(pipe.named_parameters()))


def test_only_a_models_own_files_are_copied_and_without_paths_or_tokens(source, tmp_path):
    put(source, "LICENSE.txt", "vocab.json")
    (source / "config.json").write_text(json.dumps(fields(source) | {"_name_or_path": "/home/me/base"}))
    settings = {"model_max_length": 9, "name_or_path": "/home/me/base", "vocab_file": "/home/me/v", "token": "hf_abc"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    own = files(source)
    put(source, "train.jsonl", "notes/keys.txt", "api_tokens.json", "train.py", "LICENSE_KEY.txt", "vocab.csv")
    for name, options in (("whole", {}), ("adapter", {"lora_rank": 2})):
        Pipeline(source, **options).save_checkpoint(tmp_path / name)
        export(tmp_path / name, tmp_path / f"{name}-out", merge=bool(options))
    with pytest.warns(UserWarning, match=r"no part of the model: .*notes/, train\.jsonl"):
        Pipeline(source).save_pretrained(tmp_path / "saved")
    for out in (tmp_path / name for name in ("saved", "whole-out", "adapter-out")):
        assert files(out) == own and "_name_or_path" not in fields(out)
        assert fields(out, "tokenizer_config.json") == {"model_max_length": 9}


@pytest.mark.parametrize("source_dtype", [torch.float32, torch.bfloat16])
def test_what_transformers_keeps_in_fp32_is_not_rounded(tmp_path, source_dtype):
    source, biases = tmp_path / "in", 1 + torch.arange(8) / 1000
    model = build_tiny_copy(default_config("glm4_moe"), 2, 0)
    model.to(source_dtype).save_pretrained(source)
    (key, *_) = (key for key in stored(source) if key.endswith("e_score_correction_bias"))
    biases = biases[: len(stored(source)[key])]
    restore(source, stored(source) | {key: biases, "mtp.gate.e_score_correction_bias": biases.clone()})
    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    Pipeline(theirs.from_pretrained(source, dtype=torch.float32)).save_pretrained(
        tmp_path / "object", dtype=torch.bfloat16
    )
    pipe = Pipeline(source)
    pipe.save_pretrained(tmp_path / "saved", dtype=torch.bfloat16)
    pipe.save_checkpoint(tmp_path / "whole")
    Pipeline(source, lora_rank=2).save_checkpoint(tmp_path / "adapter")
    export(tmp_path / "whole", tmp_path / "exported", "bf16")
    export(tmp_path / "adapter", tmp_path / "merged", "bf16", merge=True)
    theirs.save_pretrained(tmp_path / "theirs")
    for name in ("object", "saved", "exported", "merged"):
        tensors = stored(tmp_path / name)
        assert_equal([tensors[key], tensors.pop("mtp.gate.e_score_correction_bias", biases)], [biases, biases])
        assert layout(tensors) == layout(stored(tmp_path / "theirs")), name
        assert fields(tmp_path / name)["dtype"] == "bfloat16"


def test_a_config_file_brings_only_its_tokenizer(tmp_path):
    tiny(blocks=2).config.to_json_file(tmp_path / "small.json")
    put(tmp_path, "tokenizer.json", "notes.txt")
    pipe = trained(tmp_path / "small.json")
    pipe.save_pretrained(tmp_path / "out")
    assert files(tmp_path / "out") == {"config.json", "model.safetensors", "tokenizer.json"}
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert opened.config.architectures == ["LlamaForCausalLM"]
    assert_equal(dict(opened.named_parameters()), dict(pipe.named_parameters()))


@pytest.mark.parametrize("model_type", ["qwen3_5", "mistral3"])
def test_towers_that_never_had_weights_are_said_to_be_missing(tmp_path, model_type):
    tiny_vision_language(model_type).config.save_pretrained(tmp_path / "in")
    with pytest.warns(UserWarning, match="holds only the language model"):
        trained(tmp_path / "in").save_pretrained(tmp_path / "out")
    Pipeline(tmp_path / "out")


def test_a_grown_vocabulary_reaches_the_text_config(tmp_path):
    tiny_vision_language("qwen3_5").save_pretrained(tmp_path / "in")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "in")
    model.resize_token_embeddings(140, mean_resizing=False)
    save_pretrained(tmp_path / "out", model, dict(model.named_parameters()), None, source=str(tmp_path / "in"))
    opened = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert_equal(opened.lm_head.weight, model.lm_head.weight)


@pytest.mark.sweep
def test_a_hub_model_keeps_its_files_and_keys(tmp_path):
    Pipeline("distilbert/distilgpt2", inference=True).save_pretrained(tmp_path)
    assert {"merges.txt", "vocab.json"} < files(tmp_path) and "pytorch_model.bin" not in files(tmp_path)
    assert "transformer.h.0.attn.bias" in stored(tmp_path) and "task_specific_params" in fields(tmp_path)


FIELDS = st.dictionaries(st.sampled_from("abcd"), st.integers(0, 2))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(FIELDS, FIELDS, FIELDS, st.booleans())
def test_a_patch_changes_what_differs_and_nothing_else(stored, defaults, changes, nested):
    old = defaults | stored
    expected = stored | {key: value for key, value in changes.items() if old.get(key) != value}
    wrap = (lambda text: {"text_config": text}) if nested and stored else dict
    assert apply_config_diff(wrap(stored), {"text_config": old}, {"text_config": old | changes}) == wrap(expected)


def test_a_models_own_code_is_what_its_configs_name_and_that_imports(tmp_path):
    texts = {
        "config.json": '{"auto_map": {"AutoConfig": "configuration.Config"}}',
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["tokenization.Tokenizer", null]}}',
        "configuration.py": "from .layers import x\nfrom . import kernels",
        "tokenization.py": "FILES = {'vocab_file': 'pieces.model', 'example': 'train.jsonl'}",
    }
    texts |= dict.fromkeys(("layers.py", "kernels.py", "pieces.model", "NOTICE", "LICENSE-MODEL", "USE_POLICY.md"), "")
    others = ["train.py", "train.jsonl", "run.json", "tokenizer/tokenizer.json", "model/README.md", "a/b.tiktoken"]
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert select_model_files([*texts, *others], tmp_path.joinpath) == sorted(texts.keys() - {"config.json"})
