"""The CSV format, against spreadsheets and against torch itself, whose CSV functions are private."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime

from fullpipe import FullpipeError
from fullpipe.schedule import families as schedules
from fullpipe.schedule.families import csv
from fullpipe.schedule.families.custom import resolve_schedule
from tests.oracle import assert_matches, make_batch, tiny

CLEAN = "0F0,0F1,0I0,0W0,0I1,0W1\n1F0,1B0,1F1,1B1\n"


def read(tmp_path, content):
    (tmp_path / "s.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve_schedule(tmp_path / "s.csv", None, None)


@pytest.mark.parametrize("name", schedules.NAMES)
def test_round_trip(tmp_path, name):
    schedule = schedules.build(name, 3, 5)
    again = read(tmp_path, csv.dumps(schedule))
    assert (again.placement, again.orders) == (schedule.placement, schedule.orders)


def test_i_is_our_b_and_b_is_our_bw(tmp_path):
    assert [[op.kind for op in order[:4]] for order in read(tmp_path, CLEAN).orders] == [
        ["F", "F", "B", "W"],
        ["F", "BW", "F", "BW"],
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        ",,,\n" + CLEAN.replace(",", ",, ").lower() + "\n,,\n",
        '"0F0";"(0F1;0I0)OVERLAP_F_B";0W0;0I1;0W1\n"";1F0;1B0;1F1;1B1',
    ],
)
def test_as_spreadsheets_save_it(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("1B0", "1B0x"), "line 2: '1B0X' is no op"),
        (CLEAN.replace("0F1", "0SEND_F0"), "compute_only"),
        (CLEAN.replace(",0W1", ""), r"s.csv: rank 0 is missing W\(stage 0, micro-batch 1\)"),
        (",,\n", "no rank runs stage 0"),
    ],
)
def test_faults(tmp_path, content, cause):
    with pytest.raises(FullpipeError, match=cause):
        read(tmp_path, content)


def torch_stages(placement):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 4) for _ in placement]
    own = [index for index, rank in enumerate(placement) if rank == dist.get_rank()]
    stages = [pipelining.PipelineStage(layers[index], index, len(placement), torch.device("cpu")) for index in own]
    return layers, own, stages


def train_with_torchs_file(folder, peer, placement):
    path = folder / f"{dist.get_rank()}" / "torch.csv"
    path.parent.mkdir()
    getattr(pipelining, peer)(torch_stages(placement)[2], 4)._dump_csv(path, format="compute_only")
    pipe, _ = assert_matches(tiny(), [make_batch(), make_batch(rows=2)], schedule=str(path))
    assert (pipe.schedule.placement, pipe.schedule.microbatches) == (placement, 4)


@pytest.mark.parametrize(
    ("peer", "placement"),
    [
        ("ScheduleInterleaved1F1B", (0, 1, 0, 1)),
        ("ScheduleInterleavedZeroBubble", (0, 1, 0, 1)),
        ("ScheduleZBVZeroBubble", (0, 1, 1, 0)),
        ("ScheduleDualPipeV", (0, 1, 1, 0)),
    ],
)
def test_we_train_with_what_torch_writes(ranks, tmp_path, peer, placement):
    ranks(2).run(train_with_torchs_file, tmp_path, peer, placement)


def torch_trains(path, placement):
    layers, own, stages = torch_stages(placement)
    reference = copy.deepcopy(nn.Sequential(*layers))
    inputs, targets = torch.randn(8, 4), torch.randn(8, 4)
    runtime = _PipelineScheduleRuntime(stages, 4, loss_fn=nn.functional.mse_loss)
    runtime._load_csv(path, format="compute_only")
    runtime.step(*[inputs] * (0 in own), target=targets if len(placement) - 1 in own else None)
    nn.functional.mse_loss(reference(inputs), targets).backward()
    for index in own:
        torch.testing.assert_close(layers[index].weight.grad, reference[index].weight.grad)


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zb1p", "zbv", "v-half", "dualpipev"])
def test_torch_trains_with_what_we_write(ranks, tmp_path, name):
    schedule = schedules.build(name, 2, 4)
    if torch.__version__ < "2.13" and schedule.placement[0] == schedule.placement[-1]:
        pytest.skip("in a V, this torch's own runtime has a rank send to itself, which Gloo refuses")
    (tmp_path / "ours.csv").write_text(csv.dumps(schedule))
    ranks(2).run(torch_trains, tmp_path / "ours.csv", schedule.placement, time_limit=60)
