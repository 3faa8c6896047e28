"""The public face: a model cut over ranks, used much like a model on one device."""

import math
import os
import textwrap
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from inspect import signature
from itertools import starmap
from typing import Any, Concatenate, Literal, ParamSpec, get_type_hints

import torch
from torch import Tensor, nn

from fullpipe.building import build_engine, compute_dtype
from fullpipe.checkpoint import background
from fullpipe.checkpoint.pretrained.trained import checkpoint_if_source_lost, save_trained_model
from fullpipe.checkpoint.restoring import load_checkpoint
from fullpipe.checkpoint.saving import save_checkpoint
from fullpipe.checkpoint.state_shard import StateShard, find_model_source
from fullpipe.declaring import Option, declared_options
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.loss_fn import UserLoss
from fullpipe.features.objectives.objective import Objective, ObjectiveFunction
from fullpipe.generation.engine_core import EngineCore
from fullpipe.generation.model_runner import ModelRunner
from fullpipe.generation.offline import OfflineSource, generate_offline, make_requests
from fullpipe.generation.requests import SamplingParams
from fullpipe.launch import watchdog
from fullpipe.models.adapters.lora import is_peft
from fullpipe.models.loading.origin import ModelLike
from fullpipe.models.meta_model import LossFunction
from fullpipe.models.randomness import derive_seed
from fullpipe.options import PipelineOptions
from fullpipe.planner.overlap import step_overlap
from fullpipe.runtime.batching import Batch
from fullpipe.runtime.engine import BackgroundFailure
from fullpipe.runtime.fit import fit
from fullpipe.runtime.record import StepRecord
from fullpipe.runtime.update import OptimizerConfig
from fullpipe.runtime.weights import check_max_norm
from fullpipe.schedule import Costs, Schedule, Timeline, simulate
from fullpipe.unsupported import check_features

P = ParamSpec("P")


def _takes(options: Callable[P, object]) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Show type checkers, `inspect` and `help` the fields of `options` as a method's arguments."""

    def decorate(method: Callable[..., None]) -> Callable[Concatenate[Any, P], None]:
        types = get_type_hints(options, localns={"torch": torch, "ModelLike": ModelLike, "LossFunction": LossFunction})
        arguments = [one.replace(annotation=types[name]) for name, one in signature(options).parameters.items()]
        own = signature(method)
        vars(method)["__signature__"] = own.replace(parameters=[own.parameters["self"], *arguments])
        method.__annotations__ = {one.name: one.annotation for one in arguments} | {"return": None}
        method.__doc__ = "\n".join(["Args:", *starmap(_describe, declared_options(PipelineOptions).items())])
        return method

    return decorate


