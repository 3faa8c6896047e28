"""What each stage costs, in time and in activation memory."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fullpipe.errors import FullpipeError
from fullpipe.schedule.ops import VOCAB_KINDS, Kind


@dataclass(frozen=True)
class Costs:
    """Per stage and micro-batch, or per mean slice of one, in any one unit of time.

    `memory[s]` is what stage s holds from its F to its B, counted in whole-rank micro-batches;
    the share `w_memory` of it stays until W. `comm` is the latency of one hop between ranks, and for the part
    `transfer` of it the link takes no other message. `vocabulary` is what E, S, C, T and G each cost a rank.
    `op` is the part of each F, B and W that starting any op costs the host. A fused BW pays it once.
    Slices of equal work differ in its make-up: `skew[k]` is slice k's F, B and W as multiples of the mean slice's.
    With `offload[s]`, the time that stage s's activations take to the host or back, they wait there where they can.
    """

    forward: tuple[float, ...]
    backward: tuple[float, ...]
    weight: tuple[float, ...]
    memory: tuple[float, ...]
    comm: float = 0.0
    w_memory: float = 0.5
    transfer: float = 0.0
    vocabulary: tuple[float, ...] = (0.0,) * len(VOCAB_KINDS)
    op: float = 0.0
    skew: tuple[tuple[float, float, float], ...] = ()
    offload: tuple[float, ...] = ()

    def for_slice(self, index: int) -> "Costs":
        if not self.skew:
            return self
        f, b, w = self.skew[index]

        def scaled(times: tuple[float, ...], factor: float) -> tuple[float, ...]:
            return tuple((time - self.op) * factor + self.op for time in times)

        own = scaled(self.forward, f), scaled(self.backward, b), scaled(self.weight, w)
        return replace(self, forward=own[0], backward=own[1], weight=own[2], skew=())

    def durations(self) -> dict[Kind, tuple[float, ...]]:
        """Of each kind of op, by stage."""
        fused = tuple(b + w - self.op for b, w in zip(self.backward, self.weight, strict=True))
        own = {Kind.F: self.forward, Kind.B: self.backward, Kind.W: self.weight, Kind.BW: fused}
        return own | {kind: (cost,) * len(fused) for kind, cost in zip(VOCAB_KINDS, self.vocabulary, strict=True)}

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
        """Costs given per rank, shared equally among its stages and the slices. Each op then takes `op` longer."""
        chunks = Counter(placement)
        shares = [1 / chunks[rank] / slices for rank in placement]
        f, b, w = (tuple(total * share + op for share in shares) for total in (forward, backward, weight))
        return cls(f, b, w, tuple(shares), comm, w_memory, op=op)

    def check(self, stages: int) -> None:
        """Raise a FullpipeError unless these are possible costs for that many stages."""
        per_stage = {"forward": self.forward, "backward": self.backward, "weight": self.weight, "memory": self.memory}
        per_stage |= {"offload": self.offload} if self.offload else {}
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
