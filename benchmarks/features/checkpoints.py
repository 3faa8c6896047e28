"""Saving and loading the weights and AdamW's state, beside torch.distributed.checkpoint.

Both get the same ranks' plain tensors, and sync their files to the disk. They load from the page cache.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp

import fullpipe
from benchmarks.features.contest import WORK, Contest, Row, Run, require_equal
from benchmarks.features.inputs import Inputs
from benchmarks.features.processes import CORES, forked, timed

_MODELS = {"tiny": "1M", "small": "1M", "large": "135M"}


class _Trained(NamedTuple):
    pipe: fullpipe.Pipeline
    optimizer: torch.optim.Optimizer

    def tensors(self) -> dict[str, torch.Tensor]:
        weights = dict(self.pipe.named_parameters())
        # Under vocab_parallel, ranks have different rows of one weight.
        shards = self.pipe.local_shards()
        return {
            f"{name}{shards[name].offsets}.{part}": tensor.detach()
            for name, weight in weights.items()
            for part, tensor in {"weight": weight, **self.optimizer.state[weight]}.items()
        }

    def checksums(self) -> list[dict[str, int]]:
        sums = {name: int(tensor.view(torch.int32).sum()) for name, tensor in self.tensors().items()}
        return self.pipe.all_gather_object(sums)


class _Library(NamedTuple):
    save: Callable[[_Trained, Path], object]
    load: Callable[[_Trained, Path], object]


def _load_with_torch(trained: _Trained, path: Path) -> None:
    for weight in trained.pipe.parameters():  # it loads in place, so the state must exist
        moments = {name: torch.empty_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        trained.optimizer.state[weight] = {"step": torch.empty(()), **moments}
    dcp.load(trained.tensors(), checkpoint_id=path)


_OURS = _Library(
    lambda trained, path: trained.pipe.save_checkpoint(path, trained.optimizer),
    lambda trained, path: trained.pipe.load_checkpoint(path, trained.optimizer),
)
_TORCH = _Library(
    lambda trained, path: dcp.save(trained.tensors(), checkpoint_id=path),
    _load_with_torch,
)


def contests(inputs: Inputs, size: str) -> Iterator[Contest]:
    for feature, saving in (("saving a checkpoint", True), ("loading a checkpoint", False)):
        entrant = partial(_round_trip, inputs, _MODELS[size], saving)
        rows, peers = (
            [Row(feature, "Pipeline", WORK, partial(entrant, _OURS))],
            {"torch's DCP": partial(entrant, _TORCH)},
        )
        yield Contest(size, f"{_MODELS[size]} with AdamW", rows, peers, partial(require_equal, "tensors"))


def _round_trip(inputs: Inputs, name: str, saving: bool, library: _Library) -> Run:
    """Times one half of a round trip, and returns checksums of what was loaded."""
    model = inputs.model(name)

    def work(folder: Path) -> Run:
        trained = _after_one_step(model)
        saved = timed(partial(library.save, trained, folder))
        before = trained.checksums()
        for weight in trained.pipe.parameters():
            weight.detach().zero_()
        trained.optimizer.state.clear()  # as in a new process
        loaded = timed(partial(library.load, trained, folder))
        require_equal("saved and loaded tensors", before, trained.checksums())
        return Run((saved if saving else loaded).seconds, before)

    with inputs.scratch() as folder:
        return forked(partial(work, folder), CORES)


def _after_one_step(model: Path) -> _Trained:
    pipe = fullpipe.Pipeline(model, pp=CORES, dtype=torch.float32)
    optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)
    ids = torch.arange(4)[None]
    list(pipe.fit([{"input_ids": ids, "labels": ids}], optimizer))
    return _Trained(pipe, optimizer)
