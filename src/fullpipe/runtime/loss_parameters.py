"""The parameters of a user's objective or loss_fn, such as a learned temperature, and the errors of those functions.

Only the ranks that have the head call them. So each step's totals carry a flag, and only when some rank has an error
or a gradient do all ranks synchronize. Each then finds its own copy of each parameter, and gets the summed gradient.
"""

import gc
from collections.abc import Container, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.loss_tracker import LossTracker
from fullpipe.features.objectives.references import ObjectPath, find_paths, follow_path
from fullpipe.runtime.checksum import checksum
from fullpipe.runtime.optimizer_guard import is_model_weight, non_model_parameters, parameters_of

# Whether some optimizer steps a parameter: None until the optimizers have been seen.
_STEPPED: Any = WeakTensorKeyDictionary()


class LossReport(NamedTuple):
    """One rank's error in the user's loss, or its gradients of that loss's parameters. With neither it is falsy."""

    functions: Mapping[str, object]  # the objective and the loss_fn
    optimizer: Optimizer | None
    failure: FullpipeError | None
    gradients: dict[ObjectPath, Tensor]

    def __bool__(self) -> bool:
        return bool(self.failure or self.gradients)


class LossParameters:
    """The trainable tensors that the user's loss reads beside the model's, which are kept alike on all ranks."""

    def __init__(self, mesh: Mesh, tracker: LossTracker, has_loss: bool, is_stale: bool) -> None:
        """`has_loss` is true on one rank of each replica. `is_stale` says that steps run on older weights."""
        self._mesh, self.tracker = mesh, tracker
        self._has_loss, self._is_stale = has_loss, is_stale
        self._known: Any = WeakTensorKeyDictionary()

    def take_report(self, functions: Mapping[str, object], optimizer: Optimizer | None) -> LossReport:
        """Takes the step's gradients off the loss's parameters, and returns them or the loss's error. Once a step."""
        failure, gradients = self.tracker.pop_results()
        if failure or not gradients or not self._has_loss:
            return LossReport(functions, optimizer, failure, {})
        paths = find_paths(_search_roots(functions, optimizer), gradients)
        for parameter in gradients:
            if reason := self._why_untrainable(parameter, parameter in paths):
                what = f"the loss reads a tensor of shape {tuple(parameter.shape)} that requires a gradient"
                return LossReport(functions, optimizer, FullpipeError(f"{what}, {reason}"), {})
        return LossReport(functions, optimizer, None, {paths[leaf]: grad for leaf, grad in gradients.items()})

    def synchronize(self, report: LossReport) -> None:
        """Raises any rank's error on all ranks, or adds the replicas' gradients to every rank's `.grad`. Collective."""
        mesh, roots = self._mesh, _search_roots(report.functions, report.optimizer)
        with mesh.sync_errors():
            if report.failure:
                raise report.failure
        local = {path: (tuple(g.shape), checksum(follow_path(roots, path))) for path, g in report.gradients.items()}
        found: dict[ObjectPath, tuple[int, Tensor]] = {}  # the first rank that has a gradient, and this rank's copy
        gathered = mesh.all_gather_object(local)
        with mesh.sync_errors():
            for rank, entries in enumerate(gathered):
                for path, (shape, _) in entries.items():
                    first, _ = found.setdefault(path, (rank, _find_local_copy(roots, path, shape)))
                    if gathered[first][path] != entries[path]:
                        raise FullpipeError(
                            f"the loss's parameter {_format_path(path)} differs between replicas; "
                            "make it after the same torch.manual_seed() on every rank, and step it on every rank."
                        )
        for path, (first, parameter) in found.items():
            self._all_reduce(parameter, report.gradients.get(path), gives_values=mesh.rank == first)

    def parameters(self) -> list[Tensor]:
        """Returns the loss's parameters that have had a gradient so far."""
        return list(self._known)

    def parameters_to_clip(self, model_weights: Container[Tensor]) -> list[Tensor]:
        """Returns the loss's parameters that have a gradient, except any that the user's optimizers leave out."""
        if any(_STEPPED.get(tensor) is None for tensor in self._known):
            self._find_optimizers(model_weights)
        return [tensor for tensor in self._known if tensor.grad is not None and _STEPPED.get(tensor) is not False]

    def _find_optimizers(self, model_weights: Container[Tensor]) -> None:
        """Searches the heap for optimizers, as a loop clips before they step. Without any, all parameters count."""
        optimizers = [found for found in gc.get_objects() if issubclass(type(found), Optimizer)]
        held = {weight for found in optimizers if "param_groups" in vars(found) for weight in parameters_of(found)}
        has_optimizer = any(weight in model_weights for weight in held)
        for parameter in self._known:
            if _STEPPED.get(parameter) is None and (has_optimizer or parameter in held):
                _STEPPED[parameter] = parameter in held

    def _all_reduce(self, parameter: Tensor, gradient: Tensor | None, gives_values: bool) -> None:
        """Sums a parameter's gradient over all ranks, and copies its value from the rank that `gives_values`.

        The ranks without the head thus have the values that the loss was computed with.
        """
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        both = torch.zeros(2, *parameter.shape, dtype=dtype, device=self._mesh.comm_device)
        if gradient is not None:
            both[0] = gradient.to_dense()
        if gives_values:
            both[1] = parameter.detach()
        summed, values = self._mesh.all_reduce(both).to(parameter.device, parameter.dtype)
        parameter.detach().copy_(values)
        parameter.grad = summed.clone() if parameter.grad is None else parameter.grad + summed
        self._known[parameter] = None
        _STEPPED.setdefault(parameter, None)
        _install_hook()

    def _why_untrainable(self, parameter: Tensor, is_reachable: bool) -> str | None:
        """Returns the end of an error message that says why the tensor cannot be trained, or None if it can."""
        if is_model_weight(parameter):
            return "which is a weight of the model that the rank with the head does not hold whole; detach() it."
        if self._is_stale:
            return "which pipedream-2bw cannot train, since its steps run into each other; detach() it, or use 1f1b."
        if not is_reachable:
            return (
                "which the other ranks cannot find; detach() it, or make the objective or loss_fn an nn.Module "
                "that has it as a parameter."
            )
        return None


def _search_roots(functions: Mapping[str, object], optimizer: Optimizer | None) -> dict[str, object]:
    return {"optimizer": non_model_parameters(optimizer) if optimizer else [], **functions}


def _find_local_copy(roots: Mapping[str, object], path: ObjectPath, shape: tuple[int, ...]) -> Tensor:
    """Returns this rank's copy of the loss's parameter at `path`. Raises FullpipeError if it has none of that shape."""
    found = follow_path(roots, path)
    if not isinstance(found, Tensor) or found.shape != shape or not (found.requires_grad and found.is_leaf):
        raise FullpipeError(
            f"the loss trains {_format_path(path)}, of shape {shape}, which not every rank has; "
            "build the same objective, loss_fn and optimizer on each."
        )
    return found


def _format_path(path: ObjectPath) -> str:
    return ".".join(map(str, path))


@cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_record_stepped)


def _record_stepped(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Records which of the loss's parameters this optimizer holds, as a hook before its step.

    No `zero_grad` clears a parameter that no optimizer holds, so its growing gradient must stay out of the norm.
    """
    if unclaimed := [parameter for parameter, is_stepped in _STEPPED.items() if not is_stepped]:
        held = set(parameters_of(optimizer))
        for parameter in unclaimed:
            _STEPPED[parameter] = parameter in held
