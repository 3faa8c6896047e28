"""A model's first few blocks, which stand in for all of them. Trying a split takes time for each block."""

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
    model: MetaModel
    segment_map: Sequence[int]  # for each segment of the whole model, the one here that is built like it

    @classmethod
    def whole(cls, model: MetaModel) -> "ShortModel":
        return cls(model, range(model.structure.blocks + 2))

    @classmethod
    def of(cls, model: MetaModel, config: Any, build: Callable[[Any], MetaModel]) -> "ShortModel":
        """The whole model, unless a shorter one is seen to have the same blocks and weights."""
        kinds = segment_kinds(model)
        depth = max([1, *kinds[1:-1]]) + 1
        if 2 * depth <= model.structure.blocks and not (model.structure.constraints or model.structure.routers):
            with suppress(Exception):  # a config raises what it likes
                short = build(type(config).from_dict(truncate_layers(config.to_dict(), depth)))
                found = cls(short, [*kinds[:-1], depth + 1])
                weights = (
                    found.expand_weights(weight_groups(short, ShardingPlan())),
                    weight_groups(model, ShardingPlan()),
                )
                if segment_kinds(short) == [*kinds[: depth + 1], depth + 1] and set(weights[0]) == set(weights[1]):
                    return found
        return cls.whole(model)

    def expand_weights(self, own: Sequence[WeightGroup]) -> tuple[WeightGroup, ...]:
        """The whole model's."""
        head, last = self.segment_map[-1], len(self.segment_map) - 1
        if head == last:
            return tuple(own)
        found = []
        for weight in own:
            if len(weight.owners) == 1:
                found += [
                    weight._replace(owners=(n,))
                    for n, place in enumerate(self.segment_map)
                    if (place,) == weight.owners
                ]
            else:
                found.append(weight._replace(owners=tuple(last if n == head else n for n in weight.owners)))
        return tuple(found)

    def expand_profile(self, own: Profile) -> Profile:
        plain, again = (
            tuple(segments[place] for place in self.segment_map) for segments in (own.segments, own.recomputed)
        )
        return replace(own, segments=plain, recomputed=again, weights=self.expand_weights(own.weights))
