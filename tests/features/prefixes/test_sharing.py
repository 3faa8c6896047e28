"""Shared prefixes change no gradient, no loss and no log-probability."""

import copy
import gc
import logging

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import fullpipe
from fullpipe.attention.kernels import KVChunk
from fullpipe.features.prefixes import choice
from fullpipe.models.tiny import build_tiny_copy
from fullpipe.schedule import PIPEDREAM_2BW
from fullpipe.schedule import families as schedules
from tests.architectures import default_config
from tests.features.prefixes.test_slices import LONGROPE, MODELS
from tests.features.prefixes.trees import (
    computed_tokens,
    every_form,
    grouped_rows,
    packed,
    padded,
    random_rows,
    trunk_units,
)
from tests.live_bytes import watch_instances
from tests.oracle import (
    assert_matches,
    assert_same_gradients,
    gather,
    make_batch,
    objective_step,
    reference_log_probs,
    reference_step,
    replica_part,
    tiny,
)

MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}
BALANCED = MIXTURE | {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def matches(model, batches=None, **options):
    """Compares each batch's step with the unsplit model's. The last must have had a trunk."""
    pipe, _ = assert_matches(model, batches or [*every_form(), padded(random_rows(9, 12))], **options)
    assert any(gather(trunk_units(pipe)))
    return pipe


def model_matches(name, **options):
    batches = [*every_form()[:2], padded(random_rows(9, 12))] if "rope" in name else None
    matches(MODELS[name](), batches, share_prefixes=True, **{"microbatches": 3} | options)


@pytest.mark.every_case
@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_on_each_kind_of_row(ranks, name):
    ranks(2).run(model_matches, name, schedule="zbv")


@pytest.mark.parametrize("name", ["a window", "hybrid", "sinks"])
def test_recomputed_blocks(ranks, name):
    ranks(2).run(model_matches, name, recompute=True)


@pytest.mark.parametrize("schedule", schedules.NAMES)
def test_each_schedule(ranks, schedule):
    ranks(2).run(model_matches, "a window", schedule=schedule)


@pytest.mark.parametrize("name", ["a window", "hybrid"])
@pytest.mark.parametrize("slices", [2, 7])
def test_a_tree_in_slices(ranks, name, slices):
    ranks(2).run(model_matches, name, slices=slices, recompute=1)


@pytest.mark.sweep
@pytest.mark.every_case
@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2, "sequence_parallel": True},
        {"dp": 2, "fsdp": True, "reshard": True},
        {"vocab_parallel": True},
        {"offload": True, "schedule": "1f1b"},
    ],
    ids=str,
)
def test_with_other_parallelism(ranks, options):
    ranks(4).run(model_matches, "tied", **options)


def experts_match():
    unshared = [padded(random_rows(0, 12)), make_batch(12, 20)]  # one replica has a trunk, and the other none
    mixed = [
        {key: value[part] for key, value in whole.items()} for part in (slice(6), slice(6, 12)) for whole in unshared
    ]
    matches(tiny("mixtral", **MIXTURE), [padded(random_rows(1, 12)), mixed], dp=2, ep=2, share_prefixes=True)


@pytest.mark.sweep
def test_experts_on_replicas_whose_trees_differ(ranks):
    ranks(4).run(experts_match)


@pytest.mark.always
@pytest.mark.parametrize("seed", range(6))
def test_random_trees(seed):
    batches = [form(random_rows(f"{seed} {form}", 5 + 3 * seed)) for form in (packed, padded)]
    assert_matches(
        tiny("mistral", 2, sliding_window=[5, 17, 99][seed % 3]), batches, share_prefixes=True, microbatches=3
    )


