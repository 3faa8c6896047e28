"""What each op needs from others, and what it hands on.

    F0 -> F1 -> ... -> Flast, and Blast -> ... -> B0

Under vocabulary parallelism, where * stands for one on every rank:

    E* -> F0        Flast -> S* -> C -> Blast        B0 -> G*
                                     -> T*
"""

from collections import defaultdict
from functools import lru_cache

from fullpipe.schedule.instructions import AllReduceTied, Collective, Instruction, Message
from fullpipe.schedule.ops import FORWARD_KINDS, Kind, Op, Schedule

OpKey = tuple[Kind, int]  # an op's kind and stage


class Dataflow:
    """The messages of micro-batch 0, with those that stay on their rank. Several of one op are in rank order."""

    def __init__(self, placement: tuple[int, ...], vocab_parallel: bool = False, trains: bool = True) -> None:
        self._placement, last = placement, len(placement) - 1
        self.inputs: dict[OpKey, tuple[Message, ...]] = defaultdict(tuple)
        self.outputs: dict[OpKey, tuple[Message, ...]] = defaultdict(tuple)
        self.producers: dict[Message, OpKey] = {}  # B stands for BW too
        for stage in range(last):
            self._connect((Kind.F, stage), (Kind.F, stage + 1))
            self._connect((Kind.B, stage + 1), (Kind.B, stage))
        for home in first_stages(placement) if vocab_parallel else ():
            self._connect((Kind.E, home), (Kind.F, 0), Kind.E)
            self._connect((Kind.F, last), (Kind.S, home), Kind.S)
            self._connect((Kind.S, home), (Kind.C, last), Kind.C)
            if trains:
                self._connect((Kind.C, last), (Kind.T, home), Kind.T)
                self._connect((Kind.B, 0), (Kind.G, home), Kind.G)
        if vocab_parallel and trains:
            self._connect((Kind.C, last), (Kind.B, last), Kind.C)
        for table in (self.inputs, self.outputs):
            table.update({(Kind.BW, stage): table[Kind.B, stage] for stage in range(last + 1)})
        self.messages_of = lru_cache(maxsize=1 << 16)(self._messages_of)

    def _messages_of(self, op: Op) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
        """All that `op` consumes and produces."""
        inputs, outputs = (
            tuple(one.for_microbatch(op.microbatch) for one in table[op[:2]]) for table in (self.inputs, self.outputs)
        )
        return inputs, outputs

    def incoming(self, op: Op) -> list[Message]:
        """What `op` consumes from other ranks."""
        return [one.for_microbatch(op.microbatch) for one in self.inputs[op[:2]] if one.source != one.target]

    def outgoing(self, op: Op) -> list[Message]:
        """What `op` produces for other ranks."""
        return [one.for_microbatch(op.microbatch) for one in self.outputs[op[:2]] if one.source != one.target]

    def producer(self, message: Message) -> Op:
        return Op(*self.producers[message.for_microbatch(0)], message.microbatch)

    def relative_size(self, message: Message) -> float:
        """As a share of what crosses a cut. The embedding's rows go to one rank each, and T needs a number a token."""
        if message.vocab_kind in (Kind.E, Kind.G):
            return 1 / len(self.inputs[Kind.F, 0])
        return float(message.vocab_kind is not Kind.T)

    @property
    def links(self) -> list[tuple[int, int]]:
        """The pairs of ranks that talk."""
        pairs = {(one.source, one.target) for one in self.producers}
        return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})

    def _connect(self, maker: OpKey, taker: OpKey, vocabulary: Kind | None = None) -> None:
        source, target = self._placement[maker[1]], self._placement[taker[1]]
        message = Message(taker[0] not in FORWARD_KINDS, taker[1], 0, source, target, vocabulary)
        self.outputs[maker] += (message,)
        self.inputs[taker] += (message,)
        self.producers[message] = maker


cached_dataflow = lru_cache(maxsize=64)(Dataflow)


def dataflow(schedule: Schedule) -> Dataflow:
    return cached_dataflow(schedule.placement, schedule.vocab_parallel, schedule.trains)


def first_stages(placement: tuple[int, ...]) -> list[int]:
    """Each rank's first stage."""
    return [placement.index(rank) for rank in sorted(set(placement))]


def needs_committed_weights(instruction: Instruction, stages: int) -> bool:
    """Whether it makes or sums gradients. The last stage's F does, since the head goes backward within it."""
    if isinstance(instruction, Op):
        return instruction.kind not in FORWARD_KINDS or instruction[:2] == (Kind.F, stages - 1)
    return isinstance(instruction, Collective | AllReduceTied)
