"""The cost of expert parallelism's all-to-alls, and how much of it overlapping two ops hides."""

from typing import Any

from fullpipe.config import PipelineConfig
from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.profile import PassWork

_USUAL_OVERLAP_GAIN = 0.2  # of a pair of ops' time, where the size of the tokens is not known


def all_to_all_bytes(model: CostModel, work: PassWork, experts_per_token: int) -> float:
    """Returns the bytes that a rank sends in one pass's dispatch and combine, if the routers are balanced."""
    ep, tp = model.config.parallel.ep, model.config.parallel.tp
    return 2 * work.routed_bytes * (ep - 1) * (1 - (1 - 1 / (ep * tp)) ** experts_per_token)


def all_to_all_seconds(model: CostModel, work: PassWork, experts_per_token: int) -> float:
    """Returns the time of one pass's dispatch and combine. Traffic inside and between nodes flows at once."""
    if not (size := all_to_all_bytes(model, work, experts_per_token)):
        return 0.0
    cluster, parallel = model.cluster, model.config.parallel
    peers = near_peers = parallel.ep - 1
    if model.link(parallel.ep * parallel.tp) is not cluster.inside:
        near_peers = min(peers, max(0, cluster.gpus_per_node // parallel.tp - 1))
    links = (cluster.inside, near_peers), (cluster.between, peers - near_peers)
    return max(cluster.send_seconds(link, size * count / peers) + 2 * link.latency for link, count in links if count)


def overlap_gain(config: PipelineConfig, table: Any, has_shape: bool) -> float | None:
    """Returns the share of two paired ops' time that overlapping their all-to-alls hides, or None if none are paired.

    A pair hides the lesser of its communication and its computation, which come from the stages' cost `table`.
    Resharding and offload plan for one op at a time, which rules pairs out.
    """
    if config.parallel.ep == 1 or config.parallel.reshard or config.memory.offload:
        return None
    share = float(table.ep_seconds.sum() / table.load.sum())
    return min(share, 1 - share) if has_shape else _USUAL_OVERLAP_GAIN