def computes_each_prefix_once():
    pipe = fullpipe.Pipeline(tiny(), pp=2, microbatches=4)
    batch = padded(grouped_rows(groups=4, size=3, prompt=30, answer=20, system=90))
    counts = computed_tokens(pipe, lambda: pipe.train_step(batch))
    # A branch repeats the token before it, and nothing needs a row's last token.
    needed = 89 + 4 * 30 + 12 * 20
    assert sum(counts) - len(counts) == needed
    record = pipe.dry_run(batch)
    assert (record.real_tokens, record.shared_tokens) == (12 * 140, 12 * 139 - needed)
    off = fullpipe.Pipeline(tiny(), pp=2, microbatches=4, share_prefixes=False)
    assert sum(computed_tokens(off, lambda: off.train_step(batch))) == 12 * 140
    assert (pipe.pipeline_config.schedule.share_prefixes, off.pipeline_config.schedule.share_prefixes) == (True, False)


@pytest.mark.always
def test_by_default_each_prefix_is_computed_once_a_step(ranks):
    ranks(2).run(computes_each_prefix_once)


def deals_by_cost():
    model, lengths = tiny(), torch.tensor([[90], [80], [70], [60], [20], [30], [40], [50]])
    batch = make_batch(8, 90, padded=False)
    mask = torch.arange(90) < lengths
    batch |= {"attention_mask": mask.long(), "labels": batch["labels"].masked_fill(~mask, -100)}
    pipe, _ = assert_matches(model, [batch], microbatches=4)
    assert computed_tokens(pipe, lambda: pipe.train_step(batch)) == [109] * 4


def test_rows_that_share_nothing_are_dealt_by_cost_without_their_padding(ranks):
    ranks(2).run(deals_by_cost)


def groups_take_turns(**options):
    batch = padded(grouped_rows(groups=3, size=4, prompt=40, answer=6, system=8))
    pipe, _ = assert_matches(
        tiny("mistral", sliding_window=30), [batch], microbatches=12, share_prefixes=True, **options
    )
    assert len(set(trunk_units(pipe))) > 1
    return pipe.dry_run(replica_part(batch, pipe)).shared_tokens


@pytest.mark.parametrize("schedule", ["1f1b", "naive", "interleaved", "v-min"])
def test_prefixes_that_do_not_fit_together_are_each_held_only_for_their_rows(ranks, schedule):
    assert ranks(2).run(groups_take_turns, schedule=schedule)[0] == 12 * 53 - (7 + 3 * 40 + 12 * 6)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"dp": 2, "fsdp": True, "reshard": True}, {"vocab_parallel": True}], ids=str)
def test_such_prefixes_with_other_parallelism(ranks, options):
    ranks(4).run(groups_take_turns, schedule="1f1b", **options)


def dpo_like(log_probs, rows):
    margins = (log_probs * rows["weights"]).sum(1).view(-1, 2).diff()
    return -torch.nn.functional.logsigmoid(margins / 10).sum()


def objective_matches(**options):
    model, seen = tiny(), {True: [], False: []}
    reference, batch = copy.deepcopy(model), padded(random_rows(3, 12))
    batch["weights"] = torch.rand(batch["labels"].shape, generator=torch.Generator().manual_seed(0))
    expected = objective_step(reference, batch, dpo_like)
    for shares, calls in seen.items():

        def objective(log_probs, rows, calls=calls):
            calls.append((log_probs.detach(), rows))
            return dpo_like(log_probs, rows), {"rows": len(log_probs)}

        pipe = fullpipe.Pipeline(copy.deepcopy(model), pp=2, microbatches=3, share_prefixes=shares, **options)
        torch.testing.assert_close(pipe.train_step(batch, objective, group_size=2), expected)
        assert_same_gradients(pipe, reference)
        assert (pipe.metrics == {"rows": 12} and bool(trunk_units(pipe)) == shares) or options.get("vocab_parallel")
        for rows in every_form()[:3]:
            torch.testing.assert_close(pipe.log_probs(rows), reference_log_probs(reference, rows).detach())
    torch.testing.assert_close(seen[True], seen[False])


@pytest.mark.every_case
@pytest.mark.parametrize("options", [{}, {"vocab_parallel": True}, {"slices": 2}], ids=str)
def test_an_objective_gets_the_same_calls_as_without_sharing(ranks, options):
    ranks(2).run(objective_matches, **options)


