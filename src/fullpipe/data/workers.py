"""Tokenizes rows on all cores, and keeps their order.

A tokenizer has threads of its own, but chat templates and labelling run in Python. The workers are forked, as a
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
from fullpipe.data.rows import Row, TextRow
from fullpipe.launch.launcher import available_cores
from fullpipe.launch.watchdog import die_with_parent

_TASK_BYTES = 1 << 18
_TASKS_IN_PARENT = 4  # so that small data starts no worker
_MAX_WORKERS = 32  # one process reads and writes for them all, and cannot keep more busy

_encoder: Encoder  # set only in a worker process


def tokenize_in_parallel(encoder: Encoder, rows: Iterable[Row]) -> Iterator[Document]:
    """Yields the documents of `encoder.tokenize(rows)`, computed by a pool of worker processes."""
    workers = min(available_cores(), _MAX_WORKERS)
    if workers == 1 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield from encoder.tokenize(rows)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _init_worker, (encoder,))
    running: deque[Future[list[Document]]] = deque()
    try:
        for number, task in enumerate(_group_into_tasks(rows)):
            is_sent = isinstance(task, list) and number >= _TASKS_IN_PARENT
            while len(running) > 2 * workers * is_sent:
                yield from running.popleft().result()
            if not isinstance(task, list):
                yield from encoder.tokenize([task])
            elif is_sent:
                running.append(pool.submit(_tokenize_task, task))
            else:
                yield from encoder.tokenize(map(pickle.loads, task))
        while running:
            yield from running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _group_into_tasks(rows: Iterable[Row]) -> Iterator[list[bytes] | Row]:
    """Yields lists of pickled rows. A row that cannot be sent to a worker is yielded by itself, unpickled."""
    task, size = [], 0
    for row in rows:
        pickled = None
        with suppress(RecursionError):  # the row nests too deeply
            if not (isinstance(row, TextRow) and row.whole_file):  # a streamed text file needs no worker
                pickled = pickle.dumps(row)
        if pickled:
            task.append(pickled)
            size += len(pickled)
        if task and (size >= _TASK_BYTES or not pickled):
            yield task
            task, size = [], 0
        if not pickled:
            yield row
    if task:
        yield task


def _init_worker(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    die_with_parent()  # a forked worker holds the cache's lock too
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork lacks the tokenizer's threads
    encoder.cache_words()


def _tokenize_task(task: list[bytes]) -> list[Document]:
    return list(_encoder.tokenize(map(pickle.loads, task)))
