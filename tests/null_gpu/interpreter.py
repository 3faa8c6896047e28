"""Gives Triton's kernels values, by running them in Triton's interpreter.

TRITON_INTERPRET would not do: it acts when a kernel is defined, and a rank's parent has defined many already.
"""

from functools import cache

import torch
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from tests.null_gpu.host import count_launch, is_muted, on_host, run_in_stream


def install():
    JITFunction.run = _launch
    JITFunction.__call__ = lambda self, *args, **kwargs: _interpreted(self.fn)(*args, **kwargs)


@cache
def _interpreted(function):
    return InterpretedFunction(function)


def _launch(kernel, *args, grid, warmup, **kwargs):
    if warmup:
        return
    device = torch.device("cuda")
    count_launch(device)
    if is_muted():  # one of torch's own ops launched it, and the CPU will compute that op
        return
    tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
    assert all(tensor.is_cuda or tensor.is_pinned() for tensor in tensors), "a Triton kernel was given a host tensor"
    run = _interpreted(kernel.fn).run
    host_args, host_kwargs = list(map(on_host, args)), {name: on_host(value) for name, value in kwargs.items()}
    run_in_stream(device, lambda: run(*host_args, grid=grid, warmup=False, **host_kwargs), tensors)
