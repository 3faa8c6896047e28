"""Learn a model's structure from one pass of its own forward, on a few tokens and without its weights.

The pass applies both guards. Every block must run once, in order, on the very tensor that the block before
returned. And whatever else reaches a block or the head from elsewhere, a weight or a value, becomes a `Bond`.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.lora import warn_of_unadapted
from fullpipe.models.adapters.targets import name_in_block
from fullpipe.models.attention_backend import with_plain_attention
from fullpipe.models.balance import router_logits
from fullpipe.models.blocks import GatedBlocks, call_on, find_blocks, hidden_argument, hidden_result, with_hidden
from fullpipe.models.classifiers import trial_labels
from fullpipe.models.inspection.dataflow import PRELUDE, Dataflow
from fullpipe.models.inspection.structure import (
    FIRST,
    SECOND,
    Bond,
    Spec,
    Structure,
    Template,
    plain_template,
    segment_name,
    template_from,
)
from fullpipe.models.tensors import copy_with, stand_in, state_names
from fullpipe.planner.partition import Work


def probe(model: nn.Module, dtypes: dict[str, torch.dtype]) -> Structure:
    """`dtypes` gives the type in which each weight will be used."""
    state = state_names(model)
    weights = {name: stand_in(tensor, 0.0, dtypes[name], torch.device("cpu")) for name, (tensor, _) in state.items()}
    blocks_name = find_blocks(model)
    # Stored buffers outside the blocks are on every rank, so reading them binds nothing.
    homes = {name: _homes(names, blocks_name) for name, (_, names) in state.items()}
    tracked = {name: w for name, w in weights.items() if isinstance(w, nn.Parameter) or None not in homes[name]}
    weightless = with_plain_attention(copy_with(model, weights).to("cpu"))

    def walk_on(shape: tuple[int, int]) -> _Walk:
        walk = _Walk(weightless, blocks_name, Dataflow(tracked))
        walk.run(*shape)
        return walk

    walk = walk_on(FIRST)
    templates = _templates(walk, walk_on)

    flow, blocks = walk.flow, len(walk.result_lengths)
    bypassed = _bypassed_adapters(state, flow)
    trained = {name for name, (tensor, _) in state.items() if tensor.requires_grad}
    if bypassed and trained and not trained & flow.readers.keys():
        raise FullpipeError(
            f"nothing would be trained: this {walk.model_type} model uses {', '.join(sorted(bypassed))} without "
            "calling its adapter; name other layers in lora_targets, and this one in modules_to_save."
        )
    warn_of_unadapted(model, bypassed)
    owners = {name: frozenset(range(PRELUDE, blocks + 1)) for name in state}
    bonds = [
        Bond(source, target, f"{segment_name(target, blocks)} uses a value made by {segment_name(source, blocks)}")
        for source, target in sorted(flow.leaks)
    ]
    for name in tracked:
        outside = flow.readers[name] & {PRELUDE, blocks} if None in homes[name] else set()
        owners[name] = frozenset({home for home in homes[name] if home is not None} | outside or {PRELUDE})
        for reader in sorted(flow.readers[name] - owners[name]):
            reason = f"{segment_name(reader, blocks)} reads the weight {name}"
            bonds.append(Bond(min(owners[name]), reader, reason))
    return Structure(
        model_type=walk.model_type,
        blocks_name=blocks_name,
        result_lengths=tuple(walk.result_lengths),
        boundaries=tuple(templates[: blocks + 1]),
        owners=owners,
        bonds=tuple(bonds),
        work=_estimate_work(model, flow, owners, blocks),
        shifts_labels=walk.shifts_labels(),
        routers=tuple(zip(walk.routed_by, templates[blocks + 1 :], strict=True)),
    )


def _templates(walk: "_Walk", walk_on: Callable[[tuple[int, int]], "_Walk"]) -> list[Template]:
    """The shapes that cross a cut, for any micro-batch. An unusual one takes a second pass, on another shape."""
    templates = [plain_template(spec) for spec in walk.crossing]
    if None in templates:
        templates = list(map(template_from, walk.crossing, walk_on(SECOND).crossing))
    for spec, template in zip(walk.crossing, templates, strict=True):
        if template is None:
            walk.refuse(f"for input_ids of shape {FIRST} its blocks pass on {spec.shape}, by no rule that is known")
    return [template for template in templates if template]


def _bypassed_adapters(names: Iterable[str], flow: Dataflow) -> set[str]:
    """The layers under an adapter whose own weight was read, though the adapter's were not."""
    layers = {name.partition(".lora_B.")[0] for name in names if ".lora_B." in name}
    layers -= {name.partition(".lora_B.")[0] for name in flow.readers}
    return {name_in_block(layer) for layer in layers if f"{layer}.base_layer.weight" in flow.readers}


