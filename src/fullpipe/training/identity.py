"""A run's identity, which must match for --resume: model, data, seed and kind of optimizer, but not the layout."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from fullpipe.declaring import split_list
from fullpipe.errors import FullpipeError
from fullpipe.models.loading.digests import files_digest
from fullpipe.models.loading.files import commit_of
from fullpipe.models.loading.remote_code import has_remote_code
from fullpipe.models.quantized.stored import get_4bit_config
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.folder import as_json

_IGNORED_CONFIG_KEYS = ("_name_or_path", "transformers_version", "architectures", "dtype", "use_cache")
_MAX_SHOWN = 4
_TOKENISING_VERSION = 2  # raise it with a fix that gives some data other tokens or labels
# What a run that does not record an option was trained with.
_UNRECORDED = dict.fromkeys(("--quantize", "--lora-alpha", "--lora-targets", "--modules-to-save", "--data-weights"))
_UNRECORDED |= {"--optimizer": "adamw", "--objective": "sft"}


def run_identity(options: TrainOptions, base: str, config: PreTrainedConfig, data: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the identity to store. Its `names` serve only in messages, so that a model or a data file may move."""
    adapter = files_digest(options.model) if base != options.model else None
    targets = [name for name in split_list(options.lora_targets) if name.lower() != "all-linear"]
    identity = {
        "names": {"model": options.model, "data": ", ".join(options.data)},
        "model": {
            "commit": commit_of(base),
            "adapter's commit": commit_of(options.model) if adapter else None,
            "config": _comparable_config(config.to_dict()),
            "weights": files_digest(base),
            "adapter": adapter,
        },
        "data": data,
        "tokenising": _TOKENISING_VERSION,
        "options": {
            "--lora-rank": options.lora_rank,
            "--lora-alpha": None if options.lora_alpha == 2 * (options.lora_rank or 0) else options.lora_alpha,
            "--lora-targets": _canonical_names(targets),
            "--modules-to-save": _canonical_names(split_list(options.modules_to_save)),
            "--data-weights": ",".join(map(str, options.source_weights)) if len(options.source_weights) > 1 else None,
            "--objective": options.objective,
            "--quantize": "nf4" if options.quantize == "nf4" or get_4bit_config(config) else None,
            "--optimizer": options.optimizer,
            "--seed": options.seed,
            "--resize-embeddings": options.resize_embeddings,
            "--trust-remote-code": has_remote_code(config),
        },
    }
    return as_json(identity)


def check_same_run(stored: Mapping[str, Any], current: Mapping[str, Any], out: Path) -> None:
    """Raises FullpipeError, listing the differences, if the run in `out` has another identity than this job."""
    older_tokenising = stored.get("tokenising") != _TOKENISING_VERSION
    stored = {**stored, "data": {"labels": "next token", **stored.get("data", {})}}  # the first release recorded none
    stored["options"] = {**_UNRECORDED, **stored.get("options", {})}
    for part, other in (("model", "another model"), ("options", "other options"), ("data", "other data")):
        if differences := list(_differences(stored.get(part, {}), current[part])):
            was, given = (identity.get("names", {}).get(part) for identity in (stored, current))
            names = f" ({was}, not {given})" if was != given else ""
            more = f"; and {len(differences) - _MAX_SHOWN} more" if len(differences) > _MAX_SHOWN else ""
            advice = "Give what it had, or choose another --out."
            if part == "data" and older_tokenising:
                advice += (
                    " If data and options are as they were, the earlier fullpipe that began the run tokenised, labelled"
                    " or packed them wrongly: --preview shows what is right. Start again, or keep what it has learned"
                    f" with `fullpipe export {out}` and train that into another --out."
                )
            shown = "; ".join(differences[:_MAX_SHOWN])
            raise FullpipeError(f"cannot resume {out}, which was trained with {other}{names}: {shown}{more}. {advice}")


def _differences(stored: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    # A key that only one side has comes from another release of transformers.
    for key in (key for key in current if key in stored and stored[key] != current[key]):
        if isinstance(stored[key], dict) and isinstance(current[key], dict):
            yield from _differences(stored[key], current[key], f"{prefix}{key}.")
        else:
            yield f"{prefix}{key} was {stored[key]!s:.60} and is now {current[key]!s:.60}"


def _canonical_names(names: Iterable[str]) -> str | None:
    return ",".join(sorted({name.lower() for name in names})) or None


def _comparable_config(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _IGNORED_CONFIG_KEYS}
    return {key: _comparable_config(value) if isinstance(value, dict) else value for key, value in kept.items()}
