"""Load a checkpoint whose adapter sits on other layers than the model's, where that changes nothing that it computes.

Earlier versions chose other layers for `lora_rank`: not all experts, and vision towers. An adapter whose B is zero is
as good as none, so such a one may be added or dropped.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fullpipe.checkpoint import storage
from fullpipe.checkpoint.state_shard import weight_key
from fullpipe.checkpoint.values import parse_dtype
from fullpipe.models.adapters.lora import base_weight_name


def match_adapter_layers(
    path: Path, metadata: dict[str, Any], ours: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Sequence[int]], dict[str, str]]:
    """The checkpoint's shapes as if it had our adapters, and the name that it has for each weight that is not new.

    A difference of any other kind stays in the shapes.
    """
    saved = metadata["model"]["shapes"]
    if not any(base_weight_name(name) is None and name in saved for name in ours):
        return saved, {name: name for name in ours}
    # A layer's own weights are renamed when an adapter wraps it.
    left = {base: name for name in saved if name not in ours and (base := base_weight_name(name))}
    names = {}
    for name in ours:
        if name in saved:
            names[name] = name
        elif base := base_weight_name(name):
            names[name] = left.get(base, name)
    shapes = {name: saved[old] for name, old in names.items() if old in saved}
    shapes |= {name: shape for name, shape in ours.items() if name not in names}
    extra = saved.keys() - names.values()
    if not _are_idle(path, metadata["tensors"], extra):
        shapes |= {name: saved[name] for name in sorted(extra)}
    return shapes, names


def _are_idle(path: Path, tensors: Mapping[str, Any], names: Iterable[str]) -> bool:
    """Whether they are all adapters whose B is zero."""
    pieces = {}
    for name in names:
        if base_weight_name(name) is not None:
            return False
        if ".lora_B." in name:
            stored = tensors[weight_key(name)]
            blank = torch.empty(stored["shape"], dtype=parse_dtype(stored["dtype"]))
            pieces[weight_key(name)] = storage.TensorShard.unsharded(blank)
    if pieces:
        storage.read(path, tensors, pieces)
    return not any(piece.tensor.any() for piece in pieces.values())
