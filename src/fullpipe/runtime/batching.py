"""The splitting of a user's batch into micro-batches, each weighted by its share of the loss."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import cached_property, partial
from itertools import cycle, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fullpipe.attention.kernels import Documents
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.features.objectives.loss_tracker import LossTracker
from fullpipe.features.objectives.objective import Objective
from fullpipe.features.objectives.scoring import ObjectiveCall, ObjectiveInput, chain_unlabelled
from fullpipe.features.prefixes.lowering import common_trunk, place_trunk
from fullpipe.features.prefixes.tree import Tree
from fullpipe.features.prefixes.units import HostMicrobatch
from fullpipe.models.devices import to_device, upload
from fullpipe.models.randomness import derive_seed
from fullpipe.models.tensors import iter_tensors, map_tensors
from fullpipe.runtime.checksum import checksum
from fullpipe.runtime.formats import BatchFormat, TokenFormat
from fullpipe.runtime.formats.columns import count_rows
from fullpipe.runtime.hooks import FeatureHooks
from fullpipe.runtime.programs import StepSize
from fullpipe.schedule.ops import unit_numbers
from fullpipe.stages.microbatch import Microbatch, MicrobatchObjective

Batch = Mapping[str, Any] | Sequence[Any]

_SLICEABLE = (list, tuple, Tensor, np.ndarray)
_INVALID = -1  # in place of a checksum


class BatchSummary(NamedTuple):
    """What each rank contributes to a batch's all-reduce. A field is one number, or an array of all ranks' numbers."""

    checksum: Any
    loss_weight: Any  # for a language model, its labelled tokens
    microbatches: Any
    tokens: Any  # padding included
    real_tokens: Any
    shared_tokens: Any
    has_data: Any
    has_failed: Any


class PendingBatch:
    """A batch that is split into micro-batches, while its checksums and token counts are all-reduced in the background.

    An invalid batch raises nothing until it is used, and then raises on all ranks.
    """

    def __init__(
        self,
        batch: Batch | None,
        count: int,
        batch_format: BatchFormat,
        mesh: Mesh,
        *,
        seed: int,
        objective: Objective | None,
        training: bool,
        has_failed: bool,
        hooks: FeatureHooks,
    ) -> None:
        """Splits `batch` into at most `count` parts. None stands for data that has ended.

        `has_failed` says that this rank has an error from outside the step for all ranks to raise.
        """
        self._mesh = mesh
        self._seed = derive_seed(seed, mesh.dp_rank)
        self._format = batch_format
        self._error: FullpipeError | None = None
        self.objective, self.training = objective, training
        self._rows: list[dict[str, Any]] = []  # under an objective, each part with all its columns
        self.objective_calls: list[ObjectiveCall] = []  # and the objective on each, in the latest run
        try:
            if batch is not None and objective:
                self._parts = self._split_for_objective(objective, batch, count)
            else:
                self._parts = [] if batch is None else split_batch(batch, count, batch_format)
            if error := self.loss_fn_error():
                raise error
        except FullpipeError as invalid:
            self._parts, self._error = [], invalid
        self._loss_weights = [batch_format.loss_weight(part) for part in self._parts]
        self._tree = tree = hooks.sharer and hooks.sharer(
            self._parts,
            self._loss_weights,
            keeps_parts=bool(objective and objective.function),
            is_ready_made=batch_format.is_list(batch),
            trunk_has_labels=hooks.trunk_takes_objective or not (objective and training),
        )
        self._size = StepSize(sum(map(bool, self._loss_weights)))
        content = [self._rows, self._parts if objective or batch_format.is_list(batch) else batch]
        if tree:
            self._size = StepSize(tree.microbatches, tree.trunk)
            content.append(tree.deal.homes)  # ranks whose models are in different modes would deal differently
        summary = BatchSummary(
            checksum=_INVALID if self._error else checksum(content),
            loss_weight=sum(self._loss_weights),
            microbatches=self._size.microbatches,
            tokens=sum(map(batch_format.num_tokens, self._parts)),
            real_tokens=sum(map(batch_format.num_real_tokens, self._parts)),
            shared_tokens=tree.shared_tokens if tree else 0,
            has_data=batch is not None,
            has_failed=has_failed,
        )
        summaries = np.zeros((mesh.pp, mesh.dp, mesh.tp, len(summary)))
        summaries[mesh.pp_rank, mesh.dp_rank, mesh.tp_rank] = summary
        trunks = np.zeros((mesh.dp, hooks.sharer.model.max_trunk_units if hooks.sharer else 0, 2))
        for unit, readers in enumerate(() if mesh.pp_rank or mesh.tp_rank else self._size.trunk):
            trunks[mesh.dp_rank, unit] = readers.start, readers.stop
        self._shapes = summaries.shape, trunks.shape
        self.wait = mesh.all_reduce_async(torch.from_numpy(np.append(summaries, trunks)))

    def is_runnable(self) -> bool:
        """Returns whether there is a step to take: some replica has data, and no rank's batch is invalid."""
        return not self._is_invalid and bool(self._summaries.has_data.any())

    def raise_if_invalid(self) -> None:
        """Raises FullpipeError on all ranks if any rejected its batch, or a replica's ranks hold different ones."""
        if not self._is_invalid:
            return
        for rank, message in enumerate(self._mesh.all_gather_object(self._error and str(self._error))):
            if message:
                cause = f"ranks were given different batches, and rank {rank} refused its own: {message}"
                raise self._error or FullpipeError(cause)
        raise FullpipeError(
            "the ranks of one replica were given different batches; give each the same one, "
            "and choose a replica's data by pipe.dp_rank and pipe.dp_size, not by the global rank."
        )

    @cached_property
    def totals(self) -> BatchSummary:
        """The sums over the replicas."""
        return BatchSummary(*(float(by_rank[0, :, 0].sum()) for by_rank in self._summaries))

    def has_background_failure(self) -> bool:
        """Returns whether any rank had an error from outside the steps when it prepared this batch."""
        return bool(self._summaries.has_failed.any())

    def loss_fn_error(self) -> FullpipeError | None:
        """Returns the error to raise if the batch is split although the user's loss_fn has turned out to be no mean."""
        user_loss = self._format.user_loss
        is_split = len(self._parts) > 1 or self._mesh.dp > 1
        if not user_loss or not is_split or self.objective:
            return None

        def per_row(part: dict[str, Any]) -> tuple[float, float]:
            rows = count_rows(part.get("labels", part.get("targets")))
            return self._format.loss_weight(part) / rows, self._format.num_tokens(part) / rows

        return user_loss.split_error(
            rows_weigh_alike=lambda: self._mesh.dp == 1 and len(set(map(per_row, self._parts))) == 1
        )

    @cached_property
    def sizes(self) -> tuple[StepSize, StepSize]:
        """The size of this replica's step, and of one that has room for any replica's."""
        bounds = self._reduced[1].astype(int).tolist()
        common = common_trunk([tuple(range(start, stop) for start, stop in own if stop) for own in bounds])
        own = self._size._replace(trunk=place_trunk(self._size.trunk, common))
        return own, StepSize(int(self._summaries.microbatches.max()), common)

    def microbatches(self, tracker: LossTracker) -> dict[int, Microbatch]:
        """Returns this replica's units on the device by their numbers in the schedule, for one run.

        Parts without a label are left out: they add nothing to the loss, and their mean would be NaN.
        """
        self.raise_if_invalid()
        self.objective_calls, batch_format = [], self._format
        if self.objective and isinstance(batch_format, TokenFormat):
            call = partial(
                ObjectiveCall, self.objective, device=self._mesh.device, training=self.training, tracker=tracker
            )
            self.objective_calls = list(map(call, self._rows, map(batch_format.values_shape, self._parts)))
        units = list(self._units_of_tree(self._tree) if self._tree else self._units_of_parts())
        chain_unlabelled(self.objective_calls)
        return dict(zip(unit_numbers(self.sizes[0].trunk, len(units)), units, strict=False))

    def _units_of_parts(self) -> Iterator[Microbatch]:
        for index, (part, weight) in enumerate(zip(self._parts, self._loss_weights, strict=True)):
            pieces = self._format.model_inputs(part, weight) if weight else []
            objectives: Iterable[MicrobatchObjective | None] = repeat(None)
            if pieces and self.objective and isinstance(self._format, TokenFormat):
                objectives = self._format.attach_objective(self.objective_calls[index], pieces)
            yield from map(partial(self._to_device, index), pieces, objectives)

    def _units_of_tree(self, tree: Tree) -> Iterator[Microbatch]:
        for index, (piece, values) in enumerate(tree.units()):
            objective = None
            if self.objective:
                objective = ObjectiveInput.of(
                    piece.inputs, tree.shifts_labels, is_classifier=tree.row_labels is not None
                )
                for part, picks, origins in values:
                    self.objective_calls[part].take_from(objective, picks, origins)
            yield self._to_device(index, piece, objective)

    def _to_device(self, index: int, piece: HostMicrobatch, objective: MicrobatchObjective | None) -> Microbatch:
        total_weight, device, counts = self.totals.loss_weight, self._mesh.device, piece.label_counts
        num_labels = piece.weight if counts is None else len(counts)
        return Microbatch(
            map_tensors(lambda tensor: to_device(tensor, device), piece.inputs),
            loss_weight=piece.weight / total_weight,
            seed=derive_seed(self._seed, index, *piece.seed),
            num_labels=max(num_labels, 1) if isinstance(num_labels, int) else None,  # a unit without gets a dummy label
            documents=Documents.from_lengths(piece.lengths, device, piece.unit is not None) if piece.lengths else None,
            host_inputs=piece.inputs,
            continuation=piece.unit,
            objective=objective,
            step_weight=total_weight,
            label_counts=None if counts is None else upload(counts, device),
            row_counts=None if piece.row_counts is None else torch.from_numpy(piece.row_counts),
        )

    def _split_for_objective(self, objective: Objective, batch: Any, count: int) -> list[dict[str, Any]]:
        """Returns the model's columns of each part, and keeps each part with all its columns for the objective."""
        batch_format = self._format
        assert isinstance(batch_format, TokenFormat)
        parts: list[dict[str, Any]] = []
        wholes, count = (batch, 1) if batch_format.is_list(batch) else ([batch], count)
        for whole in wholes:
            parts += split_groups(batch_format.model_columns(whole), count, objective.group_size)
            seen = whole if objective.function else {key: whole[key] for key in whole.keys() & {"input_ids", "labels"}}
            for name, column in seen.items():
                if any(tensor.requires_grad for tensor in iter_tensors(column)):
                    raise FullpipeError(f"the batch's {name} requires a gradient, which no column gets; detach() it.")
            self._rows += split_groups(dict(seen), count, objective.group_size)
        return parts

    @cached_property
    def _summaries(self) -> BatchSummary:
        """All ranks' summaries, as arrays indexed by (pp, dp, tp) rank."""
        return BatchSummary(*self._reduced[0].transpose(3, 0, 1, 2))

    @cached_property
    def _reduced(self) -> list[Any]:
        """The summaries and each replica's trunk. The first access waits for their all-reduce."""
        parts = np.split(self.wait().numpy(), [np.prod(self._shapes[0])])
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    @cached_property
    def _is_invalid(self) -> bool:
        checksums = self._summaries.checksum
        return bool((checksums == _INVALID).any() or (checksums != checksums[:1, :, :1]).any())


