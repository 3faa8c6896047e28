"""The tokens on which a tuned model must stop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from fullpipe.models.adapters.lora import is_peft
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.source import end_names
from fullpipe.models.loading.tensors import load_tensors

_SAMPLE = 64  # rows
_TINY, _ALIKE = 0.01, 0.99


def stop_tokens(model: Any) -> list[int]:
    given = model.generation_config.eos_token_id if model.can_generate() else None
    return [] if given is None else [given] if isinstance(given, int) else list(given)


def prepare_model(model: Any, tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> None:
    """Make it stop on `tokens`. A classifier scores the last token that is not its padding token, so it gets one."""
    if is_classifier(model):
        config = model.config.get_text_config()
        if is_peft(model) and config.pad_token_id in range(len(tokenizer)):
            return  # plain peft opens an adapter with its base's padding token
        choices = tokenizer.pad_token_id, config.pad_token_id, tokenizer.eos_token_id, 0
        config.pad_token_id = next(token for token in choices if token is not None)
    elif new := [token for token in tokens if token not in stop_tokens(model)]:
        model.generation_config.eos_token_id = [*stop_tokens(model), *new]


def untrained_notes(source: str, model: Any, tokens: Sequence[int], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """LoRA leaves the head as it is, so it cannot make the model pick a token whose row never learned anything."""
    head = model.get_output_embeddings().weight
    name = next(name for name, weight in model.named_parameters() if weight is head)
    head_name = ",".join(end.rpartition(".")[2] for end in end_names(model))

    def rows(start: int) -> tuple[Tensor, Tensor]:
        length = min(_SAMPLE, len(head))
        start = max(0, min(start, len(head) - length))
        values = load_tensors(source, model, [name], windows={name: (0, start, length)})[name]
        return torch.arange(start, start + length), values

    def is_untrained(token: int) -> bool:
        """Its row is next to nothing, or is that of other reserved tokens: all got the same push away from the text."""
        samples = [rows(start) for start in (len(head) // 8, token - _SAMPLE // 2, len(head))]
        ids, values = (torch.cat(column) for column in zip(*samples, strict=True))
        own, usual = values[ids == token][0], samples[0][1]
        if own.norm() <= _TINY * usual.norm(dim=1).median():
            return True
        mean = usual.mean(0)  # trained rows have much in common too
        return bool(torch.cosine_similarity(values[ids != token] - mean, own - mean).max() > _ALIKE)

    return [
        f"warning: answers end with {tokenizer.decode([token])}, whose embedding is untrained in {source}. LoRA cannot "
        f"learn it, so the model will not stop; add --modules-to-save {head_name}, or start from an instruct model"
        for token in tokens
        if token < len(head) and is_untrained(token)
    ]
