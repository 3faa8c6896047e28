"""Python imports this at its start, so each child process and each command gets the null GPU too."""

from tests.null_gpu.process import join

join()