def split_batch(batch: Batch, count: int, batch_format: BatchFormat) -> list[dict[str, Any]]:
    """Splits a batch into at most `count` parts that differ by one row at most. A list is taken as already split."""
    if batch_format.is_list(batch):
        return [batch_format.validate(part) for part in batch]
    whole = batch_format.validate(batch)
    rows = count_rows(whole)
    count = min(count, rows)

    def chunks_of(tensor: Tensor, key: str) -> Iterator[Tensor]:
        if tensor.ndim == 0 or len(tensor) <= 1 or count == 1:
            return repeat(tensor)  # shared by all rows
        if len(tensor) != rows:
            raise FullpipeError(
                f"the batch's {key} has {len(tensor)} rows where it has {rows} examples, so it cannot be split; "
                "pass a list of ready-made micro-batches."
            )
        return iter(tensor.tensor_split(count))

    # `map_tensors` visits the tensors in the order of `iter_tensors`.
    chunks = cycle([chunks_of(tensor, key) for key, value in whole.items() for tensor in iter_tensors(value)])
    return [map_tensors(lambda _: next(next(chunks)), whole) for _ in range(count)]


def split_groups(whole: dict[str, Any], count: int, group_size: int) -> list[dict[str, Any]]:
    """Splits a batch into at most `count` parts of whole groups of rows.

    A list with an entry for each row is split like a tensor, and any other value is shared by all parts.
    """
    rows = len(whole["input_ids"])
    if rows % group_size:
        raise FullpipeError(f"group_size={group_size} does not divide the batch's {rows} rows; give whole groups.")

    def select(key: str, value: Any, span: slice) -> Any:
        if isinstance(value, Mapping):
            return {name: select(key, item, span) for name, item in value.items()}
        if not isinstance(value, (*_SLICEABLE, str, bytes)):
            if isinstance(value, Sequence):  # such as a deque
                value = list(value)
            elif hasattr(value, "__array__") and isinstance(value, Sized):  # such as a pandas Series
                value = np.asarray(value)
        if not isinstance(value, _SLICEABLE) or getattr(value, "ndim", 1) == 0:
            return value
        if len(value) not in (1, rows) and count > 1:
            raise FullpipeError(
                f"the batch's {key} has {len(value)} rows where it has {rows} examples, so it cannot be split; "
                "give it an entry for each row, or let the objective find it outside the batch."
            )
        return value[span] if len(value) == rows else value

    num_groups = rows // group_size
    group_indices = np.array_split(range(num_groups), max(1, min(count, num_groups)))
    spans = [slice(groups[0] * group_size, (groups[-1] + 1) * group_size) for groups in group_indices if len(groups)]
    return [{key: select(key, value, span) for key, value in whole.items()} for span in spans]
