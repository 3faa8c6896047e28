"""Makes a model's LM head return lazy logits."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fullpipe.head import fused
from fullpipe.head.chunk_size import logits_budget, max_chunk_rows
from fullpipe.head.chunks import LogitsRecipe, LossState, VocabParallelGroup
from fullpipe.head.labelled import LabelledRows
from fullpipe.head.logits import LazyLogits
from fullpipe.models.adapters.layers import base_layer, has_plain_or_no_adapter, is_linear
from fullpipe.models.adapters.trainable_tokens import find_head_rows
from fullpipe.models.op_context import OpContext, op_context
from fullpipe.models.wrapping import Wrapper, find_wrapper, wrap

_LORA_COPIES = 3  # of the logits at a time: the frozen layer's, the adapter's, and their sum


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


def use_gpu_chunks(model: nn.Module, gpu_memory: float) -> None:
    """Gives the model's head fused chunks, as large as a rank with this many bytes of GPU memory allows.

    All ranks that share a head must pass the same number, since each chunk has collectives.
    """
    for module in model.modules():
        if head := find_wrapper(module, _LazyHead):
            head.logits_budget = logits_budget(gpu_memory)


@dataclass(eq=False)
class _LazyHead(Wrapper):
    """The forward of a head. It returns `LazyLogits` while the op has a loss, and always if it holds a shard."""

    context: OpContext
    vocabulary: int
    group: VocabParallelGroup | None = None
    labelled: LabelledRows = field(default_factory=LabelledRows)
    logits_budget: int | None = None  # the bytes of a fused chunk, or None if chunks are plain

    def forward(self, input: Tensor) -> Any:
        loss_state, device_type = self.context.loss, input.device.type
        if self.group is not None:
            input = self.group.copy_to_region(input)
        elif loss_state is None:
            return self.inner(input)
        autocasts, autocast_dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
        requires_grad = input.requires_grad or any(weight.requires_grad for weight in self.module.parameters())
        dtype = autocast_dtype if autocasts else input.dtype
        recipe = LogitsRecipe(
            steps=(self.inner,),
            vocabulary=self.vocabulary,
            group=self.group,
            dtype=dtype,
            autocast=partial(torch.autocast, device_type, autocast_dtype, autocasts),
            differentiable=requires_grad and torch.is_grad_enabled(),
            needs_temporaries=hasattr(self.module, "lora_A"),
            labelled=self.labelled,
            without_deferral=partial(self.context.override, weight_grad_jobs=None),
            fused_rows=self._fused_rows(dtype),
        )
        return LazyLogits.create(input, recipe, loss_state or LossState())

    def _fused_rows(self, dtype: torch.dtype) -> int | None:
        """Returns the most rows of a fused chunk of logits of this dtype, or None if they are not fused."""
        if self.logits_budget is None or not fused.is_fusable(self.vocabulary, dtype):
            return None
        width = math.ceil(self.vocabulary / (self.group.rank_and_size[1] if self.group else 1))
        copies = _LORA_COPIES if hasattr(self.module, "lora_A") else 1
        trains_head = base_layer(self.module).weight.requires_grad
        return max_chunk_rows(self.logits_budget, copies * width * dtype.itemsize, trains_head)
