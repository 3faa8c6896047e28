"""The files beside a model's weights and configs: its tokenizer, templates, preprocessors, code, licence and card."""

import filecmp
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fullpipe.checkpoint.pretrained.own_files import SETTINGS, TEMPLATES, TOKENIZER, matches, own_files
from fullpipe.checkpoint.pretrained.private import public_bytes
from fullpipe.errors import FullpipeError
from fullpipe.models.loading.files import CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS, ModelFiles, NameOrFolder
from fullpipe.models.loading.shards import Shards
from fullpipe.models.loading.source import config_file, home

# transformers prefers these to what a tokenizer that was saved later says.
_OVERRIDES = (*TEMPLATES, "special_tokens_map.json", "added_tokens.json")
_COPIES = ("consolidated*", "model.*", "*-of-*", "adapter_*", "*optim*")
_DRAFT_LAYERS = ("*mtp*", "*nextn*", "draft*")  # which predict further tokens
_MOST_NAMED = 8


def fetch_side_files(source: NameOrFolder, target: Path | None = None) -> tuple[dict[str, Path], list[str]]:
    """Where each side file lies, by its name within the model, and a sentence for all that stays behind."""
    files, notes = ModelFiles(home(source)), []
    if (file := config_file(source)) is not None:  # its folder need not be a model's
        return {path.name: path for path in file.parent.iterdir() if matches(path.name, TOKENIZER)}, []
    try:
        names = files.names()
    except FullpipeError:
        names = files.cached_names()
        notes.append(
            f"the hub did not list the files of {files.name}, so only those in the cache were copied; "
            f"`hf download {files.name}` fetches them all."
        )
    if files.folder and target and target.resolve().is_relative_to(files.folder.resolve()):
        inside = target.resolve().relative_to(files.folder.resolve()).parts
        names = [name for name in names if inside and _top(name) != f"{inside[0]}/"]
    shards = Shards(files) if files.first((WEIGHTS, INDEX)) else None
    written = {CONFIG, GENERATION_CONFIG, *(shards.filenames if shards else ())}  # by the save itself
    wanted = [name for name in own_files(names, files.fetch) if name not in written]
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
        kept += [name for name in paths if matches(name, _OVERRIDES) and not (folder / name).exists()]
    for name, path in paths.items():
        if name not in kept:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            if path.name in SETTINGS:
                (staging / name).write_bytes(public_bytes(path))
            else:
                shutil.copyfile(path, staging / name)
    return kept


def _is_another(present: Path, original: Path) -> bool:
    if not present.exists():
        return False
    if original.name in SETTINGS:
        return public_bytes(present) != public_bytes(original)
    return not filecmp.cmp(present, original, shallow=False)


def _readable(files: ModelFiles, name: str) -> Path | None:
    try:
        if path := files.fetch(name):
            path.open("rb").close()
    except OSError as error:
        raise FullpipeError(f"its {name} cannot be read ({error.strerror}).") from error
    return path


def _holds_other_tensors(files: ModelFiles, name: str, shards: Shards) -> bool:
    """Whether a file outside the index, such as mtp.safetensors, adds layers to the model and is no copy of any."""
    if matches(name, ["*.safetensors"]) and not matches(name, _COPIES):
        with suppress(FullpipeError, OSError, SafetensorError), safe_open(files.fetch(name) or "", "pt") as file:
            keys = set(file.keys())
            return keys.isdisjoint(shards) and (matches(name, _DRAFT_LAYERS) or _roots(keys) <= _roots(set(shards)))
    return False


def _roots(keys: Collection[str]) -> set[str]:
    return {key.partition(".")[0] for key in keys}


def _top(name: str) -> str:
    """The file itself, or the outermost folder that it is in, with a slash."""
    return "".join(name.partition("/")[:2])
