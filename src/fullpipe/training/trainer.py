"""Sets up a training job on one rank: the data, the resume point, the pipeline and the logging."""

import math
from contextlib import ExitStack
from dataclasses import replace

import torch
from rich.console import Console

from fullpipe.building import longest_row_that_fits
from fullpipe.data.corpus import Corpus
from fullpipe.distributed.commits import pin_commit_on_all_ranks
from fullpipe.distributed.mesh import Mesh
from fullpipe.distributed.startup import init_command_mesh
from fullpipe.errors import FullpipeError
from fullpipe.formatting import pluralize
from fullpipe.launch.watchdog import named_phase
from fullpipe.models.precision import choose_dtype
from fullpipe.options import DEFAULT_SEQ_LEN, PipelineOptions
from fullpipe.pipeline import Pipeline
from fullpipe.progress import progress
from fullpipe.schedule.families.custom import DEFAULT_MICROBATCHES, has_fixed_size
from fullpipe.training.data.inputs import DataReader, TrainingData
from fullpipe.training.data.model_setup import set_special_tokens, verify_next_token_loss
from fullpipe.training.data.statistics import data_hints
from fullpipe.training.data.untrained_tokens import describe_trained_tokens, tokens_to_train
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.disk_space import check_disk_space, saved_bytes
from fullpipe.training.output.folder import RunFolder
from fullpipe.training.output.recorder import Recorder, describe_launch
from fullpipe.training.output.trackers import Trackers
from fullpipe.training.peak_flops import peak_flops
from fullpipe.training.run import Run
from fullpipe.training.state import find_train_state
from fullpipe.training.summary import describe_layout, summary_lines


def train(options: TrainOptions, console: Console, claimed: bool) -> int | None:
    """Runs this rank's part of a training job. Returns the number of the signal that stopped it early, or None.

    `claimed` says that the launcher already holds the lock on the run's folder.
    """
    mesh = init_command_mesh(options.timeout, options.pp, options.tp, options.dp, options.fsdp, options.ep)
    folder, is_rank0 = RunFolder(options.out), mesh.rank == 0
    with mesh.sync_errors():
        recorded = folder.commits(options) if is_rank0 else None
    with progress("looking up the model"):
        options = pin_commit_on_all_ranks(options, mesh, recorded)
    with ExitStack() as stack:
        with mesh.sync_errors():
            if is_rank0 and not claimed:
                stack.enter_context(folder.claim(options))
            dtype = choose_dtype(options.dtype)
        data = _read_data(options, mesh, console)
        with named_phase("looking for a checkpoint"), progress("verifying the checkpoint"), mesh.sync_errors():
            found = find_train_state(options, folder, data.identity, len(data.corpus)) if is_rank0 else None
        state, notes = next(filter(None, mesh.all_gather_object(found)))
        if state.finished:
            console.print(f"{folder.path} has finished its {state.step:,} steps; ask for more to go on with it")
            return None
        is_plans_default = "plan" in options.given and "seq_len" not in options.given
        if is_plans_default and data.corpus.truncated_rows and not state.checkpoint:
            raise FullpipeError(
                f"the plan is for --seq-len {options.seq_len}, which cuts "
                f"{pluralize(data.corpus.truncated_rows, 'row')} short; plan for the length that --preview shows "
                f"without --plan, or add --seq-len {options.seq_len} to cut them."
            )
        options = replace(
            options,
            seq_len=data.corpus.seq_len,
            epochs=None if options.steps else options.epochs or 1.0,
            lr=options.learning_rate(data.adapter),
            dtype="bf16" if dtype == torch.bfloat16 else "fp32",
            save_minutes=options.save_minutes if options.save_every else options.checkpoint_minutes,
        )
        trackers = Trackers(console)
        with mesh.sync_errors():
            tracker_ids = folder.state().get("trackers", {}) if is_rank0 and state.checkpoint else {}
            stack.enter_context(trackers.opened(options.trackers if is_rank0 else (), options.out, tracker_ids))

        with progress(f"loading {options.model}", announce=True):
            tokens = tokens_to_train(options, data, mesh)
            pipe = Pipeline(**vars(replace(_pipeline_options_for(options, data), trainable_tokens=tokens)))
        set_special_tokens(pipe.module, data.tokenizer, data.corpus.stop_tokens)
        data = replace(data, isolation=verify_next_token_loss(data.isolation, pipe))
        saved = saved_bytes(pipe, options)
        with mesh.sync_errors(), folder.writing():
            if is_rank0:
                check_disk_space(folder, options, saved, state.steps - state.step)
        peaks = mesh.all_gather_object(peak_flops(pipe.device, dtype, mesh.local_size))
        peak = sum(flops for flops, _ in peaks)
        lines = summary_lines(options, pipe, data, state, saved) + describe_trained_tokens(pipe, data.tokenizer)
        console.print("\n".join([*lines, f"MFU is of {peaks[0][1]}: {peak / 1e12:.3g} TFLOP/s", *notes]))
        launch = describe_launch(options, pipe, data.identity, describe_layout(options, pipe), state)
        recorder = Recorder(options, mesh, launch, trackers, console)
        return Run(options, mesh, pipe, data, state, console, recorder, peak).train()


