"""Each step's micro-batches of a corpus, for one data-parallel replica."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from fullpipe.data.batches import SequenceCosts, collate, iter_batches, partition_by_cost
from fullpipe.data.corpus import Corpus
from fullpipe.data.examples import split_example
from fullpipe.data.isolation import Isolation
from fullpipe.data.prefixes import find_kin
from fullpipe.pipeline import Pipeline
from fullpipe.runtime.formats import IGNORE_INDEX

Microbatch = dict[str, Tensor]


@dataclass(frozen=True)
class MicrobatchBuilder:
    """Builds this replica's micro-batches from a corpus, in the form that the pipeline's model needs."""

    pipe: Pipeline
    isolation: Isolation
    objective: str = "dpo"  # of preference examples

    def steps(self, corpus: Corpus, batch_size: int, seed: int | None, positions: range) -> Iterator[list[Microbatch]]:
        """Yields each step's micro-batches for these positions in the data. Without a seed the data is not shuffled."""
        pipe = self.pipe
        # A packed row has no mask, so routers that are balanced would count its padding as tokens.
        has_balance_loss = getattr(pipe.config.get_text_config(), "output_router_logits", False)
        steps = iter_batches(
            corpus,
            batch_size,
            seed=seed,
            start=positions.start,
            stop=positions.stop,
            prices=None if seed is None else SequenceCosts.from_model(pipe.config, pipe.model_info.shapes),
            trim=bool(has_balance_loss or pipe.pipeline_config.training.router_bias_rate),
            keeps_kin=bool(pipe.pipeline_config.schedule.share_prefixes),
            replica=pipe.dp_rank,
            replicas=pipe.dp_size,
            microbatches=self._microbatch_count(math.ceil(batch_size / pipe.dp_size)),
        )
        if self.isolation.shifts_labels:
            return steps
        return ([{**part, "labels": shift_labels(part["labels"])} for part in step] for step in steps)

    def microbatch_indices(self, corpus: Corpus, indices: Sequence[int]) -> list[list[int]]:
        """Splits this replica's share of a step's preference examples into micro-batches of similar length.

        Examples that share a long prefix go to one replica, and there into neighbouring micro-batches.
        """
        pipe, ordered = self.pipe, sorted(indices, key=lambda index: -len(corpus[index]))
        local = ordered[pipe.dp_rank :: pipe.dp_size]
        # A balance loss depends on which rows run together.
        has_balance_loss = getattr(pipe.config.get_text_config(), "output_router_logits", False)
        if pipe.pipeline_config.schedule.share_prefixes and not has_balance_loss:
            examples = [corpus[index] for index in ordered]
            kin = find_kin(examples, math.ceil(len(examples) / pipe.dp_size), self.objective)
            if len(kin) < len(examples):
                own = set(partition_by_cost(list(map(len, examples)), pipe.dp_size, kin)[pipe.dp_rank])
                local = [ordered[place] for group in kin for place in group if place in own]
        count = min(self._microbatch_count(len(local)), len(local))
        return [group.tolist() for group in np.array_split(local, count)] if local else []

    def collate_preferences(self, corpus: Corpus, indices: Sequence[int], sides: tuple[int, ...]) -> Microbatch:
        """Returns one micro-batch with a row for each of `sides` of each example: 0 is chosen, and 1 rejected."""
        rows = collate(corpus, [split_example(corpus[index])[0][side] for index in indices for side in sides])
        if self.pipe.pipeline_config.model.num_labels is None:
            return rows
        padding = self.pipe.config.get_text_config().pad_token_id  # a classifier finds a row's end by it
        mask = rows["attention_mask"]
        return {"input_ids": rows["input_ids"].masked_fill(mask == 0, padding), "attention_mask": mask}

    def _microbatch_count(self, rows: int) -> int:
        return rows if self.isolation.rows == "alone" else self.pipe.schedule.microbatches


def step_indices(corpus: Corpus, batch_size: int, seed: int | None, positions: range) -> Iterator[list[int]]:
    """Yields the corpus indices of each step's sequences, over all replicas."""
    for first in range(0, len(positions), batch_size):
        yield [corpus.index_at(position, seed) for position in positions[first : first + batch_size]]


def shift_labels(labels: Tensor) -> Tensor:
    """Moves labels one position to the left, for a model whose loss does not shift them itself."""
    return pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
