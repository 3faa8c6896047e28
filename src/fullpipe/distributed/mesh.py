"""The device mesh: this process's coordinates among the ranks, and their process groups.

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
    """This rank's coordinates, device and process groups. It starts torch.distributed if several ranks need that."""

    def __init__(self, parallel: ParallelConfig) -> None:
        pp, tp, dp, ep = parallel.pp, parallel.tp, parallel.dp, parallel.ep
        check_count("ep", ep)
        if isinstance(dp, int) and dp % ep:
            raise FullpipeError(
                f"ep={ep} spreads the experts over some of the dp={dp} replicas; make dp a multiple of it."
            )
        self.size, self._timeout = _checked_world_size(pp, tp, dp), watchdog.ACTIVITY.timeout
        self.pp, self.tp, self.dp = pp, tp, dp
        self.fsdp = parallel.fsdp and dp > 1
        self.device, self.local_size = backend.select_device(), int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        # Each link of a pipeline and each kind of reduction has a communicator of its own.
        self._several_communicators = pp > 1 or (tp > 1 and dp > 1) or ep > 1
        backend.require_launch_order(self._several_communicators)
        self._links: dict[int, dist.ProcessGroup] = {}  # by the peer's pipeline rank
        if self.size > 1 and not dist.is_initialized():
            _init_process_group(self.device)
        elif self.size > 1 and torchrun.under_torchrun():
            torchrun.start_supervisor()
        self.rank = dist.get_rank() if self.size > 1 else 0
        self.pp_rank = self.rank // (dp * tp)
        self.dp_rank, self.tp_rank = self.rank // tp % dp, self.rank % tp
        self.ep, self.ep_rank = ep, self.dp_rank % ep
        self._nccl = self.size > 1 and "nccl" in dist.get_backend_config()
        self.comm_device = self.device if self._nccl else torch.device("cpu")  # where a tensor must be to be sent
        # Small objects are exchanged over Gloo, so that exchanging them never waits for a GPU.
        self.control_group = dist.group.WORLD if self.size > 1 else None
        if self._nccl:
            self.control_group = _cached_group(dist.group.WORLD, tuple(range(self.size)), "gloo", "control")
            _extend_group_timeout(self.control_group)
        self._tp_control_group = None
        if tp > 1:
            groups = (tuple(range(start, start + tp)) for start in range(0, self.size, tp))
            found = [_cached_group(dist.group.WORLD, ranks, "gloo", "control") for ranks in groups]
            self._tp_control_group = found[self.rank // tp]
            _extend_group_timeout(self._tp_control_group)
        if tp * dp > 1:
            self._dense_mesh = _cached_device_mesh(dist.group.WORLD, self.device.type, (pp, dp, tp), _AXES, self._nccl)
            for name in (name for name, size in (("tp", tp), ("dp", dp)) if size > 1):
                self._warm_up(self.submesh(name).get_group())
        if ep > 1:
            shape = pp, dp // ep, ep, tp
            self._expert_mesh = _cached_device_mesh(dist.group.WORLD, self.device.type, shape, _EXPERT_AXES, self._nccl)
            for name in ("edp", "ep"):
                self._warm_up(self.submesh(name).get_group())
            warming.warm_up_all_to_all(self.submesh("ep").get_group(), self.comm_device)
        if self.size > 1:
            self._warm_up(dist.group.WORLD, bulk=False)
            self._check_gpu_sharing()
        if tp > 1:
            self._warn_if_tp_spans_nodes()

    def submesh(self, *names: str) -> DeviceMesh:
        """Returns the DeviceMesh of the ranks that differ from this one only along the named axes."""
        return (self._expert_mesh if {"ep", "edp"} & set(names) else self._dense_mesh)[names]

    def replica_index_and_count(self, of_experts: bool) -> tuple[int, int]:
        """Returns this rank's index among the replicas of a dense or expert weight, and their number."""
        return (self.dp_rank // self.ep, self.dp // self.ep) if of_experts else (self.dp_rank, self.dp)

    def global_rank_of(self, pp_rank: int) -> int:
        """Returns the global rank of the process at `pp_rank` in this rank's pipeline."""
        return self.rank + (pp_rank - self.pp_rank) * self.dp * self.tp

    def ranks_at(self, pp_rank: int) -> list[int]:
        """Returns the global ranks of all processes at `pp_rank`, over all dp and tp ranks."""
        width = self.dp * self.tp
        return list(range(pp_rank * width, (pp_rank + 1) * width))

    def pipeline_group(self, pp_ranks: tuple[int, ...]) -> dist.ProcessGroup | None:
        """Returns the process group of these ranks of this pipeline, or None if this rank is no member.

        Every rank must ask for the same groups in the same order, members or not.
        """
        if len(pp_ranks) == self.size:
            if self.size > 1 and self.comm_device.type == "cuda":
                self._warm_up(dist.group.WORLD)
            return dist.group.WORLD
        if (group := self._group_in_pipeline(pp_ranks, "collectives")) is not None:
            self._warm_up(group)
        return group

    def connect(self, low: int, high: int) -> None:
        """Gives two pipeline ranks an NCCL group of their own, so that other links' messages do not queue behind them.

        Every rank must connect the same pairs in the same order, members or not.
        """
        if self._nccl and (group := self._group_in_pipeline((low, high), "messages")) is not None:
            _extend_group_timeout(group)
            self._links[low + high - self.pp_rank] = group

    def isend(self, tensor: torch.Tensor, pp_rank: int) -> Any:
        """Starts sending a tensor on `comm_device` to a rank of this pipeline, and returns the handle."""
        return self._post(dist.isend, tensor, pp_rank)

    def irecv(self, tensor: torch.Tensor, pp_rank: int) -> Any:
        """Starts receiving into a tensor on `comm_device` from a rank of this pipeline, and returns the handle."""
        return self._post(dist.irecv, tensor, pp_rank)

    def activate_timeout(self) -> None:
        """Restores the watchdog timeout that this mesh was made under, since another pipeline may have run."""
        watchdog.ACTIVITY.timeout = self._timeout

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every rank's `value`, in rank order. Collective."""
        self.activate_timeout()
        if self.control_group is None:
            return [value]
        values: list[Any] = [None] * self.size
        with watchdog.enforce_timeout("an exchange between the ranks"):
            dist.all_gather_object(values, value, group=self.control_group)
        return values

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums a small tensor over all ranks in place, and returns it."""
        self.activate_timeout()
        if self.size > 1:
            with watchdog.enforce_timeout("a sum over the ranks"):
                dist.all_reduce(tensor, group=self.control_group if tensor.is_cpu else None)
        return tensor

    def is_same_in_tp_group(self, number: int) -> bool:
        """Returns whether all of this rank's tensor-parallel group give this number. It waits for no GPU."""
        extremes = torch.tensor([number, -number], device="cpu")
        if self._tp_control_group is not None:
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self._tp_control_group)
        return not extremes.sum()

    def all_reduce_async(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Starts summing a small CPU tensor over all ranks. Returns a function that waits and gives the sum."""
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
        """Raises a FullpipeError on all ranks if the block raised one on any, so that no rank is left waiting."""
        refusal = None
        try:
            yield
        except FullpipeError as error:
            refusal = error
        messages = [message for message in self.all_gather_object(refusal and str(refusal)) if message]
        if messages:
            raise refusal or FullpipeError(messages[0])

    def _group_in_pipeline(self, pp_ranks: tuple[int, ...], purpose: str) -> dist.ProcessGroup | None:
        """Makes a group of these ranks in every pipeline, and returns this rank's, or None if it is in none."""
        width = self.dp * self.tp
        members = (tuple(rank * width + index for rank in pp_ranks) for index in range(width))
        return [_cached_group(dist.group.WORLD, ranks, None, purpose) for ranks in members][self.rank % width]

    def _post(self, operation: Callable[..., Any], tensor: torch.Tensor, pp_rank: int) -> Any:
        peer = self.global_rank_of(pp_rank)
        if not self._nccl:
            return operation(tensor, peer)
        # A batched op runs on its group's communicator. For an unbatched one torch would make another, and warn.
        (handle,) = dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer, self._links.get(pp_rank))])
        return handle

    def _warm_up(self, group: dist.ProcessGroup | None, bulk: bool = True) -> None:
        """Creates a group's communicator now: NCCL blocks for that at first use, which pending receives forbid."""
        _extend_group_timeout(group)
        dist.all_reduce(torch.zeros(1, device=self.comm_device), group=group)
        if bulk and self.comm_device.type == "cuda":
            _warm_collectives(group, self.comm_device)
        gloo.deprioritize_network_threads()

    def _check_gpu_sharing(self) -> None:
        """Counts the ranks that compete for this rank's GPUs, and warns if the backend does not suit them."""
        gpus = self.all_gather_object(backend.gpu_uuid(self.device))
        if self.device.type == "cuda":  # a node's other ranks take nothing from this one if it cannot see their GPUs
            self.local_size = backend.count_ranks_on_visible_gpus(gpus)
        if self.rank == 0 and (warning := backend.backend_warning(gpus, self._nccl, self._several_communicators)):
            warnings.warn(warning, stacklevel=5)

    def _warn_if_tp_spans_nodes(self) -> None:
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
    """Returns the backend's timeout, which is later than the watchdog's, since that can name the rank at fault."""
    return timedelta(seconds=min(watchdog.ACTIVITY.longest_timeout, 1e8) + 60)


