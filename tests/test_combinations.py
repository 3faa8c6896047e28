"""Features together change no gradient. A failure prints its draw, which follows from the seed in its name."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import combinations, product
from random import Random
from unittest import mock

import peft
import pytest
import torch

import fullpipe
from fullpipe.checking.compare import StepResult, compare
from fullpipe.checking.parity import quantized_like
from fullpipe.declaring import declared_options
from fullpipe.head import chunks
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.models.tiny import perturb_constant_weights
from fullpipe.options import LoraSettings, PipelineOptions
from fullpipe.schedule import PIPEDREAM_2BW
from fullpipe.schedule import families as schedules
from tests.host_pool import use_late_pool
from tests.oracle import TOLERANCE, VOCABULARY, gather, joined, make_batch, objective_step, reference_step, tiny

QUICK, SWEEP = range(8), range(8, 500)
STEPS, LR, CLIP, BALANCE = 2, 0.05, 0.01, 0.5

MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 60},
    "mistral": {"sliding_window": 4},
    "qwen3": {},
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 4},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "cohere": {},
    "olmo2": {},
    "phi": {},
    "phi3": {"pad_token_id": 5},
    "gpt_neox": {},
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [1]},
}
WITHOUT_TP_PLAN, WITH_EXPERTS = ("gpt2", "opt"), ("mixtral", "qwen3_moe")
GRIDS = [(pp, tp, dp) for pp, tp, dp in product((1, 2, 3, 4), (1, 2, 4), (1, 2, 3, 4)) if pp * tp * dp <= 4]
TRAINED = {"all": 6, "some": 2, "lora_rank": 2, "lora on linears": 1, "lora on the ends": 1, "lora and a head": 1}
SHAPES = ("plain", "padded", "left-padded", "packed", "unlabelled rows", "ready-made")


@dataclass(frozen=True)
class Draw:
    seed: int
    model: str
    blocks: int
    tied: bool
    trained: str
    from_folder: bool
    chunked_head: bool
    shape: str
    empty_replica: bool
    loop: str
    clipped: bool
    objective: bool
    options: dict

    @property
    def ranks(self):
        return math.prod(self.options[axis] for axis in ("pp", "tp", "dp"))


def draw(seed):
    """Only what is supported is drawn, so that every draw runs."""
    random = Random(seed)
    pp, tp, dp = random.choices(GRIDS, [5 if grid[0] > 1 or grid == (1, 2, 2) else 1 for grid in GRIDS])[0]
    favoured = WITH_EXPERTS * (4 if dp % 2 == 0 else 1)
    model = random.choice([name for name in (*MODELS, *favoured) if tp == 1 or name not in WITHOUT_TP_PLAN])
    schedule, blocks = random.choice(schedules.ALL_NAMES), random.randint(1, 6)
    trained = random.choices(list(TRAINED), list(TRAINED.values()))[0]
    options = {"pp": pp, "tp": tp, "dp": dp, "fsdp": dp > 1 and schedule != PIPEDREAM_2BW and random.random() < 0.5}
    options |= {"schedule": schedule, "microbatches": random.randint(1, 6)}
    options |= draw_stages(random, schedule, pp, blocks)
    options["lora_rank"] = 2 if trained == "lora_rank" else None
    options["balance_loss"] = random.choice([None, BALANCE]) if model in WITH_EXPERTS else None
    options["microbatch_shape"] = random.choice([None, None, None, (2, 10)])
    # By a generator of its own, so that each seed keeps its other choices.
    options["attention"] = Random(-seed).choice(["auto", "auto", "eager", "auto" if model == "opt" else "fullpipe"])
    options["vocab_parallel"] = Random(f"vocabulary {seed}").random() < 0.5
    slices = Random(f"slices {seed}").choice([1, 1, 1, 2, 3, 5])
    options["slices"] = 1 if schedule == PIPEDREAM_2BW or options["attention"] == "eager" else slices
    saving = Random(f"savings {seed}")
    options |= {name: schedule != PIPEDREAM_2BW and saving.random() < 0.4 for name in ("offload", "offload_optimizer")}
    options["reshard"] = options["fsdp"] and saving.random() < 0.75
    may_quantize = trained.startswith("lora") and tp == 1 and not options["fsdp"]
    options["quantize"] = "nf4" if may_quantize and saving.random() < 0.5 else None
    spread = [ep for ep in (2, 4) if not dp % ep and model in WITH_EXPERTS and schedule != PIPEDREAM_2BW]
    options["ep"] = saving.choice([1, *spread * 3])
    options["sequence_parallel"] = tp > 1 and saving.random() < 0.5
    options |= draw_the_rest(Random(f"rest {seed}"), options, model)
    return Draw(
        seed=seed,
        model=model,
        blocks=blocks,
        tied=random.random() < 0.5,
        trained=trained,
        from_folder=trained in ("all", "lora_rank") and random.random() < 0.3,
        chunked_head=random.random() < 0.5,
        shape=random.choice(SHAPES),
        empty_replica=dp > 1 and random.random() < 0.4,
        loop="fit"
        if schedule == PIPEDREAM_2BW
        else random.choice(["train_step", "train_step", "accumulate", "fit", "fit"]),
        clipped=random.random() < 0.25,
        objective=not (options["balance_loss"] or options["loss_fn"]) and Random(f"objective {seed}").random() < 0.3,
        options=options,
    )


def draw_the_rest(random, options, model):
    whole_logits = options["slices"] == 1 and not options["vocab_parallel"]
    whole_matrices = options["tp"] == 1 and not options["fsdp"]
    rest = {
        "loss_fn": next_token_loss if whole_logits and random.random() < 0.15 else None,
        "compile": random.random() < 0.05 and "aot_eager",
        "memory_limit": random.choice([None, 2.5, 8]) if options["schedule"] == "auto" else None,
        "optimizer": "muon" if whole_matrices and random.random() < 0.2 else "adamw",
        "labelled_share": random.choice([1.0, 0.3]),
        "document_length": random.choice([None, 4]),
    }
    if options["partition"]:  # uneven stages need more
        rest["memory_limit"] = None
    if options["lora_rank"]:
        targets = {"gpt2": "c_attn", "gpt_neox": "dense", "phi3": "qkv_proj"}.get(model, "q_proj,v_proj")
        norm = {"gpt2": "ln_1", "opt": "self_attn_layer_norm", "olmo2": "q_norm"}.get(model, "input_layernorm")
        rest |= {"lora_alpha": random.choice([None, 3]), "lora_targets": random.choice([None, targets])}
        rest["modules_to_save"] = random.choice([None, norm, "lm_head"])
    return rest


def next_token_loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def draw_stages(random, schedule, pp, blocks):
    per_rank = {"interleaved": random.randint(1, 3), "auto": random.randint(1, 2)}.get(schedule)
    stages = pp * per_rank if per_rank else len(schedules.placement(schedule, pp))
    homes = random.choices(range(stages), k=blocks)
    partition = random.choice([None, [homes.count(stage) for stage in range(stages)]])
    recompute = random.choice([False, False, True, True, 1, [random.randint(0, 2) for _ in range(stages)]])
    return {"chunks": None if schedule == "auto" else per_rank, "partition": partition, "recompute": recompute}


def make_model(case):
    heads = {"num_key_value_heads": 4} if case.options["tp"] == 4 and case.seed % 2 else {}
    model = tiny(case.model, case.blocks, tie_word_embeddings=case.tied, **MODELS[case.model], **heads)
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


def make_rows(random, shape):
    """One replica's batch. Its first row always has a label."""
    if shape == "ready-made":
        return [make_rows(random, random.choice(SHAPES[:-1])) for _ in range(random.randint(1, 7))]
    rows, length = random.randint(1, 7), random.randint(3, 11)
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
    return batch if (batch["labels"][:, 2:] != -100).any() else make_rows(random, shape)


