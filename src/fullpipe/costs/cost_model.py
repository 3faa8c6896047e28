"""How long computation and communication take for one configuration on one cluster."""

from dataclasses import dataclass

from fullpipe.config import PipelineConfig
from fullpipe.costs.hardware.cluster import Cluster, Link
from fullpipe.costs.profile import PassWork, WeightGroup

# In units of a weight's size: fused AdamW reads four tensors and writes three, and clipping makes three passes.
UPDATE_PASSES = 10
_REFRESH_PASSES = 3  # in units of a bf16 working copy, which is written from fp32
BUCKET_BYTES = 32 << 20  # of gradients that are copied together and all-reduced over the replicas at once


@dataclass(frozen=True)
class CostModel:
    """The times of kernels and collectives under a normalized config. Sizes are in bytes.

    Tensor-parallel ranks are adjacent, then come expert-parallel ones, the other replicas, and the pipeline.
    """

    cluster: Cluster
    config: PipelineConfig

    def link(self, span: int) -> Link:
        """Returns the slowest link within a process group that spans this many neighbouring ranks."""
        return self.cluster.slowest_link(span, self.config.parallel.ranks)

    def compute_seconds(self, work: PassWork) -> float:
        """Returns a pass's measured time, or else its arithmetic plus memory traffic, at least its launch overhead."""
        if work.seconds is not None:
            return work.seconds
        cluster, model = self.cluster, self.config.model
        arithmetic = work.flops / (cluster.peak_flops(model.dtype) * cluster.matmul_efficiency)
        return max(arithmetic + self.memory_seconds(work.memory_bytes), work.ops * cluster.op_seconds)

    def memory_seconds(self, size: float) -> float:
        return size / (self.cluster.memory_bandwidth * self.cluster.memory_efficiency)

    def p2p_seconds(self, size: float) -> float:
        """Returns the time of a message between stages: each tp rank sends a shard, and the receivers all-gather."""
        parallel = self.config.parallel
        sending = self.cluster.send_seconds(self.link(parallel.ranks), size / parallel.tp)
        return sending + self.cluster.all_gather_seconds(self.link(parallel.tp), parallel.tp, size)

    def link_busy_seconds(self, size: float) -> float:
        """Returns the part of `p2p_seconds` during which the link can carry no other message."""
        link = self.link(self.config.parallel.ranks)
        return self.cluster.send_seconds(link, size / self.config.parallel.tp) - link.latency

    def dp_collective_seconds(self, size: float, weight: WeightGroup) -> float:
        """Returns the time of an all-gather or reduce-scatter among a weight's replicas, with its buffer copies."""
        parallel, ranks = self.config.parallel, self.num_replicas(weight)
        slowdown = self.cluster.sharding_slowdown if parallel.fsdp else 1.0
        seconds = self.cluster.all_gather_seconds(self.link(parallel.tp * parallel.dp), ranks, size)
        return (seconds * slowdown + self.memory_seconds(size * (1 + parallel.fsdp))) * (ranks > 1)

    def update_seconds(self, grad_bytes: float, copy_bytes: float) -> float:
        """Returns the time of an optimizer step on the device, and of refreshing the bf16 working copies."""
        return self.memory_seconds(UPDATE_PASSES * grad_bytes + _REFRESH_PASSES * copy_bytes)

    def tied_all_reduce_seconds(self, size: float) -> float:
        """Returns the time to sum a tied weight's gradient between the first and the last pipeline rank."""
        parallel = self.config.parallel
        shards = parallel.dp if parallel.fsdp else 1
        return 2 * self.cluster.all_gather_seconds(self.link(parallel.ranks), 2, size / shards)

    def num_replicas(self, weight: WeightGroup) -> int:
        return self.config.parallel.replicas(of_experts=weight.experts > 0)
