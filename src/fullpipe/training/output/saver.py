"""A run's checkpoints: one is written at a time, in the background, and old ones go only once it is good.

Weights can be finite and yet ruined, so a checkpoint is good only once a finite step has followed from it.
"""

import shutil
import socket
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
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
from fullpipe.progress import progress as showing
from fullpipe.training.output.folder import RunFolder
from fullpipe.training.state import TrainState

_SHARE_OF_FREE_MEMORY = 0.8


class CheckpointSaver:
    def __init__(
        self,
        pipe: Pipeline,
        mesh: Mesh,
        scheduler: LRScheduler,
        folder: RunFolder,
        keep: int,
        console: Console,
        progress: TrainState,
    ) -> None:
        self._pipe, self._mesh, self._scheduler = pipe, mesh, scheduler
        self._folder, self._keep, self._console = folder, keep, console
        self._pending: Future[Any] | None = None
        self._pruner = ThreadPoolExecutor(1)
        self._pruning: Future[None] | None = None
        self.step: int | None = None  # of the last checkpoint that was begun
        self.unconfirmed = progress.checkpoint  # the newest checkpoint, until a step vouches for it
        self._unpruned = False
        self._best = self._coming_best = progress.best  # as the newest whole checkpoint knows it, and the pending one

    def start(self, step: int, extra: dict[str, Any]) -> None:
        self.wait()
        path = step_path(self._folder.checkpoints, step)
        # A checkpoint of this step that is there already was passed over as broken.
        optimizer, background = self._scheduler.optimizer, self._copy_fits_in_host_memory()
        with showing("saving a checkpoint"):
            self._pending = self._pipe.save_checkpoint(
                path, optimizer, scheduler=self._scheduler, extra=extra, background=background, overwrite=True
            )
        self.step, self.unconfirmed, self._coming_best = step, path, extra["best"]

    def _copy_fits_in_host_memory(self) -> bool:
        """Collective. A save in the background works on a copy of the state, which must not exhaust a host's memory."""
        optimizer = self._scheduler.optimizer
        tensors = [piece.tensor for piece in self._pipe._state_shard.shards_to_save().values()]
        tensors += [
            local_tensor(v) for state in optimizer.state.values() for v in state.values() if isinstance(v, Tensor)
        ]
        ranks = self._mesh.all_gather_object(
            (socket.gethostname(), sum(tensor.nbytes for tensor in tensors), free_host_memory())
        )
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
        """The last good checkpoint, and where a doubtful one that would have been taken for it has been put."""
        good, _ = find_newest_valid(self._folder.checkpoints, without=self.unconfirmed)
        if self.unconfirmed is None or (good is None and self.step is None):  # the one that was resumed is all there is
            return good, None
        aside = self.unconfirmed.with_name(f"diverged-{self.unconfirmed.name}")
        with self._folder.writing():
            shutil.rmtree(aside, ignore_errors=True)
            extra = read_extra(good) if good else {}
            self._folder.record_checkpoint(extra.get("step"), extra.get("best"))
            return good, self.unconfirmed.rename(aside)

    def poll(self) -> None:
        """Waits for no other rank, so it may be called at every step."""
        if self._pending is not None and self._pending.done():
            self._finish_pending()
        self._prune_if_safe()

    def wait(self) -> None:
        with self._mesh.sync_errors():
            self._finish_pending()
            self._prune_if_safe()
            pruning, self._pruning = self._pruning, None
            if pruning is not None:
                pruning.result()

    def _finish_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None or self.step is None:
            return
        pending.result()
        self._console.print(f"saved {step_path(self._folder.checkpoints, self.step)}")
        self._unpruned, self._best = True, self._coming_best
        if self._mesh.rank == 0:
            self._folder.record_checkpoint(self.step, self._best)

    def _prune_if_safe(self) -> None:
        if self._unpruned and self.unconfirmed is None and self._pending is None:
            self._unpruned = False
            self.prune()

    def prune(self) -> None:
        """In a thread, since it reads the checkpoints that stay before it removes any."""
        if self._mesh.rank == 0:
            spared = step_path(self._folder.checkpoints, self._best["step"]) if self._best else None
            self._pruning = self._pruner.submit(prune, self._folder.checkpoints, self._keep, spared)
