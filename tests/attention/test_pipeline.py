"""fullpipe's attention within a Pipeline, against the unsplit model with its own."""

import copy

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from fullpipe import FullpipeError, Pipeline
from fullpipe.attention import choice, interface
from fullpipe.config import PipelineConfig
from fullpipe.models import guard
from fullpipe.models.meta_model import MetaModel
from tests.oracle import assert_matches, make_batch, tiny

LENGTH = 23  # no other size of a tiny model
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
MLA = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 4}
MODELS = {
    "llama": {},
    "gpt2": {},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {"num_key_value_heads": 4, **MLA},
    "phi3": {"pad_token_id": 0, "original_max_position_embeddings": 16, "rope_parameters": LONGROPE},
}


def packed(*periods):
    batch = make_batch(len(periods), LENGTH, padded=False)
    return batch | {"position_ids": torch.arange(LENGTH) % torch.tensor(periods)[:, None]}


def padded(*spans):
    ids, places = make_batch(len(spans), LENGTH)["input_ids"], torch.arange(LENGTH)
    mask = torch.stack([(start <= places) & (places < stop) for start, stop in spans])
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


FULL, SPARSE = padded((0, 21), (2, 23)), padded((0, 6), (4, 11))


@pytest.fixture
def calls(monkeypatch):
    """The lengths of the documents in each call of the kernels."""
    seen, attend = [], interface.attend

    def watched(query, key, value, documents, **options):
        seen.append(documents.lengths)
        return attend(query, key, value, documents, **options)

    monkeypatch.setattr(interface, "attend", watched)
    return seen


@pytest.mark.parametrize("model_type", MODELS)
def test_each_kind_of_row_has_the_models_own_gradients(model_type, calls, monkeypatch):
    monkeypatch.setattr("fullpipe.attention.boundaries.REPACK_THRESHOLD", 0.75)  # for rows this short to stay in place
    model = tiny(model_type, 2, **copy.deepcopy(MODELS[model_type]))
    before = model.config._attn_implementation
    batches = [[batch] for batch in (packed(7, 11), FULL, SPARSE, make_batch(2, LENGTH, padded=False))]
    assert_matches(model, batches, attention="fullpipe", recompute=True)
    assert {(7, 7, 7, 2, 11, 11, 1), (21, -2, -2, 21), (5, 6, -1), (23, 23)} <= set(calls)
    assert model.config._attn_implementation == before


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen.add(tuple(getattr(result, "shape", ())))
        return result


@pytest.mark.parametrize(("attention", "square"), [("auto", False), ("SDPA", True), ("eager", True)])
def test_no_tensor_is_length_by_length(attention, square):
    pipe = Pipeline(tiny(blocks=2), attention=attention)
    with Shapes() as shapes:
        pipe.train_step([packed(7, 11), FULL])
        pipe.eval_step([packed(7, 11), FULL])
    assert any(shape.count(LENGTH) > 1 for shape in shapes.seen) == square


def test_what_boundaries_cannot_say_takes_the_models_own_path(calls):
    holes, whole = copy.deepcopy(FULL), make_batch(2, LENGTH, padded=False)
    holes["attention_mask"][0, 5] = 0
    prefix = torch.ones(LENGTH, LENGTH).tril().bool().index_fill(1, torch.arange(4), True).expand(2, 1, -1, -1)
    batches = [holes, FULL | {"labels": FULL["input_ids"]}, whole | {"attention_mask": prefix}]
    model = tiny(blocks=2)
    pipe = Pipeline(copy.deepcopy(model))
    calls.clear()
    assert_matches(model, [[batch] for batch in batches])
    assert pipe.generate([[3, 4, 5]], 4) == Pipeline(model, attention="sdpa").generate([[3, 4, 5]], 4)
    assert not calls and pipe.config._attn_implementation == "sdpa"


