"""Every causal-LM type of transformers against its unsplit tiny copy. As a module, it writes their verdicts."""

import inspect
import json
import re
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fullpipe
from fullpipe.checking.batches import LENGTH, padded_batch, with_common_prefix
from fullpipe.checking.parity import step_and_compare, unsplit_step
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models.tiny import NoTinyCopyError, build_tiny_copy, count_blocks
from fullpipe.runtime.formats import IGNORE_INDEX
from tests.oracle import gather
from tests.ranks import Ranks

ALL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
NAMED = [
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "phi3", "olmo2"),
    *("granite", "cohere", "gpt2", "gpt_neox", "opt", "bloom", "falcon", "deepseek_v3", "gpt_oss", "mamba"),
]
OTHERS = [model_type for model_type in ALL if model_type not in NAMED]
VARIANTS = ["packed", "recompute", "bf16", "bf16 and the model's attention", "saved", "balance", "vocabulary"]
VARIANTS += ["selective"]
RECOMPUTE = {"recompute": True, "selective": "selective"}
SLICED = {"slices": "", "slices, packed": "packed", "slices, balance": "balance"}
SHARED = {"shared": "", "shared, balance": "balance"}
EXACT, REFUSED, NO_TINY_COPY, WRONG, NOT_APPLICABLE = "exact", "refused", "no tiny copy", "wrong", "not applicable"

STATED = {"is_decoder": True, "head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2}
STATED |= {"n_routed_experts": 8, "n_shared_experts": 1, "default_language": "en_XX"}

PP, STAGES, MICROBATCHES, ROWS, SLICES = 2, 4, 3, 5, 3
TIME_LIMIT = 90
PAGE = Path(__file__).parents[1] / "docs" / "models.md"
FEATURE_VERDICTS = Path(__file__).with_name("verdicts.json")  # of the other types, under two of the variants
MARK = "<!-- `make models` writes everything below this line. -->\n"


def packed_batch(rows):
    """Each row holds several sequences, marked only by `position_ids` that start again."""
    ids = padded_batch(rows)["input_ids"]
    positions = torch.arange(LENGTH) % (4 + torch.arange(rows)[:, None] % 4)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORE_INDEX)}


class Result(NamedTuple):
    verdict: str
    detail: str = ""
    error: float = 0.0
    attention: str = ""


def default_config(model_type):
    """transformers' defaults, completed where they leave out what every real checkpoint states."""
    config = AutoConfig.for_model(model_type)
    fields = config.to_dict()
    for name, value in STATED.items():
        if name in fields and not fields[name] and (name != "head_dim" or "qk_rope_head_dim" not in fields):
            setattr(config, name, value)
    return config


def try_type(model_type, variant="plain"):
    """Runs on each rank. Only building the pipeline may refuse: an error within a step is a failure."""
    warnings.simplefilter("ignore")
    shares, variant = (True, SHARED[variant]) if variant in SHARED else (None, variant)
    slices, variant = (SLICES, SLICED[variant]) if variant in SLICED else (1, variant)
    try:
        config = default_config(model_type)
    except Exception as error:
        return Result(NO_TINY_COPY, f"transformers rejects its default config: {summarize_error(error)}")
    if variant == "balance":
        text = getattr(config, "text_config", None) or config
        if not hasattr(text, "output_router_logits"):
            return Result(NOT_APPLICABLE)
        text.output_router_logits = True
    batch = packed_batch(ROWS) if variant == "packed" else padded_batch(ROWS)
    batch = with_common_prefix([batch])[0] if shares else batch
    dtype = torch.bfloat16 if "bf16" in variant else torch.float32
    with tempfile.TemporaryDirectory() as folder:
        try:
            source = tiny_copy = build_tiny_copy(config, STAGES)
            if variant == "packed" and "position_ids" not in inspect.signature(tiny_copy.forward).parameters:
                return Result(NOT_APPLICABLE)
            if variant == "saved":
                tiny_copy.save_pretrained(folder)  # only rank 0 writes
                source = gather(folder)[0]
                tiny_copy = AutoModelForCausalLM.from_pretrained(source).train()
            attention = tiny_copy.config._attn_implementation if "attention" in variant else "auto"
            expected = unsplit_step(tiny_copy, batch, MICROBATCHES, dtype, other_attention=attention == "auto")
            options = {"dtype": dtype, "partition": spread(tiny_copy), "recompute": RECOMPUTE.get(variant, False)}
            options |= {"vocab_parallel": variant == "vocabulary", "slices": slices, "share_prefixes": shares}
            pipe = fullpipe.Pipeline(
                source, pp=PP, schedule="zbv", microbatches=MICROBATCHES, attention=attention, **options
            )
        except FullpipeError as error:
            reason = (str(error).partition(": ")[2] or str(error)).partition("; give a partition")[0]
            return Result(
                NO_TINY_COPY if isinstance(error, NoTinyCopyError) else REFUSED, reason.split(". ")[0].rstrip(".")
            )
    comparison = step_and_compare(pipe, batch, expected, dtype)
    assert not shares or pipe._engine.last_schedule.trunk
    name, error = comparison.worst
    return Result(WRONG if comparison.mismatched else EXACT, name, error, attention_of(pipe))


