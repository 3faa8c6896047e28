"""Runs a kernel's trial in a child process.

An illegal memory access spoils a process's CUDA context for good, and some kernels and compilers exit or abort on an
error. A rank would not survive either.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fullpipe.errors import summarize_error

TIME_LIMIT = 600  # seconds, for a kernel that hangs; well under what the watchdog allows a starting rank
# The driver, cuBLAS, cuDNN, the compiler and the host's allocator raise no `OutOfMemoryError`.
_NO_MEMORY = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "can't allocate memory")
_CHILD = f"import sys; from {__name__} import _serve; _serve(sys.argv[1])"


class Outcome(NamedTuple):
    failure: str | None  # None if the kernel passed
    transient: bool = False  # whether the failure says nothing about the kernel, so that it is not stored


Trial = Callable[[torch.device], Any]


def run_in_child(trial: Trial, device: torch.device) -> Outcome:
    """Runs the trial in a new process, or in this one if no other can load the trial or open the device."""
    with tempfile.TemporaryDirectory(prefix="fullpipe-trial-") as name:
        folder = Path(name)
        try:
            (folder / "trial").write_bytes(pickle.dumps((trial, device)))
            child = subprocess.run(
                [sys.executable, "-c", _CHILD, name],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TIME_LIMIT,
            )
        except subprocess.TimeoutExpired:
            return Outcome(f"its trial did not end in {TIME_LIMIT} s")
        except (OSError, pickle.PicklingError, AttributeError, TypeError):  # pickle raises the last two as well
            return run_here(trial, device)
        if (folder / "outcome").exists():
            outcome: Outcome = pickle.loads((folder / "outcome").read_bytes())
            return outcome
        if not (folder / "started").exists():  # a GPU in exclusive mode takes one process
            return run_here(trial, device)
    code, last_words = child.returncode, child.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
    end = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
    from_outside = -code in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
    return Outcome(f"its trial {end}{last_words and ': '}{last_words}", from_outside)


def run_here(trial: Trial, device: torch.device) -> Outcome:
    """Runs the trial in this process, apart from the caller's RNG state, default device, grad and autocast modes."""
    on_gpu = device.type == "cuda"
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[device] if on_gpu else []),
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            torch.default_generator.manual_seed(0)
            if on_gpu:
                torch.cuda.default_generators[device.index or 0].manual_seed(0)
            trial(device)
            if on_gpu:
                torch.cuda.synchronize(device)  # an error on the device shows only now
    except Exception as error:  # a kernel or its compiler may raise anything
        lacks_memory = any(words in str(error) for words in _NO_MEMORY)
        return Outcome(summarize_error(error), lacks_memory or isinstance(error, torch.OutOfMemoryError | OSError))
    return Outcome(None)


def _serve(name: str) -> None:
    folder = Path(name)
    trial, device = pickle.loads((folder / "trial").read_bytes())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.zeros((), device=device)
    (folder / "started").touch()
    (folder / "outcome").write_bytes(pickle.dumps(run_here(trial, device)))
