"""Run a part of a language model through the model's own forward.

    prelude -> block 0 -> block 1 -> block 2 -> block 3 -> head
               passes     passes   ^ runs       runs     ^
                                   the received tensor   the pass ends here
                                   is swapped in

Each rank runs the prelude, so masks and rotary tables are the model's own. Weights that the rank lacks are NaN.
Its first stage notes what the model passes to the blocks of its later ones, which then just call those blocks.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fullpipe.attention.interface import AttentionSwitch, PagedAttention
from fullpipe.attention.kernels import Documents
from fullpipe.errors import FullpipeError
from fullpipe.features.recompute import run_block
from fullpipe.features.slices.balance import BalancedSlice
from fullpipe.features.slices.carry import Slice
from fullpipe.head import lazy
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
from fullpipe.models.randomness import reseed
from fullpipe.models.tensors import iter_tensors
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.section import StageSpec


class _Stop(BaseException):
    """Ends the model's forward after a stage's last block. No `except Exception` in a model can swallow it."""


class SequenceParallel(Protocol):
    """From the first block to the last, the hidden state is this rank's part of the tokens."""

    def spec(self, whole: TensorSpec) -> TensorSpec: ...

    def split(self, whole: Tensor) -> Tensor: ...

    def join(self, part: Tensor, length: int) -> Tensor: ...

    def run(self, length: int, recomputed: bool, block: Callable[[Any], Any], part: Any) -> Any: ...


@dataclass
class _Progress:
    """The state of the pass that is running."""

    hidden: Any
    routers: list[Tensor]
    seed: int
    enter_head: Callable[[Tensor], Tensor]
    documents: Documents | None = None
    slice: Slice | None = None
    calls: dict[int, Any] | None = None  # where to note them
    due: int = 0  # the next block
    returned: Any = None  # what the model was last handed
    split: SequenceParallel | None = None
    length: int = 0
    balanced: bool = True  # whether the pass takes its routers' logits


