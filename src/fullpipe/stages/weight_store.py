"""The tensors that a rank's model computes with, in as many versions as the schedule has in use at once.

There is one model, whose tensors point at one version at a time. Between steps that is the newest, so only whoever runs
a step on an older version needs to know that there is one.
"""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from fullpipe.models import precision
from fullpipe.models.tensors import placeholder_like

Version = dict[str, Tensor]  # values of the trained weights


class WeightStore:
    """With one version nothing is stashed: both are empty, and `working` is the masters or their bf16 copies."""

    def __init__(
        self,
        masters: Mapping[str, Tensor],
        dtypes: Mapping[str, torch.dtype],
        versions: int,
        hollow: Container[str] = (),
    ) -> None:
        """The masters in `hollow` have no values, so their copies get none."""
        stashed = {name: master for name, master in masters.items() if master.requires_grad and versions > 1}
        self.older, self.newer = (
            {name: master.detach().to(dtypes[name], copy=True) for name, master in stashed.items()} for _ in range(2)
        )
        self.has_older = False  # whether a run has left values in `older` for the next step
        values = self.newer | {
            name: placeholder_like(master.data, torch.nan, dtypes[name], master.device)
            for name, master in masters.items()
            if name in hollow and master.dtype != dtypes[name]
        }
        self.working = {
            name: precision.make_compute_copy(masters[name], dtypes[name], values.get(name)) for name in masters
        }
        self._in_use = self.newer

    def use(self, version: Version) -> None:
        """Point the model at a version. A backward needs the one that its forward had."""
        if version is not self._in_use:
            self._in_use = version
            for name, value in version.items():
                self.working[name].data = value

    def advance(self) -> None:
        """The older version takes the masters' values, and so becomes the newer."""
        self.older, self.newer = self.newer, self.older
        self.use(self.newer)
        for working in self.working.values():
            precision.sync_from_master(working)

    def start(self) -> None:
        """Unless a run goes on, its first two steps both take the weights as they are."""
        if not self.has_older:
            self.advance()
            self.advance()
            self.has_older = True
