"""A run, a checkpoint or an adapter as a folder that plain transformers or peft opens, made in one process."""

import json
import warnings
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from fullpipe.checkpoint import folder
from fullpipe.checkpoint.pretrained.adapter import adapter_names
from fullpipe.checkpoint.pretrained.casting import DtypeCaster
from fullpipe.checkpoint.pretrained.export_tokenizer import add_tokenizer, runs_tokenizer, stamp_tokenizer
from fullpipe.checkpoint.pretrained.inventory import SourceLostError, is_missing_folder
from fullpipe.checkpoint.pretrained.merging import MergedModel
from fullpipe.checkpoint.pretrained.model import MAX_SHARD_BYTES, save_pretrained
from fullpipe.checkpoint.pretrained.own_files import TOKENIZER_FILES, matches_any
from fullpipe.checkpoint.pretrained.readers import CheckpointReader, PretrainedReader
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.lora import base_weight_name
from fullpipe.models.adapters.saved import ADAPTER_WEIGHTS
from fullpipe.models.adapters.sources import absolute_source, find_adapter_config
from fullpipe.models.loading.digests import tensors_digest, weights_differ
from fullpipe.models.loading.files import WEIGHTS_INDEX_NAME, WEIGHTS_NAME, PinnedSource, commit_of
from fullpipe.models.loading.source import read_config
from fullpipe.models.tensors import state_tensors
from fullpipe.progress import progress

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# A shard is held until it is written, so all but small models go out in at least this many.
_SHARDS, _SMALL_BYTES = 8, 32 * 1024**2


def export(
    path: Path,
    out: Path,
    dtype: str | None = None,
    merge: bool = False,
    force: bool = False,
    base: str | None = None,
    trusted: bool = False,
    without_source: bool = False,
) -> list[str]:
    """Returns the lines to tell the user."""
    if dtype is not None and dtype not in _DTYPES:
        raise FullpipeError(f"--dtype {dtype!r} is not supported; use {', '.join(_DTYPES)}.")
    out = out.expanduser()
    _check_out(out, force)
    place = None if base is None else str(absolute_source(base))
    if place is not None:
        read_config(PinnedSource(place, None, trusted))
    with progress(f"reading {path}"):
        found, stored, notes = _open(path.expanduser(), place, trusted)
    adapted, stored_as = stored.model is not stored.base, _DTYPES.get(dtype or stored.save_dtype or "")
    if merge and not adapted:
        raise FullpipeError(f"{found} holds a whole model, with no adapter to merge; leave --merge out.")
    if isinstance(stored, PretrainedReader) and out.resolve() == found.resolve():
        raise FullpipeError(f"{out} is the folder that is being exported; use another --out.")
    if adapted and stored.source and out.resolve() == Path(stored.source):
        raise FullpipeError(f"{out} is the base model that the adapter needs; use another folder.")
    if without_source and (adapted or base or isinstance(stored, PretrainedReader)):
        raise FullpipeError("--without-source is for a whole model's checkpoint, and not with --base; leave it out.")
    if adapted:
        notes += _settle_base(found, stored, base, merge)
    if base and stored.holds_base and merge:
        notes.append(f"{found} holds the base's weights itself, so only the other files come from {base}")
    elif base and isinstance(stored, PretrainedReader) and not adapted:
        notes.append(f"{found} is a whole model, so it needs nothing of {base}")
    what = "merged model" if merge else "adapter" if adapted else "model"
    in_place = stored.source is not None and out.resolve() == Path(stored.source)
    earlier = {} if in_place else stamp_tokenizer(out)
    if adapted and not merge:
        _write_adapter(stored, out, stored_as)
    else:
        notes += _write_model(found, stored, out, stored_as, without_source)
    notes.append(add_tokenizer(found, stored, out, earlier, trusted))
    return [*notes, f"wrote the {what} of {found} to {out}"]


def best_checkpoint(run: Path) -> Path:
    """The checkpoint with the lowest held-out loss."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        step = json.loads((run.expanduser() / "run.json").read_bytes())["best"]["step"]
        return folder.step_path(run / "checkpoints", step)
    raise FullpipeError(f"{run} is no run with a best checkpoint; name the --out of `fullpipe train --keep-best`.")


def _open(path: Path, base: str | None, trusted: bool) -> tuple[Path, CheckpointReader, list[str]]:
    """What `path` stands for, and a line for each checkpoint that was passed over."""
    if _is_saved(path) or (not Path(*path.parts[:1]).exists() and find_adapter_config(str(path))):
        return path, PretrainedReader(str(path), base, trusted), []
    final, step = path / "model", _last_step(path)
    if _is_saved(final) and (step is not None or not any(path.glob("checkpoints/step-*"))):
        # A checkpoint of the last step has the weights before they were rounded, but needs the source for the rest.
        whole = step is not None and folder.invalid_reason(last := folder.step_path(path / "checkpoints", step)) is None
        if whole and not is_missing_folder(base or folder.read_metadata(last)["model"]["source"]):
            return last, CheckpointReader(last, base, trusted), []
        return final, PretrainedReader(str(final), base, trusted), []
    found, notes = folder.locate(path)
    if found == path:
        folder.verify(found)
    return found, CheckpointReader(found, base, trusted), notes


def _is_saved(path: Path) -> bool:
    names = (WEIGHTS_NAME, WEIGHTS_INDEX_NAME, *ADAPTER_WEIGHTS)
    return any((path / name).is_file() for name in names) and not (path / folder.MANIFEST).exists()


def _last_step(run: Path) -> int | None:
    """Of a run that has finished."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((run / "run.json").read_bytes())["finished"]["step"])
    return None


