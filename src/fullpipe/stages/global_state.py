"""Guards the two parts of torch's state that a step changes for the whole process: the RNG, and cuDNN's attention.

Stages reseed the device's generator for each block, so that dropout repeats in recomputation and on any layout. Steps
that overlap on two threads would spoil each other's seeds, and a lock around each would deadlock if two ranks took it
in different orders. So while steps overlap nothing is reseeded, and they fail if anything draws from the generator.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.backends import cuda

from fullpipe.errors import FullpipeError
from fullpipe.models.randomness import generator_of, reseed


@dataclass
class _RunningSteps:
    """The steps that are running on one device, each under a key of its own."""

    threads: dict[object, int] = field(default_factory=dict)
    overlapped: dict[object, Tensor] = field(default_factory=dict)  # the RNG state when another thread's step began
    restore: ExitStack = field(default_factory=ExitStack)  # the first step opens it, and the last one closes it


_lock = threading.RLock()
_running: dict[torch.device, _RunningSteps] = {}


def seed_dropout(device: torch.device, seed: int, segment: int) -> None:
    """Seeds the device's generator for one part of the model, unless steps on several threads are sharing it."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # which forbids it, and has no dropout
        return
    with _lock:
        if device not in _running or not _running[device].overlapped:
            reseed(device, seed, segment)


@contextmanager
def borrow_global_state(device: torch.device, needs_seeds: bool = True) -> Iterator[None]:
    """Encloses a step: turns cuDNN's attention off, and afterwards restores that and the caller's RNG state.

    With `needs_seeds`, it raises FullpipeError if random numbers were drawn while a step on another thread overlapped.
    """
    generator = generator_of(device)
    step, restore_nested = object(), ExitStack()
    with _lock:
        steps = _running.setdefault(device, _RunningSteps())
        if set(steps.threads.values()) <= {threading.get_ident()}:
            restore = restore_nested if steps.threads else steps.restore
            restore.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
            restore.enter_context(without_cudnn())
        else:
            steps.overlapped = dict.fromkeys([step, *steps.threads], generator.get_state()) | steps.overlapped
        steps.threads[step] = threading.get_ident()
    try:
        yield
    finally:
        with _lock:
            del steps.threads[step]
            has_drawn = step in steps.overlapped and not steps.overlapped.pop(step).equal(generator.get_state())
            restore_nested.close()
            if not steps.threads:
                steps.restore.close()
    if has_drawn and needs_seeds:
        raise FullpipeError(
            f"two threads ran pipelines on {device} at once while dropout or other code drew from torch's one random "
            "generator, so this step's results are not valid; run them one after the other, or in separate processes."
        )


@contextmanager
def exclude_other_threads() -> Iterator[None]:
    """Keeps other threads from starting a step within a `with` block. Raises FullpipeError if one is running a step."""
    with _lock:
        if any(thread != threading.get_ident() for steps in _running.values() for thread in steps.threads.values()):
            raise FullpipeError("another thread is running a pipeline")
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Disables cuDNN's attention for a `with` block, unless the caller has disabled the math kernel, its fallback.

    torch prefers it on H100 and B200, but it builds a plan for each new shape, in about half a second, and has
    corrupted decoding (pytorch/pytorch#193893).
    """
    before = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(before and not cuda.math_sdp_enabled())
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(before)
