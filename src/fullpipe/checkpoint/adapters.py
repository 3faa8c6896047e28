"""Matches an adapter's checkpoint to a pipeline. It lacks the frozen base, so the base must be the same."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fullpipe.checkpoint import storage
from fullpipe.checkpoint.state_shard import StateShard, weight_key
from fullpipe.checkpoint.values import decode
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.lora import base_weight_name, import_peft, is_peft
from fullpipe.models.adapters.sources import Provenance
from fullpipe.models.adapters.trainable_tokens import flatten_token_indices
from fullpipe.models.loading.digests import FILES_DIGEST_PREFIX, weights_differ
from fullpipe.models.loading.files import PinnedSource, commit_of
from fullpipe.models.loading.source import build_meta_model
from fullpipe.models.loading.tensors import TensorLoader


def checkpoint_provenance(metadata: Mapping[str, Any]) -> Provenance:
    """Returns what a checkpoint records about its adapter's base. An old one has at most its run's identity."""
    description = metadata["model"]
    if stored := (description["adapter"] or {}).get("base"):
        return Provenance.from_fields(stored)
    found = run_provenance(metadata["extra"].get("identity"))
    return replace(found, dtype="bfloat16" if description.get("bf16") else "float32")


def run_provenance(identity: Any) -> Provenance:
    """Returns what the stored identity of a `fullpipe train` run records about the base model."""
    with suppress(KeyError, TypeError, AttributeError):
        model = identity["model"]
        return Provenance(
            name=None if model.get("adapter") else identity["names"]["model"],
            digest=model["weights"] if model["weights"].startswith(FILES_DIGEST_PREFIX) else None,
            quantize=identity["options"].get("--quantize") or "none",
        )
    return Provenance()


def stores_base(metadata: Mapping[str, Any]) -> bool:
    """Returns whether an adapter's checkpoint holds the frozen base too, as it does for an unquantized model object."""
    return metadata["model"]["source"] is None and checkpoint_provenance(metadata).quantize != "nf4"


def check_same_base(path: Path, metadata: Mapping[str, Any], state_shard: StateShard) -> None:
    """Raises FullpipeError if the checkpoint's adapter was trained with another base, scaling or trainable tokens."""
    description = metadata["model"]
    if not (description["adapter"] and is_peft(state_shard.model)):
        return
    trained_on, current = checkpoint_provenance(metadata), state_shard.provenance
    commits = description.get("commit"), commit_of(state_shard.source)
    if all(commits) and commits[0] != commits[1]:
        raise FullpipeError(
            f"{path} is an adapter for commit {commits[0]} of {description['source']}, but this pipeline has commit "
            f"{commits[1]} of {state_shard.source}; build it with revision={commits[0]!r}."
        )
    if trained_on.quantize and trained_on.quantize != current.quantize:
        raise FullpipeError(
            f"{path} was trained with quantize={trained_on.quantize!r}, but this pipeline has "
            f"quantize={current.quantize!r}; build it with quantize={trained_on.quantize!r}."
        )
    if not (stores_base(metadata) or all(commits)) and _base_weights_differ(state_shard, trained_on, metadata):
        raise FullpipeError(
            f"{path} is an adapter for the weights that {description['source'] or trained_on.name} had then, and "
            f"{current.name or 'this model'} has others; build the pipeline on the base that it was trained on."
        )
    configs = decode(description["adapter"]["config"]), state_shard.model.active_peft_config.to_dict()
    saved_tokens, tokens = (flatten_token_indices(config.get("trainable_token_indices")) for config in configs)
    if saved_tokens and saved_tokens != tokens:  # without saved rows, the pipeline's start as the frozen ones
        raise FullpipeError(
            f"{path} has trained rows for the tokens {saved_tokens}, but this pipeline has {tokens or 'none'}; "
            f"build it with trainable_tokens={saved_tokens}."
        )
    for name, saved, value in _scaling_differences(configs[0], description["shapes"], state_shard.model):
        raise FullpipeError(
            f"{path} was trained with {name}={saved}, but this pipeline has {name}={value}, which would scale the "
            f"adapter otherwise; build it with {name}={saved}."
        )


