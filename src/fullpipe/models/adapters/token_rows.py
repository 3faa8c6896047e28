"""Compute peft's trainable tokens: a few rows of a frozen embedding or head, which an adapter replaces by its own.

peft copies the whole matrix in each call to put the rows in, and backpropagates through that copy. Here the frozen
layer runs as it is, so it may be split by vocabulary, and only the results for those tokens are corrected.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.models.wrapping import Wrapper, find_wrapper, wrap


def takes_rows(layer: nn.Module) -> bool:
    """Whether peft's trainable tokens keep what a layer computes. They replace its forward by a plain one."""
    if isinstance(layer, nn.Embedding):
        plain = type(layer).forward is nn.Embedding.forward or hasattr(layer, "embed_scale")
        return plain and layer.max_norm is None and not layer.scale_grad_by_freq
    return type(layer).forward is nn.Linear.forward


def install(model: Any) -> None:
    """A layer with rows of an unusual kind, such as merged ones, keeps peft's own forward."""
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer: Any = getattr(end, "token_adapter", None)
        if layer is None or layer.merged or token_rows(end) or not takes_rows(layer.base_layer):
            continue
        adapters = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
        if len(adapters) == 1:
            kind = _EmbeddingRows if isinstance(layer.base_layer, nn.Embedding) else HeadRows
            wrap(end, kind(layer, adapters[0]))


def token_rows(layer: Any) -> "TokenRows | None":
    return find_wrapper(layer, TokenRows) if hasattr(layer, "token_adapter") else None


def head_rows(layer: Any) -> "HeadRows | None":
    return rows if isinstance(rows := token_rows(layer), HeadRows) else None


class TokenRows(Wrapper):
    """Wraps peft's `TrainableTokensWrapper`. Indices are buffers of its layer, so that they move with the model."""

    def __init__(self, layer: Any, adapter: str) -> None:
        self._layer, self._adapter = layer, adapter
        self.tokens: list[int] = list(layer.token_indices[adapter])

    @property
    def base(self) -> Any:
        return self._layer.base_layer

    @property
    def rows(self) -> Tensor:
        """The adapter's row for each of `tokens`, in the type of the frozen matrix."""
        rows: Tensor = self._layer.trainable_tokens_delta[self._adapter]
        return rows.to(self.base.weight.dtype)

    @property
    def enabled(self) -> bool:
        return not self._layer.disable_adapters


class _EmbeddingRows(TokenRows):
    def __init__(self, layer: Any, adapter: str) -> None:
        super().__init__(layer, adapter)
        slots = torch.full((len(self.base.weight),), -1, device="cpu")  # each token's place among the rows, or -1
        slots[self.tokens] = torch.arange(len(self.tokens), device="cpu")
        layer.register_buffer("token_slots", slots, persistent=False)
        padding = self.base.padding_idx
        self._padding = self.tokens.index(padding) if padding in self.tokens else None

    def forward(self, input: Tensor) -> Tensor:
        frozen: Tensor = self.base(input)
        if not self.enabled:
            return frozen
        slots = self._layer.token_slots[input]
        own = nn.functional.embedding(slots.clamp(min=0), self.rows, self._padding)
        if (scale := getattr(self.base, "embed_scale", None)) is not None:
            own = own * (scale.to(own.dtype) if isinstance(scale, Tensor) else scale)
        return torch.where((slots >= 0)[..., None], own, frozen)


class HeadRows(TokenRows):
    """Adds to a token's logit the product of the hidden state with the difference between its two rows."""

    # The frozen rows of `tokens`. They are set under vocabulary parallelism, where the last stage lacks the matrix.
    frozen_rows: Tensor | float = 0.0
    _replicate: Callable[[Tensor], Tensor] | None = None

    def __init__(self, layer: Any, adapter: str) -> None:
        super().__init__(layer, adapter)
        self._keep_indices(0, len(self.base.weight), torch.device("cpu"))

    def split(self, start: int, length: int, replicate: Callable[[Tensor], Tensor]) -> None:
        """The frozen layer holds only this part of the vocabulary. `replicate` all-reduces the rows' gradient."""
        self._keep_indices(start, length, self._layer.token_columns.device)
        self._replicate = replicate

    def forward(self, input: Tensor) -> Tensor:
        logits: Tensor = self.base(input)
        if not self.enabled:
            return logits
        rows = self._replicate(self.rows) if self._replicate else self.rows
        slots, columns = self._layer.token_slots, self._layer.token_columns
        change = rows.index_select(0, slots) - self.base.weight.index_select(0, columns)
        return logits.index_add_(-1, columns, nn.functional.linear(input, change))

    def corrections(self, hidden: Tensor) -> Tensor:
        """[..., tokens]: what the adapter adds to each of its tokens' logits. It needs `frozen_rows`."""
        return nn.functional.linear(hidden, self.rows - self.frozen_rows) * self.enabled

    def one_hot(self, start: int, like: Tensor) -> Tensor:
        """[rows, tokens]: the matrix that takes `corrections` to the logits of `like`, the head's rows from `start`."""
        vocabulary = torch.arange(start, start + len(like), device=like.device)
        return (vocabulary[:, None] == torch.tensor(self.tokens, device=like.device)).to(like.dtype)

    def _keep_indices(self, start: int, length: int, device: torch.device) -> None:
        slots = [slot for slot, token in enumerate(self.tokens) if start <= token < start + length]
        for name, indices in (("token_slots", slots), ("token_columns", [self.tokens[s] - start for s in slots])):
            self._layer.register_buffer(name, torch.tensor(indices, dtype=torch.long, device=device), persistent=False)
