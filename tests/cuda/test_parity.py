"""The parity cases of `make test-gpu`, with values, shared out among three cards."""

from itertools import cycle

import pytest

from tests.gpu import test_parity as parity
from tests.null_gpu import NullGpus, counts
from tests.null_gpu.ranks import ForkedRanks

# These run by default, and take in every feature and each kind of attention. The others are marked `long`.
QUICK = {
    "4090": (
        "ranks1-train_and_save-offload-gpipe",
        "ranks1-packed-soft_cap-bfloat16-alone-zbv",
        "ranks1-packed-window-float32-slices3-zbv",
        "ranks1-shared-soft_cap-bfloat16-alone-zbv",
        "ranks1-in_four_bits-alone-1f1b",
        "ranks1-keeps_seed-alone-zbv",
        "ranks2-train_and_save-tp2-sequence_parallel-zbv",
        "ranks2-with_experts-float32-dp2-ep2-zb1p",
        "ranks2-spread_vocabulary-bfloat16-pp2-zbv",
    ),
    "h100": (
        "ranks1-packed-grouped-bfloat16-alone-zbv",
        "ranks1-packed-mla-bfloat16-alone-zbv",
        "ranks1-shared-mla-bfloat16-alone-zbv",
        "ranks1-shared_compiled-alone-zbv",
        "ranks1-with_dropout-alone-zbv",
        "ranks2-train_and_save-pp2-dualpipev",
        "ranks2-resumed-pp2-zbv",
        "ranks2-sequential-pp2-zbv",
        "ranks2-timed-pp2-zbv",
        "ranks2-spread_vocabulary-float32-pp2-zbv",
        "ranks3-in_callers_group-pp3-zbv",
        "ranks4-train_and_save-pp2-dp2-fsdp-reshard-zbv",
    ),
    "b200": (
        "ranks1-packed-sinks-bfloat16-slices3-zbv",
        "ranks1-in_bf16-offload_optimizer-zbv",
        "ranks1-with_experts-bfloat16-alone-zb1p",
        "ranks1-compiled-alone-zbv",
        "ranks2-packed-window-bfloat16-pp2-recompute-zbv",
        "ranks2-shared-window-float32-pp2-recompute-zbv",
        "ranks2-in_bf16-dp2-fsdp-zbv",
    ),
}


def on_cards():
    """Returns each case on one card, in an order that starts each pool of ranks once."""
    quick, placed = {name: card for card, names in QUICK.items() for name in names}, []
    assert quick.keys() <= {case.id for case in parity.CASES}
    for case, next_card in zip(parity.CASES, cycle(QUICK)):
        body, options = case.values
        card, marks = quick.get(case.id, next_card), [] if case.id in quick else [pytest.mark.long]
        gpus = NullGpus(
            card, ranks=parity.size(options), values=True, traced=body in (parity.compiled, parity.shared_compiled)
        )
        placed.append(pytest.param(gpus, body, options, id=f"{card}-{case.id}", marks=marks))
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
