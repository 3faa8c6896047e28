"""Merging a LoRA adapter into its base, from one folder to another, beside peft."""

import hashlib
from collections.abc import Iterator
from functools import partial

from safetensors.numpy import load_file

from benchmarks.features.contest import Contest, Row, Run, require_equal
from benchmarks.features.inputs import Inputs
from benchmarks.features.processes import Command, command_clock, run_command

_MODELS = {"tiny": "1M", "small": "38M", "large": "135M"}


def contests(inputs: Inputs, size: str) -> Iterator[Contest]:
    clock, name = command_clock(size), _MODELS[size]
    entrant = partial(_merge, inputs, name, clock)
    rows = [Row("merging", "command", clock, partial(entrant, "fullpipe", "export", "--merge"))]
    peers = {"peft": partial(entrant, "benchmarks.features.scripts.peft_merge")}
    yield Contest(size, f"{name}, rank 16", rows, peers, partial(require_equal, "tensors"))


def _merge(inputs: Inputs, name: str, clock: str, module: str, *words: str) -> Run:
    with inputs.scratch() as out:
        seconds, _ = run_command(Command(module, [*words, inputs.adapter(name), "--out", out]), clock)
        tensors = (item for file in out.glob("*.safetensors") for item in load_file(file).items())
        return Run({clock: seconds}, {key: hashlib.sha256(tensor).hexdigest() for key, tensor in tensors})
