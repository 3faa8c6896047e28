"""Choose the sequence length from the data, whose tokens wait on disk until it is known."""

import math
import pickle
from collections.abc import Generator, Iterable
from pathlib import Path

from fullpipe.data.encoding import Document
from fullpipe.data.examples import sides_of
from fullpipe.options import DEFAULT_SEQ_LEN

_MULTIPLE = 64


def spool(documents: Iterable[Document], path: Path, are_preferences: bool) -> int:
    """Writes the documents to `path`, and returns the sequence length that those with labels need."""
    needed = 0
    with path.open("wb") as file:
        for document in documents:
            pickle.dump(document, file)
            if document.is_text:
                needed = max(needed, DEFAULT_SEQ_LEN)
            elif len(document.tokens) > needed and document.labels:
                rows = sides_of(document.tokens)[0] if are_preferences else [document.tokens]
                needed = max(needed, *map(len, rows))
    return needed


def spooled(path: Path) -> Generator[Document, None, None]:
    """The documents that `spool` wrote."""
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def round_length(needed: int, limit: int, pack: bool) -> int:
    """The smallest round length that holds `needed` tokens, within the limit."""
    return min(limit, max(math.ceil(needed / _MULTIPLE) * _MULTIPLE, DEFAULT_SEQ_LEN if pack else _MULTIPLE))
