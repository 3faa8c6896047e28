"""Plans which weights tensor and expert parallelism shard, and on which dimension, from the model's own `tp_plan`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.probe import ShardingProbe, parent_name
from fullpipe.features.tensor.sequence_plan import Sublayer, plan_sequence_parallel
from fullpipe.features.tensor.styles import ParallelLayer, ParallelStyle, classify_weights
from fullpipe.models.adapters.layers import base_layer, is_linear, is_plain_embedding
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.inspection.experts import ExpertStack, check_expert_split, find_expert_stacks
from fullpipe.models.parts import unwrap_peft
from fullpipe.models.tensors import state_tensors

_OWN_STYLES = ParallelStyle.EMBEDDING, ParallelStyle.HEAD, ParallelStyle.SHARED_KV_HEADS  # never taken from a tp_plan
_LINEAR_STYLES = {style.value: style for style in ParallelStyle if style not in _OWN_STYLES}
# The styles that take and return replicated activations, for modules that are not exact on sharded ones.
_FALLBACK_STYLES = {
    ParallelStyle.COLWISE: ParallelStyle.COLWISE_GATHER_OUTPUT,
    ParallelStyle.ROWWISE: ParallelStyle.ROWWISE_SPLIT_INPUT,
    ParallelStyle.SHARED_KV_HEADS: ParallelStyle.COLWISE_GATHER_OUTPUT,
    ParallelStyle.MLA_KV_A_PROJ: None,
}
_HEAD_COUNTS = {"num_attention_heads": "attention heads", "num_key_value_heads": "key-value heads"}


@dataclass(frozen=True)
class ShardingPlan:
    """How a model's weights are sharded by tensor, sequence and expert parallelism. The default shards nothing."""

    tp: int = 1
    shard_dims: dict[str, int] = field(default_factory=dict)  # by weight name; the other weights are replicated
    partial_grads: frozenset[str] = frozenset()  # replicated weights whose gradients must be all-reduced over tp
    layers: dict[str, ParallelLayer] = field(default_factory=dict)  # by module name
    sharded_experts: dict[str, ExpertStack] = field(default_factory=dict)  # modules of which a rank has some experts
    ep: int = 1
    expert_weights: frozenset[str] = frozenset()  # the weights whose rows are sharded over the expert-parallel ranks
    sublayers: Mapping[str, Sublayer] | None = None  # by module name; None without sequence parallelism

    def shard_window(self, name: str, shape: Sequence[int], tp_rank: int) -> tuple[int, int, int] | None:
        """Returns a rank's shard of a weight of full `shape` as (dim, start, length), or None if it is replicated."""
        dim = self.shard_dims.get(name)
        return None if dim is None else (dim, *chunk_range(shape[dim], self.tp, tp_rank))


