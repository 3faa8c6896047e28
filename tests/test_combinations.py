"""Features together change no gradient. A failure prints its draw, which follows from the seed in its name."""

import copy
import math
import statistics
from functools import partial
from itertools import combinations
from random import Random
from unittest import mock

import peft
import pytest
import torch

import fullpipe
from fullpipe.checking.compare import TOLERANCES, StepResult, compare
from fullpipe.checking.parity import quantized_like
from fullpipe.config import PipelineConfig
from fullpipe.declaring import declared_options
from fullpipe.head import chunks
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.models.tiny import perturb_constant_weights
from fullpipe.options import PipelineOptions
from fullpipe.schedule import PIPEDREAM_2BW
from fullpipe.schedule import families as schedules
from tests.combinations import (
    BALANCE,
    GRIDS,
    MODELS,
    SHAPES,
    TRAINED,
    WITH_EXPERTS,
    covering_set,
    draw,
    features_of,
)
from tests.host_pool import use_late_pool
from tests.oracle import VOCABULARY, gather, joined, make_batch, objective_step, reference_step, tiny

SWEEP = range(500)
STEPS, LR, CLIP = 2, 0.05, 0.01


def make_model(case):
    heads = {"num_key_value_heads": 4} if case.options["tp"] == 4 and case.seed % 2 else {}
    # Rounding would send some tokens to another expert, so in bf16 each token goes to all four.
    routing = {"num_experts_per_tok": 4} if case.bf16 and case.model in WITH_EXPERTS else {}
    model = tiny(case.model, case.blocks, tie_word_embeddings=case.tied, **MODELS[case.model] | heads | routing)
    perturb_constant_weights(model, case.seed)
    if case.trained == "some":
        random, weights = Random(case.seed), list(model.parameters())
        for weight in random.sample(weights, random.randrange(len(weights) // 2, len(weights))):
            weight.requires_grad_(False)
    if not case.trained.startswith("lora "):
        return model
    names = {module: name for name, module in model.named_modules()}
    table, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    targets = {
        "lora on linears": {"target_modules": "all-linear"},
        "lora on the ends": {"target_modules": [table, head]},
        "lora and a head": {"target_modules": "all-linear", "modules_to_save": [head]},
    }
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets[case.trained]))


def make_rows(random, shape, size=None):
    """One replica's batch, of `size` (rows, length) if that is given. Its first row always has a label."""
    if shape == "ready-made":
        return [make_rows(random, random.choice(SHAPES[:-1]), size) for _ in range(random.randint(1, 7))]
    rows, length = size or (random.randint(1, 7), random.randint(3, 11))
    batch = make_batch(rows, length, random.getrandbits(32), padded=shape in ("padded", "left-padded"))
    if shape == "left-padded":
        mask = batch["attention_mask"] = batch["attention_mask"].flip(1)
        batch["labels"] = batch["input_ids"].masked_fill(mask * mask.roll(1, 1) == 0, -100)
    elif shape == "packed":
        batch["position_ids"] = torch.arange(length) % torch.tensor([[random.randint(2, 6)] for _ in range(rows)])
        batch["labels"][batch["position_ids"] == 0] = -100
    elif shape == "unlabelled rows":
        batch["labels"][[row for row in range(1, rows) if random.random() < 0.5]] = -100
    # A first token attends only to itself, so its queries' and keys' gradients are nothing but rounding.
    return batch if (batch["labels"][:, 2:] != -100).any() else make_rows(random, shape, size)


def start_alike(random, batch):
    """Makes each document's first tokens, of which there may be none or all, the same as any other's."""
    ids = batch["input_ids"]
    counted = batch.get("attention_mask", torch.ones_like(ids)).cumsum(1) - 1
    positions = batch.get("position_ids", counted)
    shared = positions < torch.tensor([[random.choice([0, 4, 6, 6, 11])] for _ in ids])
    ids[shared] = 20 + positions[shared]
    batch["labels"] = ids.where(batch["labels"] != -100, -100)


def make_steps(case):
    """For each step its batches, each with one entry a replica. Sizes differ everywhere."""
    random, dp = Random(case.seed), case.options["dp"]
    size = (2 * case.options["microbatches"], 10) if case.one_shape else None

    def batch():
        empty = random.randrange(dp) if case.empty_replica else None
        replicas = [[] if replica == empty else make_rows(random, case.shape, size) for replica in range(dp)]
        for rows in replicas if case.options["share_prefixes"] else ():
            for part in rows if isinstance(rows, list) else [rows]:
                start_alike(random, part)
        return replicas

    return [[batch() for _ in range(2 if case.loop == "accumulate" else 1)] for _ in range(STEPS)]


def unsplit_parts(case, replicas):
    """A balance loss and bf16's rounding depend on which rows run together. Otherwise a replica's rows stay whole."""
    parts, by_microbatch = [], case.options["balance_loss"] or case.bf16
    for rows in replicas:
        if isinstance(rows, list):
            parts += rows
            continue
        count = min(case.options["microbatches"], len(rows["labels"])) if by_microbatch else 1
        parts += [{key: value.tensor_split(count)[index] for key, value in rows.items()} for index in range(count)]
    return [part for part in parts if (part["labels"][:, 1:] != -100).any()]


