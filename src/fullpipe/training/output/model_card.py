"""The model card of a trained model. It is meant to be published, so it has none of the machine's paths."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import ModelCardData, metadata_load

from fullpipe.models.adapters.sources import resolve_base_model
from fullpipe.models.loading.files import ModelFiles, commit_of
from fullpipe.training.options import TrainOptions

_INHERITED_KEYS = ("license", "license_name", "license_link", "language")
_SETTINGS = ("objective", "beta", "batch_size", "seq_len", "optimizer", "lr", "warmup", "decay", "weight_decay")
_MODEL_SETTINGS = ("dtype", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "modules_to_save", "quantize")
_RESULTS = ("step", "epoch", "loss", "token_accuracy", "eval_loss", "eval_token_accuracy", "eval_accuracy")


def model_card(options: TrainOptions, launch: Mapping[str, Any], last_metrics: Mapping[str, Any], adapter: bool) -> str:
    base, scratch = resolve_base_model(options.model) or options.model, launch["model"]["weights"] == "from scratch"
    commit = None if scratch else commit_of(base)
    data = ModelCardData(
        base_model=str(base) if commit else None,  # the hub takes no other name there
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-classification" if options.objective == "reward" else "text-generation",
        tags=["fullpipe", options.objective, *["lora"] * adapter],
        **{} if scratch else _inherited_metadata(base),
    )
    start = f"{_code_span(base)} at commit {_code_span(commit)}" if commit else _code_span(_publishable_name(base))
    sources = ", ".join(_code_span(_publishable_name(name)) for name in options.data)
    what = "trained from scratch in the shape of" if scratch else "a LoRA adapter for" if adapter else "fine-tuned from"
    versions = ", ".join(f"{name} {version}" for name, version in launch["versions"].items())
    settings = [(name, launch["options"][name]) for name in (*_SETTINGS, *_MODEL_SETTINGS, "data_weights", "seed")]
    paragraphs = [
        f"---\n{data.to_yaml()}\n---",
        f"# {_code_span(_publishable_name(str(options.out)))}",
        f"This model is {what} {start}. Its data was {sources}.",
        _markdown_table("Setting", settings),
        _markdown_table("At the end", ((name, last_metrics.get(name)) for name in _RESULTS)),
        f"Trained with {versions}.\n",
    ]
    return "\n\n".join(paragraphs)


def _inherited_metadata(base: str) -> dict[str, Any]:
    """Returns the licence and language from the base model's card, which hold for models derived from it."""
    with suppress(Exception):  # a card is anyone's text, and YAML has errors of its own
        metadata = metadata_load(ModelFiles(base).try_fetch("README.md") or "") or {}
        return {key: metadata[key] for key in _INHERITED_KEYS if key in metadata}
    return {}


def _publishable_name(name: str) -> str:
    """Returns a hub name as it is, and only the last part of a path or URL, which may hold a password or token."""
    if "://" in name:
        return Path(urlsplit(name).path).name or "a URL"
    path = Path(name).expanduser()
    if re.fullmatch(r"\w[\w.-]*/\w[^/*?]*", name) and not Path(path.parts[0]).exists():
        return name
    return "a local folder" if path.name in ("", "..") or path == Path.home() else path.name


def _markdown_table(title: str, rows: Iterable[tuple[str, Any]]) -> str:
    cells = {key: format(value, ".4g" if isinstance(value, float) else "") for key, value in rows if value is not None}
    lines = [f"| {name} | {_code_span(text.replace('|', '&#124;'))} |" for name, text in cells.items()]
    return "\n".join([f"| {title} | |", "| --- | --- |", *lines])


def _code_span(text: str) -> str:
    """Returns `text` as a Markdown code span on one line, with enough backticks that nothing in it is markup."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence, space = "`" * (longest + 1), " " * bool(longest)
    return f"{fence}{space}{' '.join(text.split())}{space}{fence}"
