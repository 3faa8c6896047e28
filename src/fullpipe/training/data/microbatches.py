"""A replica's micro-batches of a corpus, as one pipeline must get them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from fullpipe.data.batches import SequenceCosts, collate, iter_batches
from fullpipe.data.corpus import Corpus
from fullpipe.data.examples import split_example
from fullpipe.data.isolation import Isolation
from fullpipe.pipeline import Pipeline
from fullpipe.runtime.formats import IGNORE_INDEX

Microbatch = dict[str, Tensor]


@dataclass(frozen=True)
class MicrobatchBuilder:
    pipe: Pipeline
    isolation: Isolation

    def steps(
        self, corpus: Corpus, batch_size: int, seed: int | None, start: int, stop: int
    ) -> Iterator[list[Microbatch]]:
        """Each step between two positions. Without a seed, in the stored order."""
        pipe = self.pipe
        prices = None if seed is None else SequenceCosts.from_model(pipe.config, pipe._local_model.shapes)
        parts = self._microbatch_count(math.ceil(batch_size / pipe.dp_size))
        place: dict[str, Any] = {"replica": pipe.dp_rank, "replicas": pipe.dp_size, "microbatches": parts}
        # A packed row has no mask, so routers that are balanced would count its padding as tokens.
        has_balance_loss = getattr(pipe.config.get_text_config(), "output_router_logits", False)
        trim = bool(has_balance_loss or pipe._features.get("router_bias_rate"))
        steps = iter_batches(corpus, batch_size, seed=seed, start=start, stop=stop, prices=prices, trim=trim, **place)
        if self.isolation.shifts_labels:
            return steps
        return (
            [{**part, "labels": pad(part["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)} for part in s] for s in steps
        )

    def microbatch_indices(self, corpus: Corpus, numbers: Sequence[int]) -> list[list[int]]:
        """Of preferences: the examples of this replica's micro-batches. Those of like length go together."""
        own = sorted(numbers, key=lambda number: -len(corpus[number]))[self.pipe.dp_rank :: self.pipe.dp_size]
        return (
            [hand.tolist() for hand in np.array_split(own, min(self._microbatch_count(len(own)), len(own)))]
            if own
            else []
        )

    def collate_preferences(self, corpus: Corpus, hand: Sequence[int], sides: tuple[int, ...]) -> Microbatch:
        """These sides of each example, in turn."""
        rows = collate(corpus, [split_example(corpus[number])[0][side] for number in hand for side in sides])
        if not self.pipe._features.get("a classifier"):
            return rows
        padding = self.pipe.config.get_text_config().pad_token_id  # the model finds a row's end by it
        mask = rows["attention_mask"]
        return {"input_ids": rows["input_ids"].masked_fill(mask == 0, padding), "attention_mask": mask}

    def _microbatch_count(self, rows: int) -> int:
        return rows if self.isolation.rows == "alone" else self.pipe.schedule.microbatches


def step_indices(corpus: Corpus, batch_size: int, seed: int | None, start: int, stop: int) -> Iterator[list[int]]:
    """The numbers of each step's sequences, over all replicas."""
    for first in range(start, stop, batch_size):
        yield [corpus.index_at(at, seed) for at in range(first, min(first + batch_size, stop))]
