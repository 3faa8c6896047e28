"""Expert parallelism against the unsplit model."""

import copy
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import fullpipe
from fullpipe.distributed.dtensors import local_tensor
from fullpipe.errors import FullpipeError
from fullpipe.features.experts.overlap import OpPair
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.models.tiny import perturb_constant_weights
from tests.oracle import assert_matches, gather, joined, make_batch, reference_step, replica_part, tiny, world_size

LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 4},
    "deepseek_v3": LATENT
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 16}
    | {"first_k_dense_replace": 1, "num_key_value_heads": 4},
}


def mixture(model_type="deepseek_v3", blocks=3, lora=False):
    model = tiny(model_type, blocks, num_experts_per_tok=2, **MODELS[model_type])
    model = add_adapter(model, 2, seed=0) if lora else model
    perturb_constant_weights(model, 0)
    return model


def matches(model_type, lora=False, **options):
    ragged = [make_batch(rows, length) for rows, length in [(2, 8), (1, 3), (3, 11)]]
    batches = [make_batch(rows=7), ragged, ragged[:1]]  # the last leaves all replicas but one without rows
    assert_matches(mixture(model_type, lora=lora), batches, microbatches=3, **options)


@pytest.mark.sweep
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("size", "model_type", "options"),
    [
        (2, "gpt_oss", {"dp": 2, "ep": 2, "schedule": "zb1p"}),
        (2, "deepseek_v3", {"dp": 2, "ep": 2, "schedule": "1f1b", "recompute": True, "lora": True}),
        (4, "deepseek_v3", {"dp": 2, "ep": 2, "schedule": "dualpipev", "recompute": 1}),
        (4, "deepseek_v3", {"dp": 4, "ep": 2, "fsdp": True, "reshard": True, "schedule": "zb1p"}),
        (4, "mixtral", {"dp": 2, "ep": 2, "tp": 2, "sequence_parallel": True, "fsdp": True}),
    ],
    ids=str,
)
def test_gradients_with_replicas_of_unequal_size(ranks, size, model_type, options):
    ranks(size).run(matches, model_type, **options)


def one_rank_gets_nothing():
    model = mixture()
    for block in model.model.layers[1:]:
        block.mlp.gate.e_score_correction_bias[:4] = 100.0
    pipe, reference = assert_matches(model, [make_batch()], dp=2, ep=2)
    grad = dict(pipe.named_parameters())["model.layers.1.mlp.experts.down_proj"].grad
    assert bool(grad.any()) == (pipe.dp_rank == 0)
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
    torch.testing.assert_close(pipe.clip_grad_norm_(1.0), norm)


def test_experts_without_tokens_and_a_norm_that_counts_each_once(ranks):
    ranks(2).run(one_rank_gets_nothing)


