"""Times real segments, links and memory on local ranks, all busy at once as they are in training."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from statistics import fmean, median

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fullpipe.attention.choice import choose_attention
from fullpipe.config import ParallelConfig
from fullpipe.costs.cost_model import UPDATE_PASSES
from fullpipe.distributed.buckets import start_grad_all_reduce
from fullpipe.distributed.mesh import Mesh
from fullpipe.features.tensor.collectives import TensorParallelGroup
from fullpipe.features.tensor.plan import plan_tensor_parallel
from fullpipe.head.lazy import use_gpu_chunks
from fullpipe.models import matmul
from fullpipe.models.adapters.sources import resolve_base_model
from fullpipe.models.loading.source import read_config
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.precision import DTYPES
from fullpipe.planner.plan import Job
from fullpipe.profiling.machine import memory_per_rank
from fullpipe.profiling.partial_model import PartialModel, documents_per_row, segment_kinds

Timing = list[list[float]]  # for each segment, the seconds of F, B and W

_COPIES = 3  # of each kind of block, so that its weights are not in the processor's cache when it runs
_REPEATS = 5
_LARGE = 1 << 23  # numbers in a tensor that measures a bandwidth


def time_segments(job: Job, pairs: Sequence[tuple[int, int]], ranks: int) -> list[Timing]:
    """Returns the segments' mean times for each pair of (tp, rows). Collective."""
    means: list[Timing] = np.mean(list(islice(timed_rounds(job, pairs, ranks), 1, 1 + _REPEATS)), 0).tolist()
    return means


