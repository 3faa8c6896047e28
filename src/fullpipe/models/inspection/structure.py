"""What must be known about a model to cut it: who owns each weight, what crosses each cut, and which cuts are wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fullpipe.costs.partition import PassTimes
from fullpipe.errors import FullpipeError
from fullpipe.models.inspection.dataflow import PRELUDE


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class ShardedTensorSpec(TensorSpec):
    """The spec of a tensor whose values differ between the tensor-parallel ranks."""


class ShapeTemplate(NamedTuple):
    """A tensor's shape for any micro-batch: each size is a number, or "rows", "length" or "tokens"."""

    sizes: tuple[int | str, ...]
    dtype: torch.dtype

    def spec(self, rows: int, length: int) -> TensorSpec:
        """Returns the tensor's spec for a micro-batch of `rows` rows of `length` tokens."""
        named = {"rows": rows, "length": length, "tokens": rows * length}
        return TensorSpec(tuple(named[size] if isinstance(size, str) else size for size in self.sizes), self.dtype)


class CutConstraint(NamedTuple):
    """Two segments that cannot be on different stages."""

    source: int
    target: int
    reason: str


@dataclass(frozen=True)
class ModelStructure:
    """The result of probing a model. Its segments are the prelude (-1), each block, and the head (`blocks`)."""

    model_type: str
    blocks_name: str
    result_lengths: tuple[int | None, ...]  # per block: the length of the tuple that it returns, or None for a tensor
    boundaries: tuple[ShapeTemplate, ...]  # the input of each block, then that of the head
    owners: dict[str, frozenset[int]]  # the segments that hold each weight
    constraints: tuple[CutConstraint, ...]
    work: tuple[PassTimes, ...]  # per segment
    shifts_labels: bool
    routers: tuple[tuple[int, ShapeTemplate], ...] = ()  # the logits that a balance loss needs, each with its block

    @property
    def blocks(self) -> int:
        return len(self.result_lengths)

    def boundary_templates(self, block: int) -> list[ShapeTemplate]:
        """Returns the templates of the tensors that cross a cut before this block: hidden state and router logits."""
        return [self.boundaries[block], *(logits for source, logits in self.routers if source < block)]

    def segment_stages(self, partition: Sequence[int]) -> dict[int, int]:
        """Maps each segment to its stage, given the number of blocks in each stage."""
        block_stages = (stage for stage, blocks in enumerate(partition) for _ in range(blocks))
        return {PRELUDE: 0, self.blocks: len(partition) - 1, **dict(enumerate(block_stages))}

    def weight_ranks(self, partition: Sequence[int], placement: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Maps each weight's name to the pipeline ranks that hold it. A tied weight may have several."""
        stage = self.segment_stages(partition)
        return {name: tuple(sorted({placement[stage[s]] for s in owners})) for name, owners in self.owners.items()}

    def check_cuts(self, partition: Sequence[int]) -> None:
        """Raises FullpipeError if the partition puts the two segments of a constraint on different stages."""
        stage = self.segment_stages(partition)
        for constraint in self.constraints:
            if stage[constraint.source] != stage[constraint.target]:
                raise FullpipeError(
                    f"this {self.model_type} model cannot be cut as {list(partition)}: {constraint.reason}, which is "
                    "on another stage; give a partition that keeps them together, or use pp=1."
                )


# The (rows, length) of the probe's first pass. Both are primes, so that each size can be told from the others.
PROBE_SHAPE = (3, 7)
