"""Decide when a checkpoint is due by the clock, on all ranks at the same step."""

import time

from fullpipe.distributed.mesh import Mesh

_MOST_SECONDS_UNCHECKED = 60.0


class SaveInterval:
    """The ranks' clocks differ, so they all-gather rank 0's. They do so rarely, since that is a barrier."""

    def __init__(self, minutes: float, mesh: Mesh, step: int) -> None:
        self._seconds, self._mesh = 60 * minutes, mesh
        self.restart(step)

    def restart(self, step: int) -> None:
        """Count from now, as a checkpoint of `step` has been begun."""
        self._since, self._first_step, self._next_check = time.monotonic(), step, step + 1

    def is_due(self, step: int, saving: bool) -> bool:
        """Collective. While a checkpoint is still being written, the next is not due: waiting would stall the run."""
        if not self._seconds or step < self._next_check:
            return False
        elapsed, saving = self._mesh.all_gather_object((time.monotonic() - self._since, saving))[0]
        unchecked = min((self._seconds - elapsed) / 2, _MOST_SECONDS_UNCHECKED)
        self._next_check = step + max(1, int(unchecked / elapsed * (step - self._first_step)))
        return elapsed >= self._seconds and not saving
