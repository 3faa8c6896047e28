"""A tiny job whose rank 1 goes wrong on request: `python -m tests.launch.faults MODE FAULT FOLDER`.

MODE is "launch", as a command runs it, or "script", as a user's own script does under torchrun.
"""

import os
import signal
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from fullpipe.launch import signals
from fullpipe.launch.launcher import launch
from fullpipe.launch.watchdog import named_phase
from fullpipe.progress import importing

TIMEOUT = 3


def strike(fault, folder):
    (folder / "struck").write_text(str(time.time()))
    if fault == "raise":
        raise KeyError("lost")
    if fault == "memory":
        import torch

        torch.empty(2**60, dtype=torch.uint8)
    if fault == "exit":
        sys.exit(3)
    if fault in ("kill", "restart", "freeze"):
        os.kill(os.getpid(), signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
    time.sleep(600)


def train(fault, folder, stoppable):
    rank = int(os.environ["RANK"])
    (folder / f"pid{rank}").write_text(str(os.getpid()))
    with importing():
        import torch
        from torch import nn

        from fullpipe import Pipeline

    size = int(os.environ["WORLD_SIZE"])
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(size)))
    pipe = Pipeline(model, size, schedule="1f1b", microbatches=2, loss_fn=nn.functional.mse_loss, timeout=TIMEOUT)
    batch = (torch.ones(4, 4), torch.ones(4, 4))
    if fault == "slow" and rank == 1:
        time.sleep(TIMEOUT + 2)
    pipe.train_step(batch)
    if fault == "slow":
        time.sleep(TIMEOUT + 2)
    elif fault == "none":
        return run_until_stopped(pipe, batch, folder)
    elif rank == 1 and not (folder / "struck").exists():
        if fault == "outside":
            with named_phase("the optimizer's step"):
                strike(fault, folder)
        for weight in pipe.parameters():
            weight.register_hook(lambda _: strike(fault, folder))
    with signals.stoppable() if stoppable else nullcontext():
        pipe.train_step(batch)
    (folder / f"done{rank}").write_text("")


def run_until_stopped(pipe, batch, folder):
    with signals.stoppable():
        (folder / f"ready{pipe.rank}").write_text("")
        while not any(pipe._mesh.all_gather_object(signals.STOP.is_set())):
            pipe.train_step(batch)
            time.sleep(0.05)
        time.sleep(0.5)
    (folder / f"done{pipe.rank}").write_text(str(signals.stop_signal()))


def wait_for_stop(fault, folder):
    """Needs no process group, so it starts quickly."""
    rank = os.environ["RANK"]
    (folder / f"pid{rank}").write_text(str(os.getpid()))
    with nullcontext() if fault == "early" else signals.stoppable():
        (folder / f"ready{rank}").write_text("")
        signals.STOP.wait(600)
        (folder / f"done{rank}").write_text(str(signals.stop_signal()))
        time.sleep(600 if fault == "dawdle" else 0.3)


if __name__ == "__main__":
    import typer

    from fullpipe.cli.errors import one_line_errors
    from tests.launch import faults

    mode, fault, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    if mode == "script":
        train(fault, folder, stoppable=False)
    else:
        job = partial(faults.train, stoppable=True) if mode == "launch" else faults.wait_for_stop
        try:
            with one_line_errors():
                launch(
                    partial(job, fault, folder),
                    int(os.environ["FAULTS_RANKS"]) if mode == "launch" else 2,
                    graceful=True,
                )
        except typer.Exit as error:
            sys.exit(error.exit_code)
