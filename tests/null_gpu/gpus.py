"""Runs a function on ranks that have null GPUs."""

import gc
import importlib
import multiprocessing
import os
import socket
import sys
import time
import traceback
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

from tests.null_gpu import patches

HOST = "127.0.0.1"
# Every rank would import these, which takes longer than most tests.
PRELOADED = (
    *("fullpipe.pipeline", "transformers.models.llama.modeling_llama"),
    *("torch._inductor.compile_fx", "torch._inductor.lowering", "torch._inductor.codegen.triton", "triton"),
)


@dataclass(frozen=True)
class NullGpus:
    """A machine with eight null cards, and the ranks that run on it."""

    card: str = "h100"  # a key of CARDS in native/
    ranks: int = 1
    # With values, each op is repeated on the CPU and nothing is compiled. Without, kernels are compiled and launched,
    # device memory holds no meaningful numbers, and the guards' comparisons are taken as passed.
    values: bool = False
    child_trials: bool = False  # whether a guard's trial gets a process of its own, as it does for a user
    devices: int = 8
    driver: int | None = None  # the newest CUDA that the driver supports, as in 12080
    context_mib: int = 0  # of each card's memory, taken before torch's allocator gets any
    time_limit: float = 280  # seconds

    def environment(self):
        """Returns the variables that put a command on these cards."""
        mode = "values" if self.values else "null"
        return {
            "NULL_GPU_CARD": self.card,
            "NULL_GPU_VALUES": str(int(self.values)),
            "NULL_GPU_CHILD_TRIALS": str(int(self.child_trials)),
            "NULL_GPU_COUNT": str(self.devices),
            "NULL_GPU_CONTEXT_MIB": str(self.context_mib),
            **({"NULL_GPU_DRIVER": str(self.driver)} if self.driver else {}),
            "TRITON_INTERPRET": str(int(self.values)),
            # A verdict that was taken as passed must reach neither the user's cache nor a test with values.
            "XDG_CACHE_HOME": str(Path(os.environ["NULL_GPU_FOLDER"], f"cache-{mode}")),
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def run(self, function, /, *args, **kwargs):
        """Returns each rank's result. The ranks are forked for this call, so what they patch ends with it.

        They start as torchrun's do: `Pipeline` picks each one's device and starts NCCL.
        """
        _preload()
        context, processes, pipes = multiprocessing.get_context("fork"), [], []
        try:
            with socket.create_server((HOST, 0)) as listener:
                for rank in range(self.ranks):
                    ours, theirs = context.Pipe(duplex=False)
                    arguments = (rank, listener, theirs, lambda: function(*args, **kwargs))
                    processes.append(context.Process(target=self._serve, args=arguments))
                    processes[-1].start()
                    theirs.close()
                    pipes.append(ours)
            return self._collect(processes, pipes)
        finally:
            for process in processes:
                process.kill()
                process.join()

    def _serve(self, rank, listener, pipe, call):
        import torch.distributed as dist

        gc.freeze()  # what the parent imported is no garbage
        port = listener.getsockname()[1]
        os.environ.update(self.environment(), MASTER_ADDR=HOST, MASTER_PORT=str(port))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(self.ranks), LOCAL_WORLD_SIZE=str(self.ranks))
        try:
            if rank == 0:  # the process group's store shares this server, whose port is taken already
                _store = dist.TCPStore(
                    HOST, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
                )
            patches.apply()
            result = (True, call())
            sys.stdout.flush()
            pipe.send(result)
        except BaseException:
            sys.stdout.flush()
            pipe.send((False, traceback.format_exc()))
        wait([multiprocessing.parent_process().sentinel])  # the other ranks may still need this one's store

    def _collect(self, processes, pipes):
        results, deadline = {}, time.monotonic() + self.time_limit
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} ran out of time"
            for pipe in ready:
                rank = pipes.index(pipe)
                try:
                    succeeded, results[pipe] = pipe.recv()
                except EOFError:
                    processes[rank].join()
                    raise AssertionError(f"rank {rank} died with exit code {processes[rank].exitcode}") from None
                assert succeeded, f"rank {rank} failed:\n{results[pipe]}"
        return [results[pipe] for pipe in pipes]


@cache
def _preload():
    assert "NULL_GPU_LIBRARY" in os.environ, "call null_gpu.install() first"
    for name in PRELOADED:
        importlib.import_module(name)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
