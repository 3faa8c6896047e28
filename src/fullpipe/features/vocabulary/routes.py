"""Works out on the host which rank's vocabulary shard each token of a micro-batch falls in.

Tokens are sorted by id, so that each rank's tokens are contiguous.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fullpipe.attention.boundaries import IGNORE_INDEX
from fullpipe.features.vocabulary.weights import vocab_shard_range
from fullpipe.models.devices import upload
from fullpipe.stages.microbatch import Microbatch


class VocabShard(NamedTuple):
    """This rank's rows of a vocab-parallel weight, after tensor parallelism has split them further."""

    vocab_size: int
    pp: int
    pp_rank: int
    start: int
    length: int


class Route(NamedTuple):
    """Sorted token ids, and which of them fall in each rank's shard."""

    ids: Tensor
    counts: list[int]  # of ids for each pipeline rank
    pp_span: slice  # the ids of this pipeline rank
    local_span: slice  # the ids of this rank, which are fewer under tensor parallelism
    local_ids: Tensor  # the ids in `local_span`, as rows of this rank's shard

    @classmethod
    def from_sorted_ids(cls, ids: np.ndarray, shard: VocabShard, device: torch.device) -> "Route":
        starts = [vocab_shard_range(shard.vocab_size, shard.pp, rank)[0] for rank in range(shard.pp)]
        bounds = ids.searchsorted([*starts, shard.vocab_size]).tolist()
        pp_span = slice(bounds[shard.pp_rank], bounds[shard.pp_rank + 1])
        local_span = slice(*ids.searchsorted([shard.start, shard.start + shard.length]).tolist())
        on_device = upload(torch.from_numpy(ids), device)
        return cls(on_device, np.diff(bounds).tolist(), pp_span, local_span, on_device[local_span] - shard.start)

    @property
    def pp_count(self) -> int:
        """The number of ids that fall in this pipeline rank's shard."""
        return int(self.pp_span.stop - self.pp_span.start)

    def local_rows(self, pp_rows: Tensor) -> Tensor:
        """Returns a view of the rows for `local_span`, given a tensor with a row for each id in `pp_span`."""
        return pp_rows[self.local_span.start - self.pp_span.start : self.local_span.stop - self.pp_span.start]


class Routes(NamedTuple):
    """The routes of a micro-batch's input ids to the embedding's shards, and of its labels to the head's."""

    inputs: Route
    input_order: Tensor  # each sorted input id's position in the flattened micro-batch
    targets: Route
    target_order: Tensor  # each sorted target's position among the labels that are not ignored

    @classmethod
    def from_microbatch(
        cls, microbatch: Microbatch, shifts_labels: bool, embedding: VocabShard, head: VocabShard, device: torch.device
    ) -> "Routes":
        inputs = microbatch.host_inputs or microbatch.inputs
        if (labels := inputs.get("shift_labels")) is None:
            labels = inputs["labels"][:, int(shifts_labels) :]
        ids, targets = (tensor.cpu().long().numpy().ravel() for tensor in (inputs["input_ids"], labels))
        targets = targets[targets != IGNORE_INDEX]
        input_order, target_order = ids.argsort(kind="stable"), targets.argsort(kind="stable")
        return cls(
            inputs=Route.from_sorted_ids(ids[input_order], embedding, device),
            input_order=upload(torch.from_numpy(input_order), device),
            targets=Route.from_sorted_ids(targets[target_order], head, device),
            target_order=upload(torch.from_numpy(target_order), device),
        )
