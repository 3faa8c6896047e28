"""This process's place among the ranks, and the groups through which they agree.

Ranks are ordered (pp, dp, tp): a tensor-parallel group shares a node, and the pipeline runs across nodes.
"""

import atexit
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fullpipe.config import ParallelConfig
from fullpipe.distributed import backend, gloo, warming
from fullpipe.errors import FullpipeError, check_count
from fullpipe.launch import slurm, torchrun, watchdog

T = TypeVar("T")

_AXES = ("pp", "dp", "tp")
_EXPERT_AXES = ("pp", "edp", "ep", "tp")  # "edp" runs over the replicas that have the same experts


class Mesh:
    """Starts the process group if none is there. A single process needs none."""

    def __init__(self, parallel: ParallelConfig | int, *sizes: Any) -> None:
        if not isinstance(parallel, ParallelConfig):
            parallel = ParallelConfig(parallel, *sizes)
        pp, tp, dp, fsdp, ep = parallel.pp, parallel.tp, parallel.dp, parallel.fsdp, parallel.ep
        check_count("ep", ep)
        if isinstance(dp, int) and dp % ep:
            raise FullpipeError(
                f"ep={ep} spreads the experts over some of the dp={dp} replicas; make dp a multiple of it."
            )
        self.size, self._timeout = _world_size(pp, tp, dp), watchdog.ACTIVITY.timeout
        self.pp, self.tp, self.dp, self.fsdp = pp, tp, dp, fsdp and dp > 1
        self.device, self.local_size = backend.select_device(), int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        if self.size > 1 and not dist.is_initialized():
            # Messages and each kind of reduction have a communicator of their own. NCCL rules out a deadlock between
            # communicators only if it may order their kernels.
            os.environ.setdefault(backend.LAUNCH_ORDER, "1")
            _start_group(self.device)
        elif self.size > 1 and torchrun.under_torchrun():
            torchrun.start_supervisor()
        self.rank = dist.get_rank() if self.size > 1 else 0
        self.pp_rank, self.dp_rank, self.tp_rank = self.rank // (dp * tp), self.rank // tp % dp, self.rank % tp
        self.ep, self.ep_rank = ep, self.dp_rank % ep
        self._nccl = self.size > 1 and "nccl" in dist.get_backend_config()
        self.comm_device = self.device if self._nccl else torch.device("cpu")  # where a tensor must be to be sent
        # Small facts travel between hosts on Gloo, so that exchanging them never waits for a GPU.
        self.control_group = dist.group.WORLD if self.size > 1 else None
        if self._nccl:
            self.control_group = _group(dist.group.WORLD, tuple(range(self.size)), "gloo")
            _extend_group_timeout(self.control_group)
        if tp * dp > 1:
            self._dense_mesh = _device_mesh(dist.group.WORLD, self.device.type, (pp, dp, tp), _AXES, self._nccl)
            for name in (name for name, size in (("tp", tp), ("dp", dp)) if size > 1):
                self._warm_up(self.submesh(name).get_group())
        if ep > 1:
            shape = pp, dp // ep, ep, tp
            self._expert_mesh = _device_mesh(dist.group.WORLD, self.device.type, shape, _EXPERT_AXES, self._nccl)
            for name in ("edp", "ep"):
                self._warm_up(self.submesh(name).get_group())
            warming.warm_up_all_to_all(self.submesh("ep").get_group(), self.comm_device)
        if self.size > 1:
            self._warm_up(dist.group.WORLD, bulk=False)
            self._survey_gpus()
        if tp > 1:
            self._warn_of_slow_links()

    def submesh(self, *names: str) -> DeviceMesh:
        """The ranks that differ from this one only along these axes."""
        return (self._expert_mesh if {"ep", "edp"} & set(names) else self._dense_mesh)[names]

    def replica_index_and_count(self, of_experts: bool) -> tuple[int, int]:
        """This rank's place among those that have copies of a weight, or shards of it, and their number."""
        return (self.dp_rank // self.ep, self.dp // self.ep) if of_experts else (self.dp_rank, self.dp)

    def global_rank_of(self, pp_rank: int) -> int:
        """The global rank of a rank of this pipeline."""
        return self.rank + (pp_rank - self.pp_rank) * self.dp * self.tp

    def ranks_at(self, pp_rank: int) -> list[int]:
        """The global ranks at one place in the pipeline, of all replicas."""
        width = self.dp * self.tp
        return list(range(pp_rank * width, (pp_rank + 1) * width))

    def pipeline_group(self, pp_ranks: tuple[int, ...]) -> dist.ProcessGroup | None:
        """Some ranks of this pipeline. Every rank must ask for the same groups in the same order, members or not."""
        if len(pp_ranks) == self.size:
            if self.size > 1 and self.comm_device.type == "cuda":
                self._warm_up(dist.group.WORLD)
            return dist.group.WORLD
        width = self.dp * self.tp
        groups = [_group(dist.group.WORLD, tuple(r * width + i for r in pp_ranks), None) for i in range(width)]
        if (group := groups[self.rank % width]) is not None:
            self._warm_up(group)
        return group

    def activate_timeout(self) -> None:
        """Put the timeout that this mesh was made under back in force, since another pipeline may have run."""
        watchdog.ACTIVITY.timeout = self._timeout

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        self.activate_timeout()
        if self.control_group is None:
            return [value]
        values: list[Any] = [None] * self.size
        with watchdog.enforce_timeout("an exchange between the ranks"):
            dist.all_gather_object(values, value, group=self.control_group)
        return values

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a small tensor over all ranks."""
        self.activate_timeout()
        if self.size > 1:
            with watchdog.enforce_timeout("a sum over the ranks"):
                dist.all_reduce(tensor, group=self.control_group if tensor.is_cpu else None)
        return tensor

    def all_reduce_async(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Start summing a small CPU tensor over all ranks. The result waits for the sum, and gives it."""
        handle = dist.all_reduce(tensor, group=self.control_group, async_op=True) if self.size > 1 else None

        def wait() -> torch.Tensor:
            self.activate_timeout()
            if handle is not None:
                with watchdog.enforce_timeout("a sum over the ranks"):
                    watchdog.wait(handle)
            return tensor

        return wait

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If any rank refuses its input within this, all raise, and none is left waiting."""
        refusal = None
        try:
            yield
        except FullpipeError as error:
            refusal = error
        messages = [message for message in self.all_gather_object(refusal and str(refusal)) if message]
        if messages:
            raise refusal or FullpipeError(messages[0])

    def _warm_up(self, group: dist.ProcessGroup | None, bulk: bool = True) -> None:
        """NCCL blocks to make a communicator at its first use, which must not happen among pending receives."""
        _extend_group_timeout(group)
        dist.all_reduce(torch.zeros(1, device=self.comm_device), group=group)
        if bulk and self.comm_device.type == "cuda":
            _warm_collectives(group, self.comm_device)
        gloo.deprioritize_network_threads()

    def _survey_gpus(self) -> None:
        gpus = self.all_gather_object(backend.gpu_uuid(self.device))
        if self.device.type == "cuda":  # a node's other ranks take nothing from this one if it cannot see their GPUs
            self.local_size = backend.count_ranks_on_visible_gpus(gpus)
        several = self.pp > 1 or (self.tp > 1 and self.dp > 1)  # each link of a pipeline has a communicator
        if self.rank == 0 and (warning := backend.backend_warning(gpus, self._nccl, several)):
            warnings.warn(warning, stacklevel=5)

    def _warn_of_slow_links(self) -> None:
        nodes = self.all_gather_object((socket.gethostname(), os.environ.get("GROUP_RANK")))
        split = [start for start in range(0, self.size, self.tp) if len(set(nodes[start : start + self.tp])) > 1]
        if split and self.rank == 0:
            warnings.warn(
                f"the tensor-parallel group of ranks {split[0]} to {split[0] + self.tp - 1} spans nodes, so every "
                f"block's all-reduces cross the slow link; use a tp that divides the {nodes.count(nodes[split[0]])} "
                "ranks of a node, and pp between nodes.",
                stacklevel=5,
            )


def _backend_timeout() -> timedelta:
    """The backend's own limit is a last resort: it comes after the watchdog's, which can name the rank at fault."""
    return timedelta(seconds=min(watchdog.ACTIVITY.longest_timeout, 1e8) + 60)


def _extend_group_timeout(group: dist.ProcessGroup | None) -> None:
    """Pipelines use the same groups, so a group's limit suits the longest of their timeouts."""
    if group is not None and watchdog.ACTIVITY.longest_timeout > watchdog.DEFAULT_TIMEOUT:
        group.set_timeout(_backend_timeout())


def _start_group(device: torch.device) -> None:
    if torchrun.under_torchrun():
        heartbeats = torchrun.start_supervisor().heartbeats
        store, rank, size = heartbeats.group_store(), heartbeats.rank, heartbeats.size
    else:
        shared, rank, size = next(dist.rendezvous("env://", timeout=_backend_timeout()))  # type: ignore[attr-defined]
        store = dist.PrefixStore("fullpipe", shared)  # type: ignore[attr-defined]
    name = backend.agree_on_backend(store, rank, size, device)
    dist.init_process_group(name, timeout=_backend_timeout(), store=store, rank=rank, world_size=size)
    atexit.register(_shut_down)


def _world_size(pp: int, tp: int, dp: int) -> int:
    for name, size in (("pp", pp), ("tp", tp), ("dp", dp)):
        check_count(name, size)
    if pp * tp * dp > 1:  # tasks that each build a pipeline of one rank are jobs of their own
        slurm.export_rank_variables()
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if world != pp * tp * dp:
        raise FullpipeError(
            f"the world size is {world}, but pp={pp} × tp={tp} × dp={dp} needs {pp * tp * dp} ranks; "
            f"start that many (torchrun --nproc-per-node {pp * tp * dp}) or make the three multiply to {world}."
        )
    return world


# Groups are kept for as long as their world, so that building many pipelines does not pile them up.
@cache
def _group(world: dist.ProcessGroup, ranks: tuple[int, ...], name: str | None) -> dist.ProcessGroup | None:
    group: dist.ProcessGroup = dist.new_group(list(ranks), timeout=_backend_timeout(), backend=name)
    return group if dist.get_rank() in ranks else None


@cache
def _device_mesh(
    world: dist.ProcessGroup, device_type: str, shape: tuple[int, ...], axes: tuple[str, ...], nccl: bool
) -> DeviceMesh:
    # Left to itself, a mesh of GPUs may take NCCL, which ranks that share a GPU cannot use.
    backends: Any = None if nccl else dict.fromkeys(axes, "gloo")
    mesh = init_device_mesh(device_type, shape, mesh_dim_names=axes, backend_override=backends)
    for group in mesh.get_all_groups():
        if group is not world:
            group.set_timeout(_backend_timeout())  # a new group does not inherit it
    return mesh


_warm_collectives = cache(warming.warm_up_collectives)


def _shut_down() -> None:
    _warm_collectives.cache_clear()
    _group.cache_clear()
    _device_mesh.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
