"""Takes the embedding lookup and the LM head out of the first and last stages' forward, for the vocabulary passes.

The first stage is given the embedding's rows. The last stage returns the head's inputs, and the loss without its cross
entropy.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fullpipe.errors import FullpipeError
from fullpipe.features.vocabulary.softmax import LogitOps
from fullpipe.features.vocabulary.weights import VocabLayers, vocab_parallel_error
from fullpipe.head.chunks import LogitsRecipe, LossState
from fullpipe.head.logits import LazyLogits
from fullpipe.head.scaling import LogitScaling
from fullpipe.models import compat
from fullpipe.models.adapters.layers import base_layer
from fullpipe.models.adapters.trainable_tokens import find_head_rows
from fullpipe.models.wrapping import Wrapper, replace_lookup, wrap
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import Cut, WrappedCut

_OTHER_IDS = str(vocab_parallel_error("it looks up other tokens than input_ids"))
_OTHER_TARGETS = str(vocab_parallel_error("its loss has other targets than the labels"))


class EmbeddingBypass:
    """Makes an embedding return rows that were looked up elsewhere, while `rows` is set to those for `ids`."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self.ids: Tensor
        self.rows: Tensor | None = None
        self.num_lookups = 0
        replace_lookup(module, self._lookup)

    def _lookup(self, ids: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if self.rows is None:
            return nn.functional.embedding(ids, weight, **options)
        self.num_lookups += 1
        if ids.shape != self.ids.shape or self.num_lookups > 1:
            raise FullpipeError(_OTHER_IDS)
        if ids is not self.ids:
            compat.assert_async((ids == self.ids).all(), _OTHER_IDS)
        return self.rows


class HeadBypass(Wrapper):
    """Skips the LM head and its cross entropy while the sorted `targets` are set, and captures the head's inputs.

    `features` then has one tensor for each of the head's matrices, with a row for each target.
    """

    def __init__(self, adapters: tuple[str, ...]) -> None:
        self._adapters = adapters
        self.targets: Tensor | None = None
        self.features: list[Tensor] = []
        self.logit_ops: LogitOps = ()
        self.scaling: LogitScaling | None = None
        self.dummy_loss = 0.0  # what the model gets as its cross entropy

    def forward(self, input: Tensor) -> Any:
        if self.targets is None:
            return self.inner(input)
        weight = base_layer(self.module).weight
        recipe = LogitsRecipe(
            steps=(_refuse_full_logits,),
            vocabulary=len(weight),
            group=None,
            dtype=weight.dtype,
            autocast=nullcontext,
            differentiable=torch.is_grad_enabled(),
            loss=self._capture_features,
        )
        return LazyLogits.create(input, recipe, LossState())

    def _capture_features(
        self, recipe: LogitsRecipe, hidden: Tensor, target: Tensor, counted: Tensor, mean: bool, _: LossState
    ) -> Tensor:
        """Stands in for the cross entropy: saves the head's inputs at the targets, and returns `dummy_loss`."""
        layer, expected = self.module, self.targets
        assert expected is not None
        if self.features or not mean or recipe.reads_tensors or len(target) < len(expected):
            _refuse_full_logits(hidden)
        actual, rows = target.masked_fill(~counted, recipe.vocabulary).sort(stable=True)
        are_labels = (actual[: len(expected)] == expected).all() & (counted.sum() == len(expected))
        compat.assert_async(are_labels, _OTHER_TARGETS)
        hidden = hidden.index_select(0, rows[: len(expected)])
        self.features = [hidden.to(base_layer(layer).weight.dtype)]
        self.logit_ops = recipe.steps[1:] if recipe.needs_temporaries else ()
        self.scaling = recipe.scaling
        for name in self._adapters:
            low_rank = layer.lora_A[name](layer.lora_dropout[name](hidden.to(layer.lora_A[name].weight.dtype)))
            scaled = low_rank * layer.scaling[name] * (not layer.disable_adapters)
            self.features.append(scaled.to(layer.lora_B[name].weight.dtype))
        if token_rows := find_head_rows(layer):
            self.features.append(token_rows.logit_corrections(self.features[0]).to(self.features[0].dtype))
        return torch.full((), self.dummy_loss, dtype=recipe.dtype, device=hidden.device)


def _refuse_full_logits(hidden: Tensor) -> NoReturn:
    raise vocab_parallel_error("its loss is more than one mean cross entropy of scaled or capped logits")


def install(model: nn.Module, layers: VocabLayers) -> tuple[EmbeddingBypass, HeadBypass]:
    """Puts bypasses on the model's embedding and head. They take effect only within a `VocabParallelCut`."""
    embedding = EmbeddingBypass(model.get_submodule(layers.embedding))
    return embedding, wrap(model.get_submodule(layers.head), HeadBypass(layers.adapters))


class VocabParallelCut(WrappedCut):
    """The first stage's forward with its embedding bypassed, or the last stage's with its head bypassed."""

    def __init__(self, inner: Cut, bypass: EmbeddingBypass | HeadBypass) -> None:
        super().__init__(inner)
        self.last = False  # even the last stage ends in tensors that get their gradients later
        self._bypass = bypass

    def __call__(self, inputs: list[Tensor], microbatch: Microbatch, enter_head: object) -> list[Tensor]:
        """Runs the stage. The last of `inputs` is the embedding's rows, or on the last stage the sorted targets."""
        if isinstance(self._bypass, EmbeddingBypass):
            return self._run_first(self._bypass, inputs, microbatch)
        return self._run_last(self._bypass, inputs, microbatch)

    def _run_first(self, embedding: EmbeddingBypass, inputs: list[Tensor], microbatch: Microbatch) -> list[Tensor]:
        embedding.ids, embedding.rows = microbatch.inputs["input_ids"], inputs[-1]
        embedding.num_lookups = 0
        try:
            return self.inner(inputs[:-1], microbatch, lambda hidden: hidden)
        finally:
            embedding.rows = None

    def _run_last(self, head: HeadBypass, inputs: list[Tensor], microbatch: Microbatch) -> list[Tensor]:
        head.targets = inputs[-1]
        try:
            with self.context.override(loss=LossState()):  # the C pass applies the labels' counts
                outputs = self.inner(inputs[:-1], replace(microbatch, objective=None), lambda hidden: hidden)
            if not head.features:
                _refuse_full_logits(inputs[-1])
            return [*outputs, *head.features]
        finally:
            head.targets, head.features = None, []
