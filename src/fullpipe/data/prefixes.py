"""The prefixes that a corpus's sequences share: how many tokens that saves, and which sequences belong together."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fullpipe.data.corpus import Corpus
from fullpipe.data.store import START_BIT, Tokens
from fullpipe.features.prefixes.trie import SHORTEST_NODE, Worth, build_trie, repeated_tokens

_SAMPLE_STEPS, _SAMPLE_TOKENS = 16, 1 << 22
_KIN = 0.1  # of the mean document, which two must share to be kept together
_NEGLIGIBLE = 0.02


def estimate_prefix_share(corpus: Corpus, batch_size: int, replicas: int, seed: int, objective: str = "sft") -> float:
    """Returns the share of tokens that repeat a prefix within one replica's rows, over a run's first steps."""
    rows = min(math.ceil(batch_size / replicas), len(corpus), max(2, _SAMPLE_TOKENS // corpus.seq_len))
    repeated = total = 0
    for first in range(0, min(len(corpus) - rows + 1, _SAMPLE_STEPS * batch_size), batch_size):
        sequences = [corpus[corpus.index_at(position, seed)] for position in range(first, first + rows)]
        documents = [document for _, document in _documents(sequences, objective)]
        repeated += repeated_tokens(build_trie(documents, Worth(SHORTEST_NODE)))
        total += sum(map(len, documents))
        if total > _SAMPLE_TOKENS:
            break
    return round(repeated / total, 3) if repeated > _NEGLIGIBLE * total else 0.0


def find_kin(sequences: Sequence[Tokens], most: int, objective: str = "sft") -> list[list[int]]:
    """Groups the sequences whose documents share a long prefix, the longest first, into groups of at most `most`."""
    owners, documents = zip(*_documents(sequences, objective), strict=True)
    worth = Worth(SHORTEST_NODE, saving=_KIN * sum(map(len, documents)) / len(documents))
    group_of = [[index] for index in range(len(sequences))]
    for node in sorted(build_trie(documents, worth), key=lambda node: -node.stop):
        groups = {group_of[owners[document]][0]: group_of[owners[document]] for document in node.sequences}
        if len(groups) > 1 and sum(map(len, groups.values())) <= most:
            merged = [index for group in groups.values() for index in group]
            for index in merged:
                group_of[index] = merged
    return list({group[0]: group for group in group_of}.values())


def _documents(sequences: Sequence[Tokens], objective: str) -> Iterator[tuple[int, Tokens]]:
    """Yields the ids of each document that is trained on, after its sequence's index. KTO trains on only the first."""
    for index, sequence in enumerate(sequences):
        documents = np.split(sequence % START_BIT, np.flatnonzero(sequence[1:] & START_BIT) + 1)
        yield from ((index, document) for document in documents[: 1 if objective == "kto" else None])
