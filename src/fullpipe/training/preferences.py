"""Training on preferences: their batches, the reference's log-probabilities, and evaluation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fullpipe.checkpoint.folder import write_file
from fullpipe.data.corpus import Corpus
from fullpipe.data.examples import split_example
from fullpipe.distributed.mesh import Mesh
from fullpipe.formatting import pluralize
from fullpipe.pipeline import Pipeline
from fullpipe.progress import progress, progress_on
from fullpipe.training.data.inputs import TrainingData
from fullpipe.training.data.microbatches import Microbatch, MicrobatchBuilder, step_indices
from fullpipe.training.objectives import objective_arguments
from fullpipe.training.options import TrainOptions

VERSION = "1"  # of the file of reference log-probabilities


class PreferenceTraining:
    """All ranks make the same calls. Positions and the batch size count examples: pairs, or under KTO rows."""

    def __init__(self, options: TrainOptions, pipe: Pipeline, mesh: Mesh, inputs: TrainingData) -> None:
        self._options, self._pipe, self._mesh, self._inputs = options, pipe, mesh, inputs
        self._steps = MicrobatchBuilder(pipe, inputs.isolation)
        self._kind, pairs = options.objective, options.objective != "kto"
        self._arguments = objective_arguments(options.objective, options.beta)
        waits = {} if pairs else {"post_validation": False}  # that would read ahead
        self.fit_arguments: dict[str, Any] = self._arguments | waits
        self._own = (0, 1) if pairs else (0,)  # the sides that are trained on
        corpora = filter(None, (inputs.corpus, inputs.held_out))
        # By the data's checksum: for each example, its two rows' sums. NaN is not yet known.
        self._known = {_key(one): np.full((len(one), 2), np.nan, np.float32) for one in corpora}
        pipe._local_model.model.eval()  # dropout would set the model apart from its reference before any step

    def compute_reference(self, positions: range, stored: Path | None, console: Console) -> None:
        """Call it while the pipeline has the run's first weights. Only what is not `stored` is computed."""
        if self._kind == "reward":
            return
        with self._mesh.sync_errors():
            found = _read(stored) if stored and self._mesh.rank == 0 else {}
        found = self._mesh.all_gather_object(found)[0]
        self._known |= {
            key: found[key] for key, own in self._known.items() if np.shape(found.get(key, ())) == own.shape
        }
        corpus, held_out, size = self._inputs.corpus, self._inputs.held_out, self._options.batch_size
        used = corpus.indices_in(positions, self._options.seed)
        for one, wanted in ((corpus, used), *([(held_out, range(len(held_out)))] if held_out else ())):
            known = self._known[_key(one)]
            missing = sorted((n for n in wanted if np.isnan(known[n, 0])), key=lambda n: (-len(one[n]), n))
            if not missing:
                continue
            title = f"computing the reference's log-probabilities of {pluralize(len(missing), 'example')}"
            tokens = np.cumsum([len(one[number]) for number in missing])  # the time left follows these
            with progress_on(console), progress(title, int(tokens[-1]), announce=True) as reached:
                for first in range(0, len(missing), size):
                    numbers = missing[first : first + size]
                    known[numbers] = self._sums(one, numbers, (0, 1))
                    reached(int(tokens[first + len(numbers) - 1]))

    def store_reference(self, path: Path) -> None:
        if self._kind != "reward":
            write_file(draft := path.with_name(f".{path.name}.new"), [save(self._known, {"version": VERSION})])
            draft.replace(path)

    def batches(self, start: int, stop: int) -> Iterator[list[Microbatch]]:
        """Under KTO each runs the model, so it must be asked for just before its step."""
        corpus, size, seed = self._inputs.corpus, self._options.batch_size, self._options.seed
        return (self._batch(corpus, numbers) for numbers in step_indices(corpus, size, seed, start, stop))

    def evaluate(self, corpus: Corpus) -> dict[str, float]:
        """Means over the examples."""
        totals, size = Counter[str](), self._options.batch_size
        with progress("evaluating", len(corpus)) as reached:
            for numbers in step_indices(corpus, size, None, 0, len(corpus)):
                loss = float(self._pipe.eval_step(self._batch(corpus, numbers), **self._arguments))
                for name, value in {"loss": loss, **self._pipe.metrics}.items():
                    totals[f"eval_{name}"] += value * len(numbers) / len(corpus)  # type: ignore[assignment]
                reached(numbers[-1] + 1)
        return dict(totals)

    def _batch(self, corpus: Corpus, numbers: Sequence[int]) -> list[Microbatch]:
        known, shared = self._known[_key(corpus)], {"share": torch.tensor(1 / len(numbers))}
        if self._kind == "kto":
            kl = (self._sums(corpus, numbers, (1,))[:, 0] - known[numbers, 1]).mean()
            shared["kl"] = torch.tensor(max(0.0, float(kl)))
        batch = []
        for hand in self._steps.microbatch_indices(corpus, numbers):
            columns = {"reference": torch.from_numpy(known[hand][:, self._own].ravel())}
            if self._kind == "kto":
                columns["label"] = torch.tensor([split_example(corpus[number])[1] for number in hand])
            batch.append(self._steps.collate_preferences(corpus, hand, self._own) | shared | columns)
        return batch

    def _sums(self, corpus: Corpus, numbers: Sequence[int], sides: tuple[int, ...]) -> Any:
        """[examples, sides]: each row's log-probability under the weights as they are, from all replicas."""
        hands = self._steps.microbatch_indices(corpus, numbers)
        found = self._pipe.log_probs([self._steps.collate_preferences(corpus, hand, sides) for hand in hands])
        sums = (row for values in found for row in values.sum(1).view(-1, len(sides)).tolist())
        own = dict(zip((number for hand in hands for number in hand), sums, strict=True))
        known = {number: row for theirs in self._mesh.all_gather_object(own) for number, row in theirs.items()}
        return np.array([known[number] for number in numbers], np.float32)


def _key(corpus: Corpus) -> str:
    return str(corpus.fingerprint["token checksum"])


def _read(path: Path) -> dict[str, Any]:
    """One that is lost, damaged or of another version is computed again."""
    try:
        with safe_open(path, "np") as file:
            current = (file.metadata() or {}).get("version") == VERSION
            return {key: file.get_tensor(key).copy() for key in file.keys() if current}  # noqa: SIM118
    except (OSError, SafetensorError):
        return {}
