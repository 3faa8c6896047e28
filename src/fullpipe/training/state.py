"""Where a launch of a run starts and ends, in steps and in sequences."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from fullpipe.checkpoint.folder import MANIFEST, find_newest_valid, invalid_reason, read_extra, step_path
from fullpipe.errors import FullpipeError
from fullpipe.training.identity import check_same_run
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.folder import RunFolder


class FiniteStep(NamedTuple):
    """A step that was not skipped, with the data positions of its batch, and its loss if that is known."""

    step: int = 0
    start: int = 0
    stop: int = 0
    loss: float | None = None


@dataclass(frozen=True)
class TrainState:
    """A run's progress at the start of a launch, and where the run ends.

    A position counts sequences over all replicas and epochs, so the layout and the batch size may change.
    """

    batch_size: int
    end_position: int
    step: int = 0
    position: int = 0
    skipped: int = 0
    checkpoint: Path | None = None
    finished: bool = False
    best: dict[str, Any] | None = None  # under --keep-best: its step, its held-out loss, and that data's checksum
    # In a run whose length is given in epochs, the learning rate's schedule counts steps of this size: the run's first.
    schedule_batch: int | None = None
    last_finite: FiniteStep = FiniteStep()  # noqa: RUF009

    @property
    def steps(self) -> int:
        """The number of the run's last step."""
        return self.step + math.ceil((self.end_position - self.position) / self.batch_size)

    def position_after(self, step: int) -> int:
        """Returns how many sequences the run has consumed once `step` is done."""
        return min(self.end_position, self.position + (step - self.step) * self.batch_size)

    def lr_schedule_position(self, step: int) -> tuple[int, float]:
        """Returns the length of the learning-rate schedule and the place in it after `step`, for any batch size."""
        if self.schedule_batch is None:
            return self.steps, step
        length = math.ceil(self.end_position / self.schedule_batch)
        return length, max(0, self.position_after(step)) / self.schedule_batch


def find_train_state(
    options: TrainOptions, folder: RunFolder, identity: dict[str, Any], sequences: int
) -> tuple[TrainState, list[str]]:
    """Returns the state to start from, and lines to print about the checkpoints that were used or skipped."""
    if not options.resume:
        return _state_from(options, sequences, {}), []
    if record := folder.state():
        check_same_run(record["identity"], identity, folder.path)
    finished = record.get("finished") if folder.has_model() else None
    final = replace(_state_from(options, sequences, finished), finished=True) if finished else None
    if final and final.steps == final.step:
        return final, []
    checkpoint, notes = find_newest_valid(folder.checkpoints)
    if checkpoint is None:
        _check_none_was_lost(folder, record, bool(finished))
        if finished:
            raise FullpipeError(
                f"{folder.path} finished at step {finished['step']} and has no whole checkpoint to go on from; "
                f"train --model {folder.model} into another --out, or replace the run with --force."
            )
        return _state_from(options, sequences, {}), [*notes, f"no whole checkpoint in {folder.path}: starting afresh"]
    extra = read_extra(checkpoint)
    if not isinstance(extra, dict) or not {"identity", "step", "position"} <= extra.keys():
        raise FullpipeError(f"{checkpoint} was not written by `fullpipe train`; open it with load_checkpoint().")
    check_same_run(extra["identity"], identity, folder.path)
    state = replace(_state_from(options, sequences, extra), checkpoint=checkpoint)
    return state, [*notes, f"resuming from {checkpoint}"]


def _check_none_was_lost(folder: RunFolder, record: dict[str, Any], has_model: bool) -> None:
    """Raises FullpipeError if the run once completed a checkpoint. After an unfinished first save it may restart."""
    found = sorted(folder.checkpoints.glob("step-[0-9]*"))
    recorded = None if has_model else record.get("checkpoint")
    if recorded or len(found) > 1 or any(record.get("finished") or (path / MANIFEST).exists() for path in found):
        newest = found[-1] if found else step_path(folder.checkpoints, recorded or 0)
        reason = invalid_reason(newest) if (newest / MANIFEST).exists() else f"{MANIFEST} is missing"
        raise FullpipeError(
            f"cannot resume {folder.path}, since none of its checkpoints is whole: in {newest}, {reason}. Nothing was "
            "changed; restore that file, or start again with --force in place of --resume."
        )


def _state_from(options: TrainOptions, sequences: int, counters: dict[str, Any]) -> TrainState:
    step, position = counters.get("step", 0), counters.get("position", 0)
    end = options.end_position(sequences, step, position)
    if end < position:
        asked = f"--steps {options.steps}" if options.steps else f"--epochs {options.epochs or 1:g}"
        raise FullpipeError(
            f"{options.out} is at step {step}, after {position / sequences:.2f} passes, which is beyond {asked}; "
            f"use --steps {step} or more."
        )
    size = options.batch_size
    first_size = counters.get("schedule_batch") or (
        size if step == math.ceil(position / size) else math.ceil(position / step)
    )
    last_finite = FiniteStep(**counters.get("last_finite", {"step": step, "stop": position}))
    if last_finite.stop - last_finite.start > size:  # only its end fits a step, and that has another loss
        last_finite = last_finite._replace(start=last_finite.stop - size, loss=None)
    stored = {name: counters[name] for name in ("step", "position", "skipped", "best") if name in counters}
    schedule_batch = None if options.steps else first_size
    return TrainState(size, end, **stored, schedule_batch=schedule_batch, last_finite=last_finite)
