"""Turns pieces of a tree of tokens into units, each of which the model takes for a short micro-batch of its own.

    input_ids      a b c | d e        a b c c    d e e
    position_ids   0 1 2 | 3 4        0 1 2 4    3 4 4
    labels         a b c | d e        - b c d    - e -

Each ends in a token of padding. That makes room for the last token's label, and has the largest position, which some
rotary scalings follow. Where it would get into a recurrent state, the model is given `shift_labels` instead.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fullpipe.attention.boundaries import IGNORE_INDEX, DocumentFinder, Lengths, host_columns
from fullpipe.attention.kernels import Link, Span
from fullpipe.features.prefixes.carry import Unit
from fullpipe.features.prefixes.cost import Array

# [rows, length] arrays: the model's inputs, each token's target, and the column where its document starts.
TokenTable = dict[str, Array]


class HostMicrobatch(NamedTuple):
    """A micro-batch or a unit, while its tensors are still on the host."""

    inputs: dict[str, Any]
    weight: float  # the denominator of its mean loss
    lengths: Lengths | None = None  # of its documents, if fullpipe's attention runs it
    unit: Unit | None = None
    seed: tuple[int, ...] = ()  # what sets its dropout apart from that of its micro-batch's other units
    label_counts: Array = None  # as in `Microbatch`
    row_counts: Array = None


class CuttingMethod(NamedTuple):
    """The adjustments that one kind of model needs for its rows to be cut exactly."""

    recurrent: bool = False  # whether its blocks carry a recurrent state
    counts_positions: bool = False  # whether, without position_ids, padding takes no position


@dataclass(eq=False)
class Piece:
    """A node of the tree, or the part of one that lies in one unit."""

    unit: Unit
    span: Span
    parent: "Piece | None" = None
    is_padding: bool = False


def token_table(inputs: dict[str, Any], lengths: Lengths, finder: DocumentFinder, method: CuttingMethod) -> TokenTable:
    columns = host_columns(inputs)
    assert columns is not None
    ids, sizes = columns["input_ids"], np.abs(lengths)

    def per_token(per_document: Array) -> Array:
        return np.repeat(per_document, sizes).reshape(ids.shape)

    is_token = per_token(np.array(lengths) > 0)
    takes_position = is_token if method.counts_positions else np.ones(ids.shape, bool)
    return {
        "input_ids": ids,
        "position_ids": columns.get("position_ids", np.maximum(takes_position.cumsum(1) - 1, 0)),
        "attention_mask": is_token.astype(np.int64),
        "targets": columns.get("shift_labels", finder.targets(columns["labels"])),
        "start": per_token((sizes.cumsum() - sizes) % ids.shape[1]),
    }


def link_pieces(pieces: Sequence[Piece]) -> Lengths:
    """Links a unit to the keys that it reads, and returns its documents' lengths. `pieces` cover its tokens in order.

    A piece that directly follows its parent is part of the same document, and needs no link to it.
    """
    documents: list[tuple[Piece, Span]] = []
    for previous, piece in zip((None, *pieces), pieces, strict=False):
        if previous and piece.parent is previous:
            documents[-1] = documents[-1][0], documents[-1][1]._replace(stop=piece.span.stop)
        else:
            documents.append((piece, piece.span))
    readers: dict[Piece, list[list[Span]]] = defaultdict(list)  # runs of adjacent documents
    for first, span in documents:
        ancestor = first.parent
        while ancestor:
            runs = readers[ancestor]
            if not runs or (runs[-1][-1].row, runs[-1][-1].stop) != (span.row, span.start):
                runs.append([])
            runs[-1].append(span)
            ancestor = ancestor.parent
    unit = pieces[0].unit
    for keys, runs in readers.items():
        unit.links += [(read_from(unit, keys.unit), Link(keys.span, tuple(run))) for run in runs]
    return tuple((span.stop - span.start) * (-1 if first.is_padding else 1) for first, span in documents)


def read_from(unit: Unit, source: Unit) -> Unit | None:
    """Records that `unit` reads what `source` carries. Returns `source`, or None if that is the unit itself."""
    if source is unit:
        return None
    if source not in unit.sources:
        unit.sources.append(source)
        source.readers += 1
    return source


def model_inputs(table: TokenTable, shifts_labels: bool, last_position: int | None, dummy: int) -> dict[str, Any]:
    """Returns the model's arguments for a unit. Its rows end in padding at `last_position`, unless that is None.

    A mean over nothing is NaN, even at a weight of 0, so a unit without a label gets the label `dummy`.
    """
    targets = table["targets"]
    if (targets == IGNORE_INDEX).all():
        targets = targets.copy()
        targets[0, 0] = dummy
    names = [name for name in ("input_ids", "position_ids", "attention_mask") if name in table]
    labels = np.insert(targets, 0 if shifts_labels else targets.shape[1], IGNORE_INDEX, 1)
    if last_position is None:
        inputs = {name: table[name] for name in names} | {"labels": labels[:, :-1]}
        inputs |= {"shift_labels": targets} if shifts_labels else {}
    else:
        padding = {"input_ids": table["input_ids"][:, -1], "position_ids": last_position, "attention_mask": 0}
        inputs = {name: np.insert(table[name], targets.shape[1], padding[name], 1) for name in names}
        inputs["labels"] = labels
    return {name: torch.from_numpy(np.array(column, order="C")) for name, column in inputs.items()}
