"""Pipeline parallelism for unmodified Hugging Face models, with exact gradients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fullpipe.distributed.launch_order import request_launch_order as _request_launch_order
from fullpipe.errors import FullpipeError

if TYPE_CHECKING:
    from fullpipe.backward.deferred import defer_weight_gradient
    from fullpipe.pipeline import Pipeline
    from fullpipe.training.data.loader import load_batches

__all__ = ["FullpipeError", "Pipeline", "defer_weight_gradient", "load_batches"]

_request_launch_order()

# Imported on first use, so that commands which need no torch start at once.
_LAZY = {
    "Pipeline": "fullpipe.pipeline",
    "defer_weight_gradient": "fullpipe.backward.deferred",
    "load_batches": "fullpipe.training.data.loader",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'fullpipe' has no attribute {name!r}")
