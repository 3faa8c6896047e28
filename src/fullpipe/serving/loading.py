"""Load a model on this rank, for inference."""

from dataclasses import replace
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from fullpipe.data.tokenizer import load_tokenizer, tokenizer_home
from fullpipe.distributed.commits import pin_together
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.generation.decoder import Decoder
from fullpipe.models.adapters.sources import Adapted, named_base
from fullpipe.models.loading.source import is_config_only, read_config
from fullpipe.models.precision import choose_dtype
from fullpipe.pipeline import Pipeline
from fullpipe.progress import progress
from fullpipe.serving.options import ModelOptions


class Found(NamedTuple):
    model: str | Adapted
    tokenizer_home: str
    tokenizer: PreTrainedTokenizerBase


def pin_model(options: ModelOptions, mesh: Mesh) -> ModelOptions:
    """Collective. --revision is that of --model."""
    if not options.adapter:
        return pin_together(options, mesh)
    both: Any = pin_together(options.for_pipeline(model=Adapted(options.model, options.adapter)), mesh).model
    return replace(options, model=both.base, adapter=both.adapter, revision=None)


def find_model(options: ModelOptions) -> Found:
    """All that can be known without reading a weight."""
    base, adapter = options.model, options.adapter
    if named := named_base(base):
        if adapter:
            raise FullpipeError(f"--model {base} is an adapter, and so is --adapter {adapter}; use --model {named}.")
        base, adapter = named, base
    read_config(base)
    if is_config_only(base):
        raise FullpipeError(f"{base} has no weights, so it would answer with noise; give a trained model.")
    home = tokenizer_home(adapter or base, base)
    return Found(Adapted(base, adapter) if adapter else base, home, load_tokenizer(home))


def load_decoder(found: Found, options: ModelOptions) -> Decoder:
    dtype = choose_dtype(options.dtype)
    built = options.for_pipeline(model=found.model, schedule="1f1b", microbatches=None, dtype=dtype, inference=True)
    with progress(f"loading {options.model}"):
        decoder = Pipeline(**vars(built))._decoder(options.microbatches)
        decoder.fit_cache(options.cache_tokens)
    return decoder
