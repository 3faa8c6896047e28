"""An optimizer and its scheduler by parameter name, so that neither depends on which rank holds what.

Each rank describes its optimizer in a record: its kind, its groups with their parameters' names, and its scheduler.
A group that is loaded finds its saved self through its parameters, since ranks may have different groups.
"""

from collections.abc import Collection, Mapping, Sequence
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

_OUTSIDE = "outside/"  # starts the name, and the key, of a parameter that is not the model's
# These say how a step is computed on this machine, not what it computes.
_NOT_SAVED = ("params", "param_names", "fused", "foreach", "capturable")
# The lists in which torch's schedulers keep one entry for each group.
_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def check_arguments(state_shard: StateShard, optimizer: Optimizer | None, scheduler: Any) -> None:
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


def outside_shapes(optimizer: Optimizer) -> list[list[int]]:
    return [list(weight.shape) for weight in non_model_parameters(optimizer)]


class _NamedParameters:
    """The model's parameters and, named by their order, those that the optimizer holds beside them.

    The latter, such as an objective's, are whole and equal on every rank.
    """

    def __init__(self, state_shard: StateShard, optimizer: Optimizer) -> None:
        self._state_shard = state_shard
        self.outside = {f"{_OUTSIDE}{index}": weight for index, weight in enumerate(non_model_parameters(optimizer))}
        self.parameters: dict[str, Tensor] = {**state_shard.parameters, **self.outside}

    def values(self) -> dict[str, TensorShard]:
        """Of the parameters outside the model. The pieces share their memory."""
        return {name: self.piece(name, weight) for name, weight in self.outside.items()}

    def piece(self, name: str, tensor: Tensor) -> TensorShard:
        return (
            TensorShard.unsharded(tensor.detach())
            if name in self.outside
            else self._state_shard.tensor_shard(name, tensor)
        )

    def check_whole(self, name: str, key: object, shape: Sequence[int]) -> None:
        if name not in self.outside:
            self._state_shard.check_replicated_state(name, key, shape)


def describe_optimizer(state_shard: StateShard, optimizer: Optimizer, scheduler: Any) -> dict[str, Any]:
    grouped = _names(_NamedParameters(state_shard, optimizer), optimizer)
    groups = [
        {"names": names, "options": encode({k: v for k, v in group.items() if k not in _NOT_SAVED}, "a group's option")}
        for group, names in zip(optimizer.param_groups, grouped, strict=True)
    ]
    schedule = None
    if scheduler is not None:
        schedule = {"kind": type(scheduler).__name__, "state": encode(scheduler.state_dict(), "the scheduler's state")}
    return {"kind": type(optimizer).__name__, "groups": groups, "scheduler": schedule}


def collect_state(state_shard: StateShard, optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, TensorShard]]:
    """For each parameter what its state consists of, and the tensors among that."""
    entries: dict[str, Any] = {}
    trained = _NamedParameters(state_shard, optimizer)
    pieces = trained.values()
    for name, weight in trained.parameters.items():
        for key, value in optimizer.state.get(weight, {}).items():
            entry: dict[str, Any]
            if not isinstance(value, Tensor):
                entry = {"value": encode(value, f"the optimizer's {key!r} for {name}")}
            elif key != "step" and _split_alike(value, weight):
                entry, pieces[_key(name, key)] = {"split": True}, trained.piece(name, value)
            else:
                trained.check_whole(name, key, value.shape)
                entry, pieces[_key(name, key)] = {"split": False}, TensorShard.unsharded(full_tensor(value.detach()))
            entries.setdefault(name, []).append({"key": encode(key, "a key of the optimizer's state"), **entry})
    return entries, pieces


