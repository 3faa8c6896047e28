"""The whole model before it is cut into stages: its modules, dtypes and structure, without loaded weights."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from fullpipe.config import PipelineConfig
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.sources import AdapterSource
from fullpipe.models.adapters.trainable_tokens import is_token_rows, wrap_trainable_tokens
from fullpipe.models.attention_backend import set_attention
from fullpipe.models.balance import set_balance_loss
from fullpipe.models.inspection.probe import probe_structure
from fullpipe.models.inspection.sequential import sequential_structure
from fullpipe.models.inspection.structure import ModelStructure
from fullpipe.models.kernels.recurrent import keep_kernels_off_cpu
from fullpipe.models.kernels.unpatch import may_be_patched, restore_plain_code
from fullpipe.models.loading.origin import ModelLike, WeightSource
from fullpipe.models.loading.window import NO_WINDOWS, Windows
from fullpipe.models.parts import get_vocab_size
from fullpipe.models.precision import weight_dtypes
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.models.tensors import copy_with_tensors, state_tensors
from fullpipe.unsupported import check_features

# Maps the model's output and the labels or targets of one micro-batch to the mean loss.
LossFunction = Callable[[Any, Any], Tensor]


class MetaModel:
    """The unsplit model with the config's adapter and settings applied, from which each rank reads its own weights.

    The parameters of `model` are on the meta device unless the user passed a model object, which is never modified.
    `dtype` is the resolved compute dtype; None keeps the dtypes that the weights have.
    """

    def __init__(self, model: ModelLike, dtype: torch.dtype | None, config: PipelineConfig = PipelineConfig()) -> None:  # noqa: B008
        self.sequential = isinstance(model, nn.Sequential)
        kinds = str, os.PathLike, PreTrainedConfig, PreTrainedModel, AdapterSource, nn.Sequential
        if not (isinstance(model, kinds) or hasattr(model, "peft_config")):
            raise FullpipeError(
                f"a {type(model).__name__} is no hub name, folder, transformers or PEFT model, or nn.Sequential."
            )
        self.loss_fn = config.training.loss_fn
        if not callable(self.loss_fn) and (self.sequential or self.loss_fn is not None):
            raise FullpipeError(f"loss_fn={self.loss_fn!r} cannot be called; pass a function of (outputs, targets).")
        self.dtype, self.frozen = dtype, config.model.inference
        attention = config.model.attention.strip()
        self.attention = attention if "/" in attention else attention.lower()
        self.uses_fullpipe_attention = False  # set by `choose_attention`

        self._source = WeightSource(model, config)
        self.model: Any = self._source.model
        if isinstance(model, nn.Module):
            self._take_out_gpu_kernels()
        self.quantize = config.model.quantize == "nf4" or self._source.quantization_config is not None
        full_training = not (self.frozen or hasattr(self.model, "peft_config"))
        check_features({"quantize": self.quantize, "training without an adapter": full_training})
        self.quantized_names = self._source.quantized_names() if self.quantize else frozenset()
        self.state = state_tensors(self.model)
        self._apply_settings(config.training.balance_loss)

        master_dtypes, self.compute_dtypes = weight_dtypes(self.model, self.state, dtype)
        self.master_dtypes = self.compute_dtypes if self.frozen else master_dtypes
        self.structure: ModelStructure = (
            sequential_structure(self.model) if self.sequential else probe_structure(self.model, self.compute_dtypes)
        )

    def _take_out_gpu_kernels(self) -> None:
        """Makes a model object run on the CPU, as `build_model` does for any other. The user's stays as it is."""
        keep_kernels_off_cpu(self.model)
        if may_be_patched(self.model):
            self.model = copy_with_tensors(self.model, state_tensors(self.model))
            restore_plain_code(self.model)

    def _apply_settings(self, balance_loss: float | None) -> None:
        """Applies the options that modify modules to a copy, so that the user's own model stays as it is."""
        has_token_rows = any(map(is_token_rows, self.state))
        sets_attention = self.attention not in ("auto", "fullpipe") and not self.sequential
        if self.frozen:
            for name, tensor in self.state.items():
                self.state[name] = nn.Parameter(tensor.data, False) if isinstance(tensor, nn.Parameter) else tensor
        if self.frozen or has_token_rows or sets_attention or balance_loss is not None:
            self.model = copy_with_tensors(self.model, self.state)
        if has_token_rows:
            wrap_trainable_tokens(self.model)
        if balance_loss is not None:
            set_balance_loss(self.model, balance_loss)
        if sets_attention:
            set_attention(self.model, self.attention)
        if self.frozen:
            self.model.eval()

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the hidden state between the blocks."""
        return self.structure.boundaries[0].dtype if self.structure.boundaries else self.dtype or torch.float32

    @property
    def vocab_size(self) -> int:
        return get_vocab_size(self.model)

    def read_weights(self, names: Sequence[str], windows: Windows = NO_WINDOWS) -> Mapping[str, Tensor]:
        """Loads the named weights in their master dtypes. Of a weight in `windows`, only that slice is loaded."""
        return self._source.read({name: self.master_dtypes[name] for name in names}, windows)

    def loading_progress(self, names: Iterable[str]) -> AbstractContextManager[None]:
        return self._source.loading_progress(names)

    def read_token_rows(self, name: str, tokens: Sequence[int]) -> Tensor:
        """Loads these tokens' rows of the embedding or head weight `name`, in its compute dtype."""
        return self._source.read_token_rows(name, tokens, self.compute_dtypes[name])

    def read_quantized(self, names: Sequence[str], device: torch.device) -> dict[str, QuantizedMatrix]:
        """Loads the named linear weights onto `device` as 4-bit matrices."""
        return dict(self._source.read_quantized({name: self.compute_dtypes[name] for name in names}, device))
