"""A model's side files: its tokenizer, chat templates, preprocessors, remote code, licence and card.

They are chosen by an allow-list, since a saved model may be published.
"""

import ast
import filecmp
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.dynamic_module_utils import get_relative_imports

from fullpipe.checkpoint.pretrained.configs import read_redacted
from fullpipe.errors import FullpipeError
from fullpipe.models.loading.files import (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    ModelFiles,
    NameOrFolder,
    read_json,
)
from fullpipe.models.loading.shards import SafetensorsCheckpoint
from fullpipe.models.loading.source import repo_or_folder, standalone_config_file

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tokenizer.model.v[0-9]*"),
    *("spiece.model", "sentencepiece*.model", "spm*.model", "tiktoken.model", "*.tiktoken", "tekken.json"),
    # Each of these is read by one or two of transformers' tokenizers.
    *("bpe.codes", "byte_maps.json", "dict.txt", "emoji.json", "normalizer.json", "prophetnet.tokenizer"),
    *("word_shape.json", "word_pronunciation.json"),
    *TEMPLATE_FILES,
)
SETTINGS_FILES = (
    *("tokenizer_config.json", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)
CARD_FILES = ("README.md", ".gitattributes")
_GENERATE = "custom_generate/generate.py"
_EXTRA_TOKENIZERS = tuple(f"*_tokenizer/{name}" for name in TOKENIZER_FILES)  # of a processor that has several
_LICENCE = re.compile(
    r"(?!.*(?i:key|secret))([A-Z]+[-_ ])*"
    r"((?i:licen[sc]e|copying|notices?|use_policy)|(LICEN[SC]E|NOTICE)[-_.][A-Za-z0-9-]+(\.\d)?)"
    r"(\.(md|txt|rst|pdf))?"
)
_CODE_DATA = (".json", ".model", ".txt", ".jinja", ".ttf", ".yaml", ".cpp", ".cu", ".cuh", ".h")
# transformers prefers these to what a tokenizer that was saved later says.
_TOKENIZER_OVERRIDES = (*TEMPLATE_FILES, "special_tokens_map.json", "added_tokens.json")
_WEIGHT_COPIES = ("consolidated*", "model.*", "*-of-*", "adapter_*", "*optim*")
_DRAFT_LAYERS = ("*mtp*", "*nextn*", "draft*")  # for multi-token prediction
_MAX_NAMES_IN_NOTE = 8


def fetch_side_files(source: NameOrFolder, target: Path | None = None) -> tuple[dict[str, Path], list[str]]:
    """Downloads the source's side files. Returns their local paths by name, and warnings about what was left out."""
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
        names = [name for name in names if inside and _top_level(name) != f"{inside[0]}/"]
    shards = SafetensorsCheckpoint(files) if files.first_existing((WEIGHTS_NAME, WEIGHTS_INDEX_NAME)) else None
    written = {CONFIG_NAME, GENERATION_CONFIG_NAME, *(shards.filenames if shards else ())}  # by the save itself
    wanted = [name for name in select_model_files(names, files.fetch) if name not in written]
    others = [name for name in names if name not in written and name not in wanted and "/." not in f"/{name}"]
    wanted += [name for name in others if shards and _has_extra_layers(files, name, shards)]
    if omitted := sorted({_top_level(name) for name in others if name not in wanted}):
        more = f" and {len(omitted) - _MAX_NAMES_IN_NOTE} more" if len(omitted) > _MAX_NAMES_IN_NOTE else ""
        listed = ", ".join(omitted[:_MAX_NAMES_IN_NOTE])
        notes.append(f"left out of {files.name} what is no part of the model: {listed}{more}.")
    return {name: path for name in wanted if (path := _fetch_readable(files, name))}, notes


def copy_side_files(paths: dict[str, Path], staging: Path, folder: Path, keep_existing: bool) -> list[str]:
    """Copies side files into `staging`, and returns the names skipped because `folder` has the user's own."""
    skipped = [name for name in paths if keep_existing and _exists_and_differs(folder / name, paths[name])]
    if "tokenizer_config.json" in skipped:
        skipped += [name for name in paths if matches_any(name, _TOKENIZER_OVERRIDES) and not (folder / name).exists()]
    for name, path in paths.items():
        if name not in skipped:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            if path.name in SETTINGS_FILES:
                (staging / name).write_bytes(read_redacted(path))
            else:
                shutil.copyfile(path, staging / name)
    return skipped


def _exists_and_differs(present: Path, original: Path) -> bool:
    if not present.exists():
        return False
    if original.name in SETTINGS_FILES:
        return read_redacted(present) != read_redacted(original)
    return not filecmp.cmp(present, original, shallow=False)


def _fetch_readable(files: ModelFiles, name: str) -> Path | None:
    try:
        if path := files.fetch(name):
            path.open("rb").close()
    except OSError as error:
        raise FullpipeError(f"its {name} cannot be read ({error.strerror}).") from error
    return path


def _has_extra_layers(files: ModelFiles, name: str, shards: SafetensorsCheckpoint) -> bool:
    """Returns whether a file outside the index, such as mtp.safetensors, adds layers and copies none."""
    if matches_any(name, ["*.safetensors"]) and not matches_any(name, _WEIGHT_COPIES):
        with suppress(FullpipeError, OSError, SafetensorError), safe_open(files.fetch(name) or "", "pt") as file:
            keys = set(file.keys())
            roots, model_roots = ({key.partition(".")[0] for key in names} for names in (keys, shards))
            return keys.isdisjoint(shards) and (matches_any(name, _DRAFT_LAYERS) or roots <= model_roots)
    return False


def _top_level(name: str) -> str:
    """Returns a top-level file's name, or the outermost folder of a nested file with a trailing slash."""
    return "".join(name.partition("/")[:2])


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Returns whether the relative path matches one of the glob patterns, in which `*` does not cross folders."""
    return any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns)


def select_model_files(names: Collection[str], fetch: Callable[[str], Path | None]) -> list[str]:
    """Returns the licence, the card, and the files other than weights that transformers or remote code reads."""
    known = (*TOKENIZER_FILES, *SETTINGS_FILES, *CARD_FILES, *_EXTRA_TOKENIZERS, "custom_generate/requirements.txt")
    listed = {name for name in names if matches_any(name, known) or _LICENCE.fullmatch(name)}
    return sorted(listed | _remote_code_files(names, fetch))


def _remote_code_files(names: Collection[str], fetch: Callable[[str], Path | None]) -> set[str]:
    """Returns the modules that an `auto_map` names, the modules that they import, and the data files they name."""
    pending, found = [_GENERATE], set[str]()
    for name in (CONFIG_NAME, *SETTINGS_FILES):
        with suppress(FullpipeError):
            if name in names and (path := fetch(name)):
                pending += _auto_map_modules(read_json(path).get("auto_map"))
    while pending:
        name = pending.pop()
        if name in found or name not in names:
            continue
        found.add(name)
        with suppress(FullpipeError, OSError, SyntaxError, ValueError):
            if path := fetch(name):
                folder = PurePosixPath(name).parent
                pending += [str(folder / f"{module.replace('.', '/')}.py") for module in get_relative_imports(path)]
                nodes = list(ast.walk(ast.parse(path.read_bytes())))
                for node in nodes:
                    if isinstance(node, ast.ImportFrom) and node.level and not node.module:
                        pending += [str(folder / f"{alias.name}.py") for alias in node.names]
                texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
                found |= {text for text in texts if text.endswith(_CODE_DATA) and text in names}
    return found


def _auto_map_modules(auto_map: Any) -> Iterator[str]:
    """Yields the Python files that an `auto_map` names. A tokenizer's entry is a list, which may hold None."""
    if isinstance(auto_map, str):
        yield f"{auto_map.rpartition('--')[2].rpartition('.')[0]}.py"
    elif isinstance(auto_map, dict | list):
        for entry in auto_map.values() if isinstance(auto_map, dict) else auto_map:
            yield from _auto_map_modules(entry)
