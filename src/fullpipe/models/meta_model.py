"""A whole model as far as it can be known without loading any weight."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models import compat
from fullpipe.models.adapters import trainable_tokens as token_rows
from fullpipe.models.adapters.sources import AdapterSource
from fullpipe.models.adapters.trainable_tokens import is_token_rows
from fullpipe.models.balance import set_balance_loss
from fullpipe.models.inspection.probe import probe_structure
from fullpipe.models.inspection.sequential import sequential_structure
from fullpipe.models.inspection.structure import ModelStructure
from fullpipe.models.loading.origin import ModelLike, WeightSource
from fullpipe.models.loading.window import NO_WINDOWS, Windows
from fullpipe.models.parts import get_vocab_size
from fullpipe.models.precision import weight_dtypes
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.models.tensors import copy_with_tensors, state_tensors
from fullpipe.options import PLAIN_LORA, LoraSettings
from fullpipe.unsupported import check_features

# From the model's output and the labels or targets of one micro-batch to its mean loss.
LossFunction = Callable[[Any, Any], Tensor]


class MetaModel:
    def __init__(
        self,
        model: ModelLike,
        dtype: torch.dtype | None,
        loss_fn: LossFunction | None = None,
        balance_loss: float | None = None,
        lora_rank: int | None = None,
        seed: int = 0,
        frozen: bool = False,
        tokens: int | None = None,
        attention: str = "auto",
        labels: int | None = None,
        quantize: bool = False,
        lora: LoraSettings = PLAIN_LORA,
        trainable_tokens: Sequence[int] = (),
    ) -> None:
        self.sequential = isinstance(model, nn.Sequential)
        if not (self.sequential or _is_language_model(model)):
            raise FullpipeError(
                f"a {type(model).__name__} is no hub name, folder, transformers or PEFT model, or nn.Sequential."
            )
        if not callable(loss_fn) and (self.sequential or loss_fn is not None):
            raise FullpipeError(f"loss_fn={loss_fn!r} cannot be called; pass a function of (outputs, targets).")
        self.dtype, self.loss_fn = dtype, loss_fn
        self._source = WeightSource(model, lora_rank, seed, tokens, labels, lora, trainable_tokens)
        self.model: Any = self._source.model
        self.state = state_tensors(self.model)
        self.quantize = quantize or self._source.quantization_config is not None
        whole = not (frozen or hasattr(self.model, "peft_config"))
        check_features({"quantize": self.quantize, "training without an adapter": whole})
        self.quantized_names = (
            self._source.quantized_names() if self.quantize else frozenset()
        )  # the weights held in 4 bits
        if any(map(is_token_rows, self.state)):
            self.model = copy_with_tensors(self.model, self.state)  # the user's own layers stay as they are
            token_rows.wrap_trainable_tokens(self.model)
        if balance_loss is not None:
            self.model = copy_with_tensors(self.model, self.state)  # the user's own config stays as it is
            set_balance_loss(self.model, balance_loss)
        self.attention = attention.strip() if "/" in attention else attention.strip().lower()
        self.uses_fullpipe_attention = False  # whether it runs with fullpipe's; `choose_attention` settles that
        if self.attention not in ("auto", "fullpipe") and not self.sequential:
            self.model = copy_with_tensors(self.model, self.state)
            _set_attention(self.model, self.attention)
        if frozen:  # for inference; the user's own parameters stay as they are
            self.state = {
                n: nn.Parameter(t.data, False) if isinstance(t, nn.Parameter) else t for n, t in self.state.items()
            }
            self.model = copy_with_tensors(self.model, self.state).eval()
        kept, self.compute_dtypes = weight_dtypes(self.model, self.state, dtype)
        self.master_dtypes, self.frozen = self.compute_dtypes if frozen else kept, frozen
        self.structure: ModelStructure = (
            sequential_structure(self.model) if self.sequential else probe_structure(self.model, self.compute_dtypes)
        )

    @property
    def vocab_size(self) -> int:
        return get_vocab_size(self.model)

    def read_weights(self, names: Sequence[str], windows: Windows = NO_WINDOWS) -> Mapping[str, Tensor]:
        """These weights. Of one that has a window (dim, start, length), only that slice, in memory of its own."""
        return self._source.read({name: self.master_dtypes[name] for name in names}, windows)

    def loading_progress(self, names: Iterable[str]) -> AbstractContextManager[None]:
        """Within this, the share of these weights that has been read is shown."""
        return self._source.loading_progress(names)

    def read_token_rows(self, name: str, tokens: Sequence[int]) -> Tensor:
        """Some tokens' rows of the embedding or the head, in the type in which they are used."""
        return self._source.read_token_rows(name, tokens, self.compute_dtypes[name])

    def read_quantized(self, names: Sequence[str], device: torch.device) -> dict[str, QuantizedMatrix]:
        return dict(self._source.read_quantized({name: self.compute_dtypes[name] for name in names}, device))


def _set_attention(model: Any, name: str) -> None:
    refusal = f"attention={name!r} cannot be used for this {model.config.model_type} model"
    if name.startswith("paged|"):
        raise FullpipeError(f"{refusal}, since it needs transformers' paged cache; use 'auto'.")
    try:
        model.set_attn_implementation(name)
    except Exception as error:  # a kernel's import raises what it likes
        raise FullpipeError(
            f"{refusal} ({summarize_error(error)}); use 'auto', 'fullpipe', 'sdpa' or 'eager'."
        ) from error
    # transformers may put one flash kernel in the place of another, and leaves a model that it cannot change as it is.
    if (given := compat.attention_of(model.config)) != name and given in ("sdpa", "eager"):
        raise FullpipeError(
            f"{refusal}, which chose {given!r} when it was built; use 'auto', "
            f"or pass a model that was loaded with attn_implementation={name!r}."
        )


def _is_language_model(model: object) -> bool:
    return isinstance(model, str | os.PathLike | PreTrainedConfig | PreTrainedModel | AdapterSource) or hasattr(
        model, "peft_config"
    )
