"""One rank's part in a training job: from its options to a run that is ready for its first step."""

import math
from contextlib import ExitStack
from dataclasses import replace

import torch
from rich.console import Console

from fullpipe.building import longest_row_that_fits
from fullpipe.data.batches import sample_statistics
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
from fullpipe.progress import progress as showing
from fullpipe.schedule.families.custom import DEFAULT_MICROBATCHES, has_fixed_size
from fullpipe.training.data.inputs import DataReader, TrainingData
from fullpipe.training.data.next_token import verify_next_token_loss
from fullpipe.training.data.stopping import set_special_tokens
from fullpipe.training.data.untrained_tokens import describe_trained_tokens, tokens_to_train
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.disk_space import check_disk_space, saved_bytes
from fullpipe.training.output.folder import RunFolder
from fullpipe.training.output.launches import describe_launch
from fullpipe.training.output.recorder import Recorder
from fullpipe.training.output.trackers import Trackers
from fullpipe.training.peak_flops import peak_flops
from fullpipe.training.run import Run
from fullpipe.training.state import find_train_state
from fullpipe.training.summary import describe_layout, summary_lines


def train(options: TrainOptions, console: Console, claimed: bool) -> int | None:
    """`claimed` says that the launcher holds the folder. Returns the signal that stopped the run, if one did."""
    mesh = init_command_mesh(options.timeout, options.pp, options.tp, options.dp, options.fsdp)
    with mesh.sync_errors():
        recorded = RunFolder(options.out).commits(options) if mesh.rank == 0 else None
    with showing("looking up the model"):
        options = pin_commit_on_all_ranks(options, mesh, recorded)
    folder, leader = RunFolder(options.out), mesh.rank == 0
    with ExitStack() as stack:
        with mesh.sync_errors():
            if leader and not claimed:
                stack.enter_context(folder.claim(options))
            dtype = choose_dtype(options.dtype)
        inputs = _read_inputs(options, mesh, console)
        with named_phase("looking for a checkpoint"), showing("verifying the checkpoint"), mesh.sync_errors():
            found = find_train_state(options, folder, inputs.identity, len(inputs.corpus)) if leader else None
        progress, notes = next(filter(None, mesh.all_gather_object(found)))
        if progress.finished:
            console.print(f"{folder.path} has finished its {progress.step:,} steps; ask for more to go on with it")
            return None
        is_plans_default = "plan" in options.given and "seq_len" not in options.given
        if is_plans_default and inputs.corpus.truncated_rows and not progress.checkpoint:
            raise FullpipeError(
                f"the plan is for --seq-len {options.seq_len}, which cuts "
                f"{pluralize(inputs.corpus.truncated_rows, 'row')} short; plan for the length that --preview shows without "
                f"--plan, or add --seq-len {options.seq_len} to cut them."
            )
        options = replace(
            options,
            seq_len=inputs.corpus.seq_len,
            epochs=None if options.steps else options.epochs or 1.0,
            lr=options.learning_rate(inputs.adapter),
            dtype="bf16" if dtype == torch.bfloat16 else "fp32",
            save_minutes=options.save_minutes if options.save_every else options.checkpoint_minutes,
        )
        trackers = Trackers(console)
        with mesh.sync_errors():
            known = folder.state().get("trackers", {}) if leader and progress.checkpoint else {}
            stack.enter_context(trackers.opened(options.trackers if leader else (), options.out, known))

        with showing(f"loading {options.model}", announce=True):
            tokens = tokens_to_train(options, inputs, mesh)
            pipe = Pipeline(**vars(replace(_options_for(options, inputs), trainable_tokens=tokens)))
        set_special_tokens(pipe._local_model.model, inputs.tokenizer, inputs.corpus.stop_tokens)
        inputs = replace(inputs, isolation=verify_next_token_loss(inputs.isolation, pipe))
        saved = saved_bytes(pipe, mesh, options, bf16=dtype == torch.bfloat16)
        with mesh.sync_errors(), folder.writing():
            if leader:
                check_disk_space(folder, options, saved, progress.steps - progress.step)
        peaks = mesh.all_gather_object(peak_flops(pipe.device, dtype, mesh.local_size))
        peak = sum(flops for flops, _ in peaks)
        lines = [
            *summary_lines(options, pipe, inputs, progress, saved),
            *describe_trained_tokens(pipe, inputs.tokenizer),
        ]
        console.print("\n".join([*lines, f"MFU is of {peaks[0][1]}: {peak / 1e12:.3g} TFLOP/s", *notes]))
        launch = describe_launch(options, pipe, inputs.identity, describe_layout(options, pipe), progress)
        recorder = Recorder(options, mesh, launch, trackers, console)
        return Run(options, mesh, pipe, inputs, progress, console, recorder, peak).train()


