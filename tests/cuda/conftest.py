"""The CUDA path on the null GPU. `make test-cuda` runs this folder, in a venv with torch's CUDA build."""

from tests import null_gpu

null_gpu.install()
