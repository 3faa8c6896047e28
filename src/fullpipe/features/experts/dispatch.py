"""Runs the all-to-alls of expert parallelism within an op, in an order that follows from the op alone.

    F    for each MoE layer:             exchange counts, dispatch tokens, run experts, combine results
    B    for each MoE layer, last first: dispatch gradients, run the experts' B, combine gradients
    W    the experts' deferred weight gradients, with no communication

A recomputed block repeats its F's part first. A replica that has no such micro-batch still takes part in each of these
exchanges when it leaves the op, with no tokens of its own, since the others need its experts.
"""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from fullpipe.backward.graph import ANCHOR, GraphInput
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.features.experts.all_to_all import AllToAll, DispatchPlan
from fullpipe.features.experts.local_experts import LocalExperts, RoutedTokens
from fullpipe.features.experts.overlap import OpPair
from fullpipe.models import compat
from fullpipe.models.op_context import Job, OpContext
from fullpipe.schedule import Kind, Op


class _Exchange(NamedTuple):
    """One MoE layer's dispatch, computation and combine, in the forward or the backward pass."""

    experts: LocalExperts
    backward: bool


class _ExpertGraph(NamedTuple):
    """The autograd graph of what this rank's experts computed for one micro-batch of each replica."""

    plan: DispatchPlan
    empty_grad: Tensor  # the output gradient of a replica without tokens
    inputs: tuple[GraphInput, GraphInput]  # the hidden states and the routing weights
    output_edge: GradientEdge


@dataclass
class _RunningOp:
    op: Op
    pending: deque[_Exchange] = field(default_factory=deque)
    recomputing: bool = False  # whether the latest exchange is part of a recomputed block's forward


