"""Ranks that are forked from a process that has imported torch's CUDA build, since that import takes many seconds."""

import gc
import importlib
import multiprocessing
import os
import socket
import sys
import traceback
from functools import cache, partial

from tests.null_gpu import patches
from tests.ranks import Ranks

HOST = "127.0.0.1"
CONTEXT = multiprocessing.get_context("fork")
PRELOADED = (
    *("fullpipe.pipeline", "transformers.models.llama.modeling_llama"),
    *("torch._inductor.compile_fx", "torch._inductor.lowering", "torch._inductor.codegen.triton", "triton"),
)


class ForkedRanks(Ranks):
    """They start as torchrun's do: `Pipeline` picks each one's device and starts NCCL."""

    def __init__(self, gpus):
        super().__init__(gpus.ranks)
        self.gpus = gpus

    def start(self, first_call=None):
        """Forks the ranks. Each makes `first_call` at once, so that one need not be picklable."""
        _preload()
        self.pipes = []
        with socket.create_server((HOST, 0)) as listener:
            for rank in range(self.size):
                ours, theirs = CONTEXT.Pipe()
                self.pipes.append(ours)
                self.processes.append(CONTEXT.Process(target=self._serve, args=(rank, listener, theirs, first_call)))
                self.processes[-1].start()
                theirs.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []

    def collect(self, deadline):
        try:
            return super().collect(deadline)
        except EOFError:
            multiprocessing.connection.wait([process.sentinel for process in self.processes])
            raise AssertionError(f"a rank died; exit codes: {[each.exitcode for each in self.processes]}") from None

    def _serve(self, rank, listener, pipe, call):
        import torch.distributed as dist

        gc.freeze()  # what the parent imported is no garbage
        for parents_end in self.pipes:  # or this rank would not notice that the parent has died
            parents_end.close()
        port, size = listener.getsockname()[1], str(self.size)
        os.environ.update(self.gpus.environment(), MASTER_ADDR=HOST, MASTER_PORT=str(port))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        if rank == 0:  # the process group's store will share this server, whose port no one else can have taken
            self.store = dist.TCPStore(
                HOST, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
            )
        patches.apply()
        while True:
            if call is None:
                try:
                    function, args, kwargs = pipe.recv()
                except EOFError:
                    os._exit(0)
                call = partial(function, *args, **kwargs)
            self._answer(pipe, call)
            call = None

    def _answer(self, pipe, call):
        from fullpipe.kernel_guard import VERDICTS

        try:
            result = call()
            assert self.gpus.may_fall_back or not VERDICTS._warnings, f"without may_fall_back: {VERDICTS._warnings}"
            sys.stdout.flush()  # the parent may kill this process once it has the result
            pipe.send((True, result))
        except BaseException:
            sys.stdout.flush()
            pipe.send((False, traceback.format_exc()))


@cache
def _preload():
    assert "NULL_GPU_LIBRARY" in os.environ, "call null_gpu.install() first"
    for name in PRELOADED:
        importlib.import_module(name)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
