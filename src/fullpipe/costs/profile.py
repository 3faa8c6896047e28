"""A model's profile: the work and memory that one micro-batch takes on one device, by segment. Sizes are in bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fullpipe.features.prefixes.cost import TokenCosts


class Variant(IntEnum):
    """How a block is run."""

    PLAIN, RECOMPUTED, SELECTIVE = range(3)


# What a block holds, where that is not measured, as a share of its activations. Its input is 2sbh of 34sbh bytes
# (Korthikanti et al., 2022), and selective recomputation keeps 0.53 of a Llama's.
ROUGH_SHARES = {Variant.RECOMPUTED: 1 / 17, Variant.SELECTIVE: 0.55}
ROUGH_SELECTIVE_TIME = 0.15  # of a block's forward


@dataclass(frozen=True, slots=True)
class PassWork:
    """The arithmetic, memory traffic and collectives of one segment's F, B or W."""

    flops: float = 0.0
    memory_bytes: float = 0.0  # read from and written to memory
    ops: float = 0
    all_reduce_bytes: float = 0.0  # all-reduced among the tensor-parallel ranks
    all_reduces: float = 0
    seconds: float | None = None  # if it was timed
    routed_bytes: float = 0.0  # the hidden states that each dispatch and combine carries

    @classmethod
    def total(cls, parts: Sequence["PassWork"]) -> "PassWork":
        """Returns the arithmetic, memory traffic and ops of all `parts`, which have no collectives."""
        return cls(sum(p.flops for p in parts), sum(p.memory_bytes for p in parts), sum(p.ops for p in parts))

    def __add__(self, other: "PassWork") -> "PassWork":
        return self.plus(other, 1)

    def __sub__(self, other: "PassWork") -> "PassWork":
        return self.plus(other, -1)

    def scaled(self, share: float) -> "PassWork":
        """Returns the work on this share of the tokens, which takes as many ops and collectives."""
        scaled = PassWork().plus(self, share)
        return self if share == 1 else replace(scaled, ops=self.ops, all_reduces=self.all_reduces)

    def plus(self, other: "PassWork", times: float) -> "PassWork":
        """Returns this work plus `times` × `other`, without a measured time."""
        return PassWork(
            self.flops + times * other.flops,
            self.memory_bytes + times * other.memory_bytes,
            self.ops + times * other.ops,
            self.all_reduce_bytes + times * other.all_reduce_bytes,
            self.all_reduces + times * other.all_reduces,
            routed_bytes=self.routed_bytes + times * other.routed_bytes,
        )


class Segment(NamedTuple):
    """The work and memory of the embedding, a block or the head. Peaks count from the level before the op."""

    forward: PassWork = PassWork()
    backward: PassWork = PassWork()
    weight: PassWork = PassWork()
    activations: int = 0  # what F saves for the backward
    deferred_activations: int = 0  # what B saves for W
    forward_peak: int = 0
    backward_peak: int = 0
    weight_peak: int = 0
    fused_peak: int = 0
    kv_bytes: int = 0  # the keys and values that later slices read, where they are not part of `activations`
    kv_grad_bytes: int = 0

    @property
    def passes(self) -> tuple[PassWork, PassWork, PassWork]:
        return self[:3]


class WeightGroup(NamedTuple):
    """The total sizes of the weights that the same segments use, as one tensor-parallel rank holds them."""

    owners: tuple[int, ...]  # segments, counted from the embedding at 0
    master_bytes: int  # in the type that the optimizer sees
    compute_bytes: int  # in the type that is computed in
    copy_bytes: int  # the part of `compute_bytes` that is a working copy
    grad_bytes: int  # the part of `master_bytes` that has gradients
    vocabulary: bool = False  # whether vocabulary parallelism would shard them
    # In the order of OPTIMIZERS: each one's state, and the most that it needs beside that to step one weight.
    optimizers: tuple[tuple[int, int], ...] = ()
    experts: int = 0  # how many experts the rank has, under expert parallelism


@dataclass(frozen=True)
class Profile:
    """The work and memory of every segment of a model, for one shape of micro-batch."""

    segments: tuple[Segment, ...]  # the embedding, each block, the head
    recomputed: tuple[Segment, ...]  # the same with every block recomputed
    prelude: Segment  # what each stage repeats: masks, rotary tables, starting a pass
    weights: tuple[WeightGroup, ...]
    boundary_bytes: int
    bonds: tuple[tuple[int, int], ...] = ()  # segments that must share a stage
    logit_bytes: int = 0  # of one micro-batch, on one tensor-parallel rank
    token_costs: "TokenCosts | None" = None
    seq_len: int = 0  # of a row
    document_length: int = 0  # of the usual document in a row
    experts_per_token: int = 0
    selective: tuple[Segment, ...] = ()  # `segments` under selective recomputation, if that was measured

    @property
    def variants(self) -> tuple[tuple[Segment, ...], ...]:
        """The segments as they are, recomputed and selectively recomputed. `Variant` indexes them."""
        return self.segments, self.recomputed, self.selective or self.segments

    def map_variants(self, function: Callable[..., tuple[Segment, ...]], *others: "Profile") -> "Profile":
        """Returns the profile with each variant replaced by `function` of it and of that variant of the `others`."""
        count = 3 if self.selective else 2
        variants = map(function, self.variants[:count], *(other.variants for other in others))
        return replace(self, **dict(zip(("segments", "recomputed", "selective"), variants, strict=False)))  # type: ignore[arg-type]

    @property
    def blocks(self) -> int:
        return len(self.segments) - 2

    def interpolate(self, other: "Profile", share: float) -> "Profile":
        """Returns a profile whose work and sizes lie `share` of the way to `other`'s. A share above 1 extrapolates."""
        return self.shifted(self, other, share)

    def shifted(self, start: "Profile", end: "Profile", times: float) -> "Profile":
        """Returns this profile with `times` the change from `start` to `end` added to its work and sizes."""

        def size(own: int, start: int, end: int) -> int:
            return round(own + times * (end - start))

        @cache
        def segment(own: Segment, start: Segment, end: Segment) -> Segment:
            work = (w.plus(b - a, times) for w, a, b in zip(own.passes, start.passes, end.passes, strict=True))
            return Segment._make((*work, *map(size, own[3:], start[3:], end[3:])))

        return replace(
            self.map_variants(lambda *variants: tuple(map(segment, *variants)), start, end),
            prelude=segment(self.prelude, start.prelude, end.prelude),
            boundary_bytes=size(self.boundary_bytes, start.boundary_bytes, end.boundary_bytes),
            logit_bytes=size(self.logit_bytes, start.logit_bytes, end.logit_bytes),
        )

    @property
    def flops(self) -> float:
        """The arithmetic of one micro-batch's forward and backward, without recomputation."""
        return sum(s.forward.flops + s.backward.flops + s.weight.flops for s in self.segments)
