"""What one micro-batch asks of one device, for each part of a model. Sizes are in bytes."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from fullpipe.features.slices.cost import TokenCosts

_SIZES = ("boundary", "logits")


@dataclass(frozen=True, slots=True)
class PassWork:
    """The F, B or W of one segment."""

    flops: float = 0.0
    memory_bytes: float = 0.0  # read from and written to memory
    ops: float = 0
    all_reduce_bytes: float = 0.0  # all-reduced among the tensor-parallel ranks
    all_reduces: float = 0
    seconds: float | None = None  # if it was timed
    routed_bytes: float = 0.0  # the tokens' bytes, each time that they go to their experts and back

    def __add__(self, other: "PassWork") -> "PassWork":
        return self.plus(other, 1)

    def __sub__(self, other: "PassWork") -> "PassWork":
        return self.plus(other, -1)

    def plus(self, other: "PassWork", times: float) -> "PassWork":
        return PassWork(
            self.flops + times * other.flops,
            self.memory_bytes + times * other.memory_bytes,
            self.ops + times * other.ops,
            self.all_reduce_bytes + times * other.all_reduce_bytes,
            self.all_reduces + times * other.all_reduces,
            routed_bytes=self.routed_bytes + times * other.routed_bytes,
        )


class Segment(NamedTuple):
    """The embedding, a block or the head. Peaks count from the level before the op."""

    forward: PassWork = PassWork()
    backward: PassWork = PassWork()
    weight: PassWork = PassWork()
    activations: int = 0  # after F
    deferred_activations: int = 0  # after B
    forward_peak: int = 0
    backward_peak: int = 0
    weight_peak: int = 0
    fused_peak: int = 0
    kv_bytes: int = 0  # the keys and values that later slices read, where they are not part of `held`
    kv_grad_bytes: int = 0


class WeightGroup(NamedTuple):
    """Weights with the same owners, as one tensor-parallel rank holds them."""

    owners: tuple[int, ...]  # segments, counted from the embedding at 0
    master_bytes: int  # in the type that the optimizer sees
    compute_bytes: int  # in the type that is computed in
    copy_bytes: int  # the part of `used` that is a working copy
    grad_bytes: int  # the part of `kept` that has gradients
    vocabulary: bool = False  # whether vocabulary parallelism would spread them
    # In the order of OPTIMIZERS: each one's state, and the most that it needs beside that to step one weight.
    optimizers: tuple[tuple[int, int], ...] = ()
    experts: int = 0  # how many the rank has, if they are spread


@dataclass(frozen=True)
class Profile:
    segments: tuple[Segment, ...]  # the embedding, each block, the head
    recomputed: tuple[Segment, ...]  # the same with every block recomputed
    prelude: Segment  # what each stage pays again: masks, rotary tables, starting a pass
    weights: tuple[WeightGroup, ...]
    boundary_bytes: int
    bonds: tuple[tuple[int, int], ...] = ()  # segments that must share a stage
    logit_bytes: int = 0  # of one micro-batch, on one tensor-parallel rank
    token_costs: TokenCosts | None = None
    seq_len: int = 0  # of a row
    document_length: int = 0  # and of the usual one in it
    experts_per_token: int = 0  # experts for each token

    @property
    def blocks(self) -> int:
        return len(self.segments) - 2

    def interpolate(self, other: "Profile", share: float) -> "Profile":
        """With each segment's figures this share of the way to the other's."""

        @cache
        def between(ours: Segment, theirs: Segment) -> Segment:
            work = (a.plus(b - a, share) for a, b in zip(ours[:3], theirs[:3], strict=True))
            return Segment._make(
                (*work, *(round(a + share * (b - a)) for a, b in zip(ours[3:], theirs[3:], strict=True)))
            )

        plain, again = map(between, self.segments, other.segments), map(between, self.recomputed, other.recomputed)
        sizes: dict[str, Any] = {n: round(vars(self)[n] + share * (vars(other)[n] - vars(self)[n])) for n in _SIZES}
        prelude = between(self.prelude, other.prelude)
        return replace(self, segments=tuple(plain), recomputed=tuple(again), prelude=prelude, **sizes)

    @property
    def flops(self) -> float:
        return sum(s.forward.flops + s.backward.flops + s.weight.flops for s in self.segments)
