"""Puts the null GPU into this process and into those that it starts. Settings travel in the environment."""

import atexit
import ctypes
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.null_gpu import patches
from tests.null_gpu.library import built_library

_PATHS = [str(Path(__file__).parent / "site"), str(Path(__file__).parents[2])]  # of sitecustomize, and of this package


def install():
    """Loads the stand-in ahead of NVIDIA's libraries. This process must then leave all use of CUDA to its ranks."""
    # A guard's child takes its path from here and not from PYTHONPATH, which xdist's workers drop from theirs.
    sys.path += _PATHS
    if "NULL_GPU_LIBRARY" in os.environ:
        return
    if "torch" in sys.modules:
        raise RuntimeError("call null_gpu.install() before torch is imported")
    library, folder = built_library(), tempfile.mkdtemp(prefix="null-gpu-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    paths = [*_PATHS, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(
        NULL_GPU_LIBRARY=str(library),
        NULL_GPU_FOLDER=folder,
        TRITON_LIBCUDA_PATH=str(library.parent),
        # Code that was compiled or tuned without values must never run on a real card.
        TORCHINDUCTOR_CACHE_DIR=str(library.parents[1] / "inductor"),
        TRITON_CACHE_DIR=str(library.parents[1] / "triton"),
        PYTHONPATH=os.pathsep.join(paths),
    )
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each rank would start a pool of workers
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    _load()
    patches.keep_forkable()


def join():
    """Gives the null GPU to a process that a rank or a test started. site/sitecustomize.py calls it."""
    _load()
    if "NULL_GPU_CARD" in os.environ:
        patches.apply()
    else:
        patches.keep_forkable()


def _load():
    # A global library's symbols win over those of libraries that are loaded later, as with LD_PRELOAD.
    ctypes.CDLL(os.environ["NULL_GPU_LIBRARY"], ctypes.RTLD_GLOBAL)
