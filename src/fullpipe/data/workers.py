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
from fullpipe.data.rows import Row, TextRow
from fullpipe.launch.launcher import available_cores
from fullpipe.launch.watchdog import die_with_parent

_TASK_BYTES = 1 << 18
_TASKS_IN_PARENT = 4  # data that is no more than this starts no worker
_MAX_WORKERS = 32  # one process reads and writes for them all, and cannot keep more busy

_encoder: Encoder  # a worker's


def tokenize_in_parallel(encoder: Encoder, rows: Iterable[Row]) -> Iterator[Document]:
    """What `encoder.tokenise` gives."""
    workers = min(available_cores(), _MAX_WORKERS)
    if workers == 1 or multiprocessing.current_process().daemon:  # which may have no children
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
    """Runs of pickled rows. A row that cannot be sent comes as it is."""
    task, size = [], 0
    for row in rows:
        if pickled := _try_pickle(row):
            task.append(pickled)
            size += len(pickled)
        if task and (size >= _TASK_BYTES or not pickled):
            yield task
            task, size = [], 0
        if not pickled:
            yield row
    if task:
        yield task


def _try_pickle(row: Row) -> bytes | None:
    """A text file is read as it is used, and all its work is the tokenizer's."""
    with suppress(RecursionError):
        return None if isinstance(row, TextRow) and row.whole_file else pickle.dumps(row)
    return None


def _init_worker(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    die_with_parent()  # it holds the cache's lock too
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork has none of those threads


def _tokenize_task(task: list[bytes]) -> list[Document]:
    return list(_encoder.tokenize(map(pickle.loads, task)))
