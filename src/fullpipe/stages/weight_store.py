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
    """The compute copies of a rank's weights, and PipeDream-2BW's two stashed versions of the trained ones.

    With one version nothing is stashed: `older` and `newer` are empty, and `working` has the masters or bf16 copies.
    """

    def __init__(
        self,
        masters: Mapping[str, Tensor],
        dtypes: Mapping[str, torch.dtype],
        versions: int,
        unloaded: Container[str] = (),
    ) -> None:
        """The masters named in `unloaded` are placeholders, so their compute copies are too."""
        stashed = {name: master for name, master in masters.items() if master.requires_grad and versions > 1}
        self.older, self.newer = (
            {name: master.detach().to(dtypes[name], copy=True) for name, master in stashed.items()} for _ in range(2)
        )
        self.has_older = False  # whether a run has left values in `older` for the next step
        values = self.newer | {
            name: placeholder_like(master.data, torch.nan, dtypes[name], master.device)
            for name, master in masters.items()
            if name in unloaded and master.dtype != dtypes[name]
        }
        self.working = {
            name: precision.make_compute_copy(masters[name], dtypes[name], values.get(name)) for name in masters
        }
        self._in_use = self.newer

    def use(self, version: Version) -> None:
        """Points the model's weights at a version. A backward pass needs the version that its forward pass had."""
        if version is not self._in_use:
            self._in_use = version
            for name, value in version.items():
                self.working[name].data = value

    def advance(self) -> None:
        """Copies the master weights into the older version, which becomes the newer one and the one in use."""
        self.older, self.newer = self.newer, self.older
        self.use(self.newer)
        for working in self.working.values():
            precision.sync_from_master(working)

    def start(self) -> None:
        """Fills both versions with the current weights, unless an earlier run has left an older version."""
        if not self.has_older:
            self.advance()
            self.advance()
            self.has_older = True
