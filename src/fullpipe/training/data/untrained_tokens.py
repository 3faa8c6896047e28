"""Finds the special tokens in the data whose rows of the embedding or the head were never trained.

Base models reserve such tokens for chats and tool calls. LoRA on the blocks cannot make a model tell one from its
twins, so the model would never end its turn. An adapter therefore trains those rows too.
"""

from collections.abc import Callable, Mapping, Sequence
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
from fullpipe.models.adapters.layers import base_layer
from fullpipe.models.adapters.lora import is_peft
from fullpipe.models.adapters.sources import resolve_base_model
from fullpipe.models.adapters.trainable_tokens import flatten_token_indices, untrainable_tokens
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.source import build_meta_model, is_config_only
from fullpipe.models.loading.tensors import TensorLoader
from fullpipe.models.loading.window import Window, read_rows
from fullpipe.models.tensors import state_with_aliases
from fullpipe.pipeline import Pipeline
from fullpipe.progress import progress
from fullpipe.training.data.inputs import TrainingData
from fullpipe.training.options import TrainOptions

_SAMPLE_ROWS = 64
_NEGLIGIBLE_NORM, _TWIN_COSINE = 0.01, 0.99
_MAX_NAMED = 8  # tokens in a message

# From a weight's name and some tokens to their rows of it, or to None if the weight is trained whole.
ReadRows = Callable[[str, list[int]], Tensor | None]


def tokens_to_train(options: TrainOptions, data: TrainingData, mesh: Mesh) -> list[int]:
    """Returns the tokens whose embeddings a job's adapter must train too. Collective."""
    with mesh.sync_errors():
        wanted = mesh.rank == 0 and data.adapter and options.objective != "reward"  # a reward model emits no token
        tokens = _untrained_in_source(options.model, data.corpus, data.tokenizer) if wanted else []
    return mesh.all_gather_object(tokens)[0]


def _untrained_in_source(model: str, corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the special tokens in `corpus` that are untrained in a model's files, reading only a few rows."""
    source = resolve_base_model(model) or model
    if is_config_only(source):
        return []
    base = build_meta_model(source)

    def read_window(name: str, window: Window) -> Tensor:
        return TensorLoader(source, base, windows={name: window}).load([name])[name]

    tokens = _special_tokens(corpus, tokenizer)
    return _find_untrained(base, tokens, lambda name, wanted: read_rows(partial(read_window, name), wanted))


def describe_trained_tokens(pipe: Pipeline, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    tokens = _trainable_tokens(pipe.module)
    return [f"the adapter also trains the embeddings of {_token_names(tokens, tokenizer)}"] if tokens else []


def check_learnable(pipe: Pipeline, corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> None:
    """Raises FullpipeError if the data has untrained special tokens that the adapter leaves frozen. Collective."""
    model = pipe.module
    if not is_peft(model) or is_classifier(model) or pipe.pipeline_config.model.inference:
        return
    local = untrainable_tokens(model, _special_tokens(corpus, tokenizer))
    frozen = sorted({token for tokens in pipe.all_gather_object(local) for token in tokens})
    if untrained := _find_untrained(model, frozen, partial(_gather_rows, pipe)):
        needed = sorted({*_trainable_tokens(model), *untrained})
        raise FullpipeError(
            f"the data has {_token_names(untrained, tokenizer)}, whose embeddings are untrained in this model, and "
            f"LoRA alone cannot learn such tokens; pass trainable_tokens={needed} to Pipeline, or for a PEFT model put "
            "them in its trainable_token_indices, for the embedding and the head."
        )


def _trainable_tokens(model: Any) -> list[int]:
    config = model.active_peft_config if is_peft(model) else None
    return sorted(flatten_token_indices(getattr(config, "trainable_token_indices", None)))


def _token_names(tokens: Sequence[int], tokenizer: PreTrainedTokenizerBase) -> str:
    more = f" and {len(tokens) - _MAX_NAMED:,} more" if len(tokens) > _MAX_NAMED else ""
    return ", ".join(str(tokenizer.decode([token])) for token in tokens[:_MAX_NAMED]) + more


def _special_tokens(corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the tokenizer's added tokens that occur in the data, and the tokens that end its answers."""
    added = np.array(sorted(tokenizer.added_tokens_decoder), dtype=np.int64)
    seen = np.zeros(max(added, default=0) + 2, dtype=bool)  # the last entry stands for all later tokens
    with progress("looking for special tokens in the data", len(corpus)) as update:
        for index in range(len(corpus)):
            seen[np.minimum(corpus[index] % START_BIT, len(seen) - 1)] = True
            update(index)
    return sorted({*added[seen[added]].tolist(), *corpus.stop_tokens})


def _find_untrained(model: Any, tokens: Sequence[int], read: ReadRows) -> list[int]:
    """Returns those of `tokens` whose row of the embedding or the head is untrained."""
    names = {id(tensor): name for name, (tensor, _) in state_with_aliases(model).items()}
    found: set[int] = set()
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    # Of tied layers the head comes last and counts, since it has no padding token, whose row is zero by design.
    layers = [base_layer(end) for end in ends if end is not None]
    for name, layer in {names[id(layer.weight)]: layer for layer in layers if id(layer.weight) in names}.items():
        size, padding = len(layer.weight), getattr(layer, "padding_idx", None)
        candidates = [token for token in tokens if token < size and token != padding]
        wanted = sorted({row for token in candidates for sample in _comparison_rows(token, size) for row in sample})
        values = read(name, wanted) if wanted else None
        if values is not None:
            rows = dict(zip(wanted, values.float(), strict=True))
            found.update(token for token in candidates if _is_untrained(token, size, rows))
    return sorted(found)


def _comparison_rows(token: int, size: int) -> list[range]:
    """Returns rows of some ordinary tokens, of the token's neighbours, and of the end, which is often padding."""
    length = min(_SAMPLE_ROWS, size)
    starts = (max(0, min(start, size - length)) for start in (size // 8, token - _SAMPLE_ROWS // 2, size))
    return [range(start, start + length) for start in starts]


def _is_untrained(token: int, size: int, rows: Mapping[int, Tensor]) -> bool:
    """Returns whether a token's row is nearly zero, or nearly equal to another token's.

    Reserved tokens end up alike, since training gives them all the same push away from the text.
    """
    samples = _comparison_rows(token, size)
    ordinary = torch.stack([rows[other] for other in samples[0]])
    others = torch.stack([rows[other] for sample in samples for other in sample if other != token])
    if rows[token].norm() <= _NEGLIGIBLE_NORM * ordinary.norm(dim=1).median():
        return True
    mean = ordinary.mean(0)  # trained rows have much in common too
    return bool(torch.cosine_similarity(others - mean, rows[token] - mean).max() > _TWIN_COSINE)


def _gather_rows(pipe: Pipeline, name: str, tokens: list[int]) -> Tensor | None:
    """Returns a frozen weight's rows for `tokens` from whichever ranks hold them, or None if it trains. Collective."""
    local: dict[int, Tensor] = {}
    weight = dict(pipe.named_parameters()).get(name)
    if weight is not None and not weight.requires_grad:
        shard = pipe.local_shards()[name]
        held, start = shard.tensor, shard.offsets[0]
        local = {token: held[token - start].to("cpu", copy=True) for token in tokens if 0 <= token - start < len(held)}
    rows = {token: row for rank_rows in pipe.all_gather_object(local) for token, row in rank_rows.items()}
    return torch.stack([rows[token] for token in tokens]) if rows else None
