"""Decides how a model is sliced and how it shares prefixes, or refuses either."""

import copy
import math
from collections import Counter
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from fullpipe.attention.boundaries import DocumentFinder
from fullpipe.attention.choice import find_foreign_module, may_read_padding, require_document_finder, warn_once
from fullpipe.attention.guard import describe_missing_copy
from fullpipe.config import PipelineConfig
from fullpipe.costs.profile import ROUGH_SHARES, Profile, Segment, Variant
from fullpipe.errors import FullpipeError
from fullpipe.features.prefixes.cost import StepModel, TokenCosts, TrunkMemory, prefix_bytes
from fullpipe.features.prefixes.guard import check_sharing, find_slicing_method
from fullpipe.features.prefixes.recurrent import install_forks
from fullpipe.features.prefixes.sharer import Sharer
from fullpipe.features.prefixes.slicer import Slicer
from fullpipe.features.prefixes.trie import SHORTEST_NODE, Worth
from fullpipe.features.prefixes.units import CuttingMethod
from fullpipe.models import compat
from fullpipe.models.balance import has_balance_loss
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.parts import unwrap_peft
from fullpipe.models.randomness import dropout_watcher
from fullpipe.models.tiny import NoTinyCopyError
from fullpipe.schedule import Costs, Kind, Schedule, peak_memory
from fullpipe.stages.local_model import LocalModel

# Attention's F and B have 3.5 times the arithmetic of its F, and its kernels are slower than a matmul.
_ATTENTION_PASSES = 5
# The tokens whose arithmetic takes as long as a unit's reading the weights, adding to their gradients and launching.
_OVERHEAD_TOKENS = {"cpu": 24, "cuda": 400}
_SCAN_CHUNK = 64  # a recurrent layer pads each node to whole chunks
# Under a plan some room is left for the tiles' temporaries. Without one, there is none reserved for keys and values.
_PLANNED_MARGIN, _UNPLANNED_MARGIN = -0.02, 0.1
_SPARE_TRUNK_UNITS = 8  # beyond one for each unit of the schedule
_ACTIVATION_WIDTHS = 10  # about the fewest hidden states' worth that a block saves for its backward

_verdicts: WeakKeyDictionary[MetaModel, dict[bool, CuttingMethod | str]] = WeakKeyDictionary()  # of `_method_or_reason`


def choose_slicer(meta_model: MetaModel, count: int) -> Slicer:
    """Returns the model's slicer, and gives it fullpipe's attention. Raises FullpipeError if slices are not exact."""
    structure = meta_model.structure
    finder = require_document_finder(meta_model)
    method: CuttingMethod | str = f"they need fullpipe's attention, and {finder}"
    if not isinstance(finder, str):
        try:
            method = find_slicing_method(meta_model.model.config, structure.shifts_labels)
        except NoTinyCopyError as error:
            method = describe_missing_copy(error)
    if isinstance(finder, str) or isinstance(method, str):
        raise FullpipeError(
            f"slices={count} is not proved exact for this {structure.model_type} model: {method}; leave slices out."
        )
    meta_model.uses_fullpipe_attention = True
    return Slicer(count, estimate_effort(meta_model), finder, method, _is_balanced(meta_model))


def sharing_method(meta_model: MetaModel, asked: bool | None, announce: bool = False) -> CuttingMethod | None:
    """Returns how the model shares prefixes, or None if it does not. Raises FullpipeError if it must and cannot."""
    if (
        asked is False
        or meta_model.sequential
        or meta_model.loss_fn
        or meta_model.attention not in ("auto", "fullpipe")
    ):
        return None
    insists, verdicts = bool(asked) or meta_model.attention != "auto", _verdicts.setdefault(meta_model, {})
    if insists not in verdicts:
        verdicts[insists] = _method_or_reason(meta_model, insists)
    method = verdicts[insists]
    if not isinstance(method, str):
        return method
    kind = meta_model.structure.model_type
    if asked:
        raise FullpipeError(
            f"share_prefixes=True is not proved exact for this {kind} model: {method}; leave share_prefixes out."
        )
    if announce and meta_model.uses_fullpipe_attention:  # or else the run has said so of its attention
        warn_once(f"This {kind} model computes a prefix again for each row, as sharing is not proved exact: {method}.")
    return None


