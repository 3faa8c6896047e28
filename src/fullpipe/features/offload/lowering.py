"""The lowering pass that offloads activations to the host between their F and B (Wan et al., PipeOffload, 2025).

    compute   [ F4 ][    B1    ][ F5 ][    B2    ][ F6 ][    B3    ][ F7 ][    B4    ]
    copies          [out 4]                                         [in 4]

A rank's copies share one stream, and each reserves its time there on the simulated timeline: out as early as it can,
and back as late. The earliest stages choose first, since they wait longest. Activations are offloaded only if that
holds up no op, and some op runs while they are on the host.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fullpipe.schedule import Copy, CopyPhase, Event, Instruction, Kind, Op, Program, StepSpec
from fullpipe.schedule.program import Code, index_after_outputs, index_before_inputs, insert_before

_ROUNDING = 1 - 1e-9  # lets a copy fit a gap of just its length


class _Span(NamedTuple):
    start: float
    end: float


class _PlacedCopy(NamedTuple):
    time: float
    copy: Copy
    op: Op
    is_after: bool  # whether the copy follows `op` and its sends, or precedes `op` and the waits for its inputs


def add_offload_copies(program: Program, step: StepSpec) -> Program:
    """Adds the copies to the host and back that fit the simulated timeline, if the costs give their durations."""
    if not step.costs.offload:
        return program

    def with_copies(code: Code) -> Code:
        indices = {op: index for index, op in enumerate(code) if isinstance(op, Op)}
        events = [event for event in program.events if event.op in indices]
        copies = _place_copies(events, step.costs.offload) if events else ()
        additions: dict[int, list[Instruction]] = defaultdict(list)
        # Where two ops meet, the copies after the one come before those in front of the other.
        for placed in sorted(copies, key=lambda placed: (not placed.is_after, placed.time)):
            find_index = index_after_outputs if placed.is_after else index_before_inputs
            additions[find_index(code, indices[placed.op])].append(placed.copy)
        return insert_before(code, additions)

    return program.map_ranks(with_copies)


def _place_copies(events: Sequence[Event], seconds: Sequence[float]) -> Iterator[_PlacedCopy]:
    """Yields the copies of the rank that runs `events`. `seconds` is the time of one copy, for each stage."""
    ops, starts, ends = zip(*events, strict=True)
    backwards = {op[1:]: index for index, op in enumerate(ops) if op.kind in (Kind.B, Kind.BW)}
    # The trunk of shared prefixes stays on the device, or it would take the link's time from the copies of the plan.
    backwards = {unit: index for unit, index in backwards.items() if unit[1] >= 0}
    forwards = {op[1:]: index for index, op in enumerate(ops) if op.kind is Kind.F and op[1:] in backwards}
    busy: list[_Span] = []
    for unit, forward in sorted(forwards.items()):  # a unit is a stage and a micro-batch
        backward, length = backwards[unit], seconds[unit[0]] * _ROUNDING
        out, back = _earliest_gap(busy, ends[forward], length), _latest_gap(busy, starts[backward], length)
        # The first and the last op that run while the activations are on the host.
        first = max(forward + 1, bisect_left(starts, out.end))
        last = min(backward - 1, bisect_right(ends, back.start) - 1)
        if not length or first > last:
            continue
        insort(busy, out)
        insort(busy, back)
        previous = min(first, bisect_right(ends, out.start)) - 1
        yield _PlacedCopy(out.start, Copy(CopyPhase.OFFLOAD, *unit), ops[previous], is_after=True)
        is_done = out.end <= ends[first - 1]  # then the memory is free for a reload in the same gap
        yield _PlacedCopy(out.end, Copy(CopyPhase.AWAIT_OFFLOAD, *unit), ops[first - is_done], is_after=is_done)
        is_early = back.start < starts[last + 1]  # else it can wait until this gap's offloads have freed their memory
        yield _PlacedCopy(back.start, Copy(CopyPhase.RELOAD, *unit), ops[last + 1 - is_early], is_after=is_early)
        yield _PlacedCopy(back.end, Copy(CopyPhase.AWAIT_RELOAD, *unit), ops[backward], is_after=False)


def _earliest_gap(busy: Sequence[_Span], start: float, length: float) -> _Span:
    """Returns the first span of `length` that begins at `start` or later and overlaps none of the sorted `busy`."""
    index = bisect_right(busy, start, key=lambda span: span.end)
    while index < len(busy) and busy[index].start < start + length:
        start, index = busy[index].end, index + 1
    return _Span(start, start + length)


def _latest_gap(busy: Sequence[_Span], end: float, length: float) -> _Span:
    """Returns the last span of `length` that is over by `end` and overlaps none of the sorted `busy`."""
    index = bisect_left(busy, end, key=lambda span: span.start) - 1
    while index >= 0 and busy[index].end > end - length:
        end, index = busy[index].start, index - 1
    return _Span(end - length, end)
