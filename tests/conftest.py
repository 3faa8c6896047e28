import gc
import os
import re
import zlib
from collections import defaultdict

import pytest

from tests.ranks import Ranks

collect_ignore = ["cuda"]  # `make test-cuda` names it, and has the venv that it needs

WIDE_SHARE = 24  # `make test-all` runs at least one case in so many
RANK_BYTES = 3 << 30  # that the idle ranks of one pytest process may hold
# The slow tests among these kill processes or hold them to a deadline, so `make test-all` runs them alone.
ALONE = (
    "tests/generation/test_engine_core.py::test_idle_ranks",
    "tests/launch/",
    "tests/serving/http/test_server.py",
    "tests/training/output/test_folder.py::test_the_lock",
    "tests/training/test_interruptions.py",
)

gc.set_threshold(20_000)  # each full collection walks all of torch's objects
os.environ.setdefault("OMP_NUM_THREADS", "1")  # on tiny models, more threads only spin
# Or each process that compiles would start a Python with torch for each instruction set, and a pool of workers.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Each xdist worker and its ranks get cores of their own, since waking a rank on another core costs more than its work.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(
        0, cores[int(worker.removeprefix("gw")) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])] or cores
    )

POOLS = {}


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n).run(function, *args)` runs a function on n real ranks."""
    yield lambda size: POOLS.setdefault(size, Ranks(size))
    for pool in POOLS.values():
        pool.stop()


def pytest_runtest_teardown():
    """A rank keeps what its allocator once took and each module that it imported, which would fill the machine."""
    sizes = {pool: pool.memory() for pool in POOLS.values()}
    while sum(sizes.values()) > RANK_BYTES:
        (largest := max(sizes, key=sizes.get)).stop()
        del sizes[largest]


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="leaves out no case, and no long test")


def pytest_configure(config):
    config.addinivalue_line("markers", "alone: `make test-all` runs it after the others, with nothing beside it")
    config.addinivalue_line("markers", "long: it takes minutes, and only `make test-every` runs it")


def most_varied(cases, count):
    """Picks `count` cases of one test, each with the most parameter values that those before it lack.

    Ties are broken by a hash of the case's name, so the choice is spread over the list and is the same in every run.
    """
    if len(cases) <= count:
        return cases
    ordered = sorted(cases, key=lambda case: zlib.crc32(case.name.encode()))
    values = {case: {(name, label(value)) for name, value in case.callspec.params.items()} for case in ordered}
    chosen, seen = [], set()
    for _ in range(count):
        chosen.append(max(values, key=lambda case: len(values[case] - seen)))
        seen |= values.pop(chosen[-1])
    return chosen


def label(value):
    """An object's address differs from one process to the next, so it is left out."""
    return re.sub(r"0x[0-9a-f]+", "", repr(value))


def sort_into_tiers(cases):
    """Marks as `sweep` the cases of one test that `make test` leaves out. Returns those that `make test-all` does."""
    wide = [case for case in cases if pytest.mark.sweep.mark in getattr(getattr(case, "callspec", None), "marks", ())]
    plain = [case for case in cases if case not in wide]
    marks = {mark.name for case in plain[:1] for mark in case.iter_markers()}
    on_ranks = any("ranks" in case.fixturenames for case in plain)
    if "always" in marks or not (on_ranks or "sweep" in marks):
        return unsampled(wide)
    quick = [] if "sweep" in marks else most_varied(plain, 1)
    rest = [case for case in plain if case not in quick]
    for case in rest:
        case.add_marker(pytest.mark.sweep)
    return unsampled(wide) | (set() if "every_case" in marks else unsampled(rest))


def unsampled(cases):
    """Returns the cases that remain after a sample of one, or of one in `WIDE_SHARE`."""
    return set(cases) - set(most_varied(cases, max(1, len(cases) // WIDE_SHARE)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    left_out, tests = {item for item in items if item.get_closest_marker("long")}, defaultdict(list)
    for item in items:
        if item not in left_out:
            tests[item.path, item.originalname].append(item)
    for cases in tests.values():
        left_out |= sort_into_tiers(cases)
    for item in items:
        if item.nodeid.startswith(ALONE):
            item.add_marker(pytest.mark.alone)
    if config.getoption("every_case"):
        return
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
