"""A tokenized dataset, memory-mapped from the cache, and the order in which a run reads it.

The sequence at a position of a run follows from the seed alone, so resuming needs none that came before.
"""

import hashlib
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from typing import Any

from fullpipe.data.store import SequenceReader, Tokens
from fullpipe.formatting import pluralize

NOTE_PREFIX, STOP_PREFIX = "note: ", "stop: "  # of the keys that count notes and stop tokens
_MAX_NOTES = 50
_FEISTEL_ROUNDS = 6


class CorpusPart(SequenceReader):
    """The sequences that were tokenized and packed together: all the sources, or under weights one source."""

    def __init__(self, name: str, stem: Path, manifest: Mapping[str, Any]) -> None:
        super().__init__(stem)
        self.name = name
        self.counts = Counter[str](manifest["facts"][stem.name])
        files = manifest["files"]
        self.checksum: str = files[f"{stem.name}.tokens"][:16] + files[f"{stem.name}.index"][:8]


class Corpus:
    """Sequences of at most `seq_len` tokens, indexed through all the parts. An epoch is `len(corpus)` sequences."""

    def __init__(self, parts: Sequence[CorpusPart], seq_len: int, pack: bool, weights: Sequence[Fraction] = ()) -> None:
        self.seq_len = seq_len
        self.packed = pack
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]
        weights = weights or [Fraction(len(part)) for part in parts]
        self._shares = [weight / sum(weights) for weight in weights]
        counts = sum((part.counts for part in parts), Counter[str]())
        self.summary = _format_summary(counts, seq_len, pack)
        self.truncated_rows = counts["cut"]
        self.stop_tokens = sorted(map(int, _counts_with_prefix(STOP_PREFIX, counts)))  # on which labelled answers end
        self.fingerprint: dict[str, str | int] = {
            "sequence length": seq_len,
            "packing": "packed" if pack else "padded",
            "sequences": len(self),
            "tokens": counts["tokens"],
            "labelled tokens": counts["labels"],
            "token checksum": " ".join(part.checksum for part in parts),
        }

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Tokens:
        if not 0 <= index < len(self):
            raise IndexError(index)
        part = bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]

    def index_at(self, position: int, seed: int | None) -> int:
        """Returns the index of the sequence at a position of the run.

        Each part goes through epochs of its own. Without a seed the order is the stored one, and weights are ignored.
        """
        if seed is None or len(self._parts) == 1:
            return shuffled_index(position, len(self), seed)
        spans = self._part_positions(range(position, position + 1), seed)
        part = next(part for part, span in enumerate(spans) if span)
        return self._starts[part] + shuffled_index(spans[part][0], len(self._parts[part]), seed)

    def indices_in(self, positions: range, seed: int) -> set[int]:
        """Returns the indices of the sequences at any of these positions."""
        return {
            start + shuffled_index(position, len(part), seed)
            for start, part, span in zip(self._starts, self._parts, self._part_positions(positions, seed), strict=False)
            for position in span[: 2 * len(part)]  # two epochs' worth of positions contain one whole epoch
        }

    def sample(self, count: int) -> list[Tokens]:
        """Returns about `count` evenly spaced sequences, with the parts mixed as in a run."""
        sequences = []
        for part, share in zip(self._parts, self._shares, strict=True):
            spaced = [part[index] for index in range(0, len(part), math.ceil(len(part) / (count * share)))]
            sequences += spaced * max(1, round(count * share / len(spaced)) if share < 1 else 1)
        return sequences

    def describe_mix(self, positions: range, seed: int) -> list[str]:
        """Returns a line for each weighted source, with its share and its epochs over these positions."""
        return [
            f"{part.name} is {float(share):.1%} of the mix: {len(span) / len(part):.2f} passes over its "
            + pluralize(len(part), "sequence")
            for part, share, span in zip(self._parts, self._shares, self._part_positions(positions, seed), strict=True)
            if share < 1
        ]

    def _part_positions(self, positions: range, seed: int) -> list[range]:
        """Returns, for each part, the range of its own positions that these positions of the run draw."""
        return list(map(range, *(count_draws(end, self._shares, seed) for end in (positions.start, positions.stop))))


def _counts_with_prefix(prefix: str, counts: Counter[str]) -> dict[str, int]:
    return {name.removeprefix(prefix): number for name, number in counts.most_common() if name.startswith(prefix)}


def format_notes(counts: Counter[str]) -> str:
    """Returns the most frequent notes on the data with their row counts, each on a new line."""
    lines = [f"\n{pluralize(rows, 'row')}: {note}" for note, rows in _counts_with_prefix(NOTE_PREFIX, counts).items()]
    more = len(lines) - _MAX_NOTES
    return "".join(lines[:_MAX_NOTES]) + (f"\nand {more:,} more such notes, on fewer rows" if more > 0 else "")


def _format_summary(counts: Counter[str], seq_len: int, pack: bool) -> str:
    full = counts["tokens"] / (counts["sequences"] * seq_len)
    shape = f"of {seq_len:,}, packed {full:.0%} full" if pack else f"of up to {seq_len:,}, padded"
    return (
        f"{pluralize(counts['rows'], 'row')}, {pluralize(counts['tokens'], 'token')} ({counts['labels']:,} labelled) "
        f"in {pluralize(counts['sequences'], 'sequence')} {shape}\n"
        f"{pluralize(counts['cut'], 'row')} cut short, {counts['split']:,} split over sequences, "
        f"{counts['unlabelled']:,} left out with no label{format_notes(counts)}"
    )


def shuffled_index(position: int, size: int, seed: int | None) -> int:
    """Returns the index at `position` when `size` items are shuffled anew in each epoch, unless `seed` is None.

    A Feistel network permutes each epoch without a table. It is applied again until the result is below `size`.
    """
    epoch, index = divmod(position, size)
    if seed is None:
        return index
    bits = max(3, (size.bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for round_ in range(_FEISTEL_ROUNDS):
            left, right = right, (left + _hash64(f"{seed} {epoch} {round_} {right}")) % (1 << bits)
        if (index := left << bits | right) < size:
            return index


def count_draws(position: int, weights: Sequence[Fraction], seed: int) -> list[int]:
    """Returns how many of the sequences before `position` come from each weighted source.

    The first source takes its share of all positions, evenly spaced from a seeded offset, and the next its share of
    those that are left. So every batch has about the mix that was asked for.
    """
    counts, left = [], sum(weights)
    for source, weight in enumerate(weights):
        counts.append(math.floor(position * weight / left + Fraction(_hash64(f"{seed} source {source}"), 1 << 64)))
        position, left = position - counts[-1], left - weight
    return counts


def _hash64(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
