"""Lists every way to lay a job over its GPUs, with a closed-form estimate of each, so that few need simulating."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from fullpipe.config import SELECTIVE
from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.profile import ROUGH_SELECTIVE_TIME, ROUGH_SHARES, Variant, WeightGroup
from fullpipe.planner.plan import Job
from fullpipe.planner.stage_costs import StageCost, StageCosts
from fullpipe.planner.weight_costs import weight_costs
from fullpipe.schedule import Costs
from fullpipe.schedule.families import MAX_OPS, lower_bound
from fullpipe.schedule.families.custom import is_custom, resolve_schedule
from fullpipe.schedule.families.registry import FixedFamily, family_of

_SCHEDULES = [("1f1b", 1), ("zb1p", 1), ("zb2p", 1), ("zbv", 2), ("v-half", 2), ("v-min", 2)]  # with their chunks
_SCHEDULES += [("interleaved", chunks) for chunks in (2, 3, 4)]
_AUTO_UP_TO = 64  # ranks × micro-batches: "auto" tries every placement, which takes long on larger pipelines
_ROWS = (1, 2, 4, 8, 16, 32, 64)
_MOST_TOKENS = 1 << 15  # in a micro-batch of several rows: more would make no device faster
_SLICES, _SHORTEST_SLICE = (2, 4, 8, 16, 32), 512  # the counts that are tried, and their least mean length
_COMPILED_SELECTIVE_SHARE = 0.7  # of a block's activations: the compiler already drops some of what it would
_LONG_ROW, _FEW_ROWS = 1 << 14, 32


class Candidate(NamedTuple):
    """One point of the search space: the size of a micro-batch, and values for the options of the same names."""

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
    def mesh(self) -> tuple[int, ...]:
        """The parallelism alone. The search reports one plan for each distinct value."""
        return self.tp, self.pp, self.dp, self.fsdp, self.ep


class Estimate(NamedTuple):
    """A candidate's rough overflow and step time under one schedule. The most promising sorts first."""

    overflow: float
    seconds: float
    candidate: Candidate
    schedule: str
    chunks: int  # 0 leaves it to the schedule
    recompute_seconds: float = 0.0

    @property
    def work(self) -> float:
        """What it takes to simulate, in ops. Those of vocabulary parallelism are scheduled and then simulated."""
        ops = (2 + _splits_backward(self.schedule)) * (self.chunks or 4) + 4 * self.candidate.vocab_parallel
        units = self.candidate.microbatches * self.candidate.slices
        return self.candidate.pp * units * ops * (1.5 if self.candidate.vocab_parallel else 1)


def _splits_backward(schedule: str) -> bool:
    family = family_of(schedule)
    return not isinstance(family, FixedFamily) or family.splits_backward


