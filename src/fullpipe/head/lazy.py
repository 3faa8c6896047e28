"""Makes a model's LM head return lazy logits."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fullpipe.head.chunks import LogitsRecipe, LossState, VocabParallelGroup
from fullpipe.head.labelled import LabelledRows
from fullpipe.head.logits import LazyLogits
from fullpipe.models.adapters.layers import base_layer, has_plain_or_no_adapter, is_linear
from fullpipe.models.adapters.trainable_tokens import find_head_rows
from fullpipe.models.op_context import OpContext, op_context
from fullpipe.models.wrapping import Wrapper, find_wrapper, wrap


def install(model: Any) -> None:
    """Makes the model's head lazy, unless it is more than a linear layer with a plain adapter and so may mix rows."""
    context = op_context(model)
    head: Any = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for layer in (head.original_module, *head.modules_to_save.values()) if hasattr(head, "modules_to_save") else [head]:
        if layer is not None and has_plain_or_no_adapter(layer) and is_linear(layer):
            base = base_layer(layer)
            wrap(layer, _LazyHead(context, base.weight.shape[isinstance(base, Conv1D)]))


def shard_vocabulary(layer: nn.Module, vocabulary: int, group: VocabParallelGroup) -> None:
    """Tells a head that it holds only this rank's shard of a vocabulary of this size."""
    head = find_wrapper(layer, _LazyHead) or wrap(layer, _LazyHead(op_context(layer), vocabulary))
    head.vocabulary, head.group = vocabulary, group
    if rows := find_head_rows(layer):
        rows.set_vocab_shard(*group.shard_range(vocabulary), group.copy_to_region)


@dataclass(eq=False)
class _LazyHead(Wrapper):
    """The forward of a head. It returns `LazyLogits` while the op has a loss, and always if it holds a shard."""

    context: OpContext
    vocabulary: int
    group: VocabParallelGroup | None = None
    labelled: LabelledRows = field(default_factory=LabelledRows)

    def forward(self, input: Tensor) -> Any:
        loss_state, device_type = self.context.loss, input.device.type
        if self.group is not None:
            input = self.group.copy_to_region(input)
        elif loss_state is None:
            return self.inner(input)
        autocasts, autocast_dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
        requires_grad = input.requires_grad or any(weight.requires_grad for weight in self.module.parameters())
        recipe = LogitsRecipe(
            steps=(self.inner,),
            vocabulary=self.vocabulary,
            group=self.group,
            dtype=autocast_dtype if autocasts else input.dtype,
            autocast=partial(torch.autocast, device_type, autocast_dtype, autocasts),
            differentiable=requires_grad and torch.is_grad_enabled(),
            needs_temporaries=hasattr(self.module, "lora_A"),
            labelled=self.labelled,
            without_deferral=partial(self.context.override, weight_grad_jobs=None),
        )
        return LazyLogits.create(input, recipe, loss_state or LossState())
