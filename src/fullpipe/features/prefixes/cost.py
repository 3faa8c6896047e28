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
    """What a trunk takes on one rank, where 1 is a token's activations."""

    per_token: float = 1.0  # with its keys and values, and their gradients
    in_flight: float = 1.0  # the micro-batches that the rank holds at its peak
    reserved: float = 0.0  # by the plan


@dataclass(frozen=True)
class StepModel:
    """A rough model of a step's time and memory, by which its rows are dealt. An error in the time costs only time."""

    microbatches: int
    slices: int = 1
    pp: int = 1
    bubble: float = 0.0  # in units
    overhead: float = 0.0  # what a unit costs beside its tokens, since it reads all the weights
    max_trunk_units: int = 8
    runs_in_order: bool = True  # so that a prefix is held only while one of its micro-batches is
    planned_tokens: int = 0  # of a micro-batch, if a shape was given
    memory: tuple[TrunkMemory, ...] = (TrunkMemory(),)
    margin: float = 0.0  # the share of a micro-batch's activations that a trunk may add, or must leave

    def time(self, costs: Array, trunk: Sequence[float] = ()) -> float:
        """Returns the time of a step whose micro-batches have these `costs`, and whose trunk's units have those."""
        units = len(costs) * self.slices + len(trunk)
        longest = max((costs.max() / self.slices, *trunk)) + self.overhead
        return float(costs.sum() + sum(trunk) + units * self.overhead + max(self.bubble, self.pp - units) * longest)

    def fits(self, tokens: Array, held: Array, trunk: int, room: int) -> bool:
        """Returns whether a step takes no more memory than one whose micro-batches each have `room` tokens.

        Its own have `tokens`, and while each is in flight, `held` of the `trunk`'s tokens are too.
        """
        longest, limit = tokens.max(), room * (1 + self.margin)
        for size, in_flight, reserved in self.memory if trunk else ():
            straddled = 1 + (self.slices > 1) / in_flight  # a single slice in flight needs all of its prefix
            needed = min((tokens + held * size * straddled).max(), longest + trunk * size / in_flight)
            if needed > limit + reserved / in_flight:
                return False
        return bool(longest <= room)

    def trunk_units(self, tokens: int, cost: float, costs: Array, room: int) -> int:
        """Returns the units to cut prefixes into: as long as the others, unless the overhead outweighs the bubble."""
        even = cost * self.slices / costs.max()
        worthwhile = math.sqrt(self.bubble * cost / self.overhead) if self.overhead else math.inf
        most = min(2 * self.pp * self.slices, tokens / MIN_SLICE_TOKENS)
        return max(math.ceil(tokens * self.slices / room), round(min(even, worthwhile, most)))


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

    sliced = profile.map_variants(lambda segments: tuple(map(slice_segment, segments, weight_bytes)))
    return replace(sliced, prelude=slice_segment(profile.prelude, 0))