def evaluates_alike(vocab_parallel):
    model, batch = tiny(vocab_size=97), padded(random_rows(4, 12))
    for _ in range(20):  # until some labels rank first
        reference_step(model, batch)
        torch.optim.SGD(model.parameters(), lr=0.3).step()
        model.zero_grad()
    on, off = (fullpipe.Pipeline(model, pp=2, share_prefixes=s, vocab_parallel=vocab_parallel) for s in (True, False))
    found = on.evaluate([batch])
    assert found == pytest.approx(off.evaluate([batch])) and 0.1 < found["token_accuracy"] < 1


@pytest.mark.parametrize("vocab_parallel", [False, True])
def test_evaluation_counts_a_shared_label_once_for_each_row(ranks, vocab_parallel):
    ranks(2).run(evaluates_alike, vocab_parallel)


def test_a_hook_that_reads_the_logits_still_gets_the_right_loss():
    model, batch = tiny(), padded(random_rows(4, 12))
    reference, pipe = copy.deepcopy(model), fullpipe.Pipeline(model, share_prefixes=True)
    pipe.module.lm_head.register_forward_hook(lambda module, args, logits: logits + 0 * logits.amax())
    torch.testing.assert_close(pipe.train_step(batch), reference_step(reference, batch))
    assert_same_gradients(pipe, reference)


def balanced_matches(**options):
    rows = random_rows(5, 12)
    batches = [[form(rows[first : first + 4]) for first in (0, 4, 8)] for form in (packed, padded)]
    matches(tiny("mixtral", **BALANCED), batches, share_prefixes=True, **options)


@pytest.mark.every_case
@pytest.mark.parametrize("options", [{}, {"slices": 9}, {"vocab_parallel": True}], ids=str)
def test_a_balance_loss_counts_a_shared_token_once_for_each_row(ranks, options):
    ranks(2).run(balanced_matches, **options)


def test_routers_biases_move_as_without_sharing():
    model, batch, counts = MODELS["MLA"](), padded(random_rows(6, 12)), []
    for shares in (True, False):
        pipe = fullpipe.Pipeline(copy.deepcopy(model), share_prefixes=shares, router_bias_rate=0.01)
        assert bool(pipe.dry_run(batch).shared_tokens) == shares
        counts.append(pipe._engine.hooks.expert_load.counts)
    assert counts[0].any() and torch.equal(*counts)


def classifier_matches(model_type):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(tiny(model_type, pad_token_id=0, num_labels=3).config)
    reference = copy.deepcopy(model)
    pipe = fullpipe.Pipeline(model, pp=2, microbatches=3, share_prefixes=True)
    rows = padded(random_rows(7, 12)) | {"labels": torch.tensor([0, 1, -100, 2] * 3)}
    output = reference(**rows)
    torch.testing.assert_close(pipe.scores(rows), output.logits.detach())

    def pairwise(scores, _):
        return scores.view(-1, 2, 3).diff(dim=1).sigmoid().sum()

    for arguments, loss in (((), output.loss), ((pairwise, 2), pairwise(output.logits, None))):
        loss.backward(retain_graph=True)
        torch.testing.assert_close(pipe.train_step(rows, *arguments), loss.detach())
        assert_same_gradients(pipe, reference)
        assert trunk_units(pipe)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_reward_model(ranks, model_type):
    ranks(2).run(classifier_matches, model_type)


def fit_matches(**options):
    batches, weights = [padded(random_rows(seed, 12)) for seed in range(4)], []
    validating = options.pop("post_validation", None)
    for shares in (True, False):
        pipe = fullpipe.Pipeline(tiny(), pp=2, microbatches=3, share_prefixes=shares, **options)
        optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1)
        records = list(pipe.fit(batches, optimizer, max_grad_norm=0.5, post_validation=validating))
        assert all(bool(record.shared_tokens) == shares for record in records)
        weights.append(dict(pipe.named_parameters()))
    torch.testing.assert_close(*weights)


@pytest.mark.every_case
@pytest.mark.parametrize("options", [{"post_validation": True}, {"schedule": PIPEDREAM_2BW}, {"lora_rank": 2}], ids=str)
def test_fit_learns_the_same(ranks, options):
    ranks(2).run(fit_matches, **options)


