"""The time and memory of any stage, from a model's profile and a cost model."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.partition import PassTimes, StageRecompute, block_variants, limit_recompute
from fullpipe.costs.profile import ROUGH_SHARES, PassWork, Profile, Segment, Variant, WeightGroup
from fullpipe.features.experts.cost import all_to_all_bytes, all_to_all_seconds
from fullpipe.features.fsdp.cost import reshard_cost
from fullpipe.features.offload.cost import host_copy_seconds
from fullpipe.features.prefixes.cost import prefix_bytes, shares_of_slices, sliced_profile
from fullpipe.features.tensor.cost import all_reduce_seconds, all_reduce_traffic
from fullpipe.features.vocabulary.cost import vocabulary_op_seconds, vocabulary_shards, without_vocabulary
from fullpipe.planner.weight_costs import weight_costs
from fullpipe.schedule import PIPEDREAM_2BW, BlockMemory, Costs, Rebuild, first_stages

_T = TypeVar("_T")
_OPS_TO_START = 20  # the executor, autograd and a message take the host as long as this many of torch's ops


class StageCost(NamedTuple):
    """One stage's seconds for a mean slice, and its bytes for a micro-batch. In a cost table each is an array."""

    forward: float
    backward: float
    weight: float
    # Parts of those three times:
    recomputation: float
    tp_seconds: float
    reshard_seconds: float
    ep_seconds: float
    # Seconds, once a step:
    gather: float
    reduce: float
    update: float
    # Bytes sent:
    tp_bytes: float
    reshard_bytes: float
    ep_bytes: float
    dp_bytes: float  # once a step
    # Bytes held:
    weights: float
    optimizer: float
    forward_grads: float  # the gradients that the stage's first F, B and W allocate
    backward_grads: float
    weight_grads: float
    stale_grads: float  # of the step before, while its update waits
    activations: float
    deferred_activations: float  # from B until W
    rebuilt: float  # by the second run of one block
    offloadable: float  # the part of `activations` that offload frees
    forward_peak: float
    backward_peak: float
    weight_peak: float
    fused_peak: float
    reduce_peak: float
    logits: float  # the part of `forward_peak` that is the head's
    logit_shard: float  # a rank's part of the logits, which waits from S until T
    kv_grads: float  # that a micro-batch's later slices give to the earlier ones
    prefixes: float  # the keys and values of shared prefixes and their gradients, for the data's share of them
    on_host: float  # master weights, gradients and the optimizer's state

    @property
    def load(self) -> Any:
        return self.forward + self.backward + self.weight

    @property
    def grads(self) -> float:
        return self.forward_grads + self.backward_grads + self.weight_grads


