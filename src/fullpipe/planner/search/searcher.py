"""Find the best plans under one set of pins."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Protocol

from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.costs.profile import Profile
from fullpipe.declaring import to_argv
from fullpipe.errors import FullpipeError
from fullpipe.planner.forecast import forecast
from fullpipe.planner.layout import Layout
from fullpipe.planner.plan import Job, Pins, Plan
from fullpipe.planner.prices import StageCosts
from fullpipe.planner.search.shortlist import Guess, Shape, divisors, guesses, shapes
from fullpipe.schedule.families.custom import is_custom
from fullpipe.schedule.families.registry import family_of

MAX_PLANS = 5
# The search stops by counted work and not by the clock, so that it always gives the same answer.
OP_BUDGET = 100_000
_OPS_FOR_STARTING = 4_000
_TRIES_PER_GRID, _FINALISTS = 4, 3
_LARGE = 15_000  # ops, from which searching a plan's cuts takes seconds
_NEARLY = 0.05  # of a step or of a device: what better cuts and orders may gain
TIE_RATIO = 1.03  # a step that is longer by less is within the error of a prediction
_ENOUGH_ROOM, _SOME_ROOM = 0.8, 0.9  # shares of a device that a plan fills

_NEEDS = (
    ("microbatches", "as many sequences for each replica"),
    ("fsdp", "a dp above 1"),
    ("vocab_parallel", "a pp above 1"),
    ("sequence_parallel", "a tp above 1"),
    ("ep", "a dp that it divides"),
)


class SearchedModel(Protocol):
    blocks: int
    parameters: int
    weight_bytes: int  # in the type that is computed in, or in 4 bits
    experts: int  # in a block, or 0
    quantized: bool
    adapted: bool  # whether it trains an adapter
    only_adapters: bool  # and no embedding, head or expert beside it

    def variant(self, job: Job, quantize: bool) -> "SearchedModel":
        """The same model, for a job with another LoRA rank, or in 4 bits."""

    def check_split(self, tp: int) -> None:
        """Raise a FullpipeError unless the model can be split over this many tensor-parallel ranks."""

    def check_cuts(self, partition: Sequence[int]) -> None:
        """Raise a FullpipeError unless it can be cut so."""

    def check_vocabulary(self, tp: int, pp: int) -> None:
        """Raise a FullpipeError unless its vocabulary can be spread over these ranks."""

    def check_slices(self, count: int, compiled: bool) -> None:
        """Raise a FullpipeError unless its rows can be sliced."""

    def prepare(self, wanted: Sequence[tuple[int, int]]) -> None:
        """These pairs of (tp, rows) are about to be asked for."""

    def check_sequence(self, tp: int) -> None:
        """Raise a FullpipeError unless its tokens can be split over these ranks."""

    def profile(self, tp: int, rows: int, ep: int = 1, sequence: bool = False) -> Profile: ...


@dataclass(frozen=True)
class Searcher:
    job: Job
    cluster: Cluster
    pins: Pins
    model: SearchedModel
    report: Callable[[str], None] = lambda doing: None

    def plans(self, ops: float = OP_BUDGET) -> list[Plan]:
        """The best plan of each grid that was tried, the best first. Only the likeliest have their cuts searched."""
        tried = self._tried(ops)
        finalists = _FINALISTS if self.pins.balance == "time" else 0  # for the lowest peak, all cuts were searched
        for guess in sorted(tried, key=lambda guess: self.rank(tried[guess]))[:finalists]:
            best, plan = min(tried.values(), key=self.rank), tried[guess]
            if plan.fits and plan.schedule.ops > _LARGE and (plan.vocab_parallel or plan is not best):
                continue  # with the ends spread, even cuts leave nothing to gain
            if (
                plan is best
                or not best.fits
                or (self.rank(plan)[0] < _NEARLY * plan.capacity and _may_beat(plan, best))
            ):
                with suppress(FullpipeError):
                    tried[guess] = min(self._simulate(guess), plan, key=self.rank)
        best = preferred_plan(list(tried.values()))
        chosen = next(guess for guess, plan in tried.items() if plan is best)
        if best.fits and _fullness(best) > _SOME_ROOM and self.pins.recompute is None:
            with suppress(FullpipeError):  # it recomputes as little as it must, and a little more may cost little
                best = preferred_plan(
                    [
                        min(tried.values(), key=self.rank),
                        best,
                        self._simulate(chosen, _SOME_ROOM, best.schedule.ops > _LARGE and self.pins.balance == "time"),
                    ]
                )
        others: dict[tuple[int, ...], Plan] = {}
        for guess in sorted(tried, key=lambda guess: self.rank(tried[guess])):
            others.setdefault(guess.shape.grid, tried[guess])
        return [best, *(plan for grid, plan in others.items() if grid != chosen.shape.grid)]

    def _tried(self, ops: float) -> dict[Guess, Plan]:
        """The likeliest guesses, each simulated quickly."""
        found: dict[Guess, Plan] = {}
        refusals = []
        for guess in self.shortlist:
            shape, grids = guess.shape, len({other.shape.grid for other in found})
            alike = [plan for other, plan in found.items() if other.shape.grid == shape.grid]
            best = min(found.values(), key=self.rank, default=None)
            cost = _OPS_FOR_STARTING + 3 * shape.pp * (guess.chunks or 4) * shape.microbatches * shape.slices
            if best and (cost > ops or self._outclassed(guess, best, alike, grids)):
                continue
            ops -= cost
            try:
                found[guess] = self._simulate(guess, quick=self.pins.balance == "time")
            except FullpipeError as refusal:
                refusals.append(refusal)
        if not found:
            raise refusals[0] if refusals else self._no_layout()
        return found

    def holds_weights(self) -> bool:
        """Quick to tell, and needed for anything to fit."""
        return self.model.weight_bytes < self.job.gpus * self.cluster.memory

    def may_fit(self) -> bool:
        return any(guess.overflow < 0.05 * self.cluster.memory for guess in self.shortlist)

    def unsliced(self) -> Plan | None:
        """The best plan without slices, if any layout holds under the other pins."""
        with suppress(FullpipeError):
            return replace(self, pins=replace(self.pins, slices=1)).plans(OP_BUDGET / 8)[0]
        return None

    @cached_property
    def shortlist(self) -> list[Guess]:
        """Tensor parallelism leaves a node only if it is told to, or if nothing else fits."""
        job, pins, node = self.job, self.pins, self.cluster.gpus_per_node
        sizes = [
            size for size in divisors(job.gpus) if pins.tp in (None, size) and (size > 1 or not pins.sequence_parallel)
        ]
        found = self._guesses([size for size in sizes if size <= node])
        if all(guess.overflow for guess in found):
            found += self._guesses([size for size in sizes if size > node][: 2 if found else None])
        return sorted(found)

    def recut(self, plan: Plan, partition: tuple[int, ...]) -> Plan:
        """The plan's layout under another partition."""
        grid = plan.tp, plan.pp, plan.dp, plan.fsdp
        prices = self._prices(Shape(*grid, plan.microbatch_size, 0, plan.vocab_parallel, plan.slices, plan.ep))
        name = "gpipe" if self.job.inference else plan.schedule.name
        schedule = plan.schedule if is_custom(self.pins.schedule) else name
        limit = None if schedule is plan.schedule else plan.memory_limit
        layout = Layout(prices, schedule, plan.schedule.microbatches, plan.chunks, partition, limit, plan.recompute)
        return forecast(self.job, layout, plan.microbatch_size, limit, self._flops(), *self._methods)

    def _guesses(self, sizes: Sequence[int]) -> list[Guess]:
        """Describing the model takes time, so rows stop growing once nothing fits, and tp shrinking once that hurts."""
        found: list[Guess] = []
        for tp in sorted(sizes, reverse=True):
            possible = sorted(
                shapes(self.job, self.pins, tp, self.model.blocks, self.model.experts, self.cluster.gpus_per_node),
                key=lambda shape: shape.rows,
            )
            own: list[Guess] = []
            self.report(f"pricing the model at tp={tp} on {self.job.gpus:,} devices")
            for _, alike in groupby(possible if possible and self._splits(tp) else (), lambda shape: shape.rows):
                own += (latest := self._guess(alike))
                if latest and all(guess.overflow for guess in latest):
                    break
            best, found = min(found, default=None), found + own
            if own and best and not best.overflow and (min(own).overflow or min(own).seconds > 1.02 * best.seconds):
                break
        if not self.cluster.measured:
            return found
        self.model.prepare(sorted({(guess.shape.tp, guess.shape.rows) for guess in found}))
        return self._guess(dict.fromkeys(guess.shape for guess in found))

    def _guess(self, among: Iterable[Shape]) -> list[Guess]:
        possible = filter(self._slices, filter(self._spreads, among))
        return [
            one for s in possible for one in guesses(self._prices(s, rough=True), s, self.pins, self.cluster.memory)
        ]

    def _spreads(self, shape: Shape) -> bool:
        check = partial(self.model.check_vocabulary, shape.tp, shape.pp)
        return not shape.vocab_parallel or _passes(check, pinned=self.pins.vocab_parallel)

    def _slices(self, shape: Shape) -> bool:
        check = partial(self.model.check_slices, shape.slices, bool(self.pins.compile))
        return shape.slices <= 1 or _passes(check, pinned=self.pins.slices)

    def _splits(self, tp: int) -> bool:
        try:
            self.model.check_split(tp)
            if self.pins.sequence_parallel:
                self.model.check_sequence(tp)
        except FullpipeError:
            if self.pins.tp or (self.pins.pp and self.pins.dp):
                raise
            return False
        return True

    def _outclassed(self, guess: Guess, best: Plan, tried: list[Plan], grids: int) -> bool:
        """Once a plan fits, try only what may beat it, and the likeliest of a few other grids."""
        if not best.fits:
            return len(tried) >= _TRIES_PER_GRID + 2
        if guess.overflow > 0.1 * self.cluster.memory:
            return True
        if guess.shape.slices > 1 and grids < MAX_PLANS and any(plan.fits and plan.slices > 1 for plan in tried):
            return not (self.pins.tp and self.pins.pp)  # each try has many ops, and other grids differ more than orders
        if guess.seconds < TIE_RATIO * best.step_seconds:
            return len(tried) >= _TRIES_PER_GRID * (1 if grids > 1 else 3)
        return any(plan.fits for plan in tried) or grids >= MAX_PLANS

    def _simulate(self, guess: Guess, share: float = 1.0, quick: bool = False) -> Plan:
        pins, shape = self.pins, guess.shape
        self.report(f"simulating tp={shape.tp}, pp={shape.pp}, dp={shape.dp} under {guess.schedule}")
        layout = Layout(
            self._prices(shape),
            guess.schedule,
            shape.microbatches,
            None if is_custom(guess.schedule) else guess.chunks or None,
            pins.partition,
            pins.memory_limit,
            pins.recompute,
            self.cluster.memory * share,
            pins.balance,
            quick,
        )
        self.model.check_cuts(layout.partition)
        return forecast(self.job, layout, shape.rows, pins.memory_limit, self._flops(), *self._methods)

    def _prices(self, shape: Shape, rough: bool = False) -> StageCosts:
        """A `rough` profile of many rows follows from those of one and of two."""
        method = self.job.dtype, is_stale(self.pins), shape.vocab_parallel, bool(self.pins.compile), shape.slices
        pins, optimizer = self.pins, self.job.optimizer
        memory = bool(pins.offload), bool(pins.offload_optimizer), bool(pins.reshard) and shape.fsdp, optimizer
        split = bool(pins.sequence_parallel) and shape.tp > 1
        if rough and shape.rows > 2 and not self.cluster.measured:
            one, two = (self.model.profile(shape.tp, rows, shape.ep, split) for rows in (1, 2))
            profile = one.interpolate(two, shape.rows - 1)
        else:
            profile = self.model.profile(shape.tp, shape.rows, shape.ep, split)
        return StageCosts(
            profile,
            CostModel(self.cluster, shape.tp, shape.pp, shape.dp, shape.fsdp, *method, *memory, shape.ep),
        )

    @property
    def _methods(self) -> tuple[bool, bool]:
        return self.model.quantized, bool(self.pins.sequence_parallel)

    def _flops(self) -> float:
        return self.model.profile(1, 1).flops * self.job.batch_size

    @staticmethod
    def rank(plan: Plan) -> tuple[float, float]:
        return max(0, max(plan.peak_memory) - plan.capacity), plan.step_seconds

    def _no_layout(self) -> FullpipeError:
        job, pins = self.job, self.pins
        given = [f"{name}={value}" for name in ("tp", "pp", "dp", "ep", "partition") if (value := getattr(pins, name))]
        needs = [f" {' '.join(to_argv(name, pin))} needs {need}." for name, need in _NEEDS if (pin := vars(pins)[name])]
        return FullpipeError(
            f"no layout puts {job.batch_size} sequences and {self.model.blocks} blocks on {job.gpus} GPUs"
            f"{' with ' + ', '.join(given) if given else ''}; tp × pp × dp must be the number of GPUs, with dp at "
            f"most the batch size.{''.join(needs)} Change --gpus, a pin or --batch-size."
        )


def preferred_plan(plans: Sequence[Plan]) -> Plan:
    """Of those that fit and are as fast as any, the one with room to spare: memory too is only a prediction."""
    fastest = min(plans, key=Searcher.rank)
    alike = [plan for plan in plans if plan.fits and plan.step_seconds <= TIE_RATIO * fastest.step_seconds]
    return min(alike, key=lambda plan: (max(_fullness(plan), _ENOUGH_ROOM), plan.step_seconds), default=fastest)


def _may_beat(plan: Plan, best: Plan) -> bool:
    return (1 - _NEARLY) * plan.step_seconds < best.step_seconds


def _fullness(plan: Plan) -> float:
    return round(max(plan.peak_memory) / plan.capacity, 2)


def is_stale(pins: Pins) -> bool:
    return family_of(pins.schedule).weight_versions > 1


def _passes(check: Callable[[], object], pinned: object) -> bool:
    """What the user has pinned is refused, and not passed over."""
    try:
        check()
    except FullpipeError:
        if pinned:
            raise
        return False
    return True
