"""Turn rows into documents on all cores, in their order.

A tokenizer has threads of its own, but chat templates and labels are Python's work. The workers are forked, as a
DataLoader's are, so they import nothing and share the tokenizer's memory.
"""

import gc
import multiprocessing
import os
import pickle
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress

from fullpipe.data.encoding import Document, Encoder
from fullpipe.data.rows import Row, Text
from fullpipe.launch.launcher import cores
from fullpipe.launch.watchdog import die_with_parent

_TASK_BYTES = 1 << 18
_TASKS_ALONE = 4  # data that is no more than this starts no worker
_MOST_WORKERS = 32  # one process reads and writes for them all, and cannot keep more busy

_encoder: Encoder  # a worker's


def encode(encoder: Encoder, rows: Iterable[Row]) -> Iterator[Document]:
    """What `encoder.tokenise` gives."""
    workers = min(cores(), _MOST_WORKERS)
    if workers == 1 or multiprocessing.current_process().daemon:  # which may have no children
        yield from encoder.tokenise(rows)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (encoder,))
    running: deque[Future[list[Document]]] = deque()
    try:
        for number, task in enumerate(_tasks(rows)):
            is_sent = isinstance(task, list) and number >= _TASKS_ALONE
            while len(running) > 2 * workers * is_sent:
                yield from running.popleft().result()
            if not isinstance(task, list):
                yield from encoder.tokenise([task])
            elif is_sent:
                running.append(pool.submit(_work, task))
            else:
                yield from encoder.tokenise(map(pickle.loads, task))
        while running:
            yield from running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _tasks(rows: Iterable[Row]) -> Iterator[list[bytes] | Row]:
    """Runs of pickled rows. A row that cannot be sent comes as it is."""
    task, size = [], 0
    for row in rows:
        if pickled := _pickled(row):
            task.append(pickled)
            size += len(pickled)
        if task and (size >= _TASK_BYTES or not pickled):
            yield task
            task, size = [], 0
        if not pickled:
            yield row
    if task:
        yield task


def _pickled(row: Row) -> bytes | None:
    """A text file is read as it is used, and all its work is the tokenizer's."""
    with suppress(RecursionError):
        return None if isinstance(row, Text) and row.whole_file else pickle.dumps(row)
    return None


def _start(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    die_with_parent()  # it holds the cache's lock too
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork has none of those threads


def _work(task: list[bytes]) -> list[Document]:
    return list(_encoder.tokenise(map(pickle.loads, task)))
