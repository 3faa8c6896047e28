"""Loading a model on this rank, for inference."""

from dataclasses import replace
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from fullpipe.building import build_engine
from fullpipe.data.tokenizer import load_tokenizer, tokenizer_source
from fullpipe.distributed.commits import pin_commit_on_all_ranks
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.generation.engine_core import EngineCore
from fullpipe.generation.model_runner import ModelRunner
from fullpipe.launch import watchdog
from fullpipe.models.adapters.sources import AdapterSource, resolve_base_model
from fullpipe.models.loading.source import is_config_only, read_config
from fullpipe.models.precision import choose_dtype
from fullpipe.progress import progress
from fullpipe.serving.options import ModelOptions
from fullpipe.unsupported import check_features


class FoundModel(NamedTuple):
    """A model, perhaps with an adapter, whose config has been read and whose tokenizer is loaded."""

    model: str | AdapterSource
    tokenizer_source: str
    tokenizer: PreTrainedTokenizerBase


def pin_model(options: ModelOptions, mesh: Mesh) -> ModelOptions:
    """Returns the options with the model and adapter pinned to one hub commit each on all ranks. Collective."""
    if not options.adapter:
        return pin_commit_on_all_ranks(options, mesh)
    adapted = options.for_pipeline(model=AdapterSource(options.model, options.adapter))
    both: Any = pin_commit_on_all_ranks(adapted, mesh).model
    return replace(options, model=both.base, adapter=both.adapter, revision=None)


def find_model(options: ModelOptions) -> FoundModel:
    """Resolves the base model and the adapter, and loads the tokenizer. It reads no weights."""
    base, adapter = options.model, options.adapter
    if its_base := resolve_base_model(base):
        if adapter:
            raise FullpipeError(f"--model {base} is an adapter, and so is --adapter {adapter}; use --model {its_base}.")
        base, adapter = its_base, base
    read_config(base)
    if is_config_only(base):
        raise FullpipeError(f"{base} has no weights, so it would answer with noise; give a trained model.")
    source = tokenizer_source(adapter or base, base)
    return FoundModel(AdapterSource(base, adapter) if adapter else base, source, load_tokenizer(source))


def load_engine(found: FoundModel, options: ModelOptions) -> EngineCore:
    """Loads this rank's stages, and returns an engine whose KV cache is sized for the free memory. Collective."""
    dtype = choose_dtype(options.dtype)
    config = options.for_pipeline(model=found.model, schedule="1f1b", microbatches=None, dtype=dtype, inference=True)
    config = replace(config, share_prefixes=False)  # of training's rows; the KV cache has its own way
    with progress(f"loading {options.model}"):
        with watchdog.named_phase("loading the model"):
            built = build_engine(config)
        check_features({**built.features, "generate": True})
        engine = EngineCore(ModelRunner(built.engine), options.microbatches)
        engine.size_kv_cache(options.cache_tokens)
    return engine
