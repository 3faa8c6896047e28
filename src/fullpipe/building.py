"""From a model and `Pipeline`'s options to this rank's engine."""

import warnings
from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import nn

from fullpipe.attention.choice import choose_attention
from fullpipe.config import optimizer_features
from fullpipe.costs.hardware.devices import DEFAULT_DEVICE, preset_for
from fullpipe.distributed.commits import pin_commit_on_all_ranks
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError, check_count
from fullpipe.features.compiled import choose_backend
from fullpipe.features.experts import placement as experts
from fullpipe.features.experts.dispatch import Dispatcher
from fullpipe.features.experts.load import ExpertLoad, find_router_biases
from fullpipe.features.fsdp.replicas import check_shardable
from fullpipe.features.recompute import has_gradient_checkpointing
from fullpipe.features.slices.choice import choose_slicer
from fullpipe.features.slices.slicer import Slicer
from fullpipe.features.tensor import layers
from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.features.tensor.plan import (
    ShardingPlan,
    plan_tensor_parallel,
    with_expert_parallel,
    with_sequence_parallel,
)
from fullpipe.features.vocabulary.choice import choose_layout
from fullpipe.features.vocabulary.plan import VocabPlan
from fullpipe.features.vocabulary.work import VocabParallel
from fullpipe.launch import watchdog
from fullpipe.models.adapters.lora import is_peft, trains_embeddings_or_experts
from fullpipe.models.adapters.trainable_tokens import find_head_rows
from fullpipe.models.attention_backend import check_attention_runs
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.inspection.experts import find_expert_stacks
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.precision import choose_dtype
from fullpipe.models.quantized.matrix import require_bitsandbytes
from fullpipe.options import LoraSettings, PipelineOptions
from fullpipe.planner.layout import Layout
from fullpipe.planner.prices import StageCosts
from fullpipe.profiling.estimate import (
    estimate_stage_costs,
    find_overflow,
    flops_per_token,
    warn_of_idle_offload,
    warn_of_overflow,
)
from fullpipe.profiling.machine import memory_per_rank
from fullpipe.runtime.engine import Engine
from fullpipe.runtime.formats import ClassifierFormat, batch_format_of
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.local_model import LocalModel
from fullpipe.unsupported import Features, check_features

# 128, 160, 192, 224, 256, 320 and so on: four lengths in each doubling.
_ROUND_LENGTHS = [step << shift for shift in range(5, 23) for step in range(4, 8)]


class BuiltPipeline(NamedTuple):
    engine: Engine
    features: Features
    flops_per_token: float
    model: object  # as it was given, but with its commit


def build_engine(options: PipelineOptions) -> BuiltPipeline:
    """All ranks call this together. No weight is read until they have agreed on the layout."""
    watchdog.set_timeout(options.timeout)
    mesh = Mesh(options.config.parallel)
    options = pin_commit_on_all_ranks(options, mesh)
    with mesh.sync_errors():
        check_count("slices", options.slices)
        options.check()
        features: Features = {**options.features, "nn.Sequential": isinstance(options.model, nn.Sequential)}
        check_features(features)
        backend = choose_backend(options.compile, mesh.device)
    meta_model, plan, layout, split = resolve_layout(options, mesh)
    with mesh.sync_errors():
        slicer, announce = _slicer(meta_model, options), mesh.rank == 0 and not options.inference
        boundaries = slicer.finder if slicer else choose_attention(meta_model, announce)
        # Each repacked row has a length of its own, and graphs are fastest for one. It also hides tokens from routers.
        if boundaries and (backend or options.router_bias_rate):
            boundaries = replace(boundaries, repacks=False)
            slicer = slicer and replace(slicer, finder=boundaries)
        batch_format = batch_format_of(meta_model, boundaries, slicer)
    flops = flops_per_token(meta_model, layout.prices, options.microbatch_shape)
    if mesh.rank == 0:
        warn_of_overflow(layout)
        warn_of_idle_offload(layout)
    tokens = frozenset(options.trainable_tokens or ())
    settled = tokens, layout.partition, layout.schedule, boundaries, layout.prices.grid.reshard
    dtypes, layouts = zip(*mesh.all_gather_object((meta_model.dtype, settled)), strict=True)
    if len(set(dtypes)) > 1:
        found = " and ".join(dict.fromkeys(map(str, dtypes)))
        raise FullpipeError(f"the ranks would compute in {found}; give each the same dtype, one that all GPUs have.")
    if len(set(layouts)) > 1:
        raise FullpipeError("the ranks were given different models or options; build the same Pipeline on each.")
    holders = meta_model.structure.weight_ranks(layout.partition, layout.schedule.placement)
    with meta_model.loading_progress(name for name, ranks in holders.items() if mesh.pp_rank in ranks):
        local_model, vocabulary, dispatcher = _load(meta_model, layout, plan, split, mesh, backend)
        if isinstance(batch_format, ClassifierFormat):
            batch_format = replace(batch_format, config=local_model.model.config)
        stacks = {} if meta_model.sequential or options.inference else find_expert_stacks(meta_model.model)
        rate = options.router_bias_rate or 0.0
        load = ExpertLoad(mesh, local_model, stacks, _biases(meta_model, options), rate) if stacks else None
        is_object = isinstance(options.model, nn.Module)
        engine = Engine(mesh, local_model, layout, batch_format, options.seed, is_object, vocabulary, dispatcher, load)
    features = {**features, **_features_of(meta_model, options)}
    return BuiltPipeline(engine, features, flops, options.model)


