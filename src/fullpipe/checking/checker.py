"""What each rank does for `fullpipe check`: inspect the model at its real size, then run its tiny copy."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch

from fullpipe.building import resolve_layout
from fullpipe.checking.batches import as_preference_pairs, replica_batches, with_common_prefix
from fullpipe.checking.compare import Comparison
from fullpipe.checking.links import try_links
from fullpipe.checking.machine_report import environment_lines, kernel_lines, link_lines
from fullpipe.checking.parity import quantized_like, step_and_compare, unsplit_step
from fullpipe.config import LORA_SETTINGS, AdapterConfig
from fullpipe.data.corpus import Corpus
from fullpipe.data.isolation import detect_isolation
from fullpipe.data.tokenizer import load_tokenizer, tokenizer_source
from fullpipe.declaring import split_list
from fullpipe.distributed.commits import pin_commit_on_all_ranks
from fullpipe.distributed.mesh import Mesh
from fullpipe.distributed.startup import init_command_mesh
from fullpipe.errors import FullpipeError
from fullpipe.kernel_guard import VERDICTS
from fullpipe.launch.watchdog import named_phase
from fullpipe.models.adapters.lora import add_adapter, import_peft
from fullpipe.models.adapters.sources import resolve_base_model
from fullpipe.models.adapters.targets import name_in_block
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.source import max_positions, read_config
from fullpipe.models.parts import get_vocab_size
from fullpipe.models.precision import choose_dtype
from fullpipe.models.tiny import build_tiny_copy, count_blocks, perturb_constant_weights
from fullpipe.options import PipelineOptions
from fullpipe.pipeline import Pipeline
from fullpipe.report.plan_text import schedule_notes
from fullpipe.schedule import dataflow
from fullpipe.training.data.inputs import DataReader
from fullpipe.training.objectives import objective_arguments
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.console import run_console
from fullpipe.training.trainer import pipeline_options

LINK_BYTES = 32 << 20  # the hidden state of 4,096 tokens at width 4,096 in bf16


def check(options: TrainOptions) -> tuple[list[str], bool]:
    """Runs this rank's part of `fullpipe check`. Returns the lines to print, and whether the gradients matched."""
    mesh = init_command_mesh(options.timeout, options.pp, options.tp, options.dp, options.fsdp, options.ep)
    on_gpus = all(mesh.all_gather_object(mesh.device.type == "cuda"))
    if on_gpus:
        VERDICTS.forget(before=time.time())
        _print_now(environment_lines(mesh), mesh)
    options = pin_commit_on_all_ranks(options, mesh)
    with mesh.sync_errors():
        base = resolve_base_model(options.model)
    with named_phase("preparing the data"), mesh.sync_errors():
        corpus, lines = _read_corpus(options)
        wanted = _training_pipeline_options(options, base or options.model, corpus)
    real, _, layout, split = resolve_layout(wanted, mesh)  # which tries the kernels at the model's real sizes
    if on_gpus:
        _print_now(kernel_lines(mesh), mesh)
        links = try_links(mesh, dataflow(layout.schedule).links, LINK_BYTES)
        _print_now(link_lines(links, LINK_BYTES, "NCCL" if mesh.comm_device.type == "cuda" else "Gloo"), mesh)
        if not all(link.intact for link in links):
            return [*lines, "MISMATCH  a link changes the values that it carries"], False
    with mesh.sync_errors():
        dtype = choose_dtype(options.dtype)
        schedule = layout.schedule.truncated(min(layout.schedule.microbatches, options.rows_per_replica))
        # Where it matters which blocks share a stage, the tiny copy is cut at the very same places.
        is_by_block = not isinstance(options.recompute, bool | str)
        same_cuts = options.partition or real.structure.constraints or is_by_block or base
        blocks = None if same_cuts else len(layout.partition)
        tiny_copy: Any = build_tiny_copy(real.model.config, blocks, options.seed, options.tp, ep=options.ep)
        partition, config = _shrink_partition(layout.partition, count_blocks(tiny_copy)), tiny_copy.config
        if is_classifier(tiny_copy):
            config.get_text_config().pad_token_id = 0
        if base:
            tiny_copy = _with_adapter_like(real.model, tiny_copy, options.seed)
        elif options.lora_rank is not None:
            settings = _tiny_lora_settings(options.config.lora)
            tiny_copy = add_adapter(tiny_copy, options.lora_rank, options.seed, settings=settings)
        perturb_constant_weights(tiny_copy, options.seed)
        batches = replica_batches(options.dp, schedule.microbatches, options.seed)
        objective = "reward" if is_classifier(real.model) else options.preferences
        arguments = objective_arguments(objective, options.beta) if objective else {}
        shares = bool(layout.config.schedule.share_prefixes)
        batches = with_common_prefix(batches, options.seed) if shares else batches
        batches = as_preference_pairs(batches) if objective else batches
    # The schedule and the tiny copy already embody these options.
    unset: dict[str, Any] = dict.fromkeys(("microbatches", "chunks", "memory_limit", "microbatch_shape"))
    unset |= dict.fromkeys(("lora_rank", *LORA_SETTINGS, "resize_embeddings"))
    resolved: dict[str, Any] = {"vocab_parallel": split is not None, "quantize": "nf4" if real.quantize else None}
    resolved["share_prefixes"] = shares  # its rows are too short for sharing to pay
    tiny = replace(wanted, model=tiny_copy, schedule=schedule, partition=partition, **resolved, **unset)
    pipe = Pipeline(**vars(tiny))
    with mesh.sync_errors():
        tiny_copy, quantized = quantized_like(pipe, tiny_copy, dtype)
        expected = unsplit_step(
            tiny_copy,
            batches,
            schedule.microbatches,
            dtype,
            balance_loss=options.balance_loss,
            device=mesh.device,
            other_attention=real.uses_fullpipe_attention,
            arguments=arguments,
        )
    expected = expected._replace(gradients={n: g for n, g in expected.gradients.items() if n not in quantized})
    comparison = step_and_compare(pipe, batches[pipe.dp_rank], expected, dtype, **arguments)
    mesh_note, batch_note = schedule_notes(schedule)
    lines += [
        f"model     {config.model_type}, {real.structure.blocks} blocks cut as {list(layout.partition)}: "
        "the guards pass",
        f"program   {schedule.name}, {options.parallelism_summary}{mesh_note}, "
        f"{schedule.microbatches} micro-batches{batch_note}: verified",
    ]
    if quantized:
        lines.append(f"4 bits    {len(quantized)} matrices, against the unsplit model with the same rounding")
    if shares:
        lines.append("prefixes  shared, on rows that start alike")
    if objective:
        lines.append(f"objective {objective}, on made-up pairs")
    size = f"tiny copy {tiny_copy.num_parameters():,} parameters, {sum(partition)} blocks cut as {list(partition)}"
    gradients = sum(gradient is not None for gradient in expected.gradients.values())
    return [*lines, size, _verdict_line(comparison, gradients)], not comparison.mismatched


