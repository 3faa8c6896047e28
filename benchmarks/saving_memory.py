"""What 4 bits and offload save, and how well the planner predicts each way of saving memory. Linux only."""

import argparse
import gc
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.loading_memory import MIB, RANKS, resident_bytes, write_model
from fullpipe.launch.launcher import launch
from fullpipe.models.library_output import quiet_libraries
from fullpipe.models.quantized.matrix import QuantizedMatrix
from fullpipe.pipeline import Pipeline
from fullpipe.planner.plan import Job
from fullpipe.profiling import estimate
from fullpipe.profiling.planning import make_plan
from tests.oracle import gather
from tests.planned import peak_bytes

LOADING, AFTERWARDS, ERROR = 0.45, 0.35, 0.03
_LINE = {"tp": 1, "pp": RANKS, "schedule": "1f1b", "recompute": False, "vocab_parallel": False}
_REPLICAS = {"tp": 1, "dp": RANKS, "fsdp": True, "schedule": "1f1b", "recompute": False}
CASES = {
    "none": ({}, _LINE),
    "quantize": ({"lora_rank": 16}, _LINE | {"quantize": "nf4"}),
    "quantize, recompute": ({"lora_rank": 16}, _LINE | {"quantize": "nf4", "recompute": True}),
    "offload": ({}, _LINE | {"offload": True}),
    "offload, zbv": ({}, _LINE | {"offload": True, "schedule": "zbv"}),
    "offload, slices": ({}, _LINE | {"offload": True, "slices": 2}),
    "offload_optimizer": ({}, _LINE | {"offload_optimizer": True}),
    **{name: ({"optimizer": name}, _LINE) for name in ("adamw-8bit", "adafactor", "muon")},
    "sequence_parallel": ({}, _LINE | {"tp": 2, "pp": 2, "sequence_parallel": True}),
    "sequence_parallel, zbv": ({}, _LINE | {"tp": 2, "pp": 2, "sequence_parallel": True, "schedule": "zbv"}),
    "fsdp": ({}, _REPLICAS),
    "fsdp, LoRA": ({"lora_rank": 16}, _REPLICAS),
    "reshard": ({}, _REPLICAS | {"reshard": True}),
    "reshard, zb1p": ({}, _REPLICAS | {"reshard": True, "schedule": "zb1p"}),
    "reshard, offload_optimizer": ({}, _REPLICAS | {"reshard": True, "offload_optimizer": True, "recompute": True}),
}


def load(folder: str, quantize: str | None) -> list[tuple[int, int]]:
    """The peak of each rank's resident memory above idle, and the size of its weights afterwards."""
    quiet_libraries()
    warm = AutoModelForCausalLM.from_config(small(blocks=RANKS))  # the libraries' own memory is no weight
    Pipeline(warm, RANKS, lora_rank=16, dtype=torch.bfloat16, quantize=quantize)
    QuantizedMatrix.quantize(torch.ones(64, 64), torch.device("cpu"))
    gc.collect()
    dist.barrier()
    idle = resident_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    pipe = Pipeline(
        folder, RANKS, schedule="1f1b", partition=[5, 6, 6, 5], lora_rank=16, dtype=torch.bfloat16, quantize=quantize
    )
    peak, weights = resident_bytes("VmHWM") - idle, {*pipe._weights.device_tensors(), *pipe.parameters()}
    found: list[tuple[int, int]] = gather((peak, sum(weight.nbytes for weight in weights)))
    return found


def small(blocks: int = 8, hidden: int = 32) -> LlamaConfig:
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 11 // 4, "num_hidden_layers": blocks}
    return LlamaConfig(vocab_size=2048, num_attention_heads=4, num_key_value_heads=2, **sizes)


def loading() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder)
        whole, rounded = (launch(partial(load, folder, quantize), RANKS) for quantize in (None, "nf4"))
    for rank, (before, after) in enumerate(zip(whole, rounded, strict=True)):
        parts = (f"{b / MIB:.0f} to {a / MIB:.0f} MiB ({a / b:.2f})" for b, a in zip(before, after, strict=True))
        print("rank {}: peak {}, weights {}".format(rank, *parts))
    blocks_only = list(zip(whole, rounded, strict=True))[1:-1]
    return all(a[0] <= LOADING * b[0] and a[1] <= AFTERWARDS * b[1] for b, a in blocks_only)


def predict(folder: str, names: list[str]) -> bool:
    quiet_libraries()
    good, cpu = True, estimate._CPU  # which activations travel follows from the device
    cluster = replace(cpu, memory=1 << 40, gpus_per_node=RANKS)
    for name in names:
        job, pins = CASES[name]
        count = 8 if pins.get("pp") else 2
        plan = make_plan(Job.of(folder, RANKS, 256, 8, microbatches=count, **job, **pins), cluster).plans[0]
        measured = gather(peak_bytes(plan))
        errors = [
            want / got - 1
            for want, got in zip(
                [p for p in plan.peak_memory for _ in range(RANKS // plan.config.parallel.pp)], measured, strict=True
            )
        ]
        good &= max(map(abs, errors)) <= ERROR
        if dist.get_rank() == 0:
            sizes, shares = " ".join(f"{s / MIB:5.1f}" for s in measured), " ".join(f"{e:+.1%}" for e in errors)
            print(f"{name:27} measured {sizes} MiB; predicted {shares}", flush=True)
    return good


def planner(names: list[str], large: bool) -> bool:
    """The large model takes up to 20 GB, and FSDP without resharding would take more."""
    with tempfile.TemporaryDirectory() as folder:
        if large:
            write_model(folder, blocks=16)
        else:
            AutoModelForCausalLM.from_config(small(16, 256)).save_pretrained(folder)
        names = names or [name for name in CASES if not (large and name == "fsdp")]
        return all(
            [launch(partial(predict, folder, [name]), RANKS) for name in names]
            if large
            else [launch(partial(predict, folder, names), RANKS)]
        )


if __name__ == "__main__":
    from benchmarks import saving_memory  # the ranks find a function by its module's name

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["loading", "planner"])
    parser.add_argument("cases", nargs="*", help=f"for the planner, some of: {'; '.join(CASES)}")
    parser.add_argument("--large", action="store_true", help="0.84B parameters, and not 13M")
    given = parser.parse_args()
    sys.exit(
        not (saving_memory.planner(given.cases, given.large) if given.part == "planner" else saving_memory.loading())
    )