def _base_weights_differ(state_shard: StateShard, trained_on: Provenance, metadata: Mapping[str, Any]) -> bool:
    """Returns whether the base's digest has changed, which only rank 0 knows, or a model object was modified."""
    source, digest = state_shard.source, state_shard.provenance.digest
    if source is None and _frozen_matrix_differs(state_shard, metadata):
        return True
    if not (trained_on.digest and digest):
        return False
    if trained_on.digest.startswith(FILES_DIGEST_PREFIX):
        return bool(source and not commit_of(source) and weights_differ(source, trained_on.digest))
    return trained_on.digest != digest


def _frozen_matrix_differs(state_shard: StateShard, metadata: Mapping[str, Any]) -> bool:
    """Returns whether this rank's smallest frozen matrix differs from the checkpoint's base, if that is readable."""
    description, weights = metadata["model"], state_shard.parameters
    unsaved = (name for name in weights if weight_key(name) not in metadata["tensors"])
    frozen = [name for name in unsaved if weights[name].ndim == 2 and base_weight_name(name)]
    if not (frozen and description["source"]):
        return False
    name = min(frozen, key=lambda name: weights[name].numel())
    source, base_name = PinnedSource(description["source"], description.get("commit")), base_weight_name(name) or name
    shard = state_shard.tensor_shard(name, weights[name])
    with suppress(FullpipeError):
        original = TensorLoader(source, build_meta_model(source)).load([base_name])[base_name]
        for dim, start in enumerate(shard.offsets):
            original = original[(slice(None),) * dim + (slice(start, start + shard.tensor.shape[dim]),)]
        current, bf16_rounding = shard.tensor.float().cpu(), 2**-7
        return original.shape == current.shape and not torch.allclose(original, current, bf16_rounding, atol=1e-6)
    return False


def _scaling_differences(saved: Any, saved_names: Mapping[str, Any], model: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields (name, saved value, current value) for each differing setting that scales the adapter's output."""
    current = model.active_peft_config.to_dict()
    for key in (key for key in current if key.endswith("alpha") or key in ("use_rslora", "scaling")):
        if key in saved and saved[key] != current[key]:
            yield key, saved[key], current[key]
    # Patterns are compared by their effect on the layers that both adapt, since releases spell them differently.
    patterns = saved.get("alpha_pattern") or {}, current.get("alpha_pattern") or {}
    adapted = {name.partition(".lora_")[0] for name in saved_names if ".lora_" in name}
    for name, layer in model.named_modules():
        if name in adapted and patterns[0] != patterns[1]:
            key = ".".join(filter(None, (base_weight_name(name), getattr(layer, "parameter_name", None))))
            if len({pattern.get(import_peft().utils.other.get_pattern_key(pattern, key)) for pattern in patterns}) > 1:
                yield "alpha_pattern", *patterns


def match_adapter_layers(
    path: Path, metadata: dict[str, Any], model_shapes: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Sequence[int]], dict[str, str]]:
    """Returns the checkpoint's shapes as if it adapted the model's layers, and its name for each weight it has.

    Earlier versions chose other layers for `lora_rank`: not all experts, and vision towers. An adapter whose B is zero
    changes no output, so it may be added or dropped. Any other difference stays in the shapes.
    """
    saved = metadata["model"]["shapes"]
    if not any(base_weight_name(name) is None and name in saved for name in model_shapes):
        return saved, {name: name for name in model_shapes}
    # A layer's own weights are renamed when an adapter wraps it.
    unmatched = {base: name for name in saved if name not in model_shapes and (base := base_weight_name(name))}
    names = {}
    for name in model_shapes:
        if name in saved:
            names[name] = name
        elif base := base_weight_name(name):
            names[name] = unmatched.get(base, name)
    shapes = {name: saved[saved_name] for name, saved_name in names.items() if saved_name in saved}
    shapes |= {name: shape for name, shape in model_shapes.items() if name not in names}
    extra = saved.keys() - names.values()
    lora_b = (storage.read_full(path, metadata["tensors"], weight_key(name)) for name in extra if ".lora_B." in name)
    if any(base_weight_name(name) is not None for name in extra) or any(matrix.any() for matrix in lora_b):
        shapes |= {name: saved[name] for name in sorted(extra)}
    return shapes, names
