"""Each step's micro-batches, as a pure function of the position in the data."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fullpipe.data.corpus import Corpus
from fullpipe.data.store import LABEL_BIT, START_BIT, Tokens
from fullpipe.errors import FullpipeError
from fullpipe.runtime.formats import IGNORE_INDEX

_SAMPLE_SEQUENCES = 256  # sequences


class SequenceCosts(NamedTuple):
    """Multiply-adds of a forward pass. Only their ratios matter."""

    token: float
    pair: float  # of a token and one that it attends to
    label: float

    @classmethod
    def from_model(cls, config: Any, shapes: Mapping[str, Sequence[int]]) -> "SequenceCosts | None":
        """From the unsplit model's weights. None under a balance loss, which depends on the rows that run together."""
        config = config.get_text_config()
        if getattr(config, "output_router_logits", False):
            return None
        width, active = getattr(config, "hidden_size", 1), getattr(config, "num_experts_per_tok", None) or 1
        token = sum(
            math.prod(shape) * (active / shape[0] if len(shape) == 3 and "experts" in name else 1)
            for name, shape in shapes.items()
            if tuple(shape[:1]) != (config.vocab_size,)
        )
        return cls(token, 2 * width * getattr(config, "num_hidden_layers", 1), width * config.vocab_size)

    def cost(self, sequence: Tokens) -> float:
        pairs = float((_document_lengths(sequence) ** 2).sum()) / 2
        return self.token * len(sequence) + self.pair * pairs + self.label * int((sequence >= LABEL_BIT).sum())


def partition_by_cost(costs: Sequence[float], parts: int) -> list[list[int]]:
    """The indices of each part: the dearest goes first, to the cheapest part that has room.

    The parts' sizes differ by one at most, as when they are consecutive, so none needs more memory.
    """
    size, extra = divmod(len(costs), parts)
    hands: list[list[int]] = [[] for _ in range(parts)]
    totals = [0.0] * parts
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        chosen = min(
            (part for part in range(parts) if len(hands[part]) < size + (part < extra)), key=totals.__getitem__
        )
        hands[chosen].append(index)
        totals[chosen] += costs[index]
    return [sorted(hand) for hand in hands]


def sample_statistics(corpus: Corpus) -> tuple[float, float]:
    """The share of tokens that are labelled, and the length of the average token's document, from a sample."""
    sample = corpus.sample(_SAMPLE_SEQUENCES)
    tokens, labels = np.concatenate(sample), sum(int((sequence >= LABEL_BIT).sum()) for sequence in sample)
    return labels / len(tokens), float((_document_lengths(tokens) ** 2).sum()) / len(tokens)


def _document_lengths(tokens: Tokens) -> Any:
    return np.diff(np.flatnonzero(tokens & START_BIT), append=len(tokens))


def iter_batches(
    corpus: Corpus,
    batch_size: int,
    *,
    seed: int | None,
    start: int = 0,
    stop: int | None = None,
    replica: int = 0,
    replicas: int = 1,
    microbatches: int = 1,
    prices: SequenceCosts | None = None,
    trim: bool = False,
) -> Iterator[list[dict[str, Tensor]]]:
    """For each step, this replica's micro-batches. `start` and `stop` count sequences over all replicas and passes.

    Each pass is a permutation set by the seed and the pass alone. Without a seed it is the stored order.
    With `prices` the sequences are dealt by cost, and without in runs.
    With `trim` a packed micro-batch ends at its longest sequence, as a padded one does.
    """
    if batch_size < 1 or microbatches < 1 or start < 0 or not 0 <= replica < replicas:
        raise FullpipeError(
            f"cannot make batches with {batch_size=}, {microbatches=}, {start=}, {replica=} and {replicas=}; "
            "sizes start at 1, and positions and replicas at 0."
        )

    def step(first: int) -> list[dict[str, Tensor]]:
        end = first + batch_size if stop is None else min(first + batch_size, stop)
        everyones = [corpus[corpus.index_at(at, seed)] for at in range(first, end)]
        own = _split_sequences(everyones, replicas, prices)[replica]
        if prices and not corpus.packed:  # a micro-batch is as long as its longest row
            parts = _split_sequences(sorted(own, key=len, reverse=True), microbatches, None)
        else:
            parts = _split_sequences(own, microbatches, prices)
        return [collate(corpus, part, trim) for part in parts if part]

    return map(step, count(start, batch_size) if stop is None else range(start, stop, batch_size))


def _split_sequences(sequences: list[Tokens], parts: int, prices: SequenceCosts | None) -> list[list[Tokens]]:
    if prices and parts > 1:
        hands: Any = partition_by_cost(list(map(prices.cost, sequences)), parts)
    else:
        hands = np.array_split(range(len(sequences)), parts)
    return [[sequences[index] for index in hand] for hand in hands]


def collate(corpus: Corpus, sequences: Sequence[Tokens], trim: bool = False) -> dict[str, Tensor]:
    lengths = np.array([len(sequence) for sequence in sequences])[:, None]
    places = np.arange(corpus.seq_len if corpus.packed and not trim else lengths.max())
    marked = np.zeros((len(sequences), len(places)), np.int64)
    marked[places < lengths] = np.concatenate(sequences)
    ids = marked % START_BIT
    batch = {"input_ids": ids, "labels": np.where(marked & LABEL_BIT, ids, IGNORE_INDEX)}
    if corpus.packed:
        # A mask would turn off the one that transformers derives from the positions. Padding is one more document.
        starts = (marked & START_BIT > 0) | (places == lengths)
        batch["position_ids"] = places - np.maximum.accumulate(places * starts, axis=1)
    else:
        batch["attention_mask"] = (places < lengths).astype(np.int64)
    return {name: torch.from_numpy(array) for name, array in batch.items()}
