"""Runs a part of a language model through the model's own forward.

    prelude -> block 0 -> block 1 -> block 2 -> block 3 -> head
               skipped    skipped  ^ runs       runs     ^
                                   the received tensor   the pass ends here
                                   is swapped in

Each rank runs the prelude, the code before the first block, so masks and rotary tables are the model's own. Weights
that the rank lacks are NaN. Its first stage records what the model passes to the blocks of its later stages, which then
call those blocks directly.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fullpipe.attention.interface import AttentionSwitch, PagedAttention
from fullpipe.attention.kernels import Documents
from fullpipe.errors import FullpipeError
from fullpipe.head.logits import materialize_logits
from fullpipe.models.balance import get_router_logits, scaled_balance_loss
from fullpipe.models.blocks import (
    InterceptedBlocks,
    call_with_hidden,
    get_input_hidden,
    get_output_hidden,
    replace_output_hidden,
)
from fullpipe.models.inspection.dataflow import PRELUDE
from fullpipe.models.inspection.structure import ModelStructure, TensorSpec
from fullpipe.models.op_context import op_context
from fullpipe.models.tensors import iter_tensors
from fullpipe.stages.blocks import run_block
from fullpipe.stages.global_state import seed_dropout
from fullpipe.stages.microbatch import BlockArguments, Continuation, Microbatch
from fullpipe.stages.stage import StageSpec


class _EndOfStage(BaseException):
    """Ends the model's forward after a stage's last block. No `except Exception` in a model can swallow it."""


class SequenceParallel(Protocol):
    """Sequence parallelism: from the first block to the last, the hidden state is this rank's shard of the tokens."""

    def spec(self, whole: TensorSpec, /) -> TensorSpec: ...
    def split(self, whole: Tensor, /) -> Tensor: ...
    def join(self, shard: Tensor, length: int, /) -> Tensor: ...
    def run(self, length: int, recomputed: bool, block: Callable[[Any], Any], shard: Any, /) -> Any: ...


def _identity(tensor: Tensor) -> Tensor:
    return tensor


@dataclass
class _ForwardPass:
    hidden: Any
    attention: Documents | PagedAttention | None
    router_logits: list[Tensor] = field(default_factory=list)
    has_balance_loss: bool = False
    seed: int = 0
    enter_head: Callable[[Tensor], Tensor] = _identity
    continuation: Continuation | None = None
    sequence_parallel: SequenceParallel | None = None
    seq_len: int = 0
    recorded_arguments: dict[int, BlockArguments] | None = None  # where to record those of later stages' blocks
    next_block: int = 0
    last_returned: Any = None  # the hidden state that the model was last handed


