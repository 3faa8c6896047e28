"""All that differs in a Python process on the null GPU. Nothing in fullpipe knows of it."""

import os

from tests.null_gpu.imports import after_import


def keep_forkable():
    """Lets a process that only forks ranks ask whether there is a GPU, which torch would hold against its children."""

    def patch(torch):
        ask_driver = torch._C._cuda_getDeviceCount
        torch._C._cuda_getDeviceCount = lambda: ask_driver() if "NULL_GPU_CARD" in os.environ else 8

    after_import("torch", patch)


def apply():
    """Sets up the mode that the environment names, in a process that will use its GPU."""
    with_values = os.environ["NULL_GPU_VALUES"] == "1"
    after_import("torch", _disable_cudnn)
    after_import("fullpipe.distributed.warming", lambda warming: setattr(warming, "MAX_BYTES", 1 << 20))
    if with_values:
        after_import("fullpipe.generation.paged.flex", _unfuse_paged_flex)
        after_import("torch", _install_values)
    else:
        after_import("fullpipe.kernel_guard.compare", _pass_comparisons)
        after_import("fullpipe.generation.guard", lambda guard: setattr(guard, "summarize_errors", lambda *_: 0.0))
        # Inductor would compute constants on the device, and build what it reads back into its kernels.
        after_import("torch._inductor.config", lambda config: setattr(config, "joint_graph_constant_folding", False))
    if os.environ["NULL_GPU_CHILD_TRIALS"] == "0":
        after_import("fullpipe.kernel_guard.trial", _run_trials_here)


def _disable_cudnn(torch):
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def _unfuse_paged_flex(module):
    from tests.null_gpu.flex import flex_attention

    module.flex_attention = flex_attention


def _install_values(torch):
    from tests.null_gpu import values

    values.install()


def _pass_comparisons(compare):
    compare.relative_error = lambda actual, expected: 0.0


def _run_trials_here(trial):
    trial.run_in_child = trial.run_here
