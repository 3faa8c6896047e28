"""Which weights tensor parallelism splits, and along what, from the model's own `tp_plan`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.probe import ShardingProbe, parent_name
from fullpipe.features.tensor.sequence_plan import Sublayer, plan_sequence_parallel
from fullpipe.features.tensor.styles import (
    ParallelLayer,
    ParallelStyle,
    base_layer,
    classify_weights,
    is_linear,
    is_plain_embedding,
)
from fullpipe.models.adapters.lora import is_peft
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.inspection.experts import ExpertStack, check_expert_split, find_expert_stacks
from fullpipe.models.tensors import state_with_aliases

_LINEAR_STYLES = {
    style.value: style
    for style in ParallelStyle
    if style not in (ParallelStyle.EMBEDDING, ParallelStyle.HEAD, ParallelStyle.SHARED_KV_HEADS)
}
_GATHERING = {
    ParallelStyle.COLWISE: ParallelStyle.COLWISE_GATHER_OUTPUT,
    ParallelStyle.ROWWISE: ParallelStyle.ROWWISE_SPLIT_INPUT,
    ParallelStyle.MLA_KV_A_PROJ: None,
}
_GATHERING[ParallelStyle.SHARED_KV_HEADS] = ParallelStyle.COLWISE_GATHER_OUTPUT
_HEADS = {"num_attention_heads": "attention heads", "num_key_value_heads": "key-value heads"}


@dataclass(frozen=True)
class ShardingPlan:
    tp: int = 1
    shard_dims: dict[str, int] = field(
        default_factory=dict
    )  # the split dimension of each weight that is not replicated
    partial_grads: frozenset[str] = frozenset()  # replicated weights whose gradient is the sum of the ranks' own
    layers: dict[str, ParallelLayer] = field(default_factory=dict)  # by module name
    sharded_experts: dict[str, ExpertStack] = field(default_factory=dict)  # those of which a rank has only some experts
    ep: int = 1
    expert_weights: frozenset[str] = frozenset()  # the weights whose rows are spread over the expert-parallel ranks
    sublayers: Mapping[str, Sublayer] | None = None  # under sequence parallelism

    def shard_window(self, name: str, shape: Sequence[int], tp_rank: int) -> tuple[int, int, int] | None:
        """A rank's slice of a weight of this whole shape as (dim, start, length), or None if it is replicated."""
        dim = self.shard_dims.get(name)
        return None if dim is None else (dim, *chunk_range(shape[dim], self.tp, tp_rank))


