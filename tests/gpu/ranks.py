"""Ranks that start as torchrun's do, so that `Pipeline` picks the device and the backend and starts the group."""

import multiprocessing
import os
import socket
import traceback

import torch
import torch.distributed as dist

from tests.ranks import Ranks

DEVICE = os.environ.get("FULLPIPE_TEST_DEVICE", "cuda")
BACKEND = os.environ.get("FULLPIPE_TEST_BACKEND", "nccl" if DEVICE == "cuda" else "gloo")
ON_NULL_GPU = "NULL_GPU_LIBRARY" in os.environ
HOST = "127.0.0.1"
# CUDA does not survive a fork, not even from a server whose imports only asked whether there is a GPU.
CONTEXT = multiprocessing.get_context("spawn")


def serve(environment, pipe):
    os.environ.update(environment)
    import transformers

    from fullpipe.kernel_guard import trial

    trial.run_in_child = trial.run_here  # dozens of trials would each start a process; the benchmark's do
    torch.set_num_threads(1)
    torch.backends.fp32_precision = "ieee"  # no TF32
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    while True:
        try:
            function, args, kwargs = pipe.recv()
            pipe.send((True, function(*args, **kwargs)))
        except EOFError:
            return
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class FreshRanks(Ranks):
    def start(self):
        listener = socket.create_server((HOST, 0))
        port = listener.getsockname()[1]
        self.store = dist.TCPStore(HOST, port, is_master=True, master_listen_fd=listener.detach())
        shared = {
            "WORLD_SIZE": str(self.size),
            "LOCAL_WORLD_SIZE": str(self.size),
            "MASTER_ADDR": HOST,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        if DEVICE == "cpu":
            shared["CUDA_VISIBLE_DEVICES"] = ""
        self.pipes = []
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            if BACKEND == "nccl" and torch.cuda.device_count() < self.size:
                environment["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL refuses two ranks on one GPU of one host
            self.processes.append(CONTEXT.Process(target=serve, args=(environment, theirs), daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.store = [], None
