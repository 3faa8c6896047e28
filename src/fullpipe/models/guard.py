"""Try a fast path on a tiny copy of a model before it is trusted with the model itself."""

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
_GRADIENT_NORM_FLOOR = (
    1e-2  # of the largest gradient. One that should be zero is all rounding, so its own size is no measure.
)

_T = TypeVar("_T")
_results: dict[Hashable, Any] = {}


def run_on_tiny_copy(
    config: PreTrainedConfig,
    trial: Callable[..., _T],
    *arguments: Hashable,
    positions: int = 0,
    edit: Callable[[ConfigFields], ConfigFields] | None = None,
) -> _T:
    """`trial(tiny_copy, *arguments)`, run once in a process. Raises NoTinyCopyError where it cannot be run."""
    fields = {name: value for name, value in config.to_dict().items() if name != "_name_or_path"}
    key: Any = type(config), json.dumps(fields, default=repr), trial, arguments, positions, edit
    if key not in _results:
        try:
            with _isolated():
                edited = type(config).from_dict(edit(fields)) if edit else config
                _results[key] = trial(build_tiny_copy(edited, blocks=2, positions=positions), *arguments), None
        except NoTinyCopyError as error:
            _results[key] = None, str(error)
        except Exception as error:  # a model raises what it likes
            _results[key] = None, str(NoTinyCopyError.for_config(config, f"it raises {summarize_error(error)}"))
    verdict: _T
    verdict, failure = _results[key]
    if failure:
        raise NoTinyCopyError(failure)
    return verdict


@contextmanager
def _isolated() -> Iterator[None]:
    """The caller's random numbers, modes and console neither reach a trial nor notice it."""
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
    """None of them is a special token of the tiny copy."""
    return torch.randint(3, min(TINY_VOCAB_SIZE // 2, len(model.get_input_embeddings().weight)), (rows, length))


def tensors_differ(found: Tensor, wanted: Tensor) -> bool:
    return not (found - wanted).abs().max() <= _TOLERANCE * wanted.std()


def compute_gradients(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values()), materialize_grads=True), strict=True))


def gradients_differ(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> bool:
    sizes = {name: float(gradient.norm()) for name, gradient in wanted.items()}
    floor = _GRADIENT_NORM_FLOOR * max(sizes.values())
    return not all((found[name] - wanted[name]).norm() <= _TOLERANCE * max(sizes[name], floor) for name in wanted)
