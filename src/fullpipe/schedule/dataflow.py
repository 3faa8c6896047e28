"""The table of which messages each op consumes and produces. Simulator, lowering, `verify` and executor read it.

    F0 -> F1 -> ... -> Flast, and Blast -> ... -> B0

Under vocabulary parallelism, where * stands for one on every rank:

    E* -> F0        Flast -> S* -> C -> Blast        B0 -> G*
                                     -> T*
"""

from collections import defaultdict
from functools import lru_cache

from fullpipe.schedule.instructions import AllReduceTied, Collective, Instruction, Message, PairedOps
from fullpipe.schedule.ops import FORWARD_KINDS, Kind, Op, Schedule

OpKey = tuple[Kind, int]  # an op's kind and stage


class Dataflow:
    """The messages between the ops of a placement, including those that stay on one rank.

    The tables hold micro-batch 0's messages. Where an op has several, they are in rank order.
    """

    def __init__(self, placement: tuple[int, ...], vocab_parallel: bool = False, trains: bool = True) -> None:
        self._placement, last = placement, len(placement) - 1
        self.inputs: dict[OpKey, tuple[Message, ...]] = defaultdict(tuple)
        self.outputs: dict[OpKey, tuple[Message, ...]] = defaultdict(tuple)
        self.producers: dict[Message, OpKey] = {}  # B stands for BW too
        for stage in range(last):
            self._connect((Kind.F, stage), (Kind.F, stage + 1))
            self._connect((Kind.B, stage + 1), (Kind.B, stage))
        for stage in first_stages(placement) if vocab_parallel else ():
            self._connect((Kind.E, stage), (Kind.F, 0), Kind.E)
            self._connect((Kind.F, last), (Kind.S, stage), Kind.S)
            self._connect((Kind.S, stage), (Kind.C, last), Kind.C)
            if trains:
                self._connect((Kind.C, last), (Kind.T, stage), Kind.T)
                self._connect((Kind.B, 0), (Kind.G, stage), Kind.G)
        if vocab_parallel and trains:
            self._connect((Kind.C, last), (Kind.B, last), Kind.C)
        for table in (self.inputs, self.outputs):
            table.update({(Kind.BW, stage): table[Kind.B, stage] for stage in range(last + 1)})
        self.messages_of = lru_cache(maxsize=1 << 16)(self._messages_of)

    def _messages_of(self, op: Op) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
        """Returns all the messages that `op` consumes, and all that it produces."""
        inputs = tuple(message.for_microbatch(op.microbatch) for message in self.inputs[op[:2]])
        return inputs, tuple(message.for_microbatch(op.microbatch) for message in self.outputs[op[:2]])

    def incoming(self, op: Op) -> list[Message]:
        """Returns the messages that `op` consumes from other ranks."""
        return [m.for_microbatch(op.microbatch) for m in self.inputs[op[:2]] if m.source != m.target]

    def outgoing(self, op: Op) -> list[Message]:
        """Returns the messages that `op` produces for other ranks."""
        return [m.for_microbatch(op.microbatch) for m in self.outputs[op[:2]] if m.source != m.target]

    def producer(self, message: Message) -> Op:
        """Returns the op that produces `message`, with B standing for BW too."""
        return Op(*self.producers[message.for_microbatch(0)], message.microbatch)

    def can_pair(self, first: Op, second: Op) -> bool:
        """Returns whether the ops are an F and a B, W or BW, in either order, and neither reads the other's result."""
        forward, backward = (first, second) if first.kind is Kind.F else (second, first)
        if forward.kind is not Kind.F or backward.kind not in (Kind.B, Kind.BW, Kind.W):
            return False
        # No message runs from an F straight to a backward op or back, so only saved activations can connect them.
        return (forward.stage, forward.microbatch) != (backward.stage, backward.microbatch)

    def relative_size(self, message: Message) -> float:
        """Returns a message's size as a share of the hidden states that pass between two stages."""
        if message.vocab_kind in (Kind.E, Kind.G):  # each of the embedding's rows lies on one rank
            return 1 / len(self.inputs[Kind.F, 0])
        return float(message.vocab_kind is not Kind.T)  # T needs only a few numbers a token

    @property
    def links(self) -> list[tuple[int, int]]:
        """The pairs of ranks that exchange messages."""
        pairs = {(message.source, message.target) for message in self.producers}
        return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})

    def _connect(self, producer: OpKey, consumer: OpKey, vocab_kind: Kind | None = None) -> None:
        source, target = self._placement[producer[1]], self._placement[consumer[1]]
        message = Message(consumer[0] not in FORWARD_KINDS, consumer[1], 0, source, target, vocab_kind)
        self.outputs[producer] += (message,)
        self.inputs[consumer] += (message,)
        self.producers[message] = producer


cached_dataflow = lru_cache(maxsize=64)(Dataflow)


def dataflow(schedule: Schedule) -> Dataflow:
    return cached_dataflow(schedule.placement, schedule.vocab_parallel, schedule.trains)


def first_stages(placement: tuple[int, ...]) -> list[int]:
    """Returns each rank's first stage, in rank order."""
    return [placement.index(rank) for rank in sorted(set(placement))]


def needs_committed_weights(instruction: Instruction, stages: int) -> bool:
    """Returns whether the instruction makes or reduces gradients, and so may not run before `CommitUpdate`.

    The last stage's F does, since the head goes backward within it.
    """
    if isinstance(instruction, Op):
        return instruction.kind not in FORWARD_KINDS or instruction[:2] == (Kind.F, stages - 1)
    return isinstance(instruction, Collective | AllReduceTied | PairedOps)
