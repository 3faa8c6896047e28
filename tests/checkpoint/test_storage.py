"""Shards that were written under one sharding are read under another."""

import pytest
import torch

from fullpipe import FullpipeError
from fullpipe.checkpoint import storage
from fullpipe.checkpoint.storage import TensorShard

FULL = torch.arange(35.0).view(5, 7)


def write_rows(folder, start, stop):
    return storage.write(folder / f"{start}.safetensors", {"w": TensorShard(FULL[start:stop], (start, 0), (5, 7))})[1]


@pytest.mark.parametrize(("top", "bottom"), [(0, 5), (1, 3), (2, 4), (4, 5)])
def test_a_shard_is_read_from_the_chunks_that_overlap_it(tmp_path, top, bottom):
    tensors = storage.merge_indexes([write_rows(tmp_path, 0, 2), write_rows(tmp_path, 2, 5)])
    shard = TensorShard(torch.zeros(bottom - top, 3), (top, 4), (5, 7))
    storage.read(tmp_path, tensors, {"w": shard})
    assert torch.equal(shard.tensor, FULL[top:bottom, 4:])


@pytest.mark.parametrize("start", [1, 3])
def test_shards_that_overlap_or_leave_a_gap_are_refused(tmp_path, start):
    with pytest.raises(FullpipeError, match="shards of w do not add up"):
        storage.merge_indexes([write_rows(tmp_path, 0, 2), write_rows(tmp_path, start, 5)])
