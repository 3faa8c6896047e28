"""Checks that reject an optimizer that would not train the pipeline as it would train the model on one device.

A hand-written loop never shows the pipeline its optimizer, so a global pre-step hook of torch's checks each one.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from itertools import chain, count
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from fullpipe.distributed.dtensors import local_tensor
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.references import find_paths
from fullpipe.models import compat
from fullpipe.runtime.optimizer_probe import is_elementwise, updates_shards_independently, updates_tensors_independently
from fullpipe.runtime.weights import Weights
from fullpipe.stages.local_model import LocalModel

_GUARDS: WeakSet["OptimizerGuard"] = WeakSet()
_CLOCK = count(1)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def is_model_weight(tensor: Tensor) -> bool:
    """Returns whether the tensor is a parameter of some pipeline, or of the model object that one was built from."""
    return any(guard.is_model_weight(tensor) for guard in _GUARDS)


def non_model_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Returns the optimizer's parameters that are no model's, such as an objective's, in the optimizer's order."""
    return [weight for weight in parameters_of(optimizer) if weight.numel() and not is_model_weight(weight)]


class OptimizerGuard:
    """One pipeline's checks of the optimizers that step it, of their `zero_grad`, and of torch's gradient clipping."""

    def __init__(self, mesh: Mesh, local_model: LocalModel, weights: Weights) -> None:
        self._mesh, self._local_model = mesh, local_model
        self._names: dict[Tensor, str] = {weight: name for name, weight in weights.parameters.items()}
        # For each parameter of the model object: its name if the pipeline trains a copy instead, or else None.
        # The references are weak, since dropping that object must free the weights of other ranks.
        self._user_weights: Any = WeakTensorKeyDictionary()
        self._approved = WeakKeyDictionary[Optimizer, int]()  # with how many parameters each had then
        # A weight that an optimizer has just stepped and the model object does not have, with the gradient that it had.
        self._stepped: tuple[Tensor, ref[Tensor]] | None = None
        self.trained_at = 0  # orders the pipelines by their latest `train_step`
        _GUARDS.add(self)
        _install_hook()

    def watch_model(self, model: nn.Module) -> None:
        """Records which parameters of the user's model object the pipeline has replaced by copies. Collective."""
        given, local = dict(model.named_parameters()), set(self._names.values())
        shared = {name for name, weight in given.items() if weight in self._names}
        gathered = self._mesh.all_gather_object((shared, (local & given.keys()) - shared))
        trained = {name for names, _ in gathered for name in names} - {name for _, names in gathered for name in names}
        for name, weight in given.items():
            self._user_weights[weight] = None if name in trained | shared else name

    def is_model_weight(self, tensor: Tensor) -> bool:
        return tensor in self._names or tensor in self._user_weights

    def record_train_step(self) -> None:
        """Marks this pipeline as the one trained last, and forgets the previous optimizer step."""
        self.trained_at, self._stepped = next(_CLOCK), None

    def has_stale_gradients(self) -> bool:
        """Returns whether gradients have outlived an optimizer's step, as when the loop calls `model.zero_grad()`."""
        if self._stepped is None:
            return False
        weight, gradient = self._stepped
        return weight.grad is not None and weight.grad is gradient() and bool(local_tensor(weight.grad).any())

    def check_zeroed(self) -> None:
        if self.has_stale_gradients():
            raise FullpipeError(
                "the gradients of the optimizer's last step are still there; call optimizer.zero_grad(), since the "
                "model object's zero_grad() does not reach this pipeline's own parameters."
            )

    def check_for_fit(self, optimizer: Optimizer, functions: Mapping[str, object]) -> None:
        """Raises FullpipeError on all ranks unless `fit` can train with the optimizer. Collective.

        `functions` compute the loss, and an optimizer may train their parameters alone.
        """
        with self._mesh.sync_errors():
            if not hasattr(optimizer, "param_groups"):
                raise FullpipeError(f"optimizer is a {type(optimizer).__name__}; pass a torch.optim.Optimizer.")
            self._check_parameters(optimizer)
            self._check_algorithm(optimizer)
        is_trained = any(weight in self._names and weight.requires_grad for weight in parameters_of(optimizer))
        self._check_any_rank_trains(is_trained or bool(find_paths(functions, non_model_parameters(optimizer))))

    def check_for_checkpoint(self, optimizer: object, loss_parameters: Collection[Tensor] | None = None) -> None:
        """Raises FullpipeError on all ranks if the optimizer to save or load is not this pipeline's. Collective.

        For a save, `loss_parameters` are the parameters that the user's loss has trained.
        """
        if not isinstance(optimizer, Optimizer):
            return
        with self._mesh.sync_errors():
            self._check_parameters(optimizer)
        held = parameters_of(optimizer)
        # A load compares the outside parameters with those that were saved.
        outside = non_model_parameters(optimizer) if loss_parameters is None else set(loss_parameters) & set(held)
        self._check_any_rank_trains(bool(outside) or any(weight in self._names for weight in held))

    def _check_any_rank_trains(self, on_this_rank: bool) -> None:
        """Raises FullpipeError if no rank's optimizer has anything to train. A single rank's may well have nothing."""
        if not any(self._mesh.all_gather_object(on_this_rank)):
            raise FullpipeError(
                "the optimizer holds no parameter that this pipeline trains; build it from pipe.parameters()."
            )

    def _check_parameters(self, optimizer: Optimizer) -> None:
        """Raises FullpipeError if the optimizer holds the model object's parameters where the pipeline has copies."""
        for weight in self._replaced_by_copies(parameters_of(optimizer)):
            raise FullpipeError(
                f"the optimizer holds the model object's {self._user_weights[weight]}, which this pipeline does not "
                "train: it has parameters of its own where weights are split, offloaded, converted, moved to another "
                "device or given an adapter. Build the optimizer from pipe.parameters()."
            )

    def _check_algorithm(self, optimizer: Optimizer) -> None:
        """Raises FullpipeError if the optimizer's updates would change because this pipeline shards the weights."""
        size = len(parameters_of(optimizer))
        if is_elementwise(optimizer) or self._approved.get(optimizer) == size:
            return
        # A wrapping optimizer holds the real ones as attributes.
        items = (value if isinstance(value, list | tuple) else [value] for value in vars(optimizer).values())
        if wrapped := [item for item in chain(*items) if isinstance(item, Optimizer) and item is not optimizer]:
            for inner in wrapped:
                self._check_algorithm(inner)
        else:
            for group in optimizer.param_groups:
                self._check_group(optimizer, group)
        self._approved[optimizer] = size

    def before_step(self, optimizer: Optimizer, weights: list[Tensor]) -> list[Tensor]:
        """Checks an optimizer that is about to step `weights`, and returns those that this pipeline does not know."""
        replaced = self._replaced_by_copies(weights)
        # If they have gradients, the model object is being trained by itself, as a reference perhaps.
        if replaced and not any(weight.grad is not None and weight.grad.any() for weight in replaced):
            self._check_parameters(optimizer)
        self._check_algorithm(optimizer)
        if self._user_weights and self._stepped is None:
            # The last is taken, since LoRA's A, which comes first, starts with a gradient of zero.
            copies = (weight for weight in weights[::-1] if weight in self._names and weight not in self._user_weights)
            self._stepped = next(((weight, ref(weight.grad)) for weight in copies if weight.grad is not None), None)
        return [weight for weight in weights if not self.is_model_weight(weight)]

    def before_clipping(self, weights: list[Tensor]) -> None:
        """Raises FullpipeError if torch's `clip_grad_norm_` on `weights` would see only part of the gradient."""
        given = set(weights)
        if any(weight.grad is not None and weight in self._user_weights for weight in given - self._names.keys()):
            return  # the model object is being trained by itself
        trained = [weight for weight in self._names if weight.grad is not None]
        is_partial = (self._mesh.pp > 1 or self._mesh.ep > 1) and len(trained) > 1 and given.issuperset(trained)
        if is_partial or (trained and self._replaced_by_copies(weights)):
            raise FullpipeError(
                "torch's clip_grad_norm_ sees only a part of this pipeline's gradient, so it would clip otherwise than "
                "on one device; call pipe.clip_grad_norm_(max_norm)."
            )

    def _replaced_by_copies(self, weights: list[Tensor]) -> list[Tensor]:
        """Returns those `weights` of the user's model object of which the pipeline trains copies instead."""
        return [w for w in weights if w not in self._names and w.requires_grad and self._user_weights.get(w)]

    def _check_group(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        """Probes one parameter group, and raises FullpipeError if pipelining or sharding would change its updates."""
        kind, probed = type(optimizer).__name__, set[object]()
        trained = [weight for weight in group["params"] if weight in self._names and weight.requires_grad]
        is_pipelined = trained and self._mesh.pp > 1
        if is_pipelined and updates_tensors_independently(optimizer, group, local_tensor(trained[0])) is False:
            raise FullpipeError(
                f"{kind} steps each weight by what it sees of all the others, but under pp={self._mesh.pp} a rank has "
                "only some of them; use an optimizer such as AdamW, or pp=1."
            )
        for weight in trained:
            for feature, dim in self._sharded_dims(weight):
                if (feature, dim, weight.ndim) in probed:
                    continue
                probed.add((feature, dim, weight.ndim))
                alike = updates_shards_independently(optimizer, group, local_tensor(weight), dim)
                # One that cannot be tried sees the whole of a DTensor, but has no way to see the other ranks' rows.
                if alike is False or (alike is None and feature in ("vocab_parallel", "ep")):
                    raise FullpipeError(
                        f"{kind} is not {'' if alike is False else 'known to be '}elementwise, so it would step the "
                        f"parts of {self._names[weight]}, which {feature} splits, otherwise than the whole; "
                        f"use an optimizer such as AdamW for that weight, or leave {feature} out."
                    )

    def _sharded_dims(self, weight: Tensor) -> Iterator[tuple[str, int]]:
        """Yields the option name of each feature that shards the weight over ranks, with the sharded dimension."""
        name, plan = self._names[weight], self._local_model.plan
        if name in self._local_model.vocab_rows:
            yield "vocab_parallel", 0
        if name in plan.expert_weights and self._mesh.ep > 1:
            yield "ep", 0
        if name in plan.shard_dims and self._mesh.tp > 1:
            yield "tp", plan.shard_dims[name]
        if self._mesh.fsdp and isinstance(weight, DTensor):
            yield "fsdp", 0


@cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)
    compat.hook_clip_grad_norm(_before_clipping)


def _before_clipping(weights: list[Tensor]) -> None:
    for guard in list(_GUARDS):
        if guard.trained_at:
            guard.before_clipping(weights)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Runs every trained pipeline's checks before an optimizer's step. The one trained last judges shared weights."""
    guards = sorted((guard for guard in _GUARDS if guard.trained_at), key=lambda guard: -guard.trained_at)
    weights = parameters_of(optimizer) if guards else []
    for guard in guards:
        if weights:
            weights = guard.before_step(optimizer, weights)
