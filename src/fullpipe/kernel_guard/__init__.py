"""Compares a GPU kernel with the plain path on the user's own device, before a run relies on it."""

from fullpipe.kernel_guard.compare import assert_matches
from fullpipe.kernel_guard.verdicts import VERDICTS, Kernel

__all__ = ["VERDICTS", "Kernel", "assert_matches"]
