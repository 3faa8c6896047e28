"""Which rank each token of a micro-batch concerns, worked out on the host.

Tokens are sorted by their ids, so that each rank's are a run.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fullpipe.attention.boundaries import IGNORE_INDEX
from fullpipe.features.vocabulary.weights import vocab_shard_range
from fullpipe.stages.microbatch import Microbatch


class VocabShard(NamedTuple):
    """A rank's rows of one weight."""

    rows: int  # of the whole weight
    ranks: int  # in the pipeline
    rank: int
    start: int
    length: int


class Route(NamedTuple):
    ids: Tensor  # sorted
    counts: list[int]  # for each pipeline rank
    stage: slice  # this pipeline rank's run
    own: slice  # this rank's, which tensor parallelism makes shorter
    local: Tensor  # the rows of its part that `own` stands for

    @classmethod
    def of(cls, ids: np.ndarray, holding: VocabShard, device: torch.device) -> "Route":
        rows, ranks, rank, start, length = holding
        bounds = ids.searchsorted([*(vocab_shard_range(rows, ranks, each)[0] for each in range(ranks)), rows]).tolist()
        own, uploaded = slice(*ids.searchsorted([start, start + length]).tolist()), torch.from_numpy(ids).to(device)
        return cls(uploaded, np.diff(bounds).tolist(), slice(*bounds[rank : rank + 2]), own, uploaded[own] - start)

    @property
    def length(self) -> int:
        return int(self.stage.stop - self.stage.start)

    def own_of(self, run: Tensor) -> Tensor:
        """This rank's share of a tensor that has a row for each token in `stage`."""
        return run[self.own.start - self.stage.start : self.own.stop - self.stage.start]


class Routes(NamedTuple):
    inputs: Route
    order: Tensor  # the place in the micro-batch of each of `inputs`
    targets: Route
    target_order: Tensor  # the place among the labels of each of `targets`

    @classmethod
    def of(
        cls, microbatch: Microbatch, shifts: bool, table: VocabShard, head: VocabShard, device: torch.device
    ) -> "Routes":
        given = microbatch.host_inputs or microbatch.inputs
        if (labels := given.get("shift_labels")) is None:
            labels = given["labels"][:, int(shifts) :]
        ids, targets = (tensor.cpu().long().numpy().ravel() for tensor in (given["input_ids"], labels))
        order = ids.argsort(kind="stable")
        turns = (targets := targets[targets != IGNORE_INDEX]).argsort(kind="stable")
        places, target_places = (torch.from_numpy(one).to(device) for one in (order, turns))
        return cls(Route.of(ids[order], table, device), places, Route.of(targets[turns], head, device), target_places)
