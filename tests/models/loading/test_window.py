import pytest
import torch
from safetensors.torch import save_file

from fullpipe.config import PipelineConfig
from fullpipe.models.loading import shards
from fullpipe.models.loading.files import ModelFiles
from fullpipe.models.meta_model import MetaModel
from tests.oracle import tiny


def windows_of(state):
    """Every dim in turn, each with a middle, a last and an empty slice."""
    for turn in range(3):
        windows = {}
        for index, (name, tensor) in enumerate(state.items()):
            dim = turn % tensor.ndim
            size = tensor.shape[dim]
            windows[name] = [(dim, size // 3, size // 2), (dim, size - 1, 1), (dim, size, 0)][(index + turn) % 3]
        yield windows


@pytest.mark.parametrize(
    ("model_type", "origin", "lora_rank"),
    [
        ("llama", "folder", None),
        ("llama", "folder", 2),
        ("llama", "config", None),
        ("llama", "object", 2),
        ("mixtral", "folder", None),
    ],
)
def test_a_window_is_the_whole_weights_slice_in_memory_of_its_own(tmp_path, model_type, origin, lora_rank):
    model = tiny(model_type, blocks=2, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    source = {"folder": tmp_path, "config": model.config, "object": model}[origin]
    meta_model = MetaModel(source, None, config=PipelineConfig.of(lora_rank=lora_rank))
    names = list(meta_model.state)
    whole = meta_model.read_weights(names)
    for windows in windows_of(whole):
        del windows[names[-1]]
        parts = meta_model.read_weights(names, windows)
        assert torch.equal(parts[names[-1]], whole[names[-1]])
        assert origin != "object" or parts[names[-1]] is whole[names[-1]]
        for name, window in windows.items():
            assert torch.equal(parts[name], whole[name].narrow(*window)), name
            assert parts[name].is_contiguous() and parts[name].untyped_storage().nbytes() == parts[name].nbytes


@pytest.mark.parametrize("window", [(0, 1, 2), (1, 2, 3), (2, 3, 7), (-1, 0, 11), (1, 6, 0)])
def test_only_a_windows_bytes_are_read(tmp_path, monkeypatch, window):
    tensor = torch.randn(4, 6, 11).bfloat16()
    save_file({"before": torch.ones(3), "weight": tensor}, tmp_path / "model.safetensors")
    counts = []

    class Counted(shards.FileIO):
        def readinto(self, memory):
            counts.append(super().readinto(memory))
            return counts[-1]

    monkeypatch.setattr(shards, "FileIO", Counted)
    monkeypatch.setattr(shards, "_CHUNK_ELEMENTS", 10)
    stored, expected = shards.SafetensorsCheckpoint(ModelFiles(tmp_path))["weight"], tensor.narrow(*window)
    assert torch.equal(stored.read(torch.float32, window), expected.float())
    assert sum(counts) == expected.nbytes
    assert stored.equals(expected.contiguous(), window)
