"""Which tokens' rows of the embedding and the head an adapter trains: peft's `trainable_token_indices`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.targets import matches_suffix
from fullpipe.models.parts import embedding_and_head_names, get_vocab_size
from fullpipe.models.wrapping import Wrapper, find_wrapper, wrap

_DELTA_NAME = (
    "trainable_tokens_delta"  # peft's name for the rows. They replace the frozen ones, and are not added to them.
)


def is_token_rows(name: str) -> bool:
    return _DELTA_NAME in name.split(".")


def flatten_token_indices(indices: Sequence[int] | Mapping[str, Sequence[int]] | None) -> list[int]:
    """The tokens in a config's `trainable_token_indices`, in the order of their rows."""
    lists = indices.values() if isinstance(indices, Mapping) else [indices or ()]
    return list(dict.fromkeys(token for own in lists for token in own))


def frozen_weight_and_tokens(model: Any, name: str) -> tuple[str, list[int]]:
    """For an adapter's rows, the name of the frozen matrix whose rows they replace, and their tokens."""
    layer, _, adapter = name.partition(f".{_DELTA_NAME}.")
    return f"{layer}.base_layer.weight", list(model.get_submodule(layer).token_indices[adapter])


def _trained_tokens(model: Any, config: Any) -> dict[str, list[int]]:
    """The tokens whose rows an adapter trains, for each of the embedding and the head that it leaves frozen otherwise.

    `model` is the transformers model, with or without the adapter's layers.
    """
    from peft.tuners.tuners_utils import check_target_module_exists

    ends, given = embedding_and_head_names(model), config.trainable_token_indices or []
    given = given if isinstance(given, dict) else {ends[0]: given}
    tokens = {end: next((list(own) for key, own in given.items() if matches_suffix(end, [key])), []) for end in ends}
    whole = [end for end in ends if matches_suffix(end, config.modules_to_save or ())]
    adapted = {*whole, *(end for end in ends if check_target_module_exists(config, end))}
    if len(ends) == 2 and getattr(model.config, "tie_word_embeddings", False):
        embedding, head = ends
        # peft puts a tied embedding's rows on the head too, which it can do only if the head has nothing else.
        if head in adapted or (embedding in adapted and config.ensure_weight_tying):
            return {}
        tokens[head] = tokens[head] or tokens[embedding]
    return {
        end: tokens[end] for end in ends if end not in adapted and _supports_trainable_tokens(_frozen_layer(model, end))
    }


def add_trainable_tokens(base: Any, config: Any, tokens: Sequence[int]) -> None:
    """Make the config of an adapter on `base` train these tokens' rows too. They come after those that it has."""
    if not tokens:
        return
    if max(tokens) >= get_vocab_size(base):
        raise FullpipeError(
            f"trainable_tokens has {max(tokens)}, but this model has {get_vocab_size(base):,} tokens; use ids below that."
        )
    trained, given = _trained_tokens(base, config), config.trainable_token_indices
    head = embedding_and_head_names(base)[1:]
    if (
        head
        and not _supports_trainable_tokens(base.get_submodule(head[0]))
        and not matches_suffix(head[0], config.modules_to_save or ())
    ):
        raise FullpipeError(
            f"peft cannot train the rows of the tokens {list(tokens)} in this model's {head[0]}, which is more than a "
            f"linear layer; train it whole, with modules_to_save={head[0]!r}."
        )
    if any(set(tokens) - set(own) for own in trained.values()):
        kept = given if isinstance(given, dict) else {}
        kept = {key: own for key, own in kept.items() if not any(matches_suffix(end, [key]) for end in trained)}
        config.trainable_token_indices = kept | {
            end: [*own, *sorted(set(tokens) - set(own))] for end, own in trained.items()
        }


def untrainable_tokens(model: Any, tokens: Sequence[int]) -> list[int]:
    """Those of `tokens` that have a row which a PEFT model's adapter cannot change."""
    config = model.active_peft_config
    if not hasattr(config, "trainable_token_indices"):  # a method other than LoRA
        return []
    trained = _trained_tokens(model.get_base_model(), config).values()
    return sorted({token for token in tokens for own in trained if token not in own})


def check_tokens_are_trained(model: Any, tokens: Sequence[int]) -> None:
    """For a model to which fullpipe adds no adapter, and so can add no rows."""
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


def _supports_trainable_tokens(layer: nn.Module) -> bool:
    """Whether peft's trainable tokens keep what a layer computes. They replace its forward by a plain one."""
    if isinstance(layer, nn.Embedding):
        plain = type(layer).forward is nn.Embedding.forward or hasattr(layer, "embed_scale")
        return plain and layer.max_norm is None and not layer.scale_grad_by_freq
    return type(layer).forward is nn.Linear.forward


def wrap_trainable_tokens(model: Any) -> None:
    """A layer with rows of an unusual kind, such as merged ones, keeps peft's own forward."""
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer: Any = getattr(end, "token_adapter", None)
        if layer is None or layer.merged or find_token_rows(end) or not _supports_trainable_tokens(layer.base_layer):
            continue
        adapters = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
        if len(adapters) == 1:
            kind = _TrainableEmbeddingRows if isinstance(layer.base_layer, nn.Embedding) else TrainableHeadRows
            wrap(end, kind(layer, adapters[0]))


def find_token_rows(layer: Any) -> "TrainableRows | None":
    return find_wrapper(layer, TrainableRows) if hasattr(layer, "token_adapter") else None


def find_head_rows(layer: Any) -> "TrainableHeadRows | None":
    return rows if isinstance(rows := find_token_rows(layer), TrainableHeadRows) else None


class TrainableRows(Wrapper):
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


class _TrainableEmbeddingRows(TrainableRows):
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


class TrainableHeadRows(TrainableRows):
    """Adds to a token's logit the product of the hidden state with the difference between its two rows."""

    # The frozen rows of `tokens`. They are set under vocabulary parallelism, where the last stage lacks the matrix.
    frozen_rows: Tensor | float = 0.0
    _replicate: Callable[[Tensor], Tensor] | None = None

    def __init__(self, layer: Any, adapter: str) -> None:
        super().__init__(layer, adapter)
        self._register_indices(0, len(self.base.weight), torch.device("cpu"))

    def set_vocab_shard(self, start: int, length: int, replicate: Callable[[Tensor], Tensor]) -> None:
        """The frozen layer holds only this part of the vocabulary. `replicate` all-reduces the rows' gradient."""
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
        """[..., tokens]: what the adapter adds to each of its tokens' logits. It needs `frozen_rows`."""
        return nn.functional.linear(hidden, self.rows - self.frozen_rows) * self.enabled

    def one_hot(self, start: int, like: Tensor) -> Tensor:
        """[rows, tokens]: the matrix that takes `corrections` to the logits of `like`, the head's rows from `start`."""
        vocabulary = torch.arange(start, start + len(like), device=like.device)
        return (vocabulary[:, None] == torch.tensor(self.tokens, device=like.device)).to(like.dtype)

    def _register_indices(self, start: int, length: int, device: torch.device) -> None:
        slots = [slot for slot, token in enumerate(self.tokens) if start <= token < start + length]
        for name, indices in (("token_slots", slots), ("token_columns", [self.tokens[s] - start for s in slots])):
            self._layer.register_buffer(name, torch.tensor(indices, dtype=torch.long, device=device), persistent=False)
