"""Answer `fullpipe plan`: describe the model on demand, and let the planner search."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from fullpipe.attention.choice import choose_attention
from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.costs.profile import Profile, WeightGroup
from fullpipe.errors import FullpipeError
from fullpipe.features.slices.choice import choose_slicer, estimate_effort
from fullpipe.features.slices.cost import TokenCosts
from fullpipe.features.tensor.plan import (
    ShardingPlan,
    plan_tensor_parallel,
    with_expert_parallel,
    with_sequence_parallel,
)
from fullpipe.features.vocabulary.plan import VocabPlan, check_vocab_size, plan_vocab_parallel
from fullpipe.models.adapters.lora import trains_embeddings_or_experts
from fullpipe.models.adapters.sources import AdapterSource, resolve_base_model
from fullpipe.models.inspection.experts import find_expert_stacks
from fullpipe.models.loading.source import read_config
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.precision import DTYPES
from fullpipe.options import LoraSettings
from fullpipe.planner.plan import Job, Pins, SearchResult
from fullpipe.planner.search.answer import search
from fullpipe.profiling.decoding import DecodeProfiler
from fullpipe.profiling.describe import Profiler
from fullpipe.profiling.local import cached_timings, is_gpu, with_timings
from fullpipe.profiling.partial_model import weight_groups
from fullpipe.profiling.short_model import ShortModel
from fullpipe.profiling.timing import Timing
from fullpipe.report.working import Report, unreported


def make_plan(
    job: Job, cluster: Cluster, pins: Pins, compare: Sequence[tuple[int, ...]] = (), report: Report = unreported
) -> SearchResult:
    report("reading the model")
    return search(job, cluster, pins, ProfiledModel(job, cluster), compare, report)


class ProfiledModel:
    """Needs the model's config alone, and an adapter's files."""

    def __init__(self, job: Job, cluster: Cluster, quantize: bool = False) -> None:
        base = resolve_base_model(job.model)
        self._job, self._cluster, self._config = job, cluster, read_config(base or job.model)
        model = AdapterSource(base, job.model) if base else self._config
        adapter: dict[str, Any] = {"lora_rank": job.lora_rank, "lora": LoraSettings.of(job), "quantize": quantize}
        adapter["attention"] = job.attention
        self._build = lambda given: MetaModel(given, DTYPES[job.dtype], frozen=job.inference, **adapter)
        self._meta_model, self._is_plain = self._build(model), not (base or job.inference)
        self.quantized, self.adapted = self._meta_model.quantize, bool(base or job.lora_rank)
        self.only_adapters = self.adapted and not trains_embeddings_or_experts(self._meta_model.model)
        self._variants = {(job.lora_rank, self.quantized): self}
        if not job.inference:
            choose_attention(self._meta_model)
        if base:  # it is timed as a new adapter of its rank
            self._job = replace(job, lora_rank=self._meta_model.model.active_peft_config.r)
        self.blocks = self._meta_model.structure.blocks
        self.parameters = sum(weight.numel() for weight in self._meta_model.model.parameters())
        self.weight_bytes = sum(
            one.compute_bytes or one.master_bytes for one in weight_groups(self._meta_model, ShardingPlan())
        )
        self.experts = math.gcd(*(stack.count for stack in find_expert_stacks(self._meta_model.model).values()))
        self._timings: dict[tuple[int, int], Timing] = {}
        self._describer, self._profiles = cache(self._describe), cache(self._profile)
        self._plan, self._weights = cache(self._tensor_plan), cache(self._weights_of)
        self._refusal_of_slices = cache(self._refuse_slices)

    def variant(self, job: Job, quantize: bool) -> "ProfiledModel":
        if (key := (job.lora_rank, quantize)) not in self._variants:
            self._variants[key] = ProfiledModel(job, self._cluster, quantize)
        return self._variants[key]

    def check_split(self, tp: int) -> None:
        self._plan(tp, False)

    def check_sequence(self, tp: int) -> None:
        self._plan(tp, True)

    def check_cuts(self, partition: Sequence[int]) -> None:
        self._meta_model.structure.check_cuts(partition)

    def check_vocabulary(self, tp: int, pp: int) -> None:
        if isinstance(self._split, FullpipeError):
            raise self._split
        check_vocab_size(self._meta_model, self._split.layers, pp, tp)

    def check_slices(self, count: int, compiled: bool) -> None:
        if refusal := self._refusal_of_slices(count, compiled):
            raise refusal

    def _refuse_slices(self, count: int, compiled: bool) -> FullpipeError | None:
        try:
            choose_slicer(self._meta_model, count, compiled)
        except FullpipeError as refusal:
            return refusal
        return None

    @cached_property
    def _effort(self) -> TokenCosts:
        return estimate_effort(self._meta_model)

    @cached_property
    def _split(self) -> VocabPlan | FullpipeError:
        try:
            return plan_vocab_parallel(self._meta_model)
        except FullpipeError as refusal:
            return refusal

    def prepare(self, wanted: Sequence[tuple[int, int]]) -> None:
        timed = self._cluster.measured and not self._job.inference
        if timed and (new := [pair for pair in wanted if pair not in self._timings]):
            self._timings |= cached_timings(
                self._job, self._config, {pair: self.profile(*pair) for pair in new}, self._cluster, self.quantized
            )
            self._profiles.cache_clear()

    @cached_property
    def _stand_in(self) -> ShortModel:
        def build(config: Any) -> MetaModel:
            choose_attention(short := self._build(config))
            return short

        return (
            ShortModel.of(self._meta_model, self._config, build)
            if self._is_plain
            else ShortModel.whole(self._meta_model)
        )

    def _tensor_plan(self, tp: int, sequence: bool) -> ShardingPlan:
        model, blocks = self._stand_in.model.model, self._meta_model.structure.blocks_name
        return (
            with_sequence_parallel(self._plan(tp, False), model, blocks)
            if sequence
            else plan_tensor_parallel(model, tp)
        )

    def _weights_of(self, tp: int, ep: int) -> tuple[WeightGroup, ...]:
        own = self._stand_in.model
        return self._stand_in.expand_weights(
            weight_groups(own, with_expert_parallel(self._plan(tp, False), own.model, ep))
        )

    def _describe(self, tp: int, ep: int, sequence: bool) -> Profiler | DecodeProfiler:
        own = self._stand_in.model
        plan = with_expert_parallel(self._plan(tp, sequence), own.model, ep)
        if self._job.inference:
            return DecodeProfiler(own, plan)
        return Profiler(own, plan, gpu=not self._cluster.measured or is_gpu())

    def profile(self, tp: int, rows: int, ep: int = 1, sequence: bool = False) -> Profile:
        return self._profiles(tp, rows, ep, sequence)

    def _profile(self, tp: int, rows: int, ep: int, sequence: bool) -> Profile:
        widest = self.experts // tp
        if 2 < ep < widest and not (widest % 2 or self._cluster.measured):  # all is linear in a rank's experts
            few, many = (self.profile(tp, rows, size, sequence) for size in (2, widest))
            return replace(
                few.interpolate(many, (1 / 2 - 1 / ep) / (1 / 2 - 1 / widest)), weights=self._weights(tp, ep)
            )
        describer, job, timing = self._describer(tp, ep, sequence), self._job, self._timings.get((tp, rows))
        if isinstance(describer, DecodeProfiler):
            return describer.profile(rows, job.seq_len)
        profile = self._stand_in.expand_profile(
            describer.profile_for_data(rows, job.seq_len, job.labelled_share, job.document_length)
        )
        profile = replace(profile, token_costs=self._effort)
        return with_timings(profile, timing, job.labelled_share) if timing else profile