def _check_out(out: Path, force: bool) -> None:
    try:
        if out.exists() and not out.is_dir():
            raise FullpipeError(f"--out {out} is a file; name a folder.")
        if out.is_dir() and not force and any(out.iterdir()):
            raise FullpipeError(f"--out {out} is not empty; use another folder, or --force to replace a model in it.")
    except OSError as error:
        raise FullpipeError(f"cannot read --out {out} ({error.strerror}); use another folder.") from error


def _settle_base(found: Path, stored: CheckpointReader, base: str | None, merge: bool) -> list[str]:
    """Refuse a base that has changed, and choose whether it is rounded to 4 bits. Returns what to tell the user.

    `--base` names weights that are taken as they are, unless it only says where the trained base has moved to.
    """
    source, trained_on = stored.source, stored.provenance
    if source is None or is_missing_folder(source):  # merging says so when it reads the base
        return []
    known = stored.holds_base or (base is None and commit_of(source))
    differs = not known and weights_differ(source, trained_on.digest)
    if differs and base is None and merge:
        raise FullpipeError(
            f"{source} has other weights than {found} was trained on; name those with --base, "
            "or give --base this folder to merge into it all the same."
        )
    notes = [f"{base} has other weights than the adapter was trained on"] if differs and base else []
    if merge and trained_on.quantize == "nf4":
        if base is None or not (differs or stored.base_is_in_place()):
            stored.round_as_trained()
            notes.append("merged into the dequantised 4-bit weights that the adapter was trained on")
        else:
            notes.append(f"merged into {base} as it is stored, though the adapter was trained on 4-bit weights")
    if base is not None and not merge:
        stored.provenance = replace(trained_on, name=base, digest=tensors_digest(source))
    return notes


def _write_model(
    found: Path, stored: CheckpointReader, out: Path, dtype: torch.dtype | None, without_source: bool
) -> list[str]:
    """Merges the adapter, if there is one. Returns what was left out."""
    merged = MergedModel(stored) if stored.model is not stored.base else None
    model = merged.model if merged else stored.base
    shard = min(MAX_SHARD_BYTES, max(_SMALL_BYTES, sum(4 * prod(s) for s in stored.shapes.values()) // _SHARDS))
    blanks, cast, done = state_tensors(model), DtypeCaster(model, dtype, "use --dtype"), 0
    inventory = stored.inventory
    if inventory and runs_tokenizer(found):
        inventory = replace(
            inventory, files=[name for name in inventory.files if not matches_any(name, TOKENIZER_FILES)]
        )

    def read(name: str) -> Tensor:
        nonlocal done
        tensor = cast(name, (merged or stored).read(name))
        done += tensor.numel()
        reached(done)
        return tensor

    title, total = "merging the adapter" if merged else "writing the model", sum(map(Tensor.numel, blanks.values()))
    with warnings.catch_warnings(record=True) as caught, progress(title, total, announce=True) as reached:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", module="fullpipe")
        try:
            save_pretrained(
                out,
                model,
                blanks,
                None,
                overwrite=True,
                max_shard_bytes=shard,
                read=read,
                source=None if without_source else stored.source,
                dtype=dtype,
                source_dtypes=stored.in_source_dtypes or merged is not None,
                had_weights=stored.had_weights,
                inventory=None if merged else inventory,
            )
        except SourceLostError as error:
            if merged:
                raise FullpipeError(f"{found} needs its base model, and {error} Name its place with --base.") from error
            raise FullpipeError(
                f"{error} Name its place with --base, or add --without-source for the trained weights alone."
            ) from error
    notes = [str(warning.message) for warning in caught]
    if without_source and stored.source:
        notes.append(f"{out} lacks what only {stored.source} had, such as a vision tower or a licence")
    if merged and merged.untied:
        notes.append(f"the adapter sets {' and '.join(merged.untied[:2])} apart, so they are no longer tied")
    return notes


def _write_adapter(stored: CheckpointReader, out: Path, dtype: torch.dtype | None) -> None:
    names = sorted(adapter_names(stored.model) | stored.trained)
    cast = DtypeCaster(stored.base, dtype, "use --dtype")
    tensors: dict[str, Tensor] = {}
    with progress("writing the adapter", len(names), announce=True) as reached:
        for name in names:
            tensor = cast(name, stored.read(name), names=[base_weight_name(name) or name])
            tensors[name] = tensor.requires_grad_(name in stored.trained)
            reached(len(tensors))
        save_pretrained(out, stored.model, tensors, None, overwrite=True, provenance=stored.provenance)
