"""The options of a job that resumes a run. This module imports no torch, so that the launcher can use it."""

import hashlib
import math
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fullpipe.checkpoint.folder import MANIFEST, read_metadata
from fullpipe.declaring import declared_options
from fullpipe.errors import FullpipeError
from fullpipe.training.options import TrainOptions
from fullpipe.training.output.folder import RunFolder

# A resumed run keeps these unless they are given again. Those in one group only make sense together.
_KEPT_GROUPS = (
    *((name,) for name in ("seq_len", "batch_size", "lr", "dtype", "warmup", "decay", "decay_floor", "weight_decay")),
    *((name,) for name in ("betas", "max_grad_norm", "beta", "lora_dropout", "balance_loss", "router_bias_rate")),
    ("keep",),
    ("save_every", "save_minutes"),
    ("steps", "epochs"),
)
_MUST_MATCH = ("objective", "optimizer", "lora_rank")  # the kept settings may not combine with other values of these


class JobIds(NamedTuple):
    """Digests that stay the same over a job's restarts, and differ between jobs."""

    to_record: frozenset[str]
    to_match: frozenset[str]  # those that show a restart if a run has recorded them


def job_ids(command: str) -> JobIds:
    """Returns digests of this process's torchrun agent and Slurm job, each combined with the `command` that it runs."""
    env = os.environ
    agent = slurm = frozenset[str]()
    if "TORCHELASTIC_RUN_ID" in env:
        # The run id is "none" by default. Each agent makes a log folder of its own, above attempt_N/RANK/error.json.
        error_file = env.get("TORCHELASTIC_ERROR_FILE")
        agent_id = Path(error_file).parent.parent.parent if error_file else os.getppid()
        agent = _digest(command, socket.gethostname(), agent_id)
    if "SLURM_JOB_ID" in env:
        slurm = _digest(command, env["SLURM_JOB_ID"])
    requeued = env.get("SLURM_RESTART_COUNT", "0") != "0"  # otherwise it is a second command in one allocation
    return JobIds(agent | slurm, agent | slurm if requeued else agent)


def _digest(*parts: object) -> frozenset[str]:
    return frozenset([hashlib.sha256(repr(parts).encode()).hexdigest()[:16]])


def with_resumed_settings(options: TrainOptions, ids: Sequence[JobIds]) -> TrainOptions:
    """Returns the options with the run's recorded settings filled in, if the job resumes the run.

    A restart of the job that made the run counts as --resume. `ids` has each rank's job ids.
    """
    folder = RunFolder(options.out)
    options = replace(options, job_ids=frozenset(job_id for rank_ids in ids for job_id in rank_ids.to_record))
    if not options.resume and _is_restart(folder, ids):
        options = replace(options, resume=True, force=False)
    if not options.resume:
        return options
    recorded = _recorded_options(folder)
    defaults = {name: option.default for name, option in declared_options(TrainOptions).items()}
    if any(recorded.get(name, value) != value for name, value in vars(options).items() if name in _MUST_MATCH):
        return options  # it is another run, and will be refused as such
    kept = {
        name: recorded[name]
        for group in _KEPT_GROUPS
        if all(name not in options.given and getattr(options, name) == defaults[name] for name in group)
        for name in group
        if recorded.get(name) is not None
    }
    # Fused kernels add in another order and draw other dropout masks, so a run without them goes on without them.
    if options.compile is None and recorded.get("compile") is False:
        kept["compile"] = False
    if kept.get("decay", options.decay) == "constant":
        kept.pop("decay_floor", None)
    changed = frozenset(name for name, value in kept.items() if value != defaults[name])
    return replace(options, **kept, kept=changed)


def _is_restart(folder: RunFolder, ids: Sequence[JobIds]) -> bool:
    with suppress(FullpipeError):  # --force also replaces a run of a newer version
        recorded = {job_id for launch in folder.state().get("launches", []) for job_id in launch.get("job_ids", ())}
        return any(rank_ids.to_match & recorded for rank_ids in ids)
    return False


def _recorded_options(folder: RunFolder) -> dict[str, Any]:
    """Returns the latest launch's options or, if run.json lists no launches, those that a checkpoint shows."""
    state = folder.state()
    if launches := state.get("launches"):
        recorded = launches[-1]["options"] | _length_overrides(launches[-1]["options"], state)
        return {name: math.inf if value == "Infinity" else value for name, value in recorded.items()}  # JSON has none
    for manifest in sorted(folder.checkpoints.glob(f"step-*/{MANIFEST}"), reverse=True):
        with suppress(FullpipeError, LookupError, TypeError):  # a damaged one is reported when it is to be loaded
            metadata = read_metadata(manifest.parent)
            group = dict(metadata["optimizers"][0]["groups"][0]["options"]["dict"])
            return {"lr": group["initial_lr"], "seq_len": metadata["extra"]["identity"]["data"]["sequence length"]}
    return {"seq_len": state.get("identity", {}).get("data", {}).get("sequence length")}


def _length_overrides(recorded: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """Returns None for those of `steps` and `epochs` that a resumed run must not take over.

    A launch records its steps even if it was asked for epochs, and a finished run has no length left to keep.
    """
    if state.get("finished"):
        return {"steps": None, "epochs": None}
    steps_per_epoch = math.ceil(state["identity"].get("data", {}).get("sequences", 0) / recorded["batch_size"])
    # An earlier release recorded no default epoch.
    return {"steps": None} if recorded.get("epochs") or recorded["steps"] == steps_per_epoch else {}
