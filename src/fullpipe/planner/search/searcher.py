"""Finds the best plans for a job under one set of pins, by simulating its most promising candidates."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from fullpipe.config import PipelineConfig
from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.declaring import to_argv
from fullpipe.errors import FullpipeError
from fullpipe.planner.forecast import forecast
from fullpipe.planner.layout import Layout
from fullpipe.planner.plan import Job, Plan
from fullpipe.planner.search.shortlist import Candidate, Estimate, candidates, divisors, estimates, least_state_bytes
from fullpipe.planner.stage_costs import StageCosts
from fullpipe.schedule.families.custom import is_custom

if TYPE_CHECKING:  # it imports torch, and the search does not
    from fullpipe.profiling.planning import ProfiledModel

MAX_PLANS = 5
# The search stops by counted work and not by the clock, so that it always gives the same answer.
OP_BUDGET = 100_000
_OPS_FOR_STARTING = 4_000
_TRIES_PER_MESH, _TRIES_AGAINST_RIVAL, _FINALISTS = 4, 3, 3
_LARGE = 15_000  # ops, from which searching a plan's cuts takes seconds
_MOST_GAIN = 0.05  # of a step or of a device's memory: what better cuts and schedules may gain
TIE_RATIO = 1.03  # a step that is longer by less is within the error of a prediction
_ENOUGH_ROOM, _SOME_ROOM = 0.8, 0.9  # shares of a device that a plan fills

_REQUIREMENTS = {
    "microbatches": "as many sequences for each replica",
    "fsdp": "a dp above 1",
    "vocab_parallel": "a pp above 1",
    "sequence_parallel": "a tp above 1",
    "ep": "a dp that it divides",
}


@dataclass(frozen=True)
class Searcher:
    """The search over a job's free options on one cluster. `report` is told what it is doing."""

    job: Job
    cluster: Cluster
    model: "ProfiledModel"
    report: Callable[[str], None] = lambda doing: None

    def with_options(self, **options: object) -> "Searcher":
        """Returns a search in which these options are pinned, or freed by None."""
        return replace(self, job=self.job.with_options(**options))

    def plans(self, op_budget: float = OP_BUDGET, rival: Plan | None = None) -> list[Plan]:
        """Returns the best plan of each mesh that was tried, the best first. Only finalists get their cuts searched.

        Given a `rival` that fits, the search gives up early on plans that are not clearly faster.
        """
        to_beat = rival.step_seconds / TIE_RATIO if rival and rival.fits else math.inf
        tried, for_time = self._simulate_shortlist(op_budget, to_beat), self.job.balance == "time"

        def ranked() -> list[Estimate]:
            return sorted(tried, key=lambda estimate: tried[estimate].sort_key())

        # With few micro-batches, several schedules come to the same order.
        finalists: dict[object, Estimate] = {}
        for estimate in ranked()[:_FINALISTS] if for_time else ():  # for the lowest peak, all cuts were searched
            finalists.setdefault((estimate.candidate, tried[estimate].sort_key()), estimate)
        for estimate in finalists.values():
            best, plan = min(tried.values(), key=Plan.sort_key), tried[estimate]
            if plan.fits and plan.schedule.ops > _LARGE and (plan.parallel.vocab_parallel or plan is not best):
                continue  # with the embedding and the head sharded, even cuts leave nothing to gain
            seconds = min(to_beat, best.step_seconds) if best.fits else to_beat
            if (plan is best and not rival) or _may_beat(plan, seconds):
                with suppress(FullpipeError):
                    tried[estimate] = min(self._simulate(estimate), plan, key=Plan.sort_key)
        best = preferred_plan(list(tried.values()))
        chosen = next(estimate for estimate, plan in tried.items() if plan is best)
        is_full = best.fits and _fullness(best) > _SOME_ROOM and best.step_seconds < to_beat
        if is_full and self.job.pin("recompute") is None and best.schedule.ops < OP_BUDGET / 2:
            with suppress(FullpipeError):  # it recomputes as little as it must, and a little more may cost little
                roomier = self._simulate(chosen, _SOME_ROOM, quick=best.schedule.ops > _LARGE and for_time)
                best = preferred_plan([min(tried.values(), key=Plan.sort_key), best, roomier])
        by_mesh = {chosen.candidate.mesh: best}
        for estimate in ranked():
            by_mesh.setdefault(estimate.candidate.mesh, tried[estimate])
        return list(by_mesh.values())

    def weights_fit(self) -> bool:
        return self.model.weight_bytes < self.job.gpus * self.cluster.memory

    def may_fit(self) -> bool:
        """Returns whether any candidate is estimated to fit, or nearly."""
        return self.states_fit and any(e.overflow < _MOST_GAIN * self.cluster.memory for e in self.shortlist)

    def can_shard_tensors(self) -> bool:
        """Returns whether some candidate has a tp above 1 that the model supports."""
        sizes = {candidate.tp for candidate in self.candidates} - {1}
        within_node = {tp for tp in sizes if tp <= self.cluster.gpus_per_node}
        return any(map(self._allows_tp, sorted(within_node or sizes, reverse=True)))

    def fitting_plan(self, op_budget: float) -> Plan | None:
        """Returns a plan that fits, if the search finds one. Cuts are searched only to make a plan fit."""
        estimate, plan = min(self._simulate_shortlist(op_budget).items(), key=lambda item: item[1].sort_key())
        if not plan.fits and _may_beat(plan, math.inf):
            with suppress(FullpipeError):
                plan = self._simulate(estimate)
        return plan if plan.fits else None

    @cached_property
    def candidates(self) -> list[Candidate]:
        """Every candidate that agrees with the pins, whether or not the model supports it."""
        job, model = self.job, self.model
        least = 2 if job.pin("sequence_parallel") else 1
        sizes = [tp for tp in divisors(job.gpus) if tp >= least and job.pin("tp") in (None, tp)]
        node = self.cluster.gpus_per_node
        return [candidate for tp in sizes for candidate in candidates(job, tp, model.blocks, model.experts, node)]

    @cached_property
    def states_fit(self) -> bool:
        """Whether any candidate has room for weights, gradients and the optimizer's state, which takes no profile."""
        by_mesh = {candidate.mesh: candidate for candidate in self.candidates}
        return any(
            least_state_bytes(CostModel(self.cluster, self._config_for(candidate)), self.model.weights(1, candidate.ep))
            < (1 + _MOST_GAIN) * self.cluster.memory
            for candidate in by_mesh.values()
        )

    def best_unsliced(self) -> Plan | None:
        """Returns the best plan without slices, or None if the other pins allow none."""
        with suppress(FullpipeError):
            return self.with_options(slices=1).plans(OP_BUDGET / 8)[0]
        return None

    @cached_property
    def shortlist(self) -> list[Estimate]:
        """All estimates, the best first. Tensor parallelism leaves a node only if pinned, or if nothing else fits."""
        node, sizes = self.cluster.gpus_per_node, sorted({candidate.tp for candidate in self.candidates})
        found = self._estimate_tp_sizes([tp for tp in sizes if tp <= node])
        if not found or (self.states_fit and all(estimate.overflow for estimate in found)):
            found += self._estimate_tp_sizes([tp for tp in sizes if tp > node][: 2 if found else None])
        return sorted(found)

    def with_partition(self, plan: Plan, partition: tuple[int, ...]) -> Plan:
        config = plan.config.override(partition=partition, chunks=plan.chunks)
        if is_custom(self.job.schedule):
            config = config.override(memory_limit=None)
        else:
            config = config.override(schedule="gpipe" if self.job.inference else plan.schedule.name)
        return self._forecast(Layout(self._stage_costs(config, plan.microbatch_size)), plan.microbatch_size)

    def _simulate_shortlist(self, op_budget: float, to_beat: float = math.inf) -> dict[Estimate, Plan]:
        """Returns a quick plan for each of the most promising estimates, until `op_budget` ops have been simulated.

        It also stops if the first few plans are all far from a step of `to_beat` seconds.
        """
        tried: dict[Estimate, Plan] = {}
        refusals = []
        reserve = op_budget / 4  # for an alternative, where large simulations have used the budget up
        for estimate in self.shortlist:
            is_losing = to_beat < math.inf and not any(_may_beat(plan, to_beat) for plan in tried.values())
            if is_losing and len(tried) >= _TRIES_AGAINST_RIVAL:
                break
            ops = _OPS_FOR_STARTING + estimate.work
            if tried and (ops > max(op_budget, reserve) or (is_losing and estimate.seconds > to_beat)):
                continue
            if tried and self._is_outclassed(estimate, tried):
                continue
            if ops <= op_budget or not tried:
                op_budget -= ops
            elif to_beat == math.inf and len({other.candidate.mesh for other in tried if tried[other].fits}) == 1:
                reserve -= ops
            else:
                continue
            try:
                tried[estimate] = self._simulate(estimate, quick=self.job.balance == "time")
            except FullpipeError as refusal:
                refusals.append(refusal)
        if not tried:
            raise refusals[0] if refusals else self._no_layout_error()
        return tried

    def _estimate_tp_sizes(self, sizes: Sequence[int]) -> list[Estimate]:
        """Estimates the candidates with these sizes of tp.

        Profiling takes time, so tp stops shrinking once that hurts, or at once if nothing can fit.
        """
        model, found = self.model, list[Estimate]()
        for tp in sorted(sizes, reverse=True):
            self.report(f"profiling the model at tp={tp} on {self.job.gpus:,} devices")
            if not self._allows_tp(tp):
                continue
            new = self._estimate_growing_rows(candidate for candidate in self.candidates if candidate.tp == tp)
            best = min(found, default=None)
            found += new
            if new and not self.states_fit:
                break
            if new and best and _is_clearly_worse(min(new), best, self.cluster.memory):
                break
        if not self.cluster.measured:
            return found
        model.measure(sorted({(estimate.candidate.tp, estimate.candidate.rows) for estimate in found}))
        return self._estimate(dict.fromkeys(estimate.candidate for estimate in found))

    def _estimate_growing_rows(self, among: Iterable[Candidate]) -> list[Estimate]:
        """Estimates the candidates. A layout's micro-batches stop growing once none fits, or once that is slower."""
        found: list[Estimate] = []
        fastest: dict[Candidate, float] = {}  # by layout, which is a candidate without its rows
        for candidate in sorted(among, key=lambda candidate: candidate.rows):
            layout = candidate._replace(rows=0, microbatches=0)
            if fastest.get(layout) == 0 or not (latest := self._estimate([candidate])):
                continue
            found += latest
            seconds, before = min(latest).seconds, fastest.get(layout, math.inf)
            is_past_best = min(latest).overflow or (seconds > TIE_RATIO * before and not self.cluster.measured)
            fastest[layout] = 0 if is_past_best else min(seconds, before)
        return found

    def _estimate(self, among: Iterable[Candidate]) -> list[Estimate]:
        found: list[Estimate] = []
        for candidate in filter(self._allows, among):
            stage_costs = self._stage_costs(self._config_for(candidate), candidate.rows, rough=True)
            found += estimates(stage_costs, candidate, self.job, self.cluster.memory)
        return found

    def _allows(self, candidate: Candidate) -> bool:
        """Returns whether the model supports the candidate's vocabulary parallelism and slices."""
        pin, model = self.job.pin, self.model
        tp, pp = candidate.tp, candidate.pp
        if candidate.vocab_parallel and not _passes(pin("vocab_parallel"), model.check_vocab_parallel, tp, pp):
            return False
        return candidate.slices <= 1 or _passes(pin("slices"), model.slicer, candidate.slices)

    def _allows_tp(self, tp: int) -> bool:
        pin = self.job.pin
        is_pinned = pin("tp") or (pin("pp") and pin("dp"))
        return _passes(is_pinned, self.model.sharding_plan, tp, bool(pin("sequence_parallel")))

    def _is_outclassed(self, estimate: Estimate, tried: dict[Estimate, Plan]) -> bool:
        """Returns whether to skip an estimate.

        Once a plan fits, only what may beat it is simulated, and the most promising of a few other meshes
        if that takes little work.
        """
        best = min(tried.values(), key=Plan.sort_key)
        same_mesh = [plan for other, plan in tried.items() if other.candidate.mesh == estimate.candidate.mesh]
        meshes = len({other.candidate.mesh for other in tried})
        if not self.states_fit:
            return bool(same_mesh) or meshes >= MAX_PLANS
        if not best.fits:
            return len(same_mesh) >= _TRIES_PER_MESH + 2
        if estimate.overflow > 0.1 * self.cluster.memory:
            return True
        sliced_fits = any(plan.fits and plan.schedule.slices > 1 for plan in same_mesh)
        if estimate.candidate.slices > 1 and meshes < MAX_PLANS and sliced_fits:
            # Each try has many ops, and other meshes differ more than other schedules do.
            return not (self.job.pin("tp") and self.job.pin("pp"))
        if estimate.seconds < TIE_RATIO * best.step_seconds:
            return len(same_mesh) >= _TRIES_PER_MESH * (1 if meshes > 1 else 3)
        is_dear = estimate.work > _LARGE / 2 and meshes > 1
        return any(plan.fits for plan in same_mesh) or meshes >= MAX_PLANS or is_dear

    def _simulate(self, estimate: Estimate, memory_share: float = 1.0, quick: bool = False) -> Plan:
        """Resolves and simulates an estimate's layout, for devices with `memory_share` of their memory."""
        candidate, name = estimate.candidate, estimate.schedule
        self.report(f"simulating tp={candidate.tp}, pp={candidate.pp}, dp={candidate.dp} under {name}")
        chunks = None if is_custom(name) else estimate.chunks or None
        config = self._config_for(candidate).override(schedule=name, chunks=chunks)
        chooses = self.job.pin("recompute") is None
        is_tight = bool(estimate.overflow or estimate.recompute_seconds) or memory_share < 1
        layout = Layout(
            self._stage_costs(config, candidate.rows, selective=chooses and is_tight),
            capacity=self.cluster.memory * memory_share,
            goal=self.job.balance,
            choose_recompute=chooses,
            quick=quick,
        )
        self.model.check_cuts(layout.partition)
        return self._forecast(layout, candidate.rows)

    def _config_for(self, candidate: Candidate) -> PipelineConfig:
        options = candidate._asdict() | {"quantize": "nf4" if self.model.quantized else None}
        del options["rows"]
        return self.job.config.override(**options).normalized()

    def _stage_costs(
        self, config: PipelineConfig, rows: int, rough: bool = False, selective: bool = False
    ) -> StageCosts:
        """Returns the costs for micro-batches of `rows`. `rough` ones are from an extrapolated profile.

        Selective recomputation takes a measurement of its own, so it is priced only if the config or `selective` asks.
        """
        parallel, model = config.parallel, self.model
        case = parallel.tp, rows, parallel.ep, parallel.sequence_parallel, bool(config.model.compile)
        found = model.rough_profile(*case) if rough else model.profile(*case, selective or config.memory.is_selective)
        return StageCosts(found, CostModel(self.cluster, config))

    def _forecast(self, layout: Layout, rows: int) -> Plan:
        unsplit = self.model.rough_profile(1, 1, 1, False, bool(layout.config.model.compile))
        return forecast(self.job, layout, rows, unsplit.flops * self.job.batch_size)

    def _no_layout_error(self) -> FullpipeError:
        job = self.job
        given = [f"{name}={job.pin(name)}" for name in ("tp", "pp", "dp", "ep", "partition") if job.pin(name)]
        needs = [
            f" {' '.join(to_argv(name, job.pin(name)))} needs {need}."
            for name, need in _REQUIREMENTS.items()
            if job.pin(name)
        ]
        return FullpipeError(
            f"no layout puts {job.batch_size} sequences and {self.model.blocks} blocks on {job.gpus} GPUs"
            f"{' with ' + ', '.join(given) if given else ''}; tp × pp × dp must be the number of GPUs, with dp at "
            f"most the batch size.{''.join(needs)} Change --gpus, a pin or --batch-size."
        )


