"""The pipeline as generation uses it: this rank's stages, and the executor that runs them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch

from fullpipe.errors import FullpipeError
from fullpipe.generation.guard import check_cached_forward
from fullpipe.generation.model_info import ModelInfo
from fullpipe.generation.onednn import use_onednn_linears
from fullpipe.launch import watchdog
from fullpipe.runtime.engine import Engine
from fullpipe.schedule import Instruction, cached_dataflow
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.global_state import borrow_global_state
from fullpipe.stages.work import StageWork


class ModelRunner:
    """This rank's stages, set up for inference. All ranks build it, and refuse a model that fails with a KV cache."""

    def __init__(self, engine: Engine) -> None:
        self.mesh, self.placement = engine.mesh, engine.layout.schedule.placement
        self._local_model, self._weights = engine.local_model, engine.weights
        self._executor, self._programs = engine.make_executor(), engine.programs
        self.cuts = cast(dict[int, LanguageModelCut], self._local_model.cuts)  # by stage
        self.model = ModelInfo(self._local_model.model, self.mesh.device)
        with watchdog.named_phase("checking the model's KV cache"), self.inference_mode():
            for _ in self.model.forward_modes(engine.uses_document_attention):
                if (refusal := self._check_stages()) is None:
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

    def execute(self, code: Sequence[Instruction], stages: Mapping[int, Any]) -> None:
        """Runs pipeline instructions on this rank, with `stages` computing the forward ops."""
        self._executor.run(code, StageWork(stages, cached_dataflow(self.placement)))

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        """Puts the model in eval mode, without gradients and with unsharded weights. Training state is not changed."""
        # Compiled blocks would be compiled anew for each length of the cache.
        with (
            torch.no_grad(),
            self._local_model.evaluating(),
            borrow_global_state(self.mesh.device, needs_seeds=False),
            torch.compiler.set_stance("force_eager"),
            self._weights.unshard_vocabulary(),
        ):
            self._weights.begin_step(training=False, whole_stages=True)
            try:
                if self.mesh.fsdp:
                    with watchdog.enforce_timeout("gathering the weights"):
                        self.execute(self._programs.all_gather_weights().instructions[self.mesh.pp_rank], {})
                with use_onednn_linears(self._local_model.model):
                    yield
            finally:
                self._weights.end_step()

    def _is_low_precision(self) -> bool:
        """Returns whether the model computes in less than fp32: in 16 bits, in TF32 or under autocast."""
        halves = any(weight.dtype in (torch.bfloat16, torch.float16) for weight in self._local_model.model.parameters())
        tf32 = self.mesh.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return halves or tf32 or torch.is_autocast_enabled(self.mesh.device.type)
