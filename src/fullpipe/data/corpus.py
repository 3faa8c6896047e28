"""Tokenised data, mapped from the cache, and the order in which a run takes it."""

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

NOTE_PREFIX, STOP_PREFIX = "note: ", "stop: "  # counts whose names start so are of notes and of stop tokens
_MAX_NOTES = 50


class CorpusPart(SequenceReader):
    """What was tokenised and packed together: all the sources, or under weights one of them."""

    def __init__(self, name: str, stem: Path, manifest: Mapping[str, Any]) -> None:
        super().__init__(stem)
        self.name, self.counts, files = name, Counter[str](manifest["facts"][stem.name]), manifest["files"]
        self.checksum: str = files[f"{stem.name}.tokens"][:16] + files[f"{stem.name}.index"][:8]


class Corpus:
    """Sequences of at most `seq_len` tokens, numbered through the parts. A pass has as many as they have in all."""

    def __init__(self, parts: Sequence[CorpusPart], seq_len: int, pack: bool, weights: Sequence[Fraction] = ()) -> None:
        self.seq_len, self.packed, self._parts = seq_len, pack, parts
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

    def __getitem__(self, number: int) -> Tokens:
        if not 0 <= number < len(self):
            raise IndexError(number)
        part = bisect_right(self._starts, number) - 1
        return self._parts[part][number - self._starts[part]]

    def index_at(self, position: int, seed: int | None) -> int:
        """Each part goes through passes of its own. Without a seed the order is the stored one, with no weights."""
        if seed is None or len(self._parts) == 1:
            return shuffled_index(position, len(self), seed)
        part, (own,) = next(
            pair for pair in enumerate(self._part_positions(range(position, position + 1), seed)) if pair[1]
        )
        return self._starts[part] + shuffled_index(own, len(self._parts[part]), seed)

    def indices_in(self, positions: range, seed: int) -> set[int]:
        """Those that come at any of these positions. Two passes' worth of positions hold one whole pass."""
        return {
            start + shuffled_index(own, len(part), seed)
            for start, part, span in zip(self._starts, self._parts, self._part_positions(positions, seed), strict=False)
            for own in span[: 2 * len(part)]
        }

    def sample(self, count: int) -> list[Tokens]:
        """About so many, evenly spaced, and mixed as a run has them."""
        found = []
        for part, share in zip(self._parts, self._shares, strict=True):
            own = [part[number] for number in range(0, len(part), math.ceil(len(part) / (count * share)))]
            found += own * max(1, round(count * share / len(own)) if share < 1 else 1)
        return found

    def describe_mix(self, positions: range, seed: int) -> list[str]:
        """A line for each source that has a weight."""
        return [
            f"{part.name} is {float(share):.1%} of the mix: {len(span) / len(part):.2f} passes over its "
            + pluralize(len(part), "sequence")
            for part, share, span in zip(self._parts, self._shares, self._part_positions(positions, seed), strict=True)
            if share < 1
        ]

    def _part_positions(self, positions: range, seed: int) -> list[range]:
        """The positions that these are for each part."""
        return list(map(range, *(count_draws(end, self._shares, seed) for end in (positions.start, positions.stop))))


def _counts_with_prefix(prefix: str, counts: Counter[str]) -> dict[str, int]:
    return {name.removeprefix(prefix): number for name, number in counts.most_common() if name.startswith(prefix)}


def format_notes(counts: Counter[str]) -> str:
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


_FEISTEL_ROUNDS = 6


def shuffled_index(position: int, size: int, seed: int | None) -> int:
    """A Feistel network permutes each pass without a table. It is run again until it lands below `size`."""
    epoch, number = divmod(position, size)
    if seed is None:
        return number
    bits = max(3, (size.bit_length() + 1) // 2)
    while True:
        left, right = divmod(number, 1 << bits)
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, (left + _hash64(f"{seed} {epoch} {turn} {right}")) % (1 << bits)
        if (number := left << bits | right) < size:
            return number


def count_draws(position: int, weights: Sequence[Fraction], seed: int) -> list[int]:
    """How many of the sequences before a position come from each source.

    The first takes its share of all positions, evenly spaced from a seeded offset, and the next its share of those that
    are left. So every batch has about the mix that was asked for.
    """
    counts, left = [], sum(weights)
    for source, weight in enumerate(weights):
        counts.append(math.floor(position * weight / left + Fraction(_hash64(f"{seed} source {source}"), 1 << 64)))
        position, left = position - counts[-1], left - weight
    return counts


def _hash64(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
