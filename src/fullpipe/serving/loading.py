"""Load a model on this rank, for inference."""

from dataclasses import replace
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from fullpipe.data.tokenizer import load_tokenizer, tokenizer_source
from fullpipe.distributed.commits import pin_commit_on_all_ranks
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.generation.engine_core import EngineCore
from fullpipe.models.adapters.sources import AdapterSource, resolve_base_model
from fullpipe.models.loading.source import is_config_only, read_config
from fullpipe.models.precision import choose_dtype
from fullpipe.pipeline import Pipeline
from fullpipe.progress import progress
from fullpipe.serving.options import ModelOptions


class FoundModel(NamedTuple):
    model: str | AdapterSource
    tokenizer_home: str
    tokenizer: PreTrainedTokenizerBase


def pin_model(options: ModelOptions, mesh: Mesh) -> ModelOptions:
    """Collective. --revision is that of --model."""
    if not options.adapter:
        return pin_commit_on_all_ranks(options, mesh)
    both: Any = pin_commit_on_all_ranks(
        options.for_pipeline(model=AdapterSource(options.model, options.adapter)), mesh
    ).model
    return replace(options, model=both.base, adapter=both.adapter, revision=None)


def find_model(options: ModelOptions) -> FoundModel:
    """All that can be known without reading a weight."""
    base, adapter = options.model, options.adapter
    if named := resolve_base_model(base):
        if adapter:
            raise FullpipeError(f"--model {base} is an adapter, and so is --adapter {adapter}; use --model {named}.")
        base, adapter = named, base
    read_config(base)
    if is_config_only(base):
        raise FullpipeError(f"{base} has no weights, so it would answer with noise; give a trained model.")
    home = tokenizer_source(adapter or base, base)
    return FoundModel(AdapterSource(base, adapter) if adapter else base, home, load_tokenizer(home))


def load_engine(found: FoundModel, options: ModelOptions) -> EngineCore:
    dtype = choose_dtype(options.dtype)
    built = options.for_pipeline(model=found.model, schedule="1f1b", microbatches=None, dtype=dtype, inference=True)
    with progress(f"loading {options.model}"):
        decoder = Pipeline(**vars(built))._decoder(options.microbatches)
        decoder.size_kv_cache(options.cache_tokens)
    return decoder
