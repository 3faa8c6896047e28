"""Saves and loads an optimizer and its LR scheduler by parameter name, so that a checkpoint loads in any layout.

Each rank describes its optimizer in a record: its class, its groups with their parameters' names, and its scheduler. On
loading, a group is matched to a saved group by its parameters, since ranks may have different groups.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fullpipe.checkpoint.state_shard import StateShard
from fullpipe.checkpoint.storage import TensorShard
from fullpipe.checkpoint.values import decode, encode, parse_dtype
from fullpipe.distributed.dtensors import full_tensor
from fullpipe.errors import FullpipeError
from fullpipe.runtime.optimizer_guard import non_model_parameters

_NON_MODEL_PREFIX = "outside/"  # starts the name, and the key, of a parameter that is not the model's
# These say how a step is computed on this machine, not what it computes.
_NOT_SAVED = ("params", "param_names", "fused", "foreach", "capturable")
# The lists in which torch's schedulers keep one entry for each group.
_PER_GROUP_KEYS = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def check_arguments(optimizer: Optimizer | None, scheduler: Any) -> None:
    """Raises FullpipeError unless the optimizer and scheduler can be saved or loaded with this pipeline."""
    if optimizer is None:
        if scheduler is not None:
            raise FullpipeError("a scheduler was given without its optimizer; pass both.")
        return
    if not isinstance(optimizer, Optimizer):
        raise FullpipeError(f"optimizer is a {type(optimizer).__name__}; pass a torch.optim.Optimizer.")
    if scheduler is not None and not hasattr(scheduler, "state_dict"):
        raise FullpipeError(f"scheduler is a {type(scheduler).__name__}; pass one of torch.optim.lr_scheduler.")
    for weight in non_model_parameters(optimizer):
        if isinstance(weight, DTensor):
            raise FullpipeError(
                f"the optimizer has a sharded parameter of shape {list(weight.shape)} that is not this pipeline's; "
                "build it from pipe.parameters()."
            )


def non_model_shapes(optimizer: Optimizer) -> list[list[int]]:
    """Returns the shapes of the optimizer's parameters that are not the model's, such as a loss's."""
    return [list(weight.shape) for weight in non_model_parameters(optimizer)]


def _named_parameters(state_shard: StateShard, optimizer: Optimizer) -> dict[str, Tensor]:
    """Returns the model's parameters by name and, named by their order, the optimizer's other parameters."""
    others = {f"{_NON_MODEL_PREFIX}{index}": weight for index, weight in enumerate(non_model_parameters(optimizer))}
    return {**state_shard.parameters, **others}


def _names_by_group(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> list[list[str]]:
    names = {id(weight): name for name, weight in parameters.items()}
    return [[names[key] for key in map(id, group["params"]) if key in names] for group in optimizer.param_groups]


def _non_model_shards(state_shard: StateShard, parameters: Mapping[str, Tensor]) -> dict[str, TensorShard]:
    names = (name for name in parameters if name not in state_shard.parameters)
    return {name: state_shard.tensor_shard(name, parameters[name]) for name in names}


def describe_optimizer(state_shard: StateShard, optimizer: Optimizer, scheduler: Any) -> dict[str, Any]:
    """Returns this rank's JSON record of the optimizer's class and parameter groups, and of the scheduler."""
    grouped = _names_by_group(optimizer, _named_parameters(state_shard, optimizer))
    groups = [
        {"names": names, "options": encode({k: v for k, v in group.items() if k not in _NOT_SAVED}, "a group's option")}
        for group, names in zip(optimizer.param_groups, grouped, strict=True)
    ]
    schedule = None
    if scheduler is not None:
        schedule = {"kind": type(scheduler).__name__, "state": encode(scheduler.state_dict(), "the scheduler's state")}
    return {"kind": type(optimizer).__name__, "groups": groups, "scheduler": schedule}


def collect_state(state_shard: StateShard, optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, TensorShard]]:
    """Returns JSON entries for each parameter's optimizer state, and the tensors in that state by checkpoint key."""
    entries: dict[str, Any] = {}
    parameters = _named_parameters(state_shard, optimizer)
    shards = _non_model_shards(state_shard, parameters)
    for name, weight in parameters.items():
        for key, value in optimizer.state.get(weight, {}).items():
            entry: dict[str, Any]
            same_placements = getattr(value, "placements", None) == getattr(weight, "placements", None)
            if not isinstance(value, Tensor):
                entry = {"value": encode(value, f"the optimizer's {key!r} for {name}")}
            elif key != "step" and value.shape == weight.shape and same_placements:
                entry, shards[_state_key(name, key)] = {"split": True}, state_shard.tensor_shard(name, value)
            else:
                state_shard.check_replicated_state(name, key, value.shape)
                entry = {"split": False}
                shards[_state_key(name, key)] = TensorShard.unsharded(full_tensor(value.detach()))
            entries.setdefault(name, []).append({"key": encode(key, "a key of the optimizer's state"), **entry})
    return entries, shards


