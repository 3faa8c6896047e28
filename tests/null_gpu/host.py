"""Computes on the CPU in a kernel's place: on the same bytes, and in the same stream or graph."""

import ctypes
import traceback
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

_LIBRARY = ctypes.CDLL("libcuda.so.1")
_ILLEGAL_ADDRESS, _LAUNCH_FAILURE = 700, 719
_SEQUENCES = list, tuple
_NODES = []  # a graph holds only their addresses


def map_nested(function, value):
    """Applies a function to an op's arguments or results. torch's pytrees would double the cost of most ops."""
    if isinstance(value, _SEQUENCES):
        return [map_nested(function, item) for item in value]
    return function(value)


def leaves(value):
    """Returns the items of nested lists and tuples."""
    if not isinstance(value, _SEQUENCES):
        return [value]
    found = []
    for item in value:
        found += leaves(item) if isinstance(item, _SEQUENCES) else (item,)
    return found


def on_host(value):
    """Returns a CPU tensor on a CUDA tensor's bytes. Like a kernel's argument, it does not keep them allocated."""
    if isinstance(value, torch.device):
        return torch.device("cpu") if value.type == "cuda" else value
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    if not value.numel():
        return alias.view(value.shape)
    storage = value.untyped_storage()
    assert storage.nbytes(), "an op was given a tensor whose memory has been freed"
    same_bytes = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), alias.device, storage.nbytes())
    return alias.set_(same_bytes, value.storage_offset(), value.shape, value.stride())


@contextmanager
def muted():
    """Keeps this thread's copies and memsets from changing device memory."""
    _LIBRARY.null_gpu_mute(1)
    try:
        yield
    finally:
        _LIBRARY.null_gpu_mute(0)


def is_muted():
    return bool(_LIBRARY.null_gpu_is_muted())


def is_capturing(device):
    return bool(_LIBRARY.null_gpu_is_capturing(_stream(device)))


def count_launch(device):
    torch.cuda.check_error(_LIBRARY.null_gpu_launch(_stream(device)))


def run_in_stream(device, work, arguments):
    """Calls `work()` now, or in each replay of the graph that is being captured. It uses the tensors in `arguments`."""
    if not is_capturing(device):
        torch.cuda.check_error(_LIBRARY.null_gpu_complete(_stream(device)))
        work()
        return
    tensors = [leaf for leaf in leaves(arguments) if torch.is_tensor(leaf) and leaf.is_cuda and leaf.numel()]
    addresses, inference = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors], torch.is_inference_mode_enabled()

    @ctypes.CFUNCTYPE(ctypes.c_int)
    def node():
        if not all(map(_LIBRARY.null_gpu_is_mapped, addresses)):
            return _ILLEGAL_ADDRESS
        try:
            with _disable_current_modes(), torch.inference_mode(inference), torch.no_grad():
                work()
        except Exception:  # it cannot pass through C
            traceback.print_exc()
            return _LAUNCH_FAILURE
        return 0

    _NODES.append(node)
    torch.cuda.check_error(_LIBRARY.null_gpu_submit(_stream(device), node))


def _stream(device):
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(-1 if device.index is None else device.index))
