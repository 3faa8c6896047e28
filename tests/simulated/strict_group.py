"""Process groups that keep NCCL's rules, on Gloo. A group that was asked for as "gloo" stays as it is.

A thread stands for each CUDA stream: one for a group's collectives, and one for each pair of ranks, whose two
directions share it. It runs its operations in posting order, each once the peers have posted theirs, and first
compares what the ranks posted. The data moves between copies, so a result exists only after `wait()`.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partialmethod

import torch
import torch.distributed as dist

from fullpipe.models.tensors import iter_tensors, map_tensors

_HEADER_BYTES, _PATIENCE = 256, 60
_ALL_TO_ALL = ("all_to_all_single", "alltoall_base")  # their sizes differ between the ranks
# For each method of ProcessGroup: the places, among its arguments, of what it reads and of what it writes.
_COLLECTIVES = {
    **dict.fromkeys(("allreduce", "broadcast"), (0, 0)),
    **dict.fromkeys(("allgather", "all_gather_single", "_allgather_base"), (1, 0)),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"), (1, 0)),
    **dict.fromkeys(_ALL_TO_ALL, (1, 0)),
}
_GLOO = {name: method for name in ("send", "recv", *_COLLECTIVES) if (method := getattr(dist.ProcessGroup, name, None))}

_host_groups = []
pending = []  # what was posted and not yet waited for
posted = []  # the name of every operation so far


class BrokenRule(AssertionError):
    """What NCCL would answer with a hang or with wrong numbers."""


@cache
def install():
    """For the rest of this process, in which fullpipe then takes the paths that it takes on NCCL."""
    new_group, backend_config = dist.new_group, dist.get_backend_config

    def noting_host_groups(*args, **kwargs):
        group = new_group(*args, **kwargs)
        if kwargs.get("backend") == "gloo":
            _host_groups.append(group)
        return group

    os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
    dist.new_group = noting_host_groups
    dist.get_backend_config = lambda group=None: backend_config(group) if _is_host(group) else "cuda:nccl"
    for name in _GLOO:
        setattr(dist.ProcessGroup, name, partialmethod(_post, name))


def _is_host(group):
    return any(group is host for host in _host_groups)


def _post(group, name, *args):
    if _is_host(group):
        return _GLOO[name](group, *args)
    if not all(tensor.is_contiguous() for tensor in iter_tensors(args)):
        raise BrokenRule(f"{name} of a tensor that is not contiguous")
    posted.append(name)
    copies = map_tensors(lambda tensor: tensor.detach().clone(), args)
    if name in _COLLECTIVES:
        source, target = _COLLECTIVES[name]
        done = _stream(group, None).submit(_collective, group, name, copies)
        return _Work(name, done, args[source], args[target], copies[target])
    done = _stream(group, args[1]).submit(_message, group, name, copies[0], args[1])  # the tag goes no further
    return _Work(name, done, args[0], [], []) if name == "send" else _Work(name, done, [], args[0], copies[0])


@cache
def _stream(group, peer):
    return ThreadPoolExecutor(1)


def _message(group, name, tensors, peer):
    own, other = _header(name, tensors), torch.empty(_HEADER_BYTES, dtype=torch.uint8)
    for work in [_GLOO["send"](group, [own], peer, 1), _GLOO["recv"](group, [other], peer, 1)]:
        work.wait()
    if not torch.equal(other, _header("recv" if name == "send" else "send", tensors)):
        raise BrokenRule(f"{_text(own)} meets rank {peer}'s {_text(other)}")
    _GLOO[name](group, tensors, peer, 0).wait()


def _collective(group, name, args):
    own = _header(name, args)
    headers = [torch.empty_like(own) for _ in range(group.size())]
    _GLOO["allgather"](group, [headers], [own]).wait()
    for rank, other in enumerate(headers):
        if not torch.equal(other, own):
            raise BrokenRule(f"{_text(own)} meets rank {rank}'s {_text(other)}")
    _GLOO[name](group, *args).wait()


def _header(name, args):
    tensors = list(iter_tensors(args))
    count = "some" if name in _ALL_TO_ALL else sum(tensor.numel() for tensor in tensors)
    text = f"{name} of {count} {tensors[0].dtype}"
    return torch.tensor(list(text.ljust(_HEADER_BYTES).encode()), dtype=torch.uint8)


def _text(header):
    return bytes(header.tolist()).decode().strip()


def _bytes(tensor):
    return tensor.data.view(-1).view(torch.uint8)


class _Work(dist.Work):
    def __init__(self, name, done, read, written, results):
        super().__init__()
        self._name, self._done = name, done
        self._results = list(zip(iter_tensors(written), iter_tensors(results), strict=True))
        for tensor in iter_tensors(written):
            _bytes(tensor).fill_(0xFF)  # NaN in every floating type
        self._held = [(tensor, _bytes(tensor).clone()) for tensor in iter_tensors([read, written])]
        pending.append(self)

    def wait(self, timeout=None):
        if self in pending:
            pending.remove(self)
            self._done.result(_PATIENCE)
            if not all(torch.equal(_bytes(tensor), before) for tensor, before in self._held):
                raise BrokenRule(f"the buffer of a {self._name} changed before its wait()")
            for tensor, result in self._results:
                tensor.data.copy_(result)
        return True

    def __repr__(self):
        return self._name
