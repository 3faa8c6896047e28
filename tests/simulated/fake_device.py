"""A device that is the CPU in disguise, so that a step runs on it with real numbers, backward pass and all.

Each storage is marked as the host's or the device's, and a tensor answers `.device` by its mark. Whatever would make
the host wait for a GPU is noted with its place. torch's own FakeTensor has no values, which the guards need.
"""

import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fullpipe.distributed.mesh import Mesh
from fullpipe.head.logits import LazyLogits
from fullpipe.models import devices
from fullpipe.models.tensors import iter_tensors
from fullpipe.runtime.executor import Executor
from tests.simulated.fake_kernels import KERNELS

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
NUMBERED_CPU = torch.device("cpu", 0)  # differs from a host tensor's device, yet FSDP2 and Gloo take it

_HOST, _DEVICE, _EITHER = "host", "device", "either"  # the last is for what torch's C++ code makes from nothing
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_FROM_HOST_DATA = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_UNSEEN = (str(Path(torch.__file__).parent), __file__)


class Misplaced(AssertionError):
    """What CUDA would refuse as "expected all tensors to be on the same device"."""


class Log:
    def __init__(self):
        self.reads = []  # of device values by the host, while the executor runs
        self.uploads = []  # the blocking ones, while the executor runs
        self.kernels = set()  # those that only CUDA has
        self.running = False

    def note(self, events, what):
        if self.running:
            frame = next(frame for frame in traceback.extract_stack()[-2::-1] if not frame.filename.startswith(_UNSEEN))
            events.append(f"{what} in {frame.name}, {frame.filename}:{frame.lineno}")


@contextmanager
def fake_device(device):
    """Pipelines that are built within this are on `device`. Only `CUDA` refuses tensors of two places in one op."""
    log = Log()
    functions, run, backward = _Functions(device, log), Executor.run, torch.autograd._engine_run_backward

    def logged_run(*args, **kwargs):
        with patch.object(log, "running", True):
            return run(*args, **kwargs)

    def disguised_backward(*args, **kwargs):
        with functions:  # torch lifts a mode for the length of a function that it handles
            return backward(*args, **kwargs)

    fixed = property(lambda mesh: device, lambda mesh, value: None)
    stand_ins = [
        (Mesh, "device", fixed),
        (Mesh, "wire", fixed),
        (Executor, "run", logged_run),
        (torch.autograd, "_engine_run_backward", disguised_backward),
        (torch.cuda, "Event", _Event),
        (torch.cuda, "default_generators", (generator := torch.Generator(),)),
        (torch.cuda, "get_rng_state", lambda device=None: generator.get_state()),
        (torch.cuda, "set_rng_state", lambda state, device=None: generator.set_state(state)),
        (torch.cuda, "get_device_capability", lambda device=None: (9, 0)),
        (torch.cuda, "_exchange_device", lambda index: index),
        (torch.cuda, "_maybe_exchange_device", lambda index: index),
        (torch.backends.cuda, "is_flash_attention_available", lambda: True),
        (devices, "_has_triton", lambda: False),  # torch's CUDA build brings Triton, whose kernels need a real GPU
    ]
    with ExitStack() as stack:
        for owner, name, value in stand_ins:
            stack.enter_context(patch.object(owner, name, value, create=True))
        with functions, _Ops(device == CUDA, log):
            yield log


class _Event:
    def __init__(self, enable_timing=False):
        """Nothing here is timed."""

    def record(self):
        """There is no stream."""


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        tensor = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        return tensor.untyped_storage() if tensor.is_cpu else None


def _place(tensor):
    return getattr(_storage(tensor), "place", _HOST)


def _mark(tensor, place):
    if (storage := _storage(tensor)) is not None:
        storage.place = place


