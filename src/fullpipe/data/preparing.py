"""Tokenizes a dataset once into the cache, and opens the result."""

import math
import pickle
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from fractions import Fraction
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from transformers import PreTrainedTokenizerBase

from fullpipe.data.cache import file_sha256, get_or_build
from fullpipe.data.corpus import NOTE_PREFIX, STOP_PREFIX, Corpus, CorpusPart, format_notes
from fullpipe.data.encoding import Document, Encode, Encoder
from fullpipe.data.examples import example_documents, split_example
from fullpipe.data.files.arrow import download_dataset
from fullpipe.data.files.readers import read_rows
from fullpipe.data.files.sources import HubDataset, format_of, locate_data, walk_folder
from fullpipe.data.preferences import PreferenceKind, parse_example
from fullpipe.data.rows import parse_row
from fullpipe.data.store import Packer, open_writer
from fullpipe.data.tokenizer import tokenizer_digest
from fullpipe.data.workers import tokenize_in_parallel
from fullpipe.errors import FullpipeError
from fullpipe.options import DEFAULT_SEQ_LEN
from fullpipe.progress import progress, progress_on
from fullpipe.text import expand_user

_TRAINING, _HELD_OUT = "training", "held-out"
_LENGTH_MULTIPLE = 64
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

_Source = tuple[str, list[Path]]  # its name and its files
_Documents = Generator[Document, None, None]


class _SourceGroup(NamedTuple):
    """Sources that are packed together, into one entry of the cache."""

    sources: list[_Source]
    contents: list[Any]  # for each source, the formats and digests of its files
    holdout: float

    @classmethod
    def of(cls, sources: list[_Source], holdout: float) -> "_SourceGroup":
        return cls(sources, [_file_digests(files) for _, files in sources], float(holdout))

    @property
    def key(self) -> list[Any]:
        return [self.contents, self.holdout]


