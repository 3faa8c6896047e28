"""The output folder of a training run, and its run.json."""

import json
import math
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from fullpipe.checkpoint.folder import MANIFEST, write_file
from fullpipe.data.cache import file_sha256
from fullpipe.declaring import flag
from fullpipe.errors import FullpipeError
from fullpipe.text import expand_user
from fullpipe.training.options import TrainOptions, migrate_tensorboard_option
from fullpipe.training.output.lock import locked

VERSION = 1  # of the folder, in run.json
_CARD = "README.md"
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*.jinja")
_TOKENIZER = ("tokenizer*.json", "*tokens*.json", "vocab.*", "merges.txt", "*.model", *_TEMPLATES)
_MODEL = ("config.json", "generation_config.json", "adapter_config.json", "model.safetensors.index.json", ".incomplete")
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "adapter_model.safetensors")
# All that a run writes. Checkpoints go first, so that a run that is half removed cannot be resumed.
_RUN_FILES = (
    f"checkpoints/step-[0-9]*/{MANIFEST}",
    "checkpoints/step-[0-9]*/fullpipe-*",
    *(f"model/{name}" for name in (*_MODEL, *_WEIGHTS, *_TOKENIZER)),
    *(f"tokenizer/{name}" for name in _TOKENIZER),
    "tensorboard/events.out.tfevents.*",
    "reference.safetensors",
    "metrics.jsonl",
    "report.html",
    "run.json",
)


