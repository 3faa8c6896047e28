"""Every way to lay a job over its GPUs, with a quick guess at each, so that only the best are simulated."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from fullpipe.planner.plan import Job, Pins
from fullpipe.planner.prices import StageCost, StageCosts
from fullpipe.schedule import Costs
from fullpipe.schedule.families import MAX_OPS, lower_bound
from fullpipe.schedule.families.custom import is_custom, resolve
from fullpipe.schedule.families.registry import FixedFamily, family_of

_SEARCHED = [("1f1b", 1), ("zb1p", 1), ("zb2p", 1), ("zbv", 2), ("v-half", 2), ("v-min", 2)]
_SEARCHED += [("interleaved", chunks) for chunks in (2, 3, 4)]
_AUTO_UP_TO = 64  # ranks × micro-batches: it tries every placement, which takes long on larger pipelines
_ROWS = (1, 2, 4, 8, 16, 32, 64)
_MOST_TOKENS = 1 << 15  # in a micro-batch of several rows: more would make no device faster
_SLICES, _SHORTEST_SLICE = (2, 4, 8, 16, 32), 512  # those that are tried, and their mean length at least
_LONG_ROW, _FEW_ROWS = 1 << 14, 32


class Shape(NamedTuple):
    tp: int
    pp: int
    dp: int
    fsdp: bool
    rows: int  # of a micro-batch
    microbatches: int
    vocab_parallel: bool = False
    slices: int = 1
    ep: int = 1

    @property
    def grid(self) -> tuple[int, ...]:
        return *self[:4], self.ep


class Guess(NamedTuple):
    overflow: float
    seconds: float
    shape: Shape
    schedule: str
    chunks: int  # 0 leaves it to the schedule
    recomputing: float = 0.0  # about how many of the seconds go to that


def divisors(number: int) -> list[int]:
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*low, *(number // divisor for divisor in low)})


def shapes(job: Job, pins: Pins, tp: int, blocks: int, experts: int = 0, node: int = 1) -> Iterator[Shape]:
    groups = job.batch_size // job.group_size
    for pp in divisors(job.gpus // tp):
        dp = job.gpus // tp // pp
        if pins.pp not in (None, pp) or pins.dp not in (None, dp) or (pins.partition and len(pins.partition) % pp):
            continue
        if (dp > groups and not pins.dp) or (pp > blocks + 2 and not pins.pp):
            continue
        own = math.ceil(groups / dp)
        if (pins.fsdp and dp == 1) or (pins.vocab_parallel and pp == 1) or (pins.microbatches or 0) > own:
            continue
        bounds = [most for most in _ROWS if most == 1 or most * job.seq_len <= _MOST_TOKENS]
        sizes = {max(size for size in divisors(own) if size <= most) for most in bounds}
        asked = pins.microbatches or pp * job.inference
        for count in [min(asked, own)] if asked else sorted(own // size for size in sizes):
            for fsdp in (False, True) if pins.fsdp is None and dp > 1 else (bool(pins.fsdp),):
                for spread in (False, True) if pins.vocab_parallel is None and pp > 1 else (bool(pins.vocab_parallel),):
                    shape = Shape(tp, pp, dp, fsdp, math.ceil(own / count) * job.group_size, count, spread)
                    for slices, ep in product(_slices(job, pins, shape), _spreads(pins, shape, experts, node)):
                        yield shape._replace(slices=slices, ep=ep)


def _spreads(pins: Pins, shape: Shape, experts: int, node: int) -> list[int]:
    """Unless one is asked for: none, the widest within a node, and the widest of all."""
    sizes = [ep for ep in divisors(shape.dp) if ep == 1 or (experts and not experts % (ep * shape.tp))]
    if pins.ep:
        return [pins.ep] * (pins.ep in sizes)
    return sorted({1, max(ep for ep in sizes if ep == 1 or ep * shape.tp <= node), sizes[-1]})


def _slices(job: Job, pins: Pins, shape: Shape) -> list[int]:
    """Unless asked for, slices are tried where more micro-batches cannot be had: for few rows, or for long ones."""
    if pins.slices:
        return [pins.slices]
    few = shape.microbatches < 2 * shape.pp and job.batch_size <= _FEW_ROWS
    wanted = shape.rows == job.group_size and shape.pp > 1 and (few or job.seq_len >= _LONG_ROW)
    return [1, *(count for count in _SLICES if wanted and count * _SHORTEST_SLICE <= job.seq_len)]


def guesses(prices: StageCosts, shape: Shape, pins: Pins, capacity: float) -> Iterator[Guess]:
    pp, count = shape.pp, shape.microbatches * shape.slices
    per_stage = pins.partition or (pins.recompute if isinstance(pins.recompute, tuple) else None)
    wanted = pins.chunks or (per_stage and max(1, len(per_stage) // pp))
    if is_custom(pins.schedule):
        options = [(pins.schedule, resolve(pins.schedule, pp, shape.microbatches, slices=shape.slices).stages // pp)]
    elif pins.schedule != "auto":
        usual = [option for option in _SEARCHED if option[0] == pins.schedule]
        options = [(pins.schedule, wanted)] if wanted else usual or [(pins.schedule, family_of(pins.schedule).chunks)]
    elif pp == 1 and wanted in (None, 1):
        options = [("1f1b", 1)]
    else:
        options = [(name, v) for name, v in _SEARCHED if v == wanted or (not wanted and pp * v <= prices.blocks + 2)]
        options += [("auto", wanted or 0)] if pp * count <= _AUTO_UP_TO or not options else []
    for name, chunks in options:
        if 3 * pp * max(1, chunks) * count <= MAX_OPS:
            yield _guess(prices, shape, pins, capacity, name, chunks)


def _on_device(prices: StageCosts, blocks: StageCost, in_flight: float, chunks: int) -> float:
    """Under offload one stage's activations are in use and one or two under way, if the link keeps up with all."""
    if not prices.grid.offload or not blocks.activations:
        return in_flight
    moved = min(1.0, sum(blocks[:3]) / (2 * prices.trip(blocks))) * blocks.offloadable / blocks.activations
    return in_flight - moved * max(0.0, in_flight - min(2, 3 / chunks) / prices.grid.slices)


