"""Implements `fullpipe export`: one process turns a run, checkpoint or adapter into a Hugging Face folder."""

import json
import shutil
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer

from fullpipe.checkpoint import folder
from fullpipe.checkpoint.export_flags import DTYPE_NAMES, check_export_flags
from fullpipe.checkpoint.pretrained.adapter import adapter_names
from fullpipe.checkpoint.pretrained.merging import MergedModel
from fullpipe.checkpoint.pretrained.model import MAX_SHARD_BYTES, save_pretrained
from fullpipe.checkpoint.pretrained.readers import CheckpointReader, PretrainedReader
from fullpipe.checkpoint.pretrained.side_files import TOKENIZER_FILES, matches_any, select_model_files
from fullpipe.checkpoint.pretrained.source import SourceLostError, is_missing_folder
from fullpipe.checkpoint.pretrained.tokenizer import finalize_tokenizer, load_source_tokenizer, tokenizer_files
from fullpipe.checkpoint.pretrained.writing import DtypeCaster
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models.adapters.lora import base_weight_name
from fullpipe.models.adapters.saved import ADAPTER_WEIGHTS
from fullpipe.models.adapters.sources import absolute_source, find_adapter_config
from fullpipe.models.loading.digests import tensors_digest, weights_differ
from fullpipe.models.loading.files import WEIGHTS_INDEX_NAME, WEIGHTS_NAME, ModelFiles, PinnedSource, commit_of
from fullpipe.models.loading.source import read_config
from fullpipe.models.tensors import state_tensors
from fullpipe.progress import progress

_DTYPES = {short: getattr(torch, name) for short, name in DTYPE_NAMES.items()}
# A shard is held until it is written, so all but small models go out in at least this many.
_MIN_SHARDS, _MIN_SHARD_BYTES = 8, 32 * 1024**2
_NO_TOKENIZER = "no tokenizer was written: {}; add one with tokenizer.save_pretrained()"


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
    """Writes the model or adapter at `path` to `out`, and returns the lines to print. The arguments are the flags."""
    out = out.expanduser()
    check_export_flags(out, dtype, force)
    base_path = None if base is None else str(absolute_source(base))
    if base_path is not None:
        read_config(PinnedSource(base_path, None, trusted))
    with progress(f"reading {path}"):
        found, reader, notes = _open_reader(path.expanduser(), base_path, trusted)
    adapted = reader.model is not reader.base
    save_dtype = _DTYPES.get(dtype or reader.save_dtype or "")
    if merge and not adapted:
        raise FullpipeError(f"{found} holds a whole model, with no adapter to merge; leave --merge out.")
    if isinstance(reader, PretrainedReader) and out.resolve() == found.resolve():
        raise FullpipeError(f"{out} is the folder that is being exported; use another --out.")
    in_place = reader.source is not None and out.resolve() == Path(reader.source)
    if adapted and in_place:
        raise FullpipeError(f"{out} is the base model that the adapter needs; use another folder.")
    if without_source and (adapted or base or isinstance(reader, PretrainedReader)):
        raise FullpipeError("--without-source is for a whole model's checkpoint, and not with --base; leave it out.")
    if adapted:
        notes += _resolve_base(found, reader, base, merge)
    if base and reader.stores_base and merge:
        notes.append(f"{found} holds the base's weights itself, so only the other files come from {base}")
    elif base and isinstance(reader, PretrainedReader) and not adapted:
        notes.append(f"{found} is a whole model, so it needs nothing of {base}")
    what = "merged model" if merge else "adapter" if adapted else "model"
    # Taken before the weights are written, these tell an earlier model's tokenizer files from the source's.
    old_stamps = {} if in_place else {file: _stamp(file) for file in tokenizer_files(out)}
    if adapted and not merge:
        _write_adapter(reader, out, save_dtype)
    else:
        notes += _write_model(found, reader, out, save_dtype, without_source)
    template = _chat_template(out)
    try:
        notes.append(_copy_tokenizer(found, reader, out, old_stamps))
        finalize_tokenizer(out, reader.model, trusted)
        if template != _chat_template(out):
            (out / "chat_template.json").unlink(missing_ok=True)  # a processor would prefer it
    except OSError as error:
        raise FullpipeError(f"cannot add the tokenizer to {out} ({summarize_error(error)}); export again.") from error
    return [*notes, f"wrote the {what} of {found} to {out}"]


