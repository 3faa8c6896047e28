"""The forward-only pipeline program of generation, tick by tick. Imports no torch.

The driver starts at most one batch in each tick. Where a batch comes back to a rank, as in a V-shaped placement, the
rank's later stages lag behind by some ticks, so that it starts new batches while the older ones are away:

    rank 0   stage 0 of A | stage 0 of B, stage 3 of A | stage 0 of C, stage 3 of B |
    rank 1                  stages 1 and 2 of A | stages 1 and 2 of B | ...

All ranks follow one global order of time slots. With c stages on a rank, each batch's stages lie c slots after those of
the batch before, and both ends post a message in its producer's slot. Send buffers are freed only once their batch is
known to have ended. A batch is identified by the tick in which it started.
"""

from functools import cache
from itertools import count, groupby

from fullpipe.lowering import lower_prebuilt
from fullpipe.schedule import (
    AwaitReceive,
    FreeSend,
    Instruction,
    Kind,
    Op,
    Program,
    Receive,
    Schedule,
    Send,
    cached_dataflow,
)


class DecodeProgram:
    """The instructions that each rank runs in a tick. `in_flight=None` is as many batches as keep all ranks busy."""

    def __init__(self, placement: tuple[int, ...], pp: int, in_flight: int | None) -> None:
        self._placement, self._pp = placement, pp
        never_returns = len(list(groupby(placement))) == len(set(placement))
        period = len(placement) if never_returns else max(map(placement.count, placement))  # time slots in a tick
        self._slots = _time_slots(placement, period)
        self.depth = self._slots[-1] // period  # ticks after its first that a batch needs to end
        self.in_flight = in_flight or max(pp, self.depth + 1)
        self.result_lag = max(self.in_flight, self.depth + 1)  # ticks after which the driver takes a batch's tokens
        self._ticks = [self._tick_of_rank(rank, period) for rank in range(pp)]

    def instructions_at(self, rank: int, tick: int) -> list[tuple[int, Instruction]]:
        """Returns a rank's instructions for one tick, each with the batch that it belongs to."""
        return [(tick - lag, _for_batch(instruction, tick - lag)) for lag, instruction in self._ticks[rank]]

    def free_sends(self, rank: int, batch: int) -> list[Instruction]:
        """Returns the instructions that free a rank's send buffers for a batch that has ended."""
        return [FreeSend(send.message.for_microbatch(batch)) for _, send in self._ticks[rank] if isinstance(send, Send)]

    def unrolled(self, num_batches: int) -> Program:
        """Returns the whole program for so many consecutive batches, so that it can be verified or simulated."""
        by_rank: list[list[Instruction]] = [[] for _ in range(self._pp)]
        for rank, code in enumerate(by_rank):
            for tick in range(num_batches + self.result_lag):
                code += self.free_sends(rank, tick - self.result_lag) if tick >= self.result_lag else []
                code += (step for batch, step in self.instructions_at(rank, tick) if 0 <= batch < num_batches)
        orders = tuple(tuple(op for op in code if isinstance(op, Op)) for code in by_rank)
        return Program(Schedule(self._placement, orders, "generate"), tuple(map(tuple, by_rank)))

    def _tick_of_rank(self, rank: int, period: int) -> list[tuple[int, Instruction]]:
        """Returns the instructions that a rank repeats in every tick, as for batch 0, each with its lag in ticks."""
        if rank not in self._placement:
            return []
        flow, first = cached_dataflow(self._placement), self._placement.index(rank)
        keyed = []
        for stage, owner in enumerate(self._placement):
            op = Op(Kind.F, stage, 0)
            runs: list[Instruction] = [*map(AwaitReceive, flow.incoming(op)), op] if owner == rank else []
            messages = [message for message in flow.outgoing(op) if rank in (message.source, message.target)]
            posts: list[Instruction] = [(Send if owner == rank else Receive)(message) for message in messages]
            for is_post, instructions in enumerate((runs, posts)):
                # A tick begins with the receive for the rank's first stage. In one slot, older batches come first.
                lag, slot = divmod(self._slots[stage] - self._slots[first] + 1, period)
                if not slot and (not is_post or stage >= first):
                    lag, slot = lag - 1, period
                keyed += [((slot, is_post, -stage), (lag, step)) for step in instructions]
        return [lagged for _, lagged in sorted(keyed, key=lambda pair: pair[0])]


def _time_slots(placement: tuple[int, ...], period: int) -> list[int]:
    """Returns each stage's time slot: the earliest after the previous stage's in which its rank is always free."""
    slots: list[int] = []
    busy: set[tuple[int, int]] = set()
    for rank in placement:
        slots.append(next(slot for slot in count(slots[-1] + 1 if slots else 0) if (rank, slot % period) not in busy))
        busy.add((rank, slots[-1] % period))
    return slots


@cache
def verified_program(placement: tuple[int, ...], pp: int, in_flight: int | None) -> DecodeProgram:
    """Returns the decode program for a placement, after verifying that it cannot deadlock or mismatch messages."""
    program = DecodeProgram(placement, pp, in_flight)
    lower_prebuilt(program.unrolled(2 * program.result_lag))  # after two rounds the pattern repeats
    return program


def _for_batch(instruction: Instruction, batch: int) -> Instruction:
    if isinstance(instruction, Op):
        return instruction._replace(microbatch=batch)
    assert isinstance(instruction, Send | Receive | AwaitReceive)
    return type(instruction)(instruction.message.for_microbatch(batch))
