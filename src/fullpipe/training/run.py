"""A run from its first step to its last file. All ranks make the same calls."""

import math
import shlex
import signal
import warnings
from collections.abc import Generator
from dataclasses import asdict
from typing import Any

import torch
from rich.console import Console

from fullpipe.checkpoint.pretrained.tokenizer import finalize_tokenizer
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.launch import signals
from fullpipe.launch.watchdog import named_phase
from fullpipe.models.precision import DTYPES
from fullpipe.pipeline import Pipeline
from fullpipe.progress import progress as showing
from fullpipe.runtime.record import StepRecord
from fullpipe.schedule import Costs, Timeline
from fullpipe.training.data.inputs import TrainingData
from fullpipe.training.data.microbatches import MicrobatchBuilder
from fullpipe.training.evaluation import evaluate
from fullpipe.training.optimizer import apply_hyperparameters, make_optimizer
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.display import describe_evaluation, show_progress
from fullpipe.training.output.folder import RunFolder
from fullpipe.training.output.interval import SaveInterval
from fullpipe.training.output.recorder import Recorder
from fullpipe.training.output.saver import CheckpointSaver
from fullpipe.training.preferences import PreferenceTraining
from fullpipe.training.state import FiniteStep, TrainState

_MOST_SKIPPED = 5  # steps in a row