def best_checkpoint(run: Path) -> Path:
    step = _recorded_step(run.expanduser(), "best")
    if step is None:
        raise FullpipeError(f"{run} is no run with a best checkpoint; name the --out of `fullpipe train --keep-best`.")
    return folder.step_path(run / "checkpoints", step)


def _open_reader(path: Path, base: str | None, trusted: bool) -> tuple[Path, CheckpointReader, list[str]]:
    """Returns the checkpoint or folder that `path` stands for, a reader of it, and notes on skipped checkpoints."""
    if _is_pretrained_folder(path) or (not Path(*path.parts[:1]).exists() and find_adapter_config(str(path))):
        return path, PretrainedReader(str(path), base, trusted), []
    final, step = path / "model", _recorded_step(path, "finished")
    if _is_pretrained_folder(final) and (step is not None or not any(path.glob("checkpoints/step-*"))):
        # A checkpoint of the last step has the weights before they were rounded, but needs the source for the rest.
        last = None if step is None else folder.step_path(path / "checkpoints", step)
        is_valid = last and folder.invalid_reason(last) is None
        if last and is_valid and not is_missing_folder(base or folder.read_metadata(last)["model"]["source"]):
            return last, CheckpointReader(last, base, trusted), []
        return final, PretrainedReader(str(final), base, trusted), []
    found, notes = folder.locate(path)
    if found == path:
        folder.verify(found)
    return found, CheckpointReader(found, base, trusted), notes


def _is_pretrained_folder(path: Path) -> bool:
    names = (WEIGHTS_NAME, WEIGHTS_INDEX_NAME, *ADAPTER_WEIGHTS)
    return any((path / name).is_file() for name in names) and not (path / folder.MANIFEST).exists()