def _read_data(options: TrainOptions, mesh: Mesh, console: Console) -> TrainingData:
    """Tokenises the data. A sequence length chosen from the data is lowered to what is predicted to fit in memory."""

    def read(options: TrainOptions) -> TrainingData:
        with progress("reading the model's config and tokenizer"), mesh.sync_errors():
            reader = DataReader(options)
        with named_phase("preparing the data"), progress("preparing the data"), mesh.sync_errors():
            return reader.read(console)

    data = read(options)
    wanted = data.corpus.seq_len
    if options.seq_len or wanted <= DEFAULT_SEQ_LEN:
        return data
    with progress("predicting the memory"):
        longest = longest_row_that_fits(_pipeline_options_for(options, data), mesh) or wanted
    if longest >= wanted:
        return data
    reason = f"the most that is predicted to fit the memory; --recompute, --slices or more ranks may fit {wanted}"
    return replace(read(replace(options, seq_len=max(longest, DEFAULT_SEQ_LEN))), length_reason=reason)


def _pipeline_options_for(options: TrainOptions, data: TrainingData) -> PipelineOptions:
    corpus, alone = data.corpus, data.isolation.rows == "alone"
    return pipeline_options(options, corpus.seq_len, alone, len(data.tokenizer), corpus)


def pipeline_options(
    options: TrainOptions, seq_len: int, rows_run_alone: bool, vocab_size: int | None, corpus: Corpus | None
) -> PipelineOptions:
    """Returns the arguments of a job's `Pipeline`, with micro-batch count and shape fitted to its batches.

    `rows_run_alone` asks for one row per micro-batch. `vocab_size` is the tokenizer's.
    """
    rows, microbatches = options.rows_per_replica, options.microbatches
    if rows_run_alone:
        if (microbatches or rows) < rows:
            raise FullpipeError(
                f"at --seq-len {seq_len} this model's rows must run alone, or a long one would change the loss "
                f"of the others; {microbatches} micro-batches cannot hold {rows} rows, so ask for {rows}."
            )
        microbatches = microbatches if has_fixed_size(options.schedule) else microbatches or rows
    vocab_parallel = options.vocab_parallel
    if options.slices > 1 and not has_fixed_size(options.schedule):
        microbatches = microbatches or min(rows, DEFAULT_MICROBATCHES)  # long rows are few
        if vocab_parallel is None and options.preferences:
            vocab_parallel = False  # it would take a second forward pass, which the cost model does not count
    pairs = options.objective in ("dpo", "reward")
    return options.for_pipeline(
        vocab_parallel=vocab_parallel,
        **data_hints(options, corpus),
        microbatches=microbatches,
        dtype=choose_dtype(options.dtype),
        microbatch_shape=(math.ceil(rows / (microbatches or DEFAULT_MICROBATCHES)) * (1 + pairs), seq_len),
        num_labels=1 if options.objective == "reward" else None,
        resize_embeddings=vocab_size if options.resize_embeddings else None,
    )