def _guess(prices: StageCosts, shape: Shape, pins: Pins, capacity: float, name: str, chunks: int) -> Guess:
    """Takes all blocks as alike. The fullest rank is taken to be a middle one, or the head's.

    It idles for as long as `lower_bound` says that evenly loaded ranks must.
    """
    pp, slices, blocks, v = shape.pp, shape.slices, prices.blocks, chunks or 2
    count = shape.microbatches * slices
    family = family_of(name)
    placement = family.place(pp, v)
    plain, again = prices.all_blocks(False), prices.all_blocks(True)
    ends = prices.stage(0, 1, 0, False, shape.vocab_parallel), prices.stage(blocks + 1, blocks + 2, 0, pp == 1)
    starts = 3 * prices.launch_seconds  # in each price, for its F, B and W
    block = (sum(plain[:3]) - starts) / blocks
    head = sum(ends[1][:3]) - starts + (sum(ends[0][:3]) - starts) * (pp == 1)
    beside_head = blocks if pp == 1 else max(0, int((blocks + head / block) / pp - head / block + 0.5))
    most = max(beside_head, math.ceil((blocks - beside_head) / max(1, pp - 1)))
    share, split = most / blocks, not isinstance(family, FixedFamily) or family.splits_backward

    standing = [p.weights + p.optimizer + p.grads + p.stale_grads for p in (plain, *ends)]
    fixed = standing[0] * share + standing[1] + standing[2] * (placement[0] == placement[-1])
    fixed += 2 * ends[0].logit_shard / slices + plain.kv_grads * share
    fixed += max(plain.fused_peak, ends[1].forward_peak * (pp == 1 or v == 2), ends[0].fused_peak) / slices
    units = min(count, pins.memory_limit * slices if pins.memory_limit else family.in_flight(pp, v) + slices - 1)
    rows, more = divmod(units, slices)  # the slices that are held beyond whole rows are a row's first and longest
    in_flight = rows + sum(prices.slice_shares.tokens[: int(more)]) + more % 1 / slices
    full = fixed + plain.activations * share * _on_device(prices, plain, in_flight, v)
    kept = max(again.activations, again.deferred_activations) if split else again.activations
    least = fixed + kept * share * _on_device(prices, again, in_flight, v)
    least += plain.activations / blocks / slices
    if pins.recompute is None:
        redone = min(1.0, max(0.0, full - capacity) / (full - least)) if full > least else 0.0
    else:
        counts = pins.recompute if isinstance(pins.recompute, tuple) else (int(pins.recompute),) * pp * v
        redone = 1.0 if pins.recompute is True else min(1.0, sum(counts) / blocks)
    peak = full + redone * (least - full)

    f, b, w = (seconds - prices.launch_seconds for seconds in plain[:3])
    b += redone * again.recomputation
    load = max((f + b + w) * share, (f + b + w) * beside_head / blocks + head)
    f, b, w = (f + head) / pp, (b + w * (not split)) / pp, w * split / pp
    costs = Costs.uniform(placement, f, b, w, prices.p2p_seconds)
    if family.weight_versions > 1:  # it never drains, but only so many steps are under way
        pipeline = max(count * load, lower_bound(placement, 1, costs) / family.weight_versions)
    else:
        pipeline = lower_bound(placement, shape.microbatches, costs, units, slices, even=True)
        pipeline += (count - 1) * max(0.0, load - f - b - w)
    pipeline += count * (sum(prices.vocabulary) + v * (2 + split) * prices.launch_seconds)
    seconds = pipeline + (plain.gather + plain.reduce) * share / v + ends[0].reduce + plain.update * share
    recomputing = pipeline * redone * again.recomputation * share / load
    return Guess(max(0.0, round(peak - capacity)), seconds, shape, name, chunks, recomputing)
