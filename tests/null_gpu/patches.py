"""All that differs in a Python process on the null GPU. Nothing in fullpipe knows of it."""

import os
from importlib import import_module

from tests.null_gpu.imports import after_import


def keep_forkable():
    """Lets a process that only forks ranks ask whether there is a GPU, which torch would hold against its children."""

    def patch(torch):
        ask_driver = torch._C._cuda_getDeviceCount
        torch._C._cuda_getDeviceCount = lambda: ask_driver() if "NULL_GPU_CARD" in os.environ else 8

    after_import("torch", patch)


def apply():
    """Sets up the mode that the environment names, in a process that will use its GPU."""
    after_import("torch", _disable_cudnn)
    _replace("fullpipe.distributed.warming", MAX_BYTES=1 << 20)  # the stand-in for NCCL writes files
    if os.environ["NULL_GPU_CHILD_TRIALS"] == "0":
        after_import("fullpipe.kernel_guard.trial", lambda trial: setattr(trial, "run_in_child", trial.run_here))
    if os.environ["NULL_GPU_VALUES"] == "1":
        _with_values(traced=os.environ["NULL_GPU_TRACED"] == "1")
    else:
        _without_values()


def _with_values(traced):
    after_import("torch", lambda _: import_module("tests.null_gpu.values").install())
    after_import("triton", lambda _: import_module("tests.null_gpu.interpreter").install())
    after_import("fullpipe.attention.kernels.flex", _unfuse_flex)
    after_import("fullpipe.generation.paged.flex", _unfuse_flex)
    if traced:
        after_import("torch._inductor.compile_fx", _leave_out_inductor)
    else:
        after_import("torch", _never_compile)


def _without_values():
    _replace("fullpipe.kernel_guard.compare", relative_error=lambda actual, expected: 0.0)
    _replace("fullpipe.generation.guard", summarize_errors=lambda *_: 0.0)
    # Inductor would compute constants on the device, and build what it reads back into its kernels.
    _replace("torch._inductor.config", joint_graph_constant_folding=False)


def _replace(module_name, **values):
    def patch(module):
        for name, value in values.items():
            assert hasattr(module, name), f"{module_name} no longer has {name}"
            setattr(module, name, value)

    after_import(module_name, patch)


def _disable_cudnn(torch):
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def _unfuse_flex(module):
    flex = import_module("tests.null_gpu.flex")
    module.flex_attention = flex.paged if ".paged." in module.__name__ else flex.dense


def _leave_out_inductor(inductor):
    from torch._dynamo import lookup_backend

    inductor.compile_fx = lambda graph, inputs, **_: lookup_backend("aot_eager")(graph, inputs)


def _never_compile(torch):
    torch.compiler.set_stance("force_eager")  # for what was compiled before this process was forked
    torch.compile = lambda function=None, **_: function or (lambda decorated: decorated)
