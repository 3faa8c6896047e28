"""Learns a model's structure from one pass of its own forward, on a few tokens and without its weights.

The pass checks that every block runs once, in order, on the very tensor that the previous block returned. Any other
weight or value that reaches a block or the head from another segment becomes a `CutConstraint`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fullpipe.costs.partition import PassTimes
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.lora import warn_unadapted
from fullpipe.models.adapters.targets import name_in_block
from fullpipe.models.attention_backend import use_cpu_attention
from fullpipe.models.balance import get_router_logits
from fullpipe.models.blocks import (
    InterceptedBlocks,
    call_with_hidden,
    find_blocks_name,
    get_input_hidden,
    get_output_hidden,
    replace_output_hidden,
)
from fullpipe.models.classifiers import dummy_labels
from fullpipe.models.inspection.dataflow import PRELUDE, DataflowTracer
from fullpipe.models.inspection.structure import PROBE_SHAPE, CutConstraint, ModelStructure, ShapeTemplate, TensorSpec
from fullpipe.models.tensors import copy_with_tensors, placeholder_like, state_with_aliases

_SECOND_SHAPE = (2, 11)  # other primes than PROBE_SHAPE's
_DIM_NAMES = {(3, 2): "rows", (7, 11): "length", (21, 22): "tokens"}  # by a dimension's size in the two passes
_LEADING_DIMS: dict[tuple[int, ...], tuple[str, ...]] = {(3, 7): ("rows", "length"), (21,): ("tokens",)}


def probe_structure(model: nn.Module, dtypes: dict[str, torch.dtype]) -> ModelStructure:
    """Returns a model's structure, given each weight's compute dtype. Raises FullpipeError if it cannot be cut."""
    state = state_with_aliases(model)
    cpu = torch.device("cpu")
    weights = {name: placeholder_like(tensor, 0.0, dtypes[name], cpu) for name, (tensor, _) in state.items()}
    blocks_name = find_blocks_name(model)
    # Persistent buffers outside the blocks are on every rank, so reading them constrains no cut.
    registered_in = {name: _registering_blocks(names, blocks_name) for name, (_, names) in state.items()}
    tracked = {name: w for name, w in weights.items() if isinstance(w, nn.Parameter) or None not in registered_in[name]}
    weightless = use_cpu_attention(copy_with_tensors(model, weights).to("cpu"))
    run_pass = partial(_ProbePass, weightless, blocks_name, tracked)
    first_pass = run_pass(PROBE_SHAPE)
    templates = _boundary_templates(first_pass, run_pass)

    tracer, blocks = first_pass.tracer, len(first_pass.result_lengths)
    bypassed = _bypassed_adapters(state, tracer)
    trained = {name for name, (tensor, _) in state.items() if tensor.requires_grad}
    if bypassed and trained and not trained & tracer.readers.keys():
        raise FullpipeError(
            f"nothing would be trained: this {first_pass.model_type} model uses {', '.join(sorted(bypassed))} without "
            "calling its adapter; name other layers in lora_targets, and this one in modules_to_save."
        )
    warn_unadapted(model, bypassed)
    owners = {name: frozenset(range(PRELUDE, blocks + 1)) for name in state}
    name_of = first_pass.segment_name
    constraints = [
        CutConstraint(source, target, f"{name_of(target)} uses a value made by {name_of(source)}")
        for source, target in sorted(tracer.crossings)
    ]
    for name in tracked:
        outside_readers = tracer.readers[name] & {PRELUDE, blocks} if None in registered_in[name] else set()
        in_blocks = {block for block in registered_in[name] if block is not None}
        owners[name] = frozenset(in_blocks | outside_readers or {PRELUDE})
        for reader in sorted(tracer.readers[name] - owners[name]):
            constraints.append(CutConstraint(min(owners[name]), reader, f"{name_of(reader)} reads the weight {name}"))
    return ModelStructure(
        model_type=first_pass.model_type,
        blocks_name=blocks_name,
        result_lengths=tuple(first_pass.result_lengths),
        boundaries=tuple(templates[: blocks + 1]),
        owners=owners,
        constraints=tuple(constraints),
        work=_estimate_work(model, tracer, owners, blocks),
        # Most losses drop each row's first label, but a few decoders expect shifted labels.
        shifts_labels=tracer.label_counts[:1] != [PROBE_SHAPE[0] * PROBE_SHAPE[1]],
        routers=tuple(zip(first_pass.router_blocks, templates[blocks + 1 :], strict=True)),
    )


def _boundary_templates(first_pass: "_ProbePass", run_pass: Callable[..., "_ProbePass"]) -> list[ShapeTemplate]:
    """Returns the shape template of each tensor that crosses a cut. An unusual shape takes a second pass."""
    specs = first_pass.boundary_specs
    if all(shape[:-1] in _LEADING_DIMS for shape, _ in specs):  # the last size is the model's width, even if it is 7
        return [ShapeTemplate((*_LEADING_DIMS[shape[:-1]], shape[-1]), dtype) for shape, dtype in specs]
    templates = []
    are_alike = len(set(specs)) == len(set(first_pass.result_lengths)) == 1 and not first_pass.router_blocks
    second_pass = run_pass(_SECOND_SHAPE, one_block=are_alike)
    for (shape, dtype), (second, _) in zip(specs, second_pass.boundary_specs, strict=True):
        # Each size must be constant or the micro-batch's rows, length or tokens. Padding and extra tokens are neither.
        sizes = tuple(a if a == b else _DIM_NAMES.get((a, b), "") for a, b in zip(shape, second, strict=False))
        follows_batch = "tokens" in sizes or ("rows" in sizes and "length" in sizes)
        if len(shape) != len(second) or "" in sizes or not follows_batch:
            first_pass.refuse(
                f"for input_ids of shape {PROBE_SHAPE} its blocks pass on {shape}, by no rule that is known"
            )
        templates.append(ShapeTemplate(sizes, dtype))
    return templates


def _bypassed_adapters(names: Iterable[str], tracer: DataflowTracer) -> set[str]:
    """Returns the LoRA layers whose base weight was read although their adapter's weights were not."""
    layers = {name.partition(".lora_B.")[0] for name in names if ".lora_B." in name}
    layers -= {name.partition(".lora_B.")[0] for name in tracer.readers}
    return {name_in_block(layer) for layer in layers if f"{layer}.base_layer.weight" in tracer.readers}


