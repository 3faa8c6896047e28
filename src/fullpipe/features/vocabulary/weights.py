"""The weights that vocabulary parallelism shards by rows over the pipeline ranks."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.layers import base_layer, is_linear, is_plain_embedding
from fullpipe.models.adapters.trainable_tokens import find_head_rows
from fullpipe.models.parts import unwrap_peft
from fullpipe.models.tensors import state_tensors

# Shards of at least _ALIGNED_FROM rows start at multiples of _ALIGNMENT, since a GPU's matmuls are slow on odd sizes.
_ALIGNMENT, _ALIGNED_FROM = 64, 1024


@dataclass(frozen=True)
class VocabLayers:
    """The names of the input embedding and the LM head, and of their weights.

    The logits are a sum of products of a feature and one of `matrices`: the hidden state times the head's weight, and
    for each LoRA adapter the output of its A times its B. Trainable tokens add one more product, with a one-hot matrix.
    """

    embedding: str
    embedding_weight: str
    head: str
    matrices: tuple[str, ...]
    bias: str | None
    adapters: tuple[str, ...]

    @property
    def weights(self) -> frozenset[str]:
        return frozenset(filter(None, (self.embedding_weight, *self.matrices, self.bias)))


def vocab_shard_range(vocab_size: int, pp: int, rank: int) -> tuple[int, int]:
    """Returns the first row and the number of rows of a pipeline rank's shard of the vocabulary."""
    unit = _ALIGNMENT if vocab_size >= _ALIGNED_FROM * pp else 1
    start, stop = (vocab_size if index == pp else vocab_size * index // pp // unit * unit for index in (rank, rank + 1))
    return start, stop - start


def find_vocab_layers(model: Any) -> VocabLayers:
    """Finds the model's embedding and head. Raises FullpipeError if either is more than a plain layer with LoRA."""
    core = unwrap_peft(model)
    embedding, head = _active_copy(core.get_input_embeddings()), _active_copy(core.get_output_embeddings())
    if not is_plain_embedding(embedding):
        raise vocab_parallel_error(f"its embedding is a {type(embedding).__name__}, which is more than a lookup table")
    adapted = hasattr(head, "lora_A")
    plain = not (head.lora_variant or any(head.lora_bias.values())) if adapted else base_layer(head) is head
    if rows := find_head_rows(head):
        plain = not rows.base.weight.requires_grad
    base = base_layer(head)
    if not (plain and isinstance(base, nn.Linear) and is_linear(head)):
        kind = type(head).__name__
        raise vocab_parallel_error(f"its head is a {kind}, which is more than a linear layer with plain LoRA")
    in_use = adapted and not (head.disable_adapters or head.merged)
    adapters = tuple(name for name in head.active_adapters if name in head.lora_A) if in_use else ()
    modules = {module: name for name, module in model.named_modules()}
    weights = {id(tensor): name for name, tensor in state_tensors(model).items()}
    matrices = (base.weight, *(head.lora_B[name].weight for name in adapters))
    if not all(id(weight) in weights for weight in (base_layer(embedding).weight, *matrices)):
        raise vocab_parallel_error("the weight of its embedding or head is computed, and is no parameter")
    return VocabLayers(
        embedding=modules[base_layer(embedding)],
        embedding_weight=weights[id(base_layer(embedding).weight)],
        head=modules[head],
        matrices=tuple(weights[id(matrix)] for matrix in matrices),
        bias=weights.get(id(base.bias)),
        adapters=adapters,
    )


def vocab_parallel_error(reason: str) -> FullpipeError:
    return FullpipeError(f"this model's vocabulary cannot be split: {reason}; leave vocab_parallel off.")


def _active_copy(layer: Any) -> Any:
    """Returns the copy of a layer that a peft `modules_to_save` wrapper runs, or else the layer itself."""
    copies = getattr(layer, "modules_to_save", None)
    if not isinstance(copies, nn.ModuleDict):
        return layer
    in_use = [copies[name] for name in layer.active_adapters if name in copies and not layer.disable_adapters]
    return in_use[0] if in_use else layer.original_module
