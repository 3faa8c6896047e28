"""Ids that recognise a job which torchrun or Slurm has restarted."""

import hashlib
import os
import socket
from pathlib import Path
from typing import NamedTuple


class JobIds(NamedTuple):
    """Digests that stay the same over a job's restarts, and differ between jobs."""

    to_record: frozenset[str] = frozenset()
    to_match: frozenset[str] = frozenset()  # those that show a restart if a run has recorded them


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
