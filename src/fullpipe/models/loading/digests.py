"""Digests that tell two models of one shape apart. They hash samples, since reading a large model takes minutes.

Both kinds are stored: `files_digest` in a run's identity, and `tensors_digest` in checkpoints and adapters.
"""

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
_TOTAL_VALUES = 1 << 24
_TOTAL_READS = 8192
_MAX_READS_PER_TENSOR = 16


def files_digest(model: str) -> str:
    """Returns an identity for a run's starting weights: a hash of samples of a folder's files, or the hub name."""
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
    """Returns a hash of samples of all tensors, or of `keys`, that ignores sharding and a wider dtype.

    It downloads nothing, and returns None unless all of those tensors are on this machine.
    """
    digest = hashlib.sha256()
    try:
        folder = ModelFiles(model).folder
        if folder is None and commit_of(model):
            config = try_to_load_from_cache(model, CONFIG_NAME, revision=commit_of(model))
            folder = Path(config).parent if isinstance(config, str) else None
        if folder is None:
            return None
        checkpoint = SafetensorsCheckpoint(ModelFiles(folder))
        keys = sorted(checkpoint if keys is None else keys)
        for key in keys:
            digest.update(f"{key}{checkpoint[key].shape}".encode())
            reads = max(1, min(_MAX_READS_PER_TENSOR, _TOTAL_READS // len(keys)))
            digest.update(_sample_values(checkpoint[key], reads, max(1, _TOTAL_VALUES // len(keys) // reads)))
    except (FullpipeError, OSError, KeyError):
        return None
    return digest.hexdigest()[:16]


def weights_differ(model: str, digest: str | None) -> bool | None:
    """Returns whether the weights of `model` do not match a digest of either kind, or None if that is unknown."""
    if digest is None:
        return None
    if digest.startswith(FILES_DIGEST_PREFIX):
        return files_digest(model) != digest if any(Path(model).expanduser().glob("*.safetensors")) else None
    current = tensors_digest(model)
    return None if current is None else current != digest


def _sample_values(stored: StoredTensor, reads: int, length: int) -> bytes:
    """Returns the fp32 bytes of `reads` evenly spaced runs of `length` values, or of a whole small tensor."""
    if stored.dtype is None:
        return b""
    total = prod(stored.shape)
    if total <= reads * length:
        reads, length = 1, total
    flat = StoredTensor(stored.path, stored.offset, (total,), stored.dtype)
    starts = ((total - length) * read // max(1, reads - 1) for read in range(reads if total else 0))
    return b"".join(flat.read(torch.float32, (0, start, length)).numpy().tobytes() for start in starts)
