"""Find what a test has made and is still alive, whatever earlier tests left in the process."""

import gc
import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def watch_instances(kind):
    """Returns a function that lists the live instances of `kind` that were made after this call."""
    earlier = {id(item): item for item in gc.get_objects() if type(item) is kind}
    return lambda: [item for item in gc.get_objects() if type(item) is kind and id(item) not in earlier]


def storages(value):
    plain = (torch.Tensor, torch.nn.Parameter)
    return [t.untyped_storage() for t in tree_leaves(value) if type(t) in plain and not t.is_meta]


class LiveBytes(TorchDispatchMode):
    """Follows every storage that an op allocates within it, until that storage is freed."""

    def __init__(self):
        super().__init__()
        self.sizes = {}
        self.now = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as ops on the local tensors
        result = function(*args, **(kwargs or {}))
        given = set(map(id, storages((args, kwargs))))
        for storage in storages(result):
            if id(storage) not in given and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes(), weakref.ref(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self.forget, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def forget(self, key):
        self.now -= self.sizes.pop(key, (0,))[0]

    def leave_out(self, storage):
        self.forget(id(storage))

    def alive(self):
        """Like `now`, but also right for storages that were resized, as FSDP's are."""
        found = (reference() for _, reference in list(self.sizes.values()))
        return sum(storage.nbytes() for storage in found if storage is not None)
