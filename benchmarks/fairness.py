"""Time one client's first token on `fullpipe serve`, while another sends the heaviest requests that are allowed.

Both clients have the same address and differ only in `user`, which the server learns last. With --crowd, the server
runs under a limit on its address space instead, and is sent many requests at once.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.timing import positive, print_table, verdict

BODY_BYTES = (4 << 20) - 1000
MOST_MESSAGES, MOST_DETOKENIZED = 1 << 14, 1 << 18
WARM_SECONDS = 3
PROBE_TOKENS = 3


class Reply(NamedTuple):
    status: int
    first: float  # seconds until the first byte of its body
    last: float
    body: bytes

    @property
    def gap(self) -> float:
        """The mean time between a probe's tokens."""
        return (self.last - self.first) / (PROBE_TOKENS - 1)


class Server:
    def __init__(self, process: subprocess.Popen) -> None:
        self.process, self.port = process, int(re.search(r":(\d+)/v1", process.stdout.readline())[1])

    async def call(self, path: str, body: bytes = b"", keep: bool = False) -> Reply:
        """The reply's body is dropped as it comes, unless it is to be kept."""
        start = time.perf_counter()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with ExitStack() as leaving:
            leaving.callback(writer.transport.abort)
            head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
            writer.writelines([head.encode(), b"Connection: close\r\n\r\n", body])
            status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
            reply = await reader.read(1)
            seconds = time.perf_counter() - start
            while part := await reader.read(1 << 20):
                reply += part * keep
        return Reply(status, seconds, time.perf_counter() - start, reply)

    async def metric(self, name: str) -> float:
        return float(
            re.search(rf"^fullpipe:{name} (\S+)$", (await self.call("/metrics", keep=True)).body.decode(), re.M)[1]
        )

    async def settle(self) -> None:
        while await self.metric("num_requests_running") or await self.metric("num_requests_waiting"):
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)

    def resident_bytes(self) -> int:
        family = psutil.Process(self.process.pid).children(recursive=True)
        return sum(process.memory_info().rss for process in family)


@contextmanager
def serving(args: argparse.Namespace) -> Iterator[Server]:
    def cap() -> None:
        if args.crowd:
            resource.setrlimit(resource.RLIMIT_AS, (int(args.cap_gb * 1e9),) * 2)

    command = [sys.executable, "-m", "fullpipe", "serve", "--model", args.model, "--pp", str(args.pp), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=cap) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


