"""What is settled before any weight is read."""

import warnings
from unittest.mock import patch

import pytest

import fullpipe
from fullpipe import building
from fullpipe.config import ParallelConfig
from fullpipe.distributed.mesh import Mesh
from fullpipe.options import PipelineOptions
from tests.oracle import tiny


def longest_rows():
    options = {"model": tiny(blocks=2).config, "pp": 2, "schedule": "1f1b", "microbatches": 2}
    mesh = Mesh(ParallelConfig(pp=2))

    def longest(wanted, room):
        with patch.object(building, "memory_per_rank", lambda _: room * (1 + mesh.rank)):
            return building.longest_row_that_fits(PipelineOptions(**options, microbatch_shape=(2, wanted)), mesh)

    def overflows(length, room):
        with patch.object(building, "memory_per_rank", lambda _: room), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fullpipe.Pipeline(**options, microbatch_shape=(2, length))
        return any("will need about" in str(warning.message) for warning in caught)

    assert (longest(1000, 1 << 30), longest(200, 1000)) == (1000, None)
    found = longest(2000, 4 << 20)
    return found, overflows(found, 4 << 20), overflows(found * 5 // 4, 4 << 20)


@pytest.mark.sweep
def test_the_longest_row_is_the_last_that_draws_no_warning_on_the_rank_with_least_memory(ranks):
    (found, at_found, beyond), (others, _, _) = ranks(2).run(longest_rows)
    assert 128 <= found == others < 2000
    assert (at_found, beyond) == (False, True)
