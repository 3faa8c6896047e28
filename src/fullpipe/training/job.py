"""Starts a training job. Whatever can be checked without torch is checked before any rank starts."""

import os
from dataclasses import replace
from functools import partial

from fullpipe.data.files.sources import locate_data
from fullpipe.errors import FullpipeError
from fullpipe.extras import require_extra
from fullpipe.formatting import pluralize
from fullpipe.launch.launcher import joined_world_size, launch
from fullpipe.launch.preflight import check_layout, check_model_path, check_schedule, first_line
from fullpipe.progress import importing, progress_on
from fullpipe.text import expand_user
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.console import rank0_console
from fullpipe.training.output.folder import RunFolder
from fullpipe.training.resuming import job_ids, with_resumed_settings


def run_job(options: TrainOptions) -> int | None:
    """Runs `fullpipe train`. Returns the number of the signal that stopped the run early, or None."""
    for name in options.trackers:
        require_extra(name, f"--report-to {name}", name)
    if options.lora_rank:
        require_extra("lora", "LoRA", "peft")
    _check_data_files(options)
    check_model_and_layout(options)
    console, world = rank0_console(), joined_world_size()
    if world is not None and not options.preview:
        console.print(first_line(f"training {options.model} on {pluralize(world, 'rank')}"))
        return launch(partial(_join_job, options), options.ranks, graceful=True)
    options = with_resumed_settings(options, [job_ids(options.command)])
    if options.preview:
        console.print(first_line(f"previewing the data for {options.model}"))
        with progress_on(console):
            with importing():
                from fullpipe.training.data.preview import preview
            preview(options)
        return None
    with RunFolder(options.out).claim(options):
        if options.layout:
            console.print(first_line(f"choosing a layout for {options.model}"))
        with progress_on(console):
            options = _with_auto_layout(options)
        console.print(first_line(f"training {options.model} on {pluralize(options.ranks, 'rank')}"))
        return launch(partial(_run_rank, options), options.ranks, graceful=True)


def check_model_and_layout(options: TrainOptions) -> None:
    """Raises FullpipeError for a model that is missing, or a layout that would suit none. It imports no torch."""
    if isinstance(options.schedule, str):  # a plan's is built already
        check_schedule(options.schedule, options.chunks)
    if options.resume:  # the run's own settings may yet replace the flags' defaults
        return
    check_model_path(options.model)
    if isinstance(options.schedule, str) and not (options.layout or options.preview):
        check_layout(options, options.schedule)


def _check_data_files(options: TrainOptions) -> None:
    for source in (*options.data, *options.eval_data):
        locate_data(source)
    template = options.chat_template or ""
    is_path = template.startswith((".", "~", os.sep)) or template.lower().endswith((".jinja", ".json"))
    if is_path and not os.path.lexists(expand_user(template)):
        raise FullpipeError(f"--chat-template {template} does not exist; give a Jinja file or an instruct model.")


def _with_auto_layout(options: TrainOptions) -> TrainOptions:
    if not options.layout:
        return options
    with importing():
        from fullpipe.training.auto_layout import choose_layout
    return choose_layout(options, RunFolder(options.out).commits(options))


def _run_rank(options: TrainOptions) -> int | None:
    """Trains as a rank of fullpipe's launcher, which has resolved the options and locked the folder."""
    with progress_on(console := rank0_console()):
        with importing():
            from fullpipe.training.trainer import train
        return train(options, console, claimed=True)


def _join_job(options: TrainOptions) -> int | None:
    """Trains as one of torchrun's ranks. Rank 0 reads the run's folder for all ranks, and locks it."""
    with progress_on(console := rank0_console()):
        with importing():
            from fullpipe.distributed.startup import init_command_mesh
            from fullpipe.training.trainer import train
        mesh = init_command_mesh(options.timeout, joined_world_size() or 1, 1)
        ids = mesh.all_gather_object(job_ids(options.command))
        with mesh.sync_errors():
            resumed = with_resumed_settings(options, ids) if mesh.rank == 0 else options
        changes = {name: value for name, value in vars(resumed).items() if value != vars(options)[name]}
        options = _with_auto_layout(replace(options, **mesh.all_gather_object(changes)[0]))
        return train(options, console, claimed=False)
