"""Support for ranks that `srun` starts: it translates Slurm's environment variables into torchrun's."""

import os
import re


def export_rank_variables() -> None:
    """Sets RANK and the like for one of several tasks of `srun`, unless another launcher numbered the ranks.

    Variables that are already set keep their values.
    """
    env = os.environ
    # A batch script and the shell of `salloc` have the allocation's variables, but not a step's. Under `srun --pty`,
    # only the first task has the terminal, so what is typed there runs once.
    count = int(env.get("SLURM_STEP_NUM_TASKS", "1"))
    if count <= 1 or "SLURM_PROCID" not in env or "SLURM_PTY_PORT" in env:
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