def _print_now(lines: Iterable[str], mesh: Mesh) -> None:
    """Prints on rank 0 at once, so that the report survives a later crash or hang."""
    console = run_console(quiet=mesh.rank > 0)
    for line in lines:
        console.print(line)


def _tiny_lora_settings(lora: AdapterConfig) -> AdapterConfig:
    """Returns the job's LoRA settings for the tiny copy: no dropout, and a layer's name means it in every block."""
    targets, saved = (
        tuple(name_in_block(f".{name}").lstrip(".") for name in split_list(names))
        for names in (lora.lora_targets, lora.modules_to_save)
    )
    return replace(lora, lora_dropout=None, lora_targets=targets, modules_to_save=saved)


def _read_corpus(options: TrainOptions) -> tuple[Corpus | None, list[str]]:
    """Returns the corpus, or None and a note if it cannot be read. It affects only the partition, so that is fine."""
    if not options.data or options.partition:
        return None, []
    try:
        return DataReader(options).read(run_console(quiet=True)).corpus, []
    except FullpipeError as error:
        return None, [f"data      not read, so train may cut otherwise: {error}"]


def _training_pipeline_options(options: TrainOptions, base: str, corpus: Corpus | None) -> PipelineOptions:
    """Returns the options with which `fullpipe train` would build its `Pipeline`."""
    config, rows_run_alone = read_config(base), False
    seq_len = options.seq_len_without_data(max_positions(config)) if corpus is None else corpus.seq_len
    with suppress(FullpipeError):  # a model without a next-token loss is trained from Python, and may be checked
        rows_run_alone = detect_isolation(config, seq_len).rows == "alone"
    tokens = len(load_tokenizer(tokenizer_source(options.model, base))) if options.resize_embeddings else None
    return pipeline_options(options, seq_len, rows_run_alone, tokens, corpus)


def _with_adapter_like(real: Any, small: Any, seed: int) -> Any:
    config = deepcopy(real.active_peft_config)
    config.lora_dropout, config.base_model_name_or_path = 0.0, None
    if tokens := config.trainable_token_indices:
        last = [get_vocab_size(small) - 1]
        config.trainable_token_indices = dict.fromkeys(tokens, last) if isinstance(tokens, dict) else last
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return import_peft().get_peft_model(small, config)


def _shrink_partition(partition: Sequence[int], blocks: int) -> tuple[int, ...]:
    counts = list(partition)
    while sum(counts) > blocks:
        counts[counts.index(max(counts))] -= 1
    return tuple(counts)


def _verdict_line(comparison: Comparison, gradients: int) -> str:
    name, error = comparison.worst
    worst = f"worst relative error {error:.1e} in {name} (tolerance {comparison.tolerance:.0e})"
    if comparison.mismatched:
        return f"MISMATCH  in {len(comparison.mismatched)} of the loss and {gradients} gradients; {worst}"
    return f"ok        the loss and {gradients} gradients match; {worst}"
