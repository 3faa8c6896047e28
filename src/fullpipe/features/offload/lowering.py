"""Where `lower` puts the copies that let activations wait on the host (Wan et al., PipeOffload, 2025).

    compute   [ F4 ][    B1    ][ F5 ][    B2    ][ F6 ][    B3    ][ F7 ][    B4    ]
    copies          [out 4]                                         [in 4]

A rank's copies share one stream, and each reserves its time there on the simulated timeline: out as early as it can,
and back as late. The earliest stages choose first, since they wait longest. A trip is made only if it holds up no op,
and some op runs while the activations are away.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fullpipe.schedule.instructions import Copy, CopyPhase
from fullpipe.schedule.ops import Kind, Op
from fullpipe.schedule.timeline import Event

_ROUNDING = 1 - 1e-9  # lets a copy fit a gap of just its length

Span = tuple[float, float]


class Copies(NamedTuple):
    before: dict[Op, list[Copy]]
    after: dict[Op, list[Copy]]


def place_copies(events: Iterable[Event], placement: Sequence[int], seconds: Sequence[float]) -> Copies:
    """`events` has each rank's in their order. `seconds` is one way for each stage, or empty for no offload."""
    copies, ranks = Copies(defaultdict(list), defaultdict(list)), defaultdict(list)
    for event in events if seconds else ():
        ranks[placement[event.op.stage]].append(event)
    for own in ranks.values():
        for _, is_after, op, copy in sorted(_of_rank(own, seconds), key=lambda found: found[0]):
            (copies.after if is_after else copies.before)[op].append(copy)
    return copies


def _of_rank(events: Sequence[Event], seconds: Sequence[float]) -> Iterable[tuple[float, bool, Op, Copy]]:
    """Each instruction with its time, and the op that it stands before or after."""
    ops, starts, ends = zip(*events, strict=True)
    backward = {op[1:]: index for index, op in enumerate(ops) if op.kind in (Kind.B, Kind.BW)}
    busy: list[Span] = []
    for unit, made in sorted((op[1:], i) for i, op in enumerate(ops) if op.kind is Kind.F and op[1:] in backward):
        needed, length = backward[unit], seconds[unit[0]] * _ROUNDING
        out, back = _earliest(busy, ends[made], length), _latest(busy, starts[needed], length)
        freed = max(made + 1, bisect_left(starts, out[1]))  # the first op that runs without them
        last = min(needed - 1, bisect_right(ends, back[0]) - 1)  # and the last
        if length and freed <= last:
            insort(busy, out)
            insort(busy, back)
            yield out[0], True, ops[min(freed, bisect_right(ends, out[0])) - 1], Copy(CopyPhase.OFFLOAD, *unit)
            done = out[1] <= ends[freed - 1]  # then their memory is free for a reload in the same gap
            yield out[1], done, ops[freed - done], Copy(CopyPhase.AWAIT_OFFLOAD, *unit)
            early = back[0] < starts[last + 1]  # else it can wait until this gap's offloads have freed their memory
            yield back[0], early, ops[last + 1 - early], Copy(CopyPhase.RELOAD, *unit)
            yield back[1], False, ops[needed], Copy(CopyPhase.AWAIT_RELOAD, *unit)


def _earliest(busy: Sequence[Span], start: float, length: float) -> Span:
    index = bisect_right(busy, start, key=lambda span: span[1])
    while index < len(busy) and busy[index][0] < start + length:
        start, index = busy[index][1], index + 1
    return start, start + length


def _latest(busy: Sequence[Span], end: float, length: float) -> Span:
    index = bisect_left(busy, end, key=lambda span: span[0]) - 1
    while index >= 0 and busy[index][1] > end - length:
        end, index = busy[index][0], index - 1
    return end - length, end
