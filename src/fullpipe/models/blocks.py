"""Finds a model's list of transformer blocks, and intercepts the calls that the model's forward makes to them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor, nn

from fullpipe.errors import FullpipeError

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # the parameters by which a forward takes its cache

# Called in place of a block, with the block's index and the arguments that the model passed.
BlockCallHandler = Callable[[int, tuple[Any, ...], dict[str, Any]], Any]


def find_blocks_name(model: nn.Module) -> str:
    """Returns the name of the ModuleList with the most parameters, searching the text decoder first."""
    decoder: nn.Module = getattr(model, "get_decoder", lambda: model)()
    for root in (decoder, model):
        lists = [module for module in root.modules() if isinstance(module, nn.ModuleList) and len(module)]
        if lists:
            largest = max(lists, key=lambda module: sum(weight.numel() for weight in module.parameters()))
            return next(str(name) for name, module in model.named_modules() if module is largest)
    raise FullpipeError(f"{type(model).__name__} cannot be cut: it holds no nn.ModuleList of blocks.")


def calls_attention(module: nn.Module) -> bool:
    """Returns whether the module's own forward calls transformers' attention interface."""
    return "ALL_ATTENTION_FUNCTIONS" in global_names(type(module).forward)


@cache
def global_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code.co_names if code else ()


def get_input_hidden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def call_with_hidden(block: Callable[..., Any], hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a block with the given arguments, but with `hidden` in place of their hidden state."""
    return block(hidden, *args[1:], **kwargs) if args else block(**{**kwargs, "hidden_states": hidden})


def get_output_hidden(result: Any) -> Any:
    """Returns the hidden state in a block's result, which may be a tensor or a tuple."""
    return result[0] if isinstance(result, tuple | list) else result


def replace_output_hidden(result: Any, hidden: Tensor) -> Any:
    return (hidden, *result[1:]) if isinstance(result, tuple | list) else hidden


class BlockProxy:
    """A stand-in that looks like a block to the model's forward, but passes each call to a `BlockCallHandler`."""

    __slots__ = ("_block", "_handler", "_index")

    def __init__(self, block: nn.Module, index: int, handler: BlockCallHandler) -> None:
        self._block = block
        self._index = index
        self._handler = handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handler(self._index, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._block)  # some models choose a block's mask by isinstance


class InterceptedBlocks:
    """A model's blocks, and a context in which its forward calls `handler` in place of each of them."""

    def __init__(self, model: nn.Module, name: str, handler: BlockCallHandler) -> None:
        parent, _, self._attribute = name.rpartition(".")
        self._parent = model.get_submodule(parent)
        self.blocks: Sequence[nn.Module] = list(getattr(self._parent, self._attribute))
        self._proxies = [BlockProxy(block, index, handler) for index, block in enumerate(self.blocks)]

    @contextmanager
    def intercept(self, after: Callable[[Any], None]) -> Iterator[None]:
        """Swaps the blocks for proxies. `after` gets the output of the module that holds the blocks."""
        hook = self._parent.register_forward_hook(lambda module, args, output: after(output))
        # An instance attribute hides the registered submodule of the same name and leaves it registered.
        vars(self._parent)[self._attribute] = self._proxies
        try:
            yield
        finally:
            hook.remove()
            del vars(self._parent)[self._attribute]
