"""The time and the activation memory that each stage's ops take."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from fullpipe.errors import FullpipeError
from fullpipe.schedule.ops import VOCAB_KINDS, Kind


class BlockMemory(NamedTuple):
    held: float  # from F to B
    deferred: float  # from B to W
    rebuilt: float = 0.0  # what its second run adds, if it is recomputed


class Rebuild(NamedTuple):
    """The memory that recomputation takes on one stage, beyond what the one block that is running needs."""

    blocks: int = 0  # the recomputed blocks that an R may rebuild
    size: float = 0.0  # what each of them adds
    is_last: bool = False  # whether the stage's last block is one of them
    split_peak: float = 0.0  # the most that a B adds before its last block, in what it leaves to W
    deferred: float = 0.0  # what stays from B until W, which may be more than F held

    @property
    def free_blocks(self) -> int:
        """How many blocks an R can rebuild with no memory to spare: the one that its B would start with."""
        return min(self.blocks, int(self.is_last))

    @classmethod
    def of(cls, blocks: Sequence[BlockMemory]) -> "Rebuild":
        """Returns the figures of a stage with these blocks."""
        sizes = [block.rebuilt for block in blocks if block.rebuilt]
        split_peak = max(accumulate((block.deferred - block.held for block in blocks[:0:-1]), initial=0.0))
        is_last = bool(sizes and blocks[-1].rebuilt)
        return cls(len(sizes), max(sizes, default=0.0), is_last, split_peak, sum(block.deferred for block in blocks))


@dataclass(frozen=True)
class Costs:
    """The simulator's input: costs for each stage and one micro-batch, or its mean slice, in any one unit of time.

    In `memory`, 1 is one micro-batch's activations on all of a rank's stages.
    """

    forward: tuple[float, ...]
    backward: tuple[float, ...]  # the input gradient
    weight: tuple[float, ...]  # the weight gradient
    memory: tuple[float, ...]  # the activations that a stage holds from its F to its B
    comm: float = 0.0  # the latency of one hop between ranks
    w_memory: float = 0.5  # the share of `memory` that stays until W
    transfer: float = 0.0  # the part of `comm` in which the link takes no other message
    vocabulary: tuple[float, ...] = (0.0,) * len(VOCAB_KINDS)  # what E, S, C, T and G each cost a rank
    op: float = 0.0  # the host's launch overhead, which is part of each F, B and W. A fused BW pays it once.
    # Slices of equal work differ in its make-up: `skew[k]` is slice k's F, B and W as multiples of the mean slice's.
    skew: tuple[tuple[float, float, float], ...] = ()
    offload: tuple[float, ...] = ()  # the time to copy a stage's activations to the host or back; empty for no offload
    # These two are empty if nothing is recomputed.
    recompute: tuple[float, ...] = ()  # the part of `backward` that is recomputation
    rebuilds: tuple[Rebuild, ...] = ()  # their `deferred` takes the place of `w_memory`
    memory_limit: float = 0.0  # up to which an R may raise its rank's peak

    @property
    def deferred(self) -> tuple[float, ...]:
        """The activations that each stage holds from its B to its W."""
        return tuple(each.deferred for each in self.rebuilds) or tuple(self.w_memory * size for size in self.memory)

    @property
    def split_peaks(self) -> tuple[float, ...]:
        """How far each stage's B rises above the memory that it starts with."""
        return tuple(each.split_peak for each in self.rebuilds) or (0.0,) * len(self.memory)

    def recompute_time(self, stage: int, blocks: int) -> float:
        """Returns the time of an R that rebuilds this many of the stage's blocks."""
        return self.recompute[stage] * (blocks / self.rebuilds[stage].blocks) if blocks else 0.0

    def for_slice(self, index: int) -> "Costs":
        """Returns the costs of slice `index` of a micro-batch, which are the mean slice's scaled by `skew`."""
        if not self.skew:
            return self
        f, b, w = self.skew[index]

        def scaled(times: tuple[float, ...], factor: float) -> tuple[float, ...]:
            return tuple((time - self.op) * factor + self.op for time in times)

        forward, backward = scaled(self.forward, f), scaled(self.backward, b)
        weight, recompute = scaled(self.weight, w), tuple(time * b for time in self.recompute)
        return replace(self, forward=forward, backward=backward, weight=weight, recompute=recompute, skew=())

    def durations(self) -> dict[Kind, tuple[float, ...]]:
        """Returns, for each kind of op, its duration on each stage."""
        fused = tuple(b + w - self.op for b, w in zip(self.backward, self.weight, strict=True))
        by_kind = {Kind.F: self.forward, Kind.B: self.backward, Kind.W: self.weight, Kind.BW: fused}
        return by_kind | {kind: (cost,) * len(fused) for kind, cost in zip(VOCAB_KINDS, self.vocabulary, strict=True)}

    @classmethod
    def uniform(
        cls,
        placement: Sequence[int],
        forward: float = 1.0,
        backward: float = 1.0,
        weight: float = 1.0,
        comm: float = 0.0,
        w_memory: float = 0.5,
        op: float = 0.0,
        slices: int = 1,
    ) -> "Costs":
        """Divides each rank's costs equally among its stages and the slices, and adds the overhead `op` to each op."""
        chunks = Counter(placement)
        shares = [1 / chunks[rank] / slices for rank in placement]
        f, b, w = (tuple(total * share + op for share in shares) for total in (forward, backward, weight))
        return cls(f, b, w, tuple(shares), comm, w_memory, op=op)

    def check(self, stages: int) -> None:
        """Raises FullpipeError unless these are possible costs for that many stages."""
        per_stage = {"forward": self.forward, "backward": self.backward, "weight": self.weight, "memory": self.memory}
        per_stage |= {"offload": self.offload} if self.offload else {}
        per_stage |= {"recompute": self.recompute} if self.rebuilds else {}
        for name, values in per_stage.items():
            if len(values) != stages:
                raise FullpipeError(f"there are {len(values)} {name} costs for {stages} stages; give one for each.")
        others = {"comm": (self.comm, self.transfer), "vocabulary": self.vocabulary, "host": (self.op,)}
        for name, values in (per_stage | others).items():
            for value in values:
                if not 0 <= value < math.inf:
                    raise FullpipeError(f"a {name} cost is {value}; use a finite number, 0 or more.")
        if not 0 <= self.w_memory <= 1:
            raise FullpipeError(f"w_memory={self.w_memory} is not a share; use a number from 0 to 1.")
