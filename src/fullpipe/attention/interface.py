"""Hand a model fullpipe's attention for the length of one call.

No mask function is registered under its name, so transformers builds no mask and does not look for packing. Between
calls the model is as it was: it generates, is saved and runs other batches with its own attention.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from fullpipe.attention.kernels import Documents, attend
from fullpipe.errors import FullpipeError
from fullpipe.features.slices import carry
from fullpipe.models import compat

ATTENTION_NAME = "fullpipe"

_T = TypeVar("_T")
PagedAttention = Callable[..., Tensor]  # generation's, which finds earlier tokens in its pages
# Those of the call that is running. Not all models pass their arguments on, and torch.compile reads no ContextVar.
_documents: Documents | PagedAttention | None = None
_displaced: dict[int, str] = {}  # each config's own attention, by its id


class AttentionSwitch:
    def __init__(self, model: nn.Module) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        self._configs = list({id(one): one for one in configs if isinstance(one, PreTrainedConfig)}.values())

    def call(
        self, documents: Documents | PagedAttention | None, function: Callable[..., _T], /, *args: Any, **kwargs: Any
    ) -> _T:
        """Call the model or a part of it. Without documents it keeps the attention that it has."""
        global _documents
        if documents is None and _documents is None:
            return function(*args, **kwargs)
        # A recomputed block may run in the midst of another micro-batch's forward, which has given way to it.
        names = (
            ATTENTION_NAME if documents else _displaced.get(id(config), ATTENTION_NAME) for config in self._configs
        )
        before = [compat.swap_attention(config, name) for config, name in zip(self._configs, names, strict=True)]
        if _documents is None:
            _displaced.clear()
            _displaced.update(zip(map(id, self._configs), before, strict=True))
        outer, _documents = _documents, documents
        try:
            return function(*args, **kwargs)
        finally:
            _documents = outer
            for config, name in zip(self._configs, before, strict=True):
                compat.swap_attention(config, name)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if _documents is None:
        raise FullpipeError(
            f"attn_implementation={ATTENTION_NAME!r} works only within a step; pass attention= to Pipeline."
        )
    if attention_mask is not None:
        raise FullpipeError(f"{type(module).__name__} makes a mask of its own; use attention='sdpa' or 'eager'.")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if not isinstance(_documents, Documents):
        return _documents(module, query, key, value, sliding_window, scale=scale, softcap=softcap, sinks=s_aux), None
    return (attend if carry.running is None else _attend_in_slice)(
        query, key, value, _documents, scale=scale, window=sliding_window, softcap=softcap, sinks=s_aux, dropout=dropout
    ), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_in_slice(*args: Any, **kwargs: Any) -> Tensor:
    assert carry.running
    return attend(*args, **kwargs, earlier=carry.running.earlier)


AttentionInterface.register(ATTENTION_NAME, _attention)
