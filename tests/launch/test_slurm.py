"""Slurm's variables are written by hand here. Ranks meet on loopback only."""

import os
import socket
from unittest import mock

import pytest
import torch.distributed as dist

from fullpipe.config import ParallelConfig
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.launch import slurm
from fullpipe.launch.launcher import joined_world_size
from tests.ranks import CONTEXT

ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "9", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


def task(rank=0, tasks=2, **changes):
    step = {"STEP_ID": 0, "STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": tasks, "STEP_NODELIST": "127.0.0.1"}
    step |= {"PROCID": rank, "LOCALID": rank} | changes
    return ALLOCATION | {f"SLURM_{name}": str(value) for name, value in step.items()}


def adopted(variables):
    """The variables that are new or changed."""
    with mock.patch.dict(os.environ, variables, clear=True):
        slurm.export_rank_variables()
        return dict(os.environ.items() - variables.items())


def test_a_task_gets_the_variables_of_torchrun():
    found = adopted(task(9, 11, LOCALID=1, NODEID=2, STEP_TASKS_PER_NODE="4(x2),3", STEP_NODELIST="gpu[07-08,12]"))
    assert found.pop("MASTER_PORT") == adopted(task())["MASTER_PORT"] != adopted(task(STEP_ID=1))["MASTER_PORT"]
    place = {"RANK": "9", "WORLD_SIZE": "11", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "3", "GROUP_RANK": "2"}
    assert found == place | {"MASTER_ADDR": "gpu07"}


@pytest.mark.parametrize(("hosts", "first"), [("a-1,b", "a-1"), ("r[1-2]n[03,5],x", "r1n03"), ("a,b[1,2]", "a")])
def test_ranks_meet_on_the_first_node(hosts, first):
    assert adopted(task(STEP_NODELIST=hosts))["MASTER_ADDR"] == first


@pytest.mark.parametrize(
    "variables",
    [{}, ALLOCATION, task(tasks=1), task(PTY_PORT=1), task() | {"RANK": "0", "WORLD_SIZE": "16"}],
    ids=["no Slurm", "a batch script", "one task", "a terminal", "torchrun under srun"],
)
def test_other_processes_are_left_alone(variables):
    assert adopted(variables) == {}


def test_what_the_user_exported_stays():
    found = adopted(task(1) | {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"})
    assert found == {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}


def test_a_pipeline_of_one_rank_stays_alone_and_a_wrong_count_is_refused():
    with mock.patch.dict(os.environ, task(1, 4)):
        assert Mesh(ParallelConfig()).size == 1 and joined_world_size(1) is None
        with pytest.raises(FullpipeError, match="the world size is 4"):
            Mesh(ParallelConfig(pp=2))
        assert joined_world_size() == 4


def join(rank, listener, results):
    port = listener.getsockname()[1]
    os.environ.update(task(rank), MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    if rank == 0:  # torch uses the server that it finds on its port, and so listens nowhere else
        _store = dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    mesh = Mesh(ParallelConfig(pp=2))
    results.put(mesh.all_gather_object((mesh.rank, mesh.pp_rank)))
    dist.barrier()


@pytest.mark.sweep
def test_bare_tasks_form_one_pipeline():
    results = CONTEXT.Queue()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tasks = [CONTEXT.Process(target=join, args=(rank, listener, results), daemon=True) for rank in range(2)]
        for process in tasks:
            process.start()
    try:
        assert [results.get(timeout=200) for _ in tasks] == [[(0, 0), (1, 1)]] * 2
    finally:
        for process in tasks:
            process.kill()
            process.join()
