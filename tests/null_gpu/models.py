"""Models of real size whose weights touch no memory, for a rank without values."""

import torch
import transformers

from fullpipe.models.loading import origin
from fullpipe.models.quantized.matrix import QuantizedMatrix, quantized_nbytes


def weightless():
    """Makes each `Pipeline` that this process builds from a config read blank weights, at no cost."""

    def read(self, dtypes, windows=None):
        tensors = {}
        for name, dtype in dtypes.items():
            whole = torch.empty(self._state[name].shape, dtype=dtype, device="meta")
            tensors[name] = torch.empty_like(origin.copy_window(whole, (windows or {}).get(name)), device="cpu")
        return tensors

    def read_quantized(self, dtypes, device):
        for name in dtypes:
            weight = self._state[name]
            sizes = quantized_nbytes(weight.numel())
            codes, scales = (torch.empty(size, dtype=torch.uint8, device=device) for size in sizes)
            yield name, QuantizedMatrix(codes, scales.view(torch.float32), *weight.shape)

    origin.WeightSource.read, origin.WeightSource.read_quantized = read, read_quantized


def llama_8b(blocks):
    """Returns Llama-3-8B's config with so many blocks."""
    return transformers.LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=blocks,
        vocab_size=128256,
        max_position_embeddings=131072,
    )


def rows(count, length):
    """Returns a batch of full rows, the same on every rank."""
    ids = torch.randint(3, 1000, (count, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}
