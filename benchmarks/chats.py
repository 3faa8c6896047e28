"""Chats, rollouts and pairs through `Pipeline`'s defaults, beside an ideal trainer that computes every row in full.

The ideal trainer has what TRL has on a GPU: attention within documents, no padding, and a head over labelled tokens
alone. It also has no bubble and no traffic: each rank runs its part of the rows through the unsplit model and updates
its part of the weights, and the ranks' times are averaged.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from statistics import mean, median

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

import fullpipe
from benchmarks.matmul import same_matmul
from benchmarks.measure import check_errors, relative_errors
from benchmarks.timing import alternate, hide_gpus, join, positive, print_table, rank_seconds, ratios, spread
from benchmarks.workloads import Workload, llama
from fullpipe.launch.launcher import launch
from tests.oracle import joined

CHATS = Workload(llama(hidden=384, mlp=1024, blocks=12, heads=6, kv_heads=2, vocabulary=16384), 8, 1, seq_len=1024)
IDEAL, DEFAULTS, UNSHARED = "the ideal trainer", "Pipeline", "share_prefixes=False"

# Each workload's prefixes, rows for each, and the mean tokens of a prefix, of a row's own prompt, and of its answer.
WORKLOADS = {
    "agents": (1, 16, 640, 60, 80),
    "rollouts": (4, 8, 300, 0, 60),
    "pairs": (8, 2, 300, 0, 100),
    "unrelated": (24, 1, 150, 0, 100),
    "text": (8, 1, 0, 0, 750),
}

Row = tuple[list[int], int]  # its tokens, and how many at its end are labelled
Batch = dict[str, Tensor]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chats", description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=positive, default=8, help="timed steps of each entrant")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--unshared", action="store_true", help=f"also time a pipeline with {UNSHARED}")
    args = parser.parse_args()
    report(args.rounds, args.workloads, args.unshared)


def report(rounds: int, workloads: list[str] | None = None, unshared: bool = False) -> None:
    if torch.cuda.device_count() < CHATS.ranks:
        hide_gpus()
    rows = launch(partial(_measure, rounds, workloads or list(WORKLOADS), unshared), CHATS.ranks, CHATS.threads)
    header = "Rows", "Entrant", "Step in ms", "Times as fast as the ideal", "Tokens saved", "Largest gradient error"
    print_table((*header, "Preparing a batch, ms", "With 10 times the rows", "Or the tokens"), rows)


def make_rows(workload: str, step: int, more_rows: int = 1, longer: int = 1) -> list[Row]:
    """Every length varies by a quarter each way."""
    random = Random(f"{workload} {step}")
    prefixes, branches, *lengths = WORKLOADS[workload]

    def text(length: int) -> list[int]:
        size = round(longer * length * random.uniform(0.75, 1.25))
        return random.choices(range(3, CHATS.config["vocab_size"]), k=size)

    rows = []
    for _ in range(prefixes * (more_rows if prefixes > 1 else 1)):
        prefix = text(lengths[0])
        for _ in range(branches * (1 if prefixes > 1 else more_rows)):
            prompt, answer = prefix + text(lengths[1]), text(lengths[2])
            rows.append((prompt + answer, len(answer) - (not prompt)))
    return rows


def padded(rows: list[Row]) -> Batch:
    pad = partial(pad_sequence, batch_first=True)
    return {
        "input_ids": pad([torch.tensor(tokens) for tokens, _ in rows]),
        "attention_mask": pad([torch.ones(len(tokens), dtype=torch.long) for tokens, _ in rows]),
        "labels": pad([torch.tensor([-100] * (len(t) - n) + t[-n:]) for t, n in rows], padding_value=-100),
    }


def _measure(rounds: int, workloads: list[str], unshared: bool) -> list[tuple]:
    device, table = join(CHATS.ranks), []
    builds = {DEFAULTS: {}} | ({UNSHARED: {"share_prefixes": False}} if unshared else {})
    for workload in workloads:
        first = make_rows(workload, 0)
        expected, notes = _plain_gradients(first, device), {}
        ideal = _Ideal(device)
        ideal.backward(first)
        check_errors(IDEAL, relative_errors(_gradients(ideal.model), expected), expected)
        timers = {IDEAL: _timer(workload, same_matmul()(ideal.step), mean)}
        for name, options in builds.items():
            pipe = fullpipe.Pipeline(CHATS.model(), pp=CHATS.ranks, **options)
            record = pipe.dry_run(padded(first))
            pipe.train_step(padded(first))
            error = check_errors(name, relative_errors(joined(pipe, _gradients(pipe)), expected), expected)
            preparing = (_preparing_ms(pipe, workload, *scale) for scale in ((1, 1), (10, 1), (1, 10)))
            notes[name] = f"{record.shared_tokens / record.real_tokens:.0%}", f"{error:.1e}", *preparing
            step = _stepping(pipe.train_step, list(pipe.parameters()))
            timers[name] = _timer(workload, step, max, padded)
        alternate(timers, 1)
        seconds = alternate(timers, rounds)
        for name, own in seconds.items():
            speedup = spread(ratios(seconds[IDEAL], own), ".2f")
            table.append((workload, name, spread(own, ".0f", 1000), speedup, *notes.get(name, [""] * 5)))
    return table


def _gradients(model) -> dict[str, Tensor]:
    return {name: weight.grad for name, weight in model.named_parameters()}


def _plain_gradients(rows: list[Row], device: torch.device) -> dict[str, Tensor]:
    model, labels = CHATS.model().to(device), sum(count for _, count in rows)
    for row in rows:
        model(
            **{key: value.to(device) for key, value in padded([row]).items()}, num_items_in_batch=labels
        ).loss.backward()
    return _gradients(model)


def _preparing_ms(pipe: fullpipe.Pipeline, workload: str, more_rows: int, longer: int) -> str:
    """All that the host does before a step's first op: checking the batch, finding its tree, and dealing it."""
    engine, seconds = pipe._engine, []
    for step in range(5):
        batch = padded(make_rows(workload, step, more_rows, longer))
        dist.barrier()
        start = time.perf_counter()
        engine.prepare_batch(batch, 0).microbatches(engine.loss_parameters.tracker)
        seconds.append(time.perf_counter() - start)
    return f"{1000 * median(seconds):.0f}"


