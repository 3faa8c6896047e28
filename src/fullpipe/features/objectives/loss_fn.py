"""A user's loss_fn. Micro-batches are weighted as if it were a mean, so a copy is probed to see that it is one."""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from fullpipe.attention.boundaries import IGNORE_INDEX
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.dry_run import dry_run
from fullpipe.features.objectives.loss_tracker import LossTracker, graph_nodes
from fullpipe.features.objectives.references import isolated_copy
from fullpipe.models.meta_model import LossFunction
from fullpipe.models.tensors import iter_tensors, map_tensors


class UserLoss:
    """The wrapper that the last stage calls in place of a user's loss_fn, and that checks the function as it goes."""

    def __init__(self, function: LossFunction) -> None:
        self.function, self.tracker = function, LossTracker()
        self.mean_over = "labelled tokens"  # what it must be the mean over
        self._evidence: str | None = None  # that it is no such mean
        self._is_mean_over_rows = True  # in each probe that gave such evidence
        self._is_torchs = any(function is own for own in vars(torch.nn.functional).values())  # it has no collective
        self._is_probed = False
        self._weigh: Callable[[Tensor], float] | None = None  # a micro-batch's weight, by its targets

    def __call__(self, outputs: Any, targets: Any) -> Tensor:
        if not self._is_probed:
            self._probe_real_row(outputs, targets)
        inputs = graph_nodes(outputs)
        try:
            with nullcontext() if self._is_torchs else self.tracker.checking_collectives("loss_fn"):
                loss: object = self.function(outputs, targets)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise FullpipeError("the loss must be a tensor that holds one number; make loss_fn return its mean.")
        except FullpipeError as error:
            self.tracker.record_failure(error)
            return torch.stack([0.0 * tensor.sum() for tensor in iter_tensors(outputs)]).sum()
        self.tracker.record_parameters(loss, inputs)
        return loss

    def profiling_copy(self) -> LossFunction:
        """Returns a loss to profile on made-up values: a copy of the user's, or cross-entropy where that fails."""
        copy = None
        with suppress(Exception):
            copy = isolated_copy(self.function)

        def loss(logits: Any, labels: Any) -> Tensor:
            with suppress(Exception), dry_run():
                assert copy is not None
                result: Tensor = copy(logits, labels)
                return result.reshape(())
            return torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())

        return loss

    def split_error(self, rows_weigh_alike: Callable[[], bool]) -> FullpipeError | None:
        """Returns the error for using the function on a split batch if a probe found it to be no mean, or else None.

        Where `rows_weigh_alike()`, all rows have as many tokens and labels, so a mean over rows is right too.
        """
        if self._evidence is None or (self._is_mean_over_rows and rows_weigh_alike()):
            return None
        return FullpipeError(
            f"loss_fn is not a mean over {self.mean_over}, by which micro-batches are weighted: {self._evidence}. Sum "
            f"the loss over all {self.mean_over} and divide by their number, or use microbatches=1 and dp=1. "
            "A language model also takes objective=, whose parts are summed as they are."
        )

    def probe(self, shape: tuple[int, ...], targets: Tensor, weigh: Callable[[Tensor], float]) -> bool:
        """Tests on random outputs of `shape` whether the function is a mean. Returns whether it accepted the outputs.

        `weigh` gives a micro-batch's weight from its targets.
        """
        self._weigh = weigh
        outputs = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return self._compare_parts(outputs, targets, weigh)

    def _compare_parts(self, outputs: Tensor, targets: Tensor, weigh: Callable[[Tensor], float]) -> bool:
        """Compares the loss of a batch with the weighted mean of its halves', and records a mismatch.

        It changes `outputs`, and returns whether the function accepted them.
        """
        whole = repeated = weighted = by_rows = math.nan
        with suppress(Exception), dry_run():
            half = len(targets) // 2
            # The parts' losses must differ. Outputs may have to be probabilities, and on a GPU an error is fatal.
            outputs[:half] *= 30 if outputs.is_cpu and not targets.is_floating_point() else 0.1

            def loss(rows: slice) -> float:
                given = outputs[rows].clone().requires_grad_().clone()
                return float(isolated_copy(self.function)(given, targets[rows].clone()))

            whole, repeated = loss(slice(None)), loss(slice(None))
            weights = [(rows, weigh(targets[rows])) for rows in (slice(half), slice(half, None))]
            weighted = sum(loss(rows) * weight for rows, weight in weights if weight) / weigh(targets)
            by_rows = sum(loss(rows) * len(targets[rows]) for rows, _ in weights) / len(targets)
        if whole == repeated and math.isfinite(whole + weighted):  # else it is random, or has failed
            self._is_probed = True
            if not _is_close(weighted, whole):
                self._evidence = f"a trial batch gave {whole:.5g} whole and {weighted:.5g} in two parts"
                self._is_mean_over_rows &= _is_close(by_rows, whole)
        return not math.isnan(weighted)

    def _probe_real_row(self, outputs: Any, targets: Any) -> None:
        """Probes a function that rejects made-up outputs, or is random: a sum doubles when its row is given twice."""

        def loss(copies: int) -> float:
            given = map_tensors(lambda t: torch.cat([t.detach()[:1]] * copies) if t.ndim else t, (outputs, targets))
            with dry_run():
                return float(isolated_copy(self.function)(*given))

        self._is_probed = True
        are_tensors = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
        with suppress(Exception):
            once, twice = loss(1), loss(2)
            if not once or math.isnan(once):  # the row has no label, so the next micro-batch is tried
                self._is_probed = False
            elif 1.7 < twice / once < 2.3:
                self._evidence = f"one row gave {once:.5g}, and two copies of it {twice:.5g}"
                self._is_mean_over_rows = False
            elif self._weigh and are_tensors and targets.dtype == torch.int64 and targets.ndim > 1:  # rows of classes
                self._compare_parts(torch.cat([outputs.detach()[:1]] * 2), _with_uneven_copy(targets[0]), self._weigh)


def _is_close(found: float, whole: float) -> bool:
    return abs(found - whole) <= 1e-3 * abs(whole) + 1e-7


def _with_uneven_copy(row: Tensor) -> Tensor:
    """Stacks a row of targets with a copy whose later half is of one class, or is ignored if some of the row is.

    It holds no value that the row lacks, since on a GPU a target that the function cannot take is a fatal error.
    """
    flat = row.flatten().clone()
    counted = (flat != IGNORE_INDEX).nonzero().flatten()
    flat[counted[(len(counted) + 1) // 2 :]] = IGNORE_INDEX if (flat[1:] == IGNORE_INDEX).any() else int(flat[-1])
    return torch.stack([row, flat.view_as(row)])
