"""What a loaded model needs before it trains on a corpus: a check of its loss, and its stop or padding tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from fullpipe.data.isolation import NOT_CAUSAL_MESSAGE, OTHER_LOSS_MESSAGE, Isolation
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.lora import is_peft
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.stop_tokens import add_stop_tokens
from fullpipe.pipeline import Pipeline
from fullpipe.training.data.microbatches import shift_labels

_PROBE_LENGTH = 8
_TOLERANCE = 0.02  # in nats, which leaves room for the rounding of bf16


def verify_next_token_loss(isolation: Isolation, pipe: Pipeline) -> Isolation:
    """Returns `isolation` with `shifts_labels` measured on the pipeline, if no tiny copy could check it. Collective.

    Raises FullpipeError if the model is not causal, or if its loss is not the next-token loss.
    """
    if isolation.checked:
        return isolation
    ids = torch.arange(10, 10 + _PROBE_LENGTH)[None]
    other_ending = ids + (torch.arange(_PROBE_LENGTH) >= _PROBE_LENGTH // 2) * _PROBE_LENGTH
    first, second = (pipe.log_probs({"input_ids": row, "labels": ids}).cpu() for row in (ids, other_ending))
    if (first - second)[:, : _PROBE_LENGTH // 2 + 1].abs().max() > _TOLERANCE:
        raise FullpipeError(NOT_CAUSAL_MESSAGE.format(pipe.config.model_type))
    expected = -float(first.sum()) / (_PROBE_LENGTH - 1)
    candidates = {True: ids, False: shift_labels(ids)}
    losses = {
        shifts: float(pipe.eval_step({"input_ids": ids, "labels": labels})) for shifts, labels in candidates.items()
    }
    shifts = min(losses, key=lambda shifts: abs(losses[shifts] - expected))
    if abs(losses[shifts] - expected) > _TOLERANCE * max(1, expected):
        raise FullpipeError(OTHER_LOSS_MESSAGE.format(pipe.config.model_type))
    return Isolation(isolation.rows, shifts_labels=shifts)


def set_special_tokens(model: Any, tokenizer: PreTrainedTokenizerBase, stop_tokens: Sequence[int]) -> None:
    """Makes a language model stop on `stop_tokens`, or gives a classifier the padding token that ends its rows."""
    if is_classifier(model):
        config = model.config.get_text_config()
        if is_peft(model) and config.pad_token_id in range(len(tokenizer)):
            return  # plain peft opens an adapter with its base's padding token
        choices = tokenizer.pad_token_id, config.pad_token_id, tokenizer.eos_token_id, 0
        config.pad_token_id = next(token for token in choices if token is not None)
    else:
        add_stop_tokens(model, stop_tokens)
