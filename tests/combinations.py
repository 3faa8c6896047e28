"""Seeded draws of a model, a batch and a pipeline's options, and a fixed set of them that covers every pair."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from random import Random

import torch

from fullpipe.schedule import PIPEDREAM_2BW
from fullpipe.schedule import families as schedules

CANDIDATES = range(4000)  # the seeds from which the covering set is chosen
BALANCE = 0.5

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
    one_shape: bool  # whether all micro-batches have the same shape, so that compiling makes few graphs
    options: dict

    @property
    def bf16(self):
        return self.options["dtype"] == torch.bfloat16

    @property
    def ranks(self):
        return math.prod(self.options[axis] for axis in ("pp", "tp", "dp"))


@cache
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
    options["dtype"] = Random(f"dtype {seed}").choice([None, None, torch.bfloat16])
    options |= draw_the_rest(Random(f"rest {seed}"), options, model)
    selective = Random(f"selective {seed}")
    if options["recompute"] and selective.random() < 0.5:
        given = options["recompute"]
        by_stage = isinstance(given, list) and [selective.choice([count, "selective"]) for count in given]
        options["recompute"] = by_stage or "selective"
    sharing = Random(f"prefixes {seed}")
    may_share = options["attention"] != "eager" and not options["loss_fn"]
    options["share_prefixes"] = sharing.choice([None, False, may_share, may_share])
    options["prefix_share"] = sharing.choice([0.0, 0.5])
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
        one_shape=bool(options["compile"]) and Random(f"one shape {seed}").random() < 0.8,
        options=options,
    )


def draw_the_rest(random, options, model):
    whole_logits = options["slices"] == 1 and not options["vocab_parallel"]
    whole_matrices = options["tp"] == 1 and not options["fsdp"]
    rest = {
        "loss_fn": next_token_loss if whole_logits and random.random() < 0.15 else None,
        "compile": random.random() < 0.1 and "aot_eager",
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


def features_of(case):
    options = case.options
    return {
        **{axis: options[axis] > 1 for axis in ("pp", "tp", "dp")},
        "fsdp": options["fsdp"],
        "vocabulary parallel": options["vocab_parallel"] and options["pp"] > 1,
        **{name: bool(options[name]) for name in ("reshard", "offload", "offload_optimizer", "quantize")},
        "bf16": case.bf16,
        "compile": bool(options["compile"]),
        "pipedream-2bw": options["schedule"] == PIPEDREAM_2BW,
        "loss_fn": bool(options["loss_fn"]),
        "balance loss": bool(options["balance_loss"]),
        "ep": options["ep"] > 1,
        "sequence parallel": options["sequence_parallel"],
        "objective": case.objective,
        "slices": options["slices"] > 1,
        "shared prefixes": bool(options["share_prefixes"]),
        "own attention": options["attention"] == "fullpipe",
        "eager attention": options["attention"] == "eager",
        "recompute": bool(options["recompute"]) and options["recompute"] != "selective",
        "selective": options["recompute"] == "selective",
        "empty stage": 0 in (options["partition"] or ()),
        "lora": case.trained.startswith("lora"),
        "tied": case.tied,
        "experts": case.model in WITH_EXPERTS,
        "chunked head": case.chunked_head,
        "fit": case.loop == "fit",
        "packed": case.shape == "packed",
        "ready-made": case.shape == "ready-made",
    }


def goals_of(case):
    """Returns the pairs of features that meet in a draw, and its schedule, batch shape and trained weights."""
    present = [name for name, used in features_of(case).items() if used]
    return {*combinations(present, 2), case.options["schedule"], case.shape, case.trained}


def cost_of(case):
    """Roughly how long a draw takes: each rank runs the guards and the planner, and then its passes."""
    options = case.options
    setup = 2 + (options["slices"] > 1) + options["vocab_parallel"] + 2 * bool(options["microbatch_shape"])
    passes = (
        options["microbatches"] * options["slices"] * (1 + (case.loop == "accumulate") + (case.shape == "ready-made"))
    )
    return case.ranks * (setup + passes * case.blocks / 8)


def cover(seeds, met):
    """Greedily picks cheap seeds until they reach every goal that any of `seeds` does. Adds those goals to `met`."""
    goals, chosen = {seed: goals_of(draw(seed)) - met for seed in seeds}, []
    while any(goals.values()):
        chosen.append(max(goals, key=lambda seed: len(goals[seed]) ** 2 / cost_of(draw(seed))))
        met |= goals[chosen[-1]]
        goals = {seed: rest for seed, wanted in goals.items() if (rest := wanted - met)}
    return chosen


@cache
def covering_set():
    """Returns the seeds that cover every pair without compiling, and the further ones that pair it with the rest."""
    met, cases = set(), [draw(seed) for seed in CANDIDATES if draw(seed).blocks > 1]
    eager = cover([case.seed for case in cases if not case.options["compile"]], met)
    small = [case for case in cases if max(case.options["slices"], case.options["microbatches"] - 1) <= 2]
    few_graphs = [case for case in small if case.one_shape]
    return eager, cover([case.seed for case in few_graphs], met)
