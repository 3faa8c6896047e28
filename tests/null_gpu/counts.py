"""What this process has asked of its GPU."""

import ctypes
import sys
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields


@dataclass
class Counts:
    """All but the last field are in the order of `Counter` in native/null_gpu.h."""

    launches: int = 0  # kernels, copies, memsets and graph replays
    matmuls: int = 0  # the launches that are cuBLAS's
    syncs: int = 0  # times that the host waited for a stream, an event, the device or a copy to or from pageable memory
    mallocs: int = 0  # calls that reached the driver, past torch's caching allocator
    frees: int = 0
    devices: int = 0  # a bit for each device that was used
    event_syncs: int = 0  # the syncs that waited for an event
    kernel_loads: int = 0  # kernels that were made at run time, as Triton's are
    replays: int = 0  # of CUDA graphs
    captures: int = 0  # what is captured counts as no launch
    compilations: int = 0  # graphs that Dynamo has traced, whether or not Inductor's cache had their code


def counts():
    """Returns the totals since this process started."""
    native = (ctypes.c_long * (len(fields(Counts)) - 1)).in_dll(ctypes.CDLL("libcuda.so.1"), "null_gpu_counters")
    dynamo = sys.modules.get("torch._dynamo.utils")
    return Counts(*native, compilations=dynamo.counters["stats"]["unique_graphs"] if dynamo else 0)


@contextmanager
def counted():
    """Yields counts that, once the block has ended, say what it added."""
    added, before = Counts(), counts()
    yield added
    for field, start, end in zip(fields(Counts), astuple(before), astuple(counts()), strict=True):
        setattr(added, field.name, end - start)
