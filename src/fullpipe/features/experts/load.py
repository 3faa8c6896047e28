"""Count the tokens that each expert gets in a step, and steer the routers that balance by a bias (DeepSeek-V3)."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.features import recompute
from fullpipe.models import precision
from fullpipe.models.inspection.experts import ExpertStack
from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.models.wrapping import Wrapper, wrap
from fullpipe.stages.local_model import LocalModel
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import Cut

_BIAS = re.compile(r"(correction_bias|expert_bias)$")


def find_router_biases(stacks: Mapping[str, ExpertStack], state: Mapping[str, Tensor]) -> dict[str, str]:
    """The name of each stack's bias, which lies under the module that holds both the stack and its router."""
    biases = {
        stack: name
        for name, tensor in state.items()
        if _BIAS.search(name)
        for stack in stacks
        if name.startswith(stack.rpartition(".")[0] + ".") and tensor.numel() == stacks[stack].count
    }
    if not biases:
        raise FullpipeError(
            "router_bias_rate needs routers that choose by a bias, as DeepSeek-V3's do, and this model has none; "
            "leave it out, or use balance_loss."
        )
    return biases


class ExpertLoad:
    """Padding does not count."""

    def __init__(
        self,
        mesh: Mesh,
        local_model: LocalModel,
        stacks: Mapping[str, ExpertStack],
        biases: Mapping[str, str],
        rate: float,
    ) -> None:
        self._mesh, self._local_model, self.bias_rate = mesh, local_model, rate
        self._sizes, self._biases = [stack.count for stack in stacks.values()], [biases.get(name) for name in stacks]
        self._counts = torch.zeros(sum(self._sizes), dtype=torch.int64, device=mesh.device)
        self.real: Tensor | None = None  # for each token of the F that is running
        self.counting = False
        own = {block for blocks in local_model.blocks_by_stage.values() for block in blocks}
        for (name, stack), counts in zip(stacks.items(), self._counts.split(self._sizes), strict=True):
            if stack.block in own and not mesh.tp_rank:
                wrap(local_model.model.get_submodule(name), _Counted(self, counts))

    @property
    def updates_biases(self) -> bool:
        return any(self._biases)

    def begin_step(self, training: bool) -> None:
        self._counts.zero_()

    def counts(self) -> Tensor:
        """This rank's, on the host."""
        return self._counts.cpu().double()

    def imbalance(self, totals: Tensor) -> float:
        """The busiest expert's tokens over the mean, averaged over the stacks. 1 is even."""
        shares = [float(own.max() / own.mean()) for own in totals.split(self._sizes) if own.any()]
        return sum(shares) / len(shares) if shares else 1.0

    def update_biases(self, totals: Tensor) -> None:
        """An expert with more than the mean becomes less likely, and one with fewer more likely."""
        for name, counts in zip(self._biases, totals.split(self._sizes), strict=True):
            if name is not None and (bias := self._local_model.state.get(name)) is not None:
                bias.data += (self.bias_rate * (counts.mean() - counts).sign()).to(bias).view_as(bias)
                precision.sync_from_master(self._local_model.working[name])


class _Counted(Wrapper):
    def __init__(self, load: ExpertLoad, counts: Tensor) -> None:
        self._load, self._counts = load, counts

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._count((*args, *kwargs.values())[1])
        return self.inner(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _count(self, chosen: Tensor) -> None:
        if self._load.counting and not recompute.is_running_again():
            real = self._load.real
            ones = torch.ones_like(chosen) if real is None else real.view(-1, 1).expand_as(chosen)
            self._counts.index_add_(0, chosen.flatten().long(), ones.flatten().long())


class TokenCountingCut:
    def __init__(self, inner: Cut, load: ExpertLoad) -> None:
        self._inner, self._load, self.last = inner, load, inner.last

    def specs(self, microbatch: Microbatch, output: bool) -> list[TensorSpec] | None:
        return self._inner.specs(microbatch, output)

    def __call__(
        self, inputs: list[Tensor], microbatch: Microbatch, enter_head: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        load, ids, mask = self._load, microbatch.inputs["input_ids"], microbatch.inputs.get("attention_mask")
        load.real = mask.reshape(-1) != 0 if mask is not None and mask.shape == ids.shape else None
        if microbatch.documents and min(lengths := microbatch.documents.lengths) < 0:
            sizes = torch.tensor(lengths, device="cpu")
            load.real = (sizes > 0).repeat_interleave(sizes.abs()).to(ids.device, non_blocking=True)
        load.counting = True
        try:
            return self._inner(inputs, microbatch, enter_head)
        finally:
            load.counting, load.real = False, None
