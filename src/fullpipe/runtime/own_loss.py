"""A user's loss_fn. Micro-batches are weighted as if it were a mean, so a copy of it is tried to see that it is one."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fullpipe.errors import FullpipeError
from fullpipe.models.meta_model import LossFunction
from fullpipe.models.nested import map_tensors
from fullpipe.objectives.findings import Findings, graph_nodes
from fullpipe.objectives.references import isolated
from fullpipe.runtime.trial import on_trial


class OwnLoss:
    """What the last stage calls in place of the user's `function`."""

    def __init__(self, function: LossFunction) -> None:
        self.function, self.findings = function, Findings()
        self.counted = "labelled tokens"  # what it must be the mean over
        self._evidence: str | None = None  # that it is no such mean
        self._is_tried = False

    def __call__(self, outputs: Any, targets: Any) -> Tensor:
        if not self._is_tried:
            self._try_on_a_real_row(outputs, targets)
        inputs = graph_nodes(outputs)
        loss = self.function(outputs, targets)
        if isinstance(loss, Tensor):
            self.findings.note_parameters(loss, inputs)
        return loss

    def refusal(self) -> FullpipeError | None:
        """Why the function cannot be used on a batch that is split, if it cannot."""
        if self._evidence is None:
            return None
        return FullpipeError(
            f"loss_fn is not a mean over {self.counted}, by which micro-batches are weighted: {self._evidence}. Sum "
            f"the loss over all {self.counted} and divide by their number, or use microbatches=1 and dp=1. "
            "A language model also takes objective=, whose parts are summed as they are."
        )

    def try_on(self, shape: tuple[int, ...], targets: Tensor, weigh: Callable[[Tensor], float]) -> bool:
        """Compare the loss of made-up outputs of `shape`, whole and in two parts. Returns whether it took them."""
        whole = again = joined = math.nan
        with suppress(Exception), on_trial():
            outputs = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
            half = len(targets) // 2
            # The parts' losses must differ. Beside float targets, outputs may have to be probabilities.
            outputs[:half] *= 0.1 if targets.is_floating_point() else 30

            def loss(rows: slice) -> float:
                given = outputs[rows].clone().requires_grad_().clone()
                return float(isolated(self.function)(given, targets[rows].clone()))

            whole, again = loss(slice(None)), loss(slice(None))
            weights = [(rows, weigh(targets[rows])) for rows in (slice(half), slice(half, None))]
            joined = sum(loss(rows) * weight for rows, weight in weights if weight) / weigh(targets)
        if whole == again and math.isfinite(whole + joined):  # else it is random, or has failed
            self._is_tried = True
            if abs(joined - whole) > 1e-3 * abs(whole) + 1e-7:
                self._evidence = f"a trial batch gave {whole:.5g} whole and {joined:.5g} in two parts"
        return not math.isnan(joined)

    def _try_on_a_real_row(self, outputs: Any, targets: Any) -> None:
        """For a function that takes no made-up outputs, or is random: a sum doubles when its row is given twice."""

        def loss(copies: int) -> float:
            given = map_tensors(lambda t: torch.cat([t.detach()[:1]] * copies) if t.ndim else t, (outputs, targets))
            with on_trial():
                return float(isolated(self.function)(*given))

        self._is_tried = True
        with suppress(Exception):
            once, twice = loss(1), loss(2)
            if not once or math.isnan(once):  # the row has no label, so the next micro-batch is tried
                self._is_tried = False
            elif 1.7 < twice / once < 2.3:
                self._evidence = f"one row gave {once:.5g}, and two copies of it {twice:.5g}"