class StageCosts:
    """The cost of any run of a model's segments as a stage, computed on demand and cached.

    `p2p_seconds` overrides the time of a micro-batch's message between stages, and `launch_seconds` the host's time to
    start its op.
    """

    def __init__(
        self, profile: Profile, model: CostModel, p2p_seconds: float | None = None, launch_seconds: float | None = None
    ) -> None:
        self.profile, self.cost_model = profile, model
        self.config, self.blocks = model.config, profile.blocks
        slices, vocab_parallel = self.config.schedule.slices, self.config.parallel.vocab_parallel
        self._overrides = p2p_seconds, launch_seconds
        sending = model.p2p_seconds(profile.boundary_bytes / slices)
        starting = model.compute_seconds(PassWork(ops=_OPS_TO_START))
        self.p2p_seconds = sending if p2p_seconds is None else p2p_seconds / slices
        self.launch_seconds = starting if launch_seconds is None else launch_seconds / slices
        self._staged = without_vocabulary(profile) if vocab_parallel else profile
        self._weights_of: dict[int, list[WeightGroup]] = defaultdict(list)
        for weight in self._staged.weights:
            for owner in weight.owners:
                self._weights_of[owner].append(weight)
        self.slice_shares = shares_of_slices(profile, slices)
        if slices > 1:
            sizes = [sum(w.compute_bytes for w in self._weights_of[index]) for index in range(1, self.blocks + 2)]
            self._staged = sliced_profile(model, self._staged, [0, *sizes])
            if model.cluster.gpu:
                self._staged = _with_whole_head_chunks(self._staged, min(self.slice_shares.tokens))
        self.tied_bytes = sum(w.grad_bytes for w in self._weights_of[0] if self.blocks + 1 in w.owners)
        # These are indexed by `Variant`, and then by segment.
        self._segments = self._staged.variants
        self.segment_times = [_map_kinds(self._pass_times, segments) for segments in self._segments]
        self._tp_times = [_map_kinds(self._tp_seconds, segments) for segments in self._segments]
        self._ep_times = [_map_kinds(self._ep_seconds, segments) for segments in self._segments]
        self._prelude_times = self._pass_times(self._staged.prelude)
        self._weight_costs = cache(partial(weight_costs, model))
        self.stage, self.all_blocks = cache(self._stage), cache(self._all_blocks)
        self.vocabulary = Costs.vocabulary
        if vocab_parallel:
            embedding, head = self._pass_times(profile.segments[0]), self._pass_times(profile.segments[-1])
            times = vocabulary_op_seconds(model, profile, embedding, head)
            self.vocabulary = tuple(seconds / slices + self.launch_seconds for seconds in times)

    def override(self, **options: object) -> "StageCosts":
        """Returns the same profile's costs with other options."""
        model = CostModel(self.cost_model.cluster, self.config.override(**options))
        return StageCosts(self.profile, model, *self._overrides)

    def stages(
        self, partition: Sequence[int], placement: Sequence[int], recompute: Sequence[StageRecompute]
    ) -> list[StageCost]:
        """Returns the cost of each stage of a partition, each under its entry of `recompute`."""
        last, ends_meet = len(partition) - 1, placement[0] == placement[-1]
        with_shards = set(first_stages(tuple(placement))) if self.config.parallel.vocab_parallel else ()
        costs = []
        for stage, (start, stop) in enumerate(pairwise([0, *accumulate(partition)])):
            segments = start + (stage > 0), stop + 1 + (stage == last)
            entry = limit_recompute(recompute[stage], stop - start)
            costs.append(self.stage(*segments, entry, ends_meet, stage in with_shards))
        return costs

    def simulator_costs(
        self,
        partition: Sequence[int],
        placement: Sequence[int],
        recompute: Sequence[StageRecompute],
        counts_microbatches: bool = False,
    ) -> Costs:
        """Returns a partition's costs as the schedule simulator takes them.

        A memory of 1 is one micro-batch's activations on all of a rank's stages, without recomputation. A recomputed
        block counts for what it holds, but with `counts_microbatches`, as a named schedule's own limit does, in full.
        """
        stages, blocks = self.stages(partition, placement, recompute), self.profile.segments[1:-1]
        spans, slices = list(pairwise([0, *accumulate(partition)])), self.config.schedule.slices
        sizes = [block.activations or 1 for block in blocks]
        total, pp = sum(sizes), max(placement) + 1
        unit = pp / total / slices
        w_memory = Costs.w_memory
        if blocks[0].activations:
            w_memory = min(1.0, sum(block.deferred_activations for block in blocks) / total)
        forward, backward, weight = zip(*(stage[:3] for stage in stages), strict=True)
        costs = Costs(
            forward,
            backward,
            weight,
            memory=tuple(pp * sum(sizes[start:stop]) / total / slices for start, stop in spans),
            comm=self.p2p_seconds,
            w_memory=w_memory,
            transfer=min(self.p2p_seconds, self.cost_model.link_busy_seconds(self.profile.boundary_bytes / slices)),
            vocabulary=self.vocabulary,
            op=self.launch_seconds,
            skew=self.slice_shares.skew,
            offload=tuple(map(self.offload_seconds, stages)) if self.config.memory.offload else Costs.offload,
        )
        if not any(map(limit_recompute, recompute, partition)):
            return costs

        def block_memory(index: int, variant: Variant) -> BlockMemory:
            size, segment = unit * sizes[index], self._segments[variant][index + 1]
            if counts_microbatches or variant is Variant.PLAIN:
                return BlockMemory(size, w_memory * size, math.inf if variant else 0.0)
            if not blocks[0].activations:
                return BlockMemory(ROUGH_SHARES[variant] * size, w_memory * size, (1 - ROUGH_SHARES[variant]) * size)
            rebuilt = max(1, self._rebuilt(variant, index + 1))
            return BlockMemory(unit * segment.activations, unit * segment.deferred_activations, unit * rebuilt)

        by_stage = [
            list(map(block_memory, range(start, stop), block_variants(entry, stop - start)))
            for (start, stop), entry in zip(spans, recompute, strict=True)
        ]
        return replace(
            costs,
            memory=tuple(sum(block.held for block in own) for own in by_stage),
            recompute=tuple(max(0.0, stage.recomputation) for stage in stages),
            rebuilds=tuple(map(self._rebuild, by_stage)),
            memory_limit=self.config.schedule.memory_limit or 0.0,
        )

    def _rebuild(self, blocks: Sequence[BlockMemory]) -> Rebuild:
        """Returns a stage's `Rebuild`, with no more room for an R than the config leaves."""
        config, rebuild = self.config, Rebuild.of(blocks)
        name = getattr(config.schedule.schedule, "name", config.schedule.schedule)
        if config.parallel.has_lockstep or name == PIPEDREAM_2BW:
            return rebuild._replace(blocks=0)
        return rebuild._replace(size=math.inf) if config.memory.offload else rebuild  # what B frees was on the host

    def _rebuilt(self, variant: Variant, index: int) -> int:
        """Returns the bytes that a segment's second run adds to what it has held."""
        return max(0, self._segments[Variant.PLAIN][index].activations - self._segments[variant][index].activations)

    def offload_seconds(self, stage: StageCost) -> float:
        """Returns the time to copy a mean slice's activations to the host, or half a forward if they are not known."""
        if not self.profile.boundary_bytes:
            return stage.forward / 2
        return host_copy_seconds(self.cost_model.cluster, stage.activations / self.config.schedule.slices)

    def _all_blocks(self, recomputed: bool) -> StageCost:
        """Returns the cost of all blocks as one stage. What a block adds to a stage is found once for each kind."""
        if self.blocks < 3:
            return self.stage(1, self.blocks + 1, self.blocks * recomputed, False)

        def cost(start: int, stop: int) -> StageCost:
            return self.stage(start, stop, (stop - start) * recomputed, False)

        total, fused_peak = list(cost(1, 2)), 0.0
        kinds = [id(block) for block in self.profile.segments[:-1]]
        for kind, count in Counter(kinds[2:]).items():
            index = kinds.index(kind, 2)
            single, double = cost(index - 1, index), cost(index - 1, index + 1)
            total = [so_far + count * (b - a) for so_far, a, b in zip(total, single, double, strict=True)]
            fused_peak = max(fused_peak, double.fused_peak)
        return StageCost._make(total)._replace(fused_peak=fused_peak)

    def _pass_times(self, segment: Segment) -> PassTimes:
        """Returns the times of a segment's F, B and W with their collectives. A measured time includes those of tp."""
        model = self.cost_model
        return PassTimes._make(
            model.compute_seconds(work)
            + all_reduce_seconds(model, work) * (work.seconds is None)
            + all_to_all_seconds(model, work, self.profile.experts_per_token)
            for work in segment.passes
        )

    def _tp_seconds(self, segment: Segment) -> float:
        return sum(all_reduce_seconds(self.cost_model, work) for work in segment.passes)

    def _ep_seconds(self, segment: Segment) -> float:
        return sum(all_to_all_seconds(self.cost_model, work, self.profile.experts_per_token) for work in segment.passes)

    def _stage(
        self, start: int, stop: int, recompute: StageRecompute, ends_meet: bool, has_shards: bool = False
    ) -> StageCost:
        """Returns the cost of the segments in range(start, stop), under one stage's entry of `recompute`.

        `ends_meet` says that the embedding and the head share a rank, and `has_shards` that this stage holds its
        rank's shards of the vocabulary. The head runs backward within F, so all its work counts there.
        """
        profile, model, parallel = self._staged, self.cost_model, self.config.parallel
        head = self.blocks + 1
        has_head = stop > head
        first_block = max(start, 1)
        variants = dict(enumerate(block_variants(recompute, min(stop, head) - first_block), first_block))
        keys = [(variants.get(index, Variant.PLAIN), index) for index in range(start, stop)]
        segments: Sequence[Segment] = [self._segments[redone][index] for redone, index in keys]
        times = [self.segment_times[redone][index] for redone, index in keys]
        prelude = profile.prelude if segments else Segment()
        prelude_times = self._prelude_times if segments else PassTimes(0, 0, 0)
        prelude_times = prelude_times._replace(forward=0) if start == 0 else prelude_times
        forward, backward, weight = map(sum, zip(prelude_times, [self.launch_seconds] * 3, *times, strict=True))

        # A weight that the embedding shares with a head on the same rank counts as the head's.
        used_here = {w for index in range(start, stop) for w in self._weights_of[index]}
        weights = [w for w in used_here if has_head or not (ends_meet and head in w.owners)]
        if has_shards:
            weights += vocabulary_shards(self.profile, parallel.pp)
        resharded = [w for w in weights if parallel.reshard and _is_of_one_block(w, head)]
        by_segment = [[w for w in resharded if w.owners == (index,)] for index in range(start, stop)]
        segments, waits, reshard_bytes = reshard_cost(model, by_segment, segments, times)

        passes = [work for segment in segments for work in segment.passes]
        ep_seconds = sum(self._ep_times[redone][index] for redone, index in keys)
        repeated_ep_seconds = ep_seconds - sum(self._ep_times[Variant.PLAIN][start:stop])
        levels = list(accumulate((segment.activations for segment in segments), initial=0))
        peaks = [level + segment.forward_peak for level, segment in zip(levels, segments, strict=False)]
        head_peak = peaks.pop() if has_head else 0
        forward_peak = max(max(peaks, default=0) + prelude.forward_peak, head_peak)
        activations = levels[-1] + prelude.activations
        kv_grads = sum(segment.kv_grad_bytes for segment in segments) * (self.config.schedule.slices > 1)
        plain_seconds = sum(map(sum, self.segment_times[Variant.PLAIN][start:stop]))
        return StageCost(
            forward=forward + waits.forward,
            backward=backward + waits.backward,
            weight=weight + waits.weight,
            recomputation=sum(map(sum, times)) - plain_seconds - repeated_ep_seconds,
            tp_seconds=sum(self._tp_times[redone][index] for redone, index in keys),
            reshard_seconds=sum(waits),
            ep_seconds=ep_seconds,
            tp_bytes=all_reduce_traffic(model, sum(work.all_reduce_bytes for work in passes)),
            reshard_bytes=reshard_bytes,
            ep_bytes=sum(all_to_all_bytes(model, work, profile.experts_per_token) for work in passes),
            activations=activations,
            deferred_activations=sum(segment.deferred_activations for segment in segments),
            rebuilt=max((self._rebuilt(*key) for key in keys), default=0),
            offloadable=max(0, activations - kv_grads - (segments[-1].activations if has_head else 0)),
            forward_peak=forward_peak,
            backward_peak=_backward_peak([(s.backward_peak, s.deferred_activations - s.activations) for s in segments]),
            weight_peak=max((segment.weight_peak for segment in segments), default=0),
            fused_peak=_backward_peak([(segment.fused_peak, -segment.activations) for segment in segments]),
            logits=segments[-1].forward_peak if head_peak == forward_peak > 0 else 0,
            logit_shard=profile.logit_bytes / parallel.pp * has_shards,
            kv_grads=kv_grads,
            prefixes=prefix_bytes(segments) * self.config.data.prefix_share,
            **self._weight_costs(_anonymous(weights, head), _anonymous(resharded, head), head if has_head else None),
        )


