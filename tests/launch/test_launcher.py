"""The launcher starts ranks on loopback, names the first failure, and leaves no process behind."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from fullpipe.errors import FullpipeError
from fullpipe.launch.failure import RankError
from fullpipe.launch.launcher import launch

pytestmark = pytest.mark.timeout(90)


def survey():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    listening = {link.laddr.ip for link in psutil.Process().net_connections() if link.status == psutil.CONN_LISTEN}
    return dist.get_rank(), int(total), torch.get_num_threads(), listening


def fail_on_rank_1(how):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise FullpipeError("no such thing") if how == "refuse" else KeyError("lost")
    dist.barrier()


def announce_and_sleep():
    os.write(1, f"{os.getpid()}\n".encode())
    time.sleep(60)


@pytest.mark.sweep
def test_ranks_form_a_group_that_listens_on_loopback_only():
    assert launch(survey, 2, threads=1) == (0, 3, 1, {"127.0.0.1"})


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("raise", RankError, "^rank 1 failed: KeyError: 'lost'$"),
        ("kill", RankError, "^rank 1 was ended by signal 9"),
        ("refuse", FullpipeError, "^no such thing$"),
    ],
)
def test_the_first_cause_is_raised_and_all_ranks_end(how, kind, message, capfd):
    before = set(psutil.Process().children())
    with pytest.raises(kind, match=message) as caught:
        launch(partial(fail_on_rank_1, how), 2)
    assert set(psutil.Process().children()) <= before
    assert "Traceback" not in capfd.readouterr().err
    if how == "raise":
        assert "fail_on_rank_1" in caught.value.failure.details


@pytest.mark.sweep
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_the_launcher(number):
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"from {__name__} import *; launch(announce_and_sleep, 2)"
    )
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", code], cwd=root, stdout=subprocess.PIPE) as launcher:
        ranks = [psutil.Process(int(launcher.stdout.readline())) for _ in range(2)]
        launcher.send_signal(number)
    _, alive = psutil.wait_procs(ranks, timeout=3)
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in alive)


def test_a_process_that_is_a_rank_already_joins(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert launch(os.getpid, 2) == os.getpid()
    with pytest.raises(RankError, match="rank 1 failed: ZeroDivisionError"):
        launch(lambda: 1 / 0, 2)