def _describe(name: str, one: Option) -> str:
    text = one.doc or one.help + (f" By default {one.default_text}." if one.default_text else "")
    return textwrap.fill(f"{name}: {text}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)


class Pipeline:
    """This rank's part of a model that is cut along its depth. Every rank makes the same calls, in the same order.

    `model` is a hub name, a folder, a transformers or PEFT model, or an nn.Sequential. From a name or folder a rank
    loads only its own weights. A config, a config.json or a folder without weights starts from scratch.
    """

    @_takes(PipelineOptions)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = PipelineOptions(*args, **kwargs)
        if callable(options.loss_fn):
            options = replace(options, loss_fn=UserLoss(options.loss_fn))
        with watchdog.named_phase("loading the model"):
            self._engine, self._features, self._flops_per_token, model = build_engine(options)
        self._mesh, self._local_model, self._weights = self._engine.mesh, self._engine.local_model, self._engine.weights
        with self._mesh.sync_errors():  # no rank goes on, and perhaps deletes the source, while another looks at it
            self._source, self._dtype = find_model_source(model), compute_dtype(options, self.device)
            self._state_shard = StateShard(self._mesh, self._local_model, self._weights.parameters, self._source)
        self._engine.background_failure = BackgroundFailure(background.has_failed, background.raise_failure)
        if isinstance(options.model, nn.Module):
            self._engine.optimizer_guard.watch_model(options.model)
        self._name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._placeholder = nn.Parameter(torch.empty(0, device=self.device))
        self._sampling_calls = 0  # calls of `generate` that sampled without a seed of their own

    @property
    def rank(self) -> int:
        return self._mesh.rank

    @property
    def dp_rank(self) -> int:
        return self._mesh.dp_rank

    @property
    def dp_size(self) -> int:
        return self._mesh.dp

    @property
    def device(self) -> torch.device:
        return self._mesh.device

    @property
    def config(self) -> Any:
        """The model's transformers config."""
        return self._local_model.model.config

    @property
    def flops_per_token(self) -> float:
        """The unsplit model's arithmetic for training, without recomputation. Attention needs `microbatch_shape`."""
        return self._flops_per_token

    @property
    def partition(self) -> list[int]:
        return list(self._engine.layout.partition)

    @property
    def schedule(self) -> Schedule:
        return self._engine.layout.schedule

    @property
    def metrics(self) -> dict[str, float]:
        """What the objective reported in the latest step, summed over its micro-batches and replicas."""
        return dict(self._engine.metrics)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters, under the unsplit model's names. Each rank that uses a tied weight has a copy.

        Under tensor parallelism or FSDP they are all DTensors. Under `vocab_parallel` each rank has some rows of the
        embedding and the head, in rank order, and under `ep` each replica has some of the experts. Weights in 4
        bits are not among them.
        """
        return iter(self._weights.parameters.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        """This rank's parameters. A rank with nothing to train adds an empty one, since optimizers need one."""
        yield from self._weights.parameters.values()
        if not any(weight.requires_grad for weight in self._weights.parameters.values()):
            yield self._placeholder

    @watchdog.enforce_timeout("train_step")
    def train_step(self, batch: Batch, objective: ObjectiveFunction | None = None, group_size: int = 1) -> Tensor:
        """Run forward and backward, adding to `.grad`. Returns the mean loss over all replicas' labelled tokens.

        A replica whose data has ended passes an empty list.

        Args:
            objective: in place of the model's loss. It gets a micro-batch's `log_probs`, or a classifier's `scores`,
                and a dict with its rows of every column. It returns that micro-batch's part of the loss, or that and a
                dict of metrics. Parts are summed over micro-batches and replicas, and never rescaled.
            group_size: each run of this many rows stays in one micro-batch.
        """
        check_features({**self._features, "train_step": True})
        loss = self._engine.run_step(batch, True, self._objective(objective, group_size))
        self._engine.step += 1
        self._engine.optimizer_guard.record_train_step()
        return loss

    @watchdog.enforce_timeout("eval_step")
    def eval_step(self, batch: Batch, objective: ObjectiveFunction | None = None, group_size: int = 1) -> Tensor:
        """The batch's loss, with no dropout, no gradients and no auxiliary loss, such as the experts' balance loss."""
        with self._local_model.evaluating():
            return self._engine.run_step(batch, False, self._objective(objective, group_size))

    @watchdog.enforce_timeout("log_probs")
    def log_probs(self, batch: Batch, *, adapter: bool = True) -> Any:
        """[rows, length] for this replica's batch: the log-probability of label t given the tokens before it.

        It is 0 where the label is -100 or t is 0. There is no dropout and no gradient. A list of micro-batches gives a
        list. `adapter=False` turns LoRA off, which gives the base model's.
        """
        check_features({**self._features, "log_probs": True})
        with nullcontext() if adapter else self._local_model.without_adapter():
            return self._values(batch)

    @watchdog.enforce_timeout("scores")
    def scores(self, batch: Batch) -> Any:
        """[rows, labels] for this replica's batch: a classifier's logits. A list of micro-batches gives a list."""
        if not self._features.get("a classifier"):
            raise FullpipeError("only a classifier has scores; pass num_labels= to Pipeline, or use log_probs().")
        return self._values(batch)

    def _values(self, batch: Batch) -> Tensor | list[Tensor]:
        with self._local_model.evaluating():
            parts = self._engine.objective_inputs(batch)
        if not isinstance(batch, Mapping):
            return parts
        width = self.config.num_labels if self._features.get("a classifier") else batch["input_ids"].shape[1]
        return torch.cat(parts) if parts else torch.zeros(0, width, device=self.device)

    def _objective(self, function: ObjectiveFunction | None, group_size: int) -> Objective | None:
        check_features({**self._features, "objective": function is not None})
        return Objective.from_arguments(function, group_size)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Sequence[int] | None = None,
        stop: Sequence[str] = (),
        tokenizer: Any = None,
        microbatches: int | None = None,
        cache_tokens: int | None = None,
        n: int = 1,
    ) -> list[list[int]]:
        """The new tokens of each of this replica's prompts, up to and with the one that stopped it.

        Args:
            temperature: 0 is greedy. Equal prompts get different samples, and so do replicas.
            seed: the same call with the same seed gives the same samples. None gives new ones in each call, which
                follow from the pipeline's seed.
            stop_tokens: None takes the model's end-of-sequence ids.
            stop: strings that end a text. They need `tokenizer`.
            microbatches: how many are in flight. None is as many as keep every rank busy.
            cache_tokens: the most tokens that the cache holds, in pages of 16. None is 32768.
            n: how many samples each prompt gets. They follow each other in the result.
        """
        decoder, mesh = self._decoder(microbatches, cache_tokens), self._mesh
        fresh = derive_seed(self._engine.seed, "generate", self._engine.step, self._sampling_calls)
        with mesh.sync_errors():
            sampling = SamplingParams(temperature, top_k, top_p, fresh if seed is None else seed)
            source = OfflineSource(
                make_requests(decoder, prompts, max_new_tokens, sampling, stop_tokens, n), stop, tokenizer
            )
        outputs = generate_offline(decoder, mesh, source)
        if seed is None and temperature:  # counted only now, since a call that one rank refuses must count on none
            self._sampling_calls += 1
        return outputs

    def _decoder(self, microbatches: int | None = None, cache_tokens: int | None = None) -> EngineCore:
        check_features({**self._features, "generate": True})
        return EngineCore(self._host, microbatches, cache_tokens)

    @cached_property
    def _host(self) -> ModelRunner:
        return ModelRunner(self._engine)

    def fit(
        self,
        batches: Iterable[Batch],
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float | None = None,
        *,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        stop: threading.Event | None = None,
        post_validation: bool | Literal["auto"] | None = None,
        objective: ObjectiveFunction | None = None,
        group_size: int = 1,
    ) -> Iterator[StepRecord]:
        """Take one optimizer step for each of this replica's batches, and yield a record of it.

        A step that is not finite is skipped on all ranks. The loop ends when every replica's batches have, or after the
        step in which any rank's `stop` was set. Between two records you may evaluate, generate and save.

        A batch is read only once the record before it has been taken, so it may depend on the weights. With
        `post_validation=True` a rank starts the next step without waiting for the gradient norm, and "auto" does so
        where the simulator says that it gains. The updates are the same, but batches are then read two steps ahead.
        `objective` and `group_size` are as in `train_step`.
        """
        if post_validation not in (None, False, True, "auto"):
            raise FullpipeError(f"post_validation={post_validation!r} is not supported; use True, False or 'auto'.")
        automatic = post_validation == "auto"
        check_features({**self._features, "fit": True, "post_validation": bool(post_validation) and not automatic})
        rule = OptimizerConfig(
            optimizer,
            math.inf if max_grad_norm is None else max_grad_norm,
            scheduler,
            stop,
            self._objective(objective, group_size),
        )
        check_max_norm(rule.max_grad_norm)
        self._engine.optimizer_guard.check_for_fit(optimizer, self._engine.loss_functions(rule.objective))
        if automatic:
            post_validation = (
                not self._features.get("router_bias_rate") and step_overlap(self._engine.layout) is not None
            )
        return fit(self._engine, rule, batches, bool(post_validation))

    @watchdog.enforce_timeout("clip_grad_norm_")
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip by the 2-norm of the whole gradient, a loss's own parameters included. Returns the norm before."""
        return self._weights.clip_grad_norm(
            max_norm, self._engine.loss_parameters.parameters_to_clip(set(self.parameters()))
        )

    def save_pretrained(
        self, path: str | os.PathLike[str], overwrite: bool = False, *, dtype: torch.dtype | None = None
    ) -> None:
        """Write the source's folder with the new weights, or under LoRA the adapter. All ranks must see `path`.

        A pipeline in bf16 saves each tensor in the type that the source has it in, and `dtype` overrides all types but
        those that transformers keeps in fp32. If the source has moved, the weights go to a checkpoint beside `path`,
        and the error names it.
        """
        with checkpoint_if_source_lost(path, self._mesh, self.save_checkpoint):
            self._save_pretrained(path, overwrite, dtype)

    @watchdog.named_phase("saving the model")
    def _save_pretrained(self, path: str | os.PathLike[str], overwrite: bool, dtype: torch.dtype | None) -> None:
        whole = not is_peft(self._local_model.model)
        check_features({**self._features, "save_pretrained": True, "a whole model to save": whole})
        self._mesh.activate_timeout()
        save_trained_model(
            path, self._state_shard, self._weights.state_to_save(), overwrite, dtype, self._dtype == torch.bfloat16
        )

    def save_checkpoint(
        self,
        path: str | os.PathLike[str],
        optimizer: torch.optim.Optimizer | None = None,
        *,
        scheduler: Any = None,
        extra: Mapping[str, Any] | None = None,
        background: bool = False,
        overwrite: bool = False,
    ) -> Future[None]:
        """Save all that training needs to go on, in any layout, with rank 0's `extra`. All ranks must see `path`.

        With `background`, the state is copied and a thread writes it; the future's `result()` waits and raises a
        failure. Without, this call does both. A failure that nobody asks for is raised by the next step, save or load.
        """
        self._engine.optimizer_guard.check_for_checkpoint(optimizer, self._engine.loss_parameters.parameters())
        randomness = (self._engine.seed, self._engine.step, self._sampling_calls)
        return save_checkpoint(path, self._state_shard, optimizer, scheduler, randomness, extra, background, overwrite)

    def load_checkpoint(
        self, path: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None, *, scheduler: Any = None
    ) -> dict[str, Any]:
        """Go on from a checkpoint, or from the newest whole one in a run's folder. Returns its `extra`."""
        background.wait()
        with self._mesh.sync_errors():
            background.raise_failure()
        self._engine.optimizer_guard.check_for_checkpoint(optimizer)
        randomness, extra = load_checkpoint(path, self._state_shard, optimizer, scheduler)
        self._engine.seed, self._engine.step, self._sampling_calls = (*randomness, 0)[:3]  # older checkpoints hold two
        return extra

    def timeline(self) -> Timeline:
        """What the ranks of this pipeline ran in the last step, in seconds."""
        return self._engine.timeline()

    def predicted(self) -> tuple[Timeline, Costs]:
        """The last step as simulated, and the estimated costs behind it. Their unit of time is arbitrary."""
        costs = self._engine.layout.costs
        return simulate(self._engine.last_schedule, costs), costs
