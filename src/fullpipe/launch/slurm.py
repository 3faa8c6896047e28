"""Support for ranks that `srun` starts: it translates Slurm's environment variables into torchrun's."""

import os
import re


def srun_task_count() -> int | None:
    """Returns how many tasks `srun` started, if this process is one of several.

    A batch script and the shell of `salloc` have the allocation's variables, but not a step's. Under `srun --pty`, only
    the first task has the terminal, so what is typed there runs once.
    """
    env = os.environ
    count = int(env.get("SLURM_STEP_NUM_TASKS", "1"))
    return count if count > 1 and "SLURM_PROCID" in env and "SLURM_PTY_PORT" not in env else None


def export_rank_variables() -> None:
    """Sets RANK, WORLD_SIZE and the like for a task of `srun`, unless another launcher numbered the ranks.

    Variables that are already set keep their values.
    """
    env = os.environ
    count = srun_task_count()
    if count is None:
        return
    numbering = {"RANK": env["SLURM_PROCID"], "WORLD_SIZE": str(count)}
    if any(env.get(name, value) != value for name, value in numbering.items()):
        return
    node = env["SLURM_NODEID"]
    variables = numbering | {
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": _expand_task_counts(env["SLURM_STEP_TASKS_PER_NODE"])[int(node)],
        "GROUP_RANK": node,
        "MASTER_ADDR": _first_host(env["SLURM_STEP_NODELIST"]),
        # Jobs that share a node, and steps that share a job, need ports of their own.
        "MASTER_PORT": str(20000 + (101 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])) % 10000),
    }
    env.update({name: value for name, value in variables.items() if name not in env})


def _expand_task_counts(counts: str) -> list[str]:
    """Expands Slurm's tasks per node, as from "4(x2),1" to 4, 4 and 1."""
    return [count for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]


def _first_host(hosts: str) -> str:
    """Returns the first host of a Slurm node list, such as "gpu07" for "gpu[07-09,12],big1"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]