def encoded(**fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def token_ids(draw: random.Random, count: int) -> list[int]:
    return [draw.randrange(100, 1000) for _ in range(count)]


def heavy_loads(longest: int) -> dict[str, list[tuple[str, bytes]]]:
    """For each kind, the route and body that each of the heavy client's connections sends again and again."""
    draw = random.Random(0)

    def completion(**fields: object) -> tuple[str, bytes]:
        return "/v1/completions", encoded(user="heavy", **fields)

    def enum(count: int, n: int) -> tuple[str, bytes]:
        words = {"enum": [f"{draw.getrandbits(48):012x}" for _ in range(count)]}
        form = {"type": "json_schema", "json_schema": {"name": "word", "schema": words}}
        return completion(prompt="A word:", n=n, max_tokens=32, response_format=form)

    endless = {"max_tokens": 1000, "ignore_eos": True, "stream": True, "top_p": 0.9}
    turns = [{"role": "user", "content": "a " * 112}] * MOST_MESSAGES
    loads = {
        "n=128": [completion(prompt=token_ids(draw, 30), n=128, logprobs=16, **endless) for _ in range(2)],
        "enums": [enum(20_000, 128), enum(20_000, 120), *[enum(BODY_BYTES // 15, 1)] * 4],
        "long prompts": [completion(prompt=token_ids(draw, longest - 8), max_tokens=8) for _ in range(16)],
        "scored prompts": [
            completion(prompt=token_ids(draw, length), max_tokens=0, echo=True, logprobs=20)
            for length in [250] * 8 + [longest] * 8
        ],
        "full queue": [completion(prompt=token_ids(draw, 8), **endless) for _ in range(300)],
        "large bodies": [
            completion(prompt=[token_ids(draw, 4000) for _ in range(256)], max_tokens=1),
            completion(prompt=[1] * (BODY_BYTES // 2)),
            completion(prompt="a " * (BODY_BYTES // 2)),
            ("/v1/chat/completions", encoded(user="heavy", messages=turns)),
            ("/detokenize", encoded(tokens=token_ids(draw, MOST_DETOKENIZED))),
        ]
        * 4,
    }
    return loads | {"all together": [request for load in loads.values() for request in load]}


async def probe(server: Server, count: int, draw: random.Random) -> list[Reply]:
    """Send short prompts one by one, after random pauses. Each token is the same word, so none is held back."""
    results = []
    for _ in range(count):
        await asyncio.sleep(draw.uniform(0.1, 0.6))
        options = {"max_tokens": PROBE_TOKENS, "logit_bias": {"1000": 100}, "stream": True}
        results.append(
            await server.call("/v1/completions", encoded(user="light", prompt=token_ids(draw, 24), **options))
        )
    return results


async def under_load(server: Server, load: list[tuple[str, bytes]], probes: int, draw: random.Random) -> tuple:
    """The probes' results, and the longest step that was seen meanwhile."""
    steps = [0.0]

    async def repeat(path: str, body: bytes) -> None:
        while True:
            if (await server.call(path, body)).status == 429:
                await asyncio.sleep(1)  # as Retry-After asks

    async def watch_steps() -> None:
        while True:
            steps.append(await server.metric("last_step_seconds"))
            await asyncio.sleep(0.03)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(repeat(*request)) for request in load]
        await asyncio.sleep(WARM_SECONDS)
        tasks.append(group.create_task(watch_steps()))
        results = await probe(server, probes, draw)
        await asyncio.sleep(0.1)
        for task in tasks:
            task.cancel()
    await server.settle()
    return results, max(steps)


async def contend(server: Server, args: argparse.Namespace) -> None:
    longest = json.loads((await server.call("/v1/models", keep=True)).body)["data"][0]["max_model_len"]
    loads, draw, rows = heavy_loads(longest), random.Random(1), []
    quiet = await probe(server, args.probes, draw)
    alone = median(reply.first for reply in quiet)
    print(f"Alone: {alone:.2f} s to the first token, then {median(reply.gap for reply in quiet):.2f} s a token.")
    for name in args.only or loads:
        replies, step = await under_load(server, loads[name], args.probes, draw)
        firsts, refused = [reply.first for reply in replies], sum(reply.status != 200 for reply in replies)
        times = median(firsts), max(firsts), step, 2 * alone + step, median(reply.gap for reply in replies)
        met = max(firsts) <= 2 * alone + step and not refused
        rows.append((name, *(f"{seconds:.2f}" for seconds in times), refused, verdict(met)))
    columns = "First token, median", "Worst", "Longest step", "2 × alone + step", "Between tokens"
    print_table(("The other client's load", *columns, "Refused", "Goal"), rows)


async def crowd(server: Server, args: argparse.Namespace) -> None:
    draw, before = random.Random(0), server.resident_bytes()
    bodies = [encoded(user=str(at % 10), prompt=token_ids(draw, 100), max_tokens=8) for at in range(args.crowd)]
    replies = await asyncio.gather(*(server.call("/v1/completions", body) for body in bodies))
    print(f"Statuses: {dict(Counter(reply.status for reply in replies))}")
    print(f"The next request's status: {(await probe(server, 1, draw))[0].status}")
    print(f"Resident memory of all processes: {before / 1e9:.2f} GB before, {server.resident_bytes() / 1e9:.2f} after")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fairness", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pp", type=positive, default=2)
    parser.add_argument("--probes", type=positive, default=10, help="requests of the light client under each load")
    parser.add_argument("--only", nargs="+", metavar="LOAD", help="names from the table's first column")
    parser.add_argument("--crowd", type=positive, metavar="REQUESTS")
    parser.add_argument("--cap-gb", type=float, default=4.0, help="each process's address space, with --crowd")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with serving(args) as server:
        asyncio.run((crowd if args.crowd else contend)(server, args))


if __name__ == "__main__":
    main()