def _homes(names: list[str], blocks_name: str) -> set[int | None]:
    """The blocks in which a weight is registered; None stands for outside the blocks."""
    prefix = blocks_name + "."
    return {int(name.removeprefix(prefix).split(".")[0]) if name.startswith(prefix) else None for name in names}


def _estimate_work(
    model: nn.Module, flow: Dataflow, owners: dict[str, frozenset[int]], blocks: int
) -> tuple[Work, ...]:
    """Multiply-adds per token: one for each element of a matrix that a token meets."""
    config: Any = model.config
    chosen = getattr(config.get_text_config(), "num_experts_per_tok", None)
    used, trained = [0.0] * (blocks + 2), [0.0] * (blocks + 2)
    for name, weight in model.named_parameters():
        size = float(weight.numel())
        if isinstance(chosen, int) and weight.ndim == 3 and "experts" in name:
            size *= chosen / weight.shape[0]
        for segment in owners[name] & flow.readers[name]:
            cost = weight.shape[-1] if (name, segment) in flow.lookups else size
            used[segment - PRELUDE] += cost
            trained[segment - PRELUDE] += cost * weight.requires_grad
    return tuple(Work(forward, forward, weight) for forward, weight in zip(used, trained, strict=True))


class _Walk:
    """One forward pass with every block gated."""

    def __init__(self, model: nn.Module, blocks_name: str, flow: Dataflow) -> None:
        self.flow = flow
        self.model_type: str = getattr(model.config, "model_type", "") or type(model).__name__
        self.result_lengths: list[int | None] = []
        self.crossing: list[Spec] = []  # the input of each block and of the head, then each router's logits
        self.routed_by: list[int] = []  # the block of each router
        self._model = model
        self._list = GatedBlocks(model, blocks_name, self._run_block)
        self._hidden: Tensor | None = None

    def run(self, rows: int, length: int) -> None:
        ids = torch.arange(rows * length).view(rows, length) % 2
        if any(module.training and getattr(module, "layerdrop", 0) for module in self._model.modules()):
            self.refuse("it skips blocks at random; set its layerdrop to 0")
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), self._list.gated(self._after_blocks), self.flow:
                self._model(input_ids=ids, labels=trial_labels(self._model, ids), use_cache=False)
        except FullpipeError:
            raise
        except Exception as error:
            cause = (str(error).strip().splitlines() or [""])[0]
            self.refuse(f"its forward fails on input_ids and labels alone ({type(error).__name__}: {cause})")
        if len(self.result_lengths) < len(self._list.blocks):
            self.refuse(f"its forward never calls block {len(self.result_lengths)}")
        for segment in self.flow.strangers:
            reader = segment_name(segment, len(self._list.blocks))
            self.refuse(f"{reader} reads a weight that it does not hold; register the weight in it")

    def shifts_labels(self) -> bool:
        """Whether the model's loss leaves out each row's first label. A few decoders take labels already shifted."""
        return self.flow.targets[:1] != [FIRST[0] * FIRST[1]]

    def _run_block(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, due = hidden_argument(args, kwargs), len(self.result_lengths)
        if index != due:
            self.refuse(f"block {index} runs more than once" if index < due else f"its forward skips block {due}")
        if not isinstance(hidden, Tensor):
            self.refuse(f"the first argument of block {index} is no tensor")
        if index and (hidden is not self._hidden or self.flow.changed_outside(hidden)):
            self.refuse(f"block {index} does not run on the very tensor that block {index - 1} returned")
        self.crossing.append(_spec(hidden))
        self.flow.segment = index
        result = call_on(self._list.blocks[index], self.flow.fresh(hidden), args, kwargs)
        self._hidden = hidden_result(result)
        if not isinstance(self._hidden, Tensor):
            self.refuse(f"block {index} returns no tensor")
        self.result_lengths.append(None if result is self._hidden else len(result))
        if index + 1 < len(self._list.blocks):
            self.flow.segment = PRELUDE
            return result
        self.flow.segment = index + 1
        self.crossing.append(_spec(self._hidden))
        return with_hidden(result, self.flow.fresh(self._hidden))

    def _after_blocks(self, output: Any) -> None:
        if routers := router_logits(output):
            self.routed_by = [max(self.flow.origin(logits)) for logits in routers]
            self.crossing += map(_spec, routers)
            output.router_logits = tuple(map(self.flow.fresh, routers))

    def refuse(self, reason: str) -> NoReturn:
        raise FullpipeError(f"this {self.model_type} model cannot be cut into stages: {reason}.")


def _spec(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.dtype)
