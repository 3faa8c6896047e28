"""The configs that ship with fullpipe."""

import pytest
from transformers import GPT2Config

from fullpipe.cli.options import MODEL_HELP
from fullpipe.data.tokenizer import load_tokenizer
from fullpipe.errors import FullpipeError
from fullpipe.models.loading.source import (
    BUILTIN_CONFIGS,
    build_meta_model,
    is_config_only,
    read_config,
    repo_or_folder,
)


@pytest.mark.parametrize(
    ("name", "billions"), list(zip(BUILTIN_CONFIGS, (8.03, 70.55, 405.85, 1008.0, 671.03, 235.09), strict=True))
)
def test_a_shape_has_its_published_size(name, billions):
    assert build_meta_model(name).num_parameters() / 1e9 == pytest.approx(billions, rel=1e-3)
    assert is_config_only(name) and name in MODEL_HELP


def test_they_train_on_bytes():
    assert len(load_tokenizer(repo_or_folder("llama3-8b")).encode("naïve.!", add_special_tokens=False)) == 8


def test_a_folder_of_the_same_name_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    GPT2Config().save_pretrained("gpt-1t")
    assert read_config("gpt-1t").model_type == "gpt2"


@pytest.mark.parametrize("name", ["meta-llama/Llama-3.1-70B", "llama-70b"])
def test_a_llama_that_is_out_of_reach_points_to_them(monkeypatch, name):
    def unreachable(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    with pytest.raises(FullpipeError, match="llama3-70b"):
        read_config(name)
