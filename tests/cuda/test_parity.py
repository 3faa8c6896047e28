"""The parity cases of `make test-gpu`, with values. Each runs on one card, and the cases of a kind take turns."""

from itertools import cycle

import pytest

from tests.gpu import test_parity as parity
from tests.null_gpu import NullGpus, counts
from tests.null_gpu.ranks import ForkedRanks

CARDS = ("4090", "h100", "b200")


def on_cards():
    """Returns the cases in an order that starts each pool of ranks once."""
    placed = []
    for case, card in zip(parity.CASES, cycle(CARDS)):
        body, options = case.values
        size, traced = parity.size(options), body is parity.compiled
        gpus = NullGpus(card if size <= 2 else "h100", ranks=size, values=True, traced=traced)
        marks = [pytest.mark.long] if size > 4 else []
        placed.append(pytest.param(gpus, body, options, id=f"{gpus.card}-{case.id}", marks=marks))
    return sorted(placed, key=lambda case: repr(case.values[0]))


@pytest.fixture(scope="module")
def pool_of():
    """Keeps the last pool, since a rank's first step takes longer than most cases."""
    pool = ForkedRanks(NullGpus())

    def get(gpus):
        nonlocal pool
        if pool.gpus != gpus:
            pool.stop()
            pool = ForkedRanks(gpus)
        return pool

    yield get
    pool.stop()


def devices_used(body, *args, **options):
    body(*args, **options)
    return counts().devices


@pytest.mark.parametrize(("gpus", "body", "options"), on_cards())
def test_parity(pool_of, tmp_path, gpus, body, options):
    used = pool_of(gpus).run(devices_used, body, *parity.folder_for(body, tmp_path), **options)
    assert used == [1 << rank for rank in range(gpus.ranks)], "a rank used another's GPU"