def resolve_layout(options: PipelineOptions, mesh: Mesh) -> tuple[MetaModel, ShardingPlan, Layout, VocabPlan | None]:
    """How the model is split, cut and scheduled, and how its vocabulary is if it is spread. This reads no weight."""
    room, device = _hardware(options, mesh)
    with mesh.sync_errors():
        meta_model, plan = _inspect(options, mesh)
        return meta_model, plan, *_layout(meta_model, plan, mesh, options, room, device)


def longest_row_that_fits(options: PipelineOptions, mesh: Mesh) -> int | None:
    """The longest row, up to the length in `options.microbatch_shape`, with which every rank is predicted to fit.

    It is None if not even a short row fits. All ranks call this together and get the same answer. No weight is read.
    """
    assert options.microbatch_shape is not None
    rows, wanted = options.microbatch_shape
    room, device = _hardware(options, mesh)
    with mesh.sync_errors():
        meta_model, plan = _inspect(options, mesh)

        def overflows(length: int) -> bool:
            shaped = replace(options, microbatch_shape=(rows, length))
            return find_overflow(_layout(meta_model, plan, mesh, shaped, room, device)[0]) is not None

        longest = wanted
        if overflows(wanted):
            shorter = [length for length in _ROUND_LENGTHS if length < wanted]
            fitting = bisect_left(shorter, True, key=overflows)
            longest = shorter[fitting - 1] if fitting else 0
    return min(mesh.all_gather_object(longest)) or None


def _hardware(options: PipelineOptions, mesh: Mesh) -> tuple[int, str]:
    """The least memory that any rank has, and the name of the preset by which a GPU is priced. Collective."""
    room = min(mesh.all_gather_object(memory_per_rank(mesh.local_size)))
    # Which activations can travel depends on how fast the card computes beside its link to the host.
    card = (
        preset_for(torch.cuda.get_device_name(mesh.device)) if options.offload and torch.cuda.is_available() else None
    )
    return room, mesh.all_gather_object(card)[0] or DEFAULT_DEVICE


def _inspect(options: PipelineOptions, mesh: Mesh) -> tuple[MetaModel, ShardingPlan]:
    """The model without its weights, and how it is split within a stage. Refuses a model that the options rule out."""
    if options.attention.lower() == "flex_attention" and mesh.device.type == "cpu" and not options.inference:
        raise FullpipeError("attention='flex_attention' has no backward pass on a CPU; use 'auto'.")
    check_features({**options.features, "a classifier": options.num_labels is not None})
    meta_model = _meta_model(options, mesh.device)
    check_features(_features_of(meta_model, options))
    if meta_model.quantize:
        _check_quantized(meta_model, options, announce=mesh.rank == 0)
    check_attention_runs(meta_model.model, mesh.device)
    if not _slicer(meta_model, options):
        choose_attention(meta_model)
    plan = with_expert_parallel(plan_tensor_parallel(meta_model.model, mesh.tp), meta_model.model, options.ep)
    if options.sequence_parallel:
        plan = with_sequence_parallel(plan, meta_model.model, meta_model.structure.blocks_name)
    _biases(meta_model, options)
    if mesh.fsdp:
        check_shardable(meta_model.model)
    return meta_model, plan


def _features_of(meta_model: MetaModel, options: PipelineOptions) -> Features:
    model = meta_model.model
    return {
        **options.features,
        **optimizer_features(options.optimizer, is_peft(model) and not trains_embeddings_or_experts(model)),
        "a classifier": is_classifier(model),
        "quantize": meta_model.quantize,
        "an adapter": is_peft(model),
    }


def _biases(meta_model: MetaModel, options: PipelineOptions) -> dict[str, str]:
    biases = (
        find_router_biases(find_expert_stacks(meta_model.model), meta_model.state) if options.router_bias_rate else {}
    )
    if options.features["fsdp"] and any(isinstance(meta_model.state[name], nn.Parameter) for name in biases.values()):
        raise FullpipeError("this model's routers hold their biases as parameters, which FSDP shards; use fsdp=False.")
    return biases