def chunk_range(width: int, size: int, rank: int) -> tuple[int, int]:
    """The start and length of a rank's part, as `torch.chunk` and DTensor's `Shard` cut it."""
    step = -(-width // size)
    start = min(rank * step, width)
    return start, min(step, width - start)


def plan_tensor_parallel(model: Any, tp: int) -> ShardingPlan:
    if tp == 1:
        return ShardingPlan()
    core = model.get_base_model() if is_peft(model) else model
    declared: dict[str, str] = getattr(core, "tp_plan", None) or {}
    styles = dict(_linear_styles(model, core, declared))
    vocabulary = dict(_vocabulary_styles(model, core)) if styles else {}
    if not styles.keys() - vocabulary.keys():
        kind = core.config.model_type if hasattr(core, "config") else type(core).__name__
        raise FullpipeError(
            f"tp={tp} needs a tp_plan for the model's blocks, and this {kind} model has none; "
            "use tp=1, and split it with pp or fsdp."
        )
    _check_heads(core.config.get_text_config(), tp)
    # On uneven slices dropout would draw unequal amounts of randomness, and the ranks' later masks would differ.
    even = {
        name: style
        for name, style in styles.items()
        if style is ParallelStyle.MLA_KV_A_PROJ or not _width(model, name, style) % tp
    }
    plan = _fitted(model, tp, {name: _sharing(model, name, style, tp) for name, style in even.items()} | vocabulary)
    # By whole experts: the memory and the traffic are those of a split within each, and the matmuls stay large.
    stacks = {name: stack for name, stack in find_expert_stacks(model).items() if not stack.count % tp}
    dims = plan.shard_dims | {name: 0 for stack in stacks.values() for name in stack.weights}
    return replace(
        plan,
        shard_dims=dims,
        partial_grads=plan.partial_grads.union(*(s.adapters for s in stacks.values())),
        sharded_experts=stacks,
    )


def with_expert_parallel(plan: ShardingPlan, model: nn.Module, ep: int) -> ShardingPlan:
    if ep == 1:
        return plan
    check_expert_split(model, ep, ep * plan.tp)
    stacks = find_expert_stacks(model)
    return replace(
        plan, sharded_experts=stacks, ep=ep, expert_weights=frozenset().union(*(one.weights for one in stacks.values()))
    )


def with_sequence_parallel(plan: ShardingPlan, model: nn.Module, blocks_name: str) -> ShardingPlan:
    if plan.tp == 1:
        return plan
    found = plan_sequence_parallel(model, blocks_name, plan.layers)
    names = {name for name, (tensor, _) in state_with_aliases(model).items() if id(tensor) in found.partial}
    return replace(plan, sublayers=found.mixers, partial_grads=plan.partial_grads | names)


def _sharing(model: nn.Module, name: str, style: ParallelStyle, tp: int) -> ParallelStyle:
    few = style is ParallelStyle.COLWISE and name.endswith((".k_proj", ".v_proj")) and 0 < _key_heads(model, name) < tp
    return ParallelStyle.SHARED_KV_HEADS if few else style


def _key_heads(model: nn.Module, name: str) -> int:
    """Of the attention that holds this layer. 0 if it does not say."""
    attention: Any = model.get_submodule(parent_name(name))
    groups = getattr(attention, "num_key_value_groups", None) if hasattr(attention, "config") else None
    return int(attention.config.num_attention_heads // groups) if groups else 0


def _width(model: nn.Module, name: str, style: ParallelStyle) -> int:
    matrix, dim = classify_weights(name, model.get_submodule(name), style)[0][0]
    return matrix.shape[dim]


def _fitted(model: nn.Module, tp: int, styles: dict[str, ParallelStyle]) -> ShardingPlan:
    """Where a module's forward is not exact on split tensors, its layers gather them. The weights stay split."""
    while True:
        plan = _plan(model, tp, styles)
        probe = ShardingProbe(model, tp, plan.layers, plan.shard_dims)
        unfit = {_pattern(name) for name in probe.unshardable}
        gathering = {
            name: _GATHERING[style]
            for name, style in styles.items()
            if style in _GATHERING and (_pattern(parent_name(name)) in unfit or name in probe.uncalled)
        }
        if not gathering:
            if unfit:
                raise FullpipeError(f"this model's forward does not run on a split {min(unfit)}; use tp=1.")
            return replace(plan, partial_grads=plan.partial_grads | probe.partial_grads)
        styles = {name: style for name, style in (styles | gathering).items() if style}


def _plan(model: nn.Module, tp: int, styles: dict[str, ParallelStyle]) -> ShardingPlan:
    names = {id(tensor): name for name, (tensor, _) in state_with_aliases(model).items()}
    dims: dict[str, int] = {}
    partial: set[str] = set()
    layers = {}
    for name, style in styles.items():
        module = model.get_submodule(name)
        if style is ParallelStyle.MLA_KV_A_PROJ:
            attention: Any = model.get_submodule(parent_name(name))
            layers[name] = ParallelLayer(style, names[id(base_layer(module).weight)], attention.config.qk_rope_head_dim)
            continue
        split, summed = classify_weights(name, module, style)
        matrix, dim = split[0]
        heads = _key_heads(model, name) if style is ParallelStyle.SHARED_KV_HEADS else 0
        layers[name] = ParallelLayer(style, names[id(matrix)], matrix.shape[dim], heads)
        if not chunk_range(matrix.shape[dim], tp, tp - 1)[1]:
            raise FullpipeError(f"tp={tp} leaves a rank none of the {matrix.shape[dim]} features of {name}; lower tp.")
        for weight, dim in split:
            if dims.setdefault(names[id(weight)], dim) != dim:
                raise FullpipeError(f"{name} shares its weight with a layer that is split another way; use tp=1.")
        partial.update(names[id(weight)] for weight in summed)
    return ShardingPlan(tp, dims, frozenset(partial), layers)


def _declared_style(declared: dict[str, str], name: str) -> str | None:
    """An adapter's trainable copy of a module goes by the module's name."""
    name = re.sub(r"\.(original_module|modules_to_save\.[^.]+)", "", name)
    return declared.get(name) or declared.get(_pattern(name))


def _pattern(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _linear_styles(model: nn.Module, core: nn.Module, declared: dict[str, str]) -> Iterator[tuple[str, ParallelStyle]]:
    names = {module: name for name, module in model.named_modules()}
    for name, module in core.named_modules():
        style = _LINEAR_STYLES.get(_declared_style(declared, name) or "")
        if style and is_linear(module):
            yield names[module], style


def _vocabulary_styles(model: nn.Module, core: Any) -> Iterator[tuple[str, ParallelStyle]]:
    names = {module: name for name, module in model.named_modules()}
    for layer in _copies(core.get_input_embeddings()):
        if not is_plain_embedding(layer):
            raise _unsplittable("embedding", layer)
        yield (
            names[base_layer(layer)],
            ParallelStyle.EMBEDDING,
        )  # an adapter on it sees the summed rows, and stays replicated
    for layer in () if is_classifier(core) else _copies(core.get_output_embeddings()):
        if layer is None or not is_linear(layer):
            raise _unsplittable("head", layer)
        yield names[layer], ParallelStyle.HEAD


def _copies(layer: Any) -> list[Any]:
    """peft's `modules_to_save` keeps trainable copies beside the original."""
    if isinstance(getattr(layer, "modules_to_save", None), nn.ModuleDict):
        return [layer.original_module, *layer.modules_to_save.values()]
    return [layer]


def _unsplittable(role: str, layer: object) -> FullpipeError:
    return FullpipeError(f"this model's {role}, a {type(layer).__name__}, cannot be split by vocabulary; use tp=1.")


def _check_heads(config: Any, tp: int) -> None:
    counts = {what: n for name, what in _HEADS.items() if isinstance(n := getattr(config, name, None), int) and n}

    def misfits(size: int) -> list[str]:
        """Ranks may share a key-value head."""
        return [
            what for what, count in counts.items() if count % size and (what.startswith("attention") or size % count)
        ]

    for what, count in counts.items():
        if what in misfits(tp):
            *sizes, last = (f"tp={n}" for n in range(1, max(counts.values()) + 1) if not misfits(n))
            choice = f"{', '.join(sizes)} or {last}" if sizes else last
            raise FullpipeError(f"tp={tp} does not divide this model's {count} {what}; use {choice}.")
