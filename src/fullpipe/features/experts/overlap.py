"""Overlaps one op's all-to-alls with another op's computation, as in DualPipe.

A backward pass cannot be suspended, so one op gets a thread of its own. Only one of the two runs at any time, and each
yields at fixed places. Their collectives therefore come in the same order on every rank.
"""

import threading
from collections.abc import Callable
from types import SimpleNamespace

import torch

from fullpipe.launch import watchdog

_FORWARD, _BACKWARD = 0, 1


class _OtherOpFailed(BaseException):
    """Ends one op of a pair when the other has failed."""


class OpPair:
    """A forward and a backward op that run in turns, on two threads. Single use."""

    def __init__(self) -> None:
        self.both_running = True  # until either op has ended
        self._may_run = threading.Event(), threading.Event()
        self._current = _FORWARD
        self._failure: BaseException | None = None

    def run(self, forward: Callable[[], object], backward: Callable[[], object], device: torch.device) -> None:
        """Runs both ops to their end. `forward` goes first, on the caller's thread and so under its torch modes."""
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def run_backward() -> None:
            self._wait_for_turn(_BACKWARD)
            if stream is not None:
                torch.cuda.set_stream(stream)
            # On a GPU, autograd's own thread must stay free for the head, which goes backward within F.
            with torch.autograd.set_multithreading_enabled(False):
                backward()

        thread = threading.Thread(target=self._run_op, args=(run_backward,), name="fullpipe-backward", daemon=True)
        thread.start()
        self._run_op(forward)
        watchdog.wait(SimpleNamespace(wait=thread.join))
        if self._failure is not None:
            raise self._failure

    def switch(self) -> None:
        """Suspends the calling op, and lets the other run until that one switches back or ends."""
        self._wait_for_turn(self._wake_other())

    def _run_op(self, op: Callable[[], object]) -> None:
        try:
            op()
        except BaseException as error:
            self._failure = self._failure or error
        if self.both_running:
            self.both_running = False
            self._wake_other()

    def _wake_other(self) -> int:
        """Gives the turn to the other op, and returns the calling op's index."""
        caller, self._current = self._current, 1 - self._current
        self._may_run[caller].clear()
        self._may_run[1 - caller].set()
        return caller

    def _wait_for_turn(self, index: int) -> None:
        watchdog.wait(self._may_run[index])
        if self._failure is not None:
            raise _OtherOpFailed
