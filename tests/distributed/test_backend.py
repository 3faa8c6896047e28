"""The choice of backend, on GPUs that are only names."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fullpipe.config import ParallelConfig
from fullpipe.costs.hardware.devices import preset
from fullpipe.distributed import backend, transport, warming
from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.profiling.machine import memory_per_rank


@pytest.fixture(autouse=True)
def nccl(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.delenv(backend.LAUNCH_ORDER, raising=False)


def show_gpus(monkeypatch, names, memory=0):
    def properties(device=None):
        return SimpleNamespace(uuid=names[device.index if device else 0], total_memory=memory)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)


def test_ranks_agree_by_the_gpus_that_they_really_have(monkeypatch):
    monkeypatch.setattr(backend, "gpu_uuid", str)
    store = dist.HashStore()
    for gpus, expected in ((["a", "b", "c"], "nccl"), (["a", "b", "a"], "gloo"), (["a", "", "c"], "gloo")):
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(backend.agree_on_backend, [store] * 3, range(3), [3] * 3, gpus)) == [expected] * 3


@pytest.mark.parametrize(
    ("gpus", "why"),
    [(["a", "b", "a"], "ranks 0 and 2 are on the same GPU"), (["a", ""], "rank 1 sees no GPU"), ("ab", "was started")],
)
def test_a_fallback_says_why(gpus, why):
    assert why in backend.backend_warning(gpus, nccl=False, several_communicators=False)


def test_cpu_ranks_are_no_fallback():
    assert backend.backend_warning(["", ""], nccl=False, several_communicators=True) is None


def test_the_launch_order_is_asked_for_only_where_it_is_needed(monkeypatch):
    assert backend.LAUNCH_ORDER in backend.backend_warning("ab", nccl=True, several_communicators=True)
    assert backend.backend_warning("ab", nccl=True, several_communicators=False) is None
    monkeypatch.setenv(backend.LAUNCH_ORDER, "1")
    assert backend.backend_warning("ab", nccl=True, several_communicators=True) is None


def test_an_nccl_that_started_without_the_launch_order_is_refused_where_that_could_hang(monkeypatch):
    monkeypatch.setattr(compat, "nccl_has_started", lambda: True)
    backend.require_launch_order(several_communicators=False)
    assert backend.LAUNCH_ORDER not in os.environ
    with pytest.raises(FullpipeError, match="import fullpipe before"):
        backend.require_launch_order(several_communicators=True)


def test_importing_fullpipe_sets_the_launch_order_and_imports_no_torch():
    code = f"import os, sys, fullpipe; print(os.environ['{backend.LAUNCH_ORDER}'], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "False"]


def on_one_gpu():
    with mock.patch.object(backend, "gpu_uuid", lambda device: "a"), mock.patch("warnings.warn") as warn:
        Mesh(ParallelConfig(pp=2))
    return ["on the same GPU" in call.args[0] for call in warn.call_args_list]


def test_the_first_rank_warns(ranks):
    assert ranks(2).run(on_one_gpu) == [[True], []]


@pytest.mark.parametrize(("visible", "gpus", "parts"), [("b", "abcd", 1), ("ab", "abcd", 1), ("a", "aa", 2)])
def test_a_rank_has_its_part_of_the_gpu_less_headroom(monkeypatch, visible, gpus, parts):
    show_gpus(monkeypatch, visible, memory := 80 << 30)
    assert 0.9 < memory_per_rank(backend.count_ranks_on_visible_gpus(gpus)) / (memory / parts) < 0.95


def test_the_l40s_preset_fits_the_real_card(monkeypatch):
    show_gpus(monkeypatch, "a", int(44.4 * 2**30))
    assert preset("l40s").memory <= memory_per_rank(1)


def test_only_nccl_is_warmed_up_at_size():
    assert warming.warmup_sizes(torch.device("cpu")) == [1]
    sizes = [4 * size for size in warming.warmup_sizes(torch.device("cuda"))]
    assert (sizes[0], sizes[-1]) == (warming.MAX_BYTES, 1024)


def warmed():
    mesh = Mesh(ParallelConfig(pp=3))
    with (
        mock.patch.object(warming, "warmup_sizes", lambda device: [1000, 4]),
        mock.patch.object(dist, "reduce_scatter", wraps=dist.reduce_scatter) as scatter,
        mock.patch.object(dist, "isend", wraps=dist.isend) as send,
    ):
        warming.warm_up_collectives(dist.group.WORLD, mesh.comm_device)
        transport.warm_up_links(mesh, [(0, 1), (1, 2)])
    return [[call.args[0].numel() for call in spy.call_args_list] for spy in (scatter, send)]


def test_collectives_and_links_run_at_every_size(ranks):
    assert ranks(3).run(warmed) == [[[334, 2], [1000, 4] * links] for links in (1, 2, 1)]