def preferred_plan(plans: Sequence[Plan]) -> Plan:
    """Returns the plan with memory to spare among those that fit and tie for speed: memory too is only a prediction."""
    fastest = min(plans, key=Plan.sort_key)
    tied = [plan for plan in plans if plan.fits and plan.step_seconds <= TIE_RATIO * fastest.step_seconds]
    return min(tied, key=lambda plan: (max(_fullness(plan), _ENOUGH_ROOM), plan.step_seconds), default=fastest)


def _is_clearly_worse(estimate: Estimate, best: Estimate, memory: float) -> bool:
    if best.overflow:
        return estimate.overflow > best.overflow + _MOST_GAIN * memory
    return bool(estimate.overflow) or estimate.seconds > 1.02 * best.seconds


def _may_beat(plan: Plan, seconds: float) -> bool:
    """Returns whether better cuts and a better schedule could make `plan` fit, with a step shorter than `seconds`."""
    return plan.overflow < _MOST_GAIN * plan.capacity and (1 - _MOST_GAIN) * plan.step_seconds < seconds


def _fullness(plan: Plan) -> float:
    """Returns the share of its memory that the fullest device uses, to two decimals."""
    return round(max(plan.peak_memory) / plan.capacity, 2)


def _passes(is_pinned: object, check: Callable[..., object], *args: object) -> bool:
    """Returns whether `check(*args)` raises no FullpipeError. For a pinned value, the error propagates."""
    try:
        check(*args)
    except FullpipeError:
        if is_pinned:
            raise
        return False
    return True
