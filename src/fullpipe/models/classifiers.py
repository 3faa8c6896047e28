"""Support for transformers' `...ForSequenceClassification` models, which score each row by one of its tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedConfig

from fullpipe.errors import FullpipeError, check_count
from fullpipe.models.devices import upload
from fullpipe.models.parts import unwrap_peft

_CLASS_SUFFIX = "ForSequenceClassification"


def is_classifier(model: Any) -> bool:
    return any(cls.__name__.endswith(_CLASS_SUFFIX) for cls in type(unwrap_peft(model)).__mro__)


def is_classifier_config(config: PreTrainedConfig) -> bool:
    """Returns whether the config's `architectures` name a sequence classifier that transformers implements."""
    named = any(name.endswith(_CLASS_SUFFIX) for name in config.architectures or ())
    return named and type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def convert_to_classifier_config(config: PreTrainedConfig, num_labels: int) -> None:
    """Makes the config, in place, that of a sequence classifier with `num_labels` labels."""
    check_count("num_labels", num_labels)
    if is_classifier_config(config):
        return check_num_labels(config, num_labels)
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise FullpipeError(f"transformers has no classifier of the type {config.model_type}; use another model.")
    model_class: Any = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    config.architectures, config.num_labels = [model_class.__name__], num_labels


def check_num_labels(config: PreTrainedConfig, num_labels: int) -> None:
    if config.num_labels != num_labels:
        raise FullpipeError(
            f"this classifier has {config.num_labels} label(s), not {num_labels}; a new head needs a language model."
        )


def classifier_head_names(model: Any) -> list[str]:
    """Returns the names of a classifier's weights that the language model under it lacks."""
    return [name for name in model.state_dict() if not name.startswith(f"{model.base_model_prefix}.")]


def classify_tokens(model: Any, tokens: Tensor, *, input_ids: Tensor, position_ids: Tensor, **arguments: Any) -> Any:
    """Runs a classifier on one row that holds several sequences, and scores them by these `tokens`.

    Its backbone gets the row. The classifier's own pooling and loss get a row of one token for each sequence.
    """
    tokens, backbone = upload(tokens, input_ids.device), unwrap_peft(model).base_model

    def give_row(module: object, args: object, kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]]:
        return (), kwargs | {"input_ids": input_ids, "position_ids": position_ids}

    def take_tokens(module: object, args: object, output: Any) -> None:
        output.last_hidden_state = output.last_hidden_state[0].index_select(0, tokens)[:, None]

    with backbone.register_forward_pre_hook(give_row, with_kwargs=True), backbone.register_forward_hook(take_tokens):
        return model(input_ids=input_ids[0].index_select(0, tokens)[:, None], **arguments)


def dummy_labels(model: Any, ids: Tensor) -> Tensor:
    """Returns labels for a trial loss on `ids`. A classifier's config gets a pad token in place, so pass a copy."""
    if not is_classifier(model):
        return ids.clone()
    config = model.config
    # Without a padding token a classifier takes only one row.
    config.get_text_config().pad_token_id = config.get_text_config().pad_token_id or 0
    if config.problem_type == "single_label_classification" or (config.problem_type is None and config.num_labels > 1):
        return ids.new_zeros(len(ids))
    return ids.new_zeros(len(ids), config.num_labels, dtype=torch.float32)
