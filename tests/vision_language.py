"""Tiny vision-language checkpoints, saved from their own classes."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from fullpipe.models.tiny import perturb_constant_weights, shrink_config, truncate_layers

TYPES = ["qwen3_5", "mistral3", "gemma3", "llava", "llava_next", "qwen2_5_vl", "llama4"]


def tiny_vision_language(model_type, blocks=4):
    config = AutoConfig.for_model(model_type)
    if model_type == "qwen2_5_vl":  # its real checkpoints state this, and its default config does not
        config.text_config.rope_parameters["mrope_section"] = [16, 24, 24]
    config = type(config).from_dict(truncate_layers(shrink_config(config.to_dict()), blocks))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    perturb_constant_weights(model, 0)
    return model
