"""Training on preference data: its batches, the reference model's log-probabilities, and evaluation."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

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
from fullpipe.training.output.folder import write_atomically

VERSION = "1"  # of the file of reference log-probabilities


class PreferenceTraining:
    """The batches and the evaluation of a dpo, kto or reward run. All ranks make the same calls.

    Positions and the batch size count examples: pairs, or under KTO single rows.
    """

    def __init__(self, options: TrainOptions, pipe: Pipeline, mesh: Mesh, data: TrainingData) -> None:
        self._options, self._data = options, data
        self._pipe, self._mesh = pipe, mesh
        self._builder = MicrobatchBuilder(pipe, data.isolation, options.objective)
        self._kind = options.objective
        self.objective = objective_arguments(options.objective, options.beta)
        self._trained_sides = (0,) if self._kind == "kto" else (0, 1)
        # By corpus: the reference model's log-probability of each example's two rows. NaN is not computed yet.
        corpora = filter(None, (data.corpus, data.held_out))
        self._reference = {_corpus_key(corpus): np.full((len(corpus), 2), np.nan, np.float32) for corpus in corpora}
        pipe.module.eval()  # dropout would make the model differ from its reference before any step

    def compute_reference(self, positions: range, stored: Path | None, console: Console) -> None:
        """Computes the reference log-probabilities that the file `stored` lacks, for `positions` and the held-out data.

        The pipeline must still have the run's initial weights.
        """
        if self._kind == "reward":
            return
        with self._mesh.sync_errors():
            loaded = _read_reference(stored) if stored and self._mesh.rank == 0 else {}
        for key, values in self._mesh.all_gather_object(loaded)[0].items():
            if key in self._reference and values.shape == self._reference[key].shape:
                self._reference[key] = values
        corpus, held_out = self._data.corpus, self._data.held_out
        with progress_on(console):
            self._fill_reference(
                corpus, corpus.indices_in(positions, self._options.seed), self._options.seed, positions.stop
            )
            if held_out:
                self._fill_reference(held_out, range(len(held_out)), None, len(held_out))

    def _fill_reference(self, corpus: Corpus, needed: Iterable[int], seed: int | None, stop: int) -> None:
        """Computes the `needed` examples that are missing, each with the others that are new in its first step.

        Rows that share a prefix round each other's results, so a longer run must find them in the same company.
        """
        reference = self._reference[_corpus_key(corpus)]
        missing = {index for index in needed if np.isnan(reference[index, 0])}
        if not missing:
            return
        title = f"computing the reference's log-probabilities of {pluralize(len(missing), 'example')}"
        steps, seen, done = step_indices(corpus, self._options.batch_size, seed, range(stop)), set[int](), 0
        with progress(title, sum(len(corpus[index]) for index in missing), announce=True) as update:
            while missing:
                new = [index for index in dict.fromkeys(next(steps)) if index not in seen]
                seen.update(new)
                if wanted := [index for index in new if index in missing]:
                    reference[wanted] = self._sequence_log_probs(corpus, new, (0, 1))[np.isin(new, wanted)]
                    missing.difference_update(wanted)
                    done += sum(len(corpus[index]) for index in wanted)  # the time left follows the tokens
                    update(done)

    def store_reference(self, path: Path) -> None:
        if self._kind != "reward":
            write_atomically(path, save(self._reference, {"version": VERSION}))

    def batches(self, positions: range) -> Iterator[list[Microbatch]]:
        """Yields each step's micro-batches. Under KTO that runs the model, so ask for each just before its step."""
        for indices in step_indices(self._data.corpus, self._options.batch_size, self._options.seed, positions):
            yield self._batch(self._data.corpus, indices)

    def evaluate(self, corpus: Corpus, count: int) -> dict[str, float]:
        """Returns the loss and the objective's metrics, averaged over the first `count` examples of `corpus`."""
        totals, size = Counter[str](), self._options.batch_size
        with progress("evaluating", count) as update:
            for indices in step_indices(corpus, size, None, range(count)):
                loss = float(self._pipe.eval_step(self._batch(corpus, indices), **self.objective))
                for name, value in {"loss": loss, **self._pipe.metrics}.items():
                    totals[name] += value * len(indices) / count  # type: ignore[assignment]
                update(indices[-1] + 1)
        return dict(totals)

    def _batch(self, corpus: Corpus, indices: Sequence[int]) -> list[Microbatch]:
        """Returns this replica's micro-batches of these examples, with the columns that the objective reads."""
        reference, shared = self._reference[_corpus_key(corpus)], {"share": torch.tensor(1 / len(indices))}
        if self._kind == "kto":
            kl = (self._sequence_log_probs(corpus, indices, (1,))[:, 0] - reference[indices, 1]).mean()
            shared["kl"] = torch.tensor(max(0.0, float(kl)))
        batch = []
        for microbatch in self._builder.microbatch_indices(corpus, indices):
            columns = {"reference": torch.from_numpy(reference[microbatch][:, self._trained_sides].ravel())}
            if self._kind == "kto":
                columns["label"] = torch.tensor([split_example(corpus[index])[1] for index in microbatch])
            batch.append(self._builder.collate_preferences(corpus, microbatch, self._trained_sides) | shared | columns)
        return batch

    def _sequence_log_probs(self, corpus: Corpus, indices: Sequence[int], sides: tuple[int, ...]) -> Any:
        """Returns each row's summed log-probability under the current weights, as [examples, sides]. Collective."""
        groups = self._builder.microbatch_indices(corpus, indices)
        log_probs = self._pipe.log_probs([self._builder.collate_preferences(corpus, group, sides) for group in groups])
        sums = (row for values in log_probs for row in values.sum(1).view(-1, len(sides)).tolist())
        local = dict(zip((index for group in groups for index in group), sums, strict=True))
        by_index = {index: row for gathered in self._mesh.all_gather_object(local) for index, row in gathered.items()}
        return np.array([by_index[index] for index in indices], np.float32)


def _corpus_key(corpus: Corpus) -> str:
    return str(corpus.fingerprint["token checksum"])


def _read_reference(path: Path) -> dict[str, Any]:
    """Returns the stored log-probabilities by corpus, or none if the file is lost, damaged or of another version."""
    try:
        with safe_open(path, "np") as file:
            current = (file.metadata() or {}).get("version") == VERSION
            return {key: file.get_tensor(key).copy() for key in file.keys() if current}  # noqa: SIM118
    except (OSError, SafetensorError):
        return {}