def test_a_loss_fn_may_read_the_padding():
    model = tiny(blocks=2)
    pipe = Pipeline(model, loss_fn=lambda logits, labels: logits.square().mean())
    logits = model(SPARSE["input_ids"], SPARSE["attention_mask"]).logits
    torch.testing.assert_close(pipe.eval_step([SPARSE]), logits.square().mean())


def test_a_balance_loss_counts_the_same_tokens():
    model = tiny("mixtral", 2, output_router_logits=True, router_aux_loss_coef=1.0)
    unlabelled = packed(7, 11)
    unlabelled["labels"][:, 5:] = -100
    assert_matches(model, [[SPARSE], [unlabelled]], attention="fullpipe")


def test_a_hook_sees_the_rows_as_they_were_given():
    model, shapes = tiny(blocks=2), []
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: shapes.append(output.shape[:2]))
    Pipeline(model).train_step([SPARSE])
    assert shapes[-1] == (2, LENGTH)


def test_attention_dropout_is_passed_on_and_replayed():
    def step(rate, recompute):
        pipe = Pipeline(tiny(blocks=2, attention_dropout=rate), attention="fullpipe", recompute=recompute)
        return pipe.train_step([packed(7, 11)]), [weight.grad for weight in pipe.parameters()]

    torch.testing.assert_close(step(0.5, False), step(0.5, True), rtol=0, atol=0)
    assert step(0.5, False)[0] != step(0.0, False)[0]


def test_one_graph_serves_every_packing():
    torch.compiler.reset()
    counters.clear()
    assert_matches(tiny(blocks=2), [[packed(7, 11)], [packed(3, 23)], [packed(2, 5)]], compile="aot_eager")
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("llama4_text", {"attention_chunk_size": 8192, "intermediate_size_mlp": 48}, "other results"),
        ("bloom", {}, "tiny copy|interface"),
        ("mamba", {}, "does not call"),
    ],
)
def test_a_mismatch_falls_back_and_says_so_once_or_is_refused(model_type, options, reason, caplog):
    choice.warn_once.cache_clear()
    model = tiny(model_type, 2, **options)
    for _ in range(2):
        assert_matches(copy.deepcopy(model), [[FULL]])
    assert caplog.text.count(f"This {model_type} model keeps its") == 1
    with pytest.raises(FullpipeError, match=f"attention='fullpipe' is not proved exact .*({reason})"):
        Pipeline(model, attention="FullPipe")


def own_attention(model, **options):
    meta_model = MetaModel(model, None, config=PipelineConfig.of(**options))
    choice.choose_attention(meta_model)
    return meta_model.uses_fullpipe_attention


def test_auto_leaves_what_the_user_chose_or_changed():
    model, eager = tiny(blocks=2), tiny(blocks=2, attn_implementation="eager")
    assert own_attention(model)
    assert not own_attention(model, attention="eager") and model.config._attn_implementation == "sdpa"
    assert not own_attention(eager)
    assert own_attention(eager, attention="fullpipe")
    layer = model.model.layers[1].self_attn
    layer.__class__ = type("Patched", (type(layer),), {"__module__": __name__})
    assert not own_attention(model)


@pytest.mark.parametrize("name", ["flash", "flash_attention_2", "flex_attention", "paged|eager"])
def test_an_attention_that_cannot_run_is_refused(name):
    with pytest.raises(FullpipeError, match=f"attention='{name.replace('|', '.')}'.*use 'auto'"):
        Pipeline(tiny(blocks=2), attention=name)


def test_a_verdict_is_found_once_and_draws_none_of_the_callers_numbers():
    config, trials = tiny(blocks=2).config, []

    def trial(model):
        trials.append(torch.is_grad_enabled())
        return float(torch.rand(()))

    state = torch.get_rng_state()
    with torch.inference_mode():
        assert guard.run_on_tiny_copy(config, trial) == guard.run_on_tiny_copy(copy.deepcopy(config), trial)
    assert trials == [True] and torch.equal(state, torch.get_rng_state())
