"""Sequence classifiers: transformers' `...ForSequenceClassification`, which score each row by one of its tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedConfig

from fullpipe.errors import FullpipeError, check_count
from fullpipe.models.parts import unwrap_peft

_CLASS_SUFFIX = "ForSequenceClassification"


def is_classifier(model: Any) -> bool:
    return any(kind.__name__.endswith(_CLASS_SUFFIX) for kind in type(unwrap_peft(model)).__mro__)


def is_classifier_config(config: PreTrainedConfig) -> bool:
    named = any(name.endswith(_CLASS_SUFFIX) for name in config.architectures or ())
    return named and type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def convert_to_classifier_config(config: PreTrainedConfig, labels: int) -> None:
    """In place."""
    check_count("num_labels", labels)
    if is_classifier_config(config):
        return check_num_labels(config, labels)
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise FullpipeError(f"transformers has no classifier of the type {config.model_type}; use another model.")
    kind: Any = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    config.architectures, config.num_labels = [kind.__name__], labels


def check_num_labels(config: PreTrainedConfig, labels: int) -> None:
    if config.num_labels != labels:
        raise FullpipeError(
            f"this classifier has {config.num_labels} label(s), not {labels}; a new head needs a language model."
        )


def classifier_head_names(model: Any) -> list[str]:
    """The weights of a classifier that the language model under it lacks."""
    return [name for name in model.state_dict() if not name.startswith(f"{model.base_model_prefix}.")]


def dummy_labels(copy: Any, ids: Tensor) -> Tensor:
    """For any model. A classifier takes several rows only with a padding token, so its copy gets one."""
    if not is_classifier(copy):
        return ids.clone()
    config = copy.config
    config.get_text_config().pad_token_id = config.get_text_config().pad_token_id or 0
    if config.problem_type == "single_label_classification" or (config.problem_type is None and config.num_labels > 1):
        return ids.new_zeros(len(ids))
    return ids.new_zeros(len(ids), config.num_labels, dtype=torch.float32)
