"""`Pipeline`, the public API: a model that is split over ranks and used much like a model on one device."""

import math
import os
import textwrap
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import signature
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, get_type_hints

import torch
from torch import Tensor, nn

from fullpipe.building import build_engine
from fullpipe.checkpoint import background
from fullpipe.checkpoint.pretrained.trained import checkpoint_if_source_lost, save_trained_model
from fullpipe.checkpoint.restoring import load_checkpoint
from fullpipe.checkpoint.saving import save_checkpoint
from fullpipe.checkpoint.state_shard import StateShard, find_model_source, weight_key
from fullpipe.checkpoint.storage import TensorShard
from fullpipe.config import PipelineConfig
from fullpipe.declaring import declared_options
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
T = TypeVar("T")

_MAX_EXPONENT = 700  # math.exp overflows a little above it


@dataclass(frozen=True)
class ModelInfo:
    """Facts about the unsplit model, which are the same on every rank."""

    name: str | None  # the hub name or folder that was given; None for a model object
    source: str | None  # the hub name or absolute path of the model, or of an adapter's base model
    shapes: Mapping[str, Sequence[int]]  # of every parameter and buffer, by name
    quantized: frozenset[str]  # the names of the weights that are held in 4 bits


def _with_signature(
    options: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Returns a decorator that shows type checkers, `inspect` and `help` the fields of `options` as the arguments."""

    def decorate(method: Callable[..., None]) -> Callable[Concatenate[Any, P], None]:
        types = get_type_hints(options, localns={"torch": torch, "ModelLike": ModelLike, "LossFunction": LossFunction})
        parameters, names = signature(options).parameters, ("model", *declared_options(PipelineOptions))
        arguments = [parameters[name].replace(annotation=types[name]) for name in names]
        original = signature(method)
        vars(method)["__signature__"] = original.replace(parameters=[original.parameters["self"], *arguments])
        method.__annotations__ = {arg.name: arg.annotation for arg in arguments} | {"return": None}
        method.__doc__ = "Args:"
        for name, option in declared_options(PipelineOptions).items():
            text = option.doc or option.help + (f" By default {option.default_text}." if option.default_text else "")
            entry = textwrap.fill(f"{name}: {text}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
            method.__doc__ += f"\n{entry}"
        return method

    return decorate


class Pipeline:
    """This rank's stages of a pipeline-parallel model. Every rank makes the same calls, in the same order.

    `model` is a hub name, a folder, a transformers or PEFT model, or an nn.Sequential. From a name or folder a rank
    loads only its own weights. A config, a config.json or a folder without weights starts from scratch.
    """

    @_with_signature(PipelineOptions)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = PipelineOptions(*args, **kwargs)
        if callable(options.loss_fn):
            options = replace(options, loss_fn=UserLoss(options.loss_fn))
        with watchdog.named_phase("loading the model"):
            self._engine, self._features, self._flops_per_token, model = build_engine(options)
        self._mesh = self._engine.mesh
        self._local_model = self._engine.local_model
        self._weights = self._engine.weights
        with self._mesh.sync_errors():  # no rank goes on, and perhaps deletes the source, while another looks at it
            source = find_model_source(model)
            self._state_shard = StateShard(self._mesh, self._local_model, self._weights.parameters, source)
        self._engine.background_failure = BackgroundFailure(background.has_failed, background.raise_failure)
        if isinstance(options.model, nn.Module):
            self._engine.optimizer_guard.watch_model(options.model)
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._model_info = ModelInfo(name, source, dict(self._local_model.shapes), self._local_model.quantized)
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
        return self.module.config

    @property
    def pipeline_config(self) -> PipelineConfig:
        """The options in force, frozen and grouped by subject, with everything that was left to choose resolved."""
        return self._engine.layout.config

    @property
    def module(self) -> Any:
        """This rank's copy of the model, for reading its structure or calling `eval()` and `train()`.

        It cannot be called or saved directly, because the weights of other ranks are placeholders.
        """
        return self._local_model.model

    @property
    def model_info(self) -> ModelInfo:
        return self._model_info

    @property
    def flops_per_token(self) -> float:
        """The model FLOPs of training on one token, as in MFU. Attention counts if `microbatch_shape` is set."""
        return self._flops_per_token

    @property
    def partition(self) -> list[int]:
        """The number of blocks in each stage."""
        return list(self._engine.layout.partition)

    @property
    def schedule(self) -> Schedule:
        return self._engine.layout.schedule

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that the objective returned in the latest step, summed over micro-batches and replicas."""
        return dict(self._engine.metrics)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yields this rank's parameters under the unsplit model's names. Each user of a tied weight has a copy.

        Under tensor parallelism or FSDP they are all DTensors. Under `vocab_parallel` each rank has some rows of the
        embedding and the head, in rank order, and under `ep` each replica has some of the experts. Weights in 4
        bits are not among them.
        """
        return iter(self._weights.parameters.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yields this rank's parameters, plus an empty one if none is trainable, since optimizers need at least one."""
        yield from self._weights.parameters.values()
        if not any(weight.requires_grad for weight in self._weights.parameters.values()):
            yield self._placeholder

    def local_shards(self, *, saved: bool = False) -> dict[str, TensorShard]:
        """Returns, by name, this rank's `tensor` of each parameter, and its `offsets` in the unsharded `shape`.

        With `saved`, returns what this rank can contribute to a checkpoint instead. That adds the buffers, and under
        PipeDream-2BW the previous weights as "older/NAME", and leaves out the frozen base model under an adapter.
        """
        if saved:
            shards = self._state_shard.shards_to_save()
            return {key.removeprefix(weight_key("")): shard for key, shard in shards.items()}
        return {name: self._state_shard.tensor_shard(name, weight) for name, weight in self.named_parameters()}

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every rank's picklable `value`, in rank order. A single process needs no process group for it."""
        return self._mesh.all_gather_object(value)

    @watchdog.enforce_timeout("train_step")
    def train_step(self, batch: Batch, objective: ObjectiveFunction | None = None, group_size: int = 1) -> Tensor:
        """Runs forward and backward, accumulating into `.grad`. Returns the mean loss over all labelled tokens.

        A replica whose data has ended passes an empty list.

        Args:
            objective: replaces the model's loss. It gets a micro-batch's `log_probs`, or a classifier's `scores`,
                and a dict with its rows of every column. It returns that micro-batch's part of the loss, or that and a
                dict of metrics. Parts are summed over micro-batches and replicas, and never rescaled.
            group_size: this many consecutive rows always stay in one micro-batch.
        """
        check_features({**self._features, "train_step": True})
        loss = self._engine.run_step(batch, True, self._objective(objective, group_size))
        self._engine.step += 1
        self._engine.optimizer_guard.record_train_step()
        return loss

    @watchdog.enforce_timeout("eval_step")
    def eval_step(self, batch: Batch, objective: ObjectiveFunction | None = None, group_size: int = 1) -> Tensor:
        """Returns the batch's loss without dropout, gradients or auxiliary losses such as the MoE balance loss."""
        with self._local_model.evaluating():
            return self._engine.run_step(batch, False, self._objective(objective, group_size))

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Runs `eval_step` on each batch, and returns the `loss`, `perplexity` and, where known, `token_accuracy`.

        They are means over all labelled tokens, so they depend on neither the batch size nor the layout. Every replica
        must pass the same number of batches.
        """
        steps = []
        for batch in batches:
            self.eval_step(batch)
            if tokens := self._engine.labelled_tokens:
                steps.append([tokens, *(mean * tokens for mean in self._engine.loss_sums.tolist())])
        tokens, loss_sum, correct, scored = (sum(step[column] for step in steps) for column in range(4))
        loss = loss_sum / tokens if tokens else math.nan
        means = {"loss": loss, "perplexity": math.inf if loss > _MAX_EXPONENT else math.exp(loss)}
        return means | ({"token_accuracy": correct / scored} if scored else {})

    @watchdog.enforce_timeout("log_probs")
    def log_probs(self, batch: Batch, *, adapter: bool = True) -> Any:
        """Returns the log-probability of each label t given the tokens before it, as [rows, length].

        It is 0 where the label is -100 or t is 0. There is no dropout and no gradient. A list of micro-batches gives a
        list. `adapter=False` turns LoRA off, which gives the base model's log-probabilities.
        """
        check_features({**self._features, "log_probs": True})
        with nullcontext() if adapter else self._local_model.without_adapter():
            return self._objective_inputs(batch)

    @watchdog.enforce_timeout("scores")
    def scores(self, batch: Batch) -> Any:
        """Returns a classifier's logits for this replica's batch, as [rows, labels], or a list for micro-batches."""
        if not self._features.get("a classifier"):
            raise FullpipeError("only a classifier has scores; pass num_labels= to Pipeline, or use log_probs().")
        return self._objective_inputs(batch)

    def _objective_inputs(self, batch: Batch) -> Tensor | list[Tensor]:
        """Returns the log-probabilities, or a classifier's scores, that an objective would get for `batch`."""
        with self._local_model.evaluating():
            parts = self._engine.objective_inputs(batch)
        if not isinstance(batch, Mapping):
            return parts
        width = self.config.num_labels if self._features.get("a classifier") else batch["input_ids"].shape[1]
        return torch.cat(parts) if parts else torch.zeros(0, width, device=self.device)

    def _objective(self, function: ObjectiveFunction | None, group_size: int) -> Objective | None:
        """Returns the step's objective, or None for the model's own loss. Refuses what does not combine with one."""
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
        """Returns the generated tokens for each of this replica's prompts, including the stop token.

        Args:
            temperature: 0 is greedy. Equal prompts get different samples, and so do replicas.
            seed: the same call with the same seed gives the same samples. None gives new ones in each call, which
                follow from the pipeline's seed.
            stop_tokens: None takes the model's end-of-sequence ids.
            stop: strings that end a text. They need `tokenizer`.
            microbatches: how many are in flight. None is as many as keep every rank busy.
            cache_tokens: the most tokens that the KV cache holds. None is what fits in a GPU, or 32768 on a CPU.
            n: how many samples each prompt gets. They follow each other in the result.
        """
        core = self._engine_core(microbatches, cache_tokens)
        default_seed = derive_seed(self._engine.seed, "generate", self._engine.step, self._sampling_calls)
        with self._mesh.sync_errors():
            sampling = SamplingParams(temperature, top_k, top_p, default_seed if seed is None else seed)
            requests = make_requests(core, prompts, max_new_tokens, sampling, stop_tokens, n)
            source = OfflineSource(requests, stop, tokenizer)
        outputs = generate_offline(core, self._mesh, source)
        if seed is None and temperature:  # counted only now, since a call that one rank refuses must count on none
            self._sampling_calls += 1
        return outputs

    def _engine_core(self, microbatches: int | None = None, cache_tokens: int | None = None) -> EngineCore:
        """Returns a new generation engine, with its own scheduler and KV cache, on this pipeline's weights."""
        check_features({**self._features, "generate": True})
        return EngineCore(self._model_runner, microbatches, cache_tokens)

    @cached_property
    def _model_runner(self) -> ModelRunner:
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
        """Takes one optimizer step for each of this replica's batches, and yields a record of each step.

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
        max_norm = math.inf if max_grad_norm is None else max_grad_norm
        config = OptimizerConfig(optimizer, max_norm, scheduler, stop, self._objective(objective, group_size))
        check_max_norm(max_norm)
        self._engine.optimizer_guard.check_for_fit(optimizer, self._engine.loss_functions(config.objective))
        if automatic:
            updates_biases = self.pipeline_config.training.router_bias_rate
            post_validation = not updates_biases and step_overlap(self._engine.layout) is not None
        return fit(self._engine, config, batches, bool(post_validation))

    def dry_run(self, batch: Batch, objective: ObjectiveFunction | None = None, group_size: int = 1) -> StepRecord:
        """Runs one step of `fit` that changes no parameter, router bias or step counter, and returns its record.

        It shows a batch's loss, gradient norm, time and memory, and `timeline()` then has its ops. Under PipeDream-2BW
        the previous version of the weights becomes equal to the current one.
        """
        engine, load = self._engine, self._engine.hooks.expert_load
        step, bias_rate = engine.step, load.bias_rate if load else 0.0
        optimizer = torch.optim.SGD(self.parameters(), lr=0)
        try:
            if load:
                load.bias_rate = 0.0
            (record,) = self.fit([batch], optimizer, objective=objective, group_size=group_size)
        finally:
            engine.step = step
            if load:
                load.bias_rate = bias_rate
        return record

    @watchdog.enforce_timeout("clip_grad_norm_")
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips gradients by their global 2-norm, the loss's own parameters included. Returns the unclipped norm."""
        loss_parameters = self._engine.loss_parameters.parameters_to_clip(set(self.parameters()))
        return self._weights.clip_grad_norm(max_norm, loss_parameters)

    def save_pretrained(
        self,
        path: str | os.PathLike[str],
        overwrite: bool = False,
        *,
        dtype: torch.dtype | None = None,
        fallback_checkpoint: bool = True,
    ) -> None:
        """Saves the trained model as a Hugging Face folder, or under LoRA the adapter. All ranks must see `path`.

        A pipeline in bf16 saves each tensor in the type that the source has it in, and `dtype` overrides all types but
        those that transformers keeps in fp32. If the source has moved, the weights go to a checkpoint beside `path`
        that the error names, unless `fallback_checkpoint` is False.
        """
        check_features({**self._features, "save_pretrained": True, "a whole model to save": not is_peft(self.module)})
        fallback = checkpoint_if_source_lost(path, self._mesh, self.save_checkpoint)
        with fallback if fallback_checkpoint else nullcontext(), watchdog.named_phase("saving the model"):
            self._mesh.activate_timeout()
            tensors = self._weights.state_to_save()
            source_dtypes = self.pipeline_config.model.dtype == torch.bfloat16
            save_trained_model(path, self._state_shard, tensors, overwrite, dtype, source_dtypes)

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
        """Saves the training state and rank 0's `extra`, for resuming in any layout. All ranks must see `path`.

        With `background`, the state is copied and a thread writes it; the future's `result()` waits and raises a
        failure. Without, this call does both. A failure that nobody asks for is raised by the next step, save or load.
        """
        self._engine.optimizer_guard.check_for_checkpoint(optimizer, self._engine.loss_parameters.parameters())
        randomness = (self._engine.seed, self._engine.step, self._sampling_calls)
        return save_checkpoint(path, self._state_shard, optimizer, scheduler, randomness, extra, background, overwrite)

    def load_checkpoint(
        self, path: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None, *, scheduler: Any = None
    ) -> dict[str, Any]:
        """Resumes from a checkpoint, or from the newest valid one in a run's folder. Returns its `extra`."""
        background.wait()
        with self._mesh.sync_errors():
            background.raise_failure()
        self._engine.optimizer_guard.check_for_checkpoint(optimizer)
        randomness, extra = load_checkpoint(path, self._state_shard, optimizer, scheduler)
        self._engine.seed, self._engine.step, self._sampling_calls = (*randomness, 0)[:3]  # older checkpoints hold two
        return extra

    def timeline(self) -> Timeline:
        """Returns the ops that this pipeline's ranks ran in the last step, with their measured times in seconds."""
        return self._engine.timeline()

    def predicted(self) -> tuple[Timeline, Costs]:
        """Returns the last step as simulated, and the estimated costs behind it. Their unit of time is arbitrary."""
        costs = self._engine.layout.costs
        return simulate(self._engine.last_schedule, costs), costs
