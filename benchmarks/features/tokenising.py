"""Tokenising a file of chats or of texts into a cache on disk, beside `datasets`."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import datasets
import numpy as np

import fullpipe
from benchmarks.features.contest import WORK, Contest, Row, Run, require_equal
from benchmarks.features.inputs import Inputs, Prose
from benchmarks.features.processes import CORES, Command, command_clock, forked, run_command, timed
from fullpipe.data.store import LABEL_BIT, START_BIT, SequenceReader

_ROWS = {"tiny": 10, "small": 200, "large": 10_000}
_SEQ_LEN = 8192  # which cuts no row short


def contests(inputs: Inputs, size: str) -> Iterator[Contest]:
    clock, count = command_clock(size), _ROWS[size]
    for kind, make in (("chats", _chats), ("texts", _texts)):
        data = partial(inputs.rows, f"{kind}-{size}", partial(make, count))
        # Each row has a run of the peer to itself, since a new Python would import lazily within the work.
        for row in (
            Row(f"tokenising {kind}", "Pipeline", WORK, partial(_load_batches, inputs, data)),
            Row(f"tokenising {kind}", "command", clock, partial(_preview, inputs, data, clock)),
        ):
            peers = {
                "datasets, 1 process": partial(_datasets, inputs, data, row.clock, 1),
                f"datasets, {CORES} processes": partial(_datasets, inputs, data, row.clock, CORES),
            }
            fastest = list(peers) if size == "large" and kind == "chats" else list(peers)[:1]
            yield Contest(size, f"{count:,} rows", [row], peers, partial(require_equal, "tokens and labels"), fastest)


def _chats(count: int) -> Iterator[dict]:
    prose = Prose(varied=True)
    for _ in range(count):
        turns = [("user", 30), ("assistant", 90)] * prose.random.choice((1, 1, 2, 3, 4))
        yield {"messages": [prose.message(*turn) for turn in turns]}


def _texts(count: int) -> Iterator[dict]:
    prose = Prose(varied=True)
    return ({"text": prose.passage(250)} for _ in range(count))


def _load_batches(inputs: Inputs, data: partial[Path]) -> Run:
    model, path = inputs.model("1M"), data()

    def work(cache: Path) -> Run:
        pipe = fullpipe.Pipeline(model)
        return timed(lambda: len(fullpipe.load_batches(pipe, path, seq_len=_SEQ_LEN, cache=cache)))

    with inputs.scratch() as cache:
        return Run(forked(partial(work, cache)).seconds, _cached_digest(cache))


def _preview(inputs: Inputs, data: partial[Path], clock: str) -> Run:
    with inputs.scratch() as cache:
        flags = ["--model", inputs.model("1M"), "--data", data(), "--seq-len", _SEQ_LEN, "--cache", cache]
        seconds, _ = run_command(Command("fullpipe", ["train", "--preview", *flags]), clock)
        return Run({clock: seconds}, _cached_digest(cache))


def _datasets(inputs: Inputs, data: partial[Path], clock: str, processes: int) -> Run:
    with inputs.scratch() as cache:
        arguments = [inputs.model("1M"), data(), cache, processes]
        seconds, output = run_command(Command("benchmarks.features.scripts.datasets_map", arguments), clock)
        tables = [datasets.Dataset.from_file(str(file)) for file in cache.glob("tokens*.arrow")]
        rows = (row for table in tables for row in table.with_format("numpy"))
        digest = _digest((row["input_ids"], row.get("assistant_masks", 1)) for row in rows)
        return Run({clock: float(output.split()[-1]) if clock == WORK else seconds}, digest)


def _cached_digest(cache: Path) -> str:
    (index,) = cache.rglob("training.index")
    reader = SequenceReader(index.with_suffix(""))
    sequences = (reader[number] for number in range(len(reader)))
    documents = (part for packed in sequences for part in np.split(packed, np.flatnonzero(packed & START_BIT)[1:]))
    return _digest((tokens % START_BIT, tokens >= LABEL_BIT) for tokens in documents)


def _digest(documents: Iterable[tuple[np.ndarray, np.ndarray | int]]) -> str:
    """Hashes each document's tokens and which of them are labelled, in any order. A first token is never a label."""
    parts = (np.append(ids, np.broadcast_to(labelled, ids.shape)[1:]).astype(np.int64) for ids, labelled in documents)
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(part).digest() for part in parts))).hexdigest()