def make_steps(case):
    """For each step its batches, each with one entry a replica. Sizes differ everywhere."""
    random, dp = Random(case.seed), case.options["dp"]

    def batch():
        empty = random.randrange(dp) if case.empty_replica else None
        return [[] if replica == empty else make_rows(random, case.shape) for replica in range(dp)]

    return [[batch() for _ in range(2 if case.loop == "accumulate" else 1)] for _ in range(STEPS)]


def unsplit_parts(case, replicas):
    """A balance loss depends on which rows run together. Without one, each replica's rows are taken whole."""
    parts = []
    for rows in replicas:
        if isinstance(rows, list):
            parts += rows
            continue
        count = min(case.options["microbatches"], len(rows["labels"])) if case.options["balance_loss"] else 1
        parts += [{key: value.tensor_split(count)[index] for key, value in rows.items()} for index in range(count)]
    return [part for part in parts if (part["labels"][:, 1:] != -100).any()]


def make_reference(case):
    balance = {"output_router_logits": True, "router_aux_loss_coef": BALANCE} if case.options["balance_loss"] else {}
    with mock.patch.dict(MODELS[case.model], balance):
        model = make_model(case)
    settings = LoraSettings.of(PipelineOptions(model, **case.options))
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


@torch.no_grad()
def language_loss(model, parts):
    counts = [int((part["labels"][:, 1:] != -100).sum()) for part in parts]
    losses = (float(model(**part, use_cache=False, output_router_logits=False).loss) for part in parts)
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def pipeline_steps(case, pipe, reference, steps, optimizer, max_norm):
    """Each step's loss and norm, and under `fit` its record."""
    own = [[replicas[pipe.dp_rank] for replicas in batches] for batches in steps]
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
        assert sum(float(pipe.eval_step(batch, **given)) for batch in batches) == pytest.approx(wanted, rel=1e-5)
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
    reference, rounded = quantized_like(pipe, reference, torch.float32)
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
            if record and not (case.objective or case.options["loss_fn"]):
                assert_same_accuracy(record, reference, unsplit_parts(case, batches[0]))
            expected, expected_norm = unsplit_step(case, reference, batches, max_norm)
            expected = expected._replace(gradients={n: g for n, g in expected.gradients.items() if n not in rounded})
            grads = joined(pipe, seen)
            own = {name: w.detach().clone() for name, w in joined(pipe, dict(pipe.named_parameters())).items()}
            outcomes, held = zip(*gather((StepResult(loss, grads), own)), strict=True)
            found = compare(outcomes, expected, torch.float32)
            assert not found.mismatched, f"worst is {found.worst}, among {found.mismatched}"
            assert all((grad is None) == (expected.gradients[name] is None) for name, grad in grads.items())
            assert norm == pytest.approx(expected_norm, rel=TOLERANCE)
            assert_stepped(weights, own, expected.gradients)
            # Both go on from the same weights, since the next step would magnify this one's rounding.
            weights = {name: weight for theirs in held for name, weight in theirs.items()}
            if case.options["schedule"] != PIPEDREAM_2BW:  # whose first two steps both run on the initial weights
                for name, weight in weights.items():
                    reference.get_parameter(name).data.copy_(weight)


