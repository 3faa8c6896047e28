"""The files beside a model's weights and configs: its tokenizer, templates, preprocessors, code, licence and card."""

import filecmp
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fullpipe.checkpoint.pretrained.own_files import (
    SETTINGS_FILES,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    matches_any,
    select_model_files,
)
from fullpipe.checkpoint.pretrained.private import read_redacted
from fullpipe.errors import FullpipeError
from fullpipe.models.loading.files import (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    ModelFiles,
    NameOrFolder,
)
from fullpipe.models.loading.shards import SafetensorsCheckpoint
from fullpipe.models.loading.source import repo_or_folder, standalone_config_file

# transformers prefers these to what a tokenizer that was saved later says.
_OVERRIDES = (*TEMPLATE_FILES, "special_tokens_map.json", "added_tokens.json")
_COPIES = ("consolidated*", "model.*", "*-of-*", "adapter_*", "*optim*")
_DRAFT_LAYERS = ("*mtp*", "*nextn*", "draft*")  # which predict further tokens
_MOST_NAMED = 8


def fetch_side_files(source: NameOrFolder, target: Path | None = None) -> tuple[dict[str, Path], list[str]]:
    """Where each side file lies, by its name within the model, and a sentence for all that stays behind."""
    files, notes = ModelFiles(repo_or_folder(source)), []
    if (file := standalone_config_file(source)) is not None:  # its folder need not be a model's
        return {path.name: path for path in file.parent.iterdir() if matches_any(path.name, TOKENIZER_FILES)}, []
    try:
        names = files.list_files()
    except FullpipeError:
        names = files.list_cached_files()
        notes.append(
            f"the hub did not list the files of {files.name}, so only those in the cache were copied; "
            f"`hf download {files.name}` fetches them all."
        )
    if files.folder and target and target.resolve().is_relative_to(files.folder.resolve()):
        inside = target.resolve().relative_to(files.folder.resolve()).parts
        names = [name for name in names if inside and _top(name) != f"{inside[0]}/"]
    shards = SafetensorsCheckpoint(files) if files.first_existing((WEIGHTS_NAME, WEIGHTS_INDEX_NAME)) else None
    written = {CONFIG_NAME, GENERATION_CONFIG_NAME, *(shards.filenames if shards else ())}  # by the save itself
    wanted = [name for name in select_model_files(names, files.fetch) if name not in written]
    others = [name for name in names if name not in written and name not in wanted and "/." not in f"/{name}"]
    wanted += [name for name in others if shards and _holds_other_tensors(files, name, shards)]
    if left := sorted({_top(name) for name in others if name not in wanted}):
        more = f" and {len(left) - _MOST_NAMED} more" if len(left) > _MOST_NAMED else ""
        notes.append(f"left out of {files.name} what is no part of the model: {', '.join(left[:_MOST_NAMED])}{more}.")
    return {name: path for name in wanted if (path := _readable(files, name))}, notes


def copy_side_files(paths: dict[str, Path], staging: Path, folder: Path, replace: bool) -> list[str]:
    """Returns the names of those that were held back, because `folder` has the user's own."""
    kept = [] if replace else [name for name in paths if _is_another(folder / name, paths[name])]
    if "tokenizer_config.json" in kept:
        kept += [name for name in paths if matches_any(name, _OVERRIDES) and not (folder / name).exists()]
    for name, path in paths.items():
        if name not in kept:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            if path.name in SETTINGS_FILES:
                (staging / name).write_bytes(read_redacted(path))
            else:
                shutil.copyfile(path, staging / name)
    return kept


def _is_another(present: Path, original: Path) -> bool:
    if not present.exists():
        return False
    if original.name in SETTINGS_FILES:
        return read_redacted(present) != read_redacted(original)
    return not filecmp.cmp(present, original, shallow=False)


def _readable(files: ModelFiles, name: str) -> Path | None:
    try:
        if path := files.fetch(name):
            path.open("rb").close()
    except OSError as error:
        raise FullpipeError(f"its {name} cannot be read ({error.strerror}).") from error
    return path


def _holds_other_tensors(files: ModelFiles, name: str, shards: SafetensorsCheckpoint) -> bool:
    """Whether a file outside the index, such as mtp.safetensors, adds layers to the model and is no copy of any."""
    if matches_any(name, ["*.safetensors"]) and not matches_any(name, _COPIES):
        with suppress(FullpipeError, OSError, SafetensorError), safe_open(files.fetch(name) or "", "pt") as file:
            keys = set(file.keys())
            return keys.isdisjoint(shards) and (matches_any(name, _DRAFT_LAYERS) or _roots(keys) <= _roots(set(shards)))
    return False


def _roots(keys: Collection[str]) -> set[str]:
    return {key.partition(".")[0] for key in keys}


def _top(name: str) -> str:
    """The file itself, or the outermost folder that it is in, with a slash."""
    return "".join(name.partition("/")[:2])