def attention_of(pipe):
    """The rows that fullpipe's attention takes."""
    rule = pipe._engine._batch_format.boundaries
    return ", ".join(["packed", *["padded"] * rule.skips_padding, *["repacked"] * rule.repacks]) if rule else "no"


def spread(tiny_copy):
    """Blocks on every stage, so that each kind of boundary is crossed."""
    blocks = count_blocks(tiny_copy)
    return [blocks // STAGES + (stage < blocks % STAGES) for stage in range(STAGES)]


def run_type(ranks, model_type, variant="plain"):
    return ranks.run(try_type, model_type, variant, time_limit=TIME_LIMIT)[0]


def table(results, sliced, shared):
    """Returns the page's generated part, in which types with the same verdicts share a row."""
    counts = Counter(result.verdict for result in results.values())
    worst = max(result.error for result in results.values() if result.verdict == EXACT)
    lines = [
        "",
        f"With transformers {transformers.__version__} and torch {torch.__version__}, of {len(results)} types "
        f"**{counts[EXACT]} are exact**, {counts[REFUSED]} are refused,",
        f"{counts[NO_TINY_COPY]} have no tiny copy and {counts[WRONG]} are wrong. "
        f"fullpipe's attention runs {sum(result.attention not in ('', 'no') for result in results.values())} of them,",
        f"**{sum(result.verdict == EXACT for result in sliced.values())} are exact in slices**, and "
        f"**{sum(result.verdict == EXACT for result in shared.values())} with shared prefixes**. "
        f"The largest error of an exact type is {worst:.0e}.",
    ]
    features = ["fullpipe's attention", "Slices", "Shared prefixes"]
    columns = {EXACT: features, REFUSED: ["Reason"], NO_TINY_COPY: [], WRONG: ["Where"]}
    for verdict, titles in columns.items():
        rows = defaultdict(list)
        for name, result in results.items():
            if result.verdict == verdict:
                cells = (generic(result.detail),)
                if verdict == EXACT:
                    cells = result.attention, sliced[name].verdict, shared[name].verdict
                rows[cells[: len(titles)]].append(f"`{name}`")
        if rows:
            body = [[*cells, ", ".join(names)] for cells, names in sorted(rows.items(), key=lambda row: -len(row[1]))]
            lines += ["", f"### {verdict.capitalize()}", ""]
            lines += [f"| {' | '.join(row)} |" for row in ([*titles, "Types"], ["---"] * (len(titles) + 1), *body)]
    return "\n".join(lines) + "\n"


def generic(reason):
    """Returns a refusal without the tiny copy's block numbers and shapes."""
    reason = re.sub(r"block \d+", "a block", " ".join(reason.split()).replace("|", "/"))
    return re.sub(r"\([\d, ]+\)", "(…)", reason)


def documented_rows():
    """Returns each type's verdict on the page, followed by the other cells of its row."""
    rows = {}
    for section in PAGE.read_text(encoding="utf-8").partition(MARK)[2].split("\n### ")[1:]:
        title, _, _, _, *lines = section.strip().splitlines()
        for line in lines:
            *cells, names = line.strip("| ").split(" | ")
            rows |= dict.fromkeys(re.findall(r"`(.+?)`", names), (title.lower(), *cells))
    return dict(sorted(rows.items()))


def documented():
    """Returns the version of transformers that the page's table names, and each type's verdict there."""
    version = re.search(r"With transformers (\S+)", PAGE.read_text(encoding="utf-8").partition(MARK)[2])[1]
    return version, {name: row[0] for name, row in documented_rows().items()}


def documented_attention(model_type):
    return documented_rows()[model_type][1]


def documented_in_slices():
    return {name: row[2] for name, row in documented_rows().items() if row[0] == EXACT}


def documented_with_sharing():
    return {name: row[3] for name, row in documented_rows().items() if row[0] == EXACT}


def main():
    from tests import architectures  # the ranks find `try_type` by this name

    ranks, results, sliced, shared = Ranks(PP), {}, {}, {}
    for model_type in ALL:
        results[model_type] = architectures.run_type(ranks, model_type)
        print(model_type, *results[model_type], flush=True)
        if results[model_type].verdict == EXACT:
            sliced[model_type] = architectures.run_type(ranks, model_type, "slices")
            print("  in slices", *sliced[model_type], flush=True)
            shared[model_type] = architectures.run_type(ranks, model_type, "shared")
            print("  with shared prefixes", *shared[model_type], flush=True)
    by_variant = {}
    for variant in ("balance", "vocabulary"):
        verdicts = {model_type: architectures.run_type(ranks, model_type, variant).verdict for model_type in OTHERS}
        by_variant[variant] = {name: verdict for name, verdict in verdicts.items() if verdict != NOT_APPLICABLE}
    ranks.stop()
    FEATURE_VERDICTS.write_text(json.dumps(by_variant, indent=1) + "\n")
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + table(results, sliced, shared))


if __name__ == "__main__":
    main()