def marks_of(seed):
    """Every batch has shapes of its own, so a draw that compiles takes minutes."""
    if draw(seed).options["compile"]:
        return [pytest.mark.sweep, pytest.mark.long]
    return [] if seed in QUICK else [pytest.mark.sweep]


@pytest.mark.every_case
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=marks_of(seed)) for seed in (*QUICK, *SWEEP)])
def test_features_together_give_the_unsplit_gradients(ranks, tmp_path, seed):
    print(case := draw(seed))
    ranks(case.ranks).run(run, case, tmp_path, time_limit=800 if case.options["compile"] else 200)


def test_every_option_is_drawn_or_has_a_reason_not_to_be():
    drawn = {name for seed in SWEEP for name, value in draw(seed).options.items() if value}
    no_gradient_follows = {"seed", "timeout", "inference", "revision", "trust_remote_code"}
    need_another_oracle = {"dtype", "lora_dropout", "resize_embeddings", "num_labels", "router_bias_rate"}
    need_another_oracle.add("trainable_tokens")  # tests/models/adapters/test_trainable_tokens.py has its layouts
    assert declared_options(PipelineOptions).keys() - drawn == no_gradient_follows | need_another_oracle


def features_of(case):
    options = case.options
    return {
        **{axis: options[axis] > 1 for axis in ("pp", "tp", "dp")},
        "fsdp": options["fsdp"],
        "vocabulary parallel": options["vocab_parallel"] and options["pp"] > 1,
        **{name: bool(options[name]) for name in ("reshard", "offload", "offload_optimizer", "quantize")},
        "ep": options["ep"] > 1,
        "sequence parallel": options["sequence_parallel"],
        "objective": case.objective,
        "slices": options["slices"] > 1,
        "own attention": options["attention"] == "fullpipe",
        "eager attention": options["attention"] == "eager",
        "recompute": bool(options["recompute"]),
        "empty stage": 0 in (options["partition"] or ()),
        "lora": case.trained.startswith("lora"),
        "tied": case.tied,
        "experts": case.model in WITH_EXPERTS,
        "chunked head": case.chunked_head,
        "fit": case.loop == "fit",
        "packed": case.shape == "packed",
        "ready-made": case.shape == "ready-made",
    }


def test_the_sweep_reaches_every_choice_and_every_pair_of_features():
    cases = [draw(seed) for seed in SWEEP]
    assert {case.model for case in cases} == MODELS.keys()
    assert {case.trained for case in cases} == TRAINED.keys()
    assert {case.shape for case in cases} == set(SHAPES)
    assert {case.options["schedule"] for case in cases} == set(schedules.ALL_NAMES)
    assert {(case.options["pp"], case.options["tp"], case.options["dp"]) for case in cases} == set(GRIDS)
    used = [features_of(case) for case in cases]
    unmet = [pair for pair in combinations(used[0], 2) if not any(all(map(one.get, pair)) for one in used)]
    refused = [(name, "quantize") for name in ("tp", "fsdp", "reshard")]
    refused += [("quantize", "sequence parallel"), ("slices", "eager attention")]
    assert unmet == [*refused, ("own attention", "eager attention"), ("packed", "ready-made")]