class Run:
    def __init__(
        self,
        options: TrainOptions,
        mesh: Mesh,
        pipe: Pipeline,
        inputs: TrainingData,
        progress: TrainState,
        console: Console,
        recorder: Recorder,
        peak_flops: float,
    ) -> None:
        self._options, self._mesh, self._pipe, self._inputs, self._progress = options, mesh, pipe, inputs, progress
        self._console, self._recorder, self._peak_flops = console, recorder, peak_flops
        self._folder, self._leader = RunFolder(options.out), mesh.rank == 0
        self._optimizer, self._scheduler = make_optimizer(pipe.named_parameters(), options, progress)
        self._saver = CheckpointSaver(pipe, mesh, self._scheduler, self._folder, options.keep, console, progress)
        self._steps, self._best = MicrobatchBuilder(pipe, inputs.isolation), progress.best
        self._step, self._skipped = progress.step, progress.skipped
        self._last_finite = progress.last_finite
        self._preferences = PreferenceTraining(options, pipe, mesh, inputs) if options.preferences else None
        self._timed: dict[int, tuple[Timeline, Timeline, Costs]] = {}

    def train(self) -> int | None:
        """Returns the signal that stopped the run before its end, if one did."""
        if self._preferences:  # before a checkpoint takes the place of the first weights
            end, resumed = self._progress.end_position, self._progress.checkpoint and self._folder.reference
            positions = range(self._last_finite.start, end)
            self._preferences.compute_reference(positions, resumed, self._console)
        if self._progress.checkpoint is not None:
            with named_phase("loading the checkpoint"), showing("loading the checkpoint", announce=True):
                self._pipe.load_checkpoint(self._progress.checkpoint, self._optimizer, scheduler=self._scheduler)
            apply_hyperparameters(self._scheduler, self._options)
        with signals.stoppable():
            if self._step < self._progress.steps:
                self._take_steps()
            else:  # the run was killed between its last checkpoint and its last file
                self._begin()
                self._saver.prune()
            if self._step < self._progress.steps:
                return self._stop()
            self._finish()
            return None

    def _take_steps(self) -> None:
        options, progress = self._options, self._progress
        limit = options.max_grad_norm or None
        before = self._evaluate() if options.eval_on_start and not self._step else {}
        records = self._fit(
            range(progress.position, progress.end_position),
            self._optimizer,
            max_grad_norm=limit,
            scheduler=self._scheduler,
            post_validation="auto",  # batches that do not depend on the weights may be read ahead
            stop=signals.STOP,
        )
        interval, due = SaveInterval(options.checkpoint_minutes, self._mesh, progress.step), False
        for record in show_progress(records, progress.steps, self._epoch, self._console):
            if self._step == progress.step:
                self._begin(before)
            self._step, self._skipped = record.step, self._skipped + record.skipped
            values = self._measures(record) | self._evaluation()
            self._recorder.add(values)
            due = (options.keep_best and not record.skipped and self._is_best(values)) or due
            due = due or bool(options.save_every and record.step % options.save_every == 0)
            if not record.skipped:
                start, stop = progress.position_after(record.step - 1), progress.position_after(record.step)
                self._last_finite = FiniteStep(record.step, start, stop, record.loss)
                self._saver.confirm()
            self._saver.poll()
            if self._skipped_in_a_row >= _MOST_SKIPPED:
                break
            if not record.skipped and (due or interval.is_due(record.step, self._saver.is_saving)):
                self._save()
                interval.restart(record.step)
                due = False
        records.close()
        if self._skipped_in_a_row:
            self._end_on_skipped_steps()

    @property
    def _skipped_in_a_row(self) -> int:
        """Within this launch, so that each --resume gets past as many bad batches as the first."""
        return self._step - max(self._last_finite.step, self._progress.step)

    def _is_best(self, values: dict[str, Any]) -> bool:
        """Notes it if so. A loss on other held-out data does not count."""
        held_out, loss, best = self._inputs.held_out, values.get("eval_loss", math.inf), self._best
        data = held_out and held_out.fingerprint["token checksum"]
        if is_best := loss < (best["eval_loss"] if best and best["data"] == data else math.inf):
            self._best = {"step": self._step, "eval_loss": loss, "data": data}
        return bool(is_best)

    def _epoch(self, step: int) -> float:
        return self._progress.position_after(step) / len(self._inputs.corpus)

    def _end_on_skipped_steps(self) -> None:
        """Skipped steps change no weight. So either their batches were bad, or the update before them was.

        The last finite step's batch tells which. Weights that still do well on it are saved like any others.
        """
        last, loss = self._last_finite.step, self._last_finite.loss
        cause = f"no step after step {last} had a finite loss and gradient, so the run was stopped at step {self._step}"
        replayed = self._replay_last_finite_step() if last else None
        if replayed and not replayed.skipped and (loss is None or replayed.loss <= loss + max(1, abs(loss))):
            if self._skipped_in_a_row < _MOST_SKIPPED or self._step == self._progress.steps:
                return
            self._save_last()
            problem = (
                f"{cause}. The weights of step {last} are sound, and are kept in {self._folder.checkpoints}: "
                f"`fullpipe export {shlex.quote(str(self._folder.path))}` writes them, and --resume goes on after "
                "those batches, perhaps with a lower --lr."
            )
        else:
            if last and self._saver.unconfirmed is None:
                self._save()  # to be put aside: the user may still have a use for it
            self._saver.wait()
            problem = None
        with self._mesh.sync_errors():
            if self._leader:
                raise FullpipeError(problem or f"{cause} and no model was saved; {self._way_back()}.")

    def _way_back(self) -> str:
        good, aside = self._saver.roll_back()
        spoiled = f". The weights that diverged are in {aside}" if aside else ""
        if good is not None:
            return f"the last good checkpoint is {good}; add --resume and a lower --lr{spoiled}"
        if not self._last_finite.step:
            return f"check {self._options.model}, or try --dtype fp32"
        return f"start again with --force and a lower --lr, or with clipping by --max-grad-norm{spoiled}"

    def _fit(self, positions: range, optimizer: torch.optim.Optimizer, **arguments: Any) -> Generator[StepRecord]:
        """Take steps on these positions in the data."""
        options, pipe, start, stop = self._options, self._pipe, positions.start, positions.stop
        if self._preferences:
            batches, arguments = self._preferences.batches(start, stop), arguments | self._preferences.fit_arguments
        else:
            batches = self._steps.steps(self._inputs.corpus, options.batch_size, options.seed, start, stop)
        yield from pipe.fit(batches, optimizer, **arguments)

    def _replay_last_finite_step(self) -> StepRecord:
        """Run the batch of the last finite step once more, on the weights as they are, and leave them so."""
        step, start, stop, _ = self._last_finite
        engine = self._pipe._engine
        counter = engine.step
        if engine.load:  # a step would move the routers' biases too, and no real one follows
            engine.load.bias_rate = 0.0
        with showing(f"running the batch of step {step} again"):
            (record,) = self._fit(range(start, stop), torch.optim.SGD(self._pipe.parameters(), lr=0))
        engine.step = counter
        return record

    def _begin(self, evaluation: dict[str, float] | None = None) -> None:
        """`evaluation` is that from before the first step."""
        self._recorder.begin(self._inputs.identity, self._best)
        with self._mesh.sync_errors(), self._folder.writing():
            if self._leader and self._preferences:
                self._preferences.store_reference(self._folder.reference)
            if evaluation:
                self._recorder.add({"step": 0, "epoch": 0.0, **evaluation})

    def _measures(self, record: StepRecord) -> dict[str, Any]:
        mfu = record.tokens_per_second * self._pipe.flops_per_token / self._peak_flops
        values = {name: value for name, value in asdict(record).items() if name != "metrics" and value is not None}
        return (
            values
            | record.metrics
            | {"epoch": self._epoch(record.step), "tokens_per_second": record.tokens_per_second, "mfu": mfu}
        )

    def _evaluation(self) -> dict[str, float]:
        """After a step, if one is due."""
        every, is_last = self._options.eval_every, self._step == self._progress.steps
        if self._inputs.held_out is None or not (is_last or (every and self._step % every == 0)):
            return {}
        self._timelines()  # before the evaluation takes the place of the last step
        return self._evaluate()

    def _evaluate(self) -> dict[str, float]:
        held_out = self._inputs.held_out
        assert held_out is not None
        with showing("evaluating"):
            if self._preferences:
                found = self._preferences.evaluate(held_out)
            else:
                found = evaluate(self._steps, self._mesh, held_out, self._options.batch_size)
        self._console.print(describe_evaluation(found))
        return found

    def _done(self) -> dict[str, Any]:
        progress = self._progress
        done = {"step": self._step, "position": progress.position_after(self._step), "skipped": self._skipped}
        return done | ({"schedule_batch": progress.schedule_batch} if progress.schedule_batch else {})

    def _save(self) -> None:
        if self._step in (self._saver.step, self._progress.step):
            return
        with self._mesh.sync_errors():
            self._recorder.sync()
            if self._leader and self._saver.step is None:
                self._folder.save_tokenizer(self._inputs.tokenizer, self._folder.tokenizer)
        facts = {"identity": self._inputs.identity, "save_dtype": self._options.save_dtype, "best": self._best}
        self._saver.start(self._step, self._done() | facts | {"last_finite": self._last_finite._asdict()})

    def _save_last(self) -> None:
        """No step will follow to vouch for this checkpoint, so the step before it, or its replay, has to."""
        is_new = self._step not in (self._saver.step, self._progress.step)
        with named_phase("saving a checkpoint"), showing("saving a checkpoint", announce=is_new):
            self._save()
            self._saver.confirm()
            self._saver.wait()

    def _stop(self) -> int:
        number = next(filter(None, self._mesh.all_gather_object(signals.stop_signal())), signal.SIGTERM)
        self._save_last()
        if self._step > self._progress.step:
            self._report()
        how = "with --resume in place of --force" if self._options.force else "with --resume"
        self._console.print(
            f"stopped after step {self._step} of {self._progress.steps}; to go on, run the command {how}"
        )
        self._mesh.all_gather_object(None)  # torchrun ends all ranks as soon as one exits with a signal's code
        return int(number)

    def _finish(self) -> None:
        options, folder = self._options, self._folder
        if options.save_every or self._saver.step or self._progress.checkpoint:  # the newest must not be a stale one
            self._save_last()
        with self._recorder.adding_card(self._inputs.adapter):
            self._save_model()
        if self._skipped:
            self._console.print(
                f"{self._skipped} of {self._step} steps were not finite and were skipped; a lower --lr may help"
            )
        saved = "adapter" if self._inputs.adapter else "model"
        self._console.print(f"saved the {saved} to {folder.model} and the metrics to {folder.metrics}")
        if self._best:
            self._console.print(
                f"the held-out loss was lowest at step {self._best['step']}, at {self._best['eval_loss']:.4f}; "
                f"`fullpipe export {shlex.quote(str(folder.path))} --best --out FOLDER` writes that {saved}"
            )
        if self._step == self._progress.step:  # the report needs a measured step
            self._replay_last_finite_step()
        self._report()
        with self._mesh.sync_errors():
            if self._leader:
                folder.record_identity(self._inputs.identity, finished=self._done())

    def _save_model(self) -> None:
        options, folder = self._options, self._folder
        dtype = {**DTYPES, "fp16": torch.float16}.get(options.save_dtype or "")
        try:
            saving = showing(f"saving the {'adapter' if self._inputs.adapter else 'model'}", announce=True)
            with named_phase("saving the model"), saving, warnings.catch_warnings(record=True) as unkept:
                self._pipe.save_pretrained(
                    folder.model, options.resume or options.force, dtype=dtype, fallback_checkpoint=False
                )
        except FullpipeError as error:
            self._save_last()
            raise FullpipeError(f"{error} The run is kept in {folder.checkpoints}; add --resume.") from None
        for warning in unkept:
            self._console.print(f"warning: {warning.message}")
        with self._mesh.sync_errors():
            if self._leader and (options.chat_template or not any(folder.model.glob("tokenizer*"))):
                folder.save_tokenizer(self._inputs.tokenizer, folder.model)
                finalize_tokenizer(folder.model, self._pipe._local_model.model, options.trust_remote_code)

    def _timelines(self) -> tuple[Timeline, Timeline, Costs]:
        """The last step as measured and as predicted. All ranks take part."""
        if self._step not in self._timed:
            self._timed = {self._step: (self._pipe.timeline(), *self._pipe.predicted())}
        return self._timed[self._step]

    def _report(self) -> None:
        self._recorder.report(self._step, *self._timelines())