def shared_in_training(meta_model: MetaModel, config: PipelineConfig) -> float:
    """Returns the config's `prefix_share`, or 0 if the model would compute those tokens again while it trains."""
    asked, share = config.schedule.share_prefixes, config.data.prefix_share
    if not (asked or share) or sharing_method(meta_model, asked) is None:
        return 0.0
    return share if asked or not dropout_watcher(meta_model.model)() else 0.0


def _method_or_reason(meta_model: MetaModel, insists: bool) -> CuttingMethod | str:
    model = meta_model.model
    if may_read_padding(model) or any(map(compat.has_hooks, model.modules())):
        return "its hooks or its own loss may read whole rows"
    if not is_classifier(model) and isinstance(finder := require_document_finder(meta_model), str):
        return f"it needs fullpipe's attention, and {finder}"
    config = copy.deepcopy(model.config)
    if is_classifier(model):  # the config of a model object need not say so
        config.architectures = [type(unwrap_peft(model)).__name__]
    try:
        verdict = check_sharing(config, meta_model.structure.shifts_labels)
    except NoTinyCopyError as error:
        return describe_missing_copy(error)
    if not insists and (native := compat.get_attn_implementation(model.config)) != verdict.default_attention:
        return f"it was loaded with {native} attention"
    return find_foreign_module(model, verdict.module_classes) or verdict.method


def install_sharer(
    meta_model: MetaModel,
    local_model: LocalModel,
    config: PipelineConfig,
    profile: Profile,
    finder: DocumentFinder | None,
    asked: bool | None,
    device_type: str,
) -> Sharer | None:
    """Returns what shares prefixes and deals rows under a resolved config, or None if neither is exact."""
    method, schedule = sharing_method(meta_model, asked), config.schedule.schedule
    assert isinstance(schedule, Schedule)
    redeals = finder is not None and finder.repacks and schedule.slices == 1
    if not (method or redeals):
        return None
    if method and method.recurrent:
        install_forks([local_model.blocks[index] for index in local_model.local_blocks])
    model, costs, overhead = (
        local_model.model,
        estimate_effort(meta_model),
        0 if asked else _OVERHEAD_TOKENS[device_type],
    )
    worth = Worth(math.inf)
    if method:
        shortest = _SCAN_CHUNK if method.recurrent else SHORTEST_NODE
        worth = Worth(2) if asked else Worth(shortest, saving=overhead / 3)
    step_model = StepModel(
        schedule.microbatches,
        schedule.slices,
        schedule.pp,
        bubble=(schedule.pp - 1) / schedule.chunks,
        overhead=overhead * costs.token,
        max_trunk_units=(schedule.units + _SPARE_TRUNK_UNITS) * (schedule.weight_versions == 1),
        runs_in_order=_runs_in_order(schedule),
        planned_tokens=math.prod(config.data.microbatch_shape or [0]),
        memory=_trunk_memory(meta_model, config, schedule, profile),
        margin=_PLANNED_MARGIN if config.data.microbatch_shape else _UNPLANNED_MARGIN,
    )
    has_routers = bool(meta_model.structure.routers)
    return Sharer(
        finder or DocumentFinder(meta_model.structure.shifts_labels, repacks=False),
        method or CuttingMethod(),
        costs,
        step_model,
        worth._replace(tail=2) if method and method.recurrent else worth,
        insists=bool(asked),
        redeals=redeals,
        has_routers=has_routers,
        has_balance_loss=_is_balanced(meta_model),
        counts_tokens=has_routers or bool(config.training.router_bias_rate),
        rope_length=_rope_length(model.config.get_text_config()),
        classifier_config=model.config if is_classifier(model) else None,
        has_dropout=dropout_watcher(model),
    )


def _runs_in_order(schedule: Schedule) -> bool:
    """Returns whether each stage takes its micro-batches in order, forward and backward."""
    latest: dict[tuple[bool, int], int] = {}
    for kind, stage, unit in chain.from_iterable(schedule.orders):
        if kind in (Kind.F, Kind.B, Kind.BW):
            if unit // schedule.slices < latest.get((kind is Kind.F, stage), 0):
                return False
            latest[kind is Kind.F, stage] = unit // schedule.slices
    return True


