"""Loads a source's tokenizer, and fixes up the tokenizer of a saved model or adapter."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from fullpipe.checkpoint.pretrained.configs import redact_file
from fullpipe.checkpoint.pretrained.side_files import TOKENIZER_FILES
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.files import PinnedSource, read_json
from fullpipe.models.loading.source import read_tokenizer, repo_or_folder

_CONFIG = "tokenizer_config.json"


def load_source_tokenizer(source: str) -> PreTrainedTokenizerBase:
    """Returns the tokenizer of a folder or hub model. Its FullpipeError is a phrase for the caller's sentence."""
    try:
        tokenizer = read_tokenizer(repo_or_folder(source))
    except Exception as error:  # each tokenizer backend has its own kinds, plain Exception among them
        raise FullpipeError(f"that of {source} does not load ({summarize_error(error)})") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes an empty one up
        raise FullpipeError(f"{source} has none")
    return tokenizer


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()})


def finalize_tokenizer(folder: Path, model: Any, trusted: bool) -> None:
    """Redacts the tokenizer's config in `folder`, if there is one, and sets a classifier's padding token in it."""
    redact_file(folder / _CONFIG)
    if is_classifier(model) and tokenizer_files(folder):
        with suppress(FullpipeError):  # without one that loads, no rows are padded by it either
            tokenizer = load_source_tokenizer(PinnedSource(str(folder), None, trusted))
            _set_pad_token(folder, tokenizer, model.config.get_text_config().pad_token_id)


def _set_pad_token(folder: Path, tokenizer: PreTrainedTokenizerBase, pad: int | None) -> None:
    """Makes the saved tokenizer pad with `pad`, since a classifier scores the last token that is not `pad`."""
    tokens = {number: token for token, number in tokenizer.get_vocab().items()}
    if pad is None or pad == tokenizer.pad_token_id or pad not in tokens:
        return
    token = tokens[pad]
    # A padding token is special, and a special one that is part of other tokens would split them.
    splits = pad not in tokenizer.added_tokens_decoder and sum(token in other for other in tokens.values()) > 1
    for path in (folder / _CONFIG, *folder.glob("special_tokens_map.json")):
        fields = (read_json(path) if path.exists() else {}) | {"pad_token": None if splits else token}
        path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
