"""What a pipeline must leave alone in its caller's process, and what it must refuse or survive in it."""

import os

import pytest
import torch
import torch.distributed as dist

import fullpipe
from fullpipe.distributed.launch_order import LAUNCH_ORDER
from tests.null_gpu import NullGpus
from tests.oracle import make_batch, tiny

OPTIONS = {"compile": False, "microbatches": 3, "dtype": torch.bfloat16}


def small():
    return tiny(blocks=3, head_dim=64)


def test_an_old_driver_is_refused_unless_the_cpu_is_asked_for():
    def run():
        with pytest.raises(fullpipe.FullpipeError, match=r"supports only CUDA 12\.8; update the driver"):
            fullpipe.Pipeline(small())
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return fullpipe.Pipeline(small()).device.type

    assert NullGpus(driver=12080).run(run) == ["cpu"]


def test_the_callers_cuda_generator_is_left_as_it_was():
    def run():
        model = small()
        torch.cuda.manual_seed(1234)
        before = torch.cuda.get_rng_state()
        fullpipe.Pipeline(model.config, **OPTIONS)
        fullpipe.Pipeline(model, lora_rank=4, **OPTIONS).train_step(make_batch(3))
        return torch.cuda.initial_seed(), torch.cuda.get_rng_state().equal(before)

    assert NullGpus().run(run) == [(1234, True)]


def start_own_group(**options):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", **options)


@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "device_id"])
def test_links_in_the_callers_own_group_print_no_warning(capfd, eager):
    def run():
        os.environ.pop(LAUNCH_ORDER)
        start_own_group(**{"device_id": int(os.environ["LOCAL_RANK"])} if eager else {})
        if eager:
            os.environ[LAUNCH_ORDER] = "1"
        fullpipe.Pipeline(small(), pp=3, **OPTIONS).train_step(make_batch(3))
        return os.environ[LAUNCH_ORDER]

    assert NullGpus(ranks=3, time_limit=30).run(run) == ["1"] * 3
    printed = capfd.readouterr().err
    assert "P2P" not in printed
    assert LAUNCH_ORDER not in printed


def test_an_nccl_that_has_run_without_the_launch_order_is_refused():
    def run():
        os.environ.pop(LAUNCH_ORDER)
        start_own_group()
        dist.all_reduce(torch.zeros(1, device="cuda"))
        with pytest.raises(fullpipe.FullpipeError, match="import fullpipe before"):
            fullpipe.Pipeline(small(), pp=2, **OPTIONS)

    NullGpus(ranks=2).run(run)
