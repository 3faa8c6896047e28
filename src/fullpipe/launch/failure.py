"""One-line messages for a rank's failure: which rank, where, why, and for lack of memory what would help."""

import os
import re
import signal
import sys
import traceback
from dataclasses import dataclass

from fullpipe.errors import FullpipeError
from fullpipe.launch.watchdog import ACTIVITY, NOTE_PREFIX, Heartbeat

EXIT_BAD_INPUT = 2

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|cannot allocate memory|not enough memory|bad_alloc", re.I)
_LOST_PEER = re.compile(r"gloo.*(closed by peer|reset by peer|read error|broken pipe|socket closed)", re.I | re.S)
_SHARD_MORE = "raise pp or tp, or use fsdp with dp above 1"
_SMALLER_STEPS = "raise microbatches, turn on recompute, lower memory_limit, or use shorter or fewer rows"
_TRAINING_ADVICE = (
    (r"optimi[sz]er", f"to hold less optimizer state on a rank, {_SHARD_MORE}, or train an adapter with lora_rank"),
    (r"tokeni[sz]|data", "use shorter records, or run fewer ranks on this machine"),
    (r"saving|export", "saving needs host memory for a copy of the state: run fewer ranks on this machine"),
    (r"load|build|resum|restor", f"to hold fewer weights on a rank, {_SHARD_MORE}"),
    (r"stage \d|_step|evaluat", f"to hold fewer activations, {_SMALLER_STEPS}"),
    ("", f"for activations, raise microbatches or turn on recompute; for weights and optimizer state, {_SHARD_MORE}"),
)
_INFERENCE_ADVICE = (
    ("load|build", "to hold fewer weights on a rank, raise pp or tp, or quantize them to nf4"),
    ("", "for a smaller KV cache, lower cache_tokens; to hold fewer weights on a rank, raise pp or tp"),
)


@dataclass(frozen=True)
class Failure:
    """The reason that a job ends, with the exit code for it."""

    message: str
    details: str = ""  # the traceback
    code: int = 1
    secondary: bool = False  # it only follows from the loss of a peer
    frozen_rank: int | None = None  # a hung rank that must be killed, since it cannot exit by itself

    def show(self, details: bool = False) -> None:
        """Prints the message to standard error, after the traceback if `details` or FULLPIPE_TRACEBACK=1 is set."""
        details = details or os.environ.get("FULLPIPE_TRACEBACK") == "1"
        hint = " (FULLPIPE_TRACEBACK=1 shows where)" if self.details and not details else ""
        erase_progress = "\r\x1b[K" if sys.stderr.isatty() else ""
        line = " ".join(self.message.splitlines())
        sys.stderr.write(f"{erase_progress}{self.details if details else ''}error: {line}{hint}\n")
        sys.stderr.flush()


class RankError(RuntimeError):
    """A rank raised, was killed or hung. The message is one line; `failure.details` has any traceback."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.message


def failure_from_exception(rank: int, error: BaseException) -> Failure:
    if isinstance(error, RankError):
        return error.failure
    if isinstance(error, KeyboardInterrupt):
        return failure_from_signal(signal.SIGINT)
    notes, text = getattr(error, "__notes__", ()), str(error).strip()
    phase = next((note.removeprefix(NOTE_PREFIX) for note in notes if note.startswith(NOTE_PREFIX)), "")
    if isinstance(error, FullpipeError):  # one from within an op is this rank's alone
        return Failure(f"rank {rank} failed in {phase}: {error}" if phase else str(error), code=EXIT_BAD_INPUT)
    cause = ": ".join(filter(None, (type(error).__name__, text.partition("\n")[0])))
    where, details = f" in {phase}" if phase else "", "".join(traceback.format_exception(error))
    names = {kind.__name__ for kind in type(error).__mro__}  # by name, since the launcher imports no torch
    if names & {"MemoryError", "OutOfMemoryError"} or (names & {"RuntimeError", "OSError"} and _NO_MEMORY.search(text)):
        advice = _memory_advice(phase, ACTIVITY.timeout.inference)
        return Failure(f"rank {rank} ran out of memory{where}; {advice}. {cause}", details)
    secondary = bool(names & {"DistNetworkError", "DistBackendError"} or _LOST_PEER.search(text))
    return Failure(f"rank {rank} failed{where}: {cause}", details, secondary=secondary)


def failure_from_exit(rank: int, heartbeat: Heartbeat, code: int | None = None) -> Failure:
    """Describes a rank that died, from its last heartbeat. Only its parent process knows the return `code`."""
    advice = _memory_advice(heartbeat.phase, heartbeat.inference)
    seen = f", last seen in {heartbeat.phase}" if heartbeat.phase else ""
    if code is None and heartbeat.finished:
        return Failure(f"rank {rank} exited while other ranks still needed it")
    if code is None:
        return Failure(f"rank {rank} was killed or crashed{seen}. If memory ran out: {advice}")
    if code >= 0:
        return Failure(f"rank {rank} exited with code {code} before it had finished{seen}")
    hint = f". That often means that memory ran out; {advice}" if -code == signal.SIGKILL else ""
    return Failure(f"rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}){seen}{hint}")


def failure_from_signal(number: int) -> Failure:
    message = "interrupted" if number == signal.SIGINT else f"stopped by {signal.Signals(number).name}"
    return Failure(message, code=128 + number)


def _memory_advice(phase: str, inference: bool) -> str:
    table = _INFERENCE_ADVICE if inference else _TRAINING_ADVICE
    return next(advice for pattern, advice in table if re.search(pattern, phase))
