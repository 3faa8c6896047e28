"""The pipeline as generation uses it: this rank's stages, and the executor that runs them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch

from fullpipe.errors import FullpipeError
from fullpipe.generation.graphs import warn_uncaptured
from fullpipe.generation.guard import check_cached_forward, find_fast_path_fault
from fullpipe.generation.kv_cache.size import RankMemory
from fullpipe.generation.model_info import ModelInfo
from fullpipe.kernel_guard import VERDICTS
from fullpipe.launch import watchdog
from fullpipe.models import compat
from fullpipe.runtime.engine import Engine
from fullpipe.schedule import Instruction, cached_dataflow
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.global_state import borrow_global_state
from fullpipe.stages.work import StageWork

_HOOKS = "the model has hooks, which a replay would not call"


class ModelRunner:
    """This rank's stages, set up for inference. All ranks build it, and refuse a model that fails with a KV cache."""

    def __init__(self, engine: Engine) -> None:
        self.mesh, self.placement = engine.mesh, engine.layout.schedule.placement
        self._local_model, self._weights = engine.local_model, engine.weights
        self._executor, self._programs = engine.make_executor(), engine.programs
        self.cuts = cast(dict[int, LanguageModelCut], self._local_model.cuts)  # by stage
        self.model = ModelInfo(self._local_model.model, self.mesh.device)
        self._may_compile = self.mesh.device.type == "cuda" and engine.uses_document_attention
        self.uses_graphs = False
        self.memory: RankMemory | None = None  # what a step takes, once it has been profiled
        with watchdog.named_phase("checking the model's KV cache"), self.inference_mode():
            for _ in self.model.forward_modes(engine.uses_document_attention):
                if (refusal := self._check_stages()) is None:
                    if self.mesh.device.type == "cuda" and (reason := self._enable_fast_paths()) and not self.mesh.rank:
                        warn_uncaptured(reason)
                    return
        assert refusal is not None
        raise refusal

    def _check_stages(self) -> FullpipeError | None:
        """Checks the cached forward on all ranks' stages. Returns the error, on every rank, if any of them fails."""
        try:
            with self.mesh.sync_errors():
                for stage, cut in self.cuts.items():
                    check_cached_forward(self.model, cut, stage == 0, self._is_low_precision())
        except FullpipeError as refusal:
            return refusal
        return None

    def _enable_fast_paths(self) -> str | None:
        """Turns on paged attention, fusion and CUDA graphs where all ranks can. Returns why graphs are off."""
        mesh, model = self.mesh, self.model
        if not model.uses_packed_forward:
            return f"this {model.model_type} model keeps its own attention or cache"
        if not all(mesh.all_gather_object(model.choose_paged_kernels())):
            return f"this {model.model_type} model has no paged attention kernel on this GPU"
        model.cache_spec = model.cache_spec._replace(paged=True)
        if fault := self._find_fault(captured=False):
            model.cache_spec = model.cache_spec._replace(paged=False)
            return f"this {model.model_type} model fails on paged attention ({fault})"
        if self._has_hooks():
            return _HOOKS
        model.is_fused = True
        if fault := self._find_fault(captured=False):
            model.is_fused = False
            if not mesh.rank:
                VERDICTS.warn_once(f"Generation runs without fused kernels, and so more slowly: {fault}.")
        if mesh.tp * mesh.ep > 1 and mesh.comm_device.type != "cuda":
            return "Gloo's collectives cannot be captured"
        fault = self._find_fault(captured=True)
        self.uses_graphs = fault is None
        return fault

    def make_way_for_hooks(self) -> None:
        """Turns fusion and CUDA graphs off if any rank's model has been given a hook since. Collective."""
        if (self.uses_graphs or self.model.is_fused) and self._has_hooks():
            self.uses_graphs = self.model.is_fused = False
            if not self.mesh.rank:
                warn_uncaptured(_HOOKS)

    def _has_hooks(self) -> bool:
        return any(self.mesh.all_gather_object(any(map(compat.has_hooks, self._local_model.model.modules()))))

    def _find_fault(self, captured: bool) -> str | None:
        """Returns, on every rank, the first fault that any rank's stages have on the fast path. Collective."""
        arguments = self._is_low_precision(), self.mesh if captured else None
        faults = [find_fast_path_fault(self.model, cut, stage == 0, *arguments) for stage, cut in self.cuts.items()]
        return next((fault for of_rank in self.mesh.all_gather_object(faults) for fault in of_rank if fault), None)

    def execute(self, code: Sequence[Instruction], stages: Mapping[int, Any]) -> None:
        """Runs pipeline instructions on this rank, with `stages` computing the forward ops."""
        self._executor.run(code, StageWork(stages, cached_dataflow(self.placement)))

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        """Puts the model in eval mode, without gradients and with unsharded weights. Training state is not changed."""
        with (
            torch.no_grad(),
            self._local_model.evaluating(),
            borrow_global_state(self.mesh.device, needs_seeds=False),
            # A model's own attention would be compiled anew for each length of the cache.
            nullcontext() if self._may_compile else torch.compiler.set_stance("force_eager"),
            self._weights.unshard_vocabulary(),
        ):
            self._weights.begin_step(training=False, whole_stages=True)
            try:
                if self.mesh.fsdp:
                    with watchdog.enforce_timeout("gathering the weights"):
                        self.execute(self._programs.all_gather_weights().instructions[self.mesh.pp_rank], {})
                yield
            finally:
                self._weights.end_step()

    def _is_low_precision(self) -> bool:
        """Returns whether the model computes in less than fp32: in 16 bits, in TF32 or under autocast."""
        halves = any(weight.dtype in (torch.bfloat16, torch.float16) for weight in self._local_model.model.parameters())
        tf32 = self.mesh.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return halves or tf32 or torch.is_autocast_enabled(self.mesh.device.type)