def timed_rounds(job: Job, pairs: Sequence[tuple[int, int]], ranks: int) -> Iterator[list[Timing]]:
    """Yields, without end, a timing for each pair of (tp, rows). The first round only warms up.

    The pairs alternate, so that a drift in the machine's speed affects all alike.
    """
    mesh = Mesh(ParallelConfig(pp=ranks))
    # The config is read again, since that of a model with its own code cannot be pickled.
    hf_config = read_config(resolve_base_model(job.model) or job.model)
    meta_model = MetaModel(hf_config, DTYPES[job.dtype], config=job.config)
    choose_attention(meta_model)
    kinds = segment_kinds(meta_model)
    segments = [index for index, kind in enumerate(kinds) if kinds[:index].count(kind) < _COPIES]

    def random(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=mesh.device).uniform_(-0.03, 0.03)

    partial_models = {}
    for tp in dict.fromkeys(tp for tp, _ in pairs):
        # A collective costs more than its bytes: each is a moment at which the group waits for its slowest rank.
        group = TensorParallelGroup(Mesh(ParallelConfig(pp=ranks // tp, tp=tp)).submesh("tp")) if tp > 1 else None
        plan = plan_tensor_parallel(meta_model.model, tp)
        partial_models[tp] = PartialModel(meta_model, plan, segments, random, mesh.device, group)
        if mesh.device.type == "cuda":
            use_gpu_chunks(partial_models[tp].model, memory_per_rank(ranks))
    documents = documents_per_row(meta_model, job.seq_len, job.config.data.document_length)
    generator = torch.Generator().manual_seed(0)

    def timing(tp: int, rows: int) -> Timing:
        shape = (rows * documents, job.seq_len // documents)
        ids = torch.randint(meta_model.vocab_size, shape, generator=generator, device="cpu").to(mesh.device)
        # Ranks that work together go at the pace of whichever is slowest at the time.
        by_rank = mesh.all_gather_object(_time_pass(partial_models[tp], segments, ids))
        elapsed = max(by_rank, key=lambda times: sum(times.values()))
        alike = {kind: [segment for segment in segments if kinds[segment] == kind] for kind in set(kinds)}
        return [[fmean(elapsed[segment, op] for segment in alike[kind]) for op in range(3)] for kind in kinds]

    while True:
        yield [timing(*pair) for pair in pairs]


def _time_pass(partial_model: PartialModel, segments: Sequence[int], ids: Tensor) -> dict[tuple[int, int], float]:
    """Runs a micro-batch through the segments. Returns seconds by (segment, 0 for F, 1 for B or 2 for W)."""
    stages = {segment: partial_model.stage(segment, ids) for segment in segments}
    elapsed: dict[tuple[int, int], float] = {}

    @contextmanager
    def timing(segment: int, op: int) -> Iterator[None]:
        start = _now(ids.device)
        yield
        elapsed[segment, op] = _now(ids.device) - start

    for segment, stage in stages.items():
        inputs = [tensor.normal_() for tensor in partial_model.boundary_tensors(stage, output=False)] if segment else []
        with timing(segment, 0):
            stage.forward(0, inputs)
    for segment, stage in reversed(stages.items()):
        grads = [tensor.normal_() for tensor in partial_model.boundary_tensors(stage, output=True)]
        with timing(segment, 1):
            stage.backward_input(0, grads)
    for segment, stage in stages.items():
        with timing(segment, 2):
            stage.backward_weights(0)
    return elapsed


def time_machine(ranks: int) -> dict[str, float]:
    """Measures matmul rates, memory bandwidth, and the latency and bandwidth of collectives. Collective."""
    mesh = Mesh(ParallelConfig(pp=ranks))
    device = mesh.device

    def seconds(action: Callable[[], object], repeats: int = _REPEATS) -> float:
        mesh.all_reduce(torch.zeros(1))
        elapsed = []
        for _ in range(1 + repeats):
            start = _now(device)
            action()
            elapsed.append(_now(device) - start)
        return median(mesh.all_gather_object(median(elapsed[1:])))

    def rate(dtype: torch.dtype) -> float:
        side = 8192 if device.type == "cuda" else 1024 if dtype == torch.float32 else 256
        matrix = torch.rand(side, side, dtype=dtype, device=device)
        return float(2 * side**3 / seconds(lambda: matmul.mm(matrix, matrix)))

    weights = [torch.zeros(_LARGE // 8, device=device, requires_grad=True) for _ in range(32)]
    optimizer = torch.optim.AdamW(weights, fused=True)

    def update() -> None:
        for weight in weights:  # as in a step, gradients are new memory, whose first touch is slow on a CPU
            weight.grad = torch.ones_like(weight)
        torch.nn.utils.clip_grad_norm_(weights, 1e9)
        optimizer.step()
        optimizer.zero_grad()

    figures = {"flops": rate(torch.bfloat16), "fp32_flops": rate(torch.float32)}
    figures |= {"latency": 0.0, "bandwidth": 1e12, "sharding_slowdown": 1.0}
    figures["memory_bandwidth"] = UPDATE_PASSES * sum(weight.nbytes for weight in weights) / seconds(update)
    if ranks > 1:
        # An all-reduce is 2 × (ranks − 1) steps, each of which sends 1 / ranks of the tensor.
        small, large = (torch.zeros(size, device=mesh.comm_device) for size in (ranks, _LARGE // ranks * ranks))
        part = large[: len(large) // ranks].clone()

        def scatter_and_gather() -> None:
            dist.reduce_scatter(part, list(large.chunk(ranks)))
            dist.all_gather(list(large.chunk(ranks)), part)

        replicas = Mesh(ParallelConfig(dp=ranks)).submesh("dp").get_group()

        def all_reduce_in_buckets() -> None:
            for handle in start_grad_all_reduce(weights, replicas):
                handle.wait()

        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        figures["latency"] = seconds(lambda: dist.all_reduce(small), 50) / (2 * (ranks - 1))
        whole = seconds(all_reduce_in_buckets) * large.nbytes / sum(weight.nbytes for weight in weights)
        figures["bandwidth"] = large.nbytes / ranks * 2 * (ranks - 1) / whole
        figures["sharding_slowdown"] = seconds(scatter_and_gather) / whole
    return figures


def _now(device: torch.device) -> float:
    """Returns the time in seconds once the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
