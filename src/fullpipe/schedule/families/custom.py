"""The resolving of whatever a user gives as a schedule: a name, a CSV file, a function, or `file.py:function`."""

import os
import runpy
import traceback
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from fullpipe.errors import FullpipeError, check_count
from fullpipe.schedule import Costs, Kind, Op, Schedule, peak_memory, simulate
from fullpipe.schedule.families import MAX_OPS, CostFunction, build, csv

# From pp and the number of micro-batches to each rank's (kind, stage, micro-batch) in order.
ScheduleFunction = Callable[[int, int], Iterable[Iterable[tuple[str, int, int]]]]
ScheduleLike = str | os.PathLike[str] | ScheduleFunction | Schedule

DEFAULT_MICROBATCHES = 8


def is_custom(schedule: ScheduleLike) -> bool:
    """Returns whether the schedule is the user's own file, function or object, and not a built-in name."""
    return not isinstance(schedule, str) or "." in schedule or os.sep in schedule


def normalize_name(schedule: Any) -> Any:
    """Strips and lower-cases a built-in schedule's name, and returns any other schedule unchanged."""
    return schedule if is_custom(schedule) else schedule.strip().lower()


def has_fixed_size(schedule: ScheduleLike) -> bool:
    """Returns whether the schedule is a CSV file or an object, and so sets its own ranks and micro-batches."""
    if isinstance(schedule, str | os.PathLike):
        return is_custom(schedule) and _function_reference(os.fspath(schedule)) is None
    return isinstance(schedule, Schedule)


def resolve_schedule(
    schedule: ScheduleLike,
    pp: int | None,
    microbatches: int | None,
    chunks: int | None = None,
    price: CostFunction | None = None,
    memory_limit: float | None = None,
    slices: int | None = None,
) -> Schedule:
    """Builds or loads a schedule, and checks it against the sizes and the memory limit that are given.

    A CSV file or `Schedule` has its own `pp` and `microbatches`, so those may be None. A user's ops count slices, as a
    `Schedule`'s do, but only a `Schedule` knows how many slices make a micro-batch.
    """
    count = 1 if slices is None else slices
    check_count("slices", count)
    if isinstance(schedule, Schedule):
        result = _assemble(schedule.orders, schedule.name, schedule.slices)
    elif isinstance(schedule, str | os.PathLike) and has_fixed_size(schedule):
        result = _assemble(csv.read_orders(Path(schedule)), Path(schedule).name, count)
    else:
        microbatches = DEFAULT_MICROBATCHES if microbatches is None else microbatches
        if pp is None:
            raise FullpipeError(f"the schedule {schedule} needs a number of ranks; give pp.")
        if isinstance(schedule, str) and not is_custom(schedule):
            return build(schedule, pp, microbatches, chunks, price, memory_limit, count)
        result = _call_schedule_function(schedule, pp, microbatches, count)
    for name, asked in {"slices": slices, "pp": pp, "microbatches": microbatches, "chunks": chunks}.items():
        if asked not in (None, found := getattr(result, name)):
            raise FullpipeError(f"{name}={asked} does not fit the schedule {result.name}; use {name}={found}.")
    costs = (price and price(result.placement)) or Costs.uniform(result.placement, slices=result.slices)
    if memory_limit is not None and not (peak := max(peak_memory(result, costs))) <= memory_limit:
        raise FullpipeError(
            f"the schedule {result.name} holds {peak:g} micro-batches, over the memory limit of {memory_limit:g}; "
            "raise the limit, or run backward passes sooner."
        )
    return result


def _function_reference(text: str) -> tuple[Path, str] | None:
    """Splits `file.py:function` into a path and a name, by default "schedule". Returns None for other text."""
    file, _, function = text.rpartition(":") if ".py:" in text.lower() else (text, "", "schedule")
    return (Path(file), function) if file.lower().endswith(".py") else None


def _call_schedule_function(function: Any, pp: int, microbatches: int, slices: int) -> Schedule:
    """Calls a user's schedule function, given as a callable or as `file.py:function`, and checks its result."""
    whole = type(pp) is type(microbatches) is int and pp > 0 and microbatches > 0
    if not (whole and 2 * pp * microbatches * slices <= MAX_OPS):
        raise FullpipeError(
            f"pp={pp} with microbatches={microbatches} is not possible; "
            f"use whole numbers from 1 up that give at most {MAX_OPS:,} ops."
        )
    reference = _function_reference(os.fspath(function)) if isinstance(function, str | os.PathLike) else None
    name = reference[1] if reference else getattr(function, "__name__", "custom")
    if reference is None and not callable(function):
        raise FullpipeError(f"schedule={function!r} is no name, file or function.")
    if reference and not reference[0].is_file():
        raise FullpipeError(f"the file {reference[0]} does not exist; give a schedule as file.py:function.")
    try:
        function = runpy.run_path(str(reference[0])).get(name) if reference else function
        if reference and not callable(function):
            raise FullpipeError(f"{reference[0]} has no function {name!r}; give a schedule as file.py:function.")
        orders = function(pp, microbatches * slices)
        if not isinstance(orders, Iterable):
            raise FullpipeError(f"the schedule {name} returned {orders!r}; return a list of ops for each rank.")
        return _assemble(orders, name, slices)
    except FullpipeError:
        raise
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        is_users = "runpy" not in where.filename and where.filename != __file__
        place = f" at {where.filename}, line {where.lineno}" if is_users else ""
        raise FullpipeError(f"the schedule {name} failed{place}: {type(error).__name__}: {error}") from error


def _assemble(orders: Iterable[Iterable[Any]], name: str, slices: int) -> Schedule:
    """Builds a checked `Schedule` from each rank's ops, and places each stage on the rank that runs it."""
    ranks: list[tuple[Op, ...]] = []
    room = MAX_OPS
    try:
        for rank, order in enumerate(orders):
            ranks.append(tuple(_parse_op(item, rank) for item in islice(order, room + 1)))
            room -= len(ranks[rank])
            if room < 0:
                raise FullpipeError(f"it has more than {MAX_OPS:,} ops, the limit.")
            if not ranks[rank]:
                raise FullpipeError(f"rank {rank} has no ops; give every rank a stage.")
        first_rank = {op.stage: rank for rank in reversed(range(len(ranks))) for op in ranks[rank]}
        if absent := [stage for stage in range(len(first_rank) or 1) if stage not in first_rank]:
            raise FullpipeError(f"no rank runs stage {absent[0]}; number the stages from 0, without gaps.")
        schedule = Schedule(tuple(first_rank[stage] for stage in sorted(first_rank)), tuple(ranks), name, slices)
        if schedule.kinds == {Kind.F}:
            raise FullpipeError("it has no backward pass; follow each F with BW, or with B and then W.")
        simulate(schedule, Costs.uniform(schedule.placement))  # names a faulty op, or a cycle
    except FullpipeError as error:
        raise FullpipeError(f"schedule {name}: {error}") from None
    return schedule


def _parse_op(item: Any, rank: int) -> Op:
    match item:
        case (str(kind), int(stage), int(microbatch)) if kind in Kind.__members__ and min(stage, microbatch) >= 0:
            return Op(Kind(kind), stage, microbatch)
    raise FullpipeError(
        f"rank {rank} has {item!r}, which is no op; use (kind, stage, micro-batch), "
        "with kind 'F', 'B', 'W' or 'BW' and numbers from 0."
    )
