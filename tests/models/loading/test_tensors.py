import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from fullpipe.errors import FullpipeError
from fullpipe.models.loading.source import build_meta_model
from fullpipe.models.loading.tensors import TensorLoader, has_weights

SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
OPTIONS = {
    "llama": {**GROUPED, "tie_word_embeddings": True},
    "mixtral": {**GROUPED, "num_local_experts": 12},
    "qwen3_moe": {**GROUPED, "num_experts": 12, "moe_intermediate_size": 16},
    "deepseek_v3": {"moe_intermediate_size": 8, "n_routed_experts": 16, "first_k_dense_replace": 0},
    "gpt_neox": {"intermediate_size": 48},
    "gpt2": {},
}
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def save(folder, model_type, shard_size="1GB", dtype=torch.float32, **options):
    config = AutoConfig.for_model(model_type, **(SMALL | OPTIONS[model_type] | options))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model.state_dict()


def edit(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_loads_as_transformers(source, dtype=torch.float32):
    expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(dtype).state_dict()
    model = build_meta_model(source)
    for names in (list(expected)[0::2], list(expected)[1::2]):
        loaded = TensorLoader(source, model, dtype).load(names)
        assert list(loaded) == names
        for name, tensor in loaded.items():
            assert tensor.dtype == expected[name].dtype and torch.equal(tensor, expected[name]), name
            assert tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    assert all(parameter.is_meta for parameter in model.parameters())


def assert_refused(folder, message):
    model = build_meta_model(folder)
    with pytest.raises(FullpipeError, match=message) as caught:
        TensorLoader(folder, model).load(list(model.state_dict()))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("model_type", OPTIONS)
def test_tiny_models(tmp_path, model_type):
    save(tmp_path, model_type, "40KB")
    assert_loads_as_transformers(tmp_path)


@pytest.mark.parametrize(("stored", "asked"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_floats_are_cast(tmp_path, stored, asked):
    save(tmp_path, "mixtral", dtype=stored)
    assert_loads_as_transformers(tmp_path, asked)


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "EleutherAI/pythia-70m"]
)
def test_published_models(name):
    assert has_weights(name)
    assert_loads_as_transformers(name)


def test_checkpoint_without_the_base_models_prefix(tmp_path):
    state = save(tmp_path, "gpt2")
    bare = {key.removeprefix("transformer."): tensor for key, tensor in state.items() if key != HEAD}
    save_file(bare, tmp_path / "model.safetensors")
    assert_loads_as_transformers(tmp_path)


@pytest.mark.parametrize("held", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_weight_loads_under_any_name_into_stand_ins(tmp_path, held):
    weight = save(tmp_path, "llama")[HEAD]
    save_file({name: weight.clone() for name in held}, tmp_path / "model.safetensors")
    model = build_meta_model(tmp_path)
    for module in (model.lm_head, model.model.embed_tokens):
        module.weight = torch.nn.Parameter(torch.tensor(torch.nan).expand(weight.shape))
    for name in (EMBEDDING, HEAD):
        assert torch.equal(TensorLoader(tmp_path, model).load([name])[name], weight)


def test_only_the_needed_shards_are_opened(tmp_path):
    state = save(tmp_path, "llama", "10KB")
    needed = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"][NORM]
    for shard in tmp_path.glob("*.safetensors"):
        if shard.name != needed:
            shard.unlink()
    assert torch.equal(TensorLoader(tmp_path, build_meta_model(tmp_path)).load([NORM])[NORM], state[NORM])
    assert_refused(tmp_path, "lacks its file model-0")


@pytest.mark.parametrize(
    ("model_type", "change", "message"),
    [
        ("llama", lambda t: t.pop(NORM), f"lack {NORM}"),
        ("llama", lambda t: t.update({NORM: torch.ones(1)}), r"is \[1\] .* but \[32\]"),
        ("llama", lambda t: t.update({HEAD: t[EMBEDDING] + 1}), "tie_word_embeddings"),
        ("llama", lambda t: t.update({NORM: t[NORM].to(torch.int8)}), "quantized"),
        ("llama", lambda t: t.update({NORM: t[NORM].to(torch.float8_e4m3fn)}), "quantized"),
        ("mixtral", lambda t: t.pop("model.layers.1.block_sparse_moe.experts.3.w1.weight"), "hold 11 .* needs 12"),
        ("mixtral", lambda t: [t.pop(key) for key in list(t) if ".w3." in key], "do not convert"),
    ],
)
def test_wrong_weights_are_refused(tmp_path, model_type, change, message):
    save(tmp_path, model_type)
    edit(tmp_path, change)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize("keep", [0, 100, -1])
def test_a_truncated_file_is_refused(tmp_path, keep):
    save(tmp_path, "llama")
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    assert_refused(tmp_path, "truncated")


def test_a_quantized_config_is_refused(tmp_path):
    save(tmp_path, "llama", quantization_config={"quant_method": "gptq", "bits": 4})
    assert_refused(tmp_path, "quantized")


def test_pickles_count_as_weights_but_are_never_opened(tmp_path):
    save(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    assert not has_weights(tmp_path)
    assert_refused(tmp_path, "has neither")
    (tmp_path / "pytorch_model.bin").touch()
    assert has_weights(tmp_path)
    assert_refused(tmp_path, "only pickled")


PEAK = """
import re, sys
from pathlib import Path
from fullpipe.models.loading.tensors import TensorLoader
from fullpipe.models.loading.source import build_meta_model

def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

model = build_meta_model(sys.argv[1])
idle = status("VmRSS")
tensors = TensorLoader(sys.argv[1], model).load([name for name in model.state_dict() if ".layers.1." in name])
print((status("VmHWM") - idle) / sum(tensor.nbytes for tensor in tensors.values()))
"""


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_near_the_share(tmp_path):
    save(tmp_path, "mixtral", dtype=torch.bfloat16, hidden_size=512, intermediate_size=1024, num_local_experts=32)
    result = subprocess.run([sys.executable, "-c", PEAK, tmp_path], capture_output=True, text=True, check=True)
    assert float(result.stdout) < 1.3
