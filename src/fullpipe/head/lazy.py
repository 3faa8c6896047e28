"""Make a model's output embedding return lazy logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fullpipe.features.tensor.styles import base_layer, has_plain_or_no_adapter, is_linear
from fullpipe.head.chunks import LogitsRecipe, LossState, VocabParallelGroup
from fullpipe.head.labelled import LabelledRows
from fullpipe.head.logits import LazyLogits
from fullpipe.models.adapters.trainable_tokens import find_head_rows
from fullpipe.models.wrapping import Wrapper, find_wrapper, wrap

_forecast: ContextVar[LossState | None] = ContextVar("forecast", default=None)


def install(model: Any) -> None:
    """A head that is more than a linear layer with a plain adapter may mix its rows, so it stays as it is."""
    head: Any = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for layer in (head.original_module, *head.modules_to_save.values()) if hasattr(head, "modules_to_save") else [head]:
        base = base_layer(layer)
        if layer is not None and has_plain_or_no_adapter(layer) and is_linear(layer):
            wrap(layer, _Head(base.weight.shape[isinstance(base, Conv1D)]))


def shard_vocabulary(layer: nn.Module, vocabulary: int, group: VocabParallelGroup) -> None:
    """The layer holds only this rank's part of the vocabulary."""
    head = find_wrapper(layer, _Head) or wrap(layer, _Head(vocabulary))
    head.vocabulary, head.group = vocabulary, group
    if rows := find_head_rows(layer):
        rows.set_vocab_shard(*group.shard_range(vocabulary), group.copy_to_region)


@contextmanager
def expecting(loss_weight: float) -> Iterator[LossState]:
    """Heads are lazy within this, and expect their mean loss scaled by `loss_weight`. Pass that loss to `settled`."""
    token = _forecast.set(forecast := LossState(loss_weight))
    try:
        yield forecast
    finally:
        _forecast.reset(token)


def settled(loss: Any, forecast: LossState) -> Any:
    """The same loss, whose gradient must be the forecast's `loss_weight`.

    Its backward also reaches a cross entropy that the model dropped, to undo its gradients.
    """
    losses, forecast.losses = forecast.losses, []
    return _Settle.apply(loss, forecast, *losses) if losses and isinstance(loss, Tensor) else loss


class _Settle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, forecast: LossState, *others: Tensor) -> Tensor:
        ctx.forecast, ctx.others = forecast, len(others)
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.forecast.note(grad)
        return grad, None, *[None] * ctx.others  # a loss that gets nothing else still runs, on zeros


@dataclass
class _Head(Wrapper):
    vocabulary: int
    group: VocabParallelGroup | None = None
    labelled: LabelledRows = field(default_factory=LabelledRows)

    def forward(self, input: Tensor) -> Any:
        forecast, kind = _forecast.get(), input.device.type
        if self.group is not None:
            input = self.group.copy_to_region(input)
        elif forecast is None:
            return self.inner(input)
        cast, cast_dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        trained = input.requires_grad or any(weight.requires_grad for weight in self.module.parameters())
        recipe = LogitsRecipe(
            steps=(self.inner,),
            vocabulary=self.vocabulary,
            group=self.group,
            dtype=cast_dtype if cast else input.dtype,
            autocast=partial(torch.autocast, kind, cast_dtype, cast),
            differentiable=trained and torch.is_grad_enabled(),
            needs_temporaries=hasattr(self.module, "lora_A"),
            labelled=self.labelled,
        )
        return LazyLogits.create(input, recipe, forecast or LossState())
