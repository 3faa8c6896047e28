"""Makes each step's micro-batches, as a pure function of the position in the data, balanced by compute cost."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fullpipe.data.corpus import Corpus
from fullpipe.data.prefixes import find_kin
from fullpipe.data.store import LABEL_BIT, START_BIT, Tokens
from fullpipe.runtime.formats import IGNORE_INDEX

_SAMPLE_SEQUENCES = 256


class SequenceCosts(NamedTuple):
    """The forward multiply-adds for each token, attended pair and label of a sequence. Only their ratios matter."""

    token: float
    pair: float  # of a query and a key
    label: float

    @classmethod
    def from_model(cls, config: Any, shapes: Mapping[str, Sequence[int]]) -> "SequenceCosts | None":
        """Returns the costs for these weight shapes, or None under a balance loss, which regrouping rows changes."""
        config = config.get_text_config()
        if getattr(config, "output_router_logits", False):
            return None
        width, top_k = getattr(config, "hidden_size", 1), getattr(config, "num_experts_per_tok", None) or 1
        token = sum(
            math.prod(shape) * (top_k / shape[0] if len(shape) == 3 and "experts" in name else 1)
            for name, shape in shapes.items()
            if tuple(shape[:1]) != (config.vocab_size,)
        )
        return cls(token, 2 * width * getattr(config, "num_hidden_layers", 1), width * config.vocab_size)

    def cost(self, sequence: Tokens) -> float:
        pairs = float((_document_lengths(sequence) ** 2).sum()) / 2
        return self.token * len(sequence) + self.pair * pairs + self.label * int((sequence >= LABEL_BIT).sum())


def partition_by_cost(costs: Sequence[float], parts: int, kin: Sequence[Sequence[int]] = ()) -> list[list[int]]:
    """Divides the indices of `costs` into `parts` lists of about equal total cost, greedily from the largest.

    The lists' lengths differ by at most one, as in a consecutive split, so none needs more memory. Each group of `kin`,
    which cover all indices if given, stays together wherever a list has room for it.
    """
    size, extra = divmod(len(costs), parts)
    groups: list[list[int]] = [[] for _ in range(parts)]
    rooms, totals = [size + (part < extra) for part in range(parts)], [0.0] * parts
    alone = [[index] for index in range(len(costs))]
    for members in sorted(kin or alone, key=lambda members: (-len(members), -sum(costs[index] for index in members))):
        left = list(members)
        while left:
            cheapest = min(range(parts), key=lambda part: (-min(rooms[part], len(left)), totals[part]))
            taken, left = left[: rooms[cheapest]], left[rooms[cheapest] :]
            groups[cheapest] += taken
            rooms[cheapest] -= len(taken)
            totals[cheapest] += sum(costs[index] for index in taken)
    return [sorted(group) for group in groups]


def sample_statistics(corpus: Corpus) -> tuple[float, float]:
    """Estimates the share of tokens that have a label, and the length of the document that the average token is in."""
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
    keeps_kin: bool = False,
) -> Iterator[list[dict[str, Tensor]]]:
    """Yields this replica's micro-batches for each step.

    `start` and `stop` count sequences over all replicas and epochs. Each epoch is a permutation set by the seed and the
    epoch alone; without a seed it is the stored order. With `prices` the sequences are balanced by cost, and otherwise
    split consecutively. With `trim` a packed micro-batch ends at its longest sequence, as a padded one does. With
    `keeps_kin` and `prices`, sequences that share a long prefix go to one replica.
    """

    def step(first: int) -> list[dict[str, Tensor]]:
        end = first + batch_size if stop is None else min(first + batch_size, stop)
        global_batch = [corpus[corpus.index_at(position, seed)] for position in range(first, end)]
        kin = find_kin(global_batch, math.ceil(len(global_batch) / replicas)) if keeps_kin and replicas > 1 else ()
        local_batch = _split_sequences(global_batch, replicas, prices, kin)[replica]
        if prices and not corpus.packed:  # a micro-batch is as long as its longest row
            parts = _split_sequences(sorted(local_batch, key=len, reverse=True), microbatches, None)
        else:
            parts = _split_sequences(local_batch, microbatches, prices)
        return [collate(corpus, part, trim) for part in parts if part]

    return map(step, count(start, batch_size) if stop is None else range(start, stop, batch_size))


def _split_sequences(
    sequences: list[Tokens], parts: int, prices: SequenceCosts | None, kin: Sequence[Sequence[int]] = ()
) -> list[list[Tokens]]:
    if prices and parts > 1:
        groups: Any = partition_by_cost(list(map(prices.cost, sequences)), parts, kin)
    else:
        groups = np.array_split(range(len(sequences)), parts)
    return [[sequences[index] for index in group] for group in groups]


def collate(corpus: Corpus, sequences: Sequence[Tokens], trim: bool = False) -> dict[str, Tensor]:
    """Pads the sequences into one micro-batch: input_ids, labels, and position_ids if packed or else attention_mask."""
    lengths = np.array([len(sequence) for sequence in sequences])[:, None]
    positions = np.arange(corpus.seq_len if corpus.packed and not trim else lengths.max())
    flagged = np.zeros((len(sequences), len(positions)), np.int64)
    flagged[positions < lengths] = np.concatenate(sequences)
    ids = flagged % START_BIT
    batch = {"input_ids": ids, "labels": np.where(flagged & LABEL_BIT, ids, IGNORE_INDEX)}
    if corpus.packed:
        # A mask would turn off the one that transformers derives from the positions. Padding is one more document.
        starts = (flagged & START_BIT > 0) | (positions == lengths)
        batch["position_ids"] = positions - np.maximum.accumulate(positions * starts, axis=1)
    else:
        batch["attention_mask"] = (positions < lengths).astype(np.int64)
    return {name: torch.from_numpy(array) for name, array in batch.items()}