def make_reference(case):
    balance = {"output_router_logits": True, "router_aux_loss_coef": BALANCE} if case.options["balance_loss"] else {}
    with mock.patch.dict(MODELS[case.model], balance):
        model = make_model(case)
    settings = PipelineConfig.of(**case.options).lora
    return add_adapter(model, 2, seed=0, settings=settings) if case.options["lora_rank"] else model


def by_row(log_probs, rows):
    """No sum over tokens, and 0 for a row without labels."""
    return (log_probs.sum(1) / 20).square().sum() / 10


def unsplit_step(case, model, batches, max_norm):
    """A step's loss and gradients, and their norm."""
    model.zero_grad()
    step = partial(objective_step, objective=by_row) if case.objective else reference_step
    loss = sum(float(step(model, unsplit_parts(case, replicas))) for replicas in batches)
    norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm))
    return StepResult(loss, {name: weight.grad for name, weight in model.named_parameters()}), norm


def in_bf16(model):
    model = copy.deepcopy(model)
    for weight in model.parameters():  # buffers, such as the rotary frequencies, keep their type
        weight.data = weight.data.bfloat16()
    return model


def assert_as_near_as_unsplit_bf16(found, unsplit):
    """Both compare a bf16 step with the fp32 one, and the pipeline may be twice as far from it as the unsplit model.

    A low-rank gradient's error varies too much to be held to its own counterpart, so the median and the worst are.
    """
    for summary in (statistics.median, max):
        assert summary(found.errors.values()) <= 2 * summary(unsplit.errors.values()), (found.worst, unsplit.worst)


@torch.no_grad()
def language_loss(model, parts):
    counts = [int((part["labels"][:, 1:] != -100).sum()) for part in parts]
    losses = (float(model(**part, use_cache=False, output_router_logits=False).loss) for part in parts)
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def pipeline_steps(case, pipe, reference, steps, optimizer, max_norm):
    """Each step's loss and norm, and under `fit` its record."""
    own = [[replicas[pipe.dp_rank] for replicas in batches] for batches in steps]
    tolerance = TOLERANCES[torch.bfloat16] if case.bf16 else 1e-5
    given = {"objective": by_row} if case.objective else {}
    if case.loop == "fit":
        validating = None if case.options["fsdp"] else True
        for record in pipe.fit([batch for (batch,) in own], optimizer, max_norm, post_validation=validating, **given):
            yield record.loss, record.grad_norm, record
        return
    for batches, of_all in zip(own, steps, strict=True):
        loss = sum(float(pipe.train_step(batch, **given)) for batch in batches)
        # An evaluation in between gives the same loss but for the balance loss, and leaves the gradients alone.
        balanced = case.options["balance_loss"]
        wanted = sum(language_loss(reference, unsplit_parts(case, one)) for one in of_all) if balanced else loss
        assert sum(float(pipe.eval_step(batch, **given)) for batch in batches) == pytest.approx(wanted, rel=tolerance)
        norm = float(pipe.clip_grad_norm_(max_norm))
        optimizer.step()
        optimizer.zero_grad()
        yield loss, norm, None


def make_pipeline(case, folder):
    model = make_model(case)
    if case.from_folder:
        model.save_pretrained(folder)  # only rank 0 writes
        model = gather(folder)[0]
    return fullpipe.Pipeline(model, **case.options)


def assert_stepped(before, after, grads):
    for name, weight in after.items():
        if weight.dtype == torch.bfloat16:  # only a frozen weight has no fp32 master
            assert grads[name] is None and torch.equal(weight, before[name].bfloat16())
            continue
        expected = before[name] if grads[name] is None else before[name] - LR * grads[name]
        torch.testing.assert_close(weight, expected, rtol=1e-5, atol=1e-6)


@torch.no_grad()
def assert_same_accuracy(record, model, parts):
    """Rounding may decide a target that is level with another token."""
    leads = []
    for part in parts:
        logits, labels = model(**part, use_cache=False).logits[:, :-1], part["labels"][:, 1:]
        logits, labels = logits[labels != -100], labels[labels != -100, None]
        leads.append(logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -math.inf).amax(1))
    leads = torch.cat(leads)
    assert record.labelled_tokens == len(leads)
    assert (leads > 1e-4).sum() <= round(record.token_accuracy * len(leads)) <= (leads > -1e-4).sum()


