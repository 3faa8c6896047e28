"""A model's first few blocks as a stand-in for all, since checking a sharding takes time for each block."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fullpipe.costs.profile import Profile, WeightGroup
from fullpipe.features.tensor.plan import ShardingPlan
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tiny import truncate_layers
from fullpipe.profiling.partial_model import segment_kinds, weight_groups


@dataclass(frozen=True)
class ShortModel:
    """A truncated model, and the map that expands its profile to the whole model's."""

    model: MetaModel
    segment_map: Sequence[int]  # for each segment of the whole model, the one here that is built like it
    config: Any = None  # from which `model` was built, unless it is the whole

    @classmethod
    def whole(cls, model: MetaModel) -> "ShortModel":
        return cls(model, range(model.structure.blocks + 2))

    @classmethod
    def of(cls, model: MetaModel, config: Any, build: Callable[[Any], MetaModel]) -> "ShortModel":
        """Returns a shorter model from `build` if it has every kind of block and the same weights, else the whole."""
        kinds = segment_kinds(model)
        depth = max([1, *kinds[1:-1]]) + 1
        if 2 * depth <= model.structure.blocks and not (model.structure.constraints or model.structure.routers):
            with suppress(Exception):  # a config raises what it likes
                truncated = type(config).from_dict(truncate_layers(config.to_dict(), depth))
                short = build(truncated)
                found = cls(short, [*kinds[:-1], depth + 1], truncated)
                expanded = found.expand_weights(weight_groups(short, ShardingPlan()))
                same_weights = set(expanded) == set(weight_groups(model, ShardingPlan()))
                if segment_kinds(short) == [*kinds[: depth + 1], depth + 1] and same_weights:
                    return found
        return cls.whole(model)

    def expand_weights(self, weights: Sequence[WeightGroup]) -> tuple[WeightGroup, ...]:
        """Returns the whole model's weight groups, given the short model's."""
        head, last = self.segment_map[-1], len(self.segment_map) - 1
        if head == last:
            return tuple(weights)
        found = []
        for weight in weights:
            if len(weight.owners) == 1:
                alike = (n for n, place in enumerate(self.segment_map) if place in weight.owners)
                found += [weight._replace(owners=(n,)) for n in alike]
            else:
                found.append(weight._replace(owners=tuple(last if n == head else n for n in weight.owners)))
        return tuple(found)

    def expand_profile(self, profile: Profile) -> Profile:
        """Returns the whole model's profile, given the short model's."""
        expanded = profile.map_variants(lambda segments: tuple(segments[place] for place in self.segment_map))
        return replace(expanded, weights=self.expand_weights(profile.weights))
