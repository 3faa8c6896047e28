"""Compares each compiled region with its eager self on the device: outputs, and all gradients through B and W."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from fullpipe.attention.interface import AttentionSwitch
from fullpipe.attention.kernels import Documents
from fullpipe.backward import deferred, grouped
from fullpipe.features.compiled import regions
from fullpipe.features.compiled.compiler import Compiler, Forward
from fullpipe.kernel_guard import assert_matches
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.models.blocks import find_blocks_name
from fullpipe.models.classifiers import dummy_labels
from fullpipe.models.guard import random_input_ids
from fullpipe.models.kernels import recurrent
from fullpipe.models.op_context import Job, op_context
from fullpipe.models.precision import weight_dtypes
from fullpipe.models.tensors import iter_tensors, map_tensors, state_tensors
from fullpipe.models.tiny import build_wide_copy, perturb_constant_weights

_ROWS, _LENGTH = 2, 75  # no tile divides them, so the kernels' masks are tried too
_DOCUMENTS = (50, 25, 75)
_TOLERANCE_16_BITS, _TOLERANCE = 3e-2, 2e-3  # the second leaves room for TF32


class BlockSetup(NamedTuple):
    """What the regions and their graphs depend on, besides the model's config."""

    dtype: torch.dtype
    lora_rank: int | None
    has_documents: bool  # whether the model uses fullpipe's attention
    traces_attention: bool
    flattens: bool


def try_blocks(device: torch.device, config: Any, setup: BlockSetup, backend: str, model_class: Any = None) -> None:
    """Raises unless the regions of a model with this config's widths compile, and compute what they do eagerly."""
    if model_class and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:  # a child has not run the user's script
        MODEL_FOR_CAUSAL_LM_MAPPING.register(type(config), model_class)
    model = build_wide_copy(config)
    ids = random_input_ids(model, _ROWS, _LENGTH)
    dummy_labels(model, ids)  # gives a classifier a padding token
    if setup.lora_rank:
        model = add_adapter(model, setup.lora_rank, seed=0)
        perturb_constant_weights(model, seed=0)
    state = state_tensors(model)
    dtypes = weight_dtypes(model, state, torch.bfloat16)[1]
    for name, tensor in state.items():
        tensor.data = tensor.data.to(setup.dtype if dtypes[name] == torch.bfloat16 else dtypes[name])
    model.to(device)
    recurrent.use_torch_scans(model)  # other packages' kernels have a trial of their own
    deferred.install(model)
    grouped.install(model)
    compiler = _ComparingCompiler(op_context(model), backend, is_dynamic=True, flattens=setup.flattens)
    compiler.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    compiler.tolerance = _TOLERANCE_16_BITS if setup.dtype.itemsize == 2 else _TOLERANCE
    blocks_name = find_blocks_name(model)
    parts = [*model.get_submodule(blocks_name).children(), *regions.outer_norms(model, blocks_name).values()]
    regions.install(parts, compiler, setup.traces_attention)
    documents = Documents.from_lengths(_DOCUMENTS, device) if setup.has_documents else None
    AttentionSwitch(model).call(documents, model, input_ids=ids.to(device), use_cache=False)
    if all(graphs.has_stopped for graphs in compiler.graphs.values()):
        raise RuntimeError("torch.compile can trace no part of it")


@dataclass(eq=False)
class _ComparingCompiler(Compiler):
    """Runs each outermost region both ways. Both get the same inputs, so that no router can choose other experts."""

    weights: Any = None
    tolerance: float = 0.0
    _running: str | None = None  # "eager" or "compiled", within an outermost region

    def is_active(self, decodes: bool) -> bool:
        return self._running != "eager"

    def run(self, name: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._running:
            return super().run(name, forward, args, kwargs)
        self._running = "compiled"
        actual = self._outputs_and_gradients(lambda *inputs: self.run(name, forward, *inputs), (args, kwargs))
        if failure := next(filter(None, (graphs.failure for graphs in self.graphs.values())), None):
            raise RuntimeError(failure)
        self._running = "eager"
        expected = self._outputs_and_gradients(lambda args, kwargs: forward(*args, **kwargs), (args, kwargs))
        for what, value in expected.items():
            assert_matches(f"in {name}, {what}", actual.get(what, torch.zeros_like(value)), value, self.tolerance)
        result = forward(*args, **kwargs)
        self._running = None
        return result

    def _outputs_and_gradients(self, function: Forward, inputs: Any) -> dict[str, Tensor]:
        inputs = map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), inputs)
        next(iter_tensors(inputs)).requires_grad_()
        outputs = [output for output in iter_tensors(function(*inputs)) if output.requires_grad]
        generator = torch.Generator().manual_seed(0)
        grads = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
        jobs: list[Job] = []
        with self.context.override(weight_grad_jobs=jobs):
            torch.autograd.backward(outputs, grads)
        with torch.no_grad():
            for job in jobs:
                job()
        found = {f"output {index}": output for index, output in enumerate(outputs)}
        found |= {f"input {i}'s gradient": t.grad for i, t in enumerate(iter_tensors(inputs)) if t.grad is not None}
        vectors = []
        for name, weight in self.weights.items():
            grad, weight.grad = weight.grad, None
            if grad is not None and grad.ndim > 1:
                found[f"the gradient of {name}"] = grad
            elif grad is not None:  # judged together, since that of a key's bias is only rounding
                vectors.append(grad.float().flatten())
        return found | ({"the gradient of norms and biases": torch.cat(vectors)} if vectors else {})
