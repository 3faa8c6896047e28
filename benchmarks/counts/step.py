"""Counts one micro-batch of a training step, split into a block and the model's two ends."""

import gc
import warnings
from typing import NamedTuple

import fullpipe
from benchmarks.counts.traffic import Traffic
from tests.null_gpu import counted, models

_MICROBATCHES = 4
_BLOCKS = 1, 3


class Work(NamedTuple):
    """What one micro-batch's forward and backward ask of the GPU in one part of the model."""

    gigabytes_by_kernel: dict[str, float]  # beside matmuls and attention
    gradient_gigabytes: float  # that matmuls read and write as they add to fp32 gradients
    launches: float
    unseen_launches: float  # those that `Traffic` could not attribute to any op or kernel
    syncs: float

    @property
    def gigabytes(self):
        return sum(self.gigabytes_by_kernel.values())

    def plus(self, other, times):
        ours, theirs = self.gigabytes_by_kernel, other.gigabytes_by_kernel
        by_kernel = {name: ours.get(name, 0) + times * theirs.get(name, 0) for name in ours | theirs}
        return Work(by_kernel, *(a + times * b for a, b in zip(self[1:], other[1:], strict=True)))


_NO_WORK = Work({}, 0, 0, 0, 0)


def block_and_ends(length, config=models.llama_8b, **options):
    """Returns the work of one block, and of the embedding, head and loss, on a row of this length. Needs a rank."""
    models.weightless()
    warnings.filterwarnings("ignore", "pipeline rank .* will need")  # for an optimizer, which is never made here
    few, many = (_microbatch_work(config(blocks), length, options) for blocks in _BLOCKS)
    block = _NO_WORK.plus(many.plus(few, -1), 1 / (_BLOCKS[1] - _BLOCKS[0]))
    return block, few.plus(block, -_BLOCKS[0])


def _microbatch_work(config, length, options):
    gc.collect()  # the previous pipeline would take the card's memory
    pipe = fullpipe.Pipeline(config, microbatches=_MICROBATCHES, **options)
    batch = models.rows(_MICROBATCHES, length)
    pipe.train_step(batch)
    with Traffic():  # a dispatch mode changes what Dynamo guards on, so this step may compile again
        pipe.train_step(batch)
    with counted() as counts, Traffic() as traffic:
        pipe.train_step(batch)
    by_kernel = {name: size / 1e9 for name, size in traffic.by_kernel.items()}
    unseen = counts.launches - traffic.seen_launches
    step = Work(by_kernel, traffic.gradient_bytes / 1e9, counts.launches, unseen, counts.syncs)
    return _NO_WORK.plus(step, 1 / _MICROBATCHES)
