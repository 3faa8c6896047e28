"""The cost of vocabulary parallelism, which takes the embedding and the head out of the stages."""

from dataclasses import replace

from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.partition import PassTimes
from fullpipe.costs.profile import Profile, Segment, WeightGroup


def without_vocabulary(profile: Profile) -> Profile:
    """Returns the profile of what is left to the stages.

    The embedding's forward stays, since it includes the prelude. The final norm is left out.
    """
    first, last = Segment(profile.segments[0].forward), Segment(activations=2 * profile.boundary_bytes)
    weights = tuple(weight for weight in profile.weights if not weight.vocabulary)
    return replace(profile.map_variants(lambda whole: (first, *whole[1:-1], last)), weights=weights)


def vocabulary_shards(profile: Profile, pp: int) -> list[WeightGroup]:
    """Returns one pipeline rank's shards of the embedding and the head, which belong to no segment."""

    def shard(weight: WeightGroup) -> WeightGroup:
        optimizers = tuple((state // pp, scratch // pp) for state, scratch in weight.optimizers)
        return WeightGroup._make(((), *(size // pp for size in weight[1:5]), True, optimizers, 0))

    return [shard(weight) for weight in profile.weights if weight.vocabulary]


def vocabulary_op_seconds(model: CostModel, profile: Profile, embedding: PassTimes, head: PassTimes) -> list[float]:
    """Returns the times of the ops E, S, C, T and G for one micro-batch, given those of the unsharded layers."""
    pp = model.config.parallel.pp
    trains_head = any(w.grad_bytes for w in profile.weights if w.vocabulary and profile.blocks + 1 in w.owners)
    weight_grad = sum(head) * trains_head / 3  # one of a trained head's three matmuls
    copying = model.memory_seconds(2 * profile.boundary_bytes)
    return [copying / pp, (sum(head) - weight_grad) / pp, copying * pp, weight_grad / pp, sum(embedding[1:]) / pp]
