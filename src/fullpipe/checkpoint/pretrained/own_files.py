"""Which of the files in a model's folder are the model's own. It is an allow-list, since a saved model is published."""

import ast
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from transformers.dynamic_module_utils import get_relative_imports

from fullpipe.errors import FullpipeError
from fullpipe.models.loading.files import CONFIG_NAME, read_json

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
_FURTHER_TOKENIZERS = tuple(f"*_tokenizer/{name}" for name in TOKENIZER_FILES)  # of a processor that has several
_LICENCE = re.compile(
    r"(?!.*(?i:key|secret))([A-Z]+[-_ ])*"
    r"((?i:licen[sc]e|copying|notices?|use_policy)|(LICEN[SC]E|NOTICE)[-_.][A-Za-z0-9-]+(\.\d)?)"
    r"(\.(md|txt|rst|pdf))?"
)
_CODE_DATA = (".json", ".model", ".txt", ".jinja", ".ttf", ".yaml", ".cpp", ".cu", ".cuh", ".h")


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Unlike fnmatch's own, a `*` here stays within one folder."""
    return any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns)


def select_model_files(names: Collection[str], fetch: Callable[[str], Path | None]) -> list[str]:
    """Those of `names` that transformers or the model's code reads, other than weights, and the licence and card."""
    known = (*TOKENIZER_FILES, *SETTINGS_FILES, *CARD_FILES, *_FURTHER_TOKENIZERS, "custom_generate/requirements.txt")
    listed = {name for name in names if matches_any(name, known) or _LICENCE.fullmatch(name)}
    return sorted(listed | _code_files(names, fetch))


def _code_files(names: Collection[str], fetch: Callable[[str], Path | None]) -> set[str]:
    """The modules that an `auto_map` names, those that they import, and the data files that they name."""
    waiting, found = [_GENERATE], set[str]()
    for name in (CONFIG_NAME, *SETTINGS_FILES):
        with suppress(FullpipeError):
            if name in names and (path := fetch(name)):
                waiting += _modules(read_json(path).get("auto_map"))
    while waiting:
        if (name := waiting.pop()) in found or name not in names:
            continue
        found.add(name)
        with suppress(FullpipeError, OSError, SyntaxError, ValueError):
            if path := fetch(name):
                folder = PurePosixPath(name).parent
                waiting += [str(folder / f"{module.replace('.', '/')}.py") for module in get_relative_imports(path)]
                nodes = list(ast.walk(ast.parse(path.read_bytes())))
                siblings = (
                    node for node in nodes if isinstance(node, ast.ImportFrom) and node.level and not node.module
                )
                waiting += [str(folder / f"{alias.name}.py") for node in siblings for alias in node.names]
                texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
                found |= {text for text in texts if text.endswith(_CODE_DATA) and text in names}
    return found


def _modules(auto_map: Any) -> Iterator[str]:
    """A tokenizer's entry is a list of its slow class and its fast one, and either may be None."""
    if isinstance(auto_map, str):
        yield f"{auto_map.rpartition('--')[2].rpartition('.')[0]}.py"
    elif isinstance(auto_map, dict | list):
        for entry in auto_map.values() if isinstance(auto_map, dict) else auto_map:
            yield from _modules(entry)
