"""Ask a tiny copy of a model how rows must be batched, so that each gets the next-token loss that it has alone."""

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

_LENGTHS = (7, 3, 11)


class Isolation(NamedTuple):
    rows: Literal["packed", "padded", "alone"]  # the closest that rows may come: in a sequence, a micro-batch, a step
    shifts_labels: bool = True  # whether the model's own loss pairs a label with the token before it
    checked: bool = True


def detect_isolation(config: PreTrainedConfig, seq_len: int) -> Isolation:
    """Refuses a model that has no next-token loss. Where no tiny copy can be built or run, rows are padded."""
    try:
        verdict = run_on_tiny_copy(config, _measure_isolation, seq_len, positions=seq_len)
    except NoTinyCopyError:
        return Isolation("padded", checked=False)
    if isinstance(verdict, str):
        raise FullpipeError(verdict.format(config.model_type))
    return verdict


@torch.no_grad()
def _measure_isolation(model: Any, seq_len: int) -> Isolation | str:
    """The verdict, or the refusal."""
    ids = random_input_ids(model.eval(), 1, sum(_LENGTHS))[:, : max(seq_len, 4)]
    sees_ahead, lag = bool(_embedding_gradients(model, ids, slice(0, 2))[:, 2:].any()), _label_shift(model, ids)
    if sees_ahead:
        return NOT_CAUSAL_MESSAGE
    if lag is None:
        return OTHER_LOSS_MESSAGE
    rows: Any = (
        "alone"
        if _depends_on_batch_length(model, ids, seq_len)
        else "packed"
        if _supports_packing(model, ids)
        else "padded"
    )
    return Isolation(rows, shifts_labels=lag == 1)


def _logits(model: Any, ids: Tensor, **arguments: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=ids, use_cache=False, **arguments).logits
    return logits


def _embedding_gradients(model: Any, ids: Tensor, places: slice, **arguments: Tensor) -> Tensor:
    """The gradient that the logits at `places` give the embedded tokens, a row for each token.

    A leak can be faint in a model with random weights, but a gradient that crosses no boundary is exactly zero.
    """
    embedded: list[Tensor] = []

    def watch(module: object, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
        (gradient,) = torch.autograd.grad(_logits(model, ids, **arguments)[:, places].square().sum(), embedded[0])
    return gradient.reshape(*ids.shape, -1)


def _label_shift(model: Any, ids: Tensor) -> int | None:
    """How far before a label the logits lie that score it. Terms of the loss that ignore the labels cancel."""
    place, logits = ids.shape[1] - 2, _logits(model, ids)[0]
    apart = logits[place - 1] - logits[place]
    pair, losses = (int(apart.argmax()), int(apart.argmin())), []
    for token in pair:
        labels = torch.full_like(ids, -100)
        labels[0, place] = token
        losses.append(model(input_ids=ids, labels=labels, use_cache=False).loss)
    misses = (logits[:, pair[1]] - logits[:, pair[0]] - (losses[0] - losses[1])).abs()
    return next((lag for lag in (1, 0) if misses[place - lag] <= 0.01 * apart.std()), None)


def _depends_on_batch_length(model: Any, ids: Tensor, seq_len: int) -> bool:
    """Whether a row changes beside one of `seq_len` tokens, as under rotary scaling that follows the longest row.

    The neighbour only has the last positions of so long a row, which costs nothing.
    """
    short = ids[:, : _LENGTHS[1]]
    early = torch.arange(short.shape[1])
    try:
        near, far = (
            _logits(model, short.expand(2, -1), position_ids=torch.stack([early, early + start]))[:1]
            for start in (0, max(0, seq_len - len(early)))
        )
    except Exception:  # it takes no positions
        return False
    return tensors_differ(far, near)


def _supports_packing(model: Any, ids: Tensor) -> bool:
    """Whether position_ids that restart give each document the logits that it has alone."""
    parts = [part for part in ids.tensor_split([ids.shape[1] // 3, ids.shape[1] // 2], 1) if part.numel()]
    positions, last = torch.cat([torch.arange(part.shape[1]) for part in parts])[None], parts[-1].shape[1]
    try:
        if tensors_differ(
            _logits(model, ids, position_ids=positions), torch.cat([_logits(model, p) for p in parts], 1)
        ):
            return False
        return not _embedding_gradients(model, ids, slice(-last, None), position_ids=positions)[:, :-last].any()
    except Exception:  # it takes no positions
        return False
