"""Who is blamed for a hang, and what a message advises, with no process started."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fullpipe.errors import FullpipeError
from fullpipe.launch.failure import RankError, failure_from_exception, failure_from_exit
from fullpipe.launch.supervisor import SILENCE_SECONDS, HangDetector
from fullpipe.launch.watchdog import ACTIVITY, Heartbeat, HeartbeatSampler, Timeout, named_phase, set_timeout

WAITING = Heartbeat(stalled_seconds=9, limit=5, timeout_applies=True, waiting=True, phase="train_step")


def verdict(statuses):
    detector = HangDetector()
    detector.observe(dict(enumerate(statuses)), 0)
    return detector.find_hang()


@given(st.integers(0, 5), st.integers(1, 5), st.booleans())
def test_the_rank_that_waits_for_nobody_is_blamed(before, after, in_a_call):
    stuck = replace(WAITING, waiting=False, timeout_applies=in_a_call)
    assert verdict([WAITING] * before + [stuck] + [WAITING] * after).message.startswith(f"rank {before} hangs")


def test_no_hang_while_one_rank_moves_or_all_are_idle():
    assert verdict([WAITING, replace(WAITING, stalled_seconds=4)]) is None
    assert verdict([Heartbeat(stalled_seconds=1e6, limit=5)] * 2) is None


def test_a_deadlock_and_an_early_finish_are_told_apart():
    assert "wait for each other" in verdict([WAITING] * 2).message
    assert verdict([WAITING, Heartbeat(stalled_seconds=9, finished=True)]).message.startswith("rank 1 finished")


def test_a_silent_rank_is_blamed_though_it_was_last_seen_waiting():
    detector = HangDetector()
    detector.observe({0: WAITING, 1: replace(WAITING, stalled_seconds=0)}, 0)
    assert detector.find_hang() is None
    detector.observe({0: replace(WAITING, count=1)}, SILENCE_SECONDS)
    assert detector.find_hang().frozen_rank == 1


@pytest.mark.parametrize(
    "run_out",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytearray(2**60),
        lambda: (_ for _ in ()).throw(torch.OutOfMemoryError("Tried to allocate 2.00 GiB")),
    ],
)
@pytest.mark.parametrize(
    ("place", "advice"),
    [
        ("loading the model", "fewer weights"),
        ("B(stage 1, micro-batch 0)", "raise microbatches"),
        ("the optimizer's step", "less optimizer state"),
    ],
)
def test_memory_advice_suits_the_place(monkeypatch, run_out, place, advice):
    monkeypatch.setattr(ACTIVITY, "timeout", Timeout())  # the latest pipeline may have been one for inference
    with pytest.raises((RuntimeError, MemoryError)) as caught, named_phase("training"), named_phase(place):
        run_out()
    message = failure_from_exception(2, caught.value).message
    assert message.startswith(f"rank 2 ran out of memory in {place}; ")
    assert advice in message
    assert advice in failure_from_exit(2, Heartbeat(phase=place), -9).message


def test_a_rank_that_does_not_train_gets_advice_on_its_kv_cache(monkeypatch):
    monkeypatch.setattr(ACTIVITY, "timeout", Timeout(inference=True))
    killed = failure_from_exit(1, HeartbeatSampler().sample(), -9)
    for failure in (killed, failure_from_exception(1, MemoryError())):
        assert "lower cache_tokens" in failure.message and "optimizer" not in failure.message


def test_a_rank_error_survives_pickling():
    assert (
        str(pickle.loads(pickle.dumps(RankError(failure_from_exception(1, KeyError("x"))))))
        == "rank 1 failed: KeyError: 'x'"
    )


@pytest.mark.parametrize("timeout", [0, -1, math.nan, math.inf, "5", True])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(FullpipeError, match=f"timeout={timeout!r} must be"):
        set_timeout(timeout)
