"""The optimizer and its learning rate."""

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
    """The share of `--lr` for the step that follows `done` others. No step is wasted at a rate of 0."""
    if done < (warmup := options.warmup_steps(steps)):
        return min(1.0, (done + 1) / warmup)
    progress = min(1.0, (done - warmup) / max(1, steps - warmup))
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[options.decay]
    return options.decay_floor + (1 - options.decay_floor) * left


class MuonAndAdamW(Optimizer):
    """Both as one optimizer, with their groups and their state in common."""

    def __init__(self, muon: Muon, adamw: AdamW) -> None:
        super().__init__([*muon.param_groups, *adamw.param_groups], {})
        self._parts = muon, adamw
        muon.state = adamw.state = self.state

    def step(self, closure: Any = None) -> Any:
        for part in self._parts:
            part.step()


def make_optimizer(
    parameters: Iterable[tuple[str, nn.Parameter]], options: TrainOptions, progress: TrainState
) -> tuple[Optimizer, LambdaLR]:
    """Every rank has the same groups, even where one is empty. The last has no weight decay."""
    hidden, decayed, others = groups = [{"params": [], "weight_decay": options.weight_decay} for _ in range(3)]
    others["weight_decay"] = 0.0
    for name, weight in parameters:
        if weight.requires_grad:
            for_muon = options.optimizer == "muon" and is_hidden_matrix(name, weight.ndim)
            group: Any = hidden if for_muon else decayed if is_decayed(name, weight.ndim) else others
            group["params"].append(weight)
    optimizer = _build(groups, options)
    return optimizer, LambdaLR(optimizer, lambda done: lr_factor(options, *progress.lr_schedule_position(done)))


def _build(groups: list[Any], options: TrainOptions) -> Optimizer:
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
    return optimizer


def apply_hyperparameters(scheduler: LambdaLR, options: TrainOptions) -> None:
    """A checkpoint brings back the settings that it was saved with, but today's options must win."""
    groups, lr = scheduler.optimizer.param_groups, options.learning_rate()
    scheduler.base_lrs = [lr] * len(groups)
    for group, share in zip(groups, scheduler.lr_lambdas, strict=True):
        group.update(initial_lr=lr, lr=lr * share(scheduler.last_epoch))
        if "betas" in group:
            group["betas"] = options.adam_betas
    for group in groups[:-1]:
        group["weight_decay"] = options.weight_decay
