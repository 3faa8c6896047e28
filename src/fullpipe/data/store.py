"""Packs sequences and stores them on disk: one file of tokens, and one of the offsets at which sequences end."""

import mmap
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from fullpipe.limits import MAX_TOKEN_ID

Tokens = NDArray[np.uint32]

# A stored token's two highest bits say that it is a label, and that it starts a document.
START_BIT = MAX_TOKEN_ID + 1
LABEL_BIT = START_BIT << 1
_OPEN_SEQUENCES = 64  # that a packer may still add to


class SequenceWriter:
    def __init__(self, tokens: BinaryIO, index: BinaryIO) -> None:
        self._tokens, self._index = tokens, index
        self.sequences = self.tokens = 0
        index.write(bytes(8))

    def write(self, sequence: Tokens) -> None:
        self.sequences += 1
        self.tokens += len(sequence)
        self._tokens.write(sequence.astype("<u4").tobytes())
        self._index.write(self.tokens.to_bytes(8, "little"))


@contextmanager
def open_writer(stem: Path) -> Iterator[SequenceWriter]:
    """Yields a writer of the files `stem`.tokens and `stem`.index."""
    with stem.with_suffix(".tokens").open("wb") as tokens, stem.with_suffix(".index").open("wb") as index:
        yield SequenceWriter(tokens, index)


class SequenceReader:
    """The sequences in the files `stem`.tokens and `stem`.index, memory-mapped."""

    def __init__(self, stem: Path) -> None:
        self._tokens, self._index = _mmap_file(stem.with_suffix(".tokens")), _mmap_file(stem.with_suffix(".index"))

    def __len__(self) -> int:
        return len(self._index) // 8 - 1

    def __getitem__(self, index: int) -> Tokens:
        start, end = np.frombuffer(self._index[8 * index : 8 * index + 16], "<i8")
        sequence = np.frombuffer(self._tokens[4 * start : 4 * end], "<u4")
        # Pages once touched would count as this process's memory until it held the whole file.
        self._tokens.madvise(mmap.MADV_DONTNEED)
        self._index.madvise(mmap.MADV_DONTNEED)
        return sequence


def _mmap_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class Packer:
    """A best-fit packer of documents into sequences. It splits no document, and keeps only a few sequences open."""

    def __init__(self, seq_len: int, write: Callable[[Tokens], None]) -> None:
        self._seq_len, self._write = seq_len, write
        self._open: list[tuple[int, int, list[Tokens]]] = []  # room left, age, documents
        self._added = 0

    def add(self, document: Tokens) -> None:
        self._added += 1
        best = bisect_left(self._open, (len(document),))
        room, age, documents = self._open.pop(best) if best < len(self._open) else (self._seq_len, self._added, [])
        insort(self._open, (room - len(document), age, [*documents, document]))
        if len(self._open) > _OPEN_SEQUENCES or not self._open[0][0]:
            self._write(np.concatenate(self._open.pop(0)[2]))

    def flush(self) -> None:
        """Writes out the sequences that are still open, oldest first."""
        for _, _, documents in sorted(self._open, key=lambda sequence: sequence[1]):
            self._write(np.concatenate(documents))
        self._open.clear()
