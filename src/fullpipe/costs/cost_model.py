"""Ranks laid over a cluster, and what their work and their messages take there."""

from dataclasses import dataclass

from fullpipe.costs.hardware.cluster import Cluster
from fullpipe.costs.profile import PassWork, WeightGroup

# In units of a weight's size: fused AdamW reads four tensors and writes three, and clipping makes three passes.
UPDATE_PASSES = 10
_REFRESH_PASSES = 3  # in units of a bf16 working copy, which is written from fp32
_HOST_BANDWIDTH = 20e9  # assumed: what one rank gets of its host's memory bandwidth
_PAGEABLE = 0.5  # assumed: the speed of a copy from memory that is not pinned
BUCKET_BYTES = 32 << 20  # of gradients that are copied together and summed over the replicas at once


@dataclass(frozen=True)
class CostModel:
    """Tensor-parallel groups are adjacent, then come expert-parallel ones, the other replicas, and the pipeline."""

    cluster: Cluster
    tp: int = 1
    pp: int = 1
    dp: int = 1
    fsdp: bool = False
    dtype: str = "bf16"
    stale: bool = False  # whether two versions of the trained weights are stashed
    vocab_parallel: bool = False
    compiled: bool = True
    slices: int = 1
    offload: bool = False
    offload_optimizer: bool = False
    reshard: bool = False
    optimizer: str = "adamw"
    ep: int = 1

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    def compute(self, work: PassWork) -> float:
        if work.seconds is not None:
            return work.seconds
        cluster = self.cluster
        arithmetic = work.flops / (cluster.peak_flops(self.dtype) * cluster.matmul_efficiency)
        return max(
            arithmetic + self.stream(work.memory_bytes * (cluster.unfused if self.compiled else 1)),
            work.ops * cluster.op_seconds,
        )

    def stream(self, size: float) -> float:
        return size / (self.cluster.memory_bandwidth * self.cluster.memory_efficiency)

    def exchange(self, work: PassWork) -> float:
        link = self.cluster.slowest_link(self.tp, self.gpus)
        return 2 * self.cluster.all_gather_seconds(link, self.tp, work.all_reduce_bytes, work.all_reduces)

    def hop(self, size: float) -> float:
        """Each tensor-parallel rank sends its piece, and the receivers put the pieces together."""
        cluster = self.cluster
        crossing = cluster.send_seconds(cluster.slowest_link(self.gpus, self.gpus), size / self.tp)
        return crossing + cluster.all_gather_seconds(cluster.slowest_link(self.tp, self.gpus), self.tp, size)

    def transfer(self, size: float) -> float:
        """The part of a hop in which its link can take no other message."""
        link = self.cluster.slowest_link(self.gpus, self.gpus)
        return self.cluster.send_seconds(link, size / self.tp) - link.latency

    def routed(self, work: PassWork, choices: int) -> float:
        """The bytes that leave a rank, there and back, if routers choose evenly."""
        return 2 * work.routed_bytes * (self.ep - 1) * (1 - (1 - 1 / (self.ep * self.tp)) ** choices)

    def route(self, work: PassWork, choices: int) -> float:
        if not (size := self.routed(work, choices)):
            return 0.0
        cluster, others = self.cluster, self.ep - 1
        whole = cluster.slowest_link(self.ep * self.tp, self.gpus) is cluster.inside
        near = others if whole else min(others, max(0, cluster.gpus_per_node // self.tp - 1))
        links = (cluster.inside, near), (cluster.between, others - near)
        return max(
            cluster.send_seconds(link, size * peers / others) + 2 * link.latency for link, peers in links if peers
        )

    def gather(self, size: float, weight: WeightGroup) -> float:
        """An all-gather or a reduce-scatter among a weight's replicas, with the copy to or from its buffer."""
        cluster, slowdown = self.cluster, self.cluster.sharding_slowdown if self.fsdp else 1.0
        ranks = self.replicas_of(weight)
        seconds = cluster.all_gather_seconds(cluster.slowest_link(self.tp * self.dp, self.gpus), ranks, size)
        return (seconds * slowdown + self.stream(size * (1 + self.fsdp))) * (ranks > 1)

    def trip(self, size: float) -> float:
        """To pinned host memory, or back."""
        return size / (self.cluster.host_bandwidth * self.cluster.link_efficiency)

    def update(self, trained: float, copied: float) -> float:
        if self.offload_optimizer:
            return 2 * self.trip(trained) / _PAGEABLE + UPDATE_PASSES * trained / _HOST_BANDWIDTH
        return self.stream(UPDATE_PASSES * trained + _REFRESH_PASSES * copied)

    def sum_tied(self, size: float) -> float:
        return 2 * self.cluster.all_gather_seconds(
            self.cluster.slowest_link(self.gpus, self.gpus), 2, size / self.shards
        )

    @property
    def shards(self) -> int:
        return self.dp if self.fsdp else 1

    @property
    def pairs_ops(self) -> bool:
        """Whether an F takes turns with the op beside it. Resharding and offload plan for one op at a time."""
        return self.ep > 1 and not (self.reshard or self.offload)

    def replicas_of(self, weight: WeightGroup) -> int:
        return self.dp // self.ep if weight.experts else self.dp

    def shards_of(self, weight: WeightGroup) -> float:
        """A shard is a run of whole experts, so more replicas than those gain nothing."""
        replicas = self.replicas_of(weight) if self.fsdp else 1
        return weight.experts / -(-weight.experts // replicas) if weight.experts else replicas
