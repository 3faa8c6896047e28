"""The bytes that a block moves beside its matmuls, and the compilations that a run still needs after its third step."""

import numpy as np
import torch

import fullpipe
from benchmarks.counts import Figure
from benchmarks.counts.step import block_and_ends
from tests.null_gpu import NullGpus, counted, models

QLORA = {"lora_rank": 16, "quantize": "nf4", "recompute": True}


def count():
    for what, length, options, goal in (("A block", 4096, {}, 3), ("A QLoRA block, recomputed", 2048, QLORA, 4)):
        ((block, _),) = NullGpus().run(block_and_ends, length, schedule="zb1p", **options)
        yield Figure(f"{what}, {length:,} tokens", block.gigabytes, "GB", goal, block.gigabytes_by_kernel)
    (later,) = NullGpus().run(after_the_third_step)
    yield Figure("Compilations after the third step, on packed chats", later.compilations, at_most=0)
    yield Figure("Triton kernels loaded after it", later.kernel_loads, at_most=0)


def after_the_third_step():
    """Returns the counts of later steps and evaluations, whose rows, lengths and labelled shares all vary."""
    models.weightless()
    pipe, random = fullpipe.Pipeline(models.llama_8b(2), microbatches=2, schedule="zb1p"), np.random.default_rng(0)
    pipe.eval_step(packed_chats(random, 4, 2048))  # as `fullpipe train` does before its first step
    for _ in range(3):
        pipe.train_step(packed_chats(random, 4, 2048))
    shapes = [(4, 2048), (3, 2048), (1, 2048), (2, 4096), (1, 16384), (5, 777), (2, 128), (1, 100), (6, 9), (1, 2)]
    with counted() as later:
        for rows, length in shapes:
            for filled in (1.0, 0.4):  # a row that is mostly padding is repacked
                pipe.train_step(packed_chats(random, rows, length, filled))
                pipe.eval_step(packed_chats(random, rows, length, filled))
    return later


def packed_chats(random, rows, length, filled=1.0):
    """Returns rows of chats of random lengths whose answers are labelled. Padding is one more document."""
    positions, labelled = np.zeros((rows, length), np.int64), np.zeros((rows, length), bool)
    for row in range(rows):
        start, end = 0, max(2, int(length * filled))
        while start < end:
            size = min(int(random.integers(2, 900)), end - start)
            positions[row, start : start + size] = np.arange(size)
            labelled[row, start + random.integers(1, max(2, size)) : start + size] = True
            start += size
        positions[row, end:] = np.arange(length - end)
    ids = torch.from_numpy(random.integers(3, 1000, (rows, length)))
    labels = ids.masked_fill(~torch.from_numpy(labelled), -100)
    return {"input_ids": ids, "position_ids": torch.from_numpy(positions), "labels": labels}
