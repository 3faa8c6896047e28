"""peft's trainable tokens: a few rows of a frozen embedding or LM head, which an adapter replaces by its own.

peft copies the whole matrix in each call to put the rows in, and backpropagates through that copy. Here the frozen
layer runs as it is, so it may be sharded by vocabulary, and only the results for those tokens are corrected.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.targets import matches_suffix
from fullpipe.models.parts import embedding_and_head_names, get_vocab_size
from fullpipe.models.wrapping import Wrapper, find_wrapper, wrap

_DELTA_NAME = "trainable_tokens_delta"  # peft's name for the rows, which replace the frozen ones and are no delta


def is_token_rows(name: str) -> bool:
    return _DELTA_NAME in name.split(".")


def flatten_token_indices(indices: Sequence[int] | Mapping[str, Sequence[int]] | None) -> list[int]:
    """Returns the distinct tokens in a config's `trainable_token_indices`, in the order of their rows."""
    lists = indices.values() if isinstance(indices, Mapping) else [indices or ()]
    return list(dict.fromkeys(token for tokens in lists for token in tokens))


def frozen_weight_and_tokens(model: Any, name: str) -> tuple[str, list[int]]:
    """Returns, for the trainable rows called `name`, the name of the frozen matrix that they patch and their tokens."""
    layer, _, adapter = name.partition(f".{_DELTA_NAME}.")
    return f"{layer}.base_layer.weight", list(model.get_submodule(layer).token_indices[adapter])


def _trained_tokens(model: Any, config: Any) -> dict[str, list[int]]:
    """Maps the embedding and the LM head, unless otherwise adapted, to the tokens whose rows the adapter trains.

    `model` is the transformers model, with or without the adapter's layers.
    """
    from peft.tuners.tuners_utils import check_target_module_exists

    layers, given = embedding_and_head_names(model), config.trainable_token_indices or []
    given = given if isinstance(given, dict) else {layers[0]: given}
    tokens = {
        layer: next((list(indices) for key, indices in given.items() if matches_suffix(layer, [key])), [])
        for layer in layers
    }
    saved = [layer for layer in layers if matches_suffix(layer, config.modules_to_save or ())]
    adapted = {*saved, *(layer for layer in layers if check_target_module_exists(config, layer))}
    if len(layers) == 2 and getattr(model.config, "tie_word_embeddings", False):
        embedding, head = layers
        # peft puts a tied embedding's rows on the head too, which it can do only if the head has nothing else.
        if head in adapted or (embedding in adapted and config.ensure_weight_tying):
            return {}
        tokens[head] = tokens[head] or tokens[embedding]
    frozen = (layer for layer in layers if layer not in adapted)
    return {layer: tokens[layer] for layer in frozen if _has_plain_forward(_frozen_layer(model, layer))}


def add_trainable_tokens(base: Any, config: Any, tokens: Sequence[int]) -> None:
    """Makes the config of an adapter on `base` train these tokens' rows too, after those that it already has."""
    if not tokens:
        return
    vocab_size = get_vocab_size(base)
    if max(tokens) >= vocab_size:
        raise FullpipeError(
            f"trainable_tokens has {max(tokens)}, but this model has {vocab_size:,} tokens; use ids below that."
        )
    trained, given = _trained_tokens(base, config), config.trainable_token_indices
    for head in embedding_and_head_names(base)[1:]:
        if not (_has_plain_forward(base.get_submodule(head)) or matches_suffix(head, config.modules_to_save or ())):
            raise FullpipeError(
                f"peft cannot train the rows of the tokens {list(tokens)} in this model's {head}, which is more than a "
                f"linear layer; train it whole, with modules_to_save={head!r}."
            )
    extended = {layer: [*ids, *sorted(set(tokens) - set(ids))] for layer, ids in trained.items()}
    if extended != trained:
        given = given if isinstance(given, dict) else {}
        others = {key: ids for key, ids in given.items() if not any(matches_suffix(layer, [key]) for layer in trained)}
        config.trainable_token_indices = others | extended


def untrainable_tokens(model: Any, tokens: Sequence[int]) -> list[int]:
    """Returns those of `tokens` that have an embedding or LM head row which a PEFT model's adapter cannot change."""
    config = model.active_peft_config
    if not hasattr(config, "trainable_token_indices"):  # a method other than LoRA
        return []
    trained = _trained_tokens(model.get_base_model(), config).values()
    return sorted({token for token in tokens for indices in trained if token not in indices})


def check_tokens_are_trained(model: Any, tokens: Sequence[int]) -> None:
    """Raises FullpipeError unless the model's existing adapter, to which no rows can be added, trains these tokens."""
    if not hasattr(model, "peft_config"):
        raise FullpipeError(
            f"trainable_tokens={list(tokens)} is for an adapter, and without one all rows are trained; "
            "add lora_rank, or leave it out."
        )
    if lacking := untrainable_tokens(model, tokens):
        raise FullpipeError(
            f"trainable_tokens would change the PEFT model that was passed, which lacks rows for {lacking}; put them "
            "in its trainable_token_indices, for the embedding and the head, or pass the adapter's folder."
        )


def _frozen_layer(model: Any, name: str) -> Any:
    layer = model.get_submodule(name)
    return layer.token_adapter.base_layer if hasattr(layer, "token_adapter") else layer