class Dispatcher:
    """Dispatches a rank's tokens to their experts and combines the results, in lockstep with the other replicas."""

    def __init__(
        self, mesh: Mesh, context: OpContext, blocks_by_stage: Mapping[int, range], recomputed: frozenset[int]
    ) -> None:
        self._mesh, self._context = mesh, context
        self._blocks_by_stage, self._recomputed = blocks_by_stage, recomputed
        self._all_to_all = AllToAll(mesh, self._yield_to_paired_op)
        self.block_of: dict[LocalExperts, int] = {}  # in the order in which they run
        self.unshard_block: Callable[[int], None] = lambda block: None  # FSDP's all-gather of a block's weights
        self._pair: OpPair | None = None
        self.begin_step(training=False)

    def begin_step(self, training: bool) -> None:
        self._training = training
        self._running: _RunningOp | None = None
        self._graphs: dict[tuple[int, LocalExperts], _ExpertGraph | None] = {}  # by micro-batch and layer
        # By stage and micro-batch, for the exchanges that ran outside any stage's backward pass.
        self._weight_grad_jobs: dict[tuple[int, int], list[Job]] = {}

    def enter(self, op: Op) -> None:
        """Starts an op: lists the exchanges that every replica must take part in during it."""
        self._running = running = _RunningOp(op)
        blocks = self._blocks_by_stage[op.stage]
        by_block = [[experts for experts, home in self.block_of.items() if home == block] for block in blocks]
        if op.kind is Kind.F:
            running.pending += (_Exchange(experts, backward=False) for layers in by_block for experts in layers)
        elif op.kind is Kind.W:
            with torch.no_grad():
                for job in self._weight_grad_jobs.pop((op.stage, op.microbatch), ()):
                    job()
        else:
            for layers in reversed(by_block):
                recomputed = (experts for experts in layers if self.block_of[experts] in self._recomputed)
                running.pending += (_Exchange(experts, backward=False) for experts in recomputed)
                running.pending += (_Exchange(experts, backward=True) for experts in reversed(layers))

    def leave(self) -> None:
        """Ends an op: takes part in those of its exchanges that this replica has not reached."""
        self._run_skipped_exchanges(until=None)
        self._running = None

    def run_paired(self, forward: Callable[[], object], backward: Callable[[], object]) -> None:
        """Runs two ops in turns, so that each computes during the other's all-to-alls."""
        self._pair = OpPair()
        try:
            self._pair.run(forward, backward, self._mesh.device)
        finally:
            self._pair = None

    def run_experts(self, experts: LocalExperts, routed: RoutedTokens) -> Tensor:
        """Returns an MoE layer's output, from the experts on all ranks."""
        if self._running is not None:
            # With the anchor, every exchange has its backward on every replica.
            return cast(Tensor, _dispatch_and_combine(ANCHOR, experts, self, *routed))
        # Outside an op the model generates, and then all ranks have the same tokens.
        result = experts.compute(routed)
        torch.distributed.all_reduce(result, group=self._mesh.submesh("ep").get_group())
        return result

    def forward(self, experts: LocalExperts, routed: RoutedTokens | None) -> Tensor | None:
        """Dispatches the tokens, runs the local experts, and combines the results. None only serves the other ranks."""
        op = self._begin_exchange(_Exchange(experts, backward=False))
        destinations = None if routed is None else experts.destination_ranks(routed.expert_indices)
        counted = self._all_to_all.exchange_counts(routed, destinations)
        self._graphs[op.microbatch, experts] = None
        if counted is None:
            return None
        plan, routed = counted
        hidden, expert_indices, weights = self._all_to_all.dispatch(plan, routed)
        recomputing = op.kind is not Kind.F
        keeps_graph = self._training and (recomputing or self.block_of[experts] not in self._recomputed)
        inputs = GraphInput(), GraphInput()
        # What the experts save belongs to their own graph, so it must not reach a recomputed block's hooks.
        own_hooks = saved_tensors_hooks(Tensor.detach, lambda tensor: tensor) if recomputing else nullcontext()
        with torch.set_grad_enabled(keeps_graph), own_hooks:
            hidden, weights = inputs[0].start_graph(hidden), inputs[1].start_graph(weights)
            result = experts.compute_counted(RoutedTokens(hidden, expert_indices, weights), plan.num_assignments)
        if keeps_graph:
            empty_grad = result.new_zeros(0, result.shape[1])
            self._graphs[op.microbatch, experts] = _ExpertGraph(plan, empty_grad, inputs, get_gradient_edge(result))
        del hidden, expert_indices, weights
        return self._all_to_all.combine(plan, [result.detach()], len(routed.hidden))[0]

    def backward(self, experts: LocalExperts, grad: Tensor | None) -> list[Tensor]:
        """Returns the gradients of the tokens and of their routing weights. None only serves the other ranks."""
        op = self._begin_exchange(_Exchange(experts, backward=True))
        graph = self._graphs.pop((op.microbatch, experts))
        if graph is None:
            return []
        grad = graph.empty_grad if grad is None else grad
        compat.run_backward([graph.output_edge], self._all_to_all.dispatch(graph.plan, [grad]))
        grads = [graph_input.grad for graph_input in graph.inputs if graph_input.grad is not None]
        return self._all_to_all.combine(graph.plan, grads, len(grad))

    def _begin_exchange(self, exchange: _Exchange) -> Op:
        """Takes `exchange` off the pending list, after running any that come before it, and returns the running op."""
        running = self._running
        assert running is not None
        if exchange not in running.pending:
            raise FullpipeError(f"block {self.block_of[exchange.experts]} calls its experts out of turn; use ep=1.")
        self._run_skipped_exchanges(until=exchange)
        running.pending.popleft()
        running.recomputing = not exchange.backward and running.op.kind is not Kind.F
        return running.op

    def _run_skipped_exchanges(self, until: _Exchange | None) -> None:
        """Serves the other replicas in the pending exchanges before `until`, for which this one has no tokens."""
        assert self._running is not None
        op, pending = self._running.op, self._running.pending
        while pending and pending[0] != until:
            experts, backward = pending[0]
            self.unshard_block(self.block_of[experts])
            jobs = self._weight_grad_jobs.setdefault((op.stage, op.microbatch), []) if op.kind is Kind.B else None
            with torch.no_grad(), self._context.override(weight_grad_jobs=jobs):
                (self.backward if backward else self.forward)(experts, None)

    def _yield_to_paired_op(self) -> None:
        """Lets the other op of a pair compute, if there is one, while an all-to-all of this op is in flight."""
        running, device = self._running, self._mesh.device
        if running is None:
            return
        if running.op.kind is Kind.B:  # so that its W yields as often
            self._context.defer(self._yield_to_paired_op)
        # A recomputed block may have switched the model's attention, which the other op would then run with. So it does
        # not yield, and neither may a replica that only serves it.
        if not running.recomputing and self._pair and self._pair.both_running:
            with self._context.suspend(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                self._pair.switch()
            self._running = running


class _DispatchAndCombine(torch.autograd.Function):
    """An MoE layer under expert parallelism. The experts' own graph is kept by the dispatcher."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, experts: LocalExperts, dispatcher: Dispatcher, *routed: Tensor) -> Any:
        ctx.experts, ctx.dispatcher = experts, dispatcher
        ctx.save_for_backward(anchor)
        return dispatcher.forward(experts, RoutedTokens(*routed))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # makes a recomputed block run again first
        grad_hidden, grad_weights = ctx.dispatcher.backward(ctx.experts, grad)
        return None, None, None, grad_hidden, None, grad_weights


_dispatch_and_combine = compat.fast_apply(_DispatchAndCombine)
