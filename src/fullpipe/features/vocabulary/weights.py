"""The weights that vocabulary parallelism splits over a pipeline's ranks. Each is split by its rows."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.styles import base_layer, is_linear, is_plain_embedding
from fullpipe.models.adapters.lora import is_peft
from fullpipe.models.adapters.trainable_tokens import find_head_rows
from fullpipe.models.tensors import state_with_aliases

_ALIGNED, _ALIGNED_FROM = 64, 1024  # rows; a GPU's matmuls are slow on sizes that are odd


@dataclass(frozen=True)
class VocabLayers:
    """The embedding and the head, by the names of their modules and weights.

    The logits are a sum of products of a feature and a matrix: the hidden state with the head's own, and for each
    LoRA adapter what its A makes of that with its B. Trainable tokens add one more, whose matrix is one-hot.
    """

    embedding: str
    embedding_weight: str
    head: str
    matrices: tuple[str, ...]
    bias: str | None
    adapters: tuple[str, ...]

    @property
    def head_weights(self) -> tuple[str, ...]:
        return (*self.matrices, *filter(None, [self.bias]))

    @property
    def weights(self) -> frozenset[str]:
        return frozenset({self.embedding_weight, *self.head_weights})


def vocab_shard_range(rows: int, ranks: int, rank: int) -> tuple[int, int]:
    """The start and length of a rank's part."""
    unit = _ALIGNED if rows >= _ALIGNED_FROM * ranks else 1
    start, stop = (rows if at == ranks else rows * at // ranks // unit * unit for at in (rank, rank + 1))
    return start, stop - start


def find_vocab_layers(model: Any) -> VocabLayers:
    core = model.get_base_model() if is_peft(model) else model
    table, head = _active(core.get_input_embeddings()), _active(core.get_output_embeddings())
    if not is_plain_embedding(table):
        raise vocab_parallel_error(f"its embedding is a {type(table).__name__}, which is more than a table")
    adapted = hasattr(head, "lora_A")
    plain = not (head.lora_variant or any(head.lora_bias.values())) if adapted else base_layer(head) is head
    if rows := find_head_rows(head):
        plain = not rows.base.weight.requires_grad
    if not (plain and isinstance(base := base_layer(head), nn.Linear) and is_linear(head)):
        raise vocab_parallel_error(
            f"its head is a {type(head).__name__}, which is more than a linear layer with plain LoRA"
        )
    in_use = adapted and not (head.disable_adapters or head.merged)
    adapters = tuple(name for name in head.active_adapters if name in head.lora_A) if in_use else ()
    modules = {module: name for name, module in model.named_modules()}
    weights = {id(tensor): name for name, (tensor, _) in state_with_aliases(model).items()}
    matrices = (base.weight, *(head.lora_B[name].weight for name in adapters))
    if not all(id(weight) in weights for weight in (base_layer(table).weight, *matrices)):
        raise vocab_parallel_error("the weight of its embedding or head is computed, and is no parameter")
    return VocabLayers(
        embedding=modules[base_layer(table)],
        embedding_weight=weights[id(base_layer(table).weight)],
        head=modules[head],
        matrices=tuple(weights[id(matrix)] for matrix in matrices),
        bias=weights.get(id(base.bias)),
        adapters=adapters,
    )


def vocab_parallel_error(reason: str) -> FullpipeError:
    return FullpipeError(f"this model's vocabulary cannot be split: {reason}; leave vocab_parallel off.")


def _active(layer: Any) -> Any:
    """peft's `modules_to_save` keeps trainable copies beside the original."""
    if not isinstance(copies := getattr(layer, "modules_to_save", None), nn.ModuleDict):
        return layer
    in_use = [copies[name] for name in layer.active_adapters if name in copies and not layer.disable_adapters]
    return in_use[0] if in_use else layer.original_module
