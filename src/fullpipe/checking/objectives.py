"""A job's objective on a tiny copy: made-up columns for its batches, and its loss from the unsplit model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from fullpipe.attention.boundaries import IGNORE_INDEX
from fullpipe.models.balance import scaled_balance_loss
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.tiny import TINY_VOCAB_SIZE


def for_preferences(batches: Sequence[Mapping[str, Tensor]]) -> list[dict[str, Tensor]]:
    """Each row with a second that is like it, and a reference about as good as a model that guesses."""
    share, made = torch.tensor(1 / sum(len(batch["labels"]) for batch in batches)), []
    for batch in batches:
        rows = {key: value.repeat_interleave(2, 0) for key, value in batch.items()}
        second = torch.arange(len(rows["labels"])) % 2 == 1
        ids = (rows["input_ids"] + second[:, None]) * rows["attention_mask"]
        labels = ids.masked_fill(rows["labels"] == IGNORE_INDEX, IGNORE_INDEX)
        reference = -(labels[:, 1:] != IGNORE_INDEX).sum(1) * torch.tensor(TINY_VOCAB_SIZE).log()
        columns = {"reference": reference, "label": second, "kl": torch.tensor(0.1), "share": share}
        made.append(rows | {"input_ids": ids, "labels": labels} | columns)
    return made


def unsplit_part(objective: Any, model: Any, rows: Mapping[str, Tensor], share: float) -> Tensor:
    """`share` is the part's weight in a balance loss."""
    output = model(input_ids=rows["input_ids"], attention_mask=rows["attention_mask"], use_cache=False)
    values = output.logits.float()
    if not is_classifier(model):
        values = pad(-cross_entropy(values[:, :-1].mT, rows["labels"][:, 1:], reduction="none"), (1, 0))
    loss: Tensor = objective(values, rows)[0] + share * scaled_balance_loss(model, output)
    return loss
