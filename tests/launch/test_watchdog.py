"""Real jobs that fail: all ranks exit in time, one message names the cause, and no process is left."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.launch.faults import TIMEOUT

pytestmark = pytest.mark.timeout(240)
sweep = pytest.mark.sweep
TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
OP = r"\w+\(stage 1, micro-batch 0\)"
MESSAGES = {
    "raise": rf"rank 1 failed in {OP}: KeyError: 'lost'",
    "memory": rf"rank 1 ran out of memory in {OP}; .*raise microbatches",
    "kill": r"rank 1 was (ended by signal 9|killed).*memory",
    "exit": r"rank 1 exited",
    "hang": rf"rank 1 hangs in {OP}, at .*faults.py:\d+; no progress for 3 s",
    "outside": r"rank 1 hangs in the optimizer's step",
    "freeze": r"rank 1 hangs: it is frozen",
}


class Job:
    def __init__(self, folder):
        self.folder, self.starters = folder, []
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def start(self, how, fault, *options, ranks=3):
        """`how` is the starter and the mode of faults.py, such as "torchrun script"."""
        starter, _, mode = how.rpartition(" ")
        torchrun = (
            [*TORCHRUN, f"--master-port={self.port}", *(options or [f"--nproc-per-node={ranks}"])] if starter else []
        )
        command = [sys.executable, *torchrun, "-m", "tests.launch.faults", mode, fault, self.folder]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "FAULTS_RANKS": str(ranks)}
        with (self.folder / f"log{len(self.starters)}").open("w") as log:
            root = Path(__file__).parents[2]
            process = subprocess.Popen(command, cwd=root, env=environment, stderr=log, start_new_session=True)
        self.starters.append(process)
        return process

    def wait_for(self, *names):
        while not all((self.folder / name).exists() for name in names):
            assert self.starters[0].poll() is None, self.log()
            time.sleep(0.05)

    def log(self, node=0):
        return (self.folder / f"log{node}").read_text()

    def errors(self, node=0):
        return re.findall(r"^error: (.*)", self.log(node), re.M)

    def done(self):
        return [path.read_text() for path in sorted(self.folder.glob("done*"))]

    def alive(self):
        ranks = []
        for path in self.folder.glob("pid*"):
            with suppress(psutil.NoSuchProcess, ValueError):
                rank = psutil.Process(int(path.read_text()))
                if rank.status() != psutil.STATUS_ZOMBIE:
                    ranks.append(rank)
        return ranks

    def seconds_until_gone(self, since):
        while self.alive() and time.time() < since + 40:
            time.sleep(0.05)
        return time.time() - since

    def check_failure(self, fault):
        self.wait_for("struck")
        time.sleep(0.05)
        seconds = self.seconds_until_gone(float((self.folder / "struck").read_text()))
        print(f"{fault}: {seconds:.1f} s")
        for node, starter in enumerate(self.starters):
            assert starter.wait(60) != 0
            assert len(self.errors(node)) == 1, self.log(node)
            assert re.match(MESSAGES[fault], self.errors(node)[0]), self.log(node)
        assert seconds < (TIMEOUT + 6 if fault in ("hang", "outside", "freeze") else 10)


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    for starter in job.starters:
        starter.kill()
        starter.wait()


def cases(quick, *axes):
    pairs = [(first, second) for first in axes[0] for second in axes[1]]
    return [pytest.param(*pair, marks=() if pair in quick else sweep) for pair in pairs]


STARTS = ("launch", "torchrun launch", "torchrun script")


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize(("how", "fault"), [("launch", "hang"), ("torchrun script", "kill")])
def test_the_second_of_two_ranks_goes_wrong(job, how, fault):
    job.start(how, fault, ranks=2)
    job.check_failure(fault)


@pytest.mark.parametrize(("how", "fault"), cases([], STARTS, MESSAGES))
def test_the_middle_of_three_ranks_goes_wrong(job, how, fault):
    job.start(how, fault)
    job.check_failure(fault)


@sweep
@pytest.mark.parametrize("fault", ["raise", "kill", "hang"])
def test_each_of_two_nodes_names_the_cause(job, fault):
    for node, ranks in enumerate((1, 2)):
        job.start("torchrun launch", fault, "--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={ranks}")
    job.check_failure(fault)


@sweep
def test_a_restart_meets_nothing_of_the_failed_attempt(job):
    assert job.start("torchrun script", "restart", "--nproc-per-node=2", "--max-restarts=1").wait() == 0, job.log()
    assert (len(job.errors()), len(job.done())) == (1, 2)


@sweep
@pytest.mark.parametrize("how", ["launch", "torchrun script"])
def test_a_slow_start_and_a_pause_on_all_ranks_are_no_hang(job, how):
    assert job.start(how, "slow").wait() == 0, job.log()
    assert len(job.done()) == 3


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["wait", pytest.param("torchrun script", marks=sweep)])
def test_not_even_a_frozen_rank_outlives_its_killed_launcher(job, how):
    starter = job.start(how, "none", "--nproc-per-node=2")
    job.wait_for("ready0", "ready1")
    job.alive()[0].suspend()
    starter.kill()
    assert job.seconds_until_gone(time.time()) < 3


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("number", "target"),
    cases([(signal.SIGINT, "group")], (signal.SIGINT, signal.SIGTERM), ("group", "launcher", "ranks")),
)
def test_a_first_signal_asks_the_ranks_to_stop(job, number, target):
    starter = job.start("wait", "none")
    job.wait_for("ready0", "ready1")
    pids = {"group": [-starter.pid], "launcher": [starter.pid], "ranks": [rank.pid for rank in job.alive()]}
    for pid in pids[target]:
        os.kill(pid, number)
    assert starter.wait(10) == 0, job.log()
    assert job.done() == [str(int(number))] * 2


@sweep
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_torchrun_asks_its_ranks_to_stop(job, number):
    starter = job.start("torchrun launch", "none", "--nproc-per-node=2")
    job.wait_for("ready0", "ready1")
    starter.send_signal(number)
    starter.wait(20)
    assert (job.done(), job.errors()) == ([str(int(number))] * 2, [])


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["wait", pytest.param("torchrun wait", marks=sweep)])
def test_a_second_ctrl_c_ends_all(job, how):
    starter = job.start(how, "dawdle", "--nproc-per-node=2")
    job.wait_for("ready0", "ready1")
    os.killpg(starter.pid, signal.SIGINT)
    job.wait_for("done0", "done1")
    os.killpg(starter.pid, signal.SIGINT)
    assert job.seconds_until_gone(time.time()) < 3
    assert starter.wait(20) != 0
    assert len(job.errors()) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["wait", pytest.param("torchrun wait", marks=sweep)])
def test_a_signal_before_the_loop_ends_the_job(job, how):
    starter = job.start(how, "early", "--nproc-per-node=2")
    job.wait_for("ready0", "ready1")
    starter.terminate()
    assert starter.wait(10) != 0
    assert (job.errors(), job.alive()) == (["stopped by SIGTERM"], [])
