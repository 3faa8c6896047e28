"""One step of a pipeline and one of the unsplit model, on the same weights and batch."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fullpipe.checking.compare import Comparison, StepResult, compare
from fullpipe.checking.objectives import unsplit_part
from fullpipe.distributed.dtensors import full_tensor
from fullpipe.errors import summarize_error
from fullpipe.features.experts.placement import gather_experts
from fullpipe.models.balance import set_balance_loss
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
    """The tiny copy's own forward and backward, on a copy and with no stage in it. A list has one batch a replica.

    In fp32 the batch is taken whole. A balance loss depends on which tokens run together, and so does bf16's rounding,
    which can send a token to another expert. Both are therefore run micro-batch by micro-batch, weighted by labels.
    For a pipeline with `other_attention` than the model's, bf16's weights also run in fp32, to show its rounding.
    `arguments` name an objective.
    """
    model: Any = copy.deepcopy(tiny_copy).to(device)
    if balance_loss is not None:
        set_balance_loss(model, balance_loss)
    balanced = getattr(model.config.get_text_config(), "output_router_logits", False)
    batches = [batch] if isinstance(batch, Mapping) else batch
    group = arguments["group_size"] if arguments else 1

    def term(model: Any, part: Batch, share: float) -> Tensor:
        inputs = {key: value.to(device, copy=True) for key, value in part.items()}
        if arguments:
            return unsplit_part(arguments["objective"], model, inputs, share)
        loss: Tensor = model(**inputs, use_cache=False).loss
        return loss * share

    if balanced or arguments or dtype != torch.float32:
        parts = [part for rows in batches for part in split_groups(dict(rows), microbatches, group)]
    else:
        parts = [{key: torch.cat([rows[key] for rows in batches]) for key in batches[0]}]
    _cast(model, dtype)
    outcome = _step(model, parts, term)
    if other_attention and dtype != torch.float32:
        return outcome._replace(in_fp32=_step(model.float(), parts, term).gradients)
    return outcome


def _step(model: Any, parts: Sequence[Batch], term_of: Callable[[Any, Batch, float], Tensor]) -> StepResult:
    by_rows = is_classifier(model)
    labels = [len(p["labels"]) if by_rows else int((p["labels"][:, 1:] != IGNORE_INDEX).sum()) for p in parts]
    loss = 0.0
    gradients: dict[str, Tensor] = {}
    for part, share in zip(parts, labels, strict=True):
        model.zero_grad()
        try:
            term = term_of(model, part, share / sum(labels))
            term.backward()
        except Exception as error:
            raise NoTinyCopyError.for_config(model.config, f"unsplit, it raises {summarize_error(error)}") from error
        loss += term.item()
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                gradients[name] = weight.grad.float().cpu() + gradients.get(name, 0)
    if not (math.isfinite(loss) and all(gradient.isfinite().all() for gradient in gradients.values())):
        raise NoTinyCopyError.for_config(model.config, "unsplit, its loss or gradients are not finite")
    return StepResult(loss, {name: gradients.get(name) for name, _ in model.named_parameters()})


def quantized_like(pipe: Pipeline, tiny_copy: nn.Module, dtype: torch.dtype) -> tuple[Any, frozenset[str]]:
    """The tiny copy with the values of the pipeline's 4-bit weights, and their names."""
    if not (names := pipe._local_model.quantized):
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
    """Every rank calls this with its replica's batch, and gets the comparison for the whole model."""
    loss = pipe.train_step(batch, **arguments).item()
    return compare(pipe._mesh.all_gather_object(StepResult(loss, full_gradients(pipe))), expected, dtype)


def full_gradients(pipe: Pipeline) -> dict[str, Tensor | None]:
    """This rank's. Those of weights that are spread over the pipeline are joined on its first rank."""
    own = {name: _gradient(weight) for name, weight in pipe.named_parameters()}
    for name, weight in pipe.named_parameters():
        if name in pipe._local_model.plan.expert_weights and weight.grad is not None:
            own[name] = gather_experts(pipe._mesh, weight.grad, everywhere=True)
    for name in pipe._local_model.vocab_rows:
        if (part := own[name]) is not None:
            own[name] = pipe._weights.joined(name, part)
            if own[name] is None:
                del own[name]
    return own


def _gradient(weight: Tensor) -> Tensor | None:
    """Slices are joined. What ranks hold alike is not exchanged, so each rank's own copy is compared."""
    gradient = None if weight.grad is None else full_tensor(weight.grad)
    return None if gradient is None else gradient.to("cpu", copy=True)


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """As `from_pretrained(dtype=...)` does: stored weights only, but for those that the model keeps in fp32."""
    state = {name: tensor for name, (tensor, _) in state_with_aliases(model).items()}
    _, used = weight_dtypes(model, state, dtype)
    for name, tensor in state.items():
        tensor.data = tensor.data.to(used[name])
