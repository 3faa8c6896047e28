"""A saved adapter over a base that each rank reads in part."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.sources import AdapterSource
from fullpipe.models.loading.origin import WeightSource
from fullpipe.models.tensors import state_with_aliases
from fullpipe.serving.loading import find_model
from fullpipe.serving.options import ModelOptions
from tests.oracle import tiny
from tests.serving.models import Tiny


def save_adapter(base, folder, **options):
    torch.manual_seed(1)
    config = LoraConfig(
        r=2, init_lora_weights=False, task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | options
    )
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("qwen3_moe", {"target_modules": ["q_proj"]}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_the_weights_are_those_that_peft_loads(tmp_path, model_type, options):
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8} if "moe" in model_type else {}
    tiny(model_type, blocks=2, **sizes).save_pretrained(tmp_path / "base")
    reference = save_adapter(tmp_path / "base", tmp_path / "adapter", **options)
    origin = WeightSource(AdapterSource(str(tmp_path / "base"), str(tmp_path / "adapter")))
    assert all(weight.is_meta for weight in origin.model.parameters())
    read = origin.read(dict.fromkeys(state_with_aliases(origin.model), torch.float32))
    torch.testing.assert_close(
        read, {name: t for name, (t, _) in state_with_aliases(reference).items()}, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("sizes", "message"), [({"blocks": 1}, "has no"), ({"blocks": 3}, "lacks"), ({"hidden_size": 16}, r"is \[.*, not")]
)
def test_another_models_adapter_is_refused(tmp_path, sizes, message):
    tiny(blocks=2).save_pretrained(tmp_path / "base")
    save_adapter(tmp_path / "base", tmp_path / "adapter", target_modules=["q_proj"])
    tiny(**{"blocks": 2} | sizes).save_pretrained(tmp_path / "other")
    with pytest.raises(FullpipeError, match=f"does not fit.*{message}"):
        WeightSource(AdapterSource(str(tmp_path / "other"), str(tmp_path / "adapter")))


def test_an_adapter_names_its_base(tmp_path):
    def find(model, adapter=None):
        return find_model(ModelOptions(model, adapter=adapter)).model

    base, adapter = str(Tiny(tmp_path / "base").folder), str(tmp_path / "adapter")
    save_adapter(base, adapter)
    assert find(adapter) == find(base, adapter) == AdapterSource(base, adapter)
    with pytest.raises(FullpipeError, match="and so is --adapter"):
        find(adapter, adapter)
    with pytest.raises(FullpipeError, match="no weights"):
        find("llama3-8b")
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": f"{base}-moved"}))
    with pytest.raises(FullpipeError, match="--model BASE --adapter"):
        find(adapter)