class RunFolder:
    """The paths in a run's --out folder, and the reading and writing of its files.

    Nothing is changed before `begin`, so a job that fails to start neither harms a run nor blocks the next.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.reference = path / "reference.safetensors"
        self.model = path / "model"
        self.report = path / "report.html"
        self.checkpoints = path / "checkpoints"
        self.tokenizer = path / "tokenizer"
        self._state_file = path / "run.json"

    @contextmanager
    def claim(self, options: TrainOptions) -> Iterator[None]:
        """Locks the folder for this job. Raises FullpipeError if the job would overwrite another run or its inputs."""
        with ExitStack() as stack:
            with self.writing():
                if not (file := self.nearest_existing_path()).is_dir():
                    problem = f"--out {self.path} cannot be a folder, because {file} is a file"
                    raise FullpipeError(f"{problem}; choose another.")
                stack.enter_context(locked(self.path))
                self._check_inputs(options)
                if not options.force:
                    self._check_free(options.resume)
            yield

    def nearest_existing_path(self) -> Path:
        return next(path for path in (self.path, *self.path.absolute().parents) if path.exists())

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turns an OSError within this context into a FullpipeError that names the file."""
        try:
            yield
        except OSError as error:
            raise FullpipeError(
                f"cannot write to {error.filename or self.path}: {error.strerror or error}; "
                "mend that and add --resume, or choose another --out."
            ) from None

    def state(self) -> dict[str, Any]:
        """Returns the contents of run.json, or an empty dict if it is missing or damaged."""
        try:
            state = json.loads(self._state_file.read_bytes())
        except (OSError, ValueError):
            return {}
        if not isinstance(state, dict) or "identity" not in state:
            return {}
        version = state.get("version")
        if isinstance(version, int) and version > VERSION:
            raise FullpipeError(
                f"{self._state_file} has version {version}, but this fullpipe reads up to {VERSION}; "
                "upgrade fullpipe, or choose another --out."
            )
        for launch in state.get("launches", ()):
            _migrate_launch(launch)
        return state if isinstance(state["identity"], dict) else {}

    def commits(self, options: TrainOptions) -> dict[str, str]:
        """Returns the hub commits of the run to resume. A given --revision is left out, so that it is looked up."""
        commits = _recorded_commits(self.state().get("identity", {})) if options.resume else {}
        return {name: commit for name, commit in commits.items() if options.revision is None or name != options.model}

    def has_model(self) -> bool:
        return any(any(self.model.glob(pattern)) for pattern in _WEIGHTS)

    def record_checkpoint(self, step: int | None, best: dict[str, Any] | None = None) -> None:
        """Records that a save has finished, so that losing its files cannot pass for never having saved."""
        self._write_state({**self.state(), "checkpoint": step, "best": best})

    def record_launch(self, launch: dict[str, Any], trackers: dict[str, str], best: dict[str, Any] | None) -> None:
        """Adds a launch and its trackers' run ids to run.json, and drops launches whose steps were all discarded."""
        state, step = self.state(), launch["step"]
        earlier = [other for other in state.get("launches", []) if other["step"] < step]
        known = state.get("trackers", {}) if step else {}
        self._write_state({**state, "best": best, "trackers": known | trackers, "launches": [*earlier, launch]})

    def clear_card(self) -> bool:
        """Removes a model card that a run wrote into model/. Returns False if the user's own README.md is there."""
        state = self.state()
        with self.writing():
            self._remove_with_empty_parents(self._unmodified_files({_CARD: self._side_files().get(_CARD, "")}))
            if (self.model / _CARD).exists():
                return False
        self._write_state({**state, "side_files": self._side_files() | self._expected_side_files(state["identity"])})
        return True

    def write_card(self, text: str) -> None:
        """Writes model/README.md, and records its digest so that it is later known as the run's file."""
        draft = self.path / f".{_CARD}.new"
        with self.writing():
            write_file(draft, [text.encode(errors="replace")])
            known = file_sha256(draft)
            (self.model / _CARD).unlink(missing_ok=True)
            self._write_state({**self.state(), "side_files": self._side_files() | {_CARD: known}})
            shutil.move(draft, self.model / _CARD)

    def begin(self, identity: dict[str, Any], replace: bool) -> None:
        """Records the run as unfinished. With `replace`, first removes all files of the previous run."""
        with self.writing():
            side_files = self._side_files()
            if replace:
                old_files = [*self._run_files(), *self._unmodified_files(side_files)]
                old_files.sort(key=lambda path: path == self._state_file)  # it goes last, as it lists the side files
                self._remove_with_empty_parents(old_files)
                side_files = {}
            self._record_run(identity, None, side_files | self._expected_side_files(identity))
            self.report.unlink(missing_ok=True)

    def record_finished(self, identity: dict[str, Any], counters: dict[str, int]) -> None:
        self._record_run(identity, counters, self._side_files())

    def _record_run(self, identity: dict[str, Any], finished: object, side_files: dict[str, str]) -> None:
        state = {"version": VERSION, "finished": finished, "identity": identity, "side_files": side_files}
        with suppress(FullpipeError):
            state = {"checkpoint": None, **self.state(), **state}
        self._write_state(state)

    def _write_state(self, state: dict[str, Any]) -> None:
        with self.writing():
            write_atomically(self._state_file, json.dumps(state, indent=2).encode())

    def save_tokenizer(self, tokenizer: Any, target: Path) -> None:
        """Saves a tokenizer into `target`, replacing each file atomically and removing older chat templates."""
        draft = self.path / ".tokenizer.new"
        shutil.rmtree(draft, ignore_errors=True)
        with self.writing():
            try:
                tokenizer.save_pretrained(draft)
            except Exception as error:  # the tokenizers library reports a full disk as a plain Exception
                raise OSError(None, str(error), str(target)) from error
            templates = [path for pattern in _TEMPLATES for path in target.glob(pattern)]
            stale = [path for path in templates if not (draft / path.relative_to(target)).exists()]
            self._remove_with_empty_parents(stale)
            for file in [path for path in draft.rglob("*") if path.is_file()]:
                destination = target / file.relative_to(draft)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, destination)
            shutil.rmtree(draft)

    def write_report(self, page: str) -> bool:
        """Writes report.html. Returns False instead if a file of that name has appeared during the run."""
        with self.writing(), suppress(FileExistsError):
            with self.report.open("x", encoding="utf-8", errors="replace") as file:
                file.write(page)
            return True
        return False

    def read_metrics(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Yields the values of each complete line of metrics.jsonl, with the file offset of its end."""
        with self.metrics.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    values = json.loads(line)
                    if line.endswith(b"\n") and isinstance(values, dict) and isinstance(values.get("step"), int):
                        yield values, file.tell()

    def truncate_metrics(self, step: int) -> dict[str, Any]:
        """Drops the lines after `step`, as those steps run again. Returns the last line that stays."""
        with self.writing():
            self.metrics.touch()
            kept = ((end, values) for values, end in self.read_metrics() if step and values["step"] <= step)
            end, last = max(kept, default=(0, dict[str, Any]()))
            os.truncate(self.metrics, end)
        return last

    def append_metrics(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Appends one line and returns it. NaN and infinity become null, since JSON has neither."""
        line = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
        with self.writing(), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        return line

    def _side_files(self) -> dict[str, str]:
        """Returns the recorded digest of each file that the run copies from its source into model/."""
        with suppress(FullpipeError):
            return dict(self.state().get("side_files") or {})
        return {}

    def _expected_side_files(self, identity: dict[str, Any]) -> dict[str, str]:
        """Returns the digests of the source's files that saving the model will copy into model/.

        They are recorded before the copy, so that a kill leaves none unrecorded. A file that exists already is the
        user's.
        """
        from fullpipe.checkpoint.pretrained.side_files import fetch_side_files  # the launcher does without torch
        from fullpipe.models.loading.files import PinnedSource

        paths: dict[str, Path] = {}
        with suppress(FullpipeError, KeyError):
            source = identity["names"]["model"]
            paths, _ = fetch_side_files(PinnedSource(source, _recorded_commits(identity).get(source)), self.model)
        return {name: file_sha256(path) for name, path in paths.items() if not (self.model / name).exists()}

    def _unmodified_files(self, digests: dict[str, str]) -> list[Path]:
        files = {path.relative_to(self.model).as_posix(): path for path in self.model.rglob("*") if path.is_file()}
        return [path for name, path in files.items() if name in digests and file_sha256(path) == digests[name]]

    def _remove_with_empty_parents(self, paths: list[Path]) -> None:
        for path in dict.fromkeys(paths):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            with suppress(OSError, ValueError):  # a folder stays while anything else is in it
                for folder in path.relative_to(self.path).parents[:-1]:
                    (self.path / folder).rmdir()

    def _run_files(self) -> list[Path]:
        return [path for pattern in _RUN_FILES for path in sorted(self.path.glob(pattern))]

    def _check_free(self, resume: bool) -> None:
        """Raises FullpipeError if starting would overwrite files, other than those of the run to resume."""
        has_run = self.state() or any(self.checkpoints.glob("step-[0-9]*"))
        if resume and has_run:
            return
        found = [path for path in self._run_files() if not (resume and path == self.metrics)]
        if has_run or self.metrics in found:
            raise FullpipeError(
                f"{self.path} already holds a run; add --resume to go on with it or --force to replace it, "
                "or choose another --out."
            )
        if self.model.is_dir():  # saving would also replace weights in formats that a run does not write
            found += self.model.glob("*.bin")
        if found:
            raise FullpipeError(f"{found[0]} already exists; choose another --out, or add --force to replace it.")

    def _check_inputs(self, options: TrainOptions) -> None:
        """Raises FullpipeError if the model or data lies where the run writes, or the folder lies within the data."""
        outputs = [path.resolve() for path in (self.model, self.checkpoints, self.tokenizer, self.metrics)]
        sources = [(name, value) for name in ("data", "eval_data") for value in getattr(options, name)]
        for name, value in [("model", options.model), *sources]:
            path = expand_user(value or "")
            if value and os.path.lexists(path) and any(map(path.resolve().is_relative_to, outputs)):
                raise FullpipeError(f"{flag(name)} {value} is where this run would write; choose another --out.")
            if value and name != "model" and self.path.resolve().is_relative_to(path.resolve()):
                raise FullpipeError(
                    f"--out {self.path} is within {flag(name)} {value}, so the run's files would become data; "
                    "choose an --out outside it."
                )


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.new")
    write_file(draft, [content])
    draft.replace(path)


def as_json(values: dict[str, Any]) -> dict[str, Any]:
    """Returns `values` as they are read back from run.json, with strings for whatever JSON cannot hold."""
    return dict(json.loads(json.dumps(values, default=str), parse_constant=str))


def _migrate_launch(launch: dict[str, Any]) -> None:
    """Rewrites, in place, a launch that recorded the former --tensorboard, so that its command can be run again."""
    if "tensorboard" not in launch.get("options", ()):
        return
    launch["options"] = migrate_tensorboard_option(launch["options"])
    spelled = {"--tensorboard": ["--report-to", "tensorboard"], "--no-tensorboard": []}
    launch["command"] = shlex.join(new for word in shlex.split(launch["command"]) for new in spelled.get(word, [word]))


def _recorded_commits(identity: dict[str, Any]) -> dict[str, str]:
    """Returns the commits in a run's identity by hub name. The first release recorded none."""
    model = identity.get("model", {})
    pairs = (("weights", "commit"), ("adapter", "adapter's commit"))
    return {model[name]: model[commit] for name, commit in pairs if model.get(commit)}
