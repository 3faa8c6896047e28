"""What generation needs to know of a transformers model, and how to call it."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from fullpipe.errors import FullpipeError
from fullpipe.generation.scheduled_batch import KVCacheSpec
from fullpipe.generation.settings import generation_defaults, stop_tokens
from fullpipe.models import compat

_POSITION_LIMIT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "floor_scale")


class ModelInfo:
    """Refuses a model that caches more than keys and values for each token and a recurrent state for each request."""

    def __init__(self, model: Any, device: torch.device) -> None:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        config = model.config.get_text_config(decoder=True)
        self.model_type, self.device = model.config.model_type, device
        self.vocab_size: int = config.vocab_size
        self.max_positions = min(_position_limits(config), default=None)
        self._model, self.config = model, model.config
        self._accepted = set(inspect.signature(model.forward).parameters)
        self.cache_layers = self._empty_cache_layers(model.config)
        if not (names := [name for name in ("cache", "past_key_values", "cache_params") if name in self._accepted]):
            raise self.unsupported_error("its forward takes no cache")
        self.cache_argument = names[0]
        self.recurrent_layers = [index for index, layer in enumerate(self.cache_layers) if compat.has_state(layer)]
        windows = {
            index: getattr(layer, "sliding_window", None)
            for index, layer in enumerate(self.cache_layers)
            if isinstance(layer, DynamicLayer)
        }
        self.cache_spec = KVCacheSpec(tuple(dict.fromkeys(windows.values())), bool(self.recurrent_layers))
        self.layer_groups = {index: self.cache_spec.windows.index(window) for index, window in windows.items()}
        # Attention is given a latent model's keys expanded, and the model's own cache holds far less.
        self._may_pack = "position_ids" in self._accepted and not (
            self.cache_spec.recurrent or getattr(config, "kv_lora_rank", None)
        )
        self.uses_packed_forward = False

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The model's end-of-sequence ids as they are now. Loading data or a checkpoint may add to them."""
        return stop_tokens(getattr(self._model, "generation_config", None), self.config)

    @property
    def generation_defaults(self) -> dict[str, float]:
        """The sampling options that the model's generation_config.json sets. An adapter's file replaces its base's."""
        return generation_defaults(getattr(self._model, "generation_config", None), self.config)

    def forward_modes(self, own_attention: bool) -> Iterator[None]:
        """Take on each way to run a turn, the fastest first."""
        for packs in (True, False) if own_attention and self._may_pack else (False,):
            self.uses_packed_forward = packs
            yield
        if self.cache_spec.recurrent:
            self.cache_spec = self.cache_spec._replace(unchunked_prefill=True)
            yield

    def accepted_arguments(self, **arguments: Any) -> dict[str, Any]:
        """Those that its forward takes."""
        return {name: value for name, value in arguments.items() if name in self._accepted}

    def cache_group_of(self, attention: Any) -> int:
        """A layer that the cache does not list must keep all its keys."""
        kind = self.layer_groups.get(getattr(attention, "layer_idx", -1))
        return self.cache_spec.windows.index(None) if kind is None else kind

    def unsupported_error(self, reason: str) -> FullpipeError:
        return FullpipeError(
            f"this {self.model_type} model cannot generate through a pipeline: {reason}; "
            "save it with save_pretrained and generate with transformers."
        )

    def _empty_cache_layers(self, config: Any) -> list[Any]:
        try:
            layers = DynamicCache(config=config).layers
        except Exception as error:
            raise self.unsupported_error(f"it has a cache of its own kind ({error!r})") from error
        if others := sorted({type(layer).__name__ for layer in layers} - compat.PAGEABLE_LAYERS):
            raise self.unsupported_error(
                f"its cache holds more than keys, values and a recurrent state ({', '.join(others)})"
            )
        return list(layers)


def _position_limits(config: Any) -> Iterator[int]:
    """Past `floor_scale`, or longrope's first length, a long row would change the result of the rows beside it."""
    limits = [getattr(config, name, None) for name in _POSITION_LIMIT_FIELDS]
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in (rope, *rope.values()):
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
            limits.append(kind.get("original_max_position_embeddings"))
    return (limit for limit in limits if isinstance(limit, int) and limit > 0)
