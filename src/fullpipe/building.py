"""Builds a rank's engine from a model and `Pipeline`'s options."""

import warnings
from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import nn

from fullpipe.attention import check as attention_check
from fullpipe.attention.choice import choose_attention
from fullpipe.config import PipelineConfig, optimizer_features
from fullpipe.costs.hardware.devices import DEFAULT_DEVICE, preset_for
from fullpipe.distributed.commits import pin_commit_on_all_ranks
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError, check_count
from fullpipe.features.compiled import choice as compiled
from fullpipe.features.experts import placement as experts
from fullpipe.features.experts.load import ExpertLoad, find_router_biases
from fullpipe.features.fsdp.replicas import check_shardable
from fullpipe.features.prefixes.choice import choose_slicer, install_sharer, shared_in_training, sharing_method
from fullpipe.features.prefixes.slicer import Slicer
from fullpipe.features.tensor import layers
from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.features.tensor.plan import (
    ShardingPlan,
    plan_tensor_parallel,
    with_expert_parallel,
    with_sequence_parallel,
)
from fullpipe.features.vocabulary import head_kernels
from fullpipe.features.vocabulary.choice import choose_layout
from fullpipe.features.vocabulary.plan import VocabPlan
from fullpipe.features.vocabulary.weights import vocab_shard_range
from fullpipe.features.vocabulary.work import VocabParallel
from fullpipe.head import lazy
from fullpipe.launch import watchdog
from fullpipe.models.adapters.lora import is_peft, trains_embeddings_or_experts
from fullpipe.models.adapters.trainable_tokens import find_head_rows
from fullpipe.models.attention_backend import check_attention_runs
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.inspection.experts import find_expert_stacks
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.precision import choose_dtype
from fullpipe.models.quantized.matrix import has_kernels, require_bitsandbytes
from fullpipe.options import PipelineOptions
from fullpipe.planner.layout import Layout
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
from fullpipe.runtime.hooks import FeatureHooks
from fullpipe.stages import selective
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.local_model import LocalModel, check_kernels
from fullpipe.stages.recompute import has_gradient_checkpointing
from fullpipe.unsupported import Features, check_features

# 128, 160, 192, 224, 256, 320 and so on: four lengths in each doubling.
_ROUND_LENGTHS = [step << shift for shift in range(5, 23) for step in range(4, 8)]


class BuiltPipeline(NamedTuple):
    """A rank's engine, and what `Pipeline` needs to know about the model."""

    engine: Engine
    features: Features  # those of the config and of the model, for `check_features`
    flops_per_token: float
    model: object  # as it was given, but with its commit


def build_engine(options: PipelineOptions) -> BuiltPipeline:
    """Builds this rank's engine. All ranks call this together, and read no weight until they agree on the layout."""
    watchdog.set_timeout(options.timeout, options.inference)
    mesh = Mesh(options.config.parallel)
    options = pin_commit_on_all_ranks(options, mesh)
    with mesh.sync_errors():
        check_count("slices", options.slices)
        options.check()
        features: Features = {**options.features, "nn.Sequential": isinstance(options.model, nn.Sequential)}
        check_features(features)
        compiled.choose_backend(options.compile, mesh.device)
    meta_model, plan, layout, vocab_plan = resolve_layout(options, mesh)
    config = layout.config
    with mesh.sync_errors():
        slicer = _slicer(meta_model, config)
        finder = slicer.finder if slicer else choose_attention(meta_model, mesh.rank == 0 and not options.inference)
        # Each repacked row has a length of its own, which static graphs cannot take. It also hides tokens from routers.
        is_static = config.model.compile and not compiled.has_dynamic_shapes(meta_model, mesh.device)
        if finder and (is_static or options.router_bias_rate):
            finder = replace(finder, repacks=False)
            slicer = slicer and replace(slicer, finder=finder)
        batch_format = batch_format_of(meta_model, finder, slicer)
        sharing_method(meta_model, options.share_prefixes, announce=mesh.rank == 0 and not options.inference)
    flops = flops_per_token(meta_model, layout.stage_costs, options.labelled_share or 1.0)
    if mesh.rank == 0:
        warn_of_overflow(layout)
        warn_of_idle_offload(layout)
    _check_ranks_agree(mesh, layout, finder)
    ranks_of = meta_model.structure.weight_ranks(layout.partition, layout.schedule.placement)
    with meta_model.loading_progress(name for name, ranks in ranks_of.items() if mesh.pp_rank in ranks):
        local_model, hooks = _load(meta_model, layout, plan, vocab_plan, mesh, options.compile)
        if isinstance(batch_format, ClassifierFormat):
            batch_format = replace(batch_format, config=local_model.model.config)
        profile, asked = layout.stage_costs.profile, options.share_prefixes
        hooks.sharer = install_sharer(meta_model, local_model, config, profile, finder, asked, mesh.device.type)
        is_object = isinstance(options.model, nn.Module)
        engine = Engine(mesh, local_model, layout, batch_format, options.seed, is_object, hooks)
    return BuiltPipeline(engine, {**features, **_features_of(meta_model, options.config)}, flops, options.model)


