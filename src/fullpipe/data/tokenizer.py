"""Loads a model's tokenizer, and computes a digest that tells tokenizers apart."""

import hashlib
import json
from typing import Any

from transformers import PreTrainedTokenizerBase

from fullpipe.errors import FullpipeError, translate_errors
from fullpipe.models.adapters.sources import has_tokenizer
from fullpipe.models.loading.files import read_json
from fullpipe.models.loading.source import read_tokenizer, repo_or_folder
from fullpipe.text import expand_user, read_text


def tokenizer_source(model: str, base: str) -> str:
    """Returns where to load the tokenizer from: the adapter `model` if it has one, and otherwise `base`."""
    return model if model != base and has_tokenizer(model) else repo_or_folder(base)


def load_tokenizer(model: str, chat_template: str | None = None, may_grow: bool = False) -> PreTrainedTokenizerBase:
    """Returns the model's tokenizer, with the template that the file or model `chat_template` holds, if given.

    Special tokens that this template needs are added if `may_grow`, and are otherwise an error.
    """
    advice = "save one beside the model with tokenizer.save_pretrained()."
    with translate_errors(f"{model} has no tokenizer that loads", advice):
        tokenizer = read_tokenizer(model)
    # Where its files are missing, transformers builds some tokenizers with an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise FullpipeError(f"{model} has no tokenizer; {advice}")
    if chat_template is not None:
        tokenizer.chat_template, template_tokens = _read_template(chat_template)
        known = tokenizer.get_vocab()
        if (new := [token for token in template_tokens if token not in known]) and not may_grow:
            raise FullpipeError(
                f"the template of {chat_template} uses the special token {new[0]}, which {model} lacks; "
                "add --resize-embeddings, or use a template made of the model's own tokens."
            )
        tokenizer.add_tokens(list(new), special_tokens=True)
    return tokenizer


def _read_template(name: str) -> tuple[Any, list[str]]:
    """Returns the chat template in a Jinja file, a JSON file or a model, and that model's added tokens that it uses."""
    template: Any
    tokens: list[str] = []
    path = expand_user(name)
    try:
        if not path.is_file():
            donor = load_tokenizer(name)
            template = donor.chat_template
            tokens = [token for token in donor.get_added_vocab() if token.strip() and token in str(template)]
        elif path.suffix.lower() == ".json":
            template = read_json(path).get("chat_template")
        else:
            template = read_text(path)
    except FullpipeError as error:
        cause = error if path.exists() else "it is no file, and no model on the hub whose tokenizer loads."
        raise FullpipeError(f"--chat-template {name} cannot be read: {cause}") from error
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    texts = list(template.values()) if isinstance(template, dict) else [template]
    if not texts or not all(isinstance(text, str) and "messages" in text for text in texts):
        raise FullpipeError(f"--chat-template {name} holds no chat template; give a Jinja file or an instruct model.")
    return template, tokens


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns a hash of everything in the tokenizer that decides which tokens a row becomes."""
    # Encoding comes first, as it clears the truncation and padding that the last call left in the backend.
    special = [tokenizer.special_tokens_map, tokenizer.split_special_tokens, tokenizer.encode("")]
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rules = backend.to_str()
    else:
        rules = [type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer.init_kwargs | {"name_or_path": None}]
    described = json.dumps([rules, special, tokenizer.chat_template], sort_keys=True, default=str)
    return hashlib.sha256(described.encode()).hexdigest()