class _Ideal:
    def __init__(self, device: torch.device) -> None:
        AttentionInterface.register("within_documents", _attend_within_documents)
        self.model, self._device = CHATS.model().to(device), device
        self.model.set_attn_implementation("within_documents")
        own = slice(dist.get_rank(), None, CHATS.ranks)
        weights = sorted(self.model.parameters(), key=Tensor.numel)[own]
        self.step = _stepping(lambda rows: self.backward(rows[own]), weights)

    def backward(self, rows: list[Row]) -> None:
        self.model.zero_grad()
        tensor, labels = partial(torch.tensor, device=self._device), sum(count for _, count in rows)
        for pack in _packs(rows):
            ids = tensor([token for tokens, _ in pack for token in tokens])
            positions = tensor([place for tokens, _ in pack for place in range(len(tokens))])
            labelled = tensor([place >= len(tokens) - n for tokens, n in pack for place in range(len(tokens))])
            lengths = [len(tokens) for tokens, _ in pack]
            output = self.model.model(ids[None], position_ids=positions[None], use_cache=False, lengths=lengths)
            logits = self.model.lm_head(output.last_hidden_state[0, :-1][labelled[1:]])
            (cross_entropy(logits, ids[labelled], reduction="sum") / labels).backward()


def _packs(rows: list[Row]) -> Iterator[list[Row]]:
    pack: list[Row] = []
    for row in rows:
        if pack and sum(len(tokens) for tokens, _ in (*pack, row)) > CHATS.seq_len:
            yield pack
            pack = []
        pack.append(row)
    yield pack


def _attend_within_documents(module, query, key, value, mask, scaling, lengths, **_):
    documents = zip(*(tensor.split(lengths, 2) for tensor in (query, key, value)), strict=True)
    parts = [scaled_dot_product_attention(*qkv, is_causal=True, scale=scaling, enable_gqa=True) for qkv in documents]
    return torch.cat([part.transpose(1, 2) for part in parts], 1), None


def _stepping(backward: Callable, weights: list[Tensor]) -> Callable:
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=True)

    def step(batch: object) -> None:
        backward(batch)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _timer(workload: str, step: Callable, combine: Callable, collate: Callable = list) -> Callable[[], float]:
    batches = (collate(make_rows(workload, index)) for index in itertools.count(1))
    return lambda: combine(rank_seconds(partial(step, next(batches))))


if __name__ == "__main__":
    from benchmarks import chats  # the ranks find their function by this name

    chats.main()
