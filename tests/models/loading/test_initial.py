import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaPreTrainedModel
from transformers.models.llama.modeling_llama import LlamaMLP

from fullpipe import Pipeline
from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.loading.initial import initial_tensors
from fullpipe.models.loading.source import build_meta_model, is_config_only
from fullpipe.models.tensors import state_with_aliases
from tests.oracle import make_batch, tiny, world_size


def initial(config, seed=0):
    model = build_meta_model(config)
    return initial_tensors(model, list(state_with_aliases(model)), seed)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "mamba"])
def test_statistics_are_those_of_from_config(model_type):
    reference = tiny(model_type, blocks=3, hidden_size=128)
    random_state = torch.get_rng_state()
    values = initial(reference.config)
    assert torch.equal(torch.get_rng_state(), random_state)
    for name, expected in reference.named_parameters():
        if expected.std() == 0 or "A_log" in name:
            assert torch.equal(values[name], expected), name
        else:
            error = 6 * expected.std() / expected.numel() ** 0.5
            assert abs(values[name].mean() - expected.mean()) < error, name
            assert abs(values[name].std() - expected.std()) < error, name


def weights_of(source, **options):
    pipe = Pipeline(source, pp=world_size(), microbatches=4, **options)
    return {name: weight.tolist() for name, weight in pipe.named_parameters()}, pipe.train_step(make_batch()).item()


@pytest.mark.sweep
def test_every_layout_starts_from_the_same_weights(ranks, tmp_path):
    config = tiny(tie_word_embeddings=True, pad_token_id=0).config
    config.save_pretrained(tmp_path)
    whole, loss = weights_of(config, seed=3)
    for size, source, options in [
        (2, tmp_path, {"schedule": "zbv"}),
        (2, tmp_path / "config.json", {"schedule": "1f1b", "partition": [5, 0]}),
        (4, config, {"schedule": "1f1b"}),
    ]:
        for own, own_loss in ranks(size).run(weights_of, source, seed=3, **options):
            assert own == {name: whole[name] for name in own} and own_loss == pytest.approx(loss, rel=1e-5)
    assert not any(whole["model.embed_tokens.weight"][0])
    drawn = [str(weight) for name, weight in whole.items() if "proj" in name]
    drawn += [str(weight) for name, weight in weights_of(config, seed=4)[0].items() if "proj" in name]
    assert len(set(drawn)) == len(drawn) == 2 * 5 * 7


def test_only_the_block_that_is_asked_for_gets_memory(monkeypatch):
    model, real, rule = build_meta_model(tiny().config), set(), compat.initialize_module

    def spy(owner, module):
        real.update(name for name, weight in module.named_parameters() if module is owner and not weight.is_meta)
        rule(owner, module)

    monkeypatch.setattr(compat, "initialize_module", spy)
    assert len(initial_tensors(model, ["model.layers.3.mlp.up_proj.weight"], 0)) == 1
    assert real and all("layers.3." in name for name in real)


def add_to_mlp(monkeypatch, make):
    construct = LlamaMLP.__init__

    def init(self, config):
        construct(self, config)
        self.extra = nn.Parameter(make(512))

    monkeypatch.setattr(LlamaMLP, "__init__", init)


def test_a_constructors_values_survive_and_rules_may_scale_them(monkeypatch):
    add_to_mlp(monkeypatch, lambda size: 5 + torch.randn(size))
    rule = LlamaPreTrainedModel._init_weights

    def doubling(self, module):
        rule(self, module)
        if isinstance(module, LlamaMLP):
            module.extra.mul_(2)

    monkeypatch.setattr(LlamaPreTrainedModel, "_init_weights", doubling)
    config, name = tiny(blocks=2).config, "model.layers.1.mlp.extra"
    values = initial(config)
    assert values[name].mean() == pytest.approx(10, abs=0.5)
    assert not torch.equal(values[name], values["model.layers.0.mlp.extra"])
    assert torch.equal(values[name], initial_tensors(build_meta_model(config), [name], 0)[name])
    assert not any(weight.is_meta for weight in AutoModelForCausalLM.from_config(config).parameters())


def test_a_weight_that_nothing_sets_is_refused(monkeypatch):
    add_to_mlp(monkeypatch, lambda size: torch.empty(size))
    with pytest.raises(FullpipeError, match=r"layers\.0\.mlp\.extra uninitialised"):
        initial(tiny(blocks=1).config)


def test_a_hub_name_or_unreadable_weights_are_no_fresh_start(tmp_path, monkeypatch):
    tiny().config.save_pretrained(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert is_config_only(tmp_path) and not is_config_only("someone/only-a-config")
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(FullpipeError, match="pickled"):
        Pipeline(tmp_path)
