import copy

import pytest
import torch

import fullpipe
from fullpipe.models.tiny import build_tiny_copy
from tests.architectures import default_config
from tests.oracle import (
    assert_matches,
    assert_same_gradients,
    make_batch,
    make_packed_batch,
    objective_step,
    reference_step,
    replica_part,
    tiny,
    world_size,
)

EXPERTS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [1]},
}


def cross_entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])


def balanced(model_type, microbatches, **options):
    """The reference is the unsplit model on the same micro-batches, and on the whole batch if there is one."""
    model, batch = tiny(model_type, blocks=4, **EXPERTS[model_type]), make_batch(rows=6)
    reference = tiny(model_type, blocks=4, **EXPERTS[model_type], output_router_logits=True, router_aux_loss_coef=0.7)
    plain = reference_step(copy.deepcopy(model), batch)
    pipe = fullpipe.Pipeline(model, pp=world_size(), microbatches=microbatches, balance_loss=0.7, **options)
    parts = [{key: value.chunk(microbatches)[index] for key, value in batch.items()} for index in range(microbatches)]
    loss = pipe.train_step(batch)
    torch.testing.assert_close(loss, reference_step(reference, parts))
    assert loss > plain + 0.5
    assert_same_gradients(pipe, reference)
    assert not model.config.output_router_logits


@pytest.mark.parametrize("model_type", EXPERTS)
@pytest.mark.parametrize(("pp", "schedule"), [(1, "1f1b"), (2, "1f1b"), (2, "zbv"), (3, "zb1p"), (3, "interleaved")])
def test_the_balance_loss_reaches_every_router_at_one_scale(ranks, model_type, pp, schedule):
    for microbatches in (1, 3):
        ranks(pp).run(balanced, model_type, microbatches, schedule=schedule)


@pytest.mark.parametrize("options", [{"recompute": True}, {"partition": [0, 4, 0, 0]}, {"loss_fn": cross_entropy}])
def test_with_other_features(ranks, options):
    ranks(2).run(balanced, "mixtral", 2, schedule="zbv", **options)


def mixture():
    return tiny("mixtral", 2, **EXPERTS["mixtral"], output_router_logits=True, router_aux_loss_coef=0.7)


def each_kind_of_microbatch():
    """Padded, packed and plain rows; rows whose first slices have no label; rows whose last slices are all padding."""
    prompted, short = make_batch(2, 24, padded=False), make_batch(2, 24, seed=1, padded=False)
    prompted["labels"][:, :20] = -100
    short["attention_mask"] = (torch.arange(24) < 3).long().repeat(2, 1)
    short["labels"][:, 3:] = -100
    return [make_batch(3, 24), make_packed_batch(2)[0], make_batch(1, 24, padded=False), prompted, short]


def likelihood(log_probs, rows):
    return -log_probs.sum() / 100


def in_slices(**options):
    batch = each_kind_of_microbatch()
    pipe, reference = assert_matches(mixture(), [batch], slices=3, **options)
    language = copy.deepcopy(reference)
    language.config.output_router_logits = False
    torch.testing.assert_close(pipe.eval_step(replica_part(batch, pipe)), reference_step(language, batch))
    wanted = objective_step(language, batch, likelihood)
    torch.testing.assert_close(pipe.eval_step(replica_part(batch, pipe), likelihood), wanted)

    for weight in [*pipe.parameters(), *reference.parameters()]:
        weight.grad = None
    labels = torch.tensor([(part["labels"][:, 1:] != -100).sum() for part in batch])
    terms = torch.stack([reference(**part, use_cache=False).aux_loss for part in batch])
    balance = 0.7 * terms @ (labels / labels.sum())
    balance.backward()
    wanted = objective_step(reference, batch, likelihood) + balance.detach()
    torch.testing.assert_close(pipe.train_step(replica_part(batch, pipe), likelihood), wanted)
    assert_same_gradients(pipe, reference)


@pytest.mark.sweep
@pytest.mark.every_case
@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "zbv", "recompute": True},
        {"schedule": "1f1b", "vocab_parallel": True},
        {"tp": 2, "sequence_parallel": True},
        {"dp": 2, "ep": 2},
    ],
    ids=str,
)
def test_in_slices_it_is_the_whole_microbatchs_and_evaluation_leaves_it_out(ranks, options):
    ranks(2).run(in_slices, **options)


@pytest.mark.parametrize("options", [{}, {"loss_fn": cross_entropy}], ids=["own loss", "loss_fn"])
def test_evaluation_gives_the_language_loss_alone(options):
    pipe, batch = fullpipe.Pipeline(mixture(), microbatches=2, **options), make_batch(4)
    with torch.no_grad():
        wanted = cross_entropy(mixture()(**batch).logits, batch["labels"])
    torch.testing.assert_close(pipe.eval_step(batch), wanted)
    assert pipe.train_step(batch) > wanted + 0.5


def test_evaluation_leaves_out_a_z_loss():
    config = default_config("bamba")
    config.z_loss_coefficient = 0.1
    model, batch = build_tiny_copy(config, 2), make_batch(2, padded=False, vocabulary=20)
    output, pipe = model(**batch, use_cache=False), fullpipe.Pipeline(model, microbatches=1)
    torch.testing.assert_close(pipe.eval_step(batch), cross_entropy(output.logits, batch["labels"]))
    torch.testing.assert_close(pipe.train_step(batch), output.loss)


def test_a_coefficient_of_another_name_is_set_too():
    model, batch = build_tiny_copy(default_config("jetmoe"), 2), make_batch(2, padded=False, vocabulary=20)
    output = model(input_ids=batch["input_ids"], output_router_logits=True, use_cache=False)
    wanted = cross_entropy(output.logits, batch["labels"]) + 0.7 * output.aux_loss
    for options in ({"loss_fn": cross_entropy}, {"slices": 2}):
        pipe = fullpipe.Pipeline(model, microbatches=1, balance_loss=0.7, **options)
        torch.testing.assert_close(pipe.train_step(batch), wanted)


def test_refusals():
    with pytest.raises(fullpipe.FullpipeError, match="llama4_text models no balance loss"):
        fullpipe.Pipeline(build_tiny_copy(default_config("llama4_text"), 2), balance_loss=0.01)
    with pytest.raises(fullpipe.FullpipeError, match="llama models no balance loss"):
        fullpipe.Pipeline(tiny(), balance_loss=0.01)
    pipe = fullpipe.Pipeline(tiny("mixtral", **EXPERTS["mixtral"]))
    with pytest.raises(fullpipe.FullpipeError, match="pass balance_loss="):
        pipe.train_step(make_batch() | {"output_router_logits": True})
    pipe.config.output_router_logits = True
    with pytest.raises(fullpipe.FullpipeError, match="build a new one"):
        pipe.train_step(make_batch())