def run(case, folder):
    pipe, steps, max_norm = make_pipeline(case, folder), make_steps(case), CLIP if case.clipped else math.inf
    reference, optimizer, seen = make_reference(case), torch.optim.SGD(pipe.parameters(), lr=LR), {}
    dtype = case.options["dtype"] or torch.float32
    reference, rounded = quantized_like(pipe, reference, dtype)
    use_late_pool(pipe)
    optimizer.register_step_pre_hook(
        lambda *_: seen.update(
            {name: w.grad if w.grad is None else w.grad.clone() for name, w in pipe.named_parameters()}
        )
    )
    weights = {name: weight.detach().clone() for name, weight in reference.named_parameters()}
    with mock.patch.object(chunks, "_SMALL", 3 * VOCABULARY if case.chunked_head else chunks._SMALL):
        for batches, (loss, norm, record) in zip(
            steps, pipeline_steps(case, pipe, reference, steps, optimizer, max_norm), strict=True
        ):
            if record and not (case.objective or case.options["loss_fn"] or case.bf16):
                assert_same_accuracy(record, reference, unsplit_parts(case, batches[0]))
            unsplit = in_bf16(reference).float() if case.bf16 else reference
            expected, expected_norm = unsplit_step(case, unsplit, batches, max_norm)
            expected = expected._replace(gradients={n: g for n, g in expected.gradients.items() if n not in rounded})
            grads = joined(pipe, seen)
            own = {name: w.detach().clone() for name, w in joined(pipe, dict(pipe.named_parameters())).items()}
            outcomes, held = zip(*gather((StepResult(loss, grads), own)), strict=True)
            found = compare(outcomes, expected, dtype)
            if case.bf16:
                rounded_step = unsplit_step(case, in_bf16(reference), batches, max_norm)[0]
                rounded_step = rounded_step._replace(
                    gradients={n: rounded_step.gradients[n] for n in expected.gradients}
                )
                assert_as_near_as_unsplit_bf16(found, compare([rounded_step], expected, dtype))
            else:
                assert not found.mismatched, f"worst is {found.worst}, among {found.mismatched}"
            assert all((grad is None) == (expected.gradients[name] is None) for name, grad in grads.items())
            assert norm == pytest.approx(expected_norm, rel=found.worst[1] + 1e-4 if case.bf16 else TOLERANCES[dtype])
            assert_stepped(weights, own, grads if case.bf16 else expected.gradients)
            # Both go on from the same weights, since the next step would magnify this one's rounding.
            weights = {name: weight for theirs in held for name, weight in theirs.items()}
            if case.options["schedule"] != PIPEDREAM_2BW:  # whose first two steps both run on the initial weights
                for name, weight in weights.items():
                    reference.get_parameter(name).data.copy_(weight)


def by_ranks(seeds):
    """Draws on as many ranks follow each other, so that they reuse the same processes."""
    return sorted(seeds, key=lambda seed: draw(seed).ranks)


def check(ranks, folder, seed):
    print(case := draw(seed))
    ranks(case.ranks).run(run, case, folder, time_limit=800 if case.options["compile"] else 200)


@pytest.mark.always
@pytest.mark.parametrize("seed", by_ranks(covering_set()[0]))
def test_each_pair_of_features_gives_the_unsplit_gradients(ranks, tmp_path, seed):
    check(ranks, tmp_path, seed)


@pytest.mark.sweep
@pytest.mark.every_case
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", by_ranks(covering_set()[1]))
def test_each_feature_gives_the_unsplit_gradients_when_compiled(ranks, tmp_path, seed):
    check(ranks, tmp_path, seed)


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", by_ranks(SWEEP))
def test_random_features_together_give_the_unsplit_gradients(ranks, tmp_path, seed):
    check(ranks, tmp_path, seed)


def test_every_option_is_drawn_or_has_a_reason_not_to_be():
    drawn = {name for seed in SWEEP for name, value in draw(seed).options.items() if value}
    no_gradient_follows = {"seed", "timeout", "inference", "revision", "trust_remote_code"}
    need_another_oracle = {"lora_dropout", "resize_embeddings", "num_labels", "router_bias_rate"}
    need_another_oracle.add("trainable_tokens")  # tests/models/adapters/test_trainable_tokens.py has its layouts
    assert declared_options(PipelineOptions).keys() - drawn == no_gradient_follows | need_another_oracle


def test_the_sweep_reaches_every_model_and_grid():
    cases = [draw(seed) for seed in SWEEP]
    assert {case.model for case in cases} == MODELS.keys()
    assert {(case.options["pp"], case.options["tp"], case.options["dp"]) for case in cases} == set(GRIDS)


# Pairs that `Pipeline` refuses, or that contradict each other.
APART = {
    "quantize": ("tp", "fsdp", "reshard", "sequence parallel"),
    "pipedream-2bw": ("fsdp", "reshard", "offload", "offload_optimizer", "ep", "slices"),
    "loss_fn": ("vocabulary parallel", "slices", "objective", "shared prefixes"),
    "eager attention": ("slices", "own attention", "shared prefixes"),
    "balance loss": ("objective",),
    "packed": ("ready-made",),
    "selective": ("recompute",),
}


def test_every_pair_of_features_meets_in_the_covering_set():
    eager, compiled = ([draw(seed) for seed in seeds] for seeds in covering_set())
    assert {case.trained for case in eager} == TRAINED.keys()
    assert {case.shape for case in eager} == set(SHAPES)
    assert {case.options["schedule"] for case in eager} == set(schedules.ALL_NAMES)
    unmet = set()
    for pair in combinations(features_of(eager[0]), 2):
        if not any(all(map(features_of(case).get, pair)) for case in (compiled if "compile" in pair else eager)):
            unmet.add(frozenset(pair))
    assert unmet == {frozenset((name, other)) for name, others in APART.items() for other in others}
