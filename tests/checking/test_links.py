"""The links that `fullpipe check` tries on a GPU machine, here between CPU ranks, and its lines about them."""

from unittest.mock import patch

import pytest
import torch.distributed as dist

from fullpipe.checking import machine_report
from fullpipe.checking.links import LinkResult, try_links
from fullpipe.config import ParallelConfig
from fullpipe.distributed.mesh import Mesh

DENSE = ("all-reduce", "all-gather", "reduce-scatter")


def tried(sizes, links, corrupted=None):
    """`corrupted` names a function of torch.distributed to which rank 1 hands other values than it means to."""
    mesh, real = Mesh(ParallelConfig(**sizes)), getattr(dist, corrupted or "isend")

    def corrupting(tensor, *args, **kwargs):
        return real(tensor.mul_(2) if corrupted and mesh.rank == 1 else tensor, *args, **kwargs)

    with patch.object(dist, corrupted or "isend", corrupting):
        return {result[:3] for result in try_links(mesh, links, size=12_004)}


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("sizes", "links", "expected"),
    [
        (
            {"pp": 2, "tp": 2},
            [(0, 1)],
            {("pp send", (0, 2)), ("pp send", (1, 3))} | {(f"tp {o}", r) for o in DENSE for r in ((0, 1), (2, 3))},
        ),
        ({"pp": 4}, [(0, 1), (0, 3), (2, 3)], {("pp send", ranks) for ranks in ((0, 1), (0, 3), (2, 3))}),
        (
            {"dp": 4, "ep": 2},
            [],
            {("ep all-to-all", (0, 1)), ("ep all-to-all", (2, 3))} | {(f"dp {o}", (0, 1, 2, 3)) for o in DENSE},
        ),
    ],
)
def test_each_link_and_group_of_the_layout_is_tried(ranks, sizes, links, expected):
    assert ranks(4).run(tried, sizes, links) == [{(*link, True) for link in expected}] * 4


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("sizes", "links", "function", "operation"),
    [({"pp": 2}, [(0, 1)], "isend", "pp send"), ({"tp": 2}, [], "all_reduce", "tp all-reduce")],
)
def test_every_rank_learns_of_a_link_that_changes_values(ranks, sizes, links, function, operation):
    for results in ranks(2).run(tried, sizes, links, function):
        assert [result for result in results if not result[2]] == [(operation, (0, 1), False)]


def test_an_operation_gets_one_line_with_its_faulty_or_slowest_link():
    results = [
        LinkResult("pp send", (0, 2), True, 0.001),
        LinkResult("pp send", (1, 3), True, 0.0125),
        LinkResult("tp all-reduce", (0, 1), True, 0.5),
        *[LinkResult("tp all-reduce", (2, 3), False, 0.001)] * 2,
    ]
    assert list(machine_report.link_lines(results, 32 << 20, "NCCL")) == [
        "link      ok pp send of 33.6 MB over NCCL: 12.5 ms at most, between ranks 1, 3",
        "link      CORRUPT tp all-reduce of 33.6 MB over NCCL: wrong values between ranks 2-3; try NCCL_P2P_DISABLE=1",
    ]
