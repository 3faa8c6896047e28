"""Builds the library that stands in for CUDA's runtime and driver, cuBLAS and NCCL, for the installed torch."""

import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

SOURCES = Path(__file__).parent / "native"
PACKAGES = Path(sysconfig.get_path("platlib"))
NAME = "libcuda.so.1"

_API = re.compile(r"(__cuda|cuda|cu|nccl)[A-Z]|cublas")
# The first two need no device. The others return tables of functions, so success without a table would crash.
_LEFT_TO_NVIDIA = re.compile(r"cudaGetErrorString|cudaGetErrorName|cuGetProcAddress|cuGetExportTable")


def built_library():
    """Returns the library's path. It is built once for each version of its sources and of torch."""
    digest = hashlib.sha256(metadata.version("torch").encode())
    for path in (Path(__file__), *sorted(SOURCES.iterdir())):
        digest.update(path.read_bytes())
    folder = Path(sysconfig.get_path("data"), "null_gpu", digest.hexdigest()[:16])
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _build(draft := Path(scratch, "draft"))
            if not folder.exists():  # another process may have built it meanwhile
                draft.rename(folder)
    return folder / NAME


def _build(folder):
    compiler = os.environ.get("CXX", "g++")
    if not (shutil.which(compiler) and shutil.which("nm")):
        raise SystemExit(f"the null GPU needs a C++ compiler ({compiler}) and nm; on Debian: apt-get install g++")
    if not (PACKAGES / "torch/lib/libtorch_cuda.so").exists():
        raise SystemExit("the null GPU needs torch's CUDA build; `make test-cuda` makes a venv that has it")
    # NVIDIA's wheels lack the folder crt/, which their headers include and Triton's wheel has.
    includes = [*PACKAGES.glob("nvidia/cu[0-9]*/include"), PACKAGES / "triton/backends/nvidia/include"]
    includes.append(PACKAGES / "nvidia/nccl/include")
    folder.mkdir()
    rest = folder / "rest.cpp"
    rest.write_text(_succeeding(_wanted_functions(includes[0] / "cuda.h")))
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{NAME}"]
    flags += [f"-isystem{path}" for path in includes]
    subprocess.run([compiler, *flags, *sorted(SOURCES.glob("*.cpp")), rest, "-o", folder / NAME], check=True)
    (folder / "libcuda.so").symlink_to(NAME)


def _wanted_functions(driver_header):
    """Returns the functions that torch and bitsandbytes link to, and all of the driver's, which are found by name."""
    users = [PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    users += [PACKAGES / "torch/lib/libcaffe2_nvrtc.so", *PACKAGES.glob("bitsandbytes/*cuda13*.so")]
    undefined = subprocess.run(["nm", "-Du", *users], check=True, capture_output=True, text=True).stdout
    header = driver_header.read_text()
    names = {*re.findall(r" [Uw] (\w+)", undefined), *re.findall(r"CUresult CUDAAPI (cu\w+)", header)}
    names |= set(re.findall(r"#define cu\w+\s+\S*?(cu\w+_v\d)", header))
    return sorted(name for name in names if _API.match(name) and not _LEFT_TO_NVIDIA.match(name))


def _succeeding(names):
    """Returns C++ that makes each name a weak alias of a function that reports success."""
    aliases = "".join(f'int {name}() __attribute__((weak, alias("succeed")));\n' for name in names)
    return f'extern "C" {{\nstatic int succeed() {{ return 0; }}\n{aliases}}}\n'
