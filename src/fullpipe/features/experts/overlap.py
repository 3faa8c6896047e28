"""Two ops that take turns, so that one computes while the other's tokens travel, as in DualPipe.

A backward pass cannot be suspended, so one op gets a thread of its own. Only one of the two runs at any time, and each
gives way at fixed places. Their collectives therefore come in the same order on every rank.
"""

import threading
from collections.abc import Callable

import torch

from fullpipe.launch import watchdog


class _Abandoned(BaseException):
    """Ends the one op when the other has failed."""


class _Turns:
    def __init__(self) -> None:
        self._go = threading.Event(), threading.Event()
        self._running, self.over = 0, False
        self.failure: BaseException | None = None

    def give_way(self) -> None:
        own = self.hand_over()
        self.wait(own)

    def hand_over(self) -> int:
        own, self._running = self._running, 1 - self._running
        self._go[own].clear()
        self._go[1 - own].set()
        return own

    def wait(self, own: int) -> None:
        watchdog.wait(self._go[own])
        if self.failure is not None:
            raise _Abandoned

    def run(self, own: int, op: Callable[[], object]) -> None:
        try:
            if own:
                self.wait(own)
            op()
        except BaseException as error:
            self.failure = self.failure or error
        if not self.over:
            self.over = True
            self.hand_over()


_turns: _Turns | None = None


def is_alone() -> bool:
    return _turns is None or _turns.over


def give_way() -> None:
    """Let the other op run until it gives way in its turn, or ends."""
    assert _turns is not None
    _turns.give_way()


def together(forward: Callable[[], object], backward: Callable[[], object], device: torch.device) -> None:
    """`forward` starts, on the caller's thread, where the caller's modes are."""
    global _turns
    _turns = turns = _Turns()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def aside() -> None:
        if stream is not None:
            torch.cuda.set_stream(stream)
        # On a GPU, autograd's own thread must stay free for the head, which goes backward within F.
        with torch.autograd.set_multithreading_enabled(False):
            backward()

    thread = threading.Thread(target=turns.run, args=(1, aside), name="fullpipe-backward", daemon=True)
    thread.start()
    try:
        turns.run(0, forward)
        watchdog.wait(_Ended(thread))
    finally:
        _turns = None
    if turns.failure is not None:
        raise turns.failure


class _Ended:
    def __init__(self, thread: threading.Thread) -> None:
        self.wait = thread.join
