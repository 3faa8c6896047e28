"""When and how a run saves its checkpoints."""

import shutil
import socket
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from fullpipe.checkpoint.folder import find_newest_valid, prune, read_extra, step_path
from fullpipe.distributed.dtensors import local_tensor
from fullpipe.distributed.mesh import Mesh
from fullpipe.pipeline import Pipeline
from fullpipe.profiling.machine import free_host_memory
from fullpipe.progress import progress
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.folder import RunFolder

_SHARE_OF_FREE_MEMORY = 0.8
_MAX_SECONDS_UNCHECKED = 60.0


@dataclass
class CheckpointSaver:
    """Writes a run's checkpoints in the background, one at a time, and prunes old ones.

    Weights can be finite and yet ruined, so a checkpoint is *confirmed* only once a finite step has followed it. Older
    checkpoints are kept until then.
    """

    pipe: Pipeline
    mesh: Mesh
    scheduler: LRScheduler
    options: TrainOptions
    console: Console
    unconfirmed: Path | None  # the newest checkpoint, until a finite step has followed it
    best: dict[str, Any] | None  # as stored in the newest finished checkpoint
    step: int = 0  # of the last checkpoint that this launch started, or 0

    def __post_init__(self) -> None:
        self._folder, self._pruner = RunFolder(self.options.out), ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._pruning: Future[None] | None = None
        self._pending_best, self._needs_pruning = self.best, False

    def start(self, step: int, extra: dict[str, Any]) -> None:
        """Waits for the previous save, and starts a checkpoint of `step`. Collective."""
        self.wait()
        path = step_path(self._folder.checkpoints, step)
        optimizer, background = self.scheduler.optimizer, self._copy_fits_in_host_memory()
        with progress("saving a checkpoint"):  # any checkpoint that this overwrites was found broken on resuming
            self._pending = self.pipe.save_checkpoint(
                path, optimizer, scheduler=self.scheduler, extra=extra, background=background, overwrite=True
            )
        self.step, self.unconfirmed = step, path
        self._pending_best = extra["best"]

    def _copy_fits_in_host_memory(self) -> bool:
        """Returns whether every host has memory for the copy of the state that a background save needs. Collective."""
        tensors = [shard.tensor for shard in self.pipe.local_shards(saved=True).values()]
        for state in self.scheduler.optimizer.state.values():
            tensors += [local_tensor(value) for value in state.values() if isinstance(value, Tensor)]
        size = sum(tensor.nbytes for tensor in tensors)
        ranks = self.mesh.all_gather_object((socket.gethostname(), size, free_host_memory()))
        copies = Counter[str]()
        for host, copied, _ in ranks:
            copies[host] += copied
        return all(copies[host] <= _SHARE_OF_FREE_MEMORY * free for host, _, free in ranks)

    @property
    def is_saving(self) -> bool:
        return self._pending is not None

    def confirm(self) -> None:
        self.unconfirmed = None

    def roll_back(self) -> tuple[Path | None, Path | None]:
        """Renames an unconfirmed checkpoint to diverged-*. Returns the last good one, and the renamed one."""
        good, _ = find_newest_valid(self._folder.checkpoints, without=self.unconfirmed)
        if self.unconfirmed is None or (good is None and not self.step):  # the one that was resumed is all there is
            return good, None
        diverged = self.unconfirmed.with_name(f"diverged-{self.unconfirmed.name}")
        with self._folder.writing():
            shutil.rmtree(diverged, ignore_errors=True)
            extra = read_extra(good) if good else {}
            self._folder.record_checkpoint(extra.get("step"), extra.get("best"))
            return good, self.unconfirmed.rename(diverged)

    def poll(self) -> None:
        """Records a save that has finished and prunes if that is safe, without waiting for any other rank."""
        if self._pending is not None and self._pending.done():
            self._finish_pending()
        self._prune_if_safe()

    def wait(self) -> None:
        """Waits until saving and pruning have finished, and raises their failures on all ranks. Collective."""
        with self.mesh.sync_errors():
            self._finish_pending()
            self._prune_if_safe()
            pruning, self._pruning = self._pruning, None
            if pruning is not None:
                pruning.result()

    def _finish_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        pending.result()
        self.console.print(f"saved {step_path(self._folder.checkpoints, self.step)}")
        self._needs_pruning, self.best = True, self._pending_best
        if self.mesh.rank == 0:
            self._folder.record_checkpoint(self.step, self.best)

    def _prune_if_safe(self) -> None:
        if self._needs_pruning and self.unconfirmed is None and self._pending is None:
            self._needs_pruning = False
            self.prune()

    def prune(self) -> None:
        """Starts removing old checkpoints. It uses a thread, since it first verifies those that stay."""
        if self.mesh.rank == 0:
            spared = step_path(self._folder.checkpoints, self.best["step"]) if self.best else None
            self._pruning = self._pruner.submit(prune, self._folder.checkpoints, self.options.keep, spared)


class SaveInterval:
    """A timer for --save-minutes that falls due on all ranks at the same step.

    The ranks' clocks differ, so they all-gather rank 0's. They do so rarely, since that is a barrier.
    """

    def __init__(self, minutes: float, mesh: Mesh, step: int) -> None:
        self._seconds, self._mesh = 60 * minutes, mesh
        self.restart(step)

    def restart(self, step: int) -> None:
        self._since, self._first_step = time.monotonic(), step
        self._next_check = step + 1

    def is_due(self, step: int, saving: bool) -> bool:
        """Returns whether to save now. It never is while `saving`, as waiting would stall the run. Collective."""
        if not self._seconds or step < self._next_check:
            return False
        elapsed, saving = self._mesh.all_gather_object((time.monotonic() - self._since, saving))[0]
        unchecked = min((self._seconds - elapsed) / 2, _MAX_SECONDS_UNCHECKED)
        self._next_check = step + max(1, int(unchecked / elapsed * (step - self._first_step)))
        return elapsed >= self._seconds and not saving