def through_checkpoints(source, folder):
    def start(**layout):
        pipe = fullpipe.Pipeline(source, microbatches=2, **layout)
        return pipe, torch.optim.AdamW(pipe.parameters(), lr=1e-2, eps=1e-4, fused=True)

    def step(pipe, optimizer):
        return next(iter(list(pipe.fit([replica_part(make_batch(), pipe)], optimizer, 1.0)))).loss

    reference = AutoModelForCausalLM.from_pretrained(source).train()
    plain = torch.optim.AdamW(reference.parameters(), lr=1e-2, eps=1e-4)
    layouts = [{"dp": 4, "ep": 2, "fsdp": True}, {"dp": 4, "ep": 4}, {"pp": 4}, {"dp": 2, "tp": 2, "ep": 2}]
    for number, layout in enumerate(layouts):
        pipe, optimizer = start(**layout)
        if number:
            pipe.load_checkpoint(folder / str(number - 1), optimizer)
        plain.zero_grad()
        assert step(pipe, optimizer) == pytest.approx(float(reference_step(reference, make_batch())), rel=1e-4)
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        plain.step()
        pipe.save_checkpoint(folder / str(number), optimizer)
        if layout.get("ep") == 4:
            weight = dict(pipe.named_parameters())[name := "model.layers.1.mlp.experts.gate_up_proj"]
            held = [weight, *(optimizer.state[weight][key] for key in ("exp_avg", "exp_avg_sq"))]
            assert {local_tensor(one).untyped_storage().nbytes() for one in held} == {
                reference.get_parameter(name).nbytes / 4
            }
    pipe.save_pretrained(folder / "out")
    saved = AutoModelForCausalLM.from_pretrained(folder / "out")
    torch.testing.assert_close(saved.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.sweep
def test_checkpoints_load_under_any_ep_and_the_export_is_plain(ranks, tmp_path):
    mixture().save_pretrained(tmp_path / "source")
    ranks(4).run(through_checkpoints, tmp_path / "source", tmp_path)


def generates():
    model = mixture("mixtral").eval()
    pipe = fullpipe.Pipeline(copy.deepcopy(model), world_size() // 2, dp=2, ep=2)
    prompts = [[[5, 6, 7], [9]], [[11, 12]]][pipe.dp_rank]
    expected = [model.generate(torch.tensor([ids]), max_new_tokens=4, eos_token_id=None)[0, -4:] for ids in prompts]
    assert pipe.generate(prompts, 4, stop_tokens=[]) == [tokens.tolist() for tokens in expected]


@pytest.mark.sweep
def test_each_replica_generates_for_its_own_prompts(ranks):
    ranks(4).run(generates)


def steered(**layout):
    reference, batch, counts = mixture(), make_batch(), {}
    pipe = fullpipe.Pipeline(copy.deepcopy(reference), router_bias_rate=0.05, microbatches=3, recompute=True, **layout)
    for block in reference.model.layers[1:]:
        block.mlp.experts.register_forward_pre_hook(
            lambda module, args: counts.update(
                {module: args[1][batch["attention_mask"].flatten() == 1].flatten().bincount(minlength=8).float()}
            )
        )
    for record in pipe.fit([replica_part(batch, pipe)] * 3, torch.optim.SGD(pipe.parameters(), lr=0.0)):
        assert record.loss == pytest.approx(float(reference_step(reference, batch)), rel=1e-5)
        assert record.expert_imbalance == pytest.approx(sum(float(c.max() / c.mean()) for c in counts.values()) / 2)
        for block in reference.model.layers[1:]:
            own = counts[block.mlp.experts]
            block.mlp.gate.e_score_correction_bias += 0.05 * (own.mean() - own).sign()
    pipe.train_step(replica_part(batch, pipe))
    assert pipe.eval_step(replica_part(batch, pipe)) != pytest.approx(reference(**batch).loss.item(), rel=1e-6)


@pytest.mark.parametrize("layout", [{"pp": 2}, {"dp": 2, "ep": 2}], ids=str)
def test_the_routers_biases_follow_the_whole_steps_counts(ranks, layout):
    ranks(2).run(steered, **layout)


def takes_turns(schedule):
    pipe = fullpipe.Pipeline(mixture(), dp=2, ep=2, schedule=schedule, microbatches=4)
    with mock.patch.object(OpPair, "switch", autospec=True, side_effect=OpPair.switch) as switch:
        pipe.train_step(replica_part(make_batch(), pipe))
    first = joined(pipe, {name: weight.grad.clone() for name, weight in pipe.named_parameters()})
    for weight in pipe.parameters():
        weight.grad = None
    pipe.train_step(replica_part(make_batch(), pipe))
    again = joined(pipe, {name: weight.grad for name, weight in pipe.named_parameters()})
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    return gather(switch.call_count)


@pytest.mark.parametrize("schedule", ["1f1b", "zb1p"])
def test_an_f_takes_turns_with_the_op_beside_it_in_one_order(ranks, schedule):
    first, second = ranks(2).run(takes_turns, schedule)[0]
    assert first == second >= 3 * 2 * 2  # three pairs, two stacks, there and back


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_in_either_of_two_ops_ends_both(failing):
    pair = OpPair()

    def op(number):
        pair.switch()
        if number == failing:
            raise KeyError(number)
        while pair.both_running:
            pair.switch()

    with pytest.raises(KeyError):
        pair.run(lambda: op(0), lambda: op(1), torch.device("cpu"))


def refusals():
    for model, options, words in [
        (tiny(blocks=1), {"dp": 2, "ep": 2}, "this model has none"),
        (tiny("mixtral", 1, num_local_experts=3), {"dp": 2, "ep": 2}, "does not divide this model's 3 experts"),
        (mixture(), {"pp": 2, "ep": 2}, "make dp a multiple"),
        (mixture("mixtral"), {"pp": 2, "router_bias_rate": 0.1}, "use balance_loss"),
    ]:
        with pytest.raises(FullpipeError, match=words):
            fullpipe.Pipeline(model, **options)


def test_refusals(ranks):
    ranks(2).run(refusals)
