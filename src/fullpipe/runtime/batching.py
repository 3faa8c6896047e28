"""From a user's batch to micro-batches, each weighted by its share of the loss."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import cached_property
from itertools import cycle, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fullpipe.attention.kernels import Documents
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.loss_tracker import LossTracker
from fullpipe.features.objectives.objective import Objective
from fullpipe.features.objectives.scoring import ObjectiveCall, chain_unlabelled
from fullpipe.features.slices.slicer import HostMicrobatch
from fullpipe.models.randomness import derive_seed
from fullpipe.models.tensors import iter_tensors, map_tensors
from fullpipe.runtime.checksum import checksum
from fullpipe.runtime.formats import BatchFormat, TokenFormat
from fullpipe.stages.microbatch import Microbatch, MicrobatchObjective

Batch = Mapping[str, Any] | Sequence[Any]

_CHECKSUM, _WEIGHT, _COUNT, _TOKENS, _REAL, _GOING_ON, _ALARM = range(7)  # the notes
_REFUSED = -1  # in place of a checksum


class PendingBatch:
    """A batch that is split, while the ranks compare notes on it. None stands for data that has ended.

    Nothing is refused before it is asked for, and then on all ranks.
    """

    def __init__(
        self,
        batch: Batch | None,
        count: int,
        batch_format: BatchFormat,
        mesh: Mesh,
        seed: int,
        objective: Objective | None = None,
        training: bool = True,
        alarm: bool = False,
    ) -> None:
        """`alarm` says that this rank has an error from outside the step for all ranks to raise."""
        self._mesh, self._seed, self._format = mesh, derive_seed(seed, mesh.dp_rank), batch_format
        self._error: FullpipeError | None = None
        self.objective, self.training = objective, training
        self._rows: list[dict[str, Any]] = []  # under an objective, each part with all its columns
        self.objective_calls: list[ObjectiveCall] = []  # and the objective on each, in the latest run
        try:
            if batch is not None and objective:
                self._parts = self._split_for(objective, batch, count)
            else:
                self._parts = [] if batch is None else split_batch(batch, count, batch_format)
            if refusal := self.loss_fn_error():
                raise refusal
        except FullpipeError as error:
            self._parts, self._error = [], error
        self._weights = [batch_format.loss_weight(part) for part in self._parts]
        content = [self._rows, self._parts if objective or batch_format.is_list(batch) else batch]
        digest = _REFUSED if self._error else checksum(content)
        tokens = (sum(map(count, self._parts)) for count in (batch_format.num_tokens, batch_format.num_real_tokens))
        own = [digest, sum(self._weights), sum(map(bool, self._weights)), *tokens, batch is not None, alarm]
        notes = torch.zeros(mesh.pp, mesh.dp, mesh.tp, len(own), dtype=torch.float64, device="cpu")
        notes[mesh.pp_rank, mesh.dp_rank, mesh.tp_rank] = notes.new_tensor(own)
        self.wait = mesh.all_reduce_async(notes)

    def is_runnable(self) -> bool:
        """Whether there is a step to take: some replica has data, and none is refused."""
        return not self._is_invalid and bool(self._summaries[_GOING_ON].any())

    def has_ended(self) -> bool:
        if self._is_invalid:
            raise self._gather_error()
        return not self.is_runnable()

    def token_counts(self) -> list[int]:
        """Of all replicas: with padding, without it, and with a label."""
        return [round(self._summaries[kind][0, :, 0].sum()) for kind in (_TOKENS, _REAL, _WEIGHT)]

    def has_background_failure(self) -> bool:
        return bool(self._summaries[_ALARM].any())

    def loss_fn_error(self) -> FullpipeError | None:
        """A loss_fn that is no mean is right only on a batch that is not split."""
        own_loss, is_split = self._format.user_loss, len(self._parts) > 1 or self._mesh.dp > 1
        if not own_loss or not is_split or self.objective:
            return None
        return own_loss.split_error(rows_weigh_alike=self._mesh.dp == 1 and self._rows_weigh_alike())

    def _rows_weigh_alike(self) -> bool:
        """Whether all parts have the same length, and the same number of labels for each row."""
        targets = (iter_tensors(part.get("labels", part.get("targets"))) for part in self._parts)
        rows = [next(len(tensor) for tensor in own if tensor.ndim) for own in targets]
        sizes = ((self._format.loss_weight(part), self._format.num_tokens(part)) for part in self._parts)
        return len({(weight / count, tokens / count) for count, (weight, tokens) in zip(rows, sizes, strict=True)}) == 1

    def microbatches(self, findings: LossTracker) -> tuple[list[Microbatch], int]:
        """This replica's micro-batches or their slices, and how many micro-batches the fullest replica has.

        Parts without a label are left out: they add nothing to the loss, and their mean would be NaN.
        """
        self.has_ended()
        total, device = float(self._summaries[_WEIGHT][0, :, 0].sum()), self._mesh.device
        microbatches, self.objective_calls = [], []
        for index, (part, weight) in enumerate(zip(self._parts, self._weights, strict=True)):
            pieces = self._format.model_inputs(part, weight) if weight else []
            shares = self._shares(index, pieces, findings)
            for (given, labels, lengths, slice), share in zip(pieces, shares, strict=False):
                inputs = map_tensors(lambda tensor: tensor if tensor.device == device else tensor.to(device), given)
                labelled = max(labels, 1) if isinstance(labels, int) else None  # a slice without any is lent one
                documents = Documents.from_lengths(lengths, device) if lengths else None
                seed = derive_seed(self._seed, index, *([slice.columns.start] if slice else []))
                microbatches.append(Microbatch(inputs, labels / total, seed, labelled, documents, given, slice, share))
        chain_unlabelled(self.objective_calls)
        return microbatches, int(self._summaries[_COUNT].max())

    def _split_for(self, objective: Objective, batch: Any, count: int) -> list[dict[str, Any]]:
        """The model's columns of each part."""
        tokens = self._format
        assert isinstance(tokens, TokenFormat)
        parts: list[dict[str, Any]] = []
        sizes = 1 if tokens.is_list(batch) else count, objective.group_size
        for whole in batch if tokens.is_list(batch) else [batch]:
            parts += split_groups(tokens.model_columns(whole), *sizes)
            seen = whole if objective.function else {key: whole[key] for key in whole.keys() & {"input_ids", "labels"}}
            for name, column in seen.items():
                if any(tensor.requires_grad for tensor in iter_tensors(column)):
                    raise FullpipeError(f"the batch's {name} requires a gradient, which no column gets; detach() it.")
            self._rows += split_groups(dict(seen), *sizes)
        return parts

    def _shares(
        self, index: int, pieces: list[HostMicrobatch], findings: LossTracker
    ) -> Iterable[MicrobatchObjective | None]:
        if not self.objective or not isinstance(tokens := self._format, TokenFormat):
            return repeat(None)
        shape = tokens.values_shape(self._parts[index])
        scoring = ObjectiveCall(self.objective, self._rows[index], shape, self._mesh.device, self.training, findings)
        self.objective_calls.append(scoring)
        if pieces:
            tokens.attach_objective(scoring, pieces)
        return scoring.inputs

    @cached_property
    def _summaries(self) -> Any:
        """Each kind of note, indexed by (pp, dp, tp) rank."""
        return self.wait().numpy().transpose(3, 0, 1, 2)

    @cached_property
    def _is_invalid(self) -> bool:
        checksums = self._summaries[_CHECKSUM]
        return bool((checksums == _REFUSED).any() or (checksums != checksums[:1, :, :1]).any())

    def _gather_error(self) -> FullpipeError:
        """Collective, so that every rank can name the cause."""
        for rank, refusal in enumerate(self._mesh.all_gather_object(self._error and str(self._error))):
            if refusal:
                others = f"ranks were given different batches, and rank {rank} refused its own: {refusal}"
                return self._error or FullpipeError(others)
        return FullpipeError(
            "the ranks of one replica were given different batches; give each the same one, "
            "and choose a replica's data by pipe.dp_rank and pipe.dp_size, not by the global rank."
        )