class LanguageModelCut:
    _now: _Progress
    sequence_parallel: SequenceParallel | None = None

    def __init__(
        self, model: nn.Module, section: StageSpec, structure: ModelStructure, later: Collection[int] = ()
    ) -> None:
        """`later` are the blocks of the rank's stages between this one and the last stage."""
        self.last = section.last
        self._model, self._section, self._structure = model, section, structure
        self._list = InterceptedBlocks(model, structure.blocks_name, self._run_block)
        self._attention = AttentionSwitch(model)
        self._passed_over = {i for i in range(1, section.blocks.start - 1) if structure.result_lengths[i] is None}
        # A head that reaches back into the blocks cannot go backward before them.
        self._head_apart = all(bond.target != structure.blocks for bond in structure.constraints)
        # Routers' logits come out of the model's forward, and peft finds an aLoRA's tokens there.
        invoked = any(
            getattr(one, "alora_invocation_tokens", None) for one in getattr(model, "peft_config", {}).values()
        )
        self._later = frozenset(() if structure.routers or structure.constraints or invoked else later)
        self._last_noted = max(self._later, default=-1)

    def specs(self, microbatch: Microbatch, output: bool) -> list[TensorSpec]:
        """What crosses into the stage, or with `output` out of it."""
        blocks, shape = self._section.blocks, microbatch.inputs["input_ids"].shape
        hidden, *others = (
            one.spec(*shape) for one in self._structure.boundary_templates(blocks.stop if output else blocks.start)
        )
        return [self.sequence_parallel.spec(hidden) if self.sequence_parallel else hidden, *others]

    def __call__(
        self, inputs: list[Tensor], microbatch: Microbatch, enter_head: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        section = self._section
        if not (section.blocks or section.first or section.last):
            return inputs
        apart = self._head_apart and not microbatch.objective  # an objective's gradient may wait for later slices
        hidden, enter_head = inputs[0] if inputs else None, enter_head if apart else _same
        now = _Progress(hidden, inputs[1:], microbatch.seed, enter_head, microbatch.documents, microbatch.continuation)
        now.split, now.length = self.sequence_parallel, microbatch.inputs["input_ids"].shape[1]
        if (
            microbatch.block_arguments
            and all(index in microbatch.block_arguments for index in section.blocks)
            and not self.last
        ):
            return [self._attention.call(now.documents, self._replay, now, microbatch.block_arguments)]
        self._now = now
        # Only a model that takes fullpipe's attention is known to be as its config builds it.
        now.calls = (
            microbatch.block_arguments if now.documents and self._later and not microbatch.block_arguments else None
        )
        reseed(section.device, now.seed, PRELUDE)
        arguments = dict(microbatch.inputs)
        labels = arguments.pop("labels", None) if section.loss_fn or microbatch.objective else None
        if microbatch.objective:
            arguments.pop("shift_labels", None)
        if self.last and self._structure.routers and not torch.is_grad_enabled():
            arguments["output_router_logits"] = now.balanced = False  # an evaluation's loss is the language loss alone
        try:
            with self._list.intercept(after=self._after_blocks), lazy.expecting(microbatch.loss_weight) as forecast:
                output = self._attention.call(
                    now.documents, self._model, **arguments, use_cache=False, return_dict=True
                )
        except _Stop:
            return [now.hidden, *now.routers]
        finally:
            del self._now
        if not self.last or now.due != self._structure.blocks:
            raise self._strayed(now.due)
        if microbatch.objective:
            loss = microbatch.objective(output.logits) + scaled_balance_loss(self._model, output)
            return [self._with_sliced_balance(loss, now, microbatch)]
        if section.loss_fn is None:
            return [lazy.settled(self._with_sliced_balance(output.loss, now, microbatch), forecast)]
        logits = output.logits.full_tensor() if hasattr(output.logits, "full_tensor") else output.logits
        return [section.loss_fn(logits.float(), labels) + scaled_balance_loss(self._model, output)]

    def _with_sliced_balance(self, loss: Tensor, now: _Progress, microbatch: Microbatch) -> Tensor:
        if not (now.balanced and isinstance(now.slice, BalancedSlice)):
            return loss
        mask, weight = microbatch.inputs["attention_mask"], microbatch.loss_weight
        term = now.slice.balance.add(self._model, now.routers, mask, weight, now.slice.last)
        return loss + now.enter_head(term).to(loss.dtype)  # the head goes backward at once, and this must wait for B

    def hidden_spec(self, rows: int, length: int, output: bool) -> TensorSpec:
        blocks = self._section.blocks
        return self._structure.boundaries[blocks.stop if output else blocks.start].spec(rows, length)

    def infer(self, hidden: Any, arguments: dict[str, Any], attends: PagedAttention | None = None) -> Any:
        """The stage's hidden state, or on the last stage the logits, with no loss of any kind."""
        if not (self._section.blocks or self._section.first or self.last):
            return hidden
        now = self._now = _Progress(hidden, [], 0, _same)
        no_balance = {"output_router_logits": False} if self._structure.routers else {}
        try:
            with self._list.intercept(after=self._stop_before_head):
                logits = self._attention.call(attends, self._model, **arguments, **no_balance, return_dict=True).logits
        except _Stop:
            return now.hidden
        finally:
            del self._now
        if not self.last or now.due != self._structure.blocks:
            raise self._strayed(now.due)
        return logits.full_tensor() if hasattr(logits, "full_tensor") else logits

    def _stop_before_head(self, output: Any) -> None:
        if not self.last:
            raise _Stop

    def _run_block(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        now = self._now
        if index in self._passed_over and args and args[0] is now.returned and index == now.due:
            now.due = index + 1  # the usual case of what follows, kept short since a deep stage meets it 100 times
            return args[0]
        section, given = self._section, get_input_hidden(args, kwargs)
        if index != now.due or (index and given is not now.returned):
            raise self._strayed(now.due)
        now.due += 1
        if index == 0 and section.first:
            now.hidden = now.split.split(given) if now.split else given
        if index in section.blocks:
            result = self._call_block(now, index, args, kwargs)
        else:
            if now.calls is not None and index in self._later:
                others = _without_hidden(args, kwargs)
                if not any(tensor.requires_grad for tensor in iter_tensors(others)):
                    now.calls[index] = others
            length = self._structure.result_lengths[index]
            result = given if length is None else (given, *[None] * (length - 1))
            now.returned = given
        if not self.last:
            # Routers' logits come out only at the end of the list, so a model that has them passes over the rest.
            noting = now.calls is not None and index < self._last_noted
            if now.due >= section.blocks.stop and not (self._structure.routers or noting):
                raise _Stop
        elif now.due == self._structure.blocks:
            reseed(section.device, now.seed, now.due)
            whole = now.split.join(now.hidden, now.length) if now.split else now.hidden
            return replace_output_hidden(result, now.enter_head(whole))
        return result

    def _call_block(self, now: _Progress, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        section, block = self._section, self._list.blocks[index]
        args, kwargs = _without_hidden(args, kwargs)  # a recomputed block keeps these, where no offload reaches them
        call = partial(
            call_with_hidden, now.slice.carrying(index, block) if now.slice else block, args=args, kwargs=kwargs
        )
        if now.split:
            call = partial(now.split.run, now.length, index in section.recomputed, call)
        if index in section.recomputed:  # it runs again in B, when this pass is long over
            call = partial(self._attention.call, now.documents, call)
        result = run_block(call, now.hidden, section.device, now.seed, index, index in section.recomputed)
        now.returned = now.hidden = get_output_hidden(result)
        return result

    def _replay(self, now: _Progress, calls: dict[int, Any]) -> Any:
        for index in self._section.blocks:
            self._call_block(now, index, *calls.pop(index))
        return now.hidden

    def _after_blocks(self, output: Any) -> None:
        now = self._now
        if not now.balanced:
            return
        now.routers += get_router_logits(output)
        if len(now.routers) != len(self._structure.boundary_templates(self._section.blocks.stop)) - 1:
            raise FullpipeError("the balance loss was turned on or off after the pipeline was built; build a new one.")
        if not self.last:
            raise _Stop
        if isinstance(now.slice, BalancedSlice):
            output.router_logits = None  # or the model would add a loss for this slice alone
        elif now.routers:
            output.router_logits = tuple(map(now.enter_head, now.routers))

    def _strayed(self, due: int) -> FullpipeError:
        return FullpipeError(
            f"on this batch the {self._structure.model_type} model did not run block {due} next, on the result "
            "of the block before, so it cannot be cut into stages."
        )


def _without_hidden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((None, *args[1:]), kwargs) if args else ((), kwargs | {"hidden_states": None})


def _same(tensor: Tensor) -> Tensor:
    return tensor