def _extend_group_timeout(group: dist.ProcessGroup | None) -> None:
    """Raises a group's timeout to suit the longest of all pipelines', since they share their groups."""
    if group is not None and watchdog.ACTIVITY.longest_timeout > watchdog.DEFAULT_TIMEOUT:
        group.set_timeout(_backend_timeout())


def _init_process_group(device: torch.device) -> None:
    if torchrun.under_torchrun():
        heartbeats = torchrun.start_supervisor().heartbeats
        store, rank, size = heartbeats.group_store(), heartbeats.rank, heartbeats.size
    else:
        shared, rank, size = next(dist.rendezvous("env://", timeout=_backend_timeout()))  # type: ignore[attr-defined]
        store = dist.PrefixStore("fullpipe", shared)  # type: ignore[attr-defined]
    name = backend.agree_on_backend(store, rank, size, device)
    dist.init_process_group(name, timeout=_backend_timeout(), store=store, rank=rank, world_size=size)
    atexit.register(_shut_down)


def _checked_world_size(pp: int, tp: int, dp: int) -> int:
    """Returns the world size. Raises FullpipeError unless it is pp × tp × dp."""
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
def _cached_group(
    world: dist.ProcessGroup, ranks: tuple[int, ...], name: str | None, purpose: str
) -> dist.ProcessGroup | None:
    group: dist.ProcessGroup = dist.new_group(list(ranks), timeout=_backend_timeout(), backend=name)
    return group if dist.get_rank() in ranks else None


@cache
def _cached_device_mesh(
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
    _cached_group.cache_clear()
    _cached_device_mesh.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
