"""Runs a part of an nn.Sequential. Its layers are the blocks, and tensors or tuples of them pass between stages."""

from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from fullpipe.errors import FullpipeError
from fullpipe.models.op_context import op_context
from fullpipe.models.tensors import iter_tensors, map_tensors
from fullpipe.stages.blocks import run_block
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import StageSpec

# A boundary's structure goes ahead of its tensors, as one code an item. A code from 0 up is a tuple of that length.
_NONE, _CONSTANT, _VARIABLE, _LIST = -1, -2, -3, -4


class SequentialCut:
    def __init__(self, model: nn.Module, stage: StageSpec, dtype: torch.dtype | None) -> None:
        self.last, self.context = stage.last, op_context(model)
        self._layers = list(cast(nn.Sequential, model))
        self._stage, self._dtype = stage, dtype
        self._needs_closure_check = True

    def specs(self, microbatch: Microbatch, output: bool) -> None:
        """Returns None: what a layer returns is not known ahead, so each message announces its shapes."""

    def __call__(
        self, inputs: list[Tensor], microbatch: Microbatch, enter_head: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        stage = self._stage
        if stage.first:
            value = _cast_floats(microbatch.inputs["inputs"], self._dtype)
        elif inputs[0].is_floating_point():
            value = inputs[0]
        else:
            value = _unflatten(iter(inputs[0].tolist()), iter(inputs[1:]))
        for index in stage.blocks:
            # A layer may change its input in place, and the second run needs that input as it was.
            layer = _with_cloned_input(self._layers[index]) if index in stage.recomputed else self._layers[index]
            value = run_block(layer, value, self.context, stage, microbatch.seed, index)
        if self.last:
            assert stage.loss_fn is not None
            outputs = [stage.loss_fn(_cast_floats(value, self._dtype and torch.float32), microbatch.inputs["targets"])]
        elif isinstance(value, Tensor) and value.requires_grad and value.is_floating_point():
            outputs = [value]  # the usual boundary needs no codes
        else:
            codes: list[int] = []
            tensors = list(_flatten(value, codes))
            outputs = [torch.tensor(codes), *tensors]
        if self._needs_closure_check and torch.is_grad_enabled():
            self._check_no_closure_weights(list(iter_tensors(value)))
            self._needs_closure_check = False
        return outputs

    def _check_no_closure_weights(self, outputs: list[Tensor]) -> None:
        """Raises FullpipeError if a layer reads a weight through a closure, as it would train an unseen copy."""
        blocks = self._stage.blocks
        registered = {weight for index in blocks for weight in self._layers[index].parameters()}
        nodes, seen = [output.grad_fn for output in outputs], set()
        while nodes:
            node = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [child for child, _ in node.next_functions]
                leaf = getattr(node, "variable", None)
                if isinstance(leaf, nn.Parameter) and leaf not in registered:
                    raise FullpipeError(
                        f"layers {blocks.start} to {blocks.stop - 1} read a weight of shape "
                        f"{tuple(leaf.shape)} that none of them holds; register it in the layer that uses it."
                    )


def _with_cloned_input(layer: nn.Module) -> Callable[[Any], Any]:
    return lambda value: layer(map_tensors(Tensor.clone, value))


def _cast_floats(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def _flatten(value: Any, codes: list[int]) -> Iterator[Tensor]:
    """Yields the tensors in a nested value, and appends the codes for its structure to `codes`."""
    if isinstance(value, Tensor):
        codes.append(_VARIABLE if value.requires_grad else _CONSTANT)
        yield value
    elif type(value) in (tuple, list):
        codes += [_LIST, len(value)] if isinstance(value, list) else [len(value)]
        for item in value:
            yield from _flatten(item, codes)
    elif value is None:
        codes.append(_NONE)
    else:
        raise FullpipeError(f"a {type(value).__name__} cannot cross between stages; return tensors, or tuples of them.")


def _unflatten(codes: Iterator[int], tensors: Iterator[Tensor]) -> Any:
    code = next(codes)
    if code >= 0:
        return tuple(_unflatten(codes, tensors) for _ in range(code))
    if code == _LIST:
        return list(_unflatten(codes, tensors))
    if code == _NONE:
        return None
    return next(tensors) if code == _VARIABLE else next(tensors).detach()
