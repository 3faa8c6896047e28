"""The host's part in decoding one token for each of a batch's rows: scheduling, launching, sampling and emitting.

A real launch costs the host more than a null one, most of all a graph's, so the times are floors.
"""

import time
from itertools import pairwise
from statistics import median
from unittest import mock

import torch

import fullpipe
from benchmarks.counts import Figure
from fullpipe.generation.offline import OfflineSource
from tests.null_gpu import NullGpus, counts
from tests.null_gpu.models import llama_8b, weightless

_STEPS = 40
_CASES = {
    "1 row": ([32], {}),
    "32 rows of 16 to 512 tokens": (range(16, 513, 16), {}),
    "the same, with temperature and top-p": (range(16, 513, 16), {"temperature": 0.7, "top_p": 0.9}),
    "256 rows of 32 to 287 tokens": (range(32, 288), {}),
}


def count():
    for case, (rows, seconds, launches, syncs) in NullGpus().run(_measure)[0].items():
        yield Figure(f"Host time to decode a token, {case}", 1e3 * seconds, "ms", at_most=2 if rows <= 32 else None)
        yield Figure("Its launches", launches)
        yield Figure("Its host syncs", syncs, at_most=1)


def _measure():
    weightless()
    pipe = fullpipe.Pipeline(llama_8b(32), dtype=torch.bfloat16, inference=True)
    return {case: (len(lengths), *_median_step(pipe, lengths, options)) for case, (lengths, options) in _CASES.items()}


def _median_step(pipe, lengths, options):
    """Returns the seconds, launches and syncs from one full batch's tokens to the next's."""
    marks, emit = [], OfflineSource.emit

    def record(source, outputs):
        emit(source, outputs)
        if len(outputs) == len(lengths):
            totals = counts()
            marks.append((time.perf_counter(), totals.launches, totals.syncs))

    with mock.patch.object(OfflineSource, "emit", record):
        pipe.generate([[7 + index] * length for index, length in enumerate(lengths)], _STEPS, stop_tokens=[], **options)
    return [median(after - before for before, after in pairwise(column)) for column in zip(*marks, strict=True)]
