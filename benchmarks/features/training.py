"""SFT, DPO, KTO, reward models, LoRA and QLoRA, beside TRL. All entrants take the same steps on the same batches."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from transformers import AutoTokenizer

import fullpipe
from benchmarks.features.contest import WORK, Contest, Row, Run
from benchmarks.features.inputs import Inputs, Prose
from benchmarks.features.processes import CORES, Command, command_clock, forked, run_command, timed
from fullpipe.data.corpus import shuffled_index
from fullpipe.training.objectives import objective_arguments

RATE = 1e-5
# Each feature's objective, whether it trains an adapter, and whether the base is in 4 bits.
FEATURES = {
    "SFT": ("sft", False, False),
    "DPO": ("dpo", False, False),
    "KTO": ("kto", False, False),
    "reward model": ("reward", False, False),
    "LoRA": ("sft", True, False),
    "QLoRA": ("sft", True, True),
}
# The model, the steps, the batch size, and the median words of a message.
_SIZES = {"tiny": ("1M", 2, 4, 4), "small": ("38M", 2, 4, 15), "large": ("38M", 2, 8, 55)}
_TOLERANCE, _KTO_TOLERANCE = 1e-3, 0.05  # each estimates KTO's KL term from other mismatched answers

Steps = list[tuple[float, float]]  # each step's loss and gradient norm


@dataclass(frozen=True)
class Job:
    """One epoch over `rows`, in fp32 with fused AdamW, a constant rate and clipping."""

    inputs: Inputs
    name: str
    model: Callable[[], Path | str]
    rows: list[dict]
    batch_size: int
    objective: str
    quantize: bool = False

    def data(self) -> Path:
        return self.inputs.rows(self.name, lambda: self.rows)

    def order(self) -> list[int]:
        """Returns the rows' indices as fullpipe shuffles them. Under KTO it stores the first row last."""
        count, shift = len(self.rows), int(self.objective == "kto")
        return [(shuffled_index(position, count, seed=0) + shift) % count for position in range(count)]

    def shuffled_data(self) -> Path:
        return self.inputs.rows(f"{self.name}-shuffled", lambda: map(self.rows.__getitem__, self.order()))


def contests(inputs: Inputs, size: str) -> Iterator[Contest]:
    name, steps, batch_size, words = _SIZES[size]
    for feature, (objective, adapted, quantize) in FEATURES.items():
        model = partial(inputs.adapter, name) if adapted else partial(inputs.model, name, objective == "reward")
        rows = _rows(objective, steps * batch_size, words)
        job = Job(inputs, f"{objective}-{size}", model, rows, batch_size, objective, quantize)
        yield contest(feature, size, f"{name}, {steps} steps of {batch_size}", job)