def _check_quantized(meta_model: MetaModel, options: PipelineOptions, announce: bool) -> None:
    if options.quantize == "none":
        raise FullpipeError("quantize='none' was given for a model that is stored in 4 bits; use its 16-bit release.")
    require_bitsandbytes("a model in 4 bits")
    experts = sum(weight.numel() for weight in meta_model.state.values() if weight.ndim == 3)
    if announce and experts > sum(meta_model.state[name].numel() for name in meta_model.quantized_names):
        warnings.warn(
            f"quantize leaves this model's experts whole, {experts:,} values: "
            "like transformers, fullpipe holds only linear layers in 4 bits.",
            stacklevel=6,
        )


def _slicer(meta_model: MetaModel, options: PipelineOptions) -> Slicer | None:
    return choose_slicer(meta_model, options.slices, bool(options.compile)) if options.slices > 1 else None


def compute_dtype(options: PipelineOptions, device: torch.device) -> torch.dtype | None:
    """The type that a pipeline computes in. None leaves the weights of a model object in the types that they have."""
    if options.dtype is not None or isinstance(options.model, nn.Module):
        return options.dtype
    return choose_dtype(None, device)


def _meta_model(options: PipelineOptions, device: torch.device) -> MetaModel:
    return MetaModel(
        options.model,
        compute_dtype(options, device),
        options.loss_fn,
        options.balance_loss,
        options.lora_rank,
        options.seed,
        options.inference,
        options.resize_embeddings,
        attention=options.attention,
        labels=options.num_labels,
        quantize=options.quantize == "nf4",
        lora=LoraSettings.of(options),
        trainable_tokens=options.trainable_tokens or (),
    )


def _layout(
    meta_model: MetaModel, plan: ShardingPlan, mesh: Mesh, options: PipelineOptions, room: int, device: str
) -> tuple[Layout, VocabPlan | None]:
    stale, shape = bool(options.features["pipedream-2bw"]), options.microbatch_shape
    data = options.labelled_share, options.document_length
    method = bool(options.compile), options.slices
    memory = {name: bool(getattr(options, name)) for name in ("offload", "offload_optimizer")}
    memory |= {"reshard": bool(options.reshard) and mesh.fsdp}
    grid = mesh.pp, mesh.dp, mesh.fsdp
    prices = estimate_stage_costs(
        meta_model, plan, *grid, shape, stale, *data, *method, device, optimizer=options.optimizer, **memory
    )

    def priced_by(prices: StageCosts) -> Layout:
        layout = Layout(
            prices,
            "1f1b" if options.inference and options.schedule == "auto" else options.schedule,  # decoding needs a line
            options.microbatches,
            options.chunks,
            options.partition,
            options.memory_limit,
            options.recompute or has_gradient_checkpointing(meta_model.model),
            room,
        )
        meta_model.structure.check_cuts(layout.partition)
        layout.config = options.config.normalized().override(
            schedule=layout.schedule,
            microbatches=layout.schedule.microbatches,
            chunks=layout.schedule.chunks,
            partition=layout.partition,
            recompute=layout.recompute_counts,
            vocab_parallel=prices.grid.vocab_parallel,
            dtype=meta_model.dtype,
            quantize="nf4" if meta_model.quantize else None,
            num_labels=meta_model.model.config.num_labels if is_classifier(meta_model.model) else None,
        )
        return layout

    return choose_layout(priced_by, prices, meta_model, options, _features_of(meta_model, options))


def _load(
    meta_model: MetaModel, layout: Layout, plan: ShardingPlan, split: VocabPlan | None, mesh: Mesh, backend: str | None
) -> tuple[LocalModel, VocabParallel | None, Dispatcher | None]:
    private, spread = mesh.tp > 1 or mesh.fsdp or mesh.ep > 1, split.layers.weights if split else frozenset()
    if split:  # the head's features get whole gradients, so an adapter's A does too
        plan = replace(
            plan, partial_grads=frozenset(n for n in plan.partial_grads if not n.startswith(f"{split.layers.head}."))
        )
    with mesh.sync_errors():
        local_model = LocalModel(
            meta_model, layout, mesh.pp_rank, mesh.device, plan, mesh.tp_rank, private, backend, spread, mesh.ep_rank
        )
        if split and (rows := find_head_rows(local_model.model.get_submodule(split.layers.head))):
            rows.frozen_rows = meta_model.read_token_rows(split.layers.matrices[0], rows.tokens).to(mesh.device)
    group = TensorParallelGroup(mesh.submesh("tp")) if mesh.tp > 1 else None
    if group and (sequence := layers.install(local_model.model, plan, group, local_model.state.keys() - spread)):
        for cut in local_model.cuts.values():
            cast(LanguageModelCut, cut).sequence_parallel = sequence
    dispatcher = experts.install(local_model, mesh, group, layout.recomputed)
    shifts = meta_model.structure.shifts_labels
    return local_model, VocabParallel(local_model, split, mesh.pp_rank, group, shifts) if split else None, dispatcher
