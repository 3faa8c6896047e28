"""Synthetic batches that bring out faults: their rows differ in length and in their number of labels."""

from collections.abc import Mapping, Sequence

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
    """Returns a different batch for each replica, of unequal sizes and with more rows than micro-batches."""
    return [padded_batch((microbatches + 1) * (1 + index % 2), seed + index) for index in range(replicas)]


def with_common_prefix(batches: Sequence[Mapping[str, Tensor]], seed: int = 0) -> list[dict[str, Tensor]]:
    """Puts one prefix before all rows, whose second half has labels in every other row."""
    prefix, longer = padded_batch(1, seed - 1)["input_ids"].flatten(), []
    for batch in batches:
        ids = prefix.expand(len(batch["labels"]), -1)
        labelled = (torch.arange(len(ids))[:, None] % 2 == 0) & (torch.arange(len(prefix)) >= LENGTH // 2)
        columns = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "labels": ids.where(labelled, IGNORE_INDEX),
        }
        longer.append({name: torch.cat([columns[name], column], 1) for name, column in batch.items()})
    return longer


def as_preference_pairs(batches: Sequence[Mapping[str, Tensor]]) -> list[dict[str, Tensor]]:
    """Pairs each row with a similar one, and adds the columns that the dpo, kto and reward objectives read.

    The reference log-probabilities are those of a model that guesses uniformly.
    """
    share, pairs = torch.tensor(1 / sum(len(batch["labels"]) for batch in batches)), []
    for batch in batches:
        rows = {key: value.repeat_interleave(2, 0) for key, value in batch.items()}
        second = torch.arange(len(rows["labels"])) % 2 == 1
        ids = (rows["input_ids"] + second[:, None]) * rows["attention_mask"]
        labels = ids.masked_fill(rows["labels"] == IGNORE_INDEX, IGNORE_INDEX)
        reference = -(labels[:, 1:] != IGNORE_INDEX).sum(1) * torch.tensor(TINY_VOCAB_SIZE).log()
        columns = {"reference": reference, "label": second, "kl": torch.tensor(0.1), "share": share}
        pairs.append(rows | {"input_ids": ids, "labels": labels} | columns)
    return pairs
