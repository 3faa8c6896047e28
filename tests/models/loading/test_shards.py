"""Reading one tensor of a safetensors file."""

import pytest
import torch
from safetensors.torch import save_file

from fullpipe.errors import FullpipeError
from fullpipe.models.loading import shards


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(shards, "_MIN_BYTES_PER_THREAD", 8)
    monkeypatch.setattr(shards, "_CHUNK_ELEMENTS", 11)


@pytest.mark.parametrize("window", [None, (0, 2, 3), (1, 1, 5), (1, 3, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_threads_read_the_window(tmp_path, three_threads, window, dtype):
    whole = torch.arange(70.0).view(5, 7, 2)
    save_file({"weight": whole}, tmp_path / "file")
    read = shards.read_header(tmp_path / "file")["weight"].read(dtype, window)
    assert torch.equal(read, (whole.narrow(*window) if window else whole).to(dtype))


def test_a_threads_failure_is_raised(tmp_path, three_threads):
    save_file({"weight": torch.ones(70)}, path := tmp_path / "file")
    stored = shards.read_header(path)["weight"]
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(FullpipeError, match="truncated"):
        stored.read(torch.float32)
