"""Trials of made-up kernels. A child process imports them from here."""

import os
import sys
import time
from pathlib import Path

import torch

from fullpipe.kernel_guard import assert_matches


def off_by(device, error, log=None):
    if log:
        with Path(log).open("a") as file:
            print(os.getpid(), file=file)
    expected = torch.randn(8, device=device)
    assert_matches("the output", expected * (1 + error), expected, 1e-2)


def raises(device, kind):
    raise kind("no kernel image\nis available.")


def aborts(device):
    print("device-side assert", file=sys.stderr, flush=True)
    os.abort()


def hangs(device):
    time.sleep(600)
