"""The first and the last stage, with the lookup and the head taken out of the model's own forward.

The first is handed the embedding's rows. The last gives the head's features, and the loss without its cross entropy.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fullpipe.features.tensor.styles import base_layer
from fullpipe.features.vocabulary.softmax import LogitOps
from fullpipe.features.vocabulary.weights import VocabLayers, vocab_parallel_error
from fullpipe.head.chunks import LogitsRecipe, LossState
from fullpipe.head.labelled import LabelledRows
from fullpipe.head.logits import LazyLogits
from fullpipe.models.adapters.trainable_tokens import find_head_rows
from fullpipe.models.inspection.structure import TensorSpec
from fullpipe.models.wrapping import Wrapper, wrap
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import Cut

_OTHER_IDS = str(vocab_parallel_error("it looks up other tokens than input_ids"))
_OTHER_TARGETS = str(vocab_parallel_error("its loss has other targets than the labels"))


class EmbeddingBypass(Wrapper):
    """While it has `rows`, they are the result of looking up `ids`."""

    ids: Tensor
    rows: Tensor | None = None
    lookups = 0

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if self.rows is None else _Lookup(self):
            return self.inner(*args, **kwargs)


class _Lookup(TorchFunctionMode):
    """Replaces only the lookup in whatever a subclass of the embedding does."""

    def __init__(self, table: EmbeddingBypass) -> None:
        super().__init__()
        self._table = table

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        table = self._table
        if func is not nn.functional.embedding or args[1] is not table.module.weight:
            return func(*args, **kwargs or {})
        table.lookups += 1
        if args[0].shape != table.ids.shape or table.lookups > 1:
            raise vocab_parallel_error("it looks up other tokens than input_ids")
        if args[0] is not table.ids:
            torch._assert_async((args[0] == table.ids).all(), _OTHER_IDS)
        return table.rows


class HeadBypass(Wrapper):
    """While it has `targets`, in rising order, it notes the features of the rows that they belong to."""

    targets: Tensor | None = None
    loss = 0.0  # what it passes off as the cross entropy

    def __init__(self, adapters: tuple[str, ...]) -> None:
        self._adapters = adapters
        self.features: list[Tensor] = []
        self.steps: LogitOps = ()

    def forward(self, input: Tensor) -> Any:
        if self.targets is None:
            return self.inner(input)
        weight, differentiable = base_layer(self.module).weight, torch.is_grad_enabled()
        recipe = LogitsRecipe(
            (_whole,),
            len(weight),
            None,
            weight.dtype,
            nullcontext,
            differentiable,
            False,
            LabelledRows(),
            loss=self._note,
        )
        return LazyLogits.create(input, recipe, LossState())

    def _note(
        self, recipe: LogitsRecipe, hidden: Tensor, target: Tensor, counted: Tensor, mean: bool, _: LossState
    ) -> Tensor:
        layer, wanted = self.module, self.targets
        assert wanted is not None
        if self.features or not mean or recipe.reads_tensors or len(target) < len(wanted):
            _whole(hidden)
        found, rows = target.masked_fill(~counted, recipe.vocabulary).sort(stable=True)
        torch._assert_async((found[: len(wanted)] == wanted).all() & (counted.sum() == len(wanted)), _OTHER_TARGETS)
        hidden = hidden.index_select(0, rows[: len(wanted)])
        self.features, self.steps = (
            [hidden.to(base_layer(layer).weight.dtype)],
            recipe.steps[1:] * recipe.needs_temporaries,
        )
        for name in self._adapters:
            narrow = layer.lora_A[name](layer.lora_dropout[name](hidden.to(layer.lora_A[name].weight.dtype)))
            self.features.append(
                (narrow * layer.scaling[name] * (not layer.disable_adapters)).to(layer.lora_B[name].weight.dtype)
            )
        if token_rows := find_head_rows(layer):
            self.features.append(token_rows.logit_corrections(self.features[0]).to(self.features[0].dtype))
        return torch.full((), self.loss, dtype=recipe.dtype, device=hidden.device)


def _whole(hidden: Tensor) -> NoReturn:
    raise vocab_parallel_error("its loss is more than one mean cross entropy of scaled or capped logits")


def install(model: nn.Module, ends: VocabLayers) -> tuple[EmbeddingBypass, HeadBypass]:
    return wrap(model.get_submodule(ends.embedding), EmbeddingBypass()), wrap(
        model.get_submodule(ends.head), HeadBypass(ends.adapters)
    )


class VocabParallelCut:
    """Around the cut of the first stage, given the `table`, or of the last, given the `head`."""

    last = False  # it ends in tensors that get their gradients later

    def __init__(self, inner: Cut, table: EmbeddingBypass | None, head: HeadBypass | None) -> None:
        self._inner, self._table, self._head = inner, table, head

    def specs(self, microbatch: Microbatch, output: bool) -> list[TensorSpec] | None:
        return self._inner.specs(microbatch, output)

    def __call__(
        self, inputs: list[Tensor], microbatch: Microbatch, enter_head: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """One more input comes last: the rows, or the targets."""
        (*inputs, given), table, head = inputs, self._table, self._head
        try:
            if table:
                table.ids, table.rows, table.lookups = microbatch.inputs["input_ids"], given, 0
            elif head:
                head.targets = given
            outputs = self._inner(
                inputs, replace(microbatch, objective=None) if head else microbatch, lambda hidden: hidden
            )
            if head and not head.features:
                _whole(given)
            return [*outputs, *(head.features if head else ())]
        finally:
            if table:
                table.rows = None
            elif head:
                head.targets, head.features = None, []
