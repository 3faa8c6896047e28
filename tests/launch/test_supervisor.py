"""Which failure a supervisor takes for the cause, with no process started."""

import signal
from contextlib import closing
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.launch import supervisor
from fullpipe.launch.failure import Failure, failure_from_signal
from fullpipe.launch.signals import SignalPipe


class Scripted(supervisor.Supervisor):
    """Hears one list of failures a turn."""

    def __init__(self, inbox, turns):
        super().__init__(inbox)
        self.turns, self.passed = list(turns), []

    def finished(self):
        return not self.turns

    def poll_ranks(self):
        yield from self.turns.pop(0)

    def forward_signal(self, number):
        self.passed.append(number)


def supervise(turns, numbers=()):
    with closing(SignalPipe()) as inbox, mock.patch.object(supervisor, "HEARTBEAT_SECONDS", 0):
        inbox.listen(numbers)
        for number in numbers:
            signal.raise_signal(number)
        job = Scripted(inbox, turns)
        return job.supervise(), job


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.builds(Failure, st.text("abc"), secondary=st.booleans()), max_size=3), max_size=4))
def test_the_first_cause_counts_and_a_lost_peer_only_without_one(turns):
    failures = [failure for turn in turns for failure in turn]
    assert supervise(turns)[0] == min(failures, key=lambda failure: failure.secondary, default=None)


def test_the_wait_for_a_cause_ends(monkeypatch):
    monkeypatch.setattr(supervisor, "SETTLE_SECONDS", 0)
    lost = Failure("lost", secondary=True)
    assert supervise([[lost], [Failure("too late")]])[0] == lost


@pytest.mark.parametrize("first", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT])
def test_only_a_ctrl_c_insists(first, second):
    failure, job = supervise([[]], [first, second])
    assert job.passed == [first, second]
    assert failure == (failure_from_signal(second) if second == signal.SIGINT else None)
