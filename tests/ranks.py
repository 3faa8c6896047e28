"""Real Gloo ranks that are started once and reused."""

import gc
import mmap
import multiprocessing
import os
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

# Ranks are forked from a server that has imported the heavy modules, so that starting one is quick.
CONTEXT = multiprocessing.get_context("forkserver")
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gpt2", "mixtral", "qwen3_moe")
CONTEXT.set_forkserver_preload(
    [
        *("fullpipe.pipeline", "fullpipe.cli", "fullpipe.training.trainer", "tests.oracle"),
        *(f"transformers.models.{name}.modeling_{name}" for name in MODEL_TYPES),
        *("peft", "functorch.compile", "networkx", "pytest", "hypothesis.strategies"),
    ]
)


def serve(rank, size, store, pipe):
    import torch
    import torch.distributed as dist
    import transformers

    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    gc.freeze()  # what the server imported is no garbage
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=240), size, rank)
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((True, function(*args, **kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


def anonymous_bytes(pid):
    with suppress(OSError):
        _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    return 0


class Ranks:
    def __init__(self, size):
        self.size = size
        self.processes = []

    def start(self):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes = []
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            arguments = (rank, self.size, Path(self.folder.name, "store"), theirs)
            self.processes.append(CONTEXT.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)
        self.shared = anonymous_bytes(self.processes[-1].pid)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes = []

    def memory(self):
        """The bytes that they have taken since they were forked."""
        return sum(max(0, anonymous_bytes(process.pid) - self.shared) for process in self.processes)

    def run(self, function, *args, time_limit=200, **kwargs):
        """Each rank's result of a module-level function. After a failure the ranks are started anew."""
        if not self.processes:
            self.start()
        try:
            for pipe in self.pipes:
                pipe.send((function, args, kwargs))
            return self.collect(time.monotonic() + time_limit)
        except BaseException:
            self.stop()
            raise

    def collect(self, deadline):
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[self.pipes.index(pipe) for pipe in waiting]} ran out of time"
            for pipe in ready:
                succeeded, results[pipe] = pipe.recv()
                assert succeeded, f"rank {self.pipes.index(pipe)} failed:\n{results[pipe]}"
        return [results[pipe] for pipe in self.pipes]
