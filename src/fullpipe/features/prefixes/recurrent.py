"""The state of recurrent layers, which passes from a run of tokens to each run that continues it."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.errors import FullpipeError
from fullpipe.models.blocks import CACHE_NAMES, calls_attention, get_output_hidden, replace_output_hidden
from fullpipe.models.tensors import map_tensors
from fullpipe.models.wrapping import Around, wrap_innermost

States = dict[Any, Tensor]


class StateCache:
    """A differentiable stand-in for transformers' `Cache`, whose recurrent states are written in place."""

    def __init__(self, previous: States) -> None:
        self._previous = previous
        self.updated: States = {}

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._previous.get(("conv", layer_idx, state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **unused: Any
    ) -> Tensor:
        previous = self.get_conv_state(layer_idx, state_idx)
        inputs = inputs if previous is None else torch.cat([previous, inputs], -1)
        self.updated["conv", layer_idx, state_idx] = inputs[..., -conv_kernel_size:].clone()
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._previous.get(("recurrent", layer_idx, state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **unused: Any) -> Tensor:
        self.updated["recurrent", layer_idx, state_idx] = state.clone()  # it may be a view of all chunks' states
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Returns the key and value as they are, since attention reads the prefixes' where they lie."""
        return key, value


class ForkingCache(StateCache):
    """The caches of a row's runs of tokens, with their lengths. A recurrent layer that gets it runs once for each."""

    def __init__(self, runs: Sequence[tuple[int, StateCache]]) -> None:
        super().__init__({})
        self.runs = runs


def find_mixers(blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """Returns the blocks' recurrent layers: the innermost modules that take a cache, and are no attention."""

    def takes_cache(module: nn.Module) -> bool:
        return _cache_parameter(type(module)) is not None

    found = (module for block in blocks for child in block.children() for module in child.modules())
    innermost = (module for module in found if takes_cache(module) and sum(map(takes_cache, module.modules())) == 1)
    return [module for module in innermost if not calls_attention(module)]


def install_forks(blocks: Sequence[nn.Module]) -> None:
    """Makes the blocks' recurrent layers follow a `ForkingCache`."""
    for mixer in find_mixers(blocks):
        wrap_innermost(mixer, Around(_run_each_run))


def _run_each_run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    forking = next((value for value in (*args, *kwargs.values()) if isinstance(value, ForkingCache)), None)
    if forking is None:
        return forward(*args, **kwargs)
    lengths, splits, results = [length for length, _ in forking.runs], dict[Tensor, Sequence[Tensor]](), []

    def part_of(index: int, value: Any) -> Any:
        def split(tensor: Tensor) -> Tensor:
            if tensor.shape[:2] != (1, sum(lengths)):
                return tensor
            if tensor not in splits:  # once, so that the backward joins the gradients in one op
                splits[tensor] = torch.split(tensor, lengths, 1)
            return splits[tensor][index]

        return forking.runs[index][1] if value is forking else map_tensors(split, value)

    for index in range(len(lengths)):
        named = {name: part_of(index, value) for name, value in kwargs.items()}
        results.append(forward(*(part_of(index, value) for value in args), **named))
    return replace_output_hidden(results[0], torch.cat(list(map(get_output_hidden, results)), 1))


def call_with_cache(block: nn.Module, state_cache: StateCache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (parameter := _cache_parameter(type(block))) is None:
        raise FullpipeError(f"its {type(block).__name__} takes no cache")
    position, name = parameter
    if position < len(args):
        return block(*args[:position], state_cache, *args[position + 1 :], **kwargs)
    return block(*args, **kwargs | {name: state_cache})


def _find_cache_parameter(module_class: Any) -> tuple[int, str] | None:
    """Returns the position and name of the parameter by which a module's forward takes its cache."""
    names = list(inspect.signature(module_class.forward).parameters)[1:]
    return next(((position, name) for position, name in enumerate(names) if name in CACHE_NAMES), None)


_cache_parameter: Callable[[Any], tuple[int, str] | None] = cache(_find_cache_parameter)
