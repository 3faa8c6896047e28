"""A GPU that computes nothing, so that torch's CUDA build runs all of its host code on a machine without a card.

Call `install()` before torch is imported. Then `NullGpus(...).run(function)` runs a function on ranks that each
believe in a card.
"""

from tests.null_gpu.counts import Counts, counted, counts
from tests.null_gpu.gpus import NullGpus
from tests.null_gpu.process import install

__all__ = ["Counts", "NullGpus", "counted", "counts", "install"]