def _with_whole_head_chunks(profile: Profile, share: float) -> Profile:
    """Returns the profile with a head's peak that is right once it is scaled by a slice's `share` of the tokens.

    On a GPU the head's chunks have a fixed size, so a slice needs as much as the whole row, unless all its logits fit.
    """
    head = profile.segments[-1]
    head = head._replace(forward_peak=round(min(head.forward_peak / share, head.forward_peak + profile.logit_bytes)))
    return profile.map_variants(lambda segments: (*segments[:-1], head))


def _anonymous(weights: Sequence[WeightGroup], head: int) -> tuple[WeightGroup, ...]:
    """Returns the weights sorted, and with each block's given to the first, so that like stages have equal ones."""
    return tuple(sorted(WeightGroup((1,), *w[1:]) if _is_of_one_block(w, head) else w for w in weights))


def _is_of_one_block(weight: WeightGroup, head: int) -> bool:
    return len(weight.owners) == 1 and 0 < weight.owners[0] < head


def _map_kinds(function: Callable[[Segment], _T], segments: Sequence[Segment]) -> list[_T]:
    """Maps `function` over the segments, calling it once for those that are the same object, as like blocks are."""
    values = {key: function(segment) for key, segment in {id(segment): segment for segment in segments}.items()}
    return [values[id(segment)] for segment in segments]


def _backward_peak(segments: Sequence[tuple[int, int]]) -> int:
    """Returns a backward pass's peak memory, from each segment's (peak, net change) in forward order."""
    level = highest = 0
    for peak, change in reversed(segments):
        highest = max(highest, level + peak)
        level += change
    return highest
