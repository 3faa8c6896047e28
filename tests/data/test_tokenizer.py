import pytest
from transformers import Gemma2Config, GPT2Config, LlamaConfig, Qwen3Config

from fullpipe.data.tokenizer import load_tokenizer
from fullpipe.errors import FullpipeError


@pytest.mark.parametrize("config", [LlamaConfig, GPT2Config, Qwen3Config, Gemma2Config])
def test_a_model_without_a_tokenizer_is_refused(tmp_path, config):
    config().save_pretrained(tmp_path)
    with pytest.raises(FullpipeError, match="has no tokenizer"):
        load_tokenizer(str(tmp_path))