def split_batch(batch: Batch, count: int, batch_format: BatchFormat) -> list[dict[str, Any]]:
    """At most `count` parts, whose sizes differ by one row at most. A list is taken as already split."""
    if batch_format.is_list(batch):
        return [batch_format.validate(part) for part in batch]
    whole = batch_format.validate(batch)
    rows = next(len(tensor) for tensor in iter_tensors(whole) if tensor.ndim)
    count = min(count, rows)

    def pieces(tensor: Tensor, key: str) -> Iterator[Tensor]:
        if tensor.ndim == 0 or len(tensor) <= 1 or count == 1:
            return repeat(tensor)  # shared by all rows
        if len(tensor) != rows:
            raise FullpipeError(
                f"the batch's {key} has {len(tensor)} rows where it has {rows} examples, so it cannot be split; "
                "pass a list of ready-made micro-batches."
            )
        return iter(tensor.tensor_split(count))

    each = [pieces(tensor, key) for key, value in whole.items() for tensor in iter_tensors(value)]
    turns = cycle(each)
    return [map_tensors(lambda _: next(next(turns)), whole) for _ in range(count)]


def split_groups(whole: dict[str, Any], count: int, group: int) -> list[dict[str, Any]]:
    """At most `count` parts of whole groups. A list with an entry a row is split like a tensor, and all else shared."""
    rows = len(whole["input_ids"])
    if rows % group:
        raise FullpipeError(f"group_size={group} does not divide the batch's {rows} rows; give whole groups.")

    def part(key: str, value: Any, own: slice) -> Any:
        if isinstance(value, Mapping):
            return {name: part(key, item, own) for name, item in value.items()}
        value = _sliceable(value)
        if not isinstance(value, list | tuple | Tensor | np.ndarray) or getattr(value, "ndim", 1) == 0:
            return value
        if len(value) not in (1, rows) and count > 1:
            raise FullpipeError(
                f"the batch's {key} has {len(value)} rows where it has {rows} examples, so it cannot be split; "
                "give it an entry for each row, or let the objective find it outside the batch."
            )
        return value[own] if len(value) == rows else value

    hands = np.array_split(range(rows // group), max(1, min(count, rows // group)))
    spans = [slice(hand[0] * group, (hand[-1] + 1) * group) for hand in hands if len(hand)]
    return [{key: part(key, value, own) for key, value in whole.items()} for own in spans]


def _sliceable(column: Any) -> Any:
    """A column of another type that has rows, such as a deque or a pandas Series, as a list or an array."""
    if isinstance(column, list | tuple | Tensor | np.ndarray | str | bytes):
        return column
    if isinstance(column, Sequence):
        return list(column)
    return np.asarray(column) if hasattr(column, "__array__") and isinstance(column, Sized) else column