def _has_plain_forward(layer: nn.Module) -> bool:
    """Returns whether the layer computes the same as the plain forward that peft's trainable tokens substitute."""
    if isinstance(layer, nn.Embedding):
        plain = type(layer).forward is nn.Embedding.forward or hasattr(layer, "embed_scale")
        return plain and layer.max_norm is None and not layer.scale_grad_by_freq
    return type(layer).forward is nn.Linear.forward


def wrap_trainable_tokens(model: Any) -> None:
    """Replaces peft's forward for trainable tokens on the embedding and the head. Unusual layers keep peft's own."""
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer: Any = getattr(module, "token_adapter", None)
        if layer is None or layer.merged or find_token_rows(module) or not _has_plain_forward(layer.base_layer):
            continue
        adapters = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
        if len(adapters) == 1:
            wrapper_class = _TrainableEmbeddingRows if isinstance(layer.base_layer, nn.Embedding) else TrainableHeadRows
            wrap(module, wrapper_class(layer, adapters[0]))


def find_token_rows(layer: Any) -> "TrainableRows | None":
    return find_wrapper(layer, TrainableRows) if hasattr(layer, "token_adapter") else None


def find_head_rows(layer: Any) -> "TrainableHeadRows | None":
    return rows if isinstance(rows := find_token_rows(layer), TrainableHeadRows) else None


class TrainableRows(Wrapper):
    """A forward for peft's `TrainableTokensWrapper`. Its indices are buffers, so that they move with the model."""

    def __init__(self, layer: Any, adapter: str) -> None:
        self._layer, self._adapter = layer, adapter
        self.tokens: list[int] = list(layer.token_indices[adapter])

    @property
    def base(self) -> Any:
        return self._layer.base_layer

    @property
    def rows(self) -> Tensor:
        """The adapter's row for each of `tokens`, in the dtype of the frozen matrix."""
        rows: Tensor = self._layer.trainable_tokens_delta[self._adapter]
        return rows.to(self.base.weight.dtype)

    @property
    def enabled(self) -> bool:
        return not self._layer.disable_adapters


class _TrainableEmbeddingRows(TrainableRows):
    def __init__(self, layer: Any, adapter: str) -> None:
        super().__init__(layer, adapter)
        slots = torch.full((len(self.base.weight),), -1, device="cpu")  # each token's row index, or -1
        slots[self.tokens] = torch.arange(len(self.tokens), device="cpu")
        layer.register_buffer("token_slots", slots, persistent=False)
        padding = self.base.padding_idx
        self._padding = self.tokens.index(padding) if padding in self.tokens else None

    def forward(self, input: Tensor) -> Tensor:
        frozen: Tensor = self.base(input)
        if not self.enabled:
            return frozen
        slots = self._layer.token_slots[input]
        trained = nn.functional.embedding(slots.clamp(min=0), self.rows, self._padding)
        if (scale := getattr(self.base, "embed_scale", None)) is not None:
            trained = trained * (scale.to(trained.dtype) if isinstance(scale, Tensor) else scale)
        return torch.where((slots >= 0)[..., None], trained, frozen)


class TrainableHeadRows(TrainableRows):
    """An LM head forward that adds `hidden @ (trained row - frozen row)` to the logit of each trainable token."""

    # The frozen rows of `tokens`. They are set under vocabulary parallelism, where the last stage lacks the matrix.
    frozen_rows: Tensor | float = 0.0
    _replicate: Callable[[Tensor], Tensor] | None = None

    def __init__(self, layer: Any, adapter: str) -> None:
        super().__init__(layer, adapter)
        self._register_indices(0, len(self.base.weight), torch.device("cpu"))

    def set_vocab_shard(self, start: int, length: int, replicate: Callable[[Tensor], Tensor]) -> None:
        """Says that the frozen layer holds only this vocabulary range. `replicate` all-reduces the rows' gradient."""
        self._register_indices(start, length, self._layer.token_columns.device)
        self._replicate = replicate

    def forward(self, input: Tensor) -> Tensor:
        logits: Tensor = self.base(input)
        if not self.enabled:
            return logits
        rows = self._replicate(self.rows) if self._replicate else self.rows
        slots, columns = self._layer.token_slots, self._layer.token_columns
        change = rows.index_select(0, slots) - self.base.weight.index_select(0, columns)
        return logits.index_add_(-1, columns, nn.functional.linear(input, change))

    def logit_corrections(self, hidden: Tensor) -> Tensor:
        """Returns what the adapter adds to its tokens' logits, as [..., tokens]. `frozen_rows` must be set."""
        return nn.functional.linear(hidden, self.rows - self.frozen_rows) * self.enabled

    def one_hot(self, start: int, like: Tensor) -> Tensor:
        """Returns the [rows, tokens] matrix that scatters `logit_corrections` to the head shard `like` at `start`."""
        vocabulary = torch.arange(start, start + len(like), device=like.device)
        return (vocabulary[:, None] == torch.tensor(self.tokens, device=like.device)).to(like.dtype)

    def _register_indices(self, start: int, length: int, device: torch.device) -> None:
        """Stores which trainable rows lie in this vocabulary range, and their columns in the local logits."""
        slots = [slot for slot, token in enumerate(self.tokens) if start <= token < start + length]
        for name, indices in (("token_slots", slots), ("token_columns", [self.tokens[s] - start for s in slots])):
            self._layer.register_buffer(name, torch.tensor(indices, dtype=torch.long, device=device), persistent=False)