def _registering_blocks(names: list[str], blocks_name: str) -> set[int | None]:
    """Returns the blocks in which a weight with these names is registered. None stands for outside the blocks."""
    prefix = blocks_name + "."
    return {int(name.removeprefix(prefix).split(".")[0]) if name.startswith(prefix) else None for name in names}


def _estimate_work(
    model: Any, tracer: DataflowTracer, owners: dict[str, frozenset[int]], blocks: int
) -> tuple[PassTimes, ...]:
    """Returns each segment's multiply-adds per token: one for each matrix element that a token is multiplied with."""
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    used, trained = [0.0] * (blocks + 2), [0.0] * (blocks + 2)
    for name, weight in model.named_parameters():
        size = float(weight.numel())
        if isinstance(top_k, int) and weight.ndim == 3 and "experts" in name:
            size *= top_k / weight.shape[0]
        for segment in owners[name] & tracer.readers[name]:
            cost = weight.shape[-1] if (name, segment) in tracer.lookups else size
            used[segment - PRELUDE] += cost
            trained[segment - PRELUDE] += cost * weight.requires_grad
    return tuple(PassTimes(forward, forward, weight) for forward, weight in zip(used, trained, strict=True))


class _ProbePass:
    """One forward pass with every block intercepted, and what it showed.

    With `one_block` only the first block runs, and each later one returns the same result.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks_name: str,
        weights: dict[str, Tensor],
        shape: tuple[int, int],
        one_block: bool = False,
    ) -> None:
        self._one_block = one_block
        self._result: Any = None
        self.tracer = DataflowTracer(weights)
        self.model_type: str = getattr(model.config, "model_type", "") or type(model).__name__
        self.result_lengths: list[int | None] = []
        self.boundary_specs: list[TensorSpec] = []  # the input of each block and of the head, then each router's logits
        self.router_blocks: list[int] = []  # the block of each router
        self._blocks = InterceptedBlocks(model, blocks_name, self._run_block)
        self._hidden: Tensor | None = None
        ids = torch.arange(shape[0] * shape[1]).view(shape) % 2
        if any(module.training and getattr(module, "layerdrop", 0) for module in model.modules()):
            self.refuse("it skips blocks at random; set its layerdrop to 0")
        try:
            intercepted = self._blocks.intercept(self._after_blocks)
            with torch.random.fork_rng(devices=[]), torch.no_grad(), intercepted, self.tracer:
                model(input_ids=ids, labels=dummy_labels(model, ids), use_cache=False)
        except FullpipeError:
            raise
        except Exception as error:
            cause = (str(error).strip().splitlines() or [""])[0]
            self.refuse(f"its forward fails on input_ids and labels alone ({type(error).__name__}: {cause})")
        if len(self.result_lengths) < len(self._blocks.blocks):
            self.refuse(f"its forward never calls block {len(self.result_lengths)}")
        for segment in self.tracer.unregistered_readers:
            self.refuse(f"{self.segment_name(segment)} reads a weight that it does not hold; register the weight in it")

    def segment_name(self, segment: int) -> str:
        return {PRELUDE: "the embedding", len(self._blocks.blocks): "the head"}.get(segment, f"block {segment}")

    def _run_block(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, expected = get_input_hidden(args, kwargs), len(self.result_lengths)
        if index < expected:
            self.refuse(f"block {index} runs more than once")
        if index > expected:
            self.refuse(f"its forward skips block {expected}")
        if not isinstance(hidden, Tensor):
            self.refuse(f"the first argument of block {index} is no tensor")
        if index and (hidden is not self._hidden or hidden in self.tracer.written_outside_blocks):
            self.refuse(f"block {index} does not run on the very tensor that block {index - 1} returned")
        self.boundary_specs.append(_spec_of(hidden))
        self.tracer.segment = index
        if not (index and self._one_block):
            received = self.tracer.new_boundary_tensor(hidden)
            self._result = call_with_hidden(self._blocks.blocks[index], received, args, kwargs)
        result = self._result
        self._hidden = get_output_hidden(result)
        if not isinstance(self._hidden, Tensor):
            self.refuse(f"block {index} returns no tensor")
        self.result_lengths.append(None if result is self._hidden else len(result))
        if index + 1 < len(self._blocks.blocks):
            self.tracer.segment = PRELUDE
            return result
        self.tracer.segment = index + 1
        self.boundary_specs.append(_spec_of(self._hidden))
        return replace_output_hidden(result, self.tracer.new_boundary_tensor(self._hidden))

    def _after_blocks(self, output: Any) -> None:
        """Records the router logits, and gives the head fresh ones, as it would get them from an earlier stage."""
        if routers := get_router_logits(output):
            self.router_blocks = [max(self.tracer.source_segments(logits)) for logits in routers]
            self.boundary_specs += map(_spec_of, routers)
            output.router_logits = tuple(map(self.tracer.new_boundary_tensor, routers))

    def refuse(self, reason: str) -> NoReturn:
        raise FullpipeError(f"this {self.model_type} model cannot be cut into stages: {reason}.")


def _spec_of(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.dtype)
