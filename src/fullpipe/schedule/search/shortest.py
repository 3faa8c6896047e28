"""The search for the shortest order on one placement. It squeezes regular patterns, then reworks the best of them."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import cycle
from random import Random

from fullpipe.schedule.search.bound import lower_bound
from fullpipe.schedule.search.fill import fill_weight_ops
from fullpipe.schedule.search.patterns import one_at_a_time, patterns, published_timetable
from fullpipe.schedule.search.problem import TOLERANCE, Orders, SearchProblem, SearchResult
from fullpipe.schedule.search.squeeze import Policy, squeeze

_PATIENT = Policy(overtake=1.0, gap=1.0)
_WEIGHTS_FIRST = Policy(overtake=1.0, gap=1.0, weights_first=True)
_POLICIES = (Policy(1.0, 0.5), Policy(1.0, 0.0), Policy(0.5, 0.5), Policy(0.5, 0.0), _PATIENT)
_FILL = 0.25  # what a fill costs, in squeezes


def search_budget(problem: SearchProblem) -> float:
    """Returns how many simulations of the step a full search may run. Counting work, not time, lets all ranks agree."""
    size = max(problem.pp, problem.stages / 4) * problem.microbatches
    at_once = min(100.0, 1600 / size)  # a small case must answer with no wait to be felt
    in_seconds = min(24.0, size / 10, 80_000 / size)
    return max(at_once, in_seconds, 4.0)


@lru_cache(maxsize=32)
def search(problem: SearchProblem) -> SearchResult:
    """Returns the best order that a full search finds. The result is cached and shared, so leave it unchanged."""
    return Search(problem).run(search_budget(problem))


class Search:
    """A resumable local search for the shortest order. It ends early when it meets the lower bound."""

    def __init__(self, problem: SearchProblem) -> None:
        self.problem = problem
        rows = problem.microbatches // problem.slices
        self.bound = lower_bound(problem.placement, rows, problem.costs, problem.limit, problem.slices)
        self.best = SearchResult(math.inf, [])
        self._latest = self.best
        self._spent = 0.0
        self._random = Random(0)  # only random() is used, which gives the same numbers in every version of Python
        self._steps = self._explore()

    def run(self, budget: float) -> SearchResult:
        """Searches on until `budget` simulations are spent in all, and returns the best order so far."""
        while not self.best.orders or (self._spent < budget and self.best.makespan > self.bound * (1 + TOLERANCE)):
            next(self._steps)
        return self.best

    def _explore(self) -> Iterator[None]:
        """Tries regular patterns and then random refinements for ever, and yields wherever the search may pause."""
        problem, policies = self.problem, cycle(_POLICIES)
        if timetable := published_timetable(problem):
            yield from self._squeeze_timetable(timetable)
        for index, skeleton in enumerate(patterns(problem)):
            if problem.stages == problem.pp:
                # First, since a tie stays: no rank idles, so each ends early and can run on into the next step.
                self._fill(skeleton, 0.0)
            self._fill(skeleton, self.bound)
            yield
            yield from self._squeeze_and_fill(skeleton, next(policies))
            if index % 4 == 3 and self.best.orders:
                yield from self._squeeze_both_ways(self.best.orders, self._random_policy())
        if not self.best.orders:
            yield from self._squeeze_and_fill(one_at_a_time(problem), _PATIENT)
        current = self._latest = self.best
        while True:
            yield from self._squeeze_both_ways(current.orders, self._random_policy())
            yield from self._squeeze_and_fill(problem.drop_cooldown_weights(self._latest.orders), self._random_policy())
            target = self.bound + self._random.random() * (self.best.makespan - self.bound)
            for found in (self._latest, self.best):
                self._fill(problem.skeleton(found.orders), target)
            current = self._latest if self._random.random() < 0.5 else self.best

    def _squeeze_and_fill(self, skeleton: Orders, policy: Policy) -> Iterator[None]:
        """Squeezes a skeleton, then places its W ops afresh, with each rank idling no more than the bound allows."""
        found = self._squeeze(self.problem, skeleton, policy)
        yield
        if found:
            self._latest = found
            self._fill(self.problem.skeleton(found.orders), self.bound)
            yield

    def _squeeze_timetable(self, timetable: Orders) -> Iterator[None]:
        """Squeezes a timetable as if all ops were of one length, which keeps the pattern of its steady state."""
        problem = self.problem
        self._fill(timetable, math.inf)
        for policy in (_PATIENT, _WEIGHTS_FIRST):
            if found := self._squeeze(problem.equal_cost, timetable, policy):
                self._fill(problem.drop_cooldown_weights(found.orders), math.inf)
            yield
        yield from self._squeeze_and_fill(timetable, _PATIENT)
        yield from self._squeeze_and_fill(problem.drop_cooldown_weights(self.best.orders), _WEIGHTS_FIRST)

    def _squeeze_both_ways(self, orders: Orders, policy: Policy) -> Iterator[None]:
        """Squeezes towards the end of the step and back again, which brings forward the ops that others wait for."""
        if found := self._squeeze(self.problem.mirror, self.problem.reflect(orders), policy):
            yield from self._squeeze_and_fill(self.problem.reflect(found.orders), policy)

    def _random_policy(self) -> Policy:
        draw = self._random.random
        return Policy(min(1.0, 1.5 * draw()), min(1.0, max(0.0, 2 * draw() - 0.5)), draw() < 0.2)

    def _squeeze(self, problem: SearchProblem, skeleton: Orders, policy: Policy) -> SearchResult | None:
        """Calls `squeeze`, charges it to the budget, and keeps the result if it is the best for the real problem."""
        self._spent += 1
        found = squeeze(problem, skeleton, policy)
        if found and problem is self.problem:
            self._keep_if_best(found)
        return found

    def _fill(self, skeleton: Orders, target: float) -> None:
        """Calls `fill_weight_ops`, charges it to the budget, and keeps the result if it is the best so far."""
        self._spent += _FILL
        if found := fill_weight_ops(self.problem, skeleton, target, self.best.makespan):
            self._keep_if_best(found)

    def _keep_if_best(self, found: SearchResult) -> None:
        if found.makespan < self.best.makespan * (1 - TOLERANCE):
            self.best = found