def contest(feature: str, size: str, description: str, job: Job) -> Contest:
    clock = command_clock(size)
    rows = [
        Row(feature, "Pipeline", WORK, partial(_pipeline, job)),
        Row(feature, "command", clock, partial(_command, job, clock)),
    ]
    fewest = 2 if job.objective == "kto" else 1  # TRL's KTO takes its mismatched answers from the micro-batch
    settings = [(ranks, microbatch) for ranks in (1, CORES) for microbatch in (fewest, job.batch_size // ranks)]
    peers = {_trl_name(*setting): partial(_trl, job, clock, *setting) for setting in settings}
    # Padding costs more than a larger micro-batch gains, except on short rows with no head.
    fastest = _trl_name(1, job.batch_size if (size, job.objective) == ("small", "reward") else fewest)
    compare = partial(_compare, _KTO_TOLERANCE if job.objective == "kto" else _TOLERANCE)
    return Contest(size, description, rows, peers, compare, [fastest])


def _trl_name(ranks: int, microbatch: int) -> str:
    return f"TRL, {'DDP' if ranks > 1 else f'{CORES} threads'}, {microbatch} at a time"


def _rows(objective: str, count: int, words: int) -> list[dict]:
    prose, rows = Prose(), []
    sides = ("completion",) if objective in ("sft", "kto") else ("chosen", "rejected")
    for number in range(count):
        row = {"prompt": [prose.message("user", words)]} | {side: [prose.message("assistant", words)] for side in sides}
        rows.append(row | ({"label": number % 2 == 0} if objective == "kto" else {}))
    return rows


def _command(job: Job, clock: str) -> Run:
    with job.inputs.scratch() as folder:
        flags = f"--pp {CORES} --objective {job.objective} --batch-size {job.batch_size} --lr {RATE} --no-pack"
        flags += " --quantize nf4" * job.quantize
        paths = ["--model", job.model(), "--data", job.data(), "--out", folder / "run", "--cache", folder / "cache"]
        seconds, _ = run_command(Command("fullpipe", ["train", *flags.split(), *paths], CORES), clock)
        records = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
        return Run({clock: seconds}, [(record["loss"], record["grad_norm"]) for record in records])


def _trl(job: Job, clock: str, ranks: int, microbatch: int) -> Run:
    with job.inputs.scratch() as folder:
        accumulation = job.batch_size // (ranks * microbatch)
        settings = [job.objective, job.model(), job.shuffled_data(), folder, microbatch, accumulation, RATE]
        command = Command("benchmarks.features.scripts.trl_train", settings + ["--quantize"] * job.quantize, ranks)
        seconds, _ = run_command(command, clock)
        result = json.loads((folder / "result.json").read_text())
        return Run({clock: seconds, WORK: result["seconds"]}, result["steps"])


def _pipeline(job: Job) -> Run:
    with job.inputs.scratch() as folder:
        return forked(partial(_fit, job, job.model(), job.data(), folder), CORES)


def _fit(job: Job, model: Path | str, data: Path, cache: Path) -> Run:
    """Times the steps of a user's script, with the reference's log-probabilities."""
    pipe = fullpipe.Pipeline(model, pp=CORES, dtype=torch.float32, quantize="nf4" if job.quantize else None)
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=RATE, weight_decay=0, fused=True)
    if job.objective == "kto":
        batches = partial(_kto_batches, pipe, *_tokenise_for_kto(job, AutoTokenizer.from_pretrained(model)))
    else:
        pairs = job.objective != "sft"
        loaded = fullpipe.load_batches(pipe, data, job.batch_size, pack=False, pairs=pairs, cache=cache)
        batches = partial(_pair_batches, pipe, loaded, job.objective) if pairs else lambda: loaded
    objective = {} if job.objective == "sft" else objective_arguments(job.objective, beta=None)
    return timed(lambda: [(step.loss, step.grad_norm) for step in pipe.fit(batches(), optimizer, 1.0, **objective)])


def _pair_batches(pipe: fullpipe.Pipeline, loaded: Iterator[list[dict]], objective: str) -> list[list[dict]]:
    steps = [[microbatch | {"share": 1 / microbatch["step_size"]} for microbatch in step] for step in loaded]
    for step in steps if objective == "dpo" else ():
        for microbatch, log_probs in zip(step, pipe.log_probs(step), strict=True):
            microbatch["reference"] = log_probs.sum(1)
    return steps


def _tokenise_for_kto(job: Job, tokenizer: AutoTokenizer) -> tuple[list[dict], list[dict]]:
    """Returns each step's padded batch, and the same with each prompt followed by the answer of the row before."""

    def batch(places: list[int], shift: int) -> dict:
        prompts = [job.rows[place]["prompt"] for place in places]
        chats = [prompt + job.rows[place - shift]["completion"] for place, prompt in zip(places, prompts, strict=True)]
        columns = dict(tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt"))
        labels = columns["input_ids"].masked_fill(columns["attention_mask"] == 0, -100)
        for row, prompt in enumerate(tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]):
            labels[row, : len(prompt)] = -100
        return columns | {"labels": labels, "label": torch.tensor([job.rows[place]["label"] for place in places])}

    order = job.order()
    steps = [order[start : start + job.batch_size] for start in range(0, len(order), job.batch_size)]
    return [batch(places, 0) for places in steps], [batch(places, 1) for places in steps]


def _kto_batches(pipe: fullpipe.Pipeline, matched: list[dict], mismatched: list[dict]) -> Iterator[dict]:
    references = [[pipe.log_probs(batch).sum(1) for batch in step] for step in zip(matched, mismatched, strict=True)]
    for batch, other, (reference, other_reference) in zip(matched, mismatched, references, strict=True):
        kl = (pipe.log_probs(other).sum(1) - other_reference).mean().clamp(min=0)
        yield batch | {"reference": reference, "kl": kl, "share": torch.tensor(1 / len(reference))}


def _compare(tolerance: float, ours: Steps, theirs: Steps) -> str:
    pairs = [pair for steps in zip(ours, theirs, strict=True) for pair in zip(*steps, strict=True)]
    error = max(abs(own / other - 1) for own, other in pairs)
    if not error < tolerance:
        raise AssertionError(f"the losses and gradient norms differ: {ours} against {theirs}")
    return f"losses and norms within {error:.0e}"
