"""Send tokens to their experts and back, in an order that follows from the op alone.

    F    for each stack:             counts, tokens out, experts, results back
    B    for each stack, last first: gradients out, the experts' B, gradients back
    W    the experts' deferred products, with no traffic

A recomputed block repeats its F's part first. A replica that has no such micro-batch still takes each of these steps
when it leaves the op, with no tokens of its own, since the others need its experts.
"""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from fullpipe.backward import deferred
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.features.experts import overlap as turns
from fullpipe.features.experts.all_to_all import AllToAll, DispatchPlan
from fullpipe.features.experts.local_experts import LocalExperts, RoutedTokens
from fullpipe.models import compat
from fullpipe.schedule import Kind, Op
from fullpipe.stages.stage import GraphInput

_ANCHOR = torch.zeros((), requires_grad=True)  # so that every exchange has its backward, on every replica


class _Step(NamedTuple):
    share: LocalExperts
    backward: bool


class _Served(NamedTuple):
    """What this rank's experts did for one micro-batch of each replica."""

    route: DispatchPlan
    nothing: Tensor  # the gradient of a replica without tokens
    inlets: tuple[GraphInput, GraphInput]
    edge: GradientEdge


@dataclass
class _Running:
    op: Op
    steps: deque[_Step] = field(default_factory=deque)
    again: bool = False  # whether the latest step is a recomputed block's forward


class Dispatcher:
    def __init__(self, mesh: Mesh, blocks_of: Mapping[int, range], recomputed: frozenset[int]) -> None:
        self._mesh, self._blocks_of, self._recomputed = mesh, blocks_of, recomputed
        self._wire = AllToAll(mesh, self._meanwhile)
        self.blocks: dict[LocalExperts, int] = {}  # in the order in which they run
        self.unshard_block: Callable[[int], None] = lambda block: None  # makes a block's weights whole
        self._served: dict[tuple[int, LocalExperts], _Served | None] = {}
        self._jobs: dict[tuple[int, int], list[deferred.Job]] = {}  # of steps that no stage's backward took
        self._now: _Running | None = None
        self._training = False

    def begin_step(self, training: bool) -> None:
        self._training, self._now, self._served, self._jobs = training, None, {}, {}

    def enter(self, op: Op) -> None:
        self._now = now = _Running(op)
        by_block = [[share for share, at in self.blocks.items() if at == block] for block in self._blocks_of[op.stage]]
        if op.kind is Kind.F:
            now.steps += (_Step(share, False) for shares in by_block for share in shares)
        elif op.kind is Kind.W:
            with torch.no_grad():
                for job in self._jobs.pop(op[1:], ()):
                    job()
        else:
            for shares in reversed(by_block):
                now.steps += (_Step(share, False) for share in shares if self.blocks[share] in self._recomputed)
                now.steps += (_Step(share, True) for share in reversed(shares))

    def leave(self) -> None:
        self._catch_up(None)
        self._now = None

    def run_experts(self, share: LocalExperts, routed: RoutedTokens) -> Tensor:
        """Outside an op the model generates, and then all ranks have the same tokens."""
        if self._now is not None:
            return cast(Tensor, _exchange(_ANCHOR, routed.hidden, routed.weights, routed.expert_indices, share, self))
        result = share.compute(routed)
        torch.distributed.all_reduce(result, group=self._mesh.submesh("ep").get_group())
        return result

    def forward(self, share: LocalExperts, routed: RoutedTokens | None) -> Tensor | None:
        op = self._start(_Step(share, False))
        found = self._wire.exchange_counts(
            routed, None if routed is None else share.destination_ranks(routed.expert_indices)
        )
        self._served[op.microbatch, share] = None
        if found is None:
            return None
        (route, routed), inlets, again = found, (GraphInput(), GraphInput()), op.kind is not Kind.F
        hidden, chosen, weights = self._wire.dispatch(route, routed)
        graph = self._training and (again or self.blocks[share] not in self._recomputed)
        # What the experts save is their own affair, and none of the recomputed block's.
        with torch.set_grad_enabled(graph), saved_tensors_hooks(Tensor.detach, _same) if again else nullcontext():
            result = share.compute(RoutedTokens(inlets[0].enter(hidden), chosen, inlets[1].enter(weights)))
        if graph:
            nothing = result.new_zeros(0, result.shape[1])
            self._served[op.microbatch, share] = _Served(route, nothing, inlets, get_gradient_edge(result))
        del hidden, chosen, weights
        return self._wire.combine(route, [result.detach()], len(routed.hidden))[0]

    def backward(self, share: LocalExperts, grad: Tensor | None) -> list[Tensor]:
        """The gradients of the tokens and of their weights."""
        op = self._start(_Step(share, True))
        if (served := self._served.pop((op.microbatch, share))) is None:
            return []
        grad = served.nothing if grad is None else grad
        compat.run_backward([served.edge], self._wire.dispatch(served.route, [grad]))
        grads = [inlet.grad for inlet in served.inlets if inlet.grad is not None]
        return self._wire.combine(served.route, grads, len(grad))

    def _start(self, step: _Step) -> Op:
        assert self._now is not None
        if step not in self._now.steps:
            raise FullpipeError(f"block {self.blocks[step.share]} calls its experts out of turn; use ep=1.")
        self._catch_up(step)
        self._now.steps.popleft()
        self._now.again = not step.backward and self._now.op.kind is not Kind.F
        return self._now.op

    def _catch_up(self, until: _Step | None) -> None:
        """Serve the others at the steps that this replica has passed over."""
        assert self._now is not None
        op, steps = self._now.op, self._now.steps
        while steps and steps[0] != until:
            share, backward = steps[0]
            self.unshard_block(self.blocks[share])
            with torch.no_grad(), deferred.deferring(self._jobs.setdefault(op[1:], []) if op.kind is Kind.B else None):
                (self.backward if backward else self.forward)(share, None)

    def _meanwhile(self) -> None:
        now, device = self._now, self._mesh.device
        may_give_way = now is not None and not now.again
        if now and now.op.kind is Kind.B:  # so that its W has as many turns
            deferred.defer(self._meanwhile)
        # A recomputed block's second run sets state that is the whole process's, so it keeps its turn. So then must a
        # replica that only serves it.
        if may_give_way and not turns.is_alone():
            with deferred.deferring(None), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                turns.give_way()
            self._now = now


def _same(tensor: Tensor) -> Tensor:
    return tensor


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        hidden: Tensor,
        weights: Tensor,
        chosen: Tensor,
        share: LocalExperts,
        dispatcher: Dispatcher,
    ) -> Tensor | None:
        ctx.share, ctx.dispatcher = share, dispatcher
        ctx.save_for_backward(anchor)
        return dispatcher.forward(share, RoutedTokens(hidden, chosen, weights))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # makes a recomputed block run again first
        return None, *ctx.dispatcher.backward(ctx.share, grad), None, None, None


_exchange = compat.quick_apply(_Exchange)