def resolve_layout(options: PipelineOptions, mesh: Mesh) -> tuple[MetaModel, ShardingPlan, Layout, VocabPlan | None]:
    """Inspects the model, and chooses how it is sharded, cut and scheduled. Collective; it reads no weight.

    On a GPU it also tries every kernel that the model will use.
    """
    capacity, device_name = _hardware(options.config, mesh)
    meta_model, plan, config = _inspect_and_try_kernels(options, mesh)
    with mesh.sync_errors():
        layout, vocab_plan = _layout(meta_model, plan, config, capacity, device_name)
        head_kernels.check_kernels(meta_model, mesh, layout.schedule.placement[-1] == mesh.pp_rank, bool(vocab_plan))
    return meta_model, plan, layout, vocab_plan


def longest_row_that_fits(options: PipelineOptions, mesh: Mesh) -> int | None:
    """Returns the longest row, up to the length in `microbatch_shape`, with which every rank is predicted to fit.

    It is None if not even a short row fits. All ranks call this together and get the same answer. No weight is read.
    """
    assert options.microbatch_shape is not None
    rows, wanted = options.microbatch_shape
    capacity, device_name = _hardware(options.config, mesh)
    meta_model, plan, config = _inspect_and_try_kernels(options, mesh)

    def overflows(length: int) -> bool:
        shaped = config.override(microbatch_shape=(rows, length))
        return find_overflow(_layout(meta_model, plan, shaped, capacity, device_name)[0]) is not None

    with mesh.sync_errors():
        longest = wanted
        if overflows(wanted):
            shorter = [length for length in _ROUND_LENGTHS if length < wanted]
            fitting = bisect_left(shorter, True, key=overflows)
            longest = shorter[fitting - 1] if fitting else 0
    return min(mesh.all_gather_object(longest)) or None


def _check_ranks_agree(mesh: Mesh, layout: Layout, document_finder: object) -> None:
    """Raises FullpipeError on all ranks unless they have resolved the same dtype, layout and attention."""
    config = layout.config
    tokens = frozenset(config.lora.trainable_tokens or ())
    dealing = config.schedule.share_prefixes, repr(config.data), config.memory.recompute
    resolved = tokens, layout.partition, layout.schedule, document_finder, config.parallel.reshard, dealing
    dtypes, layouts = zip(*mesh.all_gather_object((config.model.dtype, resolved)), strict=True)
    if len(set(dtypes)) > 1:
        found = " and ".join(dict.fromkeys(map(str, dtypes)))
        raise FullpipeError(f"the ranks would compute in {found}; give each the same dtype, one that all GPUs have.")
    if len(set(layouts)) > 1:
        raise FullpipeError("the ranks were given different models or options; build the same Pipeline on each.")


def _hardware(config: PipelineConfig, mesh: Mesh) -> tuple[int, str]:
    """Returns the least memory that any rank has, and the name of the GPU preset for the cost model. Collective."""
    capacity = min(mesh.all_gather_object(memory_per_rank(mesh.local_size)))
    name = None
    # Which activations can be offloaded depends on how fast the card computes beside its link to the host.
    if config.memory.offload and torch.cuda.is_available():
        name = preset_for(torch.cuda.get_device_name(mesh.device))
    return capacity, mesh.all_gather_object(name)[0] or DEFAULT_DEVICE


