"""Counts the bytes that kernels move to and from a GPU's memory, beside matmuls and attention.

An op of torch's is charged its arguments and its results, once each, and a lookup or a scatter only the rows that it
touches. A Triton kernel, Inductor's included, is charged each tensor that its source loads and each that it stores.
A custom op is charged what runs inside it. The replay of a CUDA graph is not seen.
"""

import ast
import re
import sys
from collections import Counter
from contextlib import ExitStack
from functools import cache
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import null_gpu

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm"}
_LOOKUPS = {"embedding", "index_select", "gather", "index"}
_SCATTERED_ARGUMENT = {"scatter_add_": 3, "index_add_": 3, "index_put_": 2}
_ATTENTION = re.compile(r"attention|attend|flash|^triton_tem_")
_CACHED_ROW = 32 << 10  # bytes of a row that a kernel's second loop over it still finds in the cache


class Traffic(TorchDispatchMode):
    """Within this context, `by_kernel` sums each kernel's bytes. Compiling and tuning would be counted too."""

    def __init__(self):
        super().__init__()
        self.by_kernel = Counter()
        self.gradient_bytes = 0  # that matmuls read and write as they add to fp32 gradients
        self.flops = 0  # of matmuls
        self.seen_launches = 0
        self._patches = ExitStack()
        self._depth = 0

    @property
    def bytes(self):
        return self.by_kernel.total()

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or torch.compile would run its functions eagerly

    def __enter__(self):
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner
        from triton.runtime.jit import JITFunction

        if not self._depth:
            self._watch(CachingAutotuner, lambda kernel: (kernel.fn, list(kernel.triton_meta["signature"])))
            self._watch(JITFunction, lambda kernel: (kernel, kernel.arg_names))
        self._depth += 1
        return super().__enter__()

    def __exit__(self, *error):
        self._depth -= 1
        if not self._depth:
            self._patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # their plain tensors come back here
        kwargs, name, unseen = kwargs or {}, op.overloadpacket.__name__, self._unseen_launches()
        is_collective = "c10d" in op.namespace
        if op.namespace in ("aten", "prim", "profiler") or is_collective or not _on_gpu((args, kwargs)):
            result = op(*args, **kwargs)
        else:
            with self:
                result = op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
        # Autograd runs the host's ops on another thread than the GPU's, whose launches meanwhile are not theirs.
        if not _on_gpu((args, kwargs, result)):
            return result
        launched = self._unseen_launches() - unseen
        self.seen_launches += launched
        if name in _MATMULS:
            left, right = args["add" in name :][:2]
            self.flops += 2 * left.numel() * right.shape[-1]
            if result.dtype == torch.float32:
                self.gradient_bytes += 2 * result.nbytes
        elif launched and not is_collective and not _ATTENTION.search(name):
            self.by_kernel[name] += sum(map(_size, _on_gpu(_touched(name, args, result))))
        return result

    def _unseen_launches(self):
        return null_gpu.counts().launches - self.seen_launches

    def _watch(self, kernel_class, function_and_parameters):
        run = kernel_class.run

        def counted(kernel, *args, **kwargs):
            unseen = self._unseen_launches()
            result = run(kernel, *args, **kwargs)
            launched = self._unseen_launches() - unseen
            self.seen_launches += launched
            function, parameters = function_and_parameters(kernel)
            if launched and not _ATTENTION.search(function.__name__):
                arguments = dict(zip(parameters, args, strict=False)) | kwargs
                self.by_kernel[function.__name__] += _triton_bytes(function.src, arguments)
            return result

        self._patches.enter_context(mock.patch.object(kernel_class, "run", counted))


def _on_gpu(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_cuda]


def _size(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _touched(name, args, result):
    if name in _LOOKUPS:
        return [result] * 2
    if name in _SCATTERED_ARGUMENT:
        return [args[_SCATTERED_ARGUMENT[name]]] * 3
    return args, result


def _triton_bytes(source, arguments):
    """Returns the bytes that one launch moves. A tensor whose use the source does not show is charged once."""
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    # Inductor tells its kernels how many elements they cover, which may be a small part of a tensor.
    extents = {name: size for name, size in arguments.items() if re.fullmatch(r"([xyz]|r\d_)numel", name)}
    covered = torch.Size(extents.values()).numel() if extents else sys.maxsize
    row, total = extents.get("r0_numel", 1), 0
    for name, (loads, stores) in _accesses(source, tuple(tensors)).items():
        tensor = tensors[name]
        if row * tensor.itemsize <= _CACHED_ROW:
            passes = [covered * by_loop.total() for by_loop in (loads, stores)]
        else:  # each loop goes over all elements again, and the code between loops takes one of each row
            passes = [count * (covered if loop else covered / row) for loop, count in (*loads.items(), *stores.items())]
        total += sum(min(_size(tensor), elements * tensor.itemsize) for elements in passes) or _size(tensor)
    return total


@cache
def _accesses(source, pointers):
    """Returns for each pointer parameter how many loads and how many stores each loop of the kernel has through it."""
    (function,) = ast.parse(source).body
    origins = {name: {name} for name in pointers}

    def pointers_in(node):
        match node:
            case ast.Name(id=name):
                return origins.get(name, set())
            case ast.BinOp(left=left, right=right):
                return pointers_in(left) | pointers_in(right)
            case ast.Subscript(value=base) | ast.Call(ast.Attribute(attr="make_block_ptr" | "advance"), [base, *_]):
                return pointers_in(base)
        return set()

    loads, stores = ({name: Counter() for name in pointers} for _ in range(2))
    for statement in function.body:
        loop = statement if isinstance(statement, ast.For | ast.While) else None
        for node in ast.walk(statement):
            match node:
                case ast.Assign([ast.Name(id=name)], value) if pointers_in(value):
                    origins[name] = pointers_in(value)
                case ast.Call(ast.Attribute(ast.Name(id="tl"), action), [address, *_]):
                    for name in pointers_in(address):
                        loads[name][loop] += action == "load" or action.startswith("atomic_")
                        stores[name][loop] += action == "store" or action.startswith("atomic_")
    return {name: (loads[name], stores[name]) for name in pointers}
