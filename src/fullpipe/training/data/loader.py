"""`fullpipe.load_batches`: the data of `fullpipe train`, for a loop of one's own."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fullpipe.data.corpus import Corpus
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
from fullpipe.training.data.next_token import verify_next_token_loss
from fullpipe.training.data.stopping import set_special_tokens
from fullpipe.training.data.untrained_tokens import check_learnable
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.console import run_console
from fullpipe.unsupported import check_features

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Batches:
    """Each step's micro-batches for this replica. It can be gone through again, and gives the same."""

    _steps: MicrobatchBuilder
    _corpus: Corpus
    _order: tuple[int, int | None, int, int]  # the batch size, the seed, and the first and last positions
    _pairs: bool
    _for_objective: bool

    def __len__(self) -> int:
        batch_size, _, start, stop = self._order
        return max(0, math.ceil((stop - start) / batch_size))

    def __iter__(self) -> Iterator[list[Microbatch]]:
        steps, corpus = self._steps, self._corpus
        plain = steps.steps(corpus, *self._order)
        for numbers in step_indices(corpus, *self._order):
            parts = (
                [steps.collate_preferences(corpus, h, (0, 1)) for h in steps.microbatch_indices(corpus, numbers)]
                if self._pairs
                else next(plain)
            )
            totals = self._totals(numbers)
            yield [part | totals for part in parts]

    def _totals(self, numbers: Sequence[int]) -> Microbatch:
        if not self._for_objective:
            return {}
        labels = sum(int((self._corpus[number] >= LABEL_BIT).sum()) for number in numbers)
        return {"step_size": torch.tensor(len(numbers)), "step_labels": torch.tensor(labels)}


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
    """This replica's batches, with the packing, labels and order of `fullpipe train`. `len()` is the number of steps.

    The other arguments are that command's flags. Like it, this prints a summary on rank 0, and makes the model stop on
    the tokens that end the data's answers.

    Args:
        start: the steps to pass over, as after loading a checkpoint.
        seed: None is the stored order, as for evaluating.
        pairs: read `chosen` and `rejected`, each pair as two rows in turn. Use them with `group_size=2`.
        for_objective: add the columns `step_size` and `step_labels`: the whole step's sequences or pairs, and its
            labelled tokens, over all replicas. Pairs always have them. An objective works row by row, so rows are
            not packed.
        tokenizer: in place of the model's own.
    """
    if not isinstance(pipe, Pipeline):
        raise FullpipeError(
            f"load_batches takes a Pipeline first, not a {type(pipe).__name__}; pass it, then the data."
        )
    check_features({**pipe._features, "load_batches": True})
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
    if (scores := bool(pipe._features["a classifier"])) and not pairs:
        raise FullpipeError(
            "load_batches reads no classes for a classifier; pass pairs=True, or make your own batches."
        )
    if seed is None and data_weights is not None:
        raise FullpipeError("seed=None is the stored order, which has no data_weights; give a seed, or no weights.")
    options = TrainOptions(
        "",
        tuple(os.fspath(one) for one in ([data] if isinstance(data, str | os.PathLike) else data)),
        Path(),
        batch_size=batch_size,
        seq_len=seq_len,
        steps=steps,
        epochs=epochs,
        pack=pack and not for_objective,
        data_weights=None if data_weights is None else ",".join(map(str, data_weights)),
        cache=None if cache is None else Path(cache),
        objective="reward" if scores else "dpo" if pairs else "sft",
    )
    model, config = (
        pipe._local_model.model,
        read_config(pipe.model_info.source) if pipe.model_info.source else pipe.config,
    )
    length = options.max_seq_len(max_positions(config))
    encoding = TokenizerSetup(
        _tokenizer(pipe) if tokenizer is None else tokenizer, length, get_vocab_size(model), get_stop_tokens(model)
    )
    with progress_on(console := run_console(quiet=pipe.rank > 0)):
        corpus, _, found = encoding.read(options, config, console)
        check_learnable(pipe, corpus, encoding.tokenizer)
    set_special_tokens(model, encoding.tokenizer, corpus.stop_tokens)
    stop = options.end_position(len(corpus))
    console.print("\n".join([corpus.summary, *corpus.describe_mix(range(stop), seed or 0)]))
    if for_objective:  # which takes the labels as they are, and shifts them itself
        found = found._replace(shifts_labels=True)
    elif not pipe._engine.loss_functions(None):  # a loss_fn need not be the next-token loss
        found = verify_next_token_loss(found, pipe)
    order = batch_size, seed, start * batch_size, stop
    return Batches(MicrobatchBuilder(pipe, found), corpus, order, pairs, pairs or for_objective)


def _tokenizer(pipe: Pipeline) -> Any:
    name = pipe.model_info.name or pipe.config.name_or_path
    if not name:
        raise FullpipeError("this model was not loaded from a folder or the hub; pass its tokenizer as tokenizer=.")
    return load_tokenizer(tokenizer_source(name, resolve_base_model(name) or name))