def chunk_range(width: int, size: int, rank: int) -> tuple[int, int]:
    """Returns the start and length of chunk `rank` out of `size`, as `torch.chunk` and DTensor's `Shard` split."""
    step = -(-width // size)
    start = min(rank * step, width)
    return start, min(step, width - start)


def plan_tensor_parallel(model: Any, tp: int) -> ShardingPlan:
    """Returns an exact plan to shard the model over `tp` ranks, or raises FullpipeError. It reads no weights."""
    if tp == 1:
        return ShardingPlan()
    core = unwrap_peft(model)
    declared: dict[str, str] = getattr(core, "tp_plan", None) or {}
    names = {module: name for name, module in model.named_modules()}
    found = {module: _declared_style(declared, name) for name, module in core.named_modules()}
    styles = {names[module]: style for module, style in found.items() if style and is_linear(module)}
    vocabulary = {names[module]: style for module, style in _vocabulary_styles(core)} if styles else {}
    if not styles.keys() - vocabulary.keys():
        kind = core.config.model_type if hasattr(core, "config") else type(core).__name__
        raise FullpipeError(
            f"tp={tp} needs a tp_plan for the model's blocks, and this {kind} model has none; "
            "use tp=1, and split it with pp or fsdp."
        )
    _check_head_counts(core.config.get_text_config(), tp)
    divisible = {}
    for name, style in styles.items():
        if style is not ParallelStyle.MLA_KV_A_PROJ:
            matrix, dim = classify_weights(name, model.get_submodule(name), style)[0][0]
            if matrix.shape[dim] % tp:  # dropout would draw unequal amounts on the ranks, and later masks would differ
                continue
        is_kv_proj = style is ParallelStyle.COLWISE and name.endswith((".k_proj", ".v_proj"))
        divisible[name] = ParallelStyle.SHARED_KV_HEADS if is_kv_proj and 0 < _num_kv_heads(model, name) < tp else style
    plan = _plan_with_fallbacks(model, tp, divisible | vocabulary)
    # A rank gets whole experts: memory and traffic are as if each were sharded, and the matmuls stay large.
    stacks = {name: stack for name, stack in find_expert_stacks(model).items() if not stack.count % tp}
    dims = plan.shard_dims | {name: 0 for stack in stacks.values() for name in stack.weights}
    partial_grads = plan.partial_grads.union(*(stack.adapters for stack in stacks.values()))
    return replace(plan, shard_dims=dims, partial_grads=partial_grads, sharded_experts=stacks)


def with_expert_parallel(plan: ShardingPlan, model: nn.Module, ep: int) -> ShardingPlan:
    """Returns the plan with the model's experts also sharded over `ep` replicas."""
    if ep == 1:
        return plan
    check_expert_split(model, ep, ep * plan.tp)
    stacks = find_expert_stacks(model)
    weights = frozenset().union(*(stack.weights for stack in stacks.values()))
    return replace(plan, sharded_experts=stacks, ep=ep, expert_weights=weights)


def with_sequence_parallel(plan: ShardingPlan, model: nn.Module, blocks_name: str) -> ShardingPlan:
    """Returns the plan with sequence parallelism added to the blocks in the module list `blocks_name`."""
    if plan.tp == 1:
        return plan
    sublayers, partial_grad_ids = plan_sequence_parallel(model, blocks_name, plan.layers)
    names = {name for name, tensor in state_tensors(model).items() if id(tensor) in partial_grad_ids}
    return replace(plan, sublayers=sublayers, partial_grads=plan.partial_grads | names)


def _num_kv_heads(model: nn.Module, name: str) -> int:
    """Returns the number of KV heads of the attention module that holds the named layer, or 0 if it does not say."""
    attention: Any = model.get_submodule(parent_name(name))
    groups = getattr(attention, "num_key_value_groups", None) if hasattr(attention, "config") else None
    return int(attention.config.num_attention_heads // groups) if groups else 0


def _plan_with_fallbacks(model: nn.Module, tp: int, styles: dict[str, ParallelStyle]) -> ShardingPlan:
    """Returns a plan that passes the probe. Modules that fail it gather their activations; weights stay sharded."""
    while True:
        plan = _plan_from_styles(model, tp, styles)
        probe = ShardingProbe(model, tp, plan.layers, plan.shard_dims)
        unshardable = {_wildcard_name(name) for name in probe.unshardable}
        failed = probe.uncalled | {name for name in styles if _wildcard_name(parent_name(name)) in unshardable}
        fallbacks = {name: _FALLBACK_STYLES[styles[name]] for name in failed if styles[name] in _FALLBACK_STYLES}
        if not fallbacks:
            if unshardable:
                raise FullpipeError(f"this model's forward does not run on a split {min(unshardable)}; use tp=1.")
            return replace(plan, partial_grads=plan.partial_grads | probe.partial_grads)
        styles = {name: style for name, style in (styles | fallbacks).items() if style}


def _plan_from_styles(model: nn.Module, tp: int, styles: dict[str, ParallelStyle]) -> ShardingPlan:
    names = {id(tensor): name for name, tensor in state_tensors(model).items()}
    dims: dict[str, int] = {}
    partial_grads: set[str] = set()
    layers = {}
    for name, style in styles.items():
        module = model.get_submodule(name)
        if style is ParallelStyle.MLA_KV_A_PROJ:
            attention: Any = model.get_submodule(parent_name(name))
            layers[name] = ParallelLayer(style, names[id(base_layer(module).weight)], attention.config.qk_rope_head_dim)
            continue
        sharded, partial_weights = classify_weights(name, module, style)
        matrix, dim = sharded[0]
        heads = _num_kv_heads(model, name) if style is ParallelStyle.SHARED_KV_HEADS else 0
        layers[name] = ParallelLayer(style, names[id(matrix)], matrix.shape[dim], heads)
        if not chunk_range(matrix.shape[dim], tp, tp - 1)[1]:
            raise FullpipeError(f"tp={tp} leaves a rank none of the {matrix.shape[dim]} features of {name}; lower tp.")
        for weight, dim in sharded:
            if dims.setdefault(names[id(weight)], dim) != dim:
                raise FullpipeError(f"{name} shares its weight with a layer that is split another way; use tp=1.")
        partial_grads.update(names[id(weight)] for weight in partial_weights)
    return ShardingPlan(tp, dims, frozenset(partial_grads), layers)


def _declared_style(declared: dict[str, str], name: str) -> ParallelStyle | None:
    """Returns the `tp_plan` entry for a module. An adapter's trainable copy has the entry of the module it copies."""
    name = re.sub(r"\.(original_module|modules_to_save\.[^.]+)", "", name)
    return _LINEAR_STYLES.get(declared.get(name) or declared.get(_wildcard_name(name), ""))


def _wildcard_name(name: str) -> str:
    """Returns a module's name with `*` for each index, as `tp_plan` spells it."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _vocabulary_styles(core: Any) -> Iterator[tuple[nn.Module, ParallelStyle]]:
    for layer in _with_saved_copies(core.get_input_embeddings()):
        if not is_plain_embedding(layer):
            raise _vocab_split_error("embedding", layer)
        # An adapter on the embedding sees the all-reduced rows, and stays replicated.
        yield base_layer(layer), ParallelStyle.EMBEDDING
    for layer in () if is_classifier(core) else _with_saved_copies(core.get_output_embeddings()):
        if layer is None or not is_linear(layer):
            raise _vocab_split_error("head", layer)
        yield layer, ParallelStyle.HEAD


def _with_saved_copies(layer: Any) -> list[Any]:
    """Returns the layer, or for a peft `modules_to_save` wrapper its original and its trainable copies."""
    if isinstance(getattr(layer, "modules_to_save", None), nn.ModuleDict):
        return [layer.original_module, *layer.modules_to_save.values()]
    return [layer]


def _vocab_split_error(role: str, layer: object) -> FullpipeError:
    return FullpipeError(f"this model's {role}, a {type(layer).__name__}, cannot be split by vocabulary; use tp=1.")


def _check_head_counts(config: Any, tp: int) -> None:
    """Raises FullpipeError, naming the sizes that work, if `tp` does not divide the attention or KV heads."""
    counts = {kind: n for name, kind in _HEAD_COUNTS.items() if isinstance(n := getattr(config, name, None), int) and n}

    def indivisible(size: int) -> list[str]:
        """Returns the kinds of head that `size` ranks cannot divide. Several ranks may share one KV head."""
        return [kind for kind, n in counts.items() if n % size and (kind.startswith("attention") or size % n)]

    if kinds := indivisible(tp):
        *sizes, last = (f"tp={n}" for n in range(1, max(counts.values()) + 1) if not indivisible(n))
        choice = f"{', '.join(sizes)} or {last}" if sizes else last
        raise FullpipeError(f"tp={tp} does not divide this model's {counts[kinds[0]]} {kinds[0]}; use {choice}.")
