"""`fullpipe.load_batches`: the data loading of `fullpipe train`, for a user's own training loop."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fullpipe.data.store import LABEL_BIT
from fullpipe.data.tokenizer import load_tokenizer, tokenizer_source
from fullpipe.errors import FullpipeError, check_count
from fullpipe.models.adapters.sources import resolve_base_model
from fullpipe.models.loading.source import max_positions, read_config
from fullpipe.models.loading.stop_tokens import get_stop_tokens
from fullpipe.models.parts import get_vocab_size
from fullpipe.pipeline import Pipeline
from fullpipe.progress import progress_on
from fullpipe.training.data.inputs import TokenizerSetup
from fullpipe.training.data.microbatches import Microbatch, MicrobatchBuilder, step_indices
from fullpipe.training.data.model_setup import set_special_tokens, verify_next_token_loss
from fullpipe.training.data.untrained_tokens import check_learnable
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.console import run_console
from fullpipe.unsupported import check_features

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Batches:
    """Each step's micro-batches for this replica. Every iteration gives the same batches."""

    _steps: int
    _iterate: Callable[[], Iterator[list[Microbatch]]]

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[Microbatch]]:
        return self._iterate()


def load_batches(
    pipe: Pipeline,
    data: Source | Sequence[Source],
    batch_size: int = 8,
    *,
    seq_len: int | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    start: int = 0,
    seed: int | None = 0,
    pack: bool = True,
    data_weights: Sequence[float] | None = None,
    pairs: bool = False,
    for_objective: bool = False,
    tokenizer: Any = None,
    cache: Source | None = None,
) -> Batches:
    """Returns this replica's batches, with the packing, labels and order of `fullpipe train`. `len()` counts steps.

    The other arguments are that command's flags. Like it, this prints a summary on rank 0, and makes the model stop on
    the tokens that end the data's answers.

    Args:
        start: the number of steps to skip, as after loading a checkpoint.
        seed: None is the stored order, as for evaluating.
        pairs: read `chosen` and `rejected`, each pair as two rows in turn. Use them with `group_size=2`.
        for_objective: add the columns `step_size` and `step_labels`: the whole step's sequences or pairs, and its
            labelled tokens, over all replicas. Pairs always have them. An objective works row by row, so rows are
            not packed.
        tokenizer: replaces the model's own.
    """
    if not isinstance(pipe, Pipeline):
        given = type(pipe).__name__
        raise FullpipeError(f"load_batches takes a Pipeline first, not a {given}; pass it, then the data.")
    check_features({"nn.Sequential": isinstance(pipe.module, torch.nn.Sequential), "load_batches": True})
    for name, count in (("batch_size", batch_size), ("seq_len", seq_len), ("steps", steps)):
        check_count(name, 1 if count is None else count)
    if type(start) is not int or start < 0:
        raise FullpipeError(f"start={start!r} is not a number of steps; use 0 or more.")
    for name, value, kind, wanted in (
        ("seed", seed, int, "a whole number"),
        ("epochs", epochs, int | float, "a number"),
        ("data_weights", data_weights, list | tuple, "a list of numbers"),
    ):
        if value is not None and not isinstance(value, kind):
            raise FullpipeError(f"{name}={value!r} must be {wanted}, or None.")
    classifies = pipe.pipeline_config.model.num_labels is not None
    if classifies and not pairs:
        raise FullpipeError(
            "load_batches reads no classes for a classifier; pass pairs=True, or make your own batches."
        )
    if seed is None and data_weights is not None:
        raise FullpipeError("seed=None is the stored order, which has no data_weights; give a seed, or no weights.")
    options = TrainOptions(
        "",
        tuple(os.fspath(source) for source in ([data] if isinstance(data, str | os.PathLike) else data)),
        Path(),
        batch_size=batch_size,
        seq_len=seq_len,
        steps=steps,
        epochs=epochs,
        pack=pack and not for_objective,
        data_weights=None if data_weights is None else ",".join(map(str, data_weights)),
        cache=None if cache is None else Path(cache),
        objective="reward" if classifies else "dpo" if pairs else "sft",
    )
    model, source = pipe.module, pipe.model_info.source
    config = read_config(source) if source else pipe.config
    length = options.max_seq_len(max_positions(config))
    tokenizer = _load_tokenizer_of(pipe) if tokenizer is None else tokenizer
    setup = TokenizerSetup(tokenizer, length, get_vocab_size(model), get_stop_tokens(model))
    console = run_console(quiet=pipe.rank > 0)
    with progress_on(console):
        corpus, _, isolation = setup.read(options, config, console)
        check_learnable(pipe, corpus, tokenizer)
    set_special_tokens(model, tokenizer, corpus.stop_tokens)
    stop = options.end_position(len(corpus))
    console.print("\n".join([corpus.summary, *corpus.describe_mix(range(stop), seed or 0)]))
    if for_objective:  # an objective takes the labels as they are, and shifts them itself
        isolation = isolation._replace(shifts_labels=True)
    elif pipe.pipeline_config.training.loss_fn is None:  # a loss_fn need not be the next-token loss
        isolation = verify_next_token_loss(isolation, pipe)
    builder, positions = MicrobatchBuilder(pipe, isolation), range(start * batch_size, stop)

    def iterate() -> Iterator[list[Microbatch]]:
        plain_steps = builder.steps(corpus, batch_size, seed, positions)
        for indices in step_indices(corpus, batch_size, seed, positions):
            if pairs:
                groups = builder.microbatch_indices(corpus, indices)
                step = [builder.collate_preferences(corpus, group, (0, 1)) for group in groups]
            else:
                step = next(plain_steps)
            totals = {}
            if pairs or for_objective:
                labels = sum(int((corpus[index] >= LABEL_BIT).sum()) for index in indices)
                totals = {"step_size": torch.tensor(len(indices)), "step_labels": torch.tensor(labels)}
            yield [microbatch | totals for microbatch in step]

    return Batches(math.ceil(len(positions) / batch_size), iterate)


def _load_tokenizer_of(pipe: Pipeline) -> Any:
    name = pipe.model_info.name or pipe.config.name_or_path
    if not name:
        raise FullpipeError("this model was not loaded from a folder or the hub; pass its tokenizer as tokenizer=.")
    return load_tokenizer(tokenizer_source(name, resolve_base_model(name) or name))
