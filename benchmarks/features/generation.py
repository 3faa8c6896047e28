"""Greedy answers to chats, beside transformers' `generate` and its continuous batching."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

import fullpipe
from benchmarks.features.contest import WORK, Contest, Row, Run, require_equal
from benchmarks.features.inputs import Inputs, Prose
from benchmarks.features.processes import CORES, Command, command_clock, forked, run_command, timed

_METHODS = ("generate", "continuous batching")


class Load(NamedTuple):
    """Chats that each get `new_tokens`. One chat cannot fill a pipeline, so it runs on one rank with both cores."""

    model: str
    count: int
    words: int  # a question's median
    new_tokens: int

    @property
    def ranks(self) -> int:
        return min(self.count, CORES)

    @property
    def description(self) -> str:
        return f"{self.model}, {self.count} × {self.new_tokens} new tokens"

    def chats(self) -> list[list[dict]]:
        prose = Prose()
        return [[prose.message("user", self.words)] for _ in range(self.count)]

    def file(self, inputs: Inputs) -> Path:
        return inputs.rows(f"prompts-{self.count}-{self.words}", lambda: ({"messages": chat} for chat in self.chats()))


LOADS = {"tiny": Load("1M", 3, 4, 3), "small": Load("135M", 1, 15, 32), "large": Load("38M", 32, 60, 64)}


def contests(inputs: Inputs, size: str) -> Iterator[Contest]:
    load, clock = LOADS[size], command_clock(size)
    for row in (
        Row("generating", "Pipeline", WORK, partial(_pipeline, inputs, load)),
        Row("generating", "command", clock, partial(_command, inputs, load, clock)),
    ):
        peers = {f"transformers' {name}": partial(_transformers, inputs, load, row.clock, name) for name in _METHODS}
        fastest = list(peers)[load.count > 1]
        yield Contest(size, load.description, [row], peers, partial(require_equal, "tokens"), [fastest])


def _pipeline(inputs: Inputs, load: Load) -> Run:
    model = inputs.model(load.model)

    def work() -> Run:
        pipe = fullpipe.Pipeline(model, pp=load.ranks, dtype=torch.float32, inference=True)
        prompts = AutoTokenizer.from_pretrained(model).apply_chat_template(load.chats(), add_generation_prompt=True)
        pipe.generate([[1, 2, 3]], 2)
        return timed(partial(pipe.generate, prompts["input_ids"], load.new_tokens))

    return forked(work, load.ranks)


def _command(inputs: Inputs, load: Load, clock: str) -> Run:
    flags = ["--model", inputs.model(load.model), "--prompts", load.file(inputs), "--max-new-tokens", load.new_tokens]
    seconds, output = run_command(Command("fullpipe", ["generate", *flags, "--pp", load.ranks], load.ranks), clock)
    return Run({clock: seconds}, [row["tokens"] for row in _json_lines(output)])


def _transformers(inputs: Inputs, load: Load, clock: str, method: str) -> Run:
    arguments = [inputs.model(load.model), load.file(inputs), load.new_tokens, method, int(clock == WORK)]
    seconds, output = run_command(Command("benchmarks.features.scripts.transformers_generate", arguments), clock)
    (result,) = _json_lines(output)
    return Run({clock: result["seconds"] if clock == WORK else seconds}, result["tokens"])


def _json_lines(output: str) -> list[dict]:
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