def _inspect_and_try_kernels(options: PipelineOptions, mesh: Mesh) -> tuple[MetaModel, ShardingPlan, PipelineConfig]:
    """Returns `_inspect`'s results, and the config with `compile` and `share_prefixes` resolved, for the layout."""
    with mesh.sync_errors():
        meta_model, plan = _inspect(options, mesh)
        check_kernels(meta_model, mesh.device)
        if meta_model.quantize:
            has_kernels(mesh.device)
        shares = sharing_method(meta_model, options.share_prefixes) is not None
        prefix_share = shared_in_training(meta_model, options.config)
        if meta_model.uses_fullpipe_attention and not options.inference:  # the blocks' trial reads these verdicts
            attention_check.check_kernels(meta_model, mesh.device, mesh.tp)
        if (shares or options.slices > 1) and not options.inference:
            attention_check.check_kernels(meta_model, mesh.device, mesh.tp, sliced=True)
    config = options.config.override(share_prefixes=shares, prefix_share=prefix_share)
    return meta_model, plan, config.override(compile=compiled.resolve_compile(meta_model, config, mesh))


def _inspect(options: PipelineOptions, mesh: Mesh) -> tuple[MetaModel, ShardingPlan]:
    """Returns the model without weights, and its sharding within a stage. Refuses a model that the options rule out."""
    if options.attention.lower() == "flex_attention" and mesh.device.type == "cpu" and not options.inference:
        raise FullpipeError("attention='flex_attention' has no backward pass on a CPU; use 'auto'.")
    config, dtype = options.config, options.dtype
    check_features({**config.features, "a classifier": options.num_labels is not None})
    if dtype is None and not isinstance(options.model, nn.Module):  # a model object keeps the dtypes that it has
        dtype = choose_dtype(None, mesh.device)
    meta_model = MetaModel(options.model, dtype, config=config)
    check_features(_features_of(meta_model, config))
    if meta_model.quantize:
        _check_quantized(meta_model, config, announce=mesh.rank == 0)
    check_attention_runs(meta_model.model, mesh.device)
    if not _slicer(meta_model, config):
        choose_attention(meta_model)
    plan = with_expert_parallel(plan_tensor_parallel(meta_model.model, mesh.tp), meta_model.model, mesh.ep)
    if options.sequence_parallel:
        plan = with_sequence_parallel(plan, meta_model.model, meta_model.structure.blocks_name)
    _router_biases(meta_model, config.normalized())
    if mesh.fsdp:
        check_shardable(meta_model.model)
    return meta_model, plan


def _features_of(meta_model: MetaModel, config: PipelineConfig) -> Features:
    """Returns the config's features, with those that only the model can tell."""
    model = meta_model.model
    return {
        **config.features,
        **optimizer_features(config.training.optimizer, is_peft(model) and not trains_embeddings_or_experts(model)),
        "a classifier": is_classifier(model),
        "quantize": meta_model.quantize,
        "an adapter": is_peft(model),
    }


def _router_biases(meta_model: MetaModel, config: PipelineConfig) -> dict[str, str]:
    """Returns the names of the biases that `router_bias_rate` moves. Raises FullpipeError if it cannot move them."""
    if not config.training.router_bias_rate:
        return {}
    biases = find_router_biases(find_expert_stacks(meta_model.model), meta_model.state)
    if config.parallel.fsdp and any(isinstance(meta_model.state[name], nn.Parameter) for name in biases.values()):
        raise FullpipeError("this model's routers hold their biases as parameters, which FSDP shards; use fsdp=False.")
    return biases


def _check_quantized(meta_model: MetaModel, config: PipelineConfig, announce: bool) -> None:
    """Refuses options that contradict a 4-bit model, and warns if most of its weights are unquantized experts."""
    if config.model.quantize == "none":
        raise FullpipeError("quantize='none' was given for a model that is stored in 4 bits; use its 16-bit release.")
    require_bitsandbytes("a model in 4 bits")
    experts = sum(weight.numel() for weight in meta_model.state.values() if weight.ndim == 3)
    if announce and experts > sum(meta_model.state[name].numel() for name in meta_model.quantized_names):
        warnings.warn(
            f"quantize leaves this model's experts whole, {experts:,} values: "
            "like transformers, fullpipe holds only linear layers in 4 bits.",
            stacklevel=6,
        )


def _slicer(meta_model: MetaModel, config: PipelineConfig) -> Slicer | None:
    slices = config.schedule.slices
    return choose_slicer(meta_model, slices) if slices > 1 else None


