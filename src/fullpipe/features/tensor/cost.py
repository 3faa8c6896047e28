"""The cost of tensor parallelism's collectives."""

from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.profile import PassWork


def all_reduce_seconds(model: CostModel, work: PassWork) -> float:
    tp = model.config.parallel.tp
    return 2 * model.cluster.all_gather_seconds(model.link(tp), tp, work.all_reduce_bytes, work.all_reduces)


def all_reduce_traffic(model: CostModel, size: float) -> float:
    """Returns the bytes that each rank sends in ring all-reduces of `size` bytes in all."""
    tp = model.config.parallel.tp
    return size * 2 * (tp - 1) / tp
