"""The forward-only program that the ranks run, beat by beat. Imports no torch.

The leader starts at most one turn in each beat. Where a turn comes back to a rank, as in a V, the rank's later stages
lag behind by some beats, so that it starts new turns while the older ones are away:

    rank 0   stage 0 of A | stage 0 of B, stage 3 of A | stage 0 of C, stage 3 of B |
    rank 1                  stages 1 and 2 of A | stages 1 and 2 of B | ...

With c stages on a rank, each turn's stages lie c places after the last turn's in one order for all ranks, and both
ends post a message at its producer's place. Sends are freed only once their turn is known to have ended.
"""

from functools import cache
from itertools import count, groupby
from typing import NamedTuple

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
    verify,
)


class LaggedInstruction(NamedTuple):
    lag: int  # in beats, behind the one in which its turn started
    instruction: Instruction  # as for turn 0


class DecodeProgram:
    def __init__(self, placement: tuple[int, ...], pp: int, in_flight: int | None) -> None:
        """None is as many turns in flight as keep every rank busy."""
        self._placement, self._pp = placement, pp
        straight = len(list(groupby(placement))) == len(set(placement))
        period = len(placement) if straight else max(map(placement.count, placement))
        self._places = _places(placement, period)
        self.depth = self._places[-1] // period  # beats after its own that a turn needs to end
        self.in_flight = in_flight or max(pp, self.depth + 1)
        self.result_lag = max(self.in_flight, self.depth + 1)  # and after which the leader takes its tokens
        self._steps = [self._of_rank(rank, period) for rank in range(pp)]

    def instructions_at(self, rank: int, beat: int) -> list[tuple[int, Instruction]]:
        """Each instruction with the beat in which its turn started."""
        return [(beat - lag, _numbered(one, beat - lag)) for lag, one in self._steps[rank]]

    def free_sends(self, rank: int, turn: int) -> list[Instruction]:
        return [FreeSend(one.message.for_microbatch(turn)) for _, one in self._steps[rank] if isinstance(one, Send)]

    def unrolled(self, turns: int) -> Program:
        code: list[list[Instruction]] = [[] for _ in range(self._pp)]
        for rank, own in enumerate(code):
            for beat in range(turns + self.result_lag):
                own += self.free_sends(rank, beat - self.result_lag) if beat >= self.result_lag else []
                own += (one for turn, one in self.instructions_at(rank, beat) if 0 <= turn < turns)
        orders = tuple(tuple(one for one in own if isinstance(one, Op)) for own in code)
        return Program(Schedule(self._placement, orders, "generate"), tuple(map(tuple, code)))

    def _of_rank(self, rank: int, period: int) -> list[LaggedInstruction]:
        if rank not in self._placement:
            return []
        flow, first, found = cached_dataflow(self._placement), self._placement.index(rank), []
        for stage, home in enumerate(self._placement):
            op = Op(Kind.F, stage, 0)
            runs: list[Instruction] = [*map(AwaitReceive, flow.incoming(op)), op] if home == rank else []
            posts: list[Instruction] = [
                (Send if home == rank else Receive)(one) for one in flow.outgoing(op) if rank in one[3:5]
            ]
            for after, instructions in enumerate((runs, posts)):
                # A beat begins with the receive for the rank's first stage. At one place, older turns come first.
                lag, place = divmod(self._places[stage] - self._places[first] + 1, period)
                if not place and (not after or stage >= first):
                    lag, place = lag - 1, period
                found += [((place, after, -stage), LaggedInstruction(lag, one)) for one in instructions]
        return [step for _, step in sorted(found, key=lambda pair: pair[0])]


def _places(placement: tuple[int, ...], period: int) -> list[int]:
    """Each stage follows the one before as soon as it can, but a rank's stages never fall together."""
    places: list[int] = []
    taken: set[tuple[int, int]] = set()
    for rank in placement:
        places.append(next(at for at in count(places[-1] + 1 if places else 0) if (rank, at % period) not in taken))
        taken.add((rank, places[-1] % period))
    return places


@cache
def verified_program(placement: tuple[int, ...], pp: int, in_flight: int | None) -> DecodeProgram:
    route = DecodeProgram(placement, pp, in_flight)
    verify(route.unrolled(2 * route.result_lag))  # after two rounds the pattern repeats
    return route


def _numbered(one: Instruction, turn: int) -> Instruction:
    if isinstance(one, Op):
        return one._replace(microbatch=turn)
    assert isinstance(one, Send | Receive | AwaitReceive)
    return type(one)(one.message.for_microbatch(turn))
