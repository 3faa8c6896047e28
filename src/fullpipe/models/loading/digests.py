"""Digests that tell two models of one shape apart. They take samples, since reading a large model takes minutes."""

import hashlib
from collections.abc import Collection
from math import prod
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache

from fullpipe.errors import FullpipeError
from fullpipe.models.loading.files import CONFIG_NAME, ModelFiles, commit_of
from fullpipe.models.loading.shards import SafetensorsCheckpoint, StoredTensor
from fullpipe.models.loading.source import is_config_only

FILES_DIGEST_PREFIX = "digest "  # how a `files_digest` of a folder starts
_FILE_SAMPLES, _FILE_SAMPLE_BYTES = 64, 4096
# Stored digests depend on these three numbers.
_TOTAL_VALUES, _TOTAL_READS, _MAX_READS_PER_TENSOR = 1 << 24, 8192, 16


def files_digest(model: str) -> str:
    """Identifies a run's weights: a folder by samples of its files' bytes, and a model on the hub by its name."""
    if is_config_only(model):
        return "from scratch"
    if (folder := ModelFiles(model).folder) is None:
        return model
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_FILE_SAMPLES):
                file.seek(size * sample // _FILE_SAMPLES)
                digest.update(file.read(_FILE_SAMPLE_BYTES))
    return f"{FILES_DIGEST_PREFIX}{digest.hexdigest()[:12]}"


def tensors_digest(model: str, keys: Collection[str] | None = None) -> str | None:
    """Samples each tensor's values, or those of `keys`, so that neither the sharding nor a wider dtype changes it.

    It downloads nothing, and is None unless all of those tensors are on this machine.
    """
    digest = hashlib.sha256()
    try:
        if (folder := _local_folder(model)) is None:
            return None
        shards = SafetensorsCheckpoint(ModelFiles(folder))
        keys = sorted(shards if keys is None else keys)
        for key in keys:
            digest.update(f"{key}{shards[key].shape}".encode())
            reads = max(1, min(_MAX_READS_PER_TENSOR, _TOTAL_READS // len(keys)))
            digest.update(_sample_values(shards[key], reads, max(1, _TOTAL_VALUES // len(keys) // reads)))
    except (FullpipeError, OSError, KeyError):
        return None
    return digest.hexdigest()[:16]


def weights_differ(model: str, digest: str | None) -> bool | None:
    """Whether `model` has other weights than those that gave a digest of either kind. None if that is not known."""
    if digest is None:
        return None
    if digest.startswith(FILES_DIGEST_PREFIX):
        return files_digest(model) != digest if any(Path(model).expanduser().glob("*.safetensors")) else None
    now = tensors_digest(model)
    return None if now is None else now != digest


def _local_folder(model: str) -> Path | None:
    """The model's own folder, or its commit's folder in the hub's cache."""
    if (folder := ModelFiles(model).folder) or not commit_of(model):
        return folder
    config = try_to_load_from_cache(model, CONFIG_NAME, revision=commit_of(model))
    return Path(config).parent if isinstance(config, str) else None


def _sample_values(stored: StoredTensor, reads: int, length: int) -> bytes:
    """The fp32 bytes of `reads` evenly spaced runs of `length` values, or of the whole tensor if that is no more."""
    if stored.dtype is None:
        return b""
    total = prod(stored.shape)
    if total <= reads * length:
        reads, length = 1, total
    flat = StoredTensor(stored.path, stored.offset, (total,), stored.dtype)
    starts = ((total - length) * read // max(1, reads - 1) for read in range(reads if total else 0))
    return b"".join(flat.read(torch.float32, (0, start, length)).numpy().tobytes() for start in starts)
