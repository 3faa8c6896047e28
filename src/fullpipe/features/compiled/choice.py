"""Decides whether a model's blocks are compiled, and sets their compilation up."""

import os
import shutil
import sys
from contextlib import suppress

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from fullpipe.attention.guard import check_attention
from fullpipe.config import PipelineConfig
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.features.compiled import regions
from fullpipe.features.compiled.compiler import Compiler
from fullpipe.features.compiled.guard import BlockSetup, try_blocks
from fullpipe.kernel_guard import Kernel
from fullpipe.models import compat
from fullpipe.models.adapters.lora import is_peft
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tiny import NoTinyCopyError, build_tiny_copy
from fullpipe.stages.local_model import LocalModel

# Not every backend will do: one that replays recorded kernels would skip `defer_weight_grad`.
_BACKENDS = ("inductor", "aot_eager")
_DYNAMIC_DEVICES = ("cuda",)  # on a CPU, a graph for one shape is much the faster


def choose_backend(compile: bool | str | None, device: torch.device) -> str | None:
    """Returns the torch.compile backend that the `compile` option asks for, or None. Raises if it cannot be used."""
    if compile is None or compile is False:
        return None
    backend = "inductor" if compile is True else compile
    if backend not in _BACKENDS:
        raise FullpipeError(f"compile={compile!r} is not supported; use None, True, False, 'inductor' or 'aot_eager'.")
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if backend == "inductor" and device.type == "cpu" and not shutil.which(compiler):
        raise FullpipeError(f"compiling for a CPU needs {compiler!r}, which was not found; install it, or set CXX.")
    return backend


def resolve_compile(meta_model: MetaModel, config: PipelineConfig, mesh: Mesh) -> bool | str:
    """Returns the `compile` option with nothing left to choose, after a trial on each rank's GPU. Collective."""
    asked, passes = config.model.compile, False
    can_try = mesh.device.type == "cuda" and not meta_model.sequential  # no trial can build a user's own layers
    with mesh.sync_errors():
        # A model that only infers is not worth the compiler's time.
        if can_try and (asked or (asked is None and not config.model.inference)):
            kernel = block_kernel(meta_model, choose_backend(asked, mesh.device) or "inductor")
            if asked is None:
                passes = kernel.is_usable(mesh.device)
            elif (failure := kernel.failure(mesh.device)) and _has_tiny_copy(meta_model):
                raise FullpipeError(f"compile={asked!r} fails on this GPU: {failure}; leave compile out.")
    all_pass = all(mesh.all_gather_object(passes))
    return asked or all_pass


def block_kernel(meta_model: MetaModel, backend: str) -> Kernel:
    """Returns this model's compiled blocks, as a kernel to try on the device."""
    setup = _block_setup(meta_model)
    name = f"the compiled {meta_model.structure.model_type} block in {str(setup.dtype).removeprefix('torch.')}"
    fallback = "the blocks run unfused, which takes more time and memory"
    model_config = meta_model.model.config
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model_config), None)
    return Kernel(name, fallback, try_blocks, (model_config, setup, backend, model_class))


def has_dynamic_shapes(meta_model: MetaModel, device: torch.device) -> bool:
    """Returns whether one graph serves micro-batches of all shapes. A user's layers have no known token dimension."""
    return device.type in _DYNAMIC_DEVICES and not meta_model.sequential


def install(
    local_model: LocalModel, meta_model: MetaModel, config: PipelineConfig, mesh: Mesh, asked: object
) -> Compiler | None:
    """Compiles this rank's blocks, if the resolved config says so. Call it before tp or ep wraps their layers.

    `asked` is the option as it was given. If None, a model that only infers is still compiled for generation.
    """
    only_decodes = asked is None and config.model.inference and mesh.device.type == "cuda"
    if not (backend := choose_backend(only_decodes or config.model.compile, mesh.device)):
        return None
    setup = _block_setup(meta_model)
    sublayers = {local_model.model.get_submodule(name) for name in local_model.plan.sublayers or ()}
    is_dynamic = has_dynamic_shapes(meta_model, mesh.device)
    compiler = Compiler(local_model.context, backend, is_dynamic, setup.flattens and not sublayers, only_decodes)
    blocks = [local_model.blocks[index] for index in local_model.local_blocks]
    if is_dynamic:
        norms = regions.outer_norms(local_model.model, meta_model.structure.blocks_name)
        blocks += [norm for name, norm in norms.items() if f"{name}.weight" in local_model.state]
    regions.install(blocks, compiler, setup.traces_attention, sublayers)
    if mesh.tp > 1:
        compiler.is_same_on_peers, compiler.modules = mesh.is_same_in_tp_group, [*torch.nn.ModuleList(blocks).modules()]
    return compiler


def traces_attention(meta_model: MetaModel) -> bool:
    """Returns whether a graph can hold the model's attention. One such as flash_attention_2 unpads its inputs."""
    if meta_model.sequential or meta_model.uses_fullpipe_attention:
        return True
    return compat.get_attn_implementation(meta_model.model.config) in ("sdpa", "eager")


def _block_setup(meta_model: MetaModel) -> BlockSetup:
    model, has_documents = meta_model.model, meta_model.uses_fullpipe_attention
    return BlockSetup(
        dtype=meta_model.compute_dtype,
        lora_rank=getattr(model.active_peft_config, "r", None) if is_peft(model) else None,
        has_documents=has_documents,
        traces_attention=traces_attention(meta_model),
        flattens=has_documents and check_attention(model.config, meta_model.structure.shifts_labels).repacks,
    )


def _has_tiny_copy(meta_model: MetaModel) -> bool:
    with suppress(NoTinyCopyError):
        build_tiny_copy(meta_model.model.config, blocks=1)
        return True
    return False
