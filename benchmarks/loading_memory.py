"""Each rank's peak memory while it loads a sharded model of 1.1B parameters, against its own share. Linux only."""

import re
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig

from fullpipe.checkpoint.pretrained.model import save_pretrained
from fullpipe.config import ParallelConfig
from fullpipe.distributed.mesh import Mesh
from fullpipe.launch.launcher import launch
from fullpipe.models.loading.source import build_meta_model
from fullpipe.pipeline import Pipeline

RANKS = 4
LIMIT = 1.3
MIB = 1 << 20


def write_model(folder: str, blocks: int = 22) -> None:
    """TinyLlama's shape, stored in bf16 as published models are. The values do not matter."""
    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=blocks,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    model = build_meta_model(config)
    tensors = {name: torch.full(like.shape, 0.01, dtype=torch.bfloat16) for name, like in model.state_dict().items()}
    save_pretrained(folder, model, tensors, None, max_shard_bytes=500 * MIB)
    print(f"{model.num_parameters() / 1e9:.2f}B parameters in {len(list(Path(folder).glob('*.safetensors')))} shards")


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def measure(folder: str) -> None:
    mesh = Mesh(ParallelConfig(pp=RANKS))
    dist.barrier()
    idle = resident_bytes("VmRSS")
    pipe = Pipeline(folder, pp=RANKS, schedule="1f1b")
    peak = resident_bytes("VmHWM") - idle
    results = mesh.all_gather_object((sum(weight.nbytes for weight in pipe.parameters()), peak))
    if mesh.rank == 0:
        for rank, (share, peak) in enumerate(results):
            print(
                f"rank {rank}: share {share / MIB:.0f} MiB, peak above idle {peak / MIB:.0f} MiB, {peak / share:.2f}x"
            )
    if any(peak > LIMIT * share for share, peak in results):
        raise RuntimeError(f"a rank's peak is above {LIMIT} times its share")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder)
        launch(partial(measure, folder), RANKS)


if __name__ == "__main__":
    from benchmarks import loading_memory  # the ranks find `measure` by its module's name

    loading_memory.main()