class OptimizerLoader:
    """Building this refuses what does not fit, and changes nothing. Then `allocate`, fill the pieces, and `finish`.

    The parameters in `new` are not in the checkpoint. They join their groups without state.
    """

    def __init__(
        self,
        path: Path,
        metadata: dict[str, Any],
        state_shard: StateShard,
        optimizer: Optimizer,
        scheduler: Any,
        new: Collection[str],
    ) -> None:
        self._path, self._metadata, self._new = path, metadata, new
        trained = self._trained = _NamedParameters(state_shard, optimizer)
        self._optimizer, self._scheduler = optimizer, scheduler
        self._records = metadata["optimizers"]
        if not self._records:
            raise FullpipeError(f"{path} was saved without an optimizer; load it without one.")
        self._check_outside()
        self._names = _names(trained, optimizer)
        self._homes = {
            name: (saved, index)
            for saved in self._records
            for index, group in enumerate(saved["groups"])
            for name in group["names"]
        }
        self._origins = [self._origin(index, names) for index, names in enumerate(self._names)]
        for name in trained.parameters:
            for entry in metadata["optimizer_state"].get(name, ()):
                if entry.get("split") is False:
                    key = decode(entry["key"])
                    trained.check_whole(name, key, metadata["tensors"][_key(name, key)]["shape"])
        for saved, _ in self._origins:
            self._check_kind("optimizer", saved, optimizer)
            if scheduler is not None:
                self._check_kind("scheduler", saved["scheduler"], scheduler)

    def allocate(self) -> dict[str, TensorShard]:
        """Give the optimizer empty state of the saved form. Its old state goes first, to make room."""
        self._optimizer.state.clear()
        pieces = self._trained.values()
        for group, names in zip(self._optimizer.param_groups, self._names, strict=True):
            for name in names:
                for entry in self._metadata["optimizer_state"].get(name, ()):
                    key = decode(entry["key"])
                    if "value" in entry:
                        value = decode(entry["value"])
                    else:
                        value, pieces[_key(name, key)] = self._empty(name, key, entry["split"], group)
                    self._optimizer.state[self._trained.parameters[name]][key] = value
        return pieces

    def finish(self) -> None:
        if self._scheduler is not None:
            states = [decode(saved["scheduler"]["state"]) for saved, _ in self._origins]
            self._scheduler.load_state_dict(_regroup(states, [index for _, index in self._origins]))
        for group, (saved, index) in zip(self._optimizer.param_groups, self._origins, strict=True):
            for key, value in decode(saved["groups"][index]["options"]).items():
                both_tensors = isinstance(value, Tensor) and isinstance(group.get(key), Tensor)
                group[key] = value.to(group[key].device) if both_tensors else value

    def _empty(self, name: str, key: Any, split: bool, group: Mapping[str, Any]) -> tuple[Tensor, TensorShard]:
        weight, stored = self._trained.parameters[name], self._metadata["tensors"][_key(name, key)]
        dtype = parse_dtype(stored["dtype"])
        if split:
            value = torch.zeros_like(weight, dtype=dtype)
            return value, self._trained.piece(name, value)
        on_device = stored["shape"] or group.get("fused") or group.get("capturable")  # torch's rule for counters
        value = torch.zeros(stored["shape"], dtype=dtype, device=weight.device if on_device else "cpu")
        if isinstance(weight, DTensor) and value.ndim:
            return DTensor.from_local(value, weight.device_mesh), TensorShard.unsharded(value)
        return value, TensorShard.unsharded(value)

    def _origin(self, index: int, names: list[str]) -> tuple[dict[str, Any], int]:
        """The record and the place in it of the saved group that one of ours continues."""
        for name in names:
            if name not in self._homes and name not in self._new and self._trained.parameters[name].requires_grad:
                raise FullpipeError(
                    f"the optimizer in {self._path} did not train {name}; "
                    "give this one the same parameters, or load without an optimizer."
                )
        known = [name for name in names if name in self._homes]
        if not known:  # an empty group has only its place to go by
            saved = min(self._records, key=lambda saved: len(saved["groups"]) != len(self._names))
            return saved, min(index, len(saved["groups"]) - 1)
        first = self._options(known[0])
        for name in known:
            options = self._options(name)
            if key := next((key for key in first if repr(first[key]) != repr(options.get(key))), None):
                raise FullpipeError(
                    f"{known[0]} and {name} share a parameter group here, but in {self._path} their {key} is "
                    f"{first[key]} and {options.get(key)}; build the groups as they were."
                )
        return self._homes[known[0]]

    def _check_outside(self) -> None:
        tensors = self._metadata["tensors"]
        saved = [
            tensors[f"{_OUTSIDE}{index}"]["shape"] for index in range(sum(k.startswith(_OUTSIDE) for k in tensors))
        ]
        if saved != (ours := outside_shapes(self._optimizer)):
            raise FullpipeError(
                f"beside this pipeline's parameters, the optimizer has some of the shapes {ours!s:.200}, and the one "
                f"in {self._path} had {saved!s:.200}; "
                "build it from pipe.parameters() and the same parameters of the loss."
            )

    def _options(self, name: str) -> Any:
        saved, index = self._homes[name]
        return decode(saved["groups"][index]["options"])

    def _check_kind(self, what: str, saved: dict[str, Any] | None, ours: object) -> None:
        if saved is None:
            raise FullpipeError(f"{self._path} was saved without a {what}; load it without one.")
        if saved["kind"] != type(ours).__name__:
            raise FullpipeError(
                f"the {what} in {self._path} is {saved['kind']}, but this one is {type(ours).__name__}; "
                f"use {saved['kind']}, or load without the {what}."
            )


def _key(name: str, key: Any) -> str:
    return f"optimizer/{name}/{key}"


def _names(trained: _NamedParameters, optimizer: Optimizer) -> list[list[str]]:
    names = {id(weight): name for name, weight in trained.parameters.items()}
    return [[names[id(w)] for w in group["params"] if id(w) in names] for group in optimizer.param_groups]


def _split_alike(value: Tensor, weight: Tensor) -> bool:
    return value.shape == weight.shape and getattr(value, "placements", None) == getattr(weight, "placements", None)


def _regroup(states: list[dict[str, Any]], places: list[int]) -> dict[str, Any]:
    """A scheduler's state for our groups, of which number i was group `places[i]` under `states[i]`."""
    state = dict(states[0])
    for key in state.keys() & _PER_GROUP:
        state[key] = [saved[key][place] for saved, place in zip(states, places, strict=True)]
    if "_schedulers" in state:
        parts = zip(*(saved["_schedulers"] for saved in states), strict=True)
        state["_schedulers"] = [_regroup(list(part), places) for part in parts]
    return state
