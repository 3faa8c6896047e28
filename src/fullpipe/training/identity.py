"""What makes a run the same run: its model, data, seed and kind of optimizer. Its layout and settings do not."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from fullpipe.errors import FullpipeError
from fullpipe.models.loading.digests import files_digest
from fullpipe.models.loading.files import commit_of
from fullpipe.models.loading.remote_code import has_remote_code
from fullpipe.models.quantized.stored import get_4bit_config
from fullpipe.options import LoraSettings
from fullpipe.training.options import TrainOptions

_INCIDENTAL = ("_name_or_path", "transformers_version", "architectures", "dtype", "use_cache")
_MOST_SHOWN = 4
_TOKENISING = 2  # raise it with a fix that gives some data other tokens or labels
# What a run that does not record an option was trained with.
_AT_FIRST = dict.fromkeys(("--quantize", "--lora-alpha", "--lora-targets", "--modules-to-save", "--data-weights"))
_AT_FIRST |= {"--optimizer": "adamw", "--objective": "sft"}


def run_identity(options: TrainOptions, base: str, config: PreTrainedConfig, data: Mapping[str, Any]) -> dict[str, Any]:
    """`names` are only for messages, so that a model's folder or a data file may move."""
    adapter = files_digest(options.model) if base != options.model else None
    lora = LoraSettings.of(options)
    identity = {
        "names": {"model": options.model, "data": ", ".join(options.data)},
        "model": {
            "commit": commit_of(base),
            "adapter's commit": commit_of(options.model) if adapter else None,
            "config": _essential(config.to_dict()),
            "weights": files_digest(base),
            "adapter": adapter,
        },
        "data": data,
        "tokenising": _TOKENISING,
        "options": {
            "--lora-rank": options.lora_rank,
            "--lora-alpha": None if lora.alpha == 2 * (options.lora_rank or 0) else lora.alpha,
            "--lora-targets": _names(name for name in lora.targets if name.lower() != "all-linear"),
            "--modules-to-save": _names(lora.modules_to_save),
            "--data-weights": ",".join(map(str, options.source_weights)) if len(options.source_weights) > 1 else None,
            "--objective": options.objective,
            "--quantize": "nf4" if options.quantize == "nf4" or get_4bit_config(config) else None,
            "--optimizer": options.optimizer,
            "--seed": options.seed,
            "--resize-embeddings": options.resize_embeddings,
            "--trust-remote-code": has_remote_code(config),
        },
    }
    plain: dict[str, Any] = json.loads(json.dumps(identity, default=str), parse_constant=str)
    return plain


def check_same_run(before: Mapping[str, Any], now: Mapping[str, Any], out: Path) -> None:
    earlier_rules = before.get("tokenising") != _TOKENISING
    before = {**before, "data": {"labels": "next token", **before.get("data", {})}}  # the first release recorded none
    before["options"] = {**_AT_FIRST, **before.get("options", {})}
    for part, other in (("model", "another model"), ("options", "other options"), ("data", "other data")):
        if found := list(_differences(before.get(part, {}), now[part])):
            was, given = (identity.get("names", {}).get(part) for identity in (before, now))
            names = f" ({was}, not {given})" if was != given else ""
            more = f"; and {len(found) - _MOST_SHOWN} more" if len(found) > _MOST_SHOWN else ""
            advice = "Give what it had, or choose another --out."
            if part == "data" and earlier_rules:
                advice += (
                    " If data and options are as they were, the earlier fullpipe that began the run tokenised, labelled"
                    " or packed them wrongly: --preview shows what is right. Start again, or keep what it has learned"
                    f" with `fullpipe export {out}` and train that into another --out."
                )
            differences = "; ".join(found[:_MOST_SHOWN])
            raise FullpipeError(
                f"cannot resume {out}, which was trained with {other}{names}: {differences}{more}. {advice}"
            )


def _differences(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    # A key that only one side has comes from another release of transformers.
    for key in (key for key in now if key in before and before[key] != now[key]):
        if isinstance(before[key], dict) and isinstance(now[key], dict):
            yield from _differences(before[key], now[key], f"{prefix}{key}.")
        else:
            yield f"{prefix}{key} was {before[key]!s:.60} and is now {now[key]!s:.60}"


def _names(names: Iterable[str]) -> str | None:
    return ",".join(sorted({name.lower() for name in names})) or None


def _essential(config: Mapping[str, Any]) -> dict[str, Any]:
    return {k: _essential(v) if isinstance(v, dict) else v for k, v in config.items() if k not in _INCIDENTAL}