class OptimizerLoader:
    """Loads an optimizer and scheduler: call `allocate`, read into the shards that it returns, then call `finish`.

    The constructor changes nothing, and raises FullpipeError if the checkpoint does not match. The parameters in
    `new_names` are not in the checkpoint, and join their groups without state.
    """

    def __init__(
        self,
        path: Path,
        metadata: dict[str, Any],
        state_shard: StateShard,
        optimizer: Optimizer,
        scheduler: Any,
        new_names: Collection[str],
    ) -> None:
        self._path, self._state_shard = path, state_shard
        self._optimizer, self._scheduler = optimizer, scheduler
        self._tensors, self._saved_state = metadata["tensors"], metadata["optimizer_state"]
        self._records = metadata["optimizers"]
        if not self._records:
            raise FullpipeError(f"{path} was saved without an optimizer; load it without one.")
        self._check_non_model_shapes()
        self._parameters = _named_parameters(state_shard, optimizer)
        self._group_names = _names_by_group(optimizer, self._parameters)
        self._saved_group_of = {
            name: (saved, index)
            for saved in self._records
            for index, group in enumerate(saved["groups"])
            for name in group["names"]
        }
        self._saved_groups = [self._find_saved_group(index, new_names) for index in range(len(self._group_names))]
        for name in self._parameters:
            for entry in self._saved_state.get(name, ()):
                if entry.get("split") is False:
                    key = decode(entry["key"])
                    state_shard.check_replicated_state(name, key, self._tensors[_state_key(name, key)]["shape"])
        for saved, _ in self._saved_groups:
            self._check_same_class("optimizer", saved, optimizer)
            if scheduler is not None:
                self._check_same_class("scheduler", saved["scheduler"], scheduler)

    def allocate(self) -> dict[str, TensorShard]:
        """Replaces the optimizer's state by zeroed state of the saved form, and returns the shards to read into."""
        self._optimizer.state.clear()  # first, to make room
        shards = _non_model_shards(self._state_shard, self._parameters)
        for group, names in zip(self._optimizer.param_groups, self._group_names, strict=True):
            for name in names:
                for entry in self._saved_state.get(name, ()):
                    key = decode(entry["key"])
                    if "value" in entry:
                        value = decode(entry["value"])
                    else:
                        value, shards[_state_key(name, key)] = self._allocate_tensor(name, key, entry["split"], group)
                    self._optimizer.state[self._parameters[name]][key] = value
        return shards

    def finish(self) -> None:
        """Restores the scheduler's state and the parameter groups' options, such as the learning rate."""
        if self._scheduler is not None:
            states = [(decode(saved["scheduler"]["state"]), index) for saved, index in self._saved_groups]
            self._scheduler.load_state_dict(_regroup_scheduler_state(states))
        for group, saved_group in zip(self._optimizer.param_groups, self._saved_groups, strict=True):
            for key, value in _group_options(*saved_group).items():
                both_tensors = isinstance(value, Tensor) and isinstance(group.get(key), Tensor)
                group[key] = value.to(group[key].device) if both_tensors else value

    def _allocate_tensor(self, name: str, key: Any, is_sharded: bool, group: Any) -> tuple[Tensor, TensorShard]:
        weight, stored = self._parameters[name], self._tensors[_state_key(name, key)]
        dtype = parse_dtype(stored["dtype"])
        if is_sharded:
            value = torch.zeros_like(weight, dtype=dtype)
            return value, self._state_shard.tensor_shard(name, value)
        on_device = stored["shape"] or group.get("fused") or group.get("capturable")  # torch's rule for counters
        value = torch.zeros(stored["shape"], dtype=dtype, device=weight.device if on_device else "cpu")
        if isinstance(weight, DTensor) and value.ndim:
            return DTensor.from_local(value, weight.device_mesh), TensorShard.unsharded(value)
        return value, TensorShard.unsharded(value)

    def _find_saved_group(self, index: int, new_names: Collection[str]) -> tuple[dict[str, Any], int]:
        """Returns the saved record, and the index in it, of the group that the parameter group `index` continues."""
        for name in self._group_names[index]:
            if name not in self._saved_group_of and name not in new_names and self._parameters[name].requires_grad:
                raise FullpipeError(
                    f"the optimizer in {self._path} did not train {name}; "
                    "give this one the same parameters, or load without an optimizer."
                )
        known = [name for name in self._group_names[index] if name in self._saved_group_of]
        if not known:  # an empty group can be matched only by its index
            saved = min(self._records, key=lambda saved: len(saved["groups"]) != len(self._group_names))
            return saved, min(index, len(saved["groups"]) - 1)
        first = _group_options(*self._saved_group_of[known[0]])
        for name in known:
            options = _group_options(*self._saved_group_of[name])
            if key := next((key for key in first if repr(first[key]) != repr(options.get(key))), None):
                raise FullpipeError(
                    f"{known[0]} and {name} share a parameter group here, but in {self._path} their {key} is "
                    f"{first[key]} and {options.get(key)}; build the groups as they were."
                )
        return self._saved_group_of[known[0]]

    def _check_non_model_shapes(self) -> None:
        count = sum(key.startswith(_NON_MODEL_PREFIX) for key in self._tensors)
        saved = [self._tensors[f"{_NON_MODEL_PREFIX}{index}"]["shape"] for index in range(count)]
        current = non_model_shapes(self._optimizer)
        if saved != current:
            raise FullpipeError(
                f"beside this pipeline's parameters, the optimizer has some of the shapes {current!s:.200}, and "
                f"the one in {self._path} had {saved!s:.200}; "
                "build it from pipe.parameters() and the same parameters of the loss."
            )

    def _check_same_class(self, what: str, saved: dict[str, Any] | None, current: object) -> None:
        if saved is None:
            raise FullpipeError(f"{self._path} was saved without a {what}; load it without one.")
        if saved["kind"] != type(current).__name__:
            raise FullpipeError(
                f"the {what} in {self._path} is {saved['kind']}, but this one is {type(current).__name__}; "
                f"use {saved['kind']}, or load without the {what}."
            )


def _group_options(record: Mapping[str, Any], index: int) -> Any:
    return decode(record["groups"][index]["options"])


def _state_key(name: str, key: Any) -> str:
    return f"optimizer/{name}/{key}"


def _regroup_scheduler_state(groups: list[tuple[dict[str, Any], int]]) -> dict[str, Any]:
    """Returns a scheduler's state for the current groups, given each group's saved state and its index in that."""
    state = dict(groups[0][0])
    for key in state.keys() & _PER_GROUP_KEYS:
        state[key] = [saved[key][index] for saved, index in groups]
    if "_schedulers" in state:
        parts = zip(*([(part, index) for part in saved["_schedulers"]] for saved, index in groups), strict=True)
        state["_schedulers"] = [_regroup_scheduler_state(list(part)) for part in parts]
    return state
