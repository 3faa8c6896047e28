"""A model's first few blocks, which stand in for all of them. Trying a split takes time for each block."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fullpipe.costs.profile import Profile, Weight
from fullpipe.features.tensor.plan import TensorPlan
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tiny import shorten
from fullpipe.profiling.partial_model import kinds_of_segment, weights_of


@dataclass(frozen=True)
class StandIn:
    model: MetaModel
    places: Sequence[int]  # for each segment of the whole model, the one here that is built like it

    @classmethod
    def whole(cls, model: MetaModel) -> "StandIn":
        return cls(model, range(model.structure.blocks + 2))

    @classmethod
    def of(cls, model: MetaModel, config: Any, build: Callable[[Any], MetaModel]) -> "StandIn":
        """The whole model, unless a shorter one is seen to have the same blocks and weights."""
        kinds = kinds_of_segment(model)
        depth = max([1, *kinds[1:-1]]) + 1
        if 2 * depth <= model.structure.blocks and not (model.structure.bonds or model.structure.routers):
            with suppress(Exception):  # a config raises what it likes
                short = build(type(config).from_dict(shorten(config.to_dict(), depth)))
                found = cls(short, [*kinds[:-1], depth + 1])
                weights = found.weights(weights_of(short, TensorPlan())), weights_of(model, TensorPlan())
                if kinds_of_segment(short) == [*kinds[: depth + 1], depth + 1] and set(weights[0]) == set(weights[1]):
                    return found
        return cls.whole(model)

    def weights(self, own: Sequence[Weight]) -> tuple[Weight, ...]:
        """The whole model's."""
        head, last = self.places[-1], len(self.places) - 1
        if head == last:
            return tuple(own)
        found = []
        for weight in own:
            if len(weight.owners) == 1:
                found += [
                    weight._replace(owners=(n,)) for n, place in enumerate(self.places) if (place,) == weight.owners
                ]
            else:
                found.append(weight._replace(owners=tuple(last if n == head else n for n in weight.owners)))
        return tuple(found)

    def profile(self, own: Profile) -> Profile:
        plain, again = (tuple(segments[place] for place in self.places) for segments in (own.segments, own.recomputed))
        return replace(own, segments=plain, recomputed=again, weights=self.weights(own.weights))
