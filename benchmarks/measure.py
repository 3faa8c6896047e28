"""Check every entrant's gradients, drop the peers that are clearly slower, and time the rest in turn."""

import gc
import itertools
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import mean

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.entrants import ALONE, OURS, Builder, Entrant
from benchmarks.goals import Goal
from benchmarks.matmul import same_matmul
from benchmarks.timing import alternate, gather, join, rank_seconds
from benchmarks.workloads import Workload

TOLERANCE = 1e-4
CLEARLY_SLOWER = 1.15
TRIALS = 2


@dataclass
class Measurement:
    gradient_error: float
    trial: float  # the fastest of its first few steps
    note: str
    seconds: list[float] = field(default_factory=list)  # one a round, or none if it was dropped


def measure(
    workload: Workload, builders: Mapping[str, Builder], goals: Sequence[Goal] | None, rounds: int, as_installed: bool
) -> tuple[dict[str, Measurement], int]:
    """Runs on every rank. Also returns the sum of the ranks' peak resident bytes. Without goals, none is dropped.

    Entrants are built one by one and dropped at once, since all of them together would not fit in memory.
    """
    device = join(workload.ranks)
    expected = _plain_gradients(workload, device)
    results, timers = {}, {}
    for name, build in builders.items():
        entrant = build(workload, device)
        if not (as_installed or name.startswith(OURS)):
            entrant = replace(entrant, step=same_matmul()(entrant.step))
        results[name], timers[name] = _try_out(name, entrant, workload, expected)
        del entrant
        _say(f"{name}: {1000 * results[name].trial:.0f} ms in its trial")
        if goals is not None:
            timers = {kept: timers[kept] for kept in _contenders(list(timers), results, goals, workload.finalists)}
        gc.collect()
    del expected
    _say(f"timing {rounds} rounds of: {'; '.join(timers)}")
    for name, seconds in alternate(timers, rounds).items():
        results[name].seconds = seconds
    unit = 1 if sys.platform == "darwin" else 1024
    return results, sum(gather(unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


def _plain_gradients(workload: Workload, device: torch.device) -> dict[str, Tensor]:
    model, tokens = workload.model().to(device), workload.tokens(0).to(device)
    model(tokens, labels=tokens).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def _try_out(
    name: str, entrant: Entrant, workload: Workload, expected: dict[str, Tensor]
) -> tuple[Measurement, Callable[[], float]]:
    error = _check_gradients(name, entrant, workload.tokens(0), expected)
    batches = map(workload.tokens, itertools.count(1))
    combine = mean if name.startswith(ALONE) else max  # a process that trains alone waits for nobody

    def timer() -> float:
        tokens = next(batches)
        return combine(rank_seconds(lambda: entrant.step(tokens)))

    return Measurement(error, min(timer() for _ in range(TRIALS)), entrant.note), timer


def _contenders(names: list[str], results: dict[str, Measurement], goals: Sequence[Goal], most: int) -> list[str]:
    kept = {OURS}
    for goal in goals:
        ranked = sorted(goal.peers(names), key=lambda name: results[name].trial)[:most]
        kept.update(name for name in ranked if results[name].trial <= CLEARLY_SLOWER * results[ranked[0]].trial)
    return [name for name in names if name in kept]


def _check_gradients(name: str, entrant: Entrant, tokens: Tensor, expected: dict[str, Tensor]) -> float:
    """The largest relative error of a gradient that the optimizer sees."""
    own = {}

    def compare(*_: object) -> None:
        grads = {key: torch.zeros_like(w) if w.grad is None else w.grad for key, w in entrant.parameters.items()}
        own.update(relative_errors(entrant.whole(grads), expected))

    with entrant.optimizer.register_step_pre_hook(compare):
        entrant.step(tokens)
    return check_errors(name, own, expected)


def relative_errors(gradients: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    return {
        key: float(((gradient - expected[key]).norm() / expected[key].norm()).nan_to_num(torch.inf))
        for key, gradient in gradients.items()
    }


def check_errors(name: str, own: Mapping[str, float], expected: Mapping[str, Tensor]) -> float:
    """The largest of all ranks' errors, if within the tolerance. A gradient that no rank has counts as infinite."""
    ranks = gather(own)
    errors = {key: max((rank[key] for rank in ranks if key in rank), default=torch.inf) for key in expected}
    worst = max(errors, key=errors.get)
    if errors[worst] > TOLERANCE:
        raise AssertionError(f"{name}: the gradient of {worst} is {errors[worst]:.1e} off the unsplit model's")
    return errors[worst]


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(f"  {text}", file=sys.stderr, flush=True)
