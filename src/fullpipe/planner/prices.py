"""What any stage costs in time and in memory, from a model's profile and the links that a layout uses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import Literal, NamedTuple, TypeVar

from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.partition import PassTimes
from fullpipe.costs.profile import PassWork, Profile, Segment, WeightGroup
from fullpipe.features.fsdp.cost import resharded
from fullpipe.features.slices.cost import SliceShares
from fullpipe.planner.holdings import holdings
from fullpipe.schedule import Costs, first_stages

_T = TypeVar("_T")
_WEIGHT_PASSES = (1, 1, 4)  # over a working copy's size in F, B and W, which reads and writes an fp32 gradient
_OPS_TO_START = 20  # the executor, autograd and a message take the host as long as this many of torch's ops


class StageCost(NamedTuple):
    """Of one stage: a mean slice's times, and a micro-batch's sizes. For many partitions each field is an array."""

    forward: float
    backward: float
    weight: float
    recomputation: float  # the part of those three that is spent on it
    tp_seconds: float  # and on tensor-parallel traffic
    tp_bytes: float  # in bytes
    gather: float  # once a step, as are the next two
    reduce: float
    update: float
    dp_bytes: float  # in bytes, as are all below
    weights: float
    optimizer: float
    forward_grads: float  # the gradients that its first F, B and W bring into being
    backward_grads: float
    weight_grads: float
    activations: float
    deferred_activations: float
    forward_peak: float
    backward_peak: float
    weight_peak: float
    fused_peak: float
    reduce_peak: float
    logits: float  # the part of forward_peak that is the head's
    stale_grads: float  # of the step before, while its update waits
    logit_shard: float = 0  # a rank's part of the logits, which waits from S until T
    kv_grads: float = 0  # that a micro-batch's later slices give to the earlier ones
    offloadable: float = 0  # the part of `held` that offload frees
    on_host: float = 0  # masters, gradients and the optimizer's state
    reshard_seconds: float = 0  # the seconds of F, B and W that wait for blocks' weights and gradients
    reshard_bytes: float = 0  # and the bytes that they send
    ep_seconds: float = 0  # the same for tokens on their way to experts and back
    ep_bytes: float = 0

    @property
    def grads(self) -> float:
        return self.forward_grads + self.backward_grads + self.weight_grads


BackwardMode = Literal["split", "fused"]


class StageCosts:
    """`hop` overrides the time of a message between ranks, and `op` what starting an op costs the host."""

    def __init__(self, profile: Profile, grid: CostModel, hop: float | None = None, op: float | None = None) -> None:
        self.profile, self.grid, self.blocks = profile, grid, profile.blocks
        self.p2p_seconds = grid.hop(profile.boundary_bytes / grid.slices) if hop is None else hop
        self.launch_seconds = grid.compute(PassWork(ops=_OPS_TO_START)) if op is None else op
        self._staged = _without_vocabulary(profile) if grid.vocab_parallel else profile
        self._weights_of: dict[int, list[WeightGroup]] = defaultdict(list)
        for weight in self._staged.weights:
            for owner in weight.owners:
                self._weights_of[owner].append(weight)
        self.slice_shares = _shares(profile, grid.slices)
        if grid.slices > 1:
            self._staged = self._sliced(self._staged)
        self.tied_bytes = sum(w.grad_bytes for w in self._weights_of[0] if self.blocks + 1 in w.owners)
        # Both are indexed by whether blocks are recomputed, and then by segment.
        both = self._staged.segments, self._staged.recomputed
        self.segment_times = [_each(self._seconds, segments) for segments in both]
        self._exchanges = [_each(self._exchange, segments) for segments in both]
        self.stage, self.all_blocks = cache(self._stage), cache(self._all_blocks)
        self.vocabulary = self._passes() if grid.vocab_parallel else Costs.vocabulary

    def with_vocab_parallel(self) -> "StageCosts":
        return StageCosts(self.profile, replace(self.grid, vocab_parallel=True), self.p2p_seconds, self.launch_seconds)

    def _all_blocks(self, again: bool) -> StageCost:
        """As one stage, for a guess. Where they are alike, it follows from the first and the first two."""
        blocks = self.profile.segments[1:-1]
        if self.blocks < 3 or blocks.count(blocks[0]) < self.blocks:
            return self.stage(1, self.blocks + 1, self.blocks * again, False)
        one, two = (self.stage(1, count + 1, count * again, False) for count in (1, 2))
        whole = StageCost._make(
            first + (self.blocks - 1) * (both - first) for first, both in zip(one, two, strict=True)
        )
        return whole._replace(fused_peak=two.fused_peak)

    def stages(self, partition: Sequence[int], placement: Sequence[int], again: Sequence[int]) -> list[StageCost]:
        """`again` says how many of each stage's blocks are recomputed, at most."""
        last, ends_meet = len(partition) - 1, placement[0] == placement[-1]
        firsts = set(first_stages(tuple(placement))) if self.grid.vocab_parallel else ()
        return [
            self.stage(
                start + (stage > 0),
                stop + 1 + (stage == last),
                min(again[stage], stop - start),
                ends_meet,
                stage in firsts,
            )
            for stage, (start, stop) in enumerate(pairwise([0, *accumulate(partition)]))
        ]

    def simulator_costs(
        self,
        partition: Sequence[int],
        placement: Sequence[int],
        again: Sequence[int],
        saving: BackwardMode | None = None,
    ) -> Costs:
        """Memory counts in whole-rank micro-batches of blocks that are not recomputed.

        With `saving`, one that is counts for what it holds under such a backward: until W, that is more than its input.
        """
        stages, blocks = self.stages(partition, placement, again), self.profile.segments[1:-1]
        slices = self.grid.slices
        spans, whole = list(pairwise([0, *accumulate(partition)])), sum(block.activations or 1 for block in blocks)
        if saving and blocks[0].activations:
            redone = {index for (start, stop), n in zip(spans, again, strict=True) for index in range(start, stop)[:n]}
            blocks = tuple(self._staged.recomputed[i + 1] if i in redone else one for i, one in enumerate(blocks))
            sizes = [
                max(one.activations, one.deferred_activations * (saving == "split" and i in redone))
                for i, one in enumerate(blocks)
            ]
        else:
            sizes = [block.activations or 1 for block in blocks]
        memory = tuple((max(placement) + 1) * sum(sizes[start:stop]) / whole / slices for start, stop in spans)
        kept = (
            min(1.0, sum(b.deferred_activations for b in blocks) / sum(sizes))
            if blocks[0].activations
            else Costs.w_memory
        )
        forward, backward, weight = zip(*(stage[:3] for stage in stages), strict=True)
        transfer = min(self.p2p_seconds, self.grid.transfer(self.profile.boundary_bytes / slices))
        costs = Costs(
            forward,
            backward,
            weight,
            memory,
            self.p2p_seconds,
            kept,
            transfer,
            self.vocabulary,
            self.launch_seconds,
            self.slice_shares.skew,
        )
        return replace(costs, offload=tuple(map(self.trip, stages))) if self.grid.offload else costs

    def trip(self, stage: StageCost) -> float:
        """One way, for a mean slice's activations. Where their size is not known, half a forward."""
        return (
            self.grid.trip(stage.activations / self.grid.slices) if self.profile.boundary_bytes else stage.forward / 2
        )

    def _passes(self) -> tuple[float, ...]:
        """E, S, C, T and G. Of a trained head's three matmuls, T has one."""
        profile, grid = self.profile, self.grid
        head, table = sum(self._seconds(profile.segments[-1])), sum(self._seconds(profile.segments[0])[1:])
        trained = any(w.grad_bytes for w in profile.weights if w.vocabulary and self.blocks + 1 in w.owners)
        rows, t = grid.stream(2 * profile.boundary_bytes), head * trained / 3
        own = rows / grid.pp, (head - t) / grid.pp, rows * grid.pp, t / grid.pp, table / grid.pp
        return tuple(seconds / grid.slices + self.launch_seconds for seconds in own)

    def _sliced(self, profile: Profile) -> Profile:
        """A slice has a part of the arithmetic, but all the ops and messages, and it reads all the weights."""
        count = self.grid.slices

        def part(work: PassWork, weights: float) -> PassWork:
            again = min(work.memory_bytes, weights) * (1 - 1 / count)
            seconds = work.seconds and work.seconds / count + self.grid.stream(again)
            return PassWork(
                work.flops / count,
                work.memory_bytes / count + again,
                work.ops,
                work.all_reduce_bytes / count,
                work.all_reduces,
                seconds,
                work.routed_bytes / count,
            )

        @cache
        def sliced(segment: Segment, weights: float) -> Segment:
            f, b, w = (part(work, weights * passes) for work, passes in zip(segment[:3], _WEIGHT_PASSES, strict=True))
            return segment._replace(forward=f, backward=b, weight=w, activations=segment.activations + segment.kv_bytes)

        sizes = [0, *(sum(w.compute_bytes for w in self._weights_of[index]) for index in range(1, self.blocks + 2))]
        plain, again = (tuple(map(sliced, own, sizes)) for own in (profile.segments, profile.recomputed))
        return replace(profile, segments=plain, recomputed=again, prelude=sliced(profile.prelude, 0))

    def _seconds(self, segment: Segment) -> PassTimes:
        """A pass that was timed has its exchanges in its time."""
        grid = self.grid
        own = (grid.compute(work) + grid.exchange(work) * (work.seconds is None) for work in segment[:3])
        return PassTimes(
            *(
                seconds + grid.route(work, self.profile.experts_per_token)
                for seconds, work in zip(own, segment[:3], strict=True)
            )
        )

    def _exchange(self, segment: Segment) -> float:
        return sum(map(self.grid.exchange, segment[:3]))

    def _stage(self, start: int, stop: int, again: int, ends_meet: bool, home: bool = False) -> StageCost:
        """The segments from `start` to before `stop`. The head runs backward within F, so all its work is there.

        A stage that is its rank's `home` has that rank's part of the spread weights.
        """
        profile, grid, head = self._staged, self.grid, self.blocks + 1
        chosen = [(index < max(start, 1) + again, index) for index in range(start, stop)]
        parts = [(profile.recomputed if redone else profile.segments)[index] for redone, index in chosen]
        work = [self.segment_times[redone][index] for redone, index in chosen]
        prelude = profile.prelude if parts else Segment()
        starting = prelude._replace(forward=PassWork()) if start == 0 else prelude
        forward, backward, for_weights = map(
            sum, zip(self._seconds(starting), [self.launch_seconds] * 3, *work, strict=True)
        )

        # A weight that the embedding shares with a head on the same rank counts as the head's.
        used_here = {weight for index in range(start, stop) for weight in self._weights_of[index]}
        weights = [w for w in used_here if not (ends_meet and head in w.owners and stop <= head)]
        weights += [_part(w, grid.pp) for w in self.profile.weights if w.vocabulary and home]
        by_block = [w for w in weights if grid.reshard and len(w.owners) == 1 and 0 < w.owners[0] < head]
        passing = resharded([[w for w in by_block if w.owners == (index,)] for _, index in chosen], parts, work, grid)
        parts = list(passing.segments)

        routing, once = (
            sum(grid.route(one, profile.experts_per_token) for part in own for one in part[:3])
            for own in (parts, profile.segments[start:stop])
        )
        rerouting = routing - once
        before_f = list(accumulate((part.activations for part in parts), initial=0))
        peaks = [level + part.forward_peak for level, part in zip(before_f, parts, strict=False)]
        in_head = peaks.pop() if stop > head else 0
        forward_peak = max(max(peaks, default=0) + prelude.forward_peak, in_head)
        held, head_held = before_f[-1] + prelude.activations, parts[-1].activations if stop > head else 0
        return StageCost(
            forward=forward + passing.waits.forward,
            backward=backward + passing.waits.backward,
            weight=for_weights + passing.waits.weight,
            recomputation=sum(map(sum, work)) - sum(map(sum, self.segment_times[False][start:stop])) - rerouting,
            tp_seconds=sum(self._exchanges[redone][index] for redone, index in chosen),
            tp_bytes=sum(one.all_reduce_bytes for part in parts for one in part[:3]) * 2 * (grid.tp - 1) / grid.tp,
            activations=held,
            deferred_activations=sum(part.deferred_activations for part in parts),
            forward_peak=forward_peak,
            backward_peak=_backward_peak(
                [(part.backward_peak, part.deferred_activations - part.activations) for part in parts]
            ),
            weight_peak=max((part.weight_peak for part in parts), default=0),
            fused_peak=_backward_peak([(part.fused_peak, -part.activations) for part in parts]),
            logits=parts[-1].forward_peak if in_head == forward_peak > 0 else 0,
            logit_shard=profile.logit_bytes / grid.pp * home,
            kv_grads=sum(part.kv_grad_bytes for part in parts) * (grid.slices > 1),
            offloadable=max(0, held - sum(part.kv_grad_bytes for part in parts) * (grid.slices > 1) - head_held),
            reshard_seconds=sum(passing.waits),
            reshard_bytes=passing.sent,
            ep_seconds=routing,
            ep_bytes=sum(grid.routed(one, profile.experts_per_token) for part in parts for one in part[:3]),
            **holdings(grid, weights, by_block, head if stop > head else None),
        )


