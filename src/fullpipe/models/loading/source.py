"""Reads a model's config and tokenizer, and builds the model without weights, from a hub name, a folder or a config."""

import os
import shlex
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig, PreTrainedConfig, PreTrainedModel

from fullpipe.errors import FullpipeError, translate_errors
from fullpipe.models import compat
from fullpipe.models.classifiers import convert_to_classifier_config, is_classifier_config
from fullpipe.models.kernels.recurrent import keep_kernels_off_cpu
from fullpipe.models.kernels.unpatch import restore_plain_code
from fullpipe.models.loading import remote_code
from fullpipe.models.loading.files import (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    SAFETENSORS_NAMES,
    ModelFiles,
    NameOrFolder,
    PinnedSource,
    commit_of,
    is_trusted,
    read_json,
)
from fullpipe.models.loading.tensors import has_weights
from fullpipe.models.parts import drop_towers
from fullpipe.models.quantized.stored import get_4bit_config

DEPTH_NAMES = ("decoder_layers", "num_decoder_layers", "num_hidden_layers", "num_layers", "n_layer", "n_layers")
ADAPTER_CONFIG_NAME = "adapter_config.json"

# Built-in configs of well-known shapes. Their folder also names a byte-level tokenizer, which needs no files.
BUILTIN_CONFIGS = ("llama3-8b", "llama3-70b", "llama3-405b", "gpt-1t", "deepseek-v3", "qwen3-235b-a22b")
_BUILTIN_FOLDER = Path(__file__).parent / "configs"

_DEPTHS = (*DEPTH_NAMES, "depth", "num_blocks", "encoder_layers")
_MAX_BLOCKS = 1024  # eight times those of the deepest published language model

Source = NameOrFolder | PreTrainedConfig


def is_config_only(source: Source) -> bool:
    """Returns whether training starts from scratch. It never does for a hub name, whose weights may be unreachable."""
    if isinstance(source, PreTrainedConfig) or standalone_config_file(source):
        return True
    return ModelFiles(source).folder is not None and not has_weights(source)


def repo_or_folder(source: NameOrFolder) -> str:
    """Returns the hub name or folder that holds the model's other files, such as its tokenizer."""
    file = standalone_config_file(source)
    return PinnedSource(str(file.parent), None, is_trusted(source)) if file else os.fspath(source)


def pin_source(source: NameOrFolder, revision: str | None, trusted: bool) -> PinnedSource:
    """Returns `source` pinned to the commit of `revision`, or else of main: on the hub, or offline in the cache."""
    if isinstance(source, PinnedSource):
        return source
    name = os.fspath(source)
    if standalone_config_file(source) or ModelFiles(source).folder:
        if revision is not None:
            raise FullpipeError(
                f"revision {revision!r} is for a model on the hub, but {name} is on this machine; "
                "give the hub name, or leave the revision out."
            )
        return PinnedSource(name, None, trusted)
    files = ModelFiles(PinnedSource(name, revision))
    try:
        _fetch_config(files) or files.try_fetch(ADAPTER_CONFIG_NAME)
    except FullpipeError:
        if not files.try_fetch(ADAPTER_CONFIG_NAME):  # offline, an adapter's missing config.json is an error too
            raise
    return PinnedSource(name, files.commit, trusted)


def read_config(source: Source) -> PreTrainedConfig:
    """Returns the config of a causal language model that transformers, or a trusted source's own code, implements."""
    if isinstance(source, PreTrainedConfig):
        _check_causal(source, f"this {type(source).__name__}")
        _check_depth(f"this {type(source).__name__}", source.to_dict())
        return deepcopy(source)
    if file := standalone_config_file(source):
        return parse_config(os.fspath(source), file)
    files = ModelFiles(source)
    path = _fetch_config(files)
    no_model = path is None or (files.folder and not files.first_existing(SAFETENSORS_NAMES))
    if no_model and (adapter := files.try_fetch(ADAPTER_CONFIG_NAME)):
        base = read_json(adapter).get("base_model_name_or_path") or "its base model"
        raise FullpipeError(
            f"{files.name} holds only an adapter for {base}; merge the two first, "
            f"with `fullpipe export {shlex.quote(files.name)} --merge --out merged`."
        )
    if path is None:
        raise FullpipeError(f"{files.name} has no config.json; pass a folder written by save_pretrained or a hub name.")
    return parse_config(files.name, path)


def max_positions(config: PreTrainedConfig) -> int | None:
    """Returns the longest sequence that the model takes, or None if its config does not say."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def read_tokenizer(source: str) -> transformers.PreTrainedTokenizerBase:
    """Returns the source's tokenizer. Errors of the tokenizer's backend pass through to the caller."""
    try:
        with remote_code.import_lock(source):
            tokenizer: transformers.PreTrainedTokenizerBase = transformers.AutoTokenizer.from_pretrained(
                str(source), revision=commit_of(source), trust_remote_code=is_trusted(source)
            )
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise FullpipeError(f"it needs remote code; {remote_code.TRUST_ADVICE}.") from error
        raise
    return tokenizer


def build_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Returns the fp32 model for a config. A vision-language model without a causal class loses its towers."""
    classifies = is_classifier_config(config)
    causal = classifies or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    auto: Any = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    auto = transformers.AutoModelForSequenceClassification if classifies else auto
    model: PreTrainedModel = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
    if not causal:
        drop_towers(model)
    restore_plain_code(model)
    keep_kernels_off_cpu(model)
    return model