class LanguageModelCut:
    """One stage of a transformers model. It runs the model's forward, and intercepts each call of a block."""

    _pass: _ForwardPass
    sequence_parallel: SequenceParallel | None = None

    def __init__(
        self, model: nn.Module, stage: StageSpec, structure: ModelStructure, later_blocks: Collection[int] = ()
    ) -> None:
        """`later_blocks` are those of the rank's stages between this one and the last stage."""
        self.last, self.context = stage.last, op_context(model)
        self._model, self._structure = model, structure
        self._stage, self._boundaries = stage, (stage.blocks.start, stage.blocks.stop)
        self._blocks = InterceptedBlocks(model, structure.blocks_name, self._intercept_block)
        self._attention = AttentionSwitch(model)
        self._plainly_skipped = {i for i in range(1, stage.blocks.start - 1) if structure.result_lengths[i] is None}
        self._is_empty = not (stage.blocks or stage.first or stage.last)
        # A head that reaches back into the blocks cannot go backward before them.
        self._head_is_separable = all(constraint.target != structure.blocks for constraint in structure.constraints)
        # Router logits come out of the model's forward, so a stage that needs them cannot call its blocks directly.
        self._later_blocks = frozenset(() if structure.routers or structure.constraints else later_blocks)
        self._last_later_block = max(self._later_blocks, default=-1)

    def specs(self, microbatch: Microbatch, output: bool) -> list[TensorSpec]:
        """Returns the shapes and dtypes of the stage's inputs, or with `output` of its outputs."""
        templates = self._structure.boundary_templates(self._boundaries[output])
        hidden, *others = (template.spec(*microbatch.inputs["input_ids"].shape) for template in templates)
        return [self.sequence_parallel.spec(hidden) if self.sequence_parallel else hidden, *others]

    def hidden_spec(self, rows: int, length: int, output: bool) -> TensorSpec:
        """Returns the shape and dtype of the hidden state that `infer` takes, or with `output` returns."""
        return self._structure.boundaries[self._boundaries[output]].spec(rows, length)

    def __call__(
        self, inputs: list[Tensor], microbatch: Microbatch, enter_head: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        if self._is_empty:
            return inputs
        stage, recorded = self._stage, microbatch.block_arguments
        # An objective's gradient may wait for later micro-batches, so its head cannot go backward within F.
        separates_head = self._head_is_separable and not microbatch.objective
        state = _ForwardPass(
            hidden=inputs[0] if inputs else None,
            attention=microbatch.documents,
            router_logits=inputs[1:],
            has_balance_loss=True,
            seed=microbatch.seed,
            enter_head=enter_head if separates_head else _identity,
            continuation=microbatch.continuation,
            sequence_parallel=self.sequence_parallel,
            seq_len=microbatch.inputs["input_ids"].shape[1],
        )
        if recorded and all(index in recorded for index in stage.blocks) and not self.last:
            return [self._attention.call(state.attention, self._call_blocks_directly, state, recorded)]
        # Only a model that takes fullpipe's attention is known to be as its config builds it.
        if microbatch.documents and self._later_blocks and not recorded:
            state.recorded_arguments = recorded
        arguments = dict(microbatch.inputs)
        labels = arguments.pop("labels", None) if stage.loss_fn or microbatch.objective else None
        if microbatch.objective:
            arguments.pop("shift_labels", None)
        if self.last and self._structure.routers and not torch.is_grad_enabled():
            # An evaluation's loss is the language loss alone.
            arguments["output_router_logits"] = state.has_balance_loss = False
        seed_dropout(stage.device, state.seed, PRELUDE)
        output = self._run_model(state, **arguments, use_cache=False)
        if output is None:
            return [state.hidden, *state.router_logits]
        return [self._loss(output, labels, state, microbatch)]

    def infer(self, hidden: Any, arguments: dict[str, Any], attention: PagedAttention | None = None) -> Any:
        """Returns the stage's output hidden state, or on the last stage the logits, with no loss of any kind."""
        if self._is_empty:
            return hidden
        state = _ForwardPass(hidden, attention)
        no_router_logits = {"output_router_logits": False} if self._structure.routers else {}
        output = self._run_model(state, **arguments, **no_router_logits)
        return state.hidden if output is None else materialize_logits(output.logits)

    def _run_model(self, state: _ForwardPass, /, **arguments: Any) -> Any:
        """Returns the model's output on the last stage. Any other returns None, and leaves its result in `state`."""
        self._pass = state
        model = state.continuation.bind_model(self._model) if state.continuation and self.last else self._model
        try:
            with self._blocks.intercept(after=self._after_blocks):
                output = self._attention.call(state.attention, model, **arguments, return_dict=True)
        except _EndOfStage:
            return None
        finally:
            del self._pass
        if not self.last or state.next_block != self._structure.blocks:
            raise self._out_of_order_error(state.next_block)
        return output

    def _loss(self, output: Any, labels: Any, state: _ForwardPass, microbatch: Microbatch) -> Tensor:
        loss_fn, continuation = self._stage.loss_fn, microbatch.continuation
        loss: Tensor
        if microbatch.objective:
            loss = microbatch.objective(output.logits) + scaled_balance_loss(self._model, output)
        elif loss_fn:
            logits = materialize_logits(output.logits).float()
            return loss_fn(logits, labels) + scaled_balance_loss(self._model, output)
        elif continuation and self.context.loss:
            loss = continuation.loss(output, microbatch.inputs, self.context.loss.label_counts)
        else:
            loss = output.loss
        if state.has_balance_loss and continuation and continuation.shares_balance_loss:
            term = continuation.add_to_balance_loss(self._model, state.router_logits, microbatch.step_weight)
            loss = loss + state.enter_head(term).to(loss.dtype)  # the head goes backward at once; this must wait for B
        return self.context.loss.finalize(loss) if self.context.loss else loss

    def _intercept_block(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stands in for each block: runs this stage's own, skips the others, and ends the pass when it can."""
        state = self._pass
        if index in self._plainly_skipped and args and args[0] is state.last_returned and index == state.next_block:
            state.next_block = index + 1  # the usual case of what follows, kept short as a deep stage meets it often
            return args[0]
        stage, given = self._stage, get_input_hidden(args, kwargs)
        if index != state.next_block or (index and given is not state.last_returned):
            raise self._out_of_order_error(state.next_block)
        state.next_block += 1
        sequence = state.sequence_parallel
        if index == 0 and stage.first:
            state.hidden = sequence.split(given) if sequence else given
        if index in stage.blocks:
            result = self._call_block(state, index, *_without_hidden(args, kwargs))
        else:
            if state.recorded_arguments is not None and index in self._later_blocks:
                arguments = _without_hidden(args, kwargs)
                if not any(tensor.requires_grad for tensor in iter_tensors(arguments)):
                    state.recorded_arguments[index] = arguments
            length = self._structure.result_lengths[index]
            result = given if length is None else (given, *[None] * (length - 1))
            state.last_returned = given
        if not self.last:
            # Router logits come out only after the last block, so a model that has them skips on to there.
            is_recording = state.recorded_arguments is not None and index < self._last_later_block
            if state.next_block >= stage.blocks.stop and not (self._structure.routers or is_recording):
                raise _EndOfStage
        elif state.next_block == self._structure.blocks:
            seed_dropout(stage.device, state.seed, state.next_block)
            hidden = sequence.join(state.hidden, state.seq_len) if sequence else state.hidden
            return replace_output_hidden(result, state.enter_head(hidden))
        return result

    def _call_block(self, state: _ForwardPass, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a block on `state.hidden`. A recomputed block keeps its arguments, so they must lack a hidden state."""
        stage, block = self._stage, self._blocks.blocks[index]
        recompute = index in stage.recomputed
        forward = state.continuation.bind_block(index, block) if state.continuation else block
        call = partial(call_with_hidden, forward, args=args, kwargs=kwargs)
        if state.sequence_parallel:
            call = partial(state.sequence_parallel.run, state.seq_len, recompute, call)
        if recompute:  # it runs again in B, when this pass is long over
            call = partial(self._attention.call, state.attention, call)
        result = run_block(call, state.hidden, self.context, stage, state.seed, index)
        state.last_returned = state.hidden = get_output_hidden(result)
        return result

    def _call_blocks_directly(self, state: _ForwardPass, recorded: dict[int, BlockArguments]) -> Any:
        for index in self._stage.blocks:
            self._call_block(state, index, *recorded.pop(index))
        return state.hidden

    def _after_blocks(self, output: Any) -> None:
        """Collects the router logits from the output of the module that holds the blocks, and ends a non-last stage."""
        state = self._pass
        if state.has_balance_loss:
            state.router_logits += get_router_logits(output)
            if len(state.router_logits) != len(self._structure.boundary_templates(self._stage.blocks.stop)) - 1:
                raise FullpipeError(
                    "the balance loss was turned on or off after the pipeline was built; build a new one."
                )
        if not self.last:
            raise _EndOfStage
        if not state.has_balance_loss:
            return
        if state.continuation and state.continuation.shares_balance_loss:
            output.router_logits = None  # or the model would add a loss for these tokens alone
        elif state.router_logits:
            output.router_logits = tuple(map(state.enter_head, state.router_logits))

    def _out_of_order_error(self, expected: int) -> FullpipeError:
        return FullpipeError(
            f"on this batch the {self._structure.model_type} model did not run block {expected} next, on the result "
            "of the block before, so it cannot be cut into stages."
        )


def _without_hidden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> BlockArguments:
    """Returns a block's arguments with None for the hidden state, which offload could not free if they kept it."""
    return ((None, *args[1:]), kwargs) if args else ((), kwargs | {"hidden_states": None})
