"""The machines that a plan is made for. Sizes are in bytes, times in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    """A connection between devices, in bytes a second and seconds."""

    bandwidth: float  # for one device, in one direction
    latency: float


@dataclass(frozen=True)
class Cluster:
    """The speed and memory of a cluster's devices, and of the links inside and between its nodes."""

    name: str
    memory: int
    flops: float  # the peak dense rate in bf16
    fp32_flops: float
    memory_bandwidth: float
    gpus_per_node: int
    inside: Link
    between: Link
    # The shares of each peak that real work reaches.
    matmul_efficiency: float = 1.0
    memory_efficiency: float = 1.0
    link_efficiency: float = 1.0
    unfused: float = 1.0  # below 1, the share of a block's memory traffic that compiling leaves, in place of the traced
    sharding_slowdown: float = 1.0  # an all-gather and a reduce-scatter, over the all-reduce that they add up to
    op_seconds: float = 1e-5  # what the host needs to start an op
    measured: bool = False  # whether the figures were taken on this machine
    host_bandwidth: float = 32e9  # between a device and pinned host memory, one way
    host_memory: int | None = None  # of a node. None is twice that of its devices.
    gpu: bool = True  # whether the devices are GPUs, and not a CPU's cores

    def host_memory_per_device(self, gpus: int) -> float:
        return 2 * self.memory if self.host_memory is None else self.host_memory / min(gpus, self.gpus_per_node)

    def peak_flops(self, dtype: object) -> float:
        """Returns the peak rate for the dtype named "bf16", and the fp32 rate for any other."""
        return self.flops if dtype == "bf16" else self.fp32_flops

    def slowest_link(self, span: int, gpus: int) -> Link:
        """Returns the slowest link within groups that each lie in a run of `span` of the job's `gpus` ranks."""
        on_one_node = gpus <= self.gpus_per_node or self.gpus_per_node % span == 0
        return self.inside if on_one_node else self.between

    def send_seconds(self, link: Link, size: float) -> float:
        return link.latency + size / (link.bandwidth * self.link_efficiency)

    def all_gather_seconds(self, link: Link, ranks: int, size: float, count: float = 1) -> float:
        """Returns the time of `count` ring all-gathers or reduce-scatters of `size` bytes in all.

        An all-reduce is one of each.
        """
        return (ranks - 1) * (count * link.latency + size / ranks / (link.bandwidth * self.link_efficiency))
