"""Tries the attention kernels that a model will use, before its weights take the GPU."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fullpipe.attention.interface import AttentionSwitch
from fullpipe.attention.kernels import selection
from fullpipe.attention.kernels.arguments import AttentionParams, AttentionSpec
from fullpipe.attention.kernels.cudnn import LENGTH_MULTIPLE
from fullpipe.models.inspection.dataflow import DataflowTracer
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tensors import copy_with_tensors, placeholder_like


def check_kernels(meta_model: MetaModel, device: torch.device, tp: int = 1, sliced: bool = False) -> None:
    """Asks for the verdict of each kernel that fullpipe's attention would choose for this model on this device."""
    if device.type != "cuda":
        return
    for found in attention_specs(meta_model, tp):
        spec = found._replace(sliced=sliced)
        if spec.head_dim == spec.value_dim or not selection.takes_unpadded(spec, device):
            spec = selection.with_padded_heads(spec, device)
        selection.choose_kernel(spec, device, LENGTH_MULTIPLE)
        selection.choose_kernel(spec, device)
        selection.uses_flex(spec, device)


def attention_specs(meta_model: MetaModel, tp: int = 1) -> list[AttentionSpec]:
    """Returns each distinct kind of attention in the model, as one of `tp` ranks runs it. It reads no weight."""
    specs: dict[AttentionSpec, None] = {}

    def record(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any
    ) -> Tensor:
        query, key, value = (t.transpose(1, 2) for t in (query, key, value))
        spec = AttentionSpec.of(query, key, value, AttentionParams(1.0, window, options["softcap"], 0.0), False)
        specs[spec._replace(heads=max(spec.heads // tp, 1), kv_heads=max(spec.kv_heads // tp, 1))] = None
        return query.new_zeros(*query.shape[:-1], value.shape[-1])

    cpu, dtypes = torch.device("cpu"), meta_model.compute_dtypes
    weights = {name: placeholder_like(tensor, 0.0, dtypes[name], cpu) for name, tensor in meta_model.state.items()}
    model = copy_with_tensors(meta_model.model, weights).to(cpu)
    ids = torch.zeros(1, 2, dtype=torch.long, device=cpu)
    # A model may raise anything. Whatever is missed here is tried at its first call instead.
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad(), DataflowTracer({}):
        AttentionSwitch(model).call(record, model, input_ids=ids, use_cache=False)
    return list(specs)
