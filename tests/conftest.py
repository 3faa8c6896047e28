import gc
import os
import random
import subprocess
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest

from tests.ranks import Ranks

CASES_ON_RANKS = 4
WIDE_CASES, WIDE_SHARE = 2, 16  # of a test's other cases: this many, or one in so many
RANK_BYTES = 2 << 30  # that the idle ranks of one pytest process may hold
# These kill processes or hold them to a deadline, so other tests must not take their cores.
ALONE = (
    "tests/generation/test_decoder.py::test_idle_ranks",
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


def commit():
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", Path(__file__).parent, "rev-parse", "--short=7", "HEAD"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return "0"


def pytest_addoption(parser):
    parser.addoption("--draw", default=commit(), help="seeds the choice of cases on ranks; by default the commit")
    parser.addoption("--every-case", action="store_true", help="leaves out no case, and no long test")


def pytest_configure(config):
    config.addinivalue_line("markers", "alone: `make test` runs it after the others, with nothing beside it")
    config.addinivalue_line("markers", "long: it takes minutes, and only `make test-every` runs it")


def pytest_report_header(config):
    return f"cases on ranks: --draw={config.getoption('draw')}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Of a test on real ranks with many cases, `make test` draws a few, and `make test-all` some more."""
    cases = defaultdict(list)
    for item in items:
        if item.nodeid.startswith(ALONE):
            item.add_marker(pytest.mark.alone)
        cases[item.path, item.originalname].append(item)
    every_case = config.getoption("every_case")
    left_out = {item for item in items if item.get_closest_marker("long") and not every_case}
    for (_, name), alike in cases.items():
        chance = random.Random(f"{config.getoption('draw')} {name}")
        on_ranks = [item for item in alike if "ranks" in item.fixturenames]
        free = [item for item in on_ranks if not any(map(item.get_closest_marker, ("sweep", "every_case")))]
        for item in chance.sample(free, max(0, len(free) - CASES_ON_RANKS)):
            item.add_marker(pytest.mark.sweep)
        wide = [item for item in alike if item.get_closest_marker("sweep")]
        if not every_case:
            left_out.update(chance.sample(wide, max(0, len(wide) - max(WIDE_CASES, len(wide) // WIDE_SHARE))))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
