"""Counts the tokens that each expert gets in a step, and updates the biases of routers that balance by one."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.models import precision
from fullpipe.models.devices import to_device
from fullpipe.models.inspection.experts import ExpertStack
from fullpipe.models.wrapping import Around, wrap
from fullpipe.stages.local_model import LocalModel

_BIAS = re.compile(r"(correction_bias|expert_bias)$")


def find_router_biases(stacks: Mapping[str, ExpertStack], state: Mapping[str, Tensor]) -> dict[str, str]:
    """Returns the name of each MoE layer's router bias, by its experts' name. Raises FullpipeError if none has."""
    biases = {
        stack: name
        for name, tensor in state.items()
        if _BIAS.search(name)
        for stack in stacks
        # The bias lies under the module that holds both the experts and their router.
        if name.startswith(stack.rpartition(".")[0] + ".") and tensor.numel() == stacks[stack].count
    }
    if not biases:
        raise FullpipeError(
            "router_bias_rate needs routers that choose by a bias, as DeepSeek-V3's do, and this model has none; "
            "leave it out, or use balance_loss."
        )
    return biases


class ExpertLoad:
    """The number of tokens, padding aside, that each expert of each MoE layer has got in the current step."""

    def __init__(
        self,
        mesh: Mesh,
        local_model: LocalModel,
        stacks: Mapping[str, ExpertStack],
        biases: Mapping[str, str],
        rate: float,
    ) -> None:
        self._local_model, self.bias_rate = local_model, rate
        self._num_experts = [stack.count for stack in stacks.values()]
        self._bias_names = [biases.get(name) for name in stacks]
        self.counts = torch.zeros(sum(self._num_experts), dtype=torch.int64, device=mesh.device)  # flat, of this rank
        self._training = False
        for (name, stack), counts in zip(stacks.items(), self.counts.split(self._num_experts), strict=True):
            if stack.block in local_model.local_blocks and not mesh.tp_rank:
                wrap(local_model.model.get_submodule(name), Around(self._count_and_call, counts))

    @property
    def updates_biases(self) -> bool:
        return any(self._bias_names)

    def begin_step(self, training: bool) -> None:
        self._training = training
        self.counts.zero_()

    def imbalance(self, totals: Tensor) -> float:
        """Returns the busiest expert's tokens over the mean, averaged over the layers, from the summed counts."""
        ratios = [float(counts.max() / counts.mean()) for counts in totals.split(self._num_experts) if counts.any()]
        return sum(ratios) / len(ratios) if ratios else 1.0

    def update_biases(self, totals: Tensor) -> None:
        """Lowers the bias of each expert with more tokens than the mean and raises the others', as in DeepSeek-V3."""
        totals = to_device(totals, self.counts.device).double()
        for name, counts in zip(self._bias_names, totals.split(self._num_experts), strict=True):
            if name is not None and name in self._local_model.state:
                bias = self._local_model.state[name]
                bias.data += (self.bias_rate * (counts.mean() - counts).sign()).to(bias).view_as(bias)
                precision.sync_from_master(self._local_model.working[name])

    def _count_and_call(self, counts: Tensor, experts: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._count(counts, (*args, *kwargs.values())[1])
        return experts(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _count(self, counts: Tensor, expert_indices: Tensor) -> None:
        context = self._local_model.context
        if self._training and context.microbatch and not context.recomputing:
            times = context.microbatch.token_counts
            times = torch.ones_like(expert_indices) if times is None else times.view(-1, 1).expand_as(expert_indices)
            counts.index_add_(0, expert_indices.flatten().long(), times.flatten().long())
