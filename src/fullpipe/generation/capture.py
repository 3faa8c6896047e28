"""Captures a function in a CUDA graph, so that a failure leaves the process as it was."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fullpipe.models import compat
from fullpipe.stages.global_state import exclude_other_threads


def capture(function: Callable[[], Tensor], pool: Any, device: torch.device) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Returns the graph and the tensor that each replay fills. The function must have run once on like inputs.

    Unlike `torch.cuda.graph`, it does not wait for the device, where a receive may be pending, or empty the allocator.
    """
    graph, stream, current = torch.cuda.CUDAGraph(), _capture_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    with exclude_other_threads(), torch.cuda.stream(stream), _protect_capture():
        try:
            graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog thread polls events
            output = function()
        except BaseException:
            with suppress(RuntimeError):  # the first error is the cause
                _end_capture(graph, pool, device)
            raise
        _end_capture(graph, pool, device)
    current.wait_stream(stream)
    return graph, output


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # If the driver has rejected the capture, torch leaves its allocator and its random generator capturing.
        compat.stop_allocating_to_pool(device, pool)
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
        raise


@contextmanager
def _protect_capture() -> Iterator[None]:
    """Makes torch refuse a host sync before the driver sees it, and keeps finalizers from calling the driver."""
    sync_mode, was_collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    with warnings.catch_warnings(action="ignore"):
        gc.disable()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(sync_mode)
            if was_collecting:
                gc.enable()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the device's one stream for captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