class _Functions(TorchFunctionMode):
    """What Python sees: `.device` and its kin, and the `device` of factories and of `.to`."""

    def __init__(self, device, log):
        super().__init__()
        self._device, self._log = device, log
        self._answers = {
            Tensor.device.__get__: device,
            Tensor.is_cuda.__get__: device == CUDA,
            Tensor.is_cpu.__get__: device != CUDA,
            Tensor.get_device: 0,
        }

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in self._answers and _place(args[0]) != _HOST:
            return self._answers[func]
        if LazyLogits in types and func not in self._answers and torch._C._is_torch_function_enabled():
            with self:  # they compute the loss in their own handler
                return LazyLogits.__torch_function__(func, types, args, kwargs)
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and _place(source) != _HOST:
            self._log.note(self._log.reads, func.__name__)
        target = _HOST if func is Tensor.cpu else _place(source) if func is Tensor.new_tensor else None
        if kwargs.get("device") is not None:
            target, kwargs["device"] = self._undisguised(kwargs["device"])
        elif func in (Tensor.to, Tensor.type_as) and len(args) > 1 and isinstance(args[1], Tensor):
            target = _place(args[1])
        elif func is Tensor.to and len(args) > 1 and not isinstance(args[1], torch.dtype | None):
            target, real = self._undisguised(args[1])
            args = (source, real, *args[2:])
        result = func(*args, **kwargs)
        if target is None or not isinstance(result, Tensor):
            for tensor in (tensor for tensor in iter_tensors(result) if _place(tensor) == _EITHER):
                _mark(tensor, _DEVICE if any(_place(given) != _HOST for given in iter_tensors(args)) else _HOST)
            return result
        moves = func in (Tensor.to, Tensor.cpu, Tensor.type_as, torch.as_tensor) and source is not None
        if (moves and (_place(source) == _HOST) != (target == _HOST)) or (not moves and func in _FROM_HOST_DATA):
            result = result.clone() if moves else result
            if moves and target == _HOST:
                self._log.note(self._log.reads, "a copy to the host")
            elif target != _HOST and not kwargs.get("non_blocking"):
                self._log.note(self._log.uploads, func.__name__)
        _mark(result, target)
        return result

    def _undisguised(self, device):
        device = torch.device(device)
        if device.type == "cuda" or device == self._device:
            return _DEVICE, torch.device("cpu")
        return (_HOST if device.type == "cpu" else None), device


class _Ops(TorchDispatchMode):
    """What the kernels see, in the backward pass too."""

    def __init__(self, is_cuda, log):
        super().__init__()
        self._is_cuda, self._log = is_cuda, log

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # its local ops come back here
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func, args, kwargs):
        inputs = list(iter_tensors((args, kwargs)))
        places = {_place(tensor) for tensor in inputs}
        if _DEVICE in places:
            if _reads(func, args, kwargs):
                self._log.note(self._log.reads, func)
            if self._is_cuda:
                _check_places(func, args, inputs)
        if func is aten.copy_.default and _place(args[0]) != _EITHER and (self._is_cuda or self._log.running):
            return func(*args, **kwargs)
        if func in KERNELS and _DEVICE in places:
            self._log.kernels.add(func.overloadpacket.__name__)
            result = KERNELS[func](*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        place = _DEVICE if _DEVICE in places else _EITHER if _EITHER in places or not places else _HOST
        written = args[0] if func._schema.is_mutable and result is None else result
        for tensor in iter_tensors(written):
            _mark(tensor, place)
        return result


def _reads(func, args, kwargs):
    """Whether the host needs a value, if only to learn the size of the result."""
    if func is aten.copy_.default:
        return _place(args[0]) == _HOST and _place(args[1]) == _DEVICE
    if func.overloadpacket in _INDEXING:
        masks = [index for index in iter_tensors(args[1]) if index.dtype == torch.bool and _place(index) == _DEVICE]
        fills = func.overloadpacket is not aten.index and args[2].numel() == 1 and _place(args[2]) == _HOST
        return bool(masks) and not fills
    sized = kwargs.get("output_size") is not None
    return torch.Tag.data_dependent_output in func.tags or (torch.Tag.dynamic_output_shape in func.tags and not sized)


def _check_places(func, args, inputs):
    """CUDA takes single numbers from the host, and indices."""
    if func is aten.copy_.default:
        return
    if func.overloadpacket in _INDEXING:
        inputs = list(iter_tensors((args[0], args[2:])))
    for tensor in inputs:
        if tensor.ndim and _place(tensor) == _HOST:
            raise Misplaced(f"{func} got a host tensor of shape {tuple(tensor.shape)} beside one on the device")
