"""Find the special tokens in the data whose rows of the embedding or the head were never trained.

Base models reserve such tokens for chats and tool calls. LoRA on the blocks cannot make a model tell one from its
twins, so the model would never end its turn. An adapter therefore trains those rows too.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from fullpipe.data.corpus import Corpus
from fullpipe.data.store import START_BIT
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.features.tensor.styles import base_layer
from fullpipe.models.adapters.lora import is_peft
from fullpipe.models.adapters.sources import resolve_base_model
from fullpipe.models.adapters.trainable_tokens import flatten_token_indices, untrainable_tokens
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.source import build_meta_model, is_config_only
from fullpipe.models.loading.tensors import load_tensors
from fullpipe.models.loading.window import Window, read_rows
from fullpipe.models.tensors import state_with_aliases
from fullpipe.pipeline import Pipeline
from fullpipe.progress import progress
from fullpipe.training.data.inputs import TrainingData
from fullpipe.training.options import TrainOptions

_SAMPLE = 64  # rows
_TINY, _ALIKE = 0.01, 0.99
_MOST_NAMED = 8  # tokens in a message

# From a weight's name and some tokens to their rows of it, or to None if the weight is trained whole.
ReadRows = Callable[[str, list[int]], Tensor | None]


def tokens_to_train(options: TrainOptions, inputs: TrainingData, mesh: Mesh) -> list[int]:
    """A job's `trainable_tokens`. Collective. A reward model emits no token, and so needs none."""
    with mesh.sync_errors():
        wanted = mesh.rank == 0 and inputs.adapter and options.objective != "reward"
        tokens = _untrained_in_source(options.model, inputs.corpus, inputs.tokenizer) if wanted else []
    return mesh.all_gather_object(tokens)[0]


def _untrained_in_source(model: str, corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens in `corpus` that are untrained in a model or an adapter's base. Reads only a few rows."""
    source = resolve_base_model(model) or model
    if is_config_only(source):
        return []
    base = build_meta_model(source)

    def read_window(name: str, window: Window) -> Tensor:
        return load_tensors(source, base, [name], windows={name: window}, four_bits=True)[name]

    tokens = _special_tokens(corpus, tokenizer)
    return _untrained(base, tokens, lambda name, wanted: read_rows(partial(read_window, name), wanted))


def describe_trained_tokens(pipe: Pipeline, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """A line for a run's summary, if its adapter trains any tokens' rows."""
    tokens = _trained_by(pipe._local_model.model)
    return [f"the adapter also trains the embeddings of {_named(tokens, tokenizer)}"] if tokens else []


def check_learnable(pipe: Pipeline, corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse data with untrained special tokens whose rows the pipeline's adapter leaves frozen. Collective."""
    model = pipe._local_model.model
    if not is_peft(model) or is_classifier(model) or pipe._features["inference"]:
        return
    own = untrainable_tokens(model, _special_tokens(corpus, tokenizer))
    lacking = sorted({token for tokens in pipe._mesh.all_gather_object(own) for token in tokens})
    if untrained := _untrained(model, lacking, partial(_gather_rows, pipe)):
        raise FullpipeError(
            f"the data has {_named(untrained, tokenizer)}, whose embeddings are untrained in this model, and LoRA "
            f"alone cannot learn such tokens; pass trainable_tokens={sorted({*_trained_by(model), *untrained})} to "
            "Pipeline, or for a PEFT model put them in its trainable_token_indices, for the embedding and the head."
        )


def _trained_by(model: Any) -> list[int]:
    config = model.active_peft_config if is_peft(model) else None
    return sorted(flatten_token_indices(getattr(config, "trainable_token_indices", None)))


def _named(tokens: Sequence[int], tokenizer: PreTrainedTokenizerBase) -> str:
    more = f" and {len(tokens) - _MOST_NAMED:,} more" if len(tokens) > _MOST_NAMED else ""
    return ", ".join(str(tokenizer.decode([token])) for token in tokens[:_MOST_NAMED]) + more


def _special_tokens(corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokenizer's added tokens that occur in the data, and the tokens that end its answers."""
    added = np.array(sorted(tokenizer.added_tokens_decoder), dtype=np.int64)
    seen = np.zeros(max(added, default=0) + 2, dtype=bool)  # the last entry stands for all later tokens
    with progress("looking for special tokens in the data", len(corpus)) as reached:
        for number in range(len(corpus)):
            seen[np.minimum(corpus[number] % START_BIT, len(seen) - 1)] = True
            reached(number)
    return sorted({*added[seen[added]].tolist(), *corpus.stop_tokens})


def _untrained(model: Any, tokens: Sequence[int], read: ReadRows) -> list[int]:
    names = {id(tensor): name for name, (tensor, _) in state_with_aliases(model).items()}
    found: set[int] = set()
    # Of tied layers the head comes last and counts, since it has no padding token, whose row is zero by design.
    layers = [
        base_layer(end) for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end is not None
    ]
    for name, layer in {names[id(one.weight)]: one for one in layers if id(one.weight) in names}.items():
        size, padding = len(layer.weight), getattr(layer, "padding_idx", None)
        own = [token for token in tokens if token < size and token != padding]
        wanted = sorted({row for token in own for sample in _samples(token, size) for row in sample})
        if wanted and (values := read(name, wanted)) is not None:
            rows = dict(zip(wanted, values.float(), strict=True))
            found.update(token for token in own if _is_untrained(token, size, rows))
    return sorted(found)


def _samples(token: int, size: int) -> list[range]:
    """Some ordinary tokens, this one's neighbours, and the last rows, which often only pad the vocabulary."""
    length = min(_SAMPLE, size)
    starts = (max(0, min(start, size - length)) for start in (size // 8, token - _SAMPLE // 2, size))
    return [range(start, start + length) for start in starts]


def _is_untrained(token: int, size: int, rows: Mapping[int, Tensor]) -> bool:
    """Its row is next to nothing, or is that of other reserved tokens: all got the same push away from the text."""

    def stacked(tokens: Iterable[int]) -> Tensor:
        return torch.stack([rows[one] for one in tokens])

    samples = _samples(token, size)
    usual, others = stacked(samples[0]), stacked(other for sample in samples for other in sample if other != token)
    if rows[token].norm() <= _TINY * usual.norm(dim=1).median():
        return True
    mean = usual.mean(0)  # trained rows have much in common too
    return bool(torch.cosine_similarity(others - mean, rows[token] - mean).max() > _ALIKE)


def _gather_rows(pipe: Pipeline, name: str, tokens: list[int]) -> Tensor | None:
    """Rows of a frozen weight, from whichever ranks hold them. Collective."""
    own: dict[int, Tensor] = {}
    weight = dict(pipe.named_parameters()).get(name)
    if weight is not None and not weight.requires_grad:
        piece = pipe._state_shard.tensor_shard(name, weight)
        held, start = piece.tensor, piece.offsets[0]
        own = {token: held[token - start].to("cpu", copy=True) for token in tokens if 0 <= token - start < len(held)}
    rows = {token: row for theirs in pipe._mesh.all_gather_object(own) for token, row in theirs.items()}
    return torch.stack([rows[token] for token in tokens]) if rows else None
