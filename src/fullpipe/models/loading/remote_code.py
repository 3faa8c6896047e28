"""Imports the Python code that comes with a model, only for a source that the user trusts.

Trust stays out of a config's fields, where a file could forge it. A trusted config gets a class of its own, for which
transformers builds the model's own class. So copies of that config, tiny ones too, build it without any argument.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationMixin, PreTrainedConfig, dynamic_module_utils

from fullpipe.errors import translate_errors
from fullpipe.models import compat
from fullpipe.models.loading.files import commit_of, is_trusted

TRUST_ADVICE = "read its code, and to run it add --trust-remote-code, or in Python trust_remote_code=True"


@contextmanager
def import_lock(source: str) -> Iterator[None]:
    """Holds a file lock for a trusted source, since all ranks copy its code into one cache and import it from there."""
    if not is_trusted(source):
        yield
        return
    folder = Path(dynamic_module_utils.HF_MODULES_CACHE)  # type: ignore[attr-defined]
    folder.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(folder / "fullpipe.lock"):
        yield


def load_remote_class(source: str, fields: Mapping[str, Any], auto_class: str) -> Any:
    """Returns the class that a trusted source's `auto_map` names for `auto_class`, such as "AutoConfig", or None."""
    names = fields.get("auto_map")
    if not (is_trusted(source) and isinstance(names, dict) and auto_class in names):
        return None
    location = str(Path(source).expanduser()) if source.startswith("~") else str(source)
    advice = "check that its files are there, and install the packages and the transformers that it was written for."
    with translate_errors(f"{names[auto_class]} of {source} cannot be imported", advice), import_lock(source):
        remote_class: Any = dynamic_module_utils.get_class_from_dynamic_module(
            names[auto_class], location, revision=commit_of(source)
        )
        remote_class.register_for_auto_class(auto_class)
    return remote_class


def bind_model_class(config: Any, model_class: type) -> None:
    """Makes this config, and every later copy of it, build `model_class`."""
    config_class: type = type(config)
    config.__class__ = _bound_config_class(config_class, model_class)


def has_remote_code(config: PreTrainedConfig) -> bool:
    return "fullpipe_bound" in vars(type(config))


def save_remote_code(model: Any, folder: Path, config: Any = None) -> None:
    """Copies the files that define a model's remote classes into `folder`, and names the classes in `config`."""
    for part in (model.config, model):
        if compat.is_remote_class(part):
            dynamic_module_utils.custom_object_save(part, folder, config)


@cache
def _bound_config_class(config_class: Any, model_class: Any) -> Any:
    """Returns a subclass of `config_class` for which AutoModelForCausalLM builds `model_class`."""
    body = {"__init__": config_class.__init__, "__module__": config_class.__module__, "fullpipe_bound": True}
    bound: Any = type(config_class.__name__, (config_class,), body)
    if not issubclass(model_class, GenerationMixin) and hasattr(model_class, "prepare_inputs_for_generation"):
        # As transformers does for code from the time when every model had the mixin.
        model_class = type(model_class.__name__, (model_class, GenerationMixin), {"__module__": model_class.__module__})
    MODEL_FOR_CAUSAL_LM_MAPPING.register(bound, model_class, exist_ok=True)
    return bound
