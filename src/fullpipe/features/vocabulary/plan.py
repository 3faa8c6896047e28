"""Learn whether a model's vocabulary can be split, by running its two ends on a few tokens and without its weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.features.vocabulary.cut import VocabParallelCut, install
from fullpipe.features.vocabulary.softmax import LogitOps
from fullpipe.features.vocabulary.weights import VocabLayers, find_vocab_layers, vocab_parallel_error, vocab_shard_range
from fullpipe.models.attention_backend import use_cpu_attention
from fullpipe.models.inspection.dataflow import PRELUDE
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tensors import placeholder_like
from fullpipe.stages.cut import LanguageModelCut
from fullpipe.stages.local_model import build_local_copy
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.section import StageSpec

_CPU = torch.device("cpu")


class VocabPlan(NamedTuple):
    layers: VocabLayers
    logit_ops: LogitOps  # what the model does to each logit. Only the last stage could see that in a step.


def plan_vocab_parallel(meta_model: MetaModel) -> VocabPlan:
    ends, structure = find_vocab_layers(meta_model.model), meta_model.structure
    for name in sorted(ends.weights):
        read_by_block = any(bond.reason.endswith(f" {name}") for bond in structure.constraints)
        if read_by_block or not structure.owners[name] <= {PRELUDE, structure.blocks}:
            raise vocab_parallel_error(f"a block uses {name} too")
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return VocabPlan(ends, _try(meta_model, ends))
    except FullpipeError:
        raise
    except Exception as error:  # a model raises what it likes
        raise vocab_parallel_error(f"it then raises {summarize_error(error).partition(';')[0]}") from error


def check_vocab_size(meta_model: MetaModel, ends: VocabLayers, pp: int, tp: int) -> None:
    fewest = min(vocab_shard_range(len(meta_model.state[name]), pp, 0)[1] for name in ends.weights)
    if fewest < tp * tp:  # from there on torch.chunk leaves no part empty
        raise vocab_parallel_error(f"it has too few tokens for {pp * tp} ranks")


def _try(meta_model: MetaModel, ends: VocabLayers) -> LogitOps:
    """The split weights are NaN, which shows if anything else reads them."""
    structure, state, dtypes = meta_model.structure, meta_model.state, meta_model.compute_dtypes
    zeros = {
        name: placeholder_like(like, 0.0, dtypes[name], _CPU)
        for name, like in state.items()
        if name not in ends.weights
    }
    model = use_cpu_attention(build_local_copy(meta_model, zeros, {}, _CPU))
    table, head = install(model, ends)
    ids = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 1, 0, 1]], device=_CPU)
    microbatch = Microbatch({"input_ids": ids, "labels": ids.clone()}, 1.0, 0)

    def run(last: bool, given: Tensor) -> list[Tensor]:
        blocks = range(structure.blocks * last, structure.blocks * last)
        inner = LanguageModelCut(model, StageSpec(blocks, not last, last, _CPU, frozenset(), None), structure)
        inputs = [torch.zeros(shape, dtype=dtype, device=_CPU) for shape, dtype in inner.specs(microbatch, False)]
        cut = VocabParallelCut(inner, None if last else table, head if last else None)
        outputs = cut([*inputs * last, given], microbatch, lambda hidden: hidden)
        if any(output.isnan().any() for output in outputs):
            raise vocab_parallel_error("more than its embedding and its head read their weights")
        return outputs

    run(False, table.module.weight.new_zeros(*ids.shape, table.module.weight.shape[1]))
    targets = ids[:, int(structure.shifts_labels) :].flatten().sort().values
    without = run(True, targets)[0]
    head.loss = 2.0
    if not torch.isclose((run(True, targets)[0] - without).float(), torch.tensor(head.loss, device=_CPU), rtol=1e-5):
        raise vocab_parallel_error("its loss is no sum of the cross entropy and other terms")
    return head.steps