def _each(figure: Callable[[Segment], _T], segments: Sequence[Segment]) -> list[_T]:
    """Most are like the one before."""
    return [value for segment, run in groupby(segments) for value in [figure(segment)] * len(list(run))]


def _shares(profile: Profile, slices: int) -> SliceShares:
    """Memory follows a row of one document, whose first slices are longest, and time the usual row."""
    if slices == 1 or profile.token_costs is None:
        return SliceShares((1 / slices,) * slices, ())
    worst, usual = (
        profile.token_costs.slice_shares(profile.seq_len, size, slices)
        for size in (profile.seq_len, profile.document_length)
    )
    return SliceShares(worst.tokens, usual.skew)


def _without_vocabulary(profile: Profile) -> Profile:
    """What is left to the stages. The embedding's forward has the prelude in it, and the final norm is left out."""
    first, last = Segment(profile.segments[0].forward), Segment(activations=2 * profile.boundary_bytes)
    segments, recomputed = ((first, *own[1:-1], last) for own in (profile.segments, profile.recomputed))
    weights = tuple(weight for weight in profile.weights if not weight.vocabulary)
    return replace(profile, segments=segments, recomputed=recomputed, weights=weights)


def _part(weight: WeightGroup, ranks: int) -> WeightGroup:
    """It belongs to no segment."""
    optimizers = tuple((state // ranks, scratch // ranks) for state, scratch in weight.optimizers)
    return WeightGroup._make(((), *(size // ranks for size in weight[1:5]), True, optimizers, 0))


def _backward_peak(parts: Sequence[tuple[int, int]]) -> int:
    """From each segment's peak and its change of the level, in forward order."""
    level = most = 0
    for peak, change in reversed(parts):
        most, level = max(most, level + peak), level + change
    return most
