"""What generation needs to know of a transformers model: its cache layers, its limits and its generation config."""

import inspect
import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from fullpipe.errors import FullpipeError
from fullpipe.generation.paged.arguments import AttentionShape, PagedKernel
from fullpipe.generation.paged.choice import choose_kernel
from fullpipe.generation.scheduled_batch import KVCacheSpec
from fullpipe.models import compat
from fullpipe.models.loading.stop_tokens import token_list

_POSITION_LIMIT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "floor_scale")
# The options that generation_config.json gives defaults for, each with its bounds.
_DEFAULT_BOUNDS = {
    "temperature": (0, math.inf),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "max_new_tokens": (1, math.inf),
}


class ModelInfo:
    """A model's cache layout and limits. It refuses a model that caches more than keys, values and recurrent states."""

    def __init__(self, model: Any, device: torch.device) -> None:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._model, self.config = model, model.config
        self._text_config = model.config.get_text_config(decoder=True)
        self.model_type, self.device = model.config.model_type, device
        self.vocab_size: int = self._text_config.vocab_size
        self.max_positions = min(_position_limits(self._text_config), default=None)
        self._accepted = set(inspect.signature(model.forward).parameters)
        try:
            self.cache_layers: list[Any] = list(DynamicCache(config=self.config).layers)  # which stay empty
        except Exception as error:
            raise self.unsupported_error(f"it has a cache of its own kind ({error!r})") from error
        if others := ", ".join(sorted({type(layer).__name__ for layer in self.cache_layers} - compat.PAGEABLE_LAYERS)):
            raise self.unsupported_error(f"its cache holds more than keys, values and a recurrent state ({others})")
        names = [name for name in ("cache", "past_key_values", "cache_params") if name in self._accepted]
        if not names:
            raise self.unsupported_error("its forward takes no cache")
        self.cache_argument = names[0]
        self.recurrent_layers = [at for at, layer in enumerate(self.cache_layers) if compat.has_recurrent_state(layer)]
        attention = {at: layer for at, layer in enumerate(self.cache_layers) if isinstance(layer, DynamicLayer)}
        windows = {index: getattr(layer, "sliding_window", None) for index, layer in attention.items()}
        self.cache_spec = KVCacheSpec(tuple(dict.fromkeys(windows.values())), bool(self.recurrent_layers))
        self.layer_groups = {index: self.cache_spec.windows.index(window) for index, window in windows.items()}
        self.uses_packed_forward = False
        self.is_fused = False  # whether norms, rotary embeddings and activations run compiled
        self.attention_shapes: dict[AttentionShape, None] = {}  # those that this rank's packed passes have met
        self._kernels: dict[AttentionShape, PagedKernel | None] = {}

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The model's end-of-sequence ids as they are now. Loading data or a checkpoint may add to them."""
        return read_stop_tokens(getattr(self._model, "generation_config", None), self._text_config)

    @property
    def generation_defaults(self) -> dict[str, float]:
        """The sampling options that the model's generation_config.json sets. An adapter's file replaces its base's."""
        return read_generation_defaults(getattr(self._model, "generation_config", None), self._text_config)

    def forward_modes(self, has_fullpipe_attention: bool) -> Iterator[None]:
        """Switches this object to each possible mode in turn, and yields: packed, padded, then unchunked prefill."""
        # Under latent attention, the attention function gets expanded keys, and the model's own cache holds far less.
        is_latent = getattr(self._text_config, "kv_lora_rank", None)
        can_pack = "position_ids" in self._accepted and not (self.cache_spec.recurrent or is_latent)
        for packed in (True, False) if has_fullpipe_attention and can_pack else (False,):
            self.uses_packed_forward = packed
            yield
        if self.cache_spec.recurrent:
            self.cache_spec = self.cache_spec._replace(unchunked_prefill=True)
            yield

    def choose_paged_kernels(self) -> bool:
        """Picks a kernel for each shape of attention that has run. Returns whether each has one."""
        self._kernels = {shape: choose_kernel(shape, self.device) for shape in self.attention_shapes}
        return all(self._kernels.values())

    def kernel_for(self, shape: AttentionShape) -> PagedKernel | None:
        """Returns the paged kernel for a layer, or None if its keys are gathered."""
        self.attention_shapes[shape] = None
        return self._kernels.get(shape) if self.cache_spec.paged else None

    def accepted_arguments(self, **arguments: Any) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name in self._accepted}

    def cache_group_of(self, attention: Any) -> int:
        """Returns an attention module's cache group. A layer that the model's cache does not list keeps all keys."""
        group = self.layer_groups.get(getattr(attention, "layer_idx", -1))
        return self.cache_spec.windows.index(None) if group is None else group

    def unsupported_error(self, reason: str) -> FullpipeError:
        return FullpipeError(
            f"this {self.model_type} model cannot generate through a pipeline: {reason}; "
            "save it with save_pretrained and generate with transformers."
        )


def read_stop_tokens(settings: Any, text_config: Any) -> frozenset[int]:
    """Returns the end-of-sequence ids of the GenerationConfig `settings`, or else those of the model's config."""
    for source in (settings, text_config):
        given = getattr(source, "eos_token_id", None)
        if given is None:
            continue
        if not all(isinstance(token, Integral) for token in token_list(given)):
            raise _invalid_config_error("eos_token_id", given, "a token id or a list of them")
        return frozenset(int(token) for token in token_list(given) if token >= 0)  # some write -1 for none
    return frozenset()


def read_generation_defaults(settings: Any, text_config: Any) -> dict[str, float]:
    """Returns the sampling options that the GenerationConfig `settings` sets. Raises FullpipeError for a bad one."""
    defaults: dict[str, float] = {}
    for name, (least, most) in _DEFAULT_BOUNDS.items():
        value = getattr(settings, name, None)
        # transformers copies fields of the same name from the model's config, where top_k counts routed experts.
        if value is None or value == getattr(text_config, name, None):
            continue
        if type(value) not in (int, float) or not least <= value <= most or value == math.inf:
            bounds = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
            raise _invalid_config_error(name, value, f"a number {bounds}")
        defaults[name] = max(0, int(value)) if name in ("top_k", "max_new_tokens") else float(value)
    do_sample = getattr(settings, "do_sample", None)
    if do_sample not in (None, True, False):
        raise _invalid_config_error("do_sample", do_sample, "true or false")
    if do_sample is not None and not do_sample:  # which means greedy, as in transformers
        defaults["temperature"] = 0.0
    return defaults


def _position_limits(config: Any) -> Iterator[int]:
    """Yields the config's limits on length. Past `floor_scale` or longrope's first, a row would affect the others."""
    limits = [getattr(config, name, None) for name in _POSITION_LIMIT_FIELDS]
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            limits.append(parameters.get("original_max_position_embeddings"))
    return (limit for limit in limits if isinstance(limit, int) and limit > 0)


def _invalid_config_error(name: str, value: object, wanted: str) -> FullpipeError:
    return FullpipeError(f"the model's generation_config.json has {name}={value!r:.60}; make it {wanted}.")
