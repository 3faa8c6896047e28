"""The building and simulating of schedules under one set of conditions, for `fullpipe simulate`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fullpipe.errors import FullpipeError
from fullpipe.features.vocabulary.lowering import add_vocabulary
from fullpipe.formatting import format_number
from fullpipe.planner.steps import simulate_steps, steady_step_time
from fullpipe.report.simulation_result import SimulationResult, SkippedSchedule, SteadyState
from fullpipe.report.view import TimelineView
from fullpipe.schedule import Costs, peak_memory
from fullpipe.schedule import families as schedules
from fullpipe.schedule.families import custom
from fullpipe.schedule.families.limits import check_num_ops


@dataclass(frozen=True)
class SimulationSettings:
    """The sizes, costs and memory limit under which schedules are simulated."""

    pp: int
    microbatches: int
    chunks: int | None = None
    costs: tuple[float, ...] = (1.0, 1.0, 1.0, 0.0)  # F, B and W for a rank, COMM for a hop and, if given, OP
    w_memory: float = 0.5
    memory_limit: float | None = None
    steps: int = 1
    head: float = 0.0  # its forward and backward together
    vocab_parallel: bool = False
    slices: int = 1

    def costs_for(self, placement: Sequence[int]) -> Costs:
        """Returns the stages' costs under a placement, with the head's on the last stage or spread over all ranks."""
        forward, backward, weight, comm, op = (*self.costs, 0.0)[:5]
        costs = Costs.uniform(placement, forward, backward, weight, comm, self.w_memory, op, self.slices)
        head = self.head / self.slices
        if self.vocab_parallel:
            third = head / self.pp / 3
            return replace(costs, vocabulary=(op, 2 * third + op, op, third + op, op))
        return replace(costs, forward=(*costs.forward[:-1], costs.forward[-1] + head))

    def __str__(self) -> str:
        named = zip(("F", "B", "W", "COMM", "OP"), self.costs, strict=False)
        costs = ", ".join(f"{name} {cost:g}" for name, cost in (*named, *[("head", self.head)] * bool(self.head)))
        limit = "" if self.memory_limit is None else f"; memory limit {format_number(self.memory_limit)}"
        steps = f", {self.steps} steps" if self.steps > 1 else ""
        sliced = f" in {self.slices} slices" * (self.slices > 1)
        spread = ", vocabulary parallel" * self.vocab_parallel
        return f"P={self.pp}, M={self.microbatches}{sliced}{steps}{spread}; costs {costs}{limit}"


def evaluate(name: str, setting: SimulationSettings) -> SimulationResult:
    """Builds and simulates the schedule `name`, which may also be a CSV file or `file.py:function`."""
    pp, microbatches = setting.pp, setting.microbatches
    limit = setting.memory_limit
    schedule = custom.resolve_schedule(name, pp, microbatches, setting.chunks, setting.costs_for, limit, setting.slices)
    costs = setting.costs_for(schedule.placement)
    if setting.vocab_parallel and not schedule.vocab_parallel:
        schedule = add_vocabulary(schedule, costs, limit)
    is_custom = custom.is_custom(name)
    if limit is None and not is_custom:
        limit = schedules.default_limit(name, pp, microbatches, setting.costs_for, setting.chunks, setting.slices)
    check_num_ops(pp, microbatches, schedule.stages // pp, setting.slices, setting.steps)
    view = TimelineView(schedule.name if is_custom else name, simulate_steps(schedule, costs, setting.steps), costs)
    if limit is not None and schedule.vocab_parallel:  # the vocabulary ops may add one to a schedule's own limit
        limit = max(limit, *peak_memory(schedule, costs))
    count = microbatches * setting.steps
    bound = schedules.lower_bound(schedule.placement, count, costs, limit, setting.slices)
    if schedule.vocab_parallel:
        bound = max(bound, view.timeline.busy)
    if setting.steps == 1 and schedule.weight_versions == 1:
        return SimulationResult(view, bound, limit)
    return SimulationResult(view, bound, limit, SteadyState(setting.steps, steady_step_time(schedule, costs)))


def compare(names: Sequence[str], setting: SimulationSettings) -> list[SimulationResult | SkippedSchedule]:
    """Simulates each named schedule. Returns the outcomes, fastest first, and then why the others cannot be built."""
    outcomes, misfits = [], []
    for name in names:
        try:
            outcomes.append(evaluate(name, setting))
        except FullpipeError as error:
            misfits.append(SkippedSchedule(name, str(error)))
    return [*sorted(outcomes, key=SimulationResult.sort_key), *misfits]