def _layout(
    meta_model: MetaModel, plan: ShardingPlan, config: PipelineConfig, capacity: int, device_name: str
) -> tuple[Layout, VocabPlan | None]:
    """Resolves the config for this model, on ranks with `capacity` bytes each."""
    model = meta_model.model
    filled = config.normalized().override(
        dtype=meta_model.dtype,
        quantize="nf4" if meta_model.quantize else None,
        num_labels=model.config.num_labels if is_classifier(model) else None,
        recompute=config.memory.recompute or has_gradient_checkpointing(model),
        vocab_parallel=False,
        labelled_share=config.data.labelled_share or _usual_labelled_share(meta_model),
    )
    if config.model.inference and config.schedule.schedule == "auto":
        filled = filled.override(schedule="1f1b")  # decoding needs one stage on each rank
    stage_costs = estimate_stage_costs(meta_model, plan, filled, device_name, capacity)

    def build_layout(vocab_parallel: bool) -> Layout:
        layout = Layout(stage_costs.override(vocab_parallel=True) if vocab_parallel else stage_costs, capacity=capacity)
        meta_model.structure.check_cuts(layout.partition)
        return layout

    return choose_layout(build_layout, meta_model, config, _features_of(meta_model, config))


def _usual_labelled_share(meta_model: MetaModel) -> float:
    """Returns the share for which the cut is least wrong at its worst. A loss_fn takes the logits of all tokens."""
    return 1.0 if meta_model.loss_fn or meta_model.frozen else 0.5


def _load(
    meta_model: MetaModel,
    layout: Layout,
    plan: ShardingPlan,
    vocab_plan: VocabPlan | None,
    mesh: Mesh,
    asked_compile: bool | str | None,
) -> tuple[LocalModel, FeatureHooks]:
    """Loads this rank's weights, and installs tensor, expert and vocabulary parallelism."""
    config = layout.config
    vocab_weights = vocab_plan.layers.weights if vocab_plan else frozenset()
    if vocab_plan:  # the head's features get whole gradients, so an adapter's A does too
        in_head = {name for name in plan.partial_grads if name.startswith(f"{vocab_plan.layers.head}.")}
        plan = replace(plan, partial_grads=plan.partial_grads - in_head)
    vocab_rows = {name: vocab_shard_range(len(meta_model.state[name]), mesh.pp, mesh.pp_rank) for name in vocab_weights}
    with mesh.sync_errors():
        local_model = LocalModel(
            meta_model,
            config,
            layout.schedule,
            plan,
            mesh.device,
            pp_rank=mesh.pp_rank,
            tp_rank=mesh.tp_rank,
            ep_rank=mesh.ep_rank,
            vocab_rows=vocab_rows,
        )
        compiler = compiled.install(local_model, meta_model, config, mesh, asked_compile)
        if vocab_plan and (rows := find_head_rows(local_model.model.get_submodule(vocab_plan.layers.head))):
            rows.frozen_rows = meta_model.read_token_rows(vocab_plan.layers.matrices[0], rows.tokens).to(mesh.device)
    group = TensorParallelGroup(mesh.submesh("tp")) if mesh.tp > 1 else None
    if group and (sequence := layers.install(local_model.model, plan, group, local_model.state.keys() - vocab_weights)):
        for cut in local_model.cuts.values():
            cast(LanguageModelCut, cut).sequence_parallel = sequence
    if mesh.device.type == "cuda":
        lazy.use_gpu_chunks(local_model.model, layout.capacity)
    dispatcher = experts.install(local_model, mesh, group, config.recomputed_blocks)
    dispatching = [layer.module for layer in dispatcher.block_of] if dispatcher else []
    for index in config.selective_blocks.intersection(local_model.local_blocks):
        selective.install(local_model.blocks[index], whole=dispatching)
    vocabulary = expert_load = None
    if vocab_plan:
        vocabulary = VocabParallel(local_model, vocab_plan, mesh.pp_rank, group, meta_model.structure.shifts_labels)
    if not (meta_model.sequential or config.model.inference) and (stacks := find_expert_stacks(meta_model.model)):
        rate = config.training.router_bias_rate or 0.0
        expert_load = ExpertLoad(mesh, local_model, stacks, _router_biases(meta_model, config), rate)
    hooks = FeatureHooks(local_model, layout.schedule, mesh.device, vocabulary, dispatcher, expert_load, compiler)
    return local_model, hooks
