"""The tokenizer that an export gets: the run's, or else the adapter's, or else the source's."""

import shutil
from contextlib import suppress
from pathlib import Path

from transformers import AutoTokenizer

from fullpipe.checkpoint.pretrained.inventory import is_missing_folder
from fullpipe.checkpoint.pretrained.own_files import select_model_files
from fullpipe.checkpoint.pretrained.readers import CheckpointReader
from fullpipe.checkpoint.pretrained.tokenizer import finalize_tokenizer, load_source_tokenizer, tokenizer_files
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models.loading.files import ModelFiles

Stamps = dict[Path, tuple[int, int]]


def stamp_tokenizer(out: Path) -> Stamps:
    """Taken before the weights are written, these tell an earlier model's tokenizer files from the source's."""
    return {file: _stamp(file) for file in tokenizer_files(out)}


def add_tokenizer(checkpoint: Path, stored: CheckpointReader, out: Path, earlier: Stamps, trusted: bool) -> str:
    """Returns the line to tell the user."""
    template = _template(out)
    try:
        line = _copy(checkpoint, stored, out, earlier)
        finalize_tokenizer(out, stored.model, trusted)
        if template != _template(out):
            (out / "chat_template.json").unlink(missing_ok=True)  # a processor would prefer it
    except OSError as error:
        raise FullpipeError(f"cannot add the tokenizer to {out} ({summarize_error(error)}); export again.") from error
    return line


def runs_tokenizer(checkpoint: Path) -> Path | None:
    checkpoints = checkpoint.resolve().parent
    beside = checkpoints.parent / "tokenizer"
    return beside if checkpoints.name == "checkpoints" and beside.is_dir() else None


def _copy(checkpoint: Path, stored: CheckpointReader, out: Path, earlier: Stamps) -> str:
    # transformers would prefer some of another tokenizer's files to those of the one that is written now.
    stale = [file for file, stamp in earlier.items() if _stamp(file) == stamp]
    templates = [*out.glob("chat_template.jinja"), *out.glob("additional_chat_templates/*.jinja")]
    if beside := runs_tokenizer(checkpoint):
        if beside != out.resolve():
            _remove([*stale, *templates])
            files = ModelFiles(beside)
            for name in select_model_files(files.list_files(), files.fetch):
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(beside / name, out / name)
        return f"copied the tokenizer from {beside}"
    source = stored.tokenizer_home or stored.source
    if source is None:
        return _no_tokenizer("the checkpoint names no folder or hub model to take one from")
    if is_missing_folder(source):
        if stored.tokenizer_home:  # the base's may have another template
            _remove([file for file in tokenizer_files(out) if file not in stale])
        return _no_tokenizer(f"{source} no longer exists")
    try:
        tokenizer = load_source_tokenizer(source)
    except FullpipeError as error:
        return _no_tokenizer(str(error))
    _remove(stale)
    if stored.tokenizer_home or not (out / "tokenizer_config.json").exists():
        _remove(templates)
        tokenizer.save_pretrained(out)
    return f"copied the tokenizer from {source}"


def _stamp(file: Path) -> tuple[int, int]:
    """Changes when the file is replaced."""
    return file.stat().st_ino, file.stat().st_mtime_ns


def _template(out: Path) -> object:
    with suppress(Exception):  # each tokenizer backend has its own kinds
        if (out / "chat_template.json").exists():
            return AutoTokenizer.from_pretrained(out, trust_remote_code=False).chat_template
    return None


def _remove(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)


def _no_tokenizer(reason: str) -> str:
    return f"no tokenizer was written: {reason}; add one with tokenizer.save_pretrained()"