def _recorded_step(run: Path, event: str) -> int | None:
    """Returns the step that the run's run.json records as "best" or "finished", or None."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((run / "run.json").read_bytes())[event]["step"])
    return None


def _resolve_base(found: Path, reader: CheckpointReader, base: str | None, merge: bool) -> list[str]:
    """Refuses a base that has changed, and decides whether to read it through 4 bits. Returns notes for the user.

    `--base` names weights that are taken as they are, unless it only says where the trained base has moved to.
    """
    source, trained_on = reader.source, reader.provenance
    if source is None or is_missing_folder(source):  # merging says so when it reads the base
        return []
    known = reader.stores_base or (base is None and commit_of(source))
    differs = not known and weights_differ(source, trained_on.digest)
    if differs and base is None and merge:
        raise FullpipeError(
            f"{source} has other weights than {found} was trained on; name those with --base, "
            "or give --base this folder to merge into it all the same."
        )
    notes = [f"{base} has other weights than the adapter was trained on"] if differs and base else []
    if merge and trained_on.quantize == "nf4":
        if base is None or not (differs or reader.recorded_base_is_intact()):
            reader.quantize_as_trained()
            notes.append("merged into the dequantised 4-bit weights that the adapter was trained on")
        else:
            notes.append(f"merged into {base} as it is stored, though the adapter was trained on 4-bit weights")
    if base is not None and not merge:
        reader.provenance = replace(trained_on, name=base, digest=tensors_digest(source))
    return notes


def _write_model(
    found: Path, reader: CheckpointReader, out: Path, dtype: torch.dtype | None, without_source: bool
) -> list[str]:
    """Writes the full model, with any adapter merged in, and returns notes on what was left out."""
    merged = MergedModel(reader) if reader.model is not reader.base else None
    model = merged.model if merged else reader.base
    fp32_bytes = 4 * sum(map(prod, reader.shapes.values()))
    meta_tensors, cast = state_tensors(model), DtypeCaster(model, dtype, "use --dtype")
    done = 0
    inventory = reader.inventory
    if inventory and _run_tokenizer_folder(found):
        other_files = [name for name in inventory.files if not matches_any(name, TOKENIZER_FILES)]
        inventory = replace(inventory, files=other_files)

    def read(name: str) -> Tensor:
        nonlocal done
        tensor = cast(name, (merged or reader).read(name))
        done += tensor.numel()
        report_progress(done)
        return tensor

    title = "merging the adapter" if merged else "writing the model"
    total = sum(map(Tensor.numel, meta_tensors.values()))
    with warnings.catch_warnings(record=True) as caught, progress(title, total, announce=True) as report_progress:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", module="fullpipe")
        try:
            save_pretrained(
                out,
                model,
                meta_tensors,
                None,
                overwrite=True,
                max_shard_bytes=min(MAX_SHARD_BYTES, max(_MIN_SHARD_BYTES, fp32_bytes // _MIN_SHARDS)),
                read=read,
                source=None if without_source else reader.source,
                dtype=dtype,
                source_dtypes=reader.in_source_dtypes or merged is not None,
                had_weights=reader.had_weights,
                inventory=None if merged else inventory,
            )
        except SourceLostError as error:
            if merged:
                raise FullpipeError(f"{found} needs its base model, and {error} Name its place with --base.") from error
            advice = "Name its place with --base, or add --without-source for the trained weights alone."
            raise FullpipeError(f"{error} {advice}") from error
    notes = [str(warning.message) for warning in caught]
    if without_source and reader.source:
        notes.append(f"{out} lacks what only {reader.source} had, such as a vision tower or a licence")
    if merged and merged.untied:
        notes.append(f"the adapter sets {' and '.join(merged.untied[:2])} apart, so they are no longer tied")
    return notes


def _write_adapter(reader: CheckpointReader, out: Path, dtype: torch.dtype | None) -> None:
    names = sorted(adapter_names(reader.model) | reader.trained)
    cast = DtypeCaster(reader.base, dtype, "use --dtype")
    tensors: dict[str, Tensor] = {}
    with progress("writing the adapter", len(names), announce=True) as report_progress:
        for name in names:
            tensor = cast(name, reader.read(name), names=[base_weight_name(name) or name])
            tensors[name] = tensor.requires_grad_(name in reader.trained)
            report_progress(len(tensors))
        save_pretrained(out, reader.model, tensors, None, overwrite=True, provenance=reader.provenance)


def _run_tokenizer_folder(checkpoint: Path) -> Path | None:
    """Returns the tokenizer folder of the run that a checkpoint lies in, or None."""
    checkpoints = checkpoint.resolve().parent
    run_tokenizer = checkpoints.parent / "tokenizer"
    return run_tokenizer if checkpoints.name == "checkpoints" and run_tokenizer.is_dir() else None


def _copy_tokenizer(checkpoint: Path, reader: CheckpointReader, out: Path, old_stamps: Mapping[Path, object]) -> str:
    """Writes the run's tokenizer, or else the adapter's, or else the source's, and returns the line to print."""
    # transformers would prefer some of another tokenizer's files to those of the one that is written now.
    stale = [file for file, stamp in old_stamps.items() if _stamp(file) == stamp]
    templates = [*out.glob("chat_template.jinja"), *out.glob("additional_chat_templates/*.jinja")]
    if run_tokenizer := _run_tokenizer_folder(checkpoint):
        if run_tokenizer != out.resolve():
            _remove_files([*stale, *templates])
            files = ModelFiles(run_tokenizer)
            for name in select_model_files(files.list_files(), files.fetch):
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(run_tokenizer / name, out / name)
        return f"copied the tokenizer from {run_tokenizer}"
    source = reader.tokenizer_home or reader.source
    if source is None:
        return _NO_TOKENIZER.format("the checkpoint names no folder or hub model to take one from")
    if is_missing_folder(source):
        if reader.tokenizer_home:  # the base's may have another template
            _remove_files([file for file in tokenizer_files(out) if file not in stale])
        return _NO_TOKENIZER.format(f"{source} no longer exists")
    try:
        tokenizer = load_source_tokenizer(source)
    except FullpipeError as error:
        return _NO_TOKENIZER.format(error)
    _remove_files(stale)
    if reader.tokenizer_home or not (out / "tokenizer_config.json").exists():
        _remove_files(templates)
        tokenizer.save_pretrained(out)
    return f"copied the tokenizer from {source}"


def _stamp(file: Path) -> tuple[int, int]:
    """Returns a file's inode and modification time, which change when it is replaced."""
    return file.stat().st_ino, file.stat().st_mtime_ns


def _chat_template(out: Path) -> object:
    with suppress(Exception):  # each tokenizer backend has its own kinds
        if (out / "chat_template.json").exists():
            return AutoTokenizer.from_pretrained(out, trust_remote_code=False).chat_template
    return None


def _remove_files(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
