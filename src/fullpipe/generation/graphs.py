"""Replays each stage's decode step from a CUDA graph, since launching its kernels takes longer than running them.

A graph holds the addresses of the weights and of the KV cache, so it lives for one run of the engine, during which
neither moves. A batch is padded to one of a few sizes. The first step of a size runs uncaptured, which loads its
kernels, and the second is captured. A batch with a prefill chunk is never captured.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.costs.decoding import graph_sizes
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import summarize_error
from fullpipe.generation.capture import capture
from fullpipe.generation.kv_cache.packed import PackedForward, PackedInputs
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.model_info import ModelInfo
from fullpipe.generation.paged.arguments import pack_rows
from fullpipe.generation.sampling import logits_indices
from fullpipe.generation.scheduled_batch import ScheduledBatch, ScheduledRow
from fullpipe.kernel_guard import VERDICTS
from fullpipe.stages.cut import LanguageModelCut


def warn_uncaptured(reason: str) -> None:
    VERDICTS.warn_once(f"Decoding runs without CUDA graphs, and so more slowly: {reason}.")


@dataclass
class _Step:
    """One stage's decode step at one batch size."""

    hidden: Tensor | None  # where it reads its input
    graph: torch.cuda.CUDAGraph | None = None
    output: Tensor | None = None  # in the shared pool, so that any other replay may overwrite it


class DecodeGraphs:
    """A rank's graphs, which share one memory pool and one set of inputs. The KV cache must not grow."""

    def __init__(
        self,
        mesh: Mesh,
        model: ModelInfo,
        kv_cache: KVCache,
        num_blocks: Sequence[int],
        max_rows: int,
        width: int,
        warns: bool = True,
    ) -> None:
        """`width` is the most blocks in a row. `warns` makes a failed capture print a warning."""
        self._warns = warns
        self._mesh, self._model = mesh, model
        self._kv_cache, self._sizes = kv_cache, graph_sizes(max_rows)
        groups = len(num_blocks)
        self._tokens = torch.zeros((2 + groups) * max_rows, dtype=torch.int64, device=model.device)
        self._block_tables = torch.zeros(groups, max_rows, width, dtype=torch.int32, device=model.device)
        # Each pool's spare block, which no request reads, takes what the padding writes.
        self._padding = ScheduledRow(0, 0, (0,), block_tables=tuple((count,) for count in num_blocks))
        self._steps: dict[tuple[int, int], _Step] = {}  # by stage and size
        self._pool = torch.cuda.graph_pool_handle()
        self.failure: str | None = None  # why a capture failed, after which none is tried

    def accepts(self, batch: ScheduledBatch) -> bool:
        rows = batch.rows
        fits = self.failure is None and len(rows) <= self._sizes[-1]
        return fits and all(len(row.tokens) == 1 and logits_indices(row) for row in rows)

    def run(self, batch: ScheduledBatch, cut: LanguageModelCut, hidden: Tensor | None) -> Tensor:
        """Runs one stage as `PackedForward.run` does."""
        count = len(batch.rows)
        size = self._sizes[bisect_left(self._sizes, count)]
        batch = batch._replace(rows=batch.rows + (self._padding,) * (size - count))
        self._load(batch.rows)
        step = self._steps.get((id(cut), size))
        if step is None:
            static = None if hidden is None else hidden.new_zeros(1, size, *hidden.shape[2:])
            step = self._steps[id(cut), size] = _Step(static)
        elif step.graph is None and self.failure is None:
            self._capture(step, batch, cut)
        if step.hidden is not None and hidden is not None:
            step.hidden[:, :count].copy_(hidden)
        if step.graph is None or step.output is None:
            output = self._forward(batch, cut, step.hidden)
        else:
            step.graph.replay()
            output = step.output
        return (output[:count] if cut.last else output[:, :count]).clone()

    def close(self) -> None:
        """Frees the graphs now. NCCL cannot destroy a communicator while a graph of its collectives exists."""
        self._steps.clear()

    def _load(self, rows: Sequence[ScheduledRow]) -> None:
        """Copies the rows to where the graphs read them. Columns past the longest table keep old blocks, unread."""
        tokens, tables = (torch.from_numpy(each).pin_memory() for each in pack_rows(rows))
        self._tokens[: tokens.numel()].copy_(tokens.view(-1), non_blocking=True)
        self._block_tables[:, : len(rows), : tables.shape[2]].copy_(tables.to(self._model.device, non_blocking=True))

    def _forward(self, batch: ScheduledBatch, cut: LanguageModelCut, hidden: Tensor | None) -> Tensor:
        size, groups = len(batch.rows), len(batch.num_blocks)
        tokens, every_row = self._tokens[: (2 + groups) * size], torch.arange(size, device=self._model.device)
        inputs = PackedInputs(tokens.view(-1, size), self._block_tables[:, :size], every_row)
        return PackedForward(self._model, self._kv_cache, batch, inputs).run(cut, hidden)

    def _capture(self, step: _Step, batch: ScheduledBatch, cut: LanguageModelCut) -> None:
        """Captures the step, or records a failure. NCCL needs all ranks of a collective to replay it, or none."""
        mesh, failure = self._mesh, None
        try:
            step.graph, step.output = capture(partial(self._forward, batch, cut, step.hidden), self._pool, mesh.device)
        except Exception as error:  # a model's code may raise anything
            failure = f"a capture failed ({summarize_error(error)})"
        if axes := [name for name, size in (("tp", mesh.tp), ("ep", mesh.ep)) if size > 1]:
            failures = torch.full((1,), int(failure is not None), device=mesh.device)
            for name in axes:
                dist.all_reduce(failures, group=mesh.submesh(name).get_group())
            failure = failure or ("a capture failed on another rank" if failures.item() else None)
        if failure:
            self.failure, step.graph, step.output = failure, None, None
            if self._warns and mesh.tp_rank == mesh.ep_rank == 0:
                warn_uncaptured(failure)


class GraphedForward:
    """A decode step that goes through the graphs, with the interface of `PackedForward`."""

    def __init__(self, graphs: DecodeGraphs, batch: ScheduledBatch) -> None:
        self.shape = (1, len(batch.rows))
        self.run = partial(graphs.run, batch)
