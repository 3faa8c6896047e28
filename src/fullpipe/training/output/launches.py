"""What a run records of each time that it was started: enough to start it so again."""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from fullpipe.declaring import declared_options
from fullpipe.pipeline import Pipeline
from fullpipe.training.options import TrainOptions
from fullpipe.training.state import TrainState

_LIBRARIES = ("fullpipe", "torch", "transformers", "tokenizers", "safetensors", "peft", "bitsandbytes", "datasets")


def describe_launch(
    options: TrainOptions, pipe: Pipeline, identity: Mapping[str, Any], layout: str, progress: TrainState
) -> dict[str, Any]:
    """`options` are the settled ones, in which each default has become a value."""
    schedule, model = pipe.schedule, identity["model"]
    values = {name: getattr(options, name) for name, one in declared_options(TrainOptions).items() if one.panel}
    values |= {"schedule": schedule.name, "microbatches": schedule.microbatches, "chunks": schedule.chunks}
    values |= {"partition": pipe.partition, "vocab_parallel": schedule.vocab_parallel, "steps": progress.steps}
    launch = {
        "step": progress.step,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": options.command,
        "job_ids": sorted(options.job_ids),
        "model": {"name": options.model, **{key: model[key] for key in ("commit", "weights", "adapter's commit")}},
        "layout": layout,
        "device": torch.cuda.get_device_name(pipe.device) if pipe.device.type == "cuda" else platform.machine(),
        "options": {"model": options.model, **values},
        "versions": _versions(),
    }
    plain: dict[str, Any] = json.loads(json.dumps(launch, default=str), parse_constant=str)
    return plain


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found | ({"cuda": torch.version.cuda} if torch.version.cuda else {})
