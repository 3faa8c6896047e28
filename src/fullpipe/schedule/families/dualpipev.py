"""DualPipeV (DeepSeek, 2025): a V that pairs each F with a backward of the other chunk. Here a pair runs in turn."""

from collections import Counter, deque

from fullpipe.schedule import Kind, Op, Schedule
from fullpipe.schedule.families.placements import v_shaped


def dualpipev(pp: int, microbatches: int) -> Schedule:
    # The pattern needs 2P micro-batches; with fewer, the rest are left out.
    orders = tuple(_order(pp, max(microbatches, 2 * pp), rank) for rank in range(pp))
    return Schedule(v_shaped(pp), orders, "dualpipev").truncated(microbatches)


def _order(pp: int, microbatches: int, rank: int) -> tuple[Op, ...]:
    """Returns one rank's ops for at least 2 × pp micro-batches."""
    # Capitals are the chunk on the way down, small letters the one on the way up. W is the oldest that waits.
    F, B, BW = ((kind, rank) for kind in (Kind.F, Kind.B, Kind.BW))
    f, b, bw = ((kind, 2 * pp - 1 - rank) for kind in (Kind.F, Kind.B, Kind.BW))
    W, below = (Kind.W, rank), pp - 1 - rank
    warmup = [F] * (2 * below) + [F, f] * (rank + 1) + [b, W, f] * below
    steady = [F, bw, f, BW] * (microbatches - 2 * pp + rank + 1) + [bw, f, BW] * below
    drain = ([bw, BW] * (rank + 1))[: rank + 1] + ([b, B] * (rank + 1))[rank + 1 :]
    cooldown = drain + [W, B] * below + [W] * (rank + 1)

    order = []
    done: Counter[tuple[bool, int]] = Counter()
    waiting: deque[Op] = deque()
    for kind, stage in warmup + steady + cooldown:
        if kind == Kind.W:
            order.append(waiting.popleft())
            continue
        op = Op(kind, stage, done[kind == Kind.F, stage])
        order.append(op)
        done[kind == Kind.F, stage] += 1
        if kind == Kind.B:
            waiting.append(op._replace(kind=Kind.W))
    return tuple(order)
