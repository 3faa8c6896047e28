"""Whole tensors from the slices that tensor parallelism and FSDP leave on a stage's ranks."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from fullpipe.distributed.dtensors import full_tensor, is_sharded


@contextmanager
def gather_lazily(tensors: Mapping[str, Tensor]) -> Iterator[Iterator[tuple[str, Tensor]]]:
    """The tensors in order, each gathered only when it is asked for.

    Gathers are collective, so those that a rank did not ask for run on leaving, one at a time, and are dropped.
    That is how a rank that writes nothing takes part, and why a writer's failure leaves no peer waiting.
    """
    whole = ((name, full_tensor(tensor)) for name, tensor in tensors.items())
    try:
        yield whole
    except Exception:
        deque(whole, maxlen=0)
        raise
    deque(whole, maxlen=0)


def any_sliced(tensors: Mapping[str, Tensor]) -> bool:
    return any(map(is_sharded, tensors.values()))
