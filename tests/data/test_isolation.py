import pytest
import torch
from transformers import AutoConfig

from fullpipe.data.isolation import Isolation, detect_isolation
from fullpipe.errors import FullpipeError


@pytest.mark.parametrize(
    ("model_type", "rows"),
    {"llama": "packed", "gpt2": "packed", "mixtral": "packed", "mamba": "padded", "bloom": "padded"}.items(),
)
def test_which_models_keep_documents_apart(model_type, rows):
    state = torch.get_rng_state()
    assert detect_isolation(AutoConfig.for_model(model_type), 512) == Isolation(rows)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("seq_len", "rows"), [(4096, "packed"), (4097, "alone"), (131072, "alone")])
def test_rows_run_alone_only_where_a_long_one_would_change_the_rotary_table(seq_len, rows):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    assert (
        detect_isolation(AutoConfig.for_model("phi3", max_position_embeddings=131072, rope_parameters=rope), seq_len)[0]
        == rows
    )


def test_dynamic_scaling_that_never_sets_in_packs():
    rope = {"rope_type": "dynamic", "factor": 6.0}
    assert (
        detect_isolation(AutoConfig.for_model("llama", max_position_embeddings=32768, rope_parameters=rope), 32768)[0]
        == "packed"
    )


def test_a_model_that_sees_ahead_is_refused():
    with pytest.raises(FullpipeError, match="is_decoder"):
        detect_isolation(AutoConfig.for_model("bert"), 64)
    assert detect_isolation(AutoConfig.for_model("bert", is_decoder=True), 64).checked
