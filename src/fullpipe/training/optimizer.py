"""The optimizer and the learning-rate schedule of `fullpipe train`."""

import math
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import AdamW, Muon, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers.optimization import Adafactor

from fullpipe.costs.optimizers import is_decayed, is_hidden_matrix
from fullpipe.models.quantized.matrix import import_bitsandbytes
from fullpipe.training.options import TrainOptions
from fullpipe.training.state import TrainState


def lr_factor(options: TrainOptions, steps: int, done: float) -> float:
    """Returns the multiplier of --lr after `done` of `steps` steps. The warm-up starts above 0, to waste no step."""
    warmup = options.warmup_steps(steps)
    if done < warmup:
        return min(1.0, (done + 1) / warmup)
    progress = min(1.0, (done - warmup) / max(1, steps - warmup))
    decays = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return options.decay_floor + (1 - options.decay_floor) * decays[options.decay]


class MuonAndAdamW(Optimizer):
    """Muon and AdamW as one optimizer, which shares their parameter groups and their state."""

    def __init__(self, muon: Muon, adamw: AdamW) -> None:
        super().__init__([*muon.param_groups, *adamw.param_groups], {})
        self._optimizers = muon, adamw
        muon.state = adamw.state = self.state

    def step(self, closure: Any = None) -> Any:
        for optimizer in self._optimizers:
            optimizer.step()


def make_optimizer(
    parameters: Iterable[tuple[str, nn.Parameter]], options: TrainOptions, state: TrainState
) -> tuple[Optimizer, LambdaLR]:
    """Returns the optimizer and its scheduler. All ranks have the same parameter groups, even where one is empty."""
    weight_decay = options.weight_decay
    groups: list[Any] = [{"params": [], "weight_decay": decay} for decay in (weight_decay, weight_decay, 0.0)]
    hidden, decayed, undecayed = groups
    for name, weight in parameters:
        if weight.requires_grad:
            for_muon = options.optimizer == "muon" and is_hidden_matrix(name, weight.ndim)
            group = hidden if for_muon else decayed if is_decayed(name, weight.ndim) else undecayed
            group["params"].append(weight)
    lr, betas = options.learning_rate(), options.adam_betas
    optimizer: Optimizer
    if options.optimizer == "adamw-8bit":
        optimizer = import_bitsandbytes().optim.AdamW8bit(groups[1:], lr=lr, betas=betas)
    elif options.optimizer == "adafactor":  # as transformers' Trainer sets it, so that --lr is the step's size
        optimizer = Adafactor(groups[1:], lr=lr, scale_parameter=False, relative_step=False)
    else:
        optimizer = AdamW(groups[1:], lr=lr, betas=betas, fused=True)
        if options.optimizer == "muon":  # its updates are scaled to AdamW's size, so one --lr suits both
            optimizer = MuonAndAdamW(Muon(groups[:1], lr=lr, adjust_lr_fn="match_rms_adamw"), optimizer)
    return optimizer, LambdaLR(optimizer, lambda done: lr_factor(options, *state.lr_schedule_position(done)))


def apply_hyperparameters(scheduler: LambdaLR, options: TrainOptions) -> None:
    """Overwrites the learning rate, betas and weight decay that a checkpoint restored with those in `options`."""
    groups, lr = scheduler.optimizer.param_groups, options.learning_rate()
    scheduler.base_lrs = [lr] * len(groups)
    for group, factor in zip(groups, scheduler.lr_lambdas, strict=True):
        group.update(initial_lr=lr, lr=lr * factor(scheduler.last_epoch))
        if "betas" in group:
            group["betas"] = options.adam_betas
    for group in groups[:-1]:  # the last has no weight decay
        group["weight_decay"] = options.weight_decay
