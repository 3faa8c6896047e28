"""The attention function that fullpipe registers with transformers, and the switch that turns it on for one call.

No mask function is registered under its name, so transformers builds no mask and does not look for packing. Between
calls the model is as it was: it generates, is saved and runs other batches with its native attention.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from fullpipe.attention.kernels import Documents, attend
from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.op_context import CONTEXT_ATTRIBUTE, OpContext, op_context

ATTENTION_NAME = "fullpipe"

_T = TypeVar("_T")
PagedAttention = Callable[..., Tensor]  # generation's attention, which reads earlier tokens from the KV cache


class AttentionSwitch:
    """Switches a model's `attn_implementation` to fullpipe's for the length of one call."""

    def __init__(self, model: nn.Module) -> None:
        self._context = op_context(model)
        configs = (vars(module).get("config") for module in model.modules())
        self._configs = {id(config): config for config in configs if isinstance(config, PreTrainedConfig)}

    def call(
        self, attention: Documents | PagedAttention | None, function: Callable[..., _T], /, *args: Any, **kwargs: Any
    ) -> _T:
        """Calls `function`, the model or a part of it, with this attention. None selects the model's native one."""
        context = self._context
        native = context.native_attention
        # A recomputed block may run while another micro-batch's forward, which has switched the configs, is suspended.
        names = native if attention is None else [ATTENTION_NAME] * len(self._configs)
        if names is None:
            return function(*args, **kwargs)
        previous = self._swap(names)
        try:
            with context.override(attention=attention, native_attention=native or previous):
                return function(*args, **kwargs)
        finally:
            self._swap(previous)

    def _swap(self, names: list[str]) -> list[str]:
        return list(map(compat.swap_attn_implementation, self._configs.values(), names))


def _attention_forward(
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
    **unused: Any,
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface, with the documents or the KV cache of the running op."""
    context: OpContext | None = getattr(module, CONTEXT_ATTRIBUTE, None)
    if context is None or context.attention is None:
        raise FullpipeError(
            f"attn_implementation={ATTENTION_NAME!r} works only within a step; pass attention= to Pipeline."
        )
    if attention_mask is not None:
        raise FullpipeError(f"{type(module).__name__} makes a mask of its own; use attention='sdpa' or 'eager'.")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": s_aux}
    if not isinstance(context.attention, Documents):
        return context.attention(module, query, key, value, sliding_window, **options), None
    options |= {"window": sliding_window, "dropout": dropout, "context": context}
    return context.keep(attend, query, key, value, context.attention, **options), None


AttentionInterface.register(ATTENTION_NAME, _attention_forward)
