"""Checks that a model suits vocabulary parallelism, by running its first and last stage on a few tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.features.vocabulary.cut import VocabParallelCut, install
from fullpipe.features.vocabulary.softmax import LogitOps
from fullpipe.features.vocabulary.weights import VocabLayers, find_vocab_layers, vocab_parallel_error, vocab_shard_range
from fullpipe.head.scaling import LogitScaling
from fullpipe.models.attention_backend import use_cpu_attention
from fullpipe.models.inspection.dataflow import PRELUDE
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tensors import placeholder_like
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.local_model import build_local_copy
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import StageSpec

_CPU = torch.device("cpu")


class VocabPlan(NamedTuple):
    """What every rank must know about a model to shard its vocabulary."""

    layers: VocabLayers
    logit_ops: LogitOps  # what the model does to each logit; in a step only the last stage would see it
    scaling: LogitScaling | None  # the same, if it has the form that the fused kernels take


def plan_vocab_parallel(meta_model: MetaModel) -> VocabPlan:
    """Returns the plan for sharding the model's vocabulary, or raises FullpipeError if that would not be exact."""
    layers, structure = find_vocab_layers(meta_model.model), meta_model.structure
    for name in sorted(layers.weights):
        read_by_block = any(constraint.reason.endswith(f" {name}") for constraint in structure.constraints)
        if read_by_block or not structure.owners[name] <= {PRELUDE, structure.blocks}:
            raise vocab_parallel_error(f"a block uses {name} too")
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return _probe(meta_model, layers)
    except FullpipeError:
        raise
    except Exception as error:  # a model raises what it likes
        raise vocab_parallel_error(f"it then raises {summarize_error(error).partition(';')[0]}") from error


def check_vocab_size(meta_model: MetaModel, layers: VocabLayers, pp: int, tp: int) -> None:
    """Raises FullpipeError if the vocabulary is too small to give each of `pp * tp` ranks a shard."""
    fewest = min(vocab_shard_range(len(meta_model.state[name]), pp, 0)[1] for name in layers.weights)
    if fewest < tp * tp:  # from there on torch.chunk leaves no shard empty
        raise vocab_parallel_error(f"it has too few tokens for {pp * tp} ranks")


def _probe(meta_model: MetaModel, layers: VocabLayers) -> VocabPlan:
    """Runs both bypasses on zero weights to learn what the model does to its logits."""
    structure, dtypes = meta_model.structure, meta_model.compute_dtypes
    # The weights to shard stay NaN, which shows if anything else reads them.
    others = {name: like for name, like in meta_model.state.items() if name not in layers.weights}
    zeros = {name: placeholder_like(like, 0.0, dtypes[name], _CPU) for name, like in others.items()}
    model = use_cpu_attention(build_local_copy(meta_model, zeros, {}, _CPU))
    embedding, head = install(model, layers)
    ids = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 1, 0, 1]], device=_CPU)
    microbatch = Microbatch({"input_ids": ids, "labels": ids.clone()}, 1.0, 0)

    def run(last: bool, extra_input: Tensor) -> list[Tensor]:
        blocks = range(structure.blocks * last, structure.blocks * last)
        inner = LanguageModelCut(model, StageSpec(blocks, not last, last, _CPU), structure)
        inputs = [torch.zeros(shape, dtype=dtype, device=_CPU) for shape, dtype in inner.specs(microbatch, False)]
        cut = VocabParallelCut(inner, head if last else embedding)
        outputs = cut([*inputs * last, extra_input], microbatch, None)
        if any(output.isnan().any() for output in outputs):
            raise vocab_parallel_error("more than its embedding and its head read their weights")
        return outputs

    run(False, embedding.module.weight.new_zeros(*ids.shape, embedding.module.weight.shape[1]))
    targets = ids[:, int(structure.shifts_labels) :].flatten().sort().values
    other_terms = run(True, targets)[0]
    head.dummy_loss = 2.0
    change = (run(True, targets)[0] - other_terms).float()
    if not torch.isclose(change, torch.tensor(head.dummy_loss, device=_CPU), rtol=1e-5):
        raise vocab_parallel_error("its loss is no sum of the cross entropy and other terms")
    return VocabPlan(layers, head.logit_ops, head.scaling)
