"""The tokens on which a tuned model must stop."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from fullpipe.models.adapters.lora import is_peft
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.stop_tokens import add_stop_tokens


def set_special_tokens(model: Any, tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> None:
    """Make it stop on `tokens`. A classifier scores the last token that is not its padding token, so it gets one."""
    if is_classifier(model):
        config = model.config.get_text_config()
        if is_peft(model) and config.pad_token_id in range(len(tokenizer)):
            return  # plain peft opens an adapter with its base's padding token
        choices = tokenizer.pad_token_id, config.pad_token_id, tokenizer.eos_token_id, 0
        config.pad_token_id = next(token for token in choices if token is not None)
    else:
        add_stop_tokens(model, tokens)
