"""What each op needs from others, and what it hands on.

    F0 -> F1 -> ... -> Flast, and Blast -> ... -> B0

Under vocabulary parallelism, where * stands for one on every rank:

    E* -> F0        Flast -> S* -> C -> Blast        B0 -> G*
                                     -> T*
"""

from collections import defaultdict
from functools import lru_cache

from fullpipe.schedule.instructions import Collective, Instruction, Message, SumTied
from fullpipe.schedule.ops import FORWARD, Kind, Op, Schedule

Pass = tuple[Kind, int]  # an op's kind and stage


class Dataflow:
    """The messages of micro-batch 0, with those that stay on their rank. Several of one op are in rank order."""

    def __init__(self, placement: tuple[int, ...], vocab_parallel: bool = False, trains: bool = True) -> None:
        self._placement, last = placement, len(placement) - 1
        self.inputs: dict[Pass, tuple[Message, ...]] = defaultdict(tuple)
        self.outputs: dict[Pass, tuple[Message, ...]] = defaultdict(tuple)
        self.makers: dict[Message, Pass] = {}  # B stands for BW too
        for stage in range(last):
            self._join((Kind.F, stage), (Kind.F, stage + 1))
            self._join((Kind.B, stage + 1), (Kind.B, stage))
        for home in homes(placement) if vocab_parallel else ():
            self._join((Kind.E, home), (Kind.F, 0), Kind.E)
            self._join((Kind.F, last), (Kind.S, home), Kind.S)
            self._join((Kind.S, home), (Kind.C, last), Kind.C)
            if trains:
                self._join((Kind.C, last), (Kind.T, home), Kind.T)
                self._join((Kind.B, 0), (Kind.G, home), Kind.G)
        if vocab_parallel and trains:
            self._join((Kind.C, last), (Kind.B, last), Kind.C)
        for table in (self.inputs, self.outputs):
            table.update({(Kind.BW, stage): table[Kind.B, stage] for stage in range(last + 1)})
        self.ends = lru_cache(maxsize=1 << 16)(self._ends)

    def _ends(self, op: Op) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
        """All that `op` consumes and produces."""
        inputs, outputs = (
            tuple(one.of(op.microbatch) for one in table[op[:2]]) for table in (self.inputs, self.outputs)
        )
        return inputs, outputs

    def incoming(self, op: Op) -> list[Message]:
        """What `op` consumes from other ranks."""
        return [one.of(op.microbatch) for one in self.inputs[op[:2]] if one.source != one.target]

    def outgoing(self, op: Op) -> list[Message]:
        """What `op` produces for other ranks."""
        return [one.of(op.microbatch) for one in self.outputs[op[:2]] if one.source != one.target]

    def producer(self, message: Message) -> Op:
        return Op(*self.makers[message.of(0)], message.microbatch)

    def size(self, message: Message) -> float:
        """As a share of what crosses a cut. The embedding's rows go to one rank each, and T needs a number a token."""
        if message.vocabulary in (Kind.E, Kind.G):
            return 1 / len(self.inputs[Kind.F, 0])
        return float(message.vocabulary is not Kind.T)

    @property
    def links(self) -> list[tuple[int, int]]:
        """The pairs of ranks that talk."""
        pairs = {(one.source, one.target) for one in self.makers}
        return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})

    def _join(self, maker: Pass, taker: Pass, vocabulary: Kind | None = None) -> None:
        source, target = self._placement[maker[1]], self._placement[taker[1]]
        message = Message(taker[0] not in FORWARD, taker[1], 0, source, target, vocabulary)
        self.outputs[maker] += (message,)
        self.inputs[taker] += (message,)
        self.makers[message] = maker


flow_of = lru_cache(maxsize=64)(Dataflow)


def dataflow(schedule: Schedule) -> Dataflow:
    return flow_of(schedule.placement, schedule.vocab_parallel, schedule.trains)


def homes(placement: tuple[int, ...]) -> list[int]:
    """Each rank's first stage."""
    return [placement.index(rank) for rank in sorted(set(placement))]


def needs_settled_weights(instruction: Instruction, stages: int) -> bool:
    """Whether it makes or sums gradients. The last stage's F does, since the head goes backward within it."""
    if isinstance(instruction, Op):
        return instruction.kind not in FORWARD or instruction[:2] == (Kind.F, stages - 1)
    return isinstance(instruction, Collective | SumTied)
