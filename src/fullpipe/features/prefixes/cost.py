"""The cost of tokens, of slices and of shared prefixes. Later tokens attend to more, so go in shorter slices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from fullpipe.costs.cost_model import CostModel
from fullpipe.costs.profile import PassWork, Profile, Segment
from fullpipe.limits import MIN_SLICE_TOKENS

Array = Any

_WEIGHT_PASSES = (1, 1, 4)  # over a working copy's size in F, B and W, which reads and writes an fp32 gradient


class SliceShares(NamedTuple):
    """Each slice's share of a row's tokens and of its time."""

    tokens: tuple[float, ...]
    skew: tuple[tuple[float, float, float], ...]  # as `Costs` takes it


@dataclass(frozen=True)
class TokenCosts:
    """The whole model's cost of training on one token, in an arbitrary unit."""

    token: float
    label: float  # on top, for a token that passes the head
    pairs: tuple[tuple[int | None, float], ...] = ()  # for each window, the cost of one query meeting one key

    def attention(self, seen: Array) -> Array:
        """Returns the attention cost of tokens that are the `seen`-th of their document, counting from 1."""
        return sum((cost * np.minimum(seen, window or seen) for window, cost in self.pairs), np.zeros(seen.shape))

    def slice_bounds(self, seen: Array, labelled: Array, slices: int, first: int = 0) -> list[int]:
        """Returns the first column of each of `slices` equally costly slices, and then the row length.

        `seen` is each token's position in its document, from 1; both arrays are [rows, length]. The first slice takes
        at least `first` columns. There must be room for the others.
        """
        length, work = seen.shape[1], (self.token + self.label * labelled + self.attention(seen)).sum(0)
        middles, cuts = work.cumsum() - work / 2, [0]
        for index, even in enumerate(middles.searchsorted(work.sum() * np.arange(1, slices) / slices), start=1):
            earliest, latest = max(cuts[-1] + MIN_SLICE_TOKENS, first), length - MIN_SLICE_TOKENS * (slices - index)
            cuts.append(min(max(int(even), earliest), latest))
        return [*cuts, length]

    @lru_cache(maxsize=64)  # noqa: B019  a planner has one
    def slice_shares(self, length: int, document: int, slices: int) -> SliceShares:
        """Returns the slices' shares for a row that is packed with documents of length `document`.

        Attention takes twice as long in B as in F, and has no part in W.
        """
        length = max(length, MIN_SLICE_TOKENS * slices)
        seen = 1 + np.arange(length)[None] % max(1, document)
        cuts = self.slice_bounds(seen, np.ones(seen.shape), slices)
        linear = np.diff(cuts) * (self.token + self.label)
        attention = np.add.reduceat(self.attention(seen)[0], cuts[:-1])
        f, b, w = ((work / work.mean()).tolist() for work in (linear + attention, linear + 2 * attention, linear))
        return SliceShares(tuple((np.diff(cuts) / length).tolist()), tuple(zip(f, b, w, strict=True)))


class TrunkMemory(NamedTuple):
    """What a trunk takes on one rank, in tokens of a micro-batch: these are held once for each that is in flight."""

    per_token: float = 1.0
    reserved: float = 0.0  # by the plan, for the trunk's keys and values and their gradients


@dataclass(frozen=True)
class StepModel:
    """A rough model of a step's time and memory, by which its rows are dealt. An error in the time costs only time."""

    microbatches: int
    slices: int = 1
    pp: int = 1
    bubble: float = 0.0  # in units
    overhead: float = 0.0  # what a unit costs beside its tokens, since it reads all the weights
    has_trunk: bool = True
    planned_tokens: int = 0  # of a micro-batch, if a shape was given
    memory: tuple[TrunkMemory, ...] = (TrunkMemory(),)
    margin: float = 0.0  # the share of a micro-batch's activations that a trunk may add

    def time(self, costs: Array, trunk_cost: float = 0.0, trunk_units: int = 0) -> float:
        """Returns the time of a step whose micro-batches have these `costs`."""
        units = len(costs) * self.slices + trunk_units
        longest = max(costs.max() / self.slices, trunk_cost / max(trunk_units, 1)) + self.overhead
        return float(costs.sum() + trunk_cost + units * self.overhead + max(self.bubble, self.pp - units) * longest)

    def fits(self, trunk: int, tokens: float, room: int) -> bool:
        """Returns whether a trunk and micro-batches of `tokens` take no more than micro-batches of `room` tokens."""
        most = max(trunk * per_token - reserved for per_token, reserved in self.memory)
        return tokens <= room and tokens + most <= room * (1 + self.margin)

    def trunk_units(self, tokens: int, cost: float, costs: Array, room: int) -> int:
        """Returns the units to cut a trunk into: as long as the others, unless the overhead outweighs the bubble."""
        even = cost * self.slices / costs.max()
        worthwhile = math.sqrt(self.bubble * cost / self.overhead) if self.overhead else math.inf
        return max(math.ceil(tokens * self.slices / room), round(min(even, worthwhile, tokens / MIN_SLICE_TOKENS)))


def prefix_bytes(segments: Sequence[Segment]) -> int:
    """Returns what these segments hold beyond their activations for a micro-batch that later ones continue."""
    return sum(segment.kv_bytes + segment.kv_grad_bytes for segment in segments)


def shares_of_slices(profile: Profile, slices: int) -> SliceShares:
    """Returns the slices' shares of a row's tokens and time.

    The tokens are those of a row of one document, whose first slices are longest, and the time is a usual row's.
    """
    if slices == 1 or profile.token_costs is None:
        return SliceShares((1 / slices,) * slices, ())
    worst = profile.token_costs.slice_shares(profile.seq_len, profile.seq_len, slices)
    usual = profile.token_costs.slice_shares(profile.seq_len, profile.document_length, slices)
    return SliceShares(worst.tokens, usual.skew)


def sliced_profile(model: CostModel, profile: Profile, weight_bytes: Sequence[float]) -> Profile:
    """Returns the profile with the work of a mean slice, given the size of the weights that each segment reads.

    A slice has a part of the arithmetic, but all the ops and collectives, and it reads all the weights.
    """
    count = model.config.schedule.slices

    def slice_work(work: PassWork, weights: float) -> PassWork:
        reread = min(work.memory_bytes, weights) * (1 - 1 / count)
        return replace(
            work,
            flops=work.flops / count,
            memory_bytes=work.memory_bytes / count + reread,
            all_reduce_bytes=work.all_reduce_bytes / count,
            seconds=work.seconds and work.seconds / count + model.memory_seconds(reread),
            routed_bytes=work.routed_bytes / count,
        )

    @cache
    def slice_segment(segment: Segment, weights: float) -> Segment:
        f, b, w = (slice_work(work, weights * n) for work, n in zip(segment.passes, _WEIGHT_PASSES, strict=True))
        return segment._replace(forward=f, backward=b, weight=w, activations=segment.activations + segment.kv_bytes)

    return replace(
        profile,
        segments=tuple(map(slice_segment, profile.segments, weight_bytes)),
        recomputed=tuple(map(slice_segment, profile.recomputed, weight_bytes)),
        prelude=slice_segment(profile.prelude, 0),
    )