def divisors(number: int) -> list[int]:
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*low, *(number // divisor for divisor in low)})


def candidates(job: Job, tp: int, blocks: int, experts: int, gpus_per_node: int) -> Iterator[Candidate]:
    """Yields the candidates with this `tp` that agree with the job's pins."""
    groups, partition = job.batch_size // job.group_size, job.pin("partition")
    for pp in divisors(job.gpus // tp):
        dp = job.gpus // tp // pp
        if job.pin("pp") not in (None, pp) or job.pin("dp") not in (None, dp) or (partition and len(partition) % pp):
            continue
        if (dp > groups and not job.pin("dp")) or (pp > blocks + 2 and not job.pin("pp")):
            continue
        per_replica = math.ceil(groups / dp)
        if (job.pin("microbatches") or 0) > per_replica:
            continue
        if wanted := job.pin("microbatches") or pp * job.inference:
            counts = [min(wanted, per_replica)]
        else:
            bounds = [most for most in _ROWS if most == 1 or most * job.seq_len <= _MOST_TOKENS]
            sizes = {max(size for size in divisors(per_replica) if size <= most) for most in bounds}
            counts = sorted(per_replica // size for size in sizes)
        switches = _switch_values(job.pin("fsdp"), dp), _switch_values(job.pin("vocab_parallel"), pp)
        for count, fsdp, vocab_parallel in product(counts, *switches):
            base = Candidate(tp, pp, dp, fsdp, math.ceil(per_replica / count) * job.group_size, count, vocab_parallel)
            for slices, ep in product(_slice_counts(job, base), _ep_sizes(job, base, experts, gpus_per_node)):
                yield base._replace(slices=slices, ep=ep)


def _switch_values(pin: bool | None, ranks: int) -> list[bool]:
    """Returns the values to try for a switch that shards something over `ranks`, and so needs more than one."""
    return [value for value in (False, True) if pin in (None, value) and (ranks > 1 or not value)]


def _ep_sizes(job: Job, base: Candidate, experts: int, gpus_per_node: int) -> list[int]:
    """Returns the pinned `ep` if it is possible, or else 1, the widest within a node, and the widest of all."""
    sizes = [ep for ep in divisors(base.dp) if ep == 1 or (experts and not experts % (ep * base.tp))]
    if pinned := job.pin("ep"):
        return [pinned] if pinned in sizes else []
    return sorted({1, max(ep for ep in sizes if ep == 1 or ep * base.tp <= gpus_per_node), sizes[-1]})


def _slice_counts(job: Job, base: Candidate) -> list[int]:
    """Returns the numbers of slices to try. Unless pinned, they exceed 1 only for few rows or for long ones."""
    if pinned := job.pin("slices"):
        return [pinned]
    has_few_rows = base.microbatches < 2 * base.pp and job.batch_size <= _FEW_ROWS
    may_pay = base.rows == job.group_size and base.pp > 1 and (has_few_rows or job.seq_len >= _LONG_ROW)
    return [1, *(count for count in _SLICES if may_pay and count * _SHORTEST_SLICE <= job.seq_len)]


def estimates(stage_costs: StageCosts, candidate: Candidate, job: Job, capacity: float) -> Iterator[Estimate]:
    pp, units = candidate.pp, candidate.microbatches * candidate.slices
    name, recompute = job.schedule, job.pin("recompute")
    per_stage = job.pin("partition") or (recompute if isinstance(recompute, tuple) else None)
    wanted = job.pin("chunks") or (per_stage and max(1, len(per_stage) // pp))
    if is_custom(name):
        schedules = [(name, resolve_schedule(name, pp, candidate.microbatches, slices=candidate.slices).stages // pp)]
    elif name != "auto":
        usual = [entry for entry in _SCHEDULES if entry[0] == name]
        schedules = [(name, wanted)] if wanted else usual or [(name, family_of(name).chunks)]
    elif pp == 1 and wanted in (None, 1):
        schedules = [("1f1b", 1)]
    else:
        most_chunks = (stage_costs.blocks + 2) // pp
        schedules = [entry for entry in _SCHEDULES if (entry[1] == wanted if wanted else entry[1] <= most_chunks)]
        if pp * units <= _AUTO_UP_TO or not schedules:
            schedules.append(("auto", wanted or 0))
    for name, chunks in schedules:
        if 3 * pp * max(1, chunks) * units <= MAX_OPS:
            yield _estimate(stage_costs, candidate, job, capacity, name, chunks)


def least_state_bytes(model: CostModel, weights: Sequence[WeightGroup]) -> float:
    """Returns the least that the fullest device holds of a whole model's weights, gradients and optimizer state."""
    parallel = model.config.parallel
    sizes = weight_costs(model, weights, weights if parallel.reshard else (), None)
    held = ("weights", "optimizer", "forward_grads", "backward_grads", "weight_grads", "stale_grads")
    return sum(sizes[name] for name in held) / (parallel.tp * parallel.pp)


@lru_cache(maxsize=1 << 14)
def _even_bound(
    placement: tuple[int, ...],
    microbatches: int,
    times: tuple[float, float, float, float],
    limit: float | None = None,
    slices: int = 1,
) -> float:
    """Returns `lower_bound` for ranks that all have these times of F, B, W and a message."""
    return lower_bound(placement, microbatches, Costs.uniform(placement, *times), limit, slices, even=True)


def _in_flight_on_device(stage_costs: StageCosts, blocks: StageCost, in_flight: float, chunks: int) -> float:
    """Returns how many of the micro-batches in flight have their activations on the device.

    Under offload one stage's are in use and one or two are being copied, if the link keeps up with all.
    """
    config = stage_costs.config
    if not config.memory.offload or not blocks.activations:
        return in_flight
    keeps_up = min(1.0, sum(blocks[:3]) / (2 * stage_costs.offload_seconds(blocks)))
    offloaded = keeps_up * blocks.offloadable / blocks.activations
    return in_flight - offloaded * max(0.0, in_flight - min(2, 3 / chunks) / config.schedule.slices)


def _estimate(
    stage_costs: StageCosts, candidate: Candidate, job: Job, capacity: float, name: str, chunks: int
) -> Estimate:
    """Estimates a candidate under one schedule, taking all blocks as equal.

    The fullest rank is taken to be a middle one, or the head's. It idles for as long as `lower_bound` says that
    evenly loaded ranks must.
    """
    pp, slices = candidate.pp, candidate.slices
    blocks, launch = stage_costs.blocks, stage_costs.launch_seconds
    v, units = chunks or 2, candidate.microbatches * slices
    family = family_of(name)
    placement = family.place(pp, v)
    splits_backward = _splits_backward(name)
    plain, recomputed = stage_costs.all_blocks(False), stage_costs.all_blocks(True)
    first = stage_costs.stage(0, 1, 0, False, candidate.vocab_parallel)
    last = stage_costs.stage(blocks + 1, blocks + 2, 0, pp == 1)

    # The share of all blocks that the fullest rank gets. Each cost includes three launches, for its F, B and W.
    block = (sum(plain[:3]) - 3 * launch) / blocks
    head = sum(last[:3]) - 3 * launch + (sum(first[:3]) - 3 * launch) * (pp == 1)
    beside_head = blocks if pp == 1 else max(0, int((blocks + head / block) / pp - head / block + 0.5))
    share = max(beside_head, math.ceil((blocks - beside_head) / max(1, pp - 1))) / blocks

    # Its peak memory without recomputation and with all of it, and the share of its blocks that is recomputed.
    states = [cost.weights + cost.optimizer + cost.grads + cost.stale_grads for cost in (plain, first, last)]
    fixed = states[0] * share + states[1] + states[2] * (placement[0] == placement[-1])
    fixed += 2 * first.logit_shard / slices + plain.kv_grads * share
    fixed += max(plain.fused_peak, last.forward_peak * (pp == 1 or v == 2), first.fused_peak) / slices
    limit, recompute = job.pin("memory_limit"), job.pin("recompute")
    kept = max(recomputed.activations, recomputed.deferred_activations * splits_backward)
    if limit and recompute is True and kept:  # the limit counts what a recomputed micro-batch holds
        limit = min(limit * plain.activations / kept, max(limit, family.in_flight(pp, v)))
    held_units = min(units, limit * slices if limit else family.in_flight(pp, v) + slices - 1)
    rows, more = divmod(held_units, slices)  # the slices that are held beyond whole rows are a row's first and longest
    in_flight = rows + sum(stage_costs.slice_shares.tokens[: int(more)]) + more % 1 / slices
    most = fixed + plain.activations * share * _in_flight_on_device(stage_costs, plain, in_flight, v)
    least = fixed + kept * share * _in_flight_on_device(stage_costs, recomputed, in_flight, v)
    least += plain.activations / blocks / slices
    kept_share = _COMPILED_SELECTIVE_SHARE if stage_costs.config.model.compile else ROUGH_SHARES[Variant.SELECTIVE]
    selective = max(least, fixed + kept_share * (most - fixed))
    redone = partly = 0.0  # the shares of the blocks that are recomputed in full and selectively
    if recompute is None:
        redone = min(1.0, max(0.0, most - capacity) / (most - least)) if most > least else 0.0
        if selective <= capacity < most + min(redone, ROUGH_SELECTIVE_TIME) * (least - most) - 1:
            redone, partly = 0.0, 1.0  # recomputing in full would take longer
    else:
        entries = recompute if isinstance(recompute, tuple) else (recompute,) * pp * v
        partly = entries.count(SELECTIVE) / len(entries)
        redone = 1.0 if recompute is True else min(1 - partly, sum(n for n in entries if n != SELECTIVE) / blocks)
    peak = most + redone * (least - most) + partly * (selective - most)
    redone += partly * ROUGH_SELECTIVE_TIME

    # The step time.
    f, b, w = (seconds - launch for seconds in plain[:3])
    b += redone * recomputed.recomputation
    load = max((f + b + w) * share, (f + b + w) * beside_head / blocks + head)
    f = (f + head) / pp
    b, w = (b / pp, w / pp) if splits_backward else ((b + w) / pp, 0.0)
    times = f, b, w, stage_costs.p2p_seconds
    if family.weight_versions > 1:  # the pipeline never drains, but only so many steps are under way
        pipeline = max(units * load, _even_bound(placement, 1, times) / family.weight_versions)
    else:
        pipeline = _even_bound(placement, candidate.microbatches, times, held_units, slices)
        pipeline += (units - 1) * max(0.0, load - f - b - w)
    pipeline += units * (sum(stage_costs.vocabulary) + v * (2 + splits_backward) * launch)
    seconds = pipeline + (plain.gather + plain.reduce) * share / v + first.reduce + plain.update * share
    recompute_seconds = pipeline * redone * recomputed.recomputation * share / load
    return Estimate(max(0.0, round(peak - capacity)), seconds, candidate, name, chunks, recompute_seconds)