def prepare_corpus(
    source: str | Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    seq_len: int,
    *,
    pack: bool = True,
    vocabulary: int | None = None,
    holdout: float = 0.0,
    cache: Path | None = None,
    console: Console | None = None,
    stop_tokens: Sequence[int] = (),
    preferences: PreferenceKind | None = None,
    weights: Sequence[Fraction] = (),
    fit_length: bool = False,
    also_fit: str | Sequence[str] = (),
) -> tuple[Corpus, Corpus | None]:
    """Returns the training corpus, and the held-out one if `holdout` is not 0. Any number of processes may call it.

    Several sources are concatenated, or with `weights` mixed. `stop_tokens` are those on which the model already stops.
    With `preferences`, which are not packed, a sequence is one example of that kind.

    With `fit_length`, `seq_len` is only an upper limit. The length is then the smallest round one that holds each
    unsplittable row of `source` and of `also_fit`, and the result is the same as if that length had been passed.
    `also_fit` is cached too, for a later call with that length.
    """
    encoder_at = partial(Encoder, tokenizer, vocabulary=vocabulary, stop_tokens=stop_tokens)
    encoder = encoder_at(seq_len)
    sources = _locate_sources(source, console)
    grouped = [[member] for member in sources] if weights else [sources]
    groups = [_SourceGroup.of(members, holdout) for members in grouped]
    settings = [tokenizer_digest(tokenizer), pack, vocabulary, sorted(set(stop_tokens)), preferences]

    def tokenize(group: _SourceGroup) -> _Documents:
        encode_rows = partial(tokenize_in_parallel, encoder)
        yield from _tokenize_sources(group.sources, encode_rows, seq_len, console, preferences)
        for (name, files), before in zip(group.sources, group.contents, strict=True):
            if _file_digests(files) != before:
                raise FullpipeError(f"{name} changed while it was read; start again once it is written.")

    def open_entry(group: _SourceGroup, length: int, documents: _Documents) -> tuple[Path, dict[str, Any]]:
        """Returns the group's cache folder and manifest. `documents` is consumed only if the cache lacks them."""
        build = partial(_write_splits, group, encoder_at(length).split(documents), length, pack)
        with closing(documents):  # after a failed write, this ends its workers and its progress bar
            return get_or_build(cache, [group.key, length, settings], build)

    def choose_length(measured: list[_SourceGroup], folder: Path) -> int:
        """Returns the length, after building each group's entry so that no other process tokenizes the data again."""
        spools = [(group, folder / f"{number}.spool") for number, group in enumerate(measured)]
        needed = max(_write_spool(tokenize(group), path, bool(preferences)) for group, path in spools)
        rounded = math.ceil(needed / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
        length = min(seq_len, max(rounded, DEFAULT_SEQ_LEN if pack else _LENGTH_MULTIPLE))
        for group, path in spools:
            open_entry(group, length, _read_spool(path))
            path.unlink()
        return length

    if fit_length:
        measured = [*groups, _SourceGroup.of(_locate_sources(also_fit, console), 0)] if also_fit else groups
        key = ["length", [group.key for group in measured], seq_len, settings]
        seq_len = get_or_build(cache, key, partial(choose_length, measured))[1]["facts"]
        encoder = encoder_at(seq_len)
    entries = [(group.sources[0][0], *open_entry(group, seq_len, tokenize(group))) for group in groups]

    def parts(split: str) -> list[CorpusPart]:
        return [CorpusPart(name, folder / split, manifest) for name, folder, manifest in entries]

    held_out = Corpus(parts(_HELD_OUT), seq_len, pack) if holdout else None
    return Corpus(parts(_TRAINING), seq_len, pack, weights), held_out


def iter_documents(
    source: str | Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    seq_len: int,
    *,
    vocabulary: int | None = None,
    stop_tokens: Sequence[int] = (),
    console: Console | None = None,
    preferences: PreferenceKind | None = None,
) -> Iterator[Document]:
    """Lazily yields the labelled documents that `prepare_corpus` would write, without using the cache."""
    encoder = Encoder(tokenizer, seq_len, vocabulary, stop_tokens)
    documents = _tokenize_sources(_locate_sources(source, console), encoder.tokenize, seq_len, None, preferences)
    return (document for document in encoder.split(documents) if document.num_labels)


def _locate_sources(source: str | Sequence[str], console: Console | None) -> list[_Source]:
    if not (names := [source] if isinstance(source, str) else source):
        raise FullpipeError("there is no data; give --data a file, a folder or a hub name such as owner/name.")
    return [(name, _source_files(name, console)) for name in names]


def _tokenize_sources(
    sources: list[_Source], encode_rows: Encode, seq_len: int, console: Console | None, kind: PreferenceKind | None
) -> Iterator[Document]:
    """Yields the documents of each source in turn. Raises FullpipeError for a source with nothing to train on."""
    for source, files in sources:
        counts = Counter[str]()
        with _tokenizing_progress(source, files, console) as report:
            rows = _read_files(files, partial(parse_example, kind) if kind else parse_row, report)
            for document in example_documents(kind, rows, encode_rows) if kind else encode_rows(rows):
                counts.update(rows=document.starts_row, labels=document.num_labels, cut=document.overflow == "cut")
                counts.update(NOTE_PREFIX + note for note in document.notes)
                yield document
        if not counts["rows"]:
            raise FullpipeError(f"{source} is empty; give data with text in it.")
        if not counts["labels"]:
            short = f"raise --seq-len, as {seq_len} tokens end before the answer"
            raise FullpipeError(
                f"none of the {counts['rows']:,} row(s) of {source} holds a label, that is text, a completion or an "
                f"assistant's turn to predict; {short if counts['cut'] else 'add some'}.{format_notes(counts)}"
            )


def _source_files(source: str, console: Console | None) -> list[Path]:
    """Returns the data files of a path or a hub name, downloading the latter."""
    found = locate_data(source)
    if isinstance(found, HubDataset):
        _say(console, f"{source} is not a local path; reading the data set from the Hugging Face Hub")
        return download_dataset(found, progress=bool(console and console.is_terminal))
    folder = expand_user(source)
    if folder.is_dir() and (others := [file for file in walk_folder(folder) if not format_of(file)]):
        _say(console, f"Leaving out {len(others):,} file(s) of other types, such as {others[0]}")
    return found


def _file_digests(files: list[Path]) -> list[tuple[str | None, str]]:
    try:
        return [(format_of(file), file_sha256(file)) for file in files]
    except OSError as error:
        raise FullpipeError(f"cannot read {error.filename}: {error.strerror}.") from None


def _say(console: Console | None, line: str) -> None:
    if console:
        console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def _tokenizing_progress(source: str, files: list[Path], console: Console | None) -> Iterator[Callable[[float], None]]:
    """Shows the progress of tokenizing, if there is a console. Yields a function to call with the bytes read."""
    if not console:
        yield lambda done: None
        return
    size = sum(file.stat().st_size for file in files)
    with progress_on(console), progress(f"tokenising {source} ({size / 1e6:,.1f} MB)", size, announce=True) as report:
        yield report


def _read_files(
    files: list[Path], parse: Callable[[object, str], Any], report: Callable[[float], None]
) -> Iterator[Any]:
    """Yields the rows that `parse` makes of the files' records, and reports the total bytes read so far."""
    done = 0
    for file in files:
        yield from read_rows(file, lambda position: report(done + position), parse)  # noqa: B023
        done += file.stat().st_size


def _write_splits(
    group: _SourceGroup, documents: Iterator[Document], seq_len: int, pack: bool, folder: Path
) -> dict[str, Counter[str]]:
    """Writes the documents into the training and held-out splits, packed if asked, and returns each split's counts."""
    with open_writer(folder / _TRAINING) as training, open_writer(folder / _HELD_OUT) as held_out:
        writers = {_TRAINING: training, _HELD_OUT: held_out}
        packers = {name: Packer(seq_len, writer.write) for name, writer in writers.items()}
        counts = {name: Counter[str]() for name in writers}
        splits = _assign_splits(group.holdout)
        split = _TRAINING
        seen = set[str]()
        for document in documents:
            labels = document.num_labels
            if document.stands_alone:
                split = next(splits) if labels else _TRAINING
            if document.starts_row:
                seen.clear()
                counts[split]["unlabelled"] += not labels
            counts[split]["rows"] += split not in seen
            seen.add(split)
            if document.overflow:
                counts[split][document.overflow] += 1
            counts[split].update(NOTE_PREFIX + note for note in document.notes)
            counts[split].update(f"{STOP_PREFIX}{token}" for token in document.stop_tokens)
            if labels:
                counts[split]["labels"] += labels
                (packers[split].add if pack else writers[split].write)(document.tokens)
        for name, writer in writers.items():
            packers[name].flush()
            counts[name].update(sequences=writer.sequences, tokens=writer.tokens)
    if not training.sequences:
        raise FullpipeError(
            f"{' with '.join(name for name, _ in group.sources)} is too short: "
            f"holding out {group.holdout} leaves nothing to train on; give more data."
        )
    return counts


def _assign_splits(holdout: float) -> Iterator[str]:
    """Yields each row's split. One row in every 1/holdout is held out, at a varying offset to avoid periodic data."""
    share = Fraction(str(holdout))
    for run in count():
        length = math.ceil((run + 1) / share) - math.ceil(run / share) if share else 1 << 20
        chosen = int(run * _GOLDEN_RATIO % 1 * length) if share else None
        yield from (_HELD_OUT if offset == chosen else _TRAINING for offset in range(length))


def _write_spool(documents: Iterable[Document], path: Path, are_preferences: bool) -> int:
    """Pickles the documents to `path` until the sequence length is known, and returns the length that they need."""
    needed = 0
    with path.open("wb") as file:
        for document in documents:
            pickle.dump(document, file)
            if document.is_text:
                needed = max(needed, DEFAULT_SEQ_LEN)
            elif len(document.tokens) > needed and document.num_labels:
                rows = split_example(document.tokens)[0] if are_preferences else [document.tokens]
                needed = max(needed, *map(len, rows))
    return needed


def _read_spool(path: Path) -> _Documents:
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)
