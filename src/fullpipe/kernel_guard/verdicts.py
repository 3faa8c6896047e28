"""Each kernel's verdict, kept for the process and on disk. Of the ranks on like cards, only one runs the trial."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from fullpipe.errors import summarize_error
from fullpipe.kernel_guard import trial
from fullpipe.kernel_guard.environment import describe_device, package_versions, source_digest
from fullpipe.progress import progress
from fullpipe.settings import cache_home

_FAILURE_SECONDS = 24 * 3600  # a failure may lie in what no version tells, such as a missing header, so it expires


@dataclass(frozen=True)
class Kernel:
    """A fast path at one model's sizes, and the trial that compares it with the plain path."""

    name: str  # with its sizes and dtype, as the user reads it
    fallback: str  # what happens without it, as a clause: "attention runs on FlashAttention 2"
    # A module-level function of the device and `arguments`. It calls `assert_matches`, and may raise anything.
    trial: Callable[..., object]
    arguments: tuple[Any, ...] = field(default=(), hash=False)  # picklable, with a repr that tells them apart

    @property
    def identity(self) -> str:
        return f"{self.trial.__module__}.{self.trial.__qualname__}{self.arguments!r}"

    def failure(self, device: torch.device) -> str | None:
        """Returns why the kernel cannot be used on the device, or None if it can. For a path asked for by name."""
        return VERDICTS.get(self, device).failure

    def is_usable(self, device: torch.device) -> bool:
        """Returns whether the kernel passes on the device. If not, the run says once what it falls back to."""
        verdict = VERDICTS.get(self, device)
        if verdict.failure and (verdict.tried_here or os.environ.get("LOCAL_RANK", "0") == "0"):
            VERDICTS.warn_once(f"{self.name} failed on this GPU, so {self.fallback}: {verdict.failure}.")
        return verdict.failure is None

    def reject(self, device: torch.device, error: Exception) -> None:
        """Gives the kernel up in this process, after it raised in the run itself, and says what it falls back to."""
        VERDICTS.known[self.identity, device] = Verdict(self, summarize_error(error), tried_here=True)
        self.is_usable(device)

    def __call__(self, device: torch.device) -> None:
        self.trial(device, *self.arguments)


class Verdict(NamedTuple):
    kernel: Kernel
    failure: str | None
    tried_here: bool  # False if it was read from disk


class Verdicts:
    """The verdicts that this process has asked for, in that order."""

    def __init__(self) -> None:
        self.known: dict[tuple[str, torch.device], Verdict] = {}
        self._warnings: set[str] = set()
        self._not_before = 0.0

    def forget(self, before: float) -> None:
        """Makes every kernel be tried again, unless its verdict was stored after the Unix time `before`."""
        self.known.clear()
        self._warnings.clear()
        self._not_before = before

    def get(self, kernel: Kernel, device: torch.device) -> Verdict:
        identity = kernel.identity
        if (identity, device) not in self.known:
            key = json.dumps([identity, describe_device(device), package_versions(), source_digest()])
            path = cache_home() / "kernels" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
            with progress(f"trying {kernel.name}"):
                self.known[identity, device] = self._read_or_try(kernel, device, path)
        return self.known[identity, device]

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logging.getLogger("fullpipe").warning(message)

    def _read_or_try(self, kernel: Kernel, device: torch.device, path: Path) -> Verdict:
        with ExitStack() as stack:
            with suppress(OSError):  # without a cache, each run tries the kernel
                stack.enter_context(FileLock(path.with_suffix(".lock")))
            with suppress(OSError, ValueError, LookupError, TypeError):
                stored = json.loads(path.read_text())
                expired = stored["failure"] and stored["time"] < time.time() - _FAILURE_SECONDS
                if stored["time"] >= self._not_before and not expired:
                    return Verdict(kernel, stored["failure"], tried_here=False)
            outcome = trial.run_in_child(kernel, device)
            if not outcome.transient:
                with suppress(OSError):
                    path.write_text(
                        json.dumps({"kernel": kernel.name, "failure": outcome.failure, "time": time.time()})
                    )
            return Verdict(kernel, outcome.failure, tried_here=True)


VERDICTS = Verdicts()