def _read_inputs(options: TrainOptions, mesh: Mesh, console: Console) -> TrainingData:
    """Tokenise the data. A length that the data asks for is lowered to what the layout is predicted to fit."""

    def read(options: TrainOptions) -> TrainingData:
        with showing("reading the model's config and tokenizer"), mesh.sync_errors():
            reader = DataReader(options)
        with named_phase("preparing the data"), showing("preparing the data"), mesh.sync_errors():
            return reader.read(console)

    inputs = read(options)
    if options.seq_len or (wanted := inputs.corpus.seq_len) <= DEFAULT_SEQ_LEN:
        return inputs
    with showing("predicting the memory"):
        longest = longest_row_that_fits(_options_for(options, inputs), mesh) or wanted
    if longest >= wanted:
        return inputs
    reason = f"the most that is predicted to fit the memory; --recompute, --slices or more ranks may fit {wanted}"
    return replace(read(replace(options, seq_len=max(longest, DEFAULT_SEQ_LEN))), length_reason=reason)


def _options_for(options: TrainOptions, inputs: TrainingData) -> PipelineOptions:
    corpus, alone = inputs.corpus, inputs.isolation.rows == "alone"
    return pipeline_options(options, corpus.seq_len, alone, len(inputs.tokenizer), corpus)


def pipeline_options(
    options: TrainOptions, seq_len: int, alone: bool, tokens: int | None, corpus: Corpus | None
) -> PipelineOptions:
    """What a job builds its `Pipeline` from. `alone` is whether rows must run alone; `tokens` are the tokenizer's."""
    rows, microbatches = options.rows_per_replica, options.microbatches
    if alone:
        if (microbatches or rows) < rows:
            raise FullpipeError(
                f"at --seq-len {seq_len} this model's rows must run alone, or a long one would change the loss "
                f"of the others; {microbatches} micro-batches cannot hold {rows} rows, so ask for {rows}."
            )
        microbatches = microbatches if has_fixed_size(options.schedule) else microbatches or rows
    if options.slices > 1 and not has_fixed_size(options.schedule):  # long rows are few, and the order is made for them
        microbatches = microbatches or min(rows, DEFAULT_MICROBATCHES)
    spread = options.vocab_parallel
    if spread is None and options.preferences and options.slices > 1 and not has_fixed_size(options.schedule):
        spread = False  # it would take a second forward pass, which the prices do not know of
    pairs = options.objective in ("dpo", "reward")
    labelled, document = (1.0, None) if corpus is None else sample_statistics(corpus)
    return options.for_pipeline(
        vocab_parallel=spread,
        labelled_share=labelled,
        document_length=document,
        microbatches=microbatches,
        dtype=choose_dtype(options.dtype),
        microbatch_shape=(math.ceil(rows / (microbatches or DEFAULT_MICROBATCHES)) * (1 + pairs), seq_len),
        num_labels=1 if options.objective == "reward" else None,
        resize_embeddings=tokens if options.resize_embeddings else None,
    )
