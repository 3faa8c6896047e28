"""The cost of offloading activations or the optimizer to host memory."""

from fullpipe.costs.cost_model import UPDATE_PASSES
from fullpipe.costs.hardware.cluster import Cluster

_HOST_BANDWIDTH = 20e9  # assumed: what one rank gets of its host's memory bandwidth
_PAGEABLE = 0.5  # assumed: the relative speed of a copy from memory that is not pinned


def host_copy_seconds(cluster: Cluster, size: float) -> float:
    """Returns the time to copy this many bytes between a device and pinned host memory, one way."""
    return size / (cluster.host_bandwidth * cluster.link_efficiency)


def host_update_seconds(cluster: Cluster, grad_bytes: float) -> float:
    """Returns the time to copy gradients to the host, step the optimizer there, and copy the weights back."""
    return 2 * host_copy_seconds(cluster, grad_bytes) / _PAGEABLE + UPDATE_PASSES * grad_bytes / _HOST_BANDWIDTH
