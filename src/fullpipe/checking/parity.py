"""One step of a pipeline and one of the unsplit model, on the same weights and batch."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from transformers.pytorch_utils import Conv1D

from fullpipe.checking.compare import Comparison, StepResult, compare
from fullpipe.distributed.dtensors import local_tensor
from fullpipe.errors import summarize_error
from fullpipe.models.balance import scaled_balance_loss, set_balance_loss
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.precision import weight_dtypes
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.models.tensors import state_with_aliases
from fullpipe.models.tiny import NoTinyCopyError
from fullpipe.pipeline import Pipeline
from fullpipe.runtime.batching import split_groups
from fullpipe.runtime.formats import IGNORE_INDEX

Batch = Mapping[str, Tensor]


def unsplit_step(
    tiny_copy: nn.Module,
    batch: Batch | Sequence[Batch],
    microbatches: int,
    dtype: torch.dtype,
    balance_loss: float | None = None,
    device: torch.device | str = "cpu",
    other_attention: bool = False,
    arguments: Mapping[str, Any] | None = None,
) -> StepResult:
    """Returns the loss and gradients of the plain, unsplit model. A list of batches has one for each replica.

    In fp32 the batch is taken whole. A balance loss depends on which tokens run together, and so does bf16's rounding,
    which can send a token to another expert. Both are therefore run micro-batch by micro-batch, weighted by labels.
    `other_attention` says that the pipeline uses another attention kernel; the bf16 weights then also run in fp32, to
    measure the rounding. `arguments` has an `objective` and its `group_size`.
    """
    model: Any = copy.deepcopy(tiny_copy).to(device)
    if balance_loss is not None:
        set_balance_loss(model, balance_loss)
    balanced = getattr(model.config.get_text_config(), "output_router_logits", False)
    batches = [batch] if isinstance(batch, Mapping) else batch
    objective, group = (arguments["objective"], arguments["group_size"]) if arguments else (None, 1)
    if balanced or objective or dtype != torch.float32:
        parts = [part for rows in batches for part in split_groups(dict(rows), microbatches, group)]
    else:
        parts = [{key: torch.cat([rows[key] for rows in batches]) for key in batches[0]}]
    # As `from_pretrained(dtype=...)` does: only stored tensors are cast, and not those that the model keeps in fp32.
    state = {name: tensor for name, (tensor, _) in state_with_aliases(model).items()}
    _, dtypes = weight_dtypes(model, state, dtype)
    for name, tensor in state.items():
        tensor.data = tensor.data.to(dtypes[name])
    result = _accumulate_gradients(model, parts, objective)
    if other_attention and dtype != torch.float32:
        return result._replace(in_fp32=_accumulate_gradients(model.float(), parts, objective).gradients)
    return result


def _accumulate_gradients(model: Any, parts: Sequence[Batch], objective: Any) -> StepResult:
    """Runs forward and backward on each part, weighted by its share of the labels, and sums in fp32."""
    device = next(model.parameters()).device
    by_rows = is_classifier(model)
    labels = [len(p["labels"]) if by_rows else int((p["labels"][:, 1:] != IGNORE_INDEX).sum()) for p in parts]
    loss = 0.0
    gradients: dict[str, Tensor] = {}
    for part, count in zip(parts, labels, strict=True):
        model.zero_grad()
        try:
            inputs = {key: value.to(device, copy=True) for key, value in part.items()}
            part_loss = _weighted_loss(model, inputs, objective, count / sum(labels))
            part_loss.backward()
        except Exception as error:
            raise NoTinyCopyError.for_config(model.config, f"unsplit, it raises {summarize_error(error)}") from error
        loss += part_loss.item()
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                gradients[name] = weight.grad.float().cpu() + gradients.get(name, 0)
    if not (math.isfinite(loss) and all(gradient.isfinite().all() for gradient in gradients.values())):
        raise NoTinyCopyError.for_config(model.config, "unsplit, its loss or gradients are not finite")
    return StepResult(loss, {name: gradients.get(name) for name, _ in model.named_parameters()})


def quantized_like(pipe: Pipeline, tiny_copy: nn.Module, dtype: torch.dtype) -> tuple[Any, frozenset[str]]:
    """Returns the tiny copy with its weights rounded as the pipeline's 4-bit ones are, and those weights' names."""
    names = pipe.model_info.quantized
    if not names:
        return tiny_copy, names
    model = copy.deepcopy(tiny_copy)
    for name in names:
        layer: Any = model.get_submodule(name.removesuffix(".weight"))
        weight = layer.weight.data.t() if isinstance(layer, Conv1D) else layer.weight.data
        weight.copy_(QuantizedMatrix.quantize(weight.to(dtype), pipe.device).dequantize(dtype))
    return model, names


def step_and_compare(
    pipe: Pipeline, batch: Batch, expected: StepResult, dtype: torch.dtype, **arguments: Any
) -> Comparison:
    """Runs `train_step` on this replica's batch, and compares all ranks' results with `expected`. Collective."""
    loss = pipe.train_step(batch, **arguments).item()
    return compare(pipe.all_gather_object(StepResult(loss, full_gradients(pipe))), expected, dtype)


def full_gradients(pipe: Pipeline) -> dict[str, Tensor | None]:
    """Returns the unsharded gradient of each of this rank's parameters, on the host. Collective.

    Other ranks fill in only what this rank does not hold, so that each rank's own copy of a gradient is compared.
    """
    shards = pipe.local_shards()
    local = {
        name: (shards[name].offsets, local_tensor(weight.grad).to("cpu", copy=True))
        for name, weight in pipe.named_parameters()
        if weight.grad is not None
    }
    ranks = pipe.all_gather_object(local)
    gradients: dict[str, Tensor | None] = dict.fromkeys(shards)
    for name, (_, gradient) in local.items():
        gradients[name] = full = gradient.new_full(shards[name].shape, math.nan)
        for offsets, part in (rank[name] for rank in (*ranks, local) if name in rank):
            full[tuple(slice(start, start + size) for start, size in zip(offsets, part.shape, strict=True))] = part
    return gradients


def _weighted_loss(model: Any, rows: Batch, objective: Any, share: float) -> Any:
    """Returns the model's loss times `share`, or else the `objective` plus the balance loss times `share`."""
    if objective is None:
        return model(**rows, use_cache=False).loss * share
    output = model(input_ids=rows["input_ids"], attention_mask=rows["attention_mask"], use_cache=False)
    values = output.logits.float()
    if not is_classifier(model):
        values = pad(-cross_entropy(values[:, :-1].mT, rows["labels"][:, 1:], reduction="none"), (1, 0))
    return objective(values, rows)[0] + share * scaled_balance_loss(model, output)
