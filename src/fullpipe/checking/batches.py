"""Batches that bring out faults: rows differ in length and in their number of labels."""

import torch
from torch import Tensor

from fullpipe.models.tiny import TINY_VOCAB_SIZE
from fullpipe.runtime.formats import IGNORE_INDEX

LENGTH = 12

_FIRST_PLAIN_ID = 4  # lower ids are often special, and so are those in the tiny copy's upper half


def padded_batch(rows: int, seed: int = 0) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(_FIRST_PLAIN_ID, TINY_VOCAB_SIZE // 2, (rows, LENGTH), generator=generator)
    positions = torch.arange(LENGTH)
    mask = positions < LENGTH - 2 * (torch.arange(rows)[:, None] % 4)
    labelled = mask & ((torch.rand(rows, LENGTH, generator=generator) > 0.2) | (positions == 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~labelled, IGNORE_INDEX)}


def replica_batches(replicas: int, microbatches: int, seed: int = 0) -> list[dict[str, Tensor]]:
    """Other rows in each replica, more of them in every second one, and always more rows than micro-batches."""
    return [padded_batch((microbatches + 1) * (1 + index % 2), seed + index) for index in range(replicas)]