def build_meta_model(source: Source, num_labels: int | None = None) -> PreTrainedModel:
    """Returns the fp32 model in train mode, with meta parameters and real buffers; a classifier if `num_labels`."""
    config = read_config(source)
    if num_labels is not None:
        convert_to_classifier_config(config, num_labels)
    if get_4bit_config(config):  # build plain layers; the checkpoint's keys say which weights are in 4 bits
        del config.quantization_config
    name = config.name_or_path
    problem = f"transformers cannot build {name or config.model_type}"
    with translate_errors(problem, "check its config.json."), torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            model = build_model(config)
        _materialize_only_buffers(model)
    model.name_or_path = model.config.name_or_path = name
    files = None if isinstance(source, PreTrainedConfig) else ModelFiles(repo_or_folder(source))
    if files and (path := files.try_fetch(GENERATION_CONFIG_NAME)):
        read_json(path)  # says what is wrong with damaged JSON
        model.generation_config = read_generation_config(path)
    model.train()
    return model


def standalone_config_file(source: NameOrFolder) -> Path | None:
    """Returns the config's path if `source` is a JSON file or a built-in config's name, and otherwise None."""
    path = Path(source).expanduser()
    if isinstance(source, str) and source.lower() in BUILTIN_CONFIGS and not path.exists():
        return _BUILTIN_FOLDER / f"{source.lower()}.json"
    is_config = path.suffix == ".json" or path.name.lower() in BUILTIN_CONFIGS
    return path if is_config and path.is_file() else None


def _fetch_config(files: ModelFiles) -> Path | None:
    try:
        return files.fetch(CONFIG_NAME)
    except FullpipeError as error:
        name = files.name.lower()
        if not name.startswith("meta-llama/") and not get_close_matches(name, BUILTIN_CONFIGS, cutoff=0.7):
            raise
        advice = f"To plan, check or train from scratch, these shapes need no download: {', '.join(BUILTIN_CONFIGS)}."
        raise FullpipeError(f"{error} {advice}") from error


def parse_config(name: str, path: Path) -> PreTrainedConfig:
    """Returns the checked config in `path`. Any trusted remote code is taken from the source called `name`."""
    fields = read_json(path)
    for key, value in fields.items():
        if "implementation" in key and "/" in str(value):
            raise FullpipeError(f"{name} asks for remote code with {key}={value!r}; remove that from its config.json.")
    _check_depth(name, fields)
    remote_class = remote_code.load_remote_class(repo_or_folder(name), fields, "AutoConfig")
    model_type = fields.get("model_type")
    if remote_class is None and not (isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING):
        if "auto_map" in fields and not is_trusted(name):
            raise FullpipeError(f"{name} needs remote code; {remote_code.TRUST_ADVICE}.")
        if model_type is None:
            raise FullpipeError(f'{path} names no model_type; add one, such as "llama".')
        raise FullpipeError(f"transformers does not know {name}'s model_type {model_type!r}; upgrade transformers.")
    with translate_errors(f"transformers rejects {path}", "mend that value."):
        if remote_class:
            config: PreTrainedConfig = remote_class.from_pretrained(path)
        else:
            config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    if model_class := remote_code.load_remote_class(repo_or_folder(name), fields, "AutoModelForCausalLM"):
        remote_code.bind_model_class(config, model_class)
    _check_causal(config, name)
    config.name_or_path = name
    return config


def _check_causal(config: PreTrainedConfig, name: str) -> None:
    # BERT and BART have causal classes too, but weights trained as an encoder or a translator make no sense in them.
    other_tasks = ("ForMaskedLM", "ForConditionalGeneration") if config.is_encoder_decoder else ("ForMaskedLM",)
    trained_otherwise = any(model_class.endswith(other_tasks) for model_class in config.architectures or ())
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    if trained_otherwise or not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or reads_images):
        kind = config.architectures[0] if config.architectures else config.model_type
        raise FullpipeError(f"{name} is a {kind}, not a causal language model; use one such as Llama or GPT-2.")


def _check_depth(name: str, fields: dict[str, Any]) -> None:
    """Raises FullpipeError for an absurd number of layers, before anything tries to build each of them."""
    for key, value in fields.items():
        if isinstance(value, dict):
            _check_depth(name, value)
        elif key in _DEPTHS and isinstance(value, int) and value > _MAX_BLOCKS:
            raise FullpipeError(f"{name} has {key}={value}, and the most is {_MAX_BLOCKS} blocks; mend its config.")


def _materialize_only_buffers(model: PreTrainedModel) -> None:
    # Some ways of making a tensor, such as torch.FloatTensor, ignore the default device.
    for parameter in model.parameters():
        if not parameter.is_meta:
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad))
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.is_meta:
                setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype, device="cpu"))
    with torch.device("cpu"):
        compat.initialize_buffers(model)


def read_generation_config(path: Path) -> GenerationConfig:
    errors = OSError, TypeError, ValueError, AttributeError
    with translate_errors(f"transformers rejects {path}", "mend or delete it.", *errors):
        return GenerationConfig.from_pretrained(path.parent)
