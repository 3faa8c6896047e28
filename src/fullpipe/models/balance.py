"""The auxiliary load-balancing loss of a mixture of experts.

transformers multiplies averages taken over the routers of all blocks, so the loss is not a sum of per-block terms. Each
stage therefore sends its router logits on with the hidden state, and the model's own head computes the loss from all.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fullpipe.errors import FullpipeError
from fullpipe.models.kernels.routing import route, source_modules
from fullpipe.models.parts import unwrap_peft

_FUNCTION_NAME = "load_balancing_loss_func"
_COEFFICIENT_NAMES = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


def get_router_logits(output: Any) -> list[Tensor]:
    """Returns the router logits in a decoder's output. A block that the stage skipped contributes none."""
    return [logits for logits in getattr(output, "router_logits", None) or () if isinstance(logits, Tensor)]


def has_balance_loss(model: nn.Module) -> bool:
    """Returns whether the model's code can compute a balance loss. Llama 4 has a coefficient that it never reads."""
    modules = (inspect.getmodule(cls) for cls in type(unwrap_peft(model)).__mro__)
    has_function = any(hasattr(module, _FUNCTION_NAME) for module in modules)
    return has_function and bool(_coefficient_attributes(model))


def set_balance_loss(model: nn.Module, coefficient: float) -> None:
    """Sets the balance loss coefficient on the model and its config, and turns router logits on unless it is 0."""
    if not 0 <= coefficient < float("inf"):
        raise FullpipeError(f"balance_loss={coefficient} must be a finite number, 0 or more, such as 0.01.")
    config: Any = model.config
    if not _coefficient_attributes(model) or (coefficient and not has_balance_loss(model)):
        raise FullpipeError(f"transformers gives {config.model_type} models no balance loss; leave balance_loss out.")
    config.get_text_config().output_router_logits = coefficient > 0
    for holder, name in _coefficient_attributes(model):
        setattr(holder, name, coefficient)


def balance_coefficient(model: nn.Module) -> float:
    holder, name = _coefficient_attributes(model)[0]
    return float(getattr(holder, name))


def experts_per_token(model: nn.Module) -> int:
    """Returns the top-k with which the balance loss counts each token's experts."""
    core = unwrap_peft(model)
    return int(vars(core).get("num_experts_per_tok") or core.config.get_text_config().num_experts_per_tok)


def scaled_balance_loss(model: nn.Module, output: Any) -> Tensor | float:
    """Returns the output's auxiliary loss times its coefficient, which the model would add to its own loss."""
    loss = getattr(output, "aux_loss", None)
    return 0.0 if loss is None else balance_coefficient(model) * loss


def avoid_balance_loss_syncs(model: nn.Module) -> None:
    """Keeps `bincount`, which reads its input's range from the GPU, out of older transformers' balance loss."""
    for source in source_modules(model):
        loss = getattr(source, _FUNCTION_NAME, None)
        if inspect.isfunction(loss) and "bincount" in loss.__code__.co_names:
            route(source, _FUNCTION_NAME, loss, partial(_call_without_bincount, loss))


def _call_without_bincount(loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _CountByScatter():
        return loss(*args, **kwargs)


class _CountByScatter(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.bincount and len(args) == 1 and kwargs.keys() == {"minlength"}:  # the number of experts
            return args[0].new_zeros(kwargs["minlength"]).scatter_add_(0, args[0], torch.ones_like(args[0]))
        return func(*args, **kwargs)


def _coefficient_attributes(model: nn.Module) -> list[tuple[Any, str]]:
    """Returns an (object, attribute) pair for each copy of the coefficient. The model's precedes its config's."""
    core = unwrap_peft(model)
    text = core.config.get_text_config()
    holders = (core, text, getattr(text, "ffn_config", None))
    return [(holder, name) for holder in holders for name in _COEFFICIENT_NAMES if hasattr(holder, name)]
