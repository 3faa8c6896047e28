import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from fullpipe.checkpoint.pretrained.model import save_pretrained
from fullpipe.errors import FullpipeError
from fullpipe.models.loading.source import build_meta_model
from fullpipe.models.loading.tensors import TensorLoader

SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
OPTIONS = {
    "llama": {"intermediate_size": 48, "tie_word_embeddings": True},
    "mixtral": {"intermediate_size": 48, "num_key_value_heads": 2, "num_local_experts": 12},
    "gpt_neox": {"intermediate_size": 48},
    "gpt2": {},
}


def tiny(model_type="llama"):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SMALL, **OPTIONS[model_type]))


def weights(model):
    return dict(model.named_parameters())


def stored(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def assert_opens_as(folder, model):
    opened, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    assert opened.config.architectures == [type(model).__name__]
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)
    return opened


def copy_by_stage(source, target, broken_rank=None):
    """Rank 0 copies block 0, rank 1 nothing, and rank 2 the rest. Returns the error, if there is one."""
    model, rank = build_meta_model(source), dist.get_rank()
    names = [name for name in weights(model) if rank == (0 if ".0." in name else 2)]
    tensors = TensorLoader(source, model).load(names) if names else {}
    try:
        save_pretrained(target / "elsewhere" if rank == broken_rank else target, model, tensors, dist.group.WORLD)
    except FullpipeError as error:
        return str(error)
    return None


@pytest.mark.parametrize("model_type", OPTIONS)
def test_ranks_write_what_transformers_writes(ranks, tmp_path, model_type):
    model = tiny(model_type)
    model.save_pretrained(tmp_path / "in")
    assert ranks(3).run(copy_by_stage, tmp_path / "in", tmp_path / "out") == [None] * 3
    torch.testing.assert_close(stored(tmp_path / "out"), stored(tmp_path / "in"), rtol=0, atol=0)
    assert_opens_as(tmp_path / "out", model)


def test_one_ranks_failure_is_raised_on_all(ranks, tmp_path):
    source = tmp_path / "in"
    tiny().save_pretrained(source)
    for target, broken_rank, message in [
        (source, None, "overwrite=True"),
        (source / "config.json" / "out", None, "rank 0 cannot save"),
        (tmp_path / "out", 2, "rank 2 does not see"),
    ]:
        errors = ranks(3).run(copy_by_stage, source, target, broken_rank)
        assert len(set(errors)) == 1 and message in errors[0]
    assert not contents(tmp_path / "out")


def test_configs_describe_what_was_saved(tmp_path):
    model = tiny()
    model.generation_config.top_p = 0.5
    save_pretrained(tmp_path, model, {name: weight.bfloat16() for name, weight in weights(model).items()}, None)
    assert model.config.architectures is None and model.config.dtype != torch.bfloat16
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    assert assert_opens_as(tmp_path, model).generation_config.top_p == 0.5


def test_a_model_from_from_pretrained_keeps_its_layout(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "in", save_original_format=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "in")
    model.save_pretrained(tmp_path / "theirs")
    save_pretrained(tmp_path / "ours", model, weights(model), None)
    torch.testing.assert_close(stored(tmp_path / "ours"), stored(tmp_path / "theirs"), rtol=0, atol=0)


def test_overwriting_leaves_no_stale_weights(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    for max_bytes in (10**9, 10_000, 30_000, 10**9):
        model = tiny()
        save_pretrained(tmp_path, model, weights(model), None, overwrite=True, max_shard_bytes=max_bytes)
        assert_opens_as(tmp_path, model)
        sizes = [sum(t.nbytes for t in load_file(file).values()) for file in tmp_path.glob("*.safetensors")]
        assert max(sizes) <= max_bytes and sum(sizes) == 4 * model.num_parameters()
    assert set(contents(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}


def test_a_failed_overwrite_keeps_the_old_model(tmp_path):
    tiny().save_pretrained(tmp_path)
    before, model = contents(tmp_path), tiny()
    unreadable = weights(model) | {"model.layers.1.mlp.up_proj.weight": torch.empty(48, 32, device="meta")}
    with pytest.raises(FullpipeError, match="cannot save"):
        save_pretrained(tmp_path, model, unreadable, None, overwrite=True, max_shard_bytes=10_000)
    assert contents(tmp_path) == before


def test_a_weight_that_no_rank_writes_is_an_error(tmp_path):
    model = tiny()
    with pytest.raises(FullpipeError, match=r"no rank was given model\.norm\.weight"):
        save_pretrained(tmp_path, model, {k: v for k, v in weights(model).items() if k != "model.norm.weight"}, None)
