"""The README.md of a trained model. It is meant to be published, so it has none of the machine's paths."""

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

_INHERITED = ("license", "license_name", "license_link", "language")
_SETTINGS = (
    "objective",
    "beta",
    "batch_size",
    "seq_len",
    "optimizer",
    "lr",
    "warmup",
    "decay",
    "weight_decay",
    "dtype",
)
_OF_ADAPTERS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "modules_to_save", "quantize")
_RESULTS = ("step", "epoch", "loss", "token_accuracy", "eval_loss", "eval_token_accuracy", "eval_accuracy")


def model_card(options: TrainOptions, launch: Mapping[str, Any], last: Mapping[str, Any], adapter: bool) -> str:
    """`last` is the last line of the metrics."""
    base, scratch = resolve_base_model(options.model) or options.model, launch["model"]["weights"] == "from scratch"
    commit = None if scratch else commit_of(base)
    data = ModelCardData(
        base_model=str(base) if commit else None,  # the hub takes no other name there
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-classification" if options.objective == "reward" else "text-generation",
        tags=["fullpipe", options.objective, *["lora"] * adapter],
        **{} if scratch else _inherited_metadata(base),
    )
    start = f"{_inline_code(base if commit else _publishable_name(base))}{f' at commit {_inline_code(commit)}' if commit else ''}"
    what = "trained from scratch in the shape of" if scratch else "a LoRA adapter for" if adapter else "fine-tuned from"
    versions = ", ".join(f"{name} {version}" for name, version in launch["versions"].items())
    settings = [(name, launch["options"][name]) for name in (*_SETTINGS, *_OF_ADAPTERS, "data_weights", "seed")]
    return "\n\n".join(
        [
            f"---\n{data.to_yaml()}\n---",
            f"# {_inline_code(_publishable_name(str(options.out)))}",
            f"This model is {what} {start}. Its data was {', '.join(_inline_code(_publishable_name(name)) for name in options.data)}.",
            _table("Setting", settings),
            _table("At the end", ((name, last.get(name)) for name in _RESULTS)),
            f"Trained with {versions}.\n",
        ]
    )


def _inherited_metadata(base: str) -> dict[str, Any]:
    """What the source's own card says that holds for all that is made from it."""
    with suppress(Exception):  # a card is anyone's text, and YAML has errors of its own
        metadata = metadata_load(ModelFiles(base).try_fetch("README.md") or "") or {}
        return {key: metadata[key] for key in _INHERITED if key in metadata}
    return {}


def _publishable_name(name: str) -> str:
    """A hub name as it is. Of a path, a pattern or a URL, which may hold a password or a token, only the last part."""
    if "://" in name:
        return Path(urlsplit(name).path).name or "a URL"
    path = Path(name).expanduser()
    if re.fullmatch(r"\w[\w.-]*/\w[^/*?]*", name) and not Path(path.parts[0]).exists():
        return name
    return "a local folder" if path.name in ("", "..") or path == Path.home() else path.name


def _table(title: str, rows: Iterable[tuple[str, Any]]) -> str:
    cells = ((name, f"{v:.4g}" if isinstance(v, float) else str(v)) for name, v in rows if v is not None)
    lines = [f"| {name} | {_inline_code(value.replace('|', '&#124;'))} |" for name, value in cells]
    return "\n".join([f"| {title} | |", "| --- | --- |", *lines])


def _inline_code(text: str) -> str:
    """Within more backticks than it has in a row, and on one line, nothing in it is markup."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence, space = "`" * (longest + 1), " " * bool(longest)
    return f"{fence}{space}{' '.join(text.split())}{space}{fence}"
