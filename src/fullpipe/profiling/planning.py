"""Connects the planner to a real model, which is profiled for each size of tp and micro-batch that is asked for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import torch

from fullpipe.attention.choice import choose_attention
from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.costs.profile import Profile, Segment, WeightGroup
from fullpipe.errors import FullpipeError
from fullpipe.features.compiled.choice import block_kernel
from fullpipe.features.prefixes.choice import choose_slicer, estimate_effort, shared_in_training
from fullpipe.features.prefixes.cost import TokenCosts
from fullpipe.features.tensor.plan import (
    ShardingPlan,
    plan_tensor_parallel,
    with_expert_parallel,
    with_sequence_parallel,
)
from fullpipe.features.vocabulary.plan import check_vocab_size, plan_vocab_parallel
from fullpipe.models.adapters.lora import trains_embeddings_or_experts
from fullpipe.models.adapters.sources import AdapterSource, resolve_base_model
from fullpipe.models.inspection.experts import find_expert_stacks
from fullpipe.models.loading.source import read_config
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.precision import DTYPES
from fullpipe.planner.plan import Job, SearchResult
from fullpipe.planner.search.answer import search
from fullpipe.profiling.decoding import DecodeProfiler
from fullpipe.profiling.gpu import Gpu
from fullpipe.profiling.local import cached_timings, scale_timing, with_timings
from fullpipe.profiling.partial_model import weight_groups
from fullpipe.profiling.profiler import Profiler
from fullpipe.profiling.short_model import ShortModel
from fullpipe.profiling.timing import Timing
from fullpipe.progress import StatusCallback, ignore_status

T = TypeVar("T")


def make_plan(
    job: Job,
    cluster: Cluster,
    compare: Sequence[tuple[int, ...]] = (),
    report: StatusCallback = ignore_status,
    here: bool = False,
) -> SearchResult:
    """Returns the best plans. One for the GPUs `here`, or for measured ones, compiles only if that passes its trial."""
    report("reading the model")
    model = ProfiledModel(job, cluster)
    job = job.with_options(prefix_share=model.prefix_share)
    if (here or cluster.measured) and cluster.gpu and not job.inference and job.pin("compile") is None:
        report("trying the compiled blocks")
        job = job.with_options(compile=model.compiles_here())
    return search(job, cluster, model, compare, report)


class ProfiledModel:
    """A model as the search sees it, profiled on demand. It needs only the model's config, and an adapter's files.

    `sharding_plan(tp, sequence_parallel)` and `slicer(slices)` raise FullpipeError for what it cannot do.
    A variant of an `original` model is built with only as many blocks as stand for the original's.
    """

    def __init__(
        self, job: Job, cluster: Cluster, quantize: bool = False, original: "ProfiledModel | None" = None
    ) -> None:
        base = resolve_base_model(job.model)
        self._job = job = job.with_options(quantize="nf4" if quantize else None)
        self._cluster, self._hf_config = cluster, read_config(base or job.model)
        build = partial(_build, job=job)
        self._short: ShortModel
        self._token_costs: TokenCosts
        short = original._short if original else None
        if original and short and short.config:
            meta_model = build(short.config)
            self._short, self._token_costs = replace(short, model=meta_model), original._token_costs
        else:
            meta_model = build(AdapterSource(base, job.model) if base else self._hf_config)
            can_shorten = not (base or job.inference)
            self._short = (
                ShortModel.of(meta_model, self._hf_config, build) if can_shorten else ShortModel.whole(meta_model)
            )
            self._token_costs = estimate_effort(meta_model)
        self._meta_model = meta_model
        self.quantized, self.adapted = meta_model.quantize, bool(base or job.config.lora.lora_rank)
        self.only_adapters = self.adapted and not trains_embeddings_or_experts(meta_model.model)
        self._variants = {(job.config.lora.lora_rank, self.quantized): self}
        self.prefix_share = shared_in_training(meta_model, job.config)
        self._job = job = job.with_options(prefix_share=self.prefix_share)
        if base:  # it is timed as a new adapter of its rank
            self._job = job.with_options(lora_rank=meta_model.model.active_peft_config.r)
        self._timings: dict[tuple[int, int], Timing] = {}
        self._profiler, self._profiles = cache(self._make_profiler), cache(self._make_profile)
        self.rough_profile = cache(self._make_rough_profile)
        self._expert_profiles: dict[bool, tuple[Profile, Profile, int]] = {}
        self.sharding_plan, self.weights = cache(self._make_plan), cache(self._make_weights)
        self.slicer = _cache_with_refusals(partial(choose_slicer, meta_model))
        self._vocab_plan = _cache_with_refusals(partial(plan_vocab_parallel, self._short.model))
        self.blocks = len(self._short.segment_map) - 2
        self.weight_bytes = sum(weight.compute_bytes or weight.master_bytes for weight in self.weights(1, 1))
        self.experts = math.gcd(*(stack.count for stack in find_expert_stacks(self._short.model.model).values()))
        self.parameters: int = original.parameters if original else sum(map(torch.numel, meta_model.model.parameters()))

    def variant(self, job: Job, quantize: bool) -> "ProfiledModel":
        """Returns the same model with the LoRA rank of `job`, and in 4 bits if `quantize`."""
        key = job.config.lora.lora_rank, quantize
        if key not in self._variants:
            self._variants[key] = ProfiledModel(job, self._cluster, quantize, original=self)
        return self._variants[key]

    def compiles_here(self) -> bool:
        """Returns whether the compiled blocks pass their trial on this process's GPU."""
        device = torch.device("cuda", torch.cuda.current_device())
        return block_kernel(self._meta_model, "inductor").is_usable(device)

    def check_cuts(self, partition: Sequence[int]) -> None:
        if self._meta_model.structure.constraints:  # then it has all its blocks
            self._meta_model.structure.check_cuts(partition)

    def check_vocab_parallel(self, tp: int, pp: int) -> None:
        check_vocab_size(self._meta_model, self._vocab_plan().layers, pp, tp)

    def measure(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Times the model on this machine for these pairs of (tp, rows), if the cluster is this machine."""
        new = [pair for pair in pairs if pair not in self._timings]
        if new and self._cluster.measured and not self._job.inference:
            job = self._job.with_options(quantize="nf4" if self.quantized else None)
            profiles = {pair: self.profile(*pair) for pair in new}
            self._timings |= cached_timings(job, self._hf_config, profiles, self._cluster)
            self._profiles.cache_clear()
            self.rough_profile.cache_clear()

    def profile(
        self,
        tp: int,
        rows: int,
        ep: int = 1,
        sequence_parallel: bool = False,
        compiled: bool = False,
        selective: bool = False,
    ) -> Profile:
        """Returns one rank's profile for a micro-batch of this many rows. `selective` adds that variant."""
        return self._profiles(tp, rows, ep, sequence_parallel, compiled and self._cluster.gpu, selective)

    def _make_plan(self, tp: int, sequence_parallel: bool) -> ShardingPlan:
        model = self._short.model.model
        if sequence_parallel:
            return with_sequence_parallel(self.sharding_plan(tp, False), model, self._meta_model.structure.blocks_name)
        return plan_tensor_parallel(model, tp)

    def _make_weights(self, tp: int, ep: int) -> tuple[WeightGroup, ...]:
        plan = with_expert_parallel(self.sharding_plan(tp, False), self._short.model.model, ep)
        return self._short.expand_weights(weight_groups(self._short.model, plan))

    def _make_profiler(self, tp: int, ep: int, sequence_parallel: bool, compiled: bool) -> Profiler | DecodeProfiler:
        meta_model = self._short.model
        plan = with_expert_parallel(self.sharding_plan(tp, sequence_parallel), meta_model.model, ep)
        if self._job.inference:
            return DecodeProfiler(meta_model, plan, self._cluster.memory)
        return Profiler(meta_model, plan, Gpu(self._cluster.memory, compiled) if self._cluster.gpu else None)

    def _make_rough_profile(self, tp: int, rows: int, ep: int, sequence_parallel: bool, compiled: bool) -> Profile:
        """Returns a profile for estimates, from few runs: all is linear in the rows, and in a rank's experts.

        A rank holds whole experts, so what one more adds is measured once, and taken for every tp.
        """
        if self._cluster.measured:
            return self.profile(tp, rows, ep, sequence_parallel, compiled)
        if rows > 2:
            one, two = (self.rough_profile(tp, count, ep, sequence_parallel, compiled) for count in (1, 2))
            return one.interpolate(two, rows - 1)
        widest = self.experts // tp
        if ep == widest or widest < 4 or widest % 2 or self.experts % tp or self._job.pin("ep") or self._job.inference:
            return self.profile(tp, rows, ep, sequence_parallel, compiled)
        if compiled not in self._expert_profiles:
            few, many = (self.profile(tp, 1, size, sequence_parallel, compiled) for size in (widest, 2))
            self._expert_profiles[compiled] = few, many, widest // 2 - 1
        few, many, added = self._expert_profiles[compiled]
        with_one = self.profile(tp, rows, widest, sequence_parallel, compiled)
        return replace(with_one.shifted(few, many, (widest // ep - 1) / added), weights=self.weights(tp, ep))

    def _make_profile(
        self, tp: int, rows: int, ep: int, sequence_parallel: bool, compiled: bool, selective: bool
    ) -> Profile:
        profiler, job = self._profiler(tp, ep, sequence_parallel, compiled), self._job
        if isinstance(profiler, DecodeProfiler):
            return profiler.profile(rows, job.seq_len)
        profile = self._short.expand_profile(profiler.profile_for_data(rows, job.seq_len, job.config.data, selective))
        profile = replace(profile, token_costs=self._token_costs)
        timing = self._timings.get((tp, rows))
        if compiled and self._cluster.unfused < 1:
            eager = self.profile(tp, rows, ep, sequence_parallel, selective=selective)
            profile = _with_traffic_of(profile, eager, self._cluster.unfused)
        if not timing:
            return profile
        model = CostModel(self._cluster, job.config.override(tp=tp, pp=1, dp=1))
        timing = scale_timing(timing, self.profile(tp, rows), profile, model) if compiled else timing
        return with_timings(profile, timing, model)


def _build(source: Any, job: Job) -> MetaModel:
    """Returns the model of a config or an adapter, with the attention that it would train with."""
    meta_model = MetaModel(source, dtype=DTYPES[job.dtype], config=job.config)
    if not job.inference:
        choose_attention(meta_model)
    return meta_model


def _with_traffic_of(compiled: Profile, eager: Profile, share: float) -> Profile:
    """Returns the compiled profile, in which each block moves this share of the bytes that it moves uncompiled."""

    def blended(own: tuple[Segment, ...], other: tuple[Segment, ...]) -> tuple[Segment, ...]:
        blocks = []
        for block, uncompiled in zip(own[1:-1], other[1:-1], strict=True):
            pairs = zip(block.passes, uncompiled.passes, strict=True)
            passes = (replace(work, memory_bytes=share * plain.memory_bytes) for work, plain in pairs)
            blocks.append(Segment._make((*passes, *block[3:])))
        return own[0], *blocks, own[-1]

    return compiled.map_variants(blended, eager)


def _cache_with_refusals(function: Callable[..., T]) -> Callable[..., T]:
    """Returns `function` with a cache that also remembers, and raises again, each FullpipeError."""

    @cache
    def outcome(*args: Any) -> T | FullpipeError:
        try:
            return function(*args)
        except FullpipeError as refusal:
            return refusal

    def call(*args: Any) -> T:
        if isinstance(result := outcome(*args), FullpipeError):
            raise result
        return result

    return call
