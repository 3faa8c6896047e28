"""Concurrent chat completions from a server that is warm, beside `transformers serve`."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.features.contest import WORK, Contest, Row, Run, require_equal
from benchmarks.features.generation import LOADS, Load
from benchmarks.features.inputs import Inputs
from benchmarks.features.processes import HOST, Command, free_port, in_background, timed
from benchmarks.features.scripts.transformers_generate import BATCH_TOKENS, PAGE_SIZE, PAGES

_CONTINUOUS = (
    f"--continuous-batching --cb-block-size {PAGE_SIZE} --cb-num-blocks {PAGES} --cb-max-batch-tokens {BATCH_TOKENS}"
)


def contests(inputs: Inputs, size: str) -> Iterator[Contest]:
    load = LOADS[size]
    entrant = partial(_time_requests, inputs, load)
    ours = Command("fullpipe", ["serve", "--pp", load.ranks, "--model"], load.ranks)
    theirs = ["serve", "--device", "cpu", "--dtype", "float32"]
    peers = {
        "transformers serve": partial(entrant, Command("transformers.cli.transformers", theirs)),
        "transformers serve, continuous batching": partial(
            entrant, Command("transformers.cli.transformers", [*theirs, *_CONTINUOUS.split()])
        ),
    }
    rows = [Row("generating", "server", WORK, partial(entrant, ours))]
    yield Contest(size, load.description, rows, peers, partial(require_equal, "texts"), list(peers)[load.count > 1 :])


def _time_requests(inputs: Inputs, load: Load, server: Command) -> Run:
    """Times the load on a server whose command lacks only the model and the address."""
    model, port = inputs.model(load.model), free_port()
    ask = partial(_complete, port, model)
    with in_background(server._replace(arguments=[*server.arguments, model, "--host", HOST, "--port", port])) as runs:
        while True:
            with suppress(ConnectionRefusedError):
                ask(2, [{"role": "system", "content": "Hello."}])
                break
            if not runs():
                raise RuntimeError(f"{server.module} ended before it answered")
            time.sleep(0.1)
        with ThreadPoolExecutor(load.count) as clients:
            return timed(lambda: list(clients.map(partial(ask, load.new_tokens), load.chats())))


def _complete(port: int, model: Path, new_tokens: int, chat: list[dict]) -> tuple[str, int]:
    """Returns the greedy answer's text, and its number of tokens."""
    body = {"model": str(model), "messages": chat, "max_tokens": new_tokens, "temperature": 0}
    with closing(HTTPConnection(HOST, port, timeout=600)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
    if "choices" not in reply:
        raise RuntimeError(f"the server answered {reply}")
    return reply["choices"][0]["message"]["content"].strip(), reply["usage"]["completion_tokens"]