def resumes(folder):
    batches = [padded(grouped_rows(2, 4, 30, 10 + seed, system=60, seed=seed)) for seed in range(4)]

    def start():
        pipe = fullpipe.Pipeline(tiny(), pp=2)
        return pipe, torch.optim.AdamW(pipe.parameters(), lr=0.01)

    (whole, optimizer), (resumed, other) = start(), start()
    for record in whole.fit(batches, optimizer):
        assert record.shared_tokens
        if record.step == 2:
            whole.save_checkpoint(folder / "two", optimizer)
    resumed.load_checkpoint(folder / "two", other)
    list(resumed.fit(batches[2:], other))
    torch.testing.assert_close(dict(resumed.named_parameters()), dict(whole.named_parameters()), rtol=0, atol=0)


def test_a_resumed_run_is_bit_equal(ranks, tmp_path):
    ranks(2).run(resumes, tmp_path)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"attention_dropout": 0.1}, {}),
        ({}, {"lora_rank": 2, "lora_dropout": 0.1}),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1} | MIXTURE, {}),
    ],
    ids=str,
)
def test_with_dropout_only_evaluation_shares_unless_asked(model, options):
    batch = padded(grouped_rows(2, 4, 60, 10))
    default, off, asked = (fullpipe.Pipeline(tiny(**model), share_prefixes=s, **options) for s in (None, False, True))
    assert torch.equal(default.train_step(batch), off.train_step(batch))
    assert not default.dry_run(batch).shared_tokens and asked.dry_run(batch).shared_tokens
    assert sum(computed_tokens(default, lambda: default.eval_step(batch))) < batch["labels"].numel() / 2


def test_micro_batches_with_different_rotary_scalings_stay_apart():
    short, long = (padded(grouped_rows(1, 3, 8, answer)) for answer in (3, 9))
    pipe, _ = assert_matches(tiny("phi3", **LONGROPE), [[short, long]], share_prefixes=True)
    assert not pipe.dry_run([short, long]).shared_tokens and pipe.dry_run([short, short]).shared_tokens


@pytest.mark.sweep
def test_no_tree_compiles_a_block_again():
    model = tiny(blocks=2)
    pipe, reference = assert_matches(model, every_form()[:1], compile="aot_eager", recompute=1, share_prefixes=True)
    assert trunk_units(pipe) and pipe._engine.hooks._compiler.graphs
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in every_form(seed=5):
            torch.testing.assert_close(pipe.train_step(batch), reference_step(reference, batch))
            assert_same_gradients(pipe, reference)
    assert not any(graphs.has_stopped for graphs in pipe._engine.hooks._compiler.graphs.values())


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"lora_rank": 2, "lora_targets": "o_proj"}], ids=str)
def test_no_keys_outlive_a_step(options):
    pipe, keys = fullpipe.Pipeline(tiny(), **options), watch_instances(KVChunk)
    gc.disable()
    try:
        for step in (pipe.train_step, pipe.eval_step):
            step(padded(grouped_rows(1, 16, 60, 40)))
            assert trunk_units(pipe) and not keys()
    finally:
        gc.enable()


def test_a_model_that_sharing_would_change_falls_back_and_says_so_or_is_refused(caplog):
    model = build_tiny_copy(default_config("roberta"), 2)
    with pytest.raises(fullpipe.FullpipeError, match="share_prefixes=True is not proved exact for this roberta model"):
        fullpipe.Pipeline(model, share_prefixes=True)
    choice.warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "fullpipe"):
        pipe, _ = assert_matches(tiny(), [])
        assert not caplog.messages
        pipe = fullpipe.Pipeline(model)
    assert "computes a prefix again for each row" in caplog.text
    assert not pipe.dry_run(padded(grouped_rows(1, 8, 60, 10))).shared_tokens


@pytest.mark.parametrize("value", ["yes", 1, 0.5])
def test_share_prefixes_must_be_a_switch(value):
    with pytest.raises(fullpipe.FullpipeError, match="share_prefixes"):
        fullpipe.Pipeline(tiny(), share_prefixes=value)
