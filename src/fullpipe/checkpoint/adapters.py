"""An adapter's checkpoint lacks the frozen base, so it loads only onto that base, with the adapter scaled as it was."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fullpipe.checkpoint.state_shard import StateShard, weight_key
from fullpipe.checkpoint.values import decode
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.lora import base_weight_name, import_peft, is_peft
from fullpipe.models.adapters.sources import Provenance
from fullpipe.models.adapters.trainable_tokens import flatten_token_indices
from fullpipe.models.loading.digests import FILES_DIGEST_PREFIX, weights_differ
from fullpipe.models.loading.files import PinnedSource, commit_of
from fullpipe.models.loading.source import build_meta_model
from fullpipe.models.loading.tensors import load_tensors


def checkpoint_provenance(metadata: Mapping[str, Any]) -> Provenance:
    """What a checkpoint says of its adapter's base. One from an earlier release has at most its run's identity."""
    facts = metadata["model"]
    if stored := (facts["adapter"] or {}).get("base"):
        return Provenance.from_fields(stored)
    found = run_provenance(metadata["extra"].get("identity"))
    return replace(found, dtype="bfloat16" if facts.get("bf16") else "float32")


def run_provenance(identity: Any) -> Provenance:
    """What the identity of a run of `fullpipe train` says of the base."""
    with suppress(KeyError, TypeError, AttributeError):
        model = identity["model"]
        return Provenance(
            name=None if model.get("adapter") else identity["names"]["model"],
            digest=model["weights"] if model["weights"].startswith(FILES_DIGEST_PREFIX) else None,
            quantize=identity["options"].get("--quantize") or "none",
        )
    return Provenance()


def check_same_base(path: Path, metadata: Mapping[str, Any], state_shard: StateShard) -> None:
    facts = metadata["model"]
    if not (facts["adapter"] and is_peft(state_shard.model)):
        return
    was, now = checkpoint_provenance(metadata), state_shard.provenance
    commits = facts.get("commit"), commit_of(state_shard.source)
    if all(commits) and commits[0] != commits[1]:
        raise FullpipeError(
            f"{path} is an adapter for commit {commits[0]} of {facts['source']}, but this pipeline has commit "
            f"{commits[1]} of {state_shard.source}; build it with revision={commits[0]!r}."
        )
    if was.quantize and was.quantize != now.quantize:
        raise FullpipeError(
            f"{path} was trained with quantize={was.quantize!r}, but this pipeline has quantize={now.quantize!r}; "
            f"build it with quantize={was.quantize!r}."
        )
    holds_the_base = facts["source"] is None and was.quantize != "nf4"
    if not (holds_the_base or all(commits)) and _has_other_weights(state_shard, was, metadata):
        raise FullpipeError(
            f"{path} is an adapter for the weights that {facts['source'] or was.name} had then, and "
            f"{now.name or 'this model'} has others; build the pipeline on the base that it was trained on."
        )
    configs = decode(facts["adapter"]["config"]), state_shard.model.active_peft_config.to_dict()
    theirs, own = (flatten_token_indices(config.get("trainable_token_indices")) for config in configs)
    if theirs and theirs != own:  # where the checkpoint has none, the pipeline's rows start as the frozen ones
        raise FullpipeError(
            f"{path} has trained rows for the tokens {theirs}, but this pipeline has {own or 'none'}; "
            f"build it with trainable_tokens={theirs}."
        )
    for name, saved, ours in _other_scaling(configs[0], facts["shapes"], state_shard.model):
        raise FullpipeError(
            f"{path} was trained with {name}={saved}, but this pipeline has {name}={ours}, which would scale the "
            f"adapter otherwise; build it with {name}={saved}."
        )


def _has_other_weights(state_shard: StateShard, was: Provenance, metadata: Mapping[str, Any]) -> bool:
    """Only rank 0 has a digest. A model object may have been changed in memory, so it is also compared itself."""
    source, digest = state_shard.source, state_shard.provenance.digest
    if source is None and _differs_from_source(state_shard, metadata):
        return True
    if not (was.digest and digest):
        return False
    if was.digest.startswith(FILES_DIGEST_PREFIX):
        return bool(source and not commit_of(source) and weights_differ(source, was.digest))
    return was.digest != digest


def _differs_from_source(state_shard: StateShard, metadata: Mapping[str, Any]) -> bool:
    """Compares this rank's smallest frozen matrix with that of the checkpoint's base, if that can still be read."""
    facts, weights = metadata["model"], state_shard.parameters
    absent = [
        n for n in weights if weights[n].ndim == 2 and weight_key(n) not in metadata["tensors"] and base_weight_name(n)
    ]
    if not (absent and facts["source"]):
        return False
    name = min(absent, key=lambda name: weights[name].numel())
    source, stored = PinnedSource(facts["source"], facts.get("commit")), base_weight_name(name) or name
    piece = state_shard.tensor_shard(name, weights[name])
    with suppress(FullpipeError):
        theirs = load_tensors(source, build_meta_model(source), [stored], four_bits=True)[stored]
        for dim, start in enumerate(piece.offsets):
            theirs = theirs[(slice(None),) * dim + (slice(start, start + piece.tensor.shape[dim]),)]
        ours = piece.tensor.float().cpu()
        return theirs.shape == ours.shape and not torch.allclose(theirs, ours, rtol=2**-7, atol=1e-6)  # bf16's rounding
    return False


def _other_scaling(saved: Mapping[str, Any], names: Mapping[str, Any], model: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each setting that scales the adapter's output and differs, with its saved value and the model's."""
    ours = model.active_peft_config.to_dict()
    for key in (key for key in ours if key.endswith("alpha") or key in ("use_rslora", "scaling")):
        if key in saved and saved[key] != ours[key]:
            yield key, saved[key], ours[key]
    # Patterns are compared by their effect on the layers that both adapt, since releases spell them differently.
    patterns = saved.get("alpha_pattern") or {}, ours.get("alpha_pattern") or {}
    adapted = {name.partition(".lora_")[0] for name in names if ".lora_" in name}
    for name, layer in model.named_modules():
        if name in adapted and patterns[0] != patterns[1]:
            key = ".".join(filter(None, (base_weight_name(name), getattr(layer, "parameter_name", None))))
            if len({one.get(import_peft().utils.other.get_pattern_key(one, key)) for one in patterns}) > 1:
                yield "alpha_pattern", *patterns
