"""The training loop of `fullpipe train`, from its first step to its last file."""

import math
import shlex
import signal
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from rich.console import Console

from fullpipe.checkpoint.pretrained.tokenizer import finalize_tokenizer
from fullpipe.data.corpus import Corpus
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.launch import signals
from fullpipe.launch.watchdog import named_phase
from fullpipe.models.precision import DTYPES
from fullpipe.pipeline import Pipeline
from fullpipe.progress import progress
from fullpipe.runtime.record import StepRecord
from fullpipe.schedule import Costs, Timeline
from fullpipe.training.data.inputs import TrainingData
from fullpipe.training.data.microbatches import Microbatch, MicrobatchBuilder
from fullpipe.training.optimizer import apply_hyperparameters, make_optimizer
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.console import describe_evaluation, show_progress
from fullpipe.training.output.folder import RunFolder
from fullpipe.training.output.recorder import Recorder
from fullpipe.training.output.saver import CheckpointSaver, SaveInterval
from fullpipe.training.preferences import PreferenceTraining
from fullpipe.training.state import FiniteStep, TrainState

_MAX_SKIPPED = 5  # steps in a row


@dataclass
class Run:
    """One launch of a training run: it steps, evaluates, logs and saves. All ranks make the same calls."""

    options: TrainOptions
    mesh: Mesh
    pipe: Pipeline
    data: TrainingData
    start: TrainState  # where this launch began
    console: Console
    recorder: Recorder
    peak_flops: float

    def __post_init__(self) -> None:
        options, start = self.options, self.start
        pipe, mesh = self.pipe, self.mesh
        self._folder, self._is_rank0 = RunFolder(options.out), mesh.rank == 0
        self._optimizer, self._scheduler = make_optimizer(pipe.named_parameters(), options, start)
        self._saver = CheckpointSaver(pipe, mesh, self._scheduler, options, self.console, start.checkpoint, start.best)
        self._builder = MicrobatchBuilder(pipe, self.data.isolation)
        self._preferences = PreferenceTraining(options, pipe, mesh, self.data) if options.preferences else None
        self._objective = self._preferences.objective if self._preferences else {}
        self._step, self._skipped = start.step, start.skipped
        self._last_finite, self._best = start.last_finite, start.best
        self._timelines: tuple[Timeline, Timeline, Costs] | None = None  # the latest step's, if an evaluation followed

    def train(self) -> int | None:
        """Trains to the end and saves the model. Returns the number of the signal that stopped it early, or None."""
        if self._preferences:  # before a checkpoint replaces the initial weights
            stored = self._folder.reference if self.start.checkpoint else None
            positions = range(self._last_finite.start, self.start.end_position)
            self._preferences.compute_reference(positions, stored, self.console)
        if self.start.checkpoint is not None:
            with named_phase("loading the checkpoint"), progress("loading the checkpoint", announce=True):
                self.pipe.load_checkpoint(self.start.checkpoint, self._optimizer, scheduler=self._scheduler)
            apply_hyperparameters(self._scheduler, self.options)
        with signals.stoppable():
            if self._step < self.start.steps:
                self._take_steps()
            else:  # the run was killed between its last checkpoint and its last file
                self._begin()
                self._saver.prune()
            if self._step < self.start.steps:
                return self._stop_early()
            self._finish()
            return None

    def _take_steps(self) -> None:
        options, start = self.options, self.start
        initial_evaluation = self._evaluate() if options.eval_on_start and not self._step else {}
        if not initial_evaluation:
            self._compile_evaluation()
        records: Any = self.pipe.fit(
            self._batches(range(start.position, start.end_position)),
            self._optimizer,
            options.max_grad_norm or None,
            scheduler=self._scheduler,
            stop=signals.STOP,
            # Post-validation reads batches ahead, and those of KTO depend on the weights.
            post_validation=False if options.objective == "kto" else "auto",
            **self._objective,
        )
        interval, save_due = SaveInterval(options.checkpoint_minutes, self.mesh, start.step), False
        for record in show_progress(records, start.steps, self._epochs_after, self.console):
            if self._step == start.step:
                self._begin(initial_evaluation)
            self._step, self._skipped = record.step, self._skipped + record.skipped
            metrics, self._timelines = self._step_metrics(record), None
            if self.data.held_out is not None and (self._step == start.steps or self._is_every(options.eval_every)):
                self._timelines = self._collect_timelines()  # before the evaluation replaces them
                metrics |= self._evaluate()
            self.recorder.log(metrics)
            is_best = options.keep_best and not record.skipped and self._update_best(metrics)
            save_due = save_due or is_best or self._is_every(options.save_every)
            if not record.skipped:
                positions = start.position_after(record.step - 1), start.position_after(record.step)
                self._last_finite = FiniteStep(record.step, *positions, record.loss)
                self._saver.confirm()
            self._saver.poll()
            if self._skipped_in_a_row >= _MAX_SKIPPED:
                break
            if not record.skipped and (save_due or interval.is_due(record.step, self._saver.is_saving)):
                self._save()
                interval.restart(record.step)
                save_due = False
        records.close()
        if self._skipped_in_a_row:
            self._end_on_skipped_steps()

    def _is_every(self, steps: int | None) -> bool:
        return steps is not None and self._step % steps == 0

    @property
    def _skipped_in_a_row(self) -> int:
        """The consecutive skipped steps of this launch, so that each --resume gets past as many bad batches."""
        return self._step - max(self._last_finite.step, self.start.step)

    def _update_best(self, metrics: dict[str, Any]) -> bool:
        """Records this step as the best if its held-out loss is the lowest so far, and returns whether it is."""
        held_out, loss = self.data.held_out, metrics.get("eval_loss", math.inf)
        checksum = held_out and held_out.fingerprint["token checksum"]
        # A loss on other held-out data is not comparable.
        lowest = self._best["eval_loss"] if self._best and self._best["data"] == checksum else math.inf
        if loss < lowest:
            self._best = {"step": self._step, "eval_loss": loss, "data": checksum}
        return bool(loss < lowest)

    def _epochs_after(self, step: int) -> float:
        return self.start.position_after(step) / len(self.data.corpus)

    def _end_on_skipped_steps(self) -> None:
        """Raises FullpipeError if the run diverged, or stopped early on steps that were not finite.

        Skipped steps change no weight, so either their batches were bad or the update before them was. Replaying the
        last finite step's batch tells which. Weights that still do well on it are saved like any others.
        """
        last, loss = self._last_finite.step, self._last_finite.loss
        cause = f"no step after step {last} had a finite loss and gradient, so the run was stopped at step {self._step}"
        replayed = self._replay_last_finite_step() if last else None
        if replayed and not replayed.skipped and (loss is None or replayed.loss <= loss + max(1, abs(loss))):
            if self._skipped_in_a_row < _MAX_SKIPPED or self._step == self.start.steps:
                return
            self._save_last()
            problem = (
                f"{cause}. The weights of step {last} are sound, and are kept in {self._folder.checkpoints}: "
                f"`fullpipe export {shlex.quote(str(self._folder.path))}` writes them, and --resume goes on after "
                "those batches, perhaps with a lower --lr."
            )
        else:
            if last and self._saver.unconfirmed is None:
                self._save()  # it is renamed below, as the user may still have a use for it
            self._saver.wait()
            problem = None
        with self.mesh.sync_errors():
            if self._is_rank0:
                raise FullpipeError(problem or f"{cause} and no model was saved; {self._roll_back_and_advise()}.")

    def _roll_back_and_advise(self) -> str:
        """Sets a diverged checkpoint aside, and returns advice on how to continue."""
        good, diverged = self._saver.roll_back()
        note = f". The weights that diverged are in {diverged}" if diverged else ""
        if good is not None:
            return f"the last good checkpoint is {good}; add --resume and a lower --lr{note}"
        if not self._last_finite.step:
            return f"check {self.options.model}, or try --dtype fp32"
        return f"start again with --force and a lower --lr, or with clipping by --max-grad-norm{note}"

    def _batches(self, positions: range) -> Iterator[list[Microbatch]]:
        if self._preferences:
            return self._preferences.batches(positions)
        return self._builder.steps(self.data.corpus, self.options.batch_size, self.options.seed, positions)

    def _replay_last_finite_step(self) -> StepRecord:
        """Runs the batch of the last finite step on the current weights, without changing them."""
        step, first, stop, _ = self._last_finite
        with progress(f"running the batch of step {step} again"):
            (batch,) = self._batches(range(first, stop))
            return self.pipe.dry_run(batch, **self._objective)

    def _begin(self, evaluation: dict[str, float] | None = None) -> None:
        """Makes the first writes to the run's folder. `evaluation` has the metrics from before the first step."""
        self.recorder.begin(self.data.identity, self._best)
        with self.mesh.sync_errors(), self._folder.writing():
            if self._is_rank0 and self._preferences:
                self._preferences.store_reference(self._folder.reference)
            if evaluation:
                self.recorder.log({"step": 0, "epoch": 0.0, **evaluation})

    def _step_metrics(self, record: StepRecord) -> dict[str, Any]:
        speed = record.tokens_per_second
        # `flops_per_token` allows for the usual share of tokens that are not computed, and this step has its own.
        computed = 1 - record.shared_tokens / max(1, record.real_tokens)
        computed /= 1 - self.pipe.pipeline_config.data.prefix_share
        mfu = speed * computed * self.pipe.flops_per_token / self.peak_flops
        values = {name: value for name, value in asdict(record).items() if name != "metrics" and value is not None}
        derived = {"epoch": self._epochs_after(record.step), "tokens_per_second": speed, "mfu": mfu}
        return values | record.metrics | derived

    def _evaluate(self) -> dict[str, float]:
        held_out = self.data.held_out
        assert held_out is not None
        with progress("evaluating"):
            means = self._mean_metrics(held_out, len(held_out))
        metrics = {f"eval_{name}": value for name, value in means.items()}
        self.console.print(describe_evaluation(metrics))
        return metrics

    def _compile_evaluation(self) -> None:
        """Evaluates one batch on a GPU and drops the result, so that no later step waits for the compiler."""
        held_out = self.data.held_out
        if held_out is not None and self.pipe.device.type == "cuda" and self.pipe.pipeline_config.model.compile:
            with progress("compiling the evaluation"):
                self._mean_metrics(held_out, min(len(held_out), self.options.batch_size))

    def _mean_metrics(self, corpus: Corpus, count: int) -> dict[str, float]:
        """Returns the loss and metrics of the first `count` sequences of `corpus`."""
        if self._preferences:
            return self._preferences.evaluate(corpus, count)
        return self.pipe.evaluate(self._builder.steps(corpus, self.options.batch_size, None, range(count)))

    def _counters(self) -> dict[str, Any]:
        """Returns the run's progress, as checkpoints and run.json store it."""
        start = self.start
        counters = {"step": self._step, "position": start.position_after(self._step), "skipped": self._skipped}
        return counters | ({"schedule_batch": start.schedule_batch} if start.schedule_batch else {})

    def _save(self) -> None:
        """Starts a checkpoint of the current step, unless one exists."""
        if self._step in (self._saver.step, self.start.step):
            return
        with self.mesh.sync_errors():
            self.recorder.sync()
            if self._is_rank0 and not self._saver.step:
                self._folder.save_tokenizer(self.data.tokenizer, self._folder.tokenizer)
        facts = {"identity": self.data.identity, "save_dtype": self.options.save_dtype, "best": self._best}
        self._saver.start(self._step, self._counters() | facts | {"last_finite": self._last_finite._asdict()})

    def _save_last(self) -> None:
        """Saves the final checkpoint and waits for it. The step before it, or its replay, counts as confirming it."""
        is_new = self._step not in (self._saver.step, self.start.step)
        with named_phase("saving a checkpoint"), progress("saving a checkpoint", announce=is_new):
            self._save()
            self._saver.confirm()
            self._saver.wait()

    def _stop_early(self) -> int:
        """Saves a checkpoint and the report after a stop signal, and returns the signal's number."""
        number = next(filter(None, self.mesh.all_gather_object(signals.stop_signal())), signal.SIGTERM)
        self._save_last()
        if self._step > self.start.step:
            self.recorder.report(self._step, *self._collect_timelines())
        how = "with --resume in place of --force" if self.options.force else "with --resume"
        self.console.print(f"stopped after step {self._step} of {self.start.steps}; to go on, run the command {how}")
        self.mesh.all_gather_object(None)  # torchrun ends all ranks as soon as one exits with a signal's code
        return int(number)

    def _finish(self) -> None:
        """Writes the last checkpoint, the model and the report, and marks the run as finished."""
        options, folder = self.options, self._folder
        if options.save_every or self._saver.step or self.start.checkpoint:  # the newest must not be a stale one
            self._save_last()
        with self.recorder.adding_card(self.data.adapter):
            self._save_model()
        if self._skipped:
            skipped = f"{self._skipped} of {self._step} steps"
            self.console.print(f"{skipped} were not finite and were skipped; a lower --lr may help")
        saved = "adapter" if self.data.adapter else "model"
        self.console.print(f"saved the {saved} to {folder.model} and the metrics to {folder.metrics}")
        if self._best:
            self.console.print(
                f"the held-out loss was lowest at step {self._best['step']}, at {self._best['eval_loss']:.4f}; "
                f"`fullpipe export {shlex.quote(str(folder.path))} --best --out FOLDER` writes that {saved}"
            )
        if self._step == self.start.step:  # the report needs a measured step
            self._replay_last_finite_step()
        self.recorder.report(self._step, *self._collect_timelines())
        with self.mesh.sync_errors():
            if self._is_rank0:
                folder.record_finished(self.data.identity, self._counters())

    def _save_model(self) -> None:
        options, folder = self.options, self._folder
        dtype = {**DTYPES, "fp16": torch.float16}.get(options.save_dtype or "")
        overwrite = options.resume or options.force
        try:
            saving = progress(f"saving the {'adapter' if self.data.adapter else 'model'}", announce=True)
            with saving, warnings.catch_warnings(record=True) as caught:
                self.pipe.save_pretrained(folder.model, overwrite, dtype=dtype, fallback_checkpoint=False)
        except FullpipeError as error:
            self._save_last()
            raise FullpipeError(f"{error} The run is kept in {folder.checkpoints}; add --resume.") from None
        for warning in caught:
            self.console.print(f"warning: {warning.message}")
        with self.mesh.sync_errors():
            if self._is_rank0 and (options.chat_template or not any(folder.model.glob("tokenizer*"))):
                folder.save_tokenizer(self.data.tokenizer, folder.model)
                finalize_tokenizer(folder.model, self.pipe.module, options.trust_remote_code)

    def _collect_timelines(self) -> tuple[Timeline, Timeline, Costs]:
        """Returns the last training step's measured and predicted timelines, and the predicted costs. Collective."""
        return self._timelines or (self.pipe.timeline(), *self.pipe.predicted())
