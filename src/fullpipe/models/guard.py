"""Runs a fast path on a tiny copy of a model and compares the results, before the model itself is trusted to it."""

import json
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig

from fullpipe.errors import summarize_error
from fullpipe.models.tiny import TINY_VOCAB_SIZE, ConfigFields, NoTinyCopyError, build_tiny_copy

_TOLERANCE = 1e-4
_GRADIENT_NORM_FLOOR = 1e-2  # relative to the largest norm; a gradient that should be zero is only rounding

_T = TypeVar("_T")
_results: dict[Hashable, Any] = {}


def run_on_tiny_copy(
    config: PreTrainedConfig,
    trial: Callable[..., _T],
    *arguments: Hashable,
    positions: int = 0,
    edit: Callable[[ConfigFields], ConfigFields] | None = None,
) -> _T:
    """Returns `trial(tiny_copy, *arguments)`, cached for the process. Raises NoTinyCopyError if it cannot run.

    The copy takes at least `positions` positions. `edit` may change the config's fields before the copy is built.
    """
    fields = {name: value for name, value in config.to_dict().items() if name != "_name_or_path"}
    key: Any = type(config), json.dumps(fields, default=repr), trial, arguments, positions, edit
    if key not in _results:
        try:
            with _isolated():
                edited = type(config).from_dict(edit(fields)) if edit else config
                _results[key] = trial(build_tiny_copy(edited, blocks=2, positions=positions), *arguments), None
        except NoTinyCopyError as error:
            _results[key] = None, str(error)
        except Exception as error:  # a model may raise anything
            _results[key] = None, str(NoTinyCopyError.for_config(config, f"it raises {summarize_error(error)}"))
    result: _T
    result, failure = _results[key]
    if failure:
        raise NoTinyCopyError(failure)
    return result


@contextmanager
def _isolated() -> Iterator[None]:
    """Isolates a trial from the caller's RNG state, default device, grad and autocast modes, and console."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def random_input_ids(model: Any, rows: int, length: int) -> Tensor:
    """Returns random token ids for a tiny copy, none of which is one of its special tokens."""
    return torch.randint(3, min(TINY_VOCAB_SIZE // 2, len(model.get_input_embeddings().weight)), (rows, length))


def tensors_differ(actual: Tensor, expected: Tensor) -> bool:
    """Returns whether any element differs by more than the tolerance times the standard deviation of `expected`."""
    return not (actual - expected).abs().max() <= _TOLERANCE * expected.std()


def compute_gradients(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    """Returns the gradient of `loss` for each trainable parameter, by name, without touching `.grad`."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values()), materialize_grads=True), strict=True))


def gradients_differ(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> bool:
    """Returns whether any gradient's error exceeds the tolerance, relative to the norm of the expected gradient."""
    norms = {name: float(gradient.norm()) for name, gradient in expected.items()}
    floor = _GRADIENT_NORM_FLOOR * max(norms.values())
    return not all((actual[name] - expected[name]).norm() <= _TOLERANCE * max(norms[name], floor) for name in expected)
