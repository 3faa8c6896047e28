"""Runs an entrant on the two cores, in fresh processes.

Importing takes longer than most of the work. So this process imports everything and computes nothing, and the entrants
are forked from it. Only a whole command starts a new Python.
"""

import compileall
import gc
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import IO, Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

import fullpipe
from benchmarks.features.contest import AFTER_IMPORTS, COMMAND, WORK, Run
from fullpipe.launch.watchdog import die_with_parent

T = TypeVar("T")

CORES = 2
HOST = "127.0.0.1"
_FORK = multiprocessing.get_context("fork")
_TORCHRUN = ("-m", "torch.distributed.run", "--standalone", f"--local-addr={HOST}")
# What the entrants import only when they run.
_LAZY_IMPORTS = (
    *("fullpipe.cli", "fullpipe.training.job", "fullpipe.training.trainer", "fullpipe.training.data.preview"),
    *("fullpipe.checkpoint.pretrained.export", "fullpipe.serving.launch", "fullpipe.serving.offline"),
    *(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "kto", "reward")),
    *("transformers.models.llama.modeling_llama", "transformers.models.gpt2.tokenization_gpt2"),
    *("bitsandbytes", "peft.tuners.lora.bnb", "datasets.io.json"),
)


class Command(NamedTuple):
    """`python -m module arguments` on some ranks."""

    module: str
    arguments: Sequence[object]
    ranks: int = 1

    @property
    def starts_own_ranks(self) -> bool:
        return self.module == "fullpipe"

    def main(self) -> None:
        """Runs the module as this process's main program."""
        sys.argv = [self.module, *map(str, self.arguments)]
        if self.starts_own_ranks and self.ranks == 1:  # or it would start a new Python
            os.environ.update(_rank_variables(0, 1, free_port()))
        try:
            runpy.run_module(self.module, run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise


def command_clock(size: str) -> str:
    """A small input shows a command's start-up, so the others need not pay for the imports again."""
    return COMMAND if size == "small" else AFTER_IMPORTS


def run_command(command: Command, clock: str) -> tuple[float, str]:
    """Returns the seconds that the command takes by this clock, and all that it prints."""
    with _captured_output() as output:
        if clock == COMMAND:
            seconds = _run_new_python(command, output)
        else:
            _import_everything()
            start = time.perf_counter()
            with _forked_ranks(command.main, command.ranks, output) as links:
                _results(links)
                seconds = time.perf_counter() - start
        output.seek(0)
        return seconds, output.read()


def forked(function: Callable[[], T], ranks: int = 1) -> T:
    """Returns rank 0's result of `function`. The ranks share the cores, and get torchrun's variables."""
    with _captured_output() as output, _forked_ranks(function, ranks, output) as links:
        return _results(links)[0]


@contextmanager
def in_background(command: Command) -> Iterator[Callable[[], bool]]:
    """Runs the command until the context ends. Yields a function that tells whether it is still running."""
    with _captured_output() as output, _forked_ranks(command.main, command.ranks, output) as links:
        yield lambda: not wait(links, 0)


def timed(work: Callable[[], Any]) -> Run:
    """Times `work` from when all ranks are ready until all are done."""
    _barrier()
    start = time.perf_counter()
    result = work()
    _barrier()
    return Run({WORK: time.perf_counter() - start}, result)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))[:CORES]


def _import_everything() -> None:
    for name in _LAZY_IMPORTS:
        import_module(name)
    gc.freeze()  # or a child's first collection would copy all that it inherits


@contextmanager
def _captured_output() -> Iterator[IO[str]]:
    """Yields a file for the entrant's output, whose end is shown if it fails."""
    with tempfile.TemporaryFile("a+") as output:
        try:
            yield output
        except Exception:
            output.seek(0)
            print(output.read()[-5000:], file=sys.stderr)
            raise


def _run_new_python(command: Command, output: IO[str]) -> float:
    needs_torchrun = command.ranks > 1 and not command.starts_own_ranks
    launcher = (*_TORCHRUN, f"--nproc-per-node={command.ranks}") if needs_torchrun else ()
    words = [sys.executable, *launcher, "-m", command.module, *map(str, command.arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": str(CORES // command.ranks)}
    compileall.compile_dir(fullpipe.__path__[0], quiet=2)  # as pip did for the peers
    os.sched_setaffinity(0, _cores())
    start = time.perf_counter()
    subprocess.run(words, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, check=True)
    return time.perf_counter() - start


@contextmanager
def _forked_ranks(function: Callable[[], Any], ranks: int, output: IO[str]) -> Iterator[list[Connection]]:
    """Yields the connections on which the ranks send their results, and kills the ranks when the context ends."""
    _import_everything()
    port, links, processes = free_port(), [], []
    try:
        for rank in range(ranks):
            link, far_end = _FORK.Pipe(duplex=False)
            links.append(link)
            process = _FORK.Process(target=_run_rank, args=(function, rank, ranks, port, output, far_end))
            process.start()
            processes.append(process)
            far_end.close()
        yield links
    finally:
        for process in processes:
            process.kill()
            process.join()


def _run_rank(function: Callable[[], Any], rank: int, ranks: int, port: int, output: IO[str], link: Connection) -> None:
    die_with_parent()
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    os.sched_setaffinity(0, _cores())
    torch.set_num_threads(CORES // ranks)
    os.environ.update(OMP_NUM_THREADS=str(CORES // ranks), GLOO_SOCKET_IFNAME="lo")
    if ranks > 1:
        os.environ.update(_rank_variables(rank, ranks, port))
    try:
        outcome = function(), None
    except BaseException:
        outcome = None, traceback.format_exc()
    sys.stdout.flush()
    link.send(outcome)
    time.sleep(3600)  # until it is killed, since a peer may still be talking to it


def _rank_variables(rank: int, ranks: int, port: int) -> dict[str, str]:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": port}
    return {name: str(value) for name, value in place.items()} | {"MASTER_ADDR": HOST}


def _results(links: list[Connection]) -> list[Any]:
    results = {}
    while waiting := [link for link in links if link not in results]:
        for link in wait(waiting):
            results[link], failure = link.recv()
            if failure:
                raise RuntimeError(f"rank {links.index(link)} failed:\n{failure}")
    return [results[link] for link in links]
