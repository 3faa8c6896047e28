"""Finds, on a tiny copy of a model, how rows may be batched so that each gets the loss that it would have alone."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from fullpipe.errors import FullpipeError
from fullpipe.models.guard import random_input_ids, run_on_tiny_copy, tensors_differ
from fullpipe.models.tiny import NoTinyCopyError

NOT_CAUSAL_MESSAGE = (
    "this {} model lets a token see those after it, so it would learn to copy them and "
    'not to predict them; train a causal model, or if its config.json has "is_decoder", set that to true.'
)
OTHER_LOSS_MESSAGE = (
    "the loss of this {} model is not the next-token loss; train it from Python, with Pipeline(loss_fn=...)."
)

_TRIAL_LENGTH, _SHORT_LENGTH = 21, 3


class Isolation(NamedTuple):
    """How a model's rows must be kept apart, and how its loss reads labels."""

    rows: Literal["packed", "padded", "alone"]  # what rows may share: a sequence, a micro-batch, or only a step
    shifts_labels: bool = True  # whether the model's own loss pairs a label with the token before it
    checked: bool = True  # False if no tiny copy could be run


def detect_isolation(config: PreTrainedConfig, seq_len: int) -> Isolation:
    """Returns how to batch the model's rows, padded if no tiny copy runs. Refuses all but a next-token loss."""
    try:
        verdict = run_on_tiny_copy(config, _measure_isolation, seq_len, positions=seq_len)
    except NoTinyCopyError:
        return Isolation("padded", checked=False)
    if isinstance(verdict, str):
        raise FullpipeError(verdict.format(config.model_type))
    return verdict


@torch.no_grad()
def _measure_isolation(model: Any, seq_len: int) -> Isolation | str:
    """Returns the model's `Isolation`, or the template of the message that refuses it."""
    ids = random_input_ids(model.eval(), 1, _TRIAL_LENGTH)[:, : max(seq_len, 4)]
    sees_ahead = bool(_embedding_gradients(model, ids, slice(0, 2))[:, 2:].any())
    shift = _label_shift(model, ids)
    if sees_ahead:
        return NOT_CAUSAL_MESSAGE
    if shift is None:
        return OTHER_LOSS_MESSAGE
    if _depends_on_batch_length(model, ids, seq_len):
        return Isolation("alone", shifts_labels=shift == 1)
    return Isolation("packed" if _supports_packing(model, ids) else "padded", shifts_labels=shift == 1)


def _logits(model: Any, ids: Tensor, **arguments: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=ids, use_cache=False, **arguments).logits
    return logits


def _embedding_gradients(model: Any, ids: Tensor, positions: slice, **arguments: Tensor) -> Tensor:
    """Returns the gradient of the logits at `positions` with respect to each token's embedding.

    A leak can be faint in a model with random weights, but a gradient that crosses no boundary is exactly zero.
    """
    embedded: list[Tensor] = []

    def capture(module: object, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(capture), torch.enable_grad():
        (gradient,) = torch.autograd.grad(_logits(model, ids, **arguments)[:, positions].square().sum(), embedded[0])
    return gradient.reshape(*ids.shape, -1)


def _label_shift(model: Any, ids: Tensor) -> int | None:
    """Returns how many positions before a label the logits lie that score it: 1, 0, or None if neither fits.

    It compares the losses for two labels, so terms of the loss that ignore the labels cancel.
    """
    position, logits = ids.shape[1] - 2, _logits(model, ids)[0]
    difference = logits[position - 1] - logits[position]
    pair, losses = (int(difference.argmax()), int(difference.argmin())), []
    for token in pair:
        labels = torch.full_like(ids, -100)
        labels[0, position] = token
        losses.append(model(input_ids=ids, labels=labels, use_cache=False).loss)
    errors = (logits[:, pair[1]] - logits[:, pair[0]] - (losses[0] - losses[1])).abs()
    return next((shift for shift in (1, 0) if errors[position - shift] <= 0.01 * difference.std()), None)


def _depends_on_batch_length(model: Any, ids: Tensor, seq_len: int) -> bool:
    """Returns whether a row's logits change beside a row of `seq_len` tokens, as under dynamic RoPE scaling.

    The neighbour has only the last positions of so long a row, which costs nothing.
    """
    short = ids[:, :_SHORT_LENGTH]
    early = torch.arange(short.shape[1])
    try:
        near, far = (
            _logits(model, short.expand(2, -1), position_ids=torch.stack([early, early + start]))[:1]
            for start in (0, max(0, seq_len - len(early)))
        )
    except Exception:  # the model takes no position_ids
        return False
    return tensors_differ(far, near)


def _supports_packing(model: Any, ids: Tensor) -> bool:
    """Returns whether position_ids that restart give each packed document the logits that it has alone."""
    parts = [part for part in ids.tensor_split([ids.shape[1] // 3, ids.shape[1] // 2], 1) if part.numel()]
    positions, last = torch.cat([torch.arange(part.shape[1]) for part in parts])[None], parts[-1].shape[1]
    try:
        packed = _logits(model, ids, position_ids=positions)
        if tensors_differ(packed, torch.cat([_logits(model, part) for part in parts], 1)):
            return False
        return not _embedding_gradients(model, ids, slice(-last, None), position_ids=positions)[:, :-last].any()
    except Exception:  # the model takes no position_ids
        return False