def _trunk_memory(
    meta_model: MetaModel, config: PipelineConfig, schedule: Schedule, profile: Profile
) -> tuple[TrunkMemory, ...]:
    """Returns what a trunk takes on each rank that has blocks: activations, keys, values and their gradients."""
    by_variant = [segments[1:-1] for segments in profile.variants]
    if not profile.boundary_bytes:
        by_variant = [(segment,) * profile.blocks for segment in _rough_blocks(meta_model)]
    partition, recomputed = config.schedule.partition or (), config.recomputed_blocks
    variants = dict.fromkeys(recomputed, Variant.RECOMPUTED) | dict.fromkeys(config.selective_blocks, Variant.SELECTIVE)
    ranks = [rank for rank, count in zip(schedule.placement, partition, strict=True) for _ in range(count)]
    in_flight = peak_memory(schedule, Costs.uniform(schedule.placement, w_memory=0.0, slices=schedule.slices))
    reserved = config.data.prefix_share * math.prod(config.data.microbatch_shape or [0])
    memory = []
    for rank in set(ranks):
        own = [index for index, home in enumerate(ranks) if home == rank]
        blocks = [by_variant[variants.get(index, Variant.PLAIN)][index] for index in own]
        extra = prefix_bytes(blocks) / max(1, sum(block.activations for block in blocks))
        # Offload keeps fewer on the device, and a recomputed block holds far more for its W than for its B.
        count = 1 if config.memory.offload or recomputed.intersection(own) else max(1, in_flight[rank])
        memory.append(TrunkMemory(1 + extra, count, extra * reserved))
    return tuple(sorted(set(memory)))


def _rough_blocks(meta_model: MetaModel) -> tuple[Segment, ...]:
    """Returns the bytes that one token takes in each `Variant` of a block, for a model that has no profile."""
    config, size = meta_model.model.config.get_text_config(), meta_model.compute_dtype.itemsize
    hidden = math.prod(meta_model.structure.boundaries[0].spec(1, 1).shape)
    heads, width = _heads(config)
    kv_heads = getattr(config, "num_key_value_heads", None)
    kv = 2 * width * (kv_heads if type(kv_heads) is int else heads)
    plain = Segment(activations=size * (_ACTIVATION_WIDTHS * hidden + kv), kv_grad_bytes=4 * kv)
    held = size * hidden, round(ROUGH_SHARES[Variant.SELECTIVE] * plain.activations)
    return plain, *(plain._replace(activations=each, kv_bytes=size * kv) for each in held)


def _heads(config: Any) -> tuple[int, int]:
    """Returns the number of attention heads and their width, or zeros if the config does not say."""
    heads = getattr(config, "num_attention_heads", None)
    if type(heads) is not int:
        return 0, 0
    return heads, getattr(config, "qk_head_dim", None) or getattr(
        config, "head_dim", None
    ) or config.hidden_size // heads


def _rope_length(config: Any) -> float:
    """Returns the first position that changes the rotary embedding of all tokens in its micro-batch."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]
    lengths = (
        own.get("original_max_position_embeddings") or config.max_position_embeddings
        for own in by_layer
        if own.get("rope_type") in ("dynamic", "longrope")
    )
    return float(min(lengths, default=math.inf))


def _is_balanced(meta_model: MetaModel) -> bool:
    return bool(meta_model.structure.routers) and has_balance_loss(meta_model.model)


def estimate_effort(meta_model: MetaModel) -> TokenCosts:
    """Estimates a token's multiply-adds in the blocks, the head and attention. An error costs time, not exactness."""
    config = meta_model.model.config.get_text_config()
    _, *blocks, head = meta_model.structure.work
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    kinds = kinds or ["sliding" if window else "full"] * len(blocks)
    windows = Counter(window if "sliding" in kind else None for kind in kinds if "sliding" in kind or "full" in kind)
    pair = _ATTENTION_PASSES * 2 * math.prod(_heads(config))
    return TokenCosts(sum(map(sum, blocks)), sum(head), tuple((size, count * pair) for size, count in windows.items()))
