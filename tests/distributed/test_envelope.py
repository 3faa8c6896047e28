import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.distributed import envelope, transport
from fullpipe.distributed.transport import Transport
from tests.stages.test_sequential import matches, tuples

CPU = torch.device("cpu")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128])
FORMS = st.tuples(st.lists(st.integers(0, 4), max_size=4), DTYPES, st.sampled_from(["plain", "reversed", "spread"]))


def make(shape, dtype, kind):
    tensor = (torch.randn(shape) * 3).round().to(dtype)
    if kind == "spread":
        return torch.ones((), dtype=dtype).expand(shape)
    return tensor.permute(tuple(reversed(range(tensor.ndim)))) if kind == "reversed" else tensor


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.none() | FORMS, max_size=8), st.sampled_from([envelope.MIN_BYTES, 4096]))
def test_any_tensors_come_out_as_they_went_in(forms, at_least):
    tensors = [form and make(*form) for form in forms]
    buffer, size = envelope.pack(tensors, at_least, CPU)
    announced, start = envelope.read_header(buffer[:at_least])
    assert announced == size and len(buffer) == max(size, at_least)
    torch.testing.assert_close(envelope.unpack(buffer, start, CPU), tensors, rtol=0, atol=0)


def with_previews(size):
    """As between GPUs. A preview that is too short for the header leaves the rest to be read from the envelope."""
    plain = Transport.__init__

    def previewing(self, mesh):
        plain(self, mesh)
        self._sends_host_headers = True

    with mock.patch.object(Transport, "__init__", previewing), mock.patch.object(envelope, "HEADER_COPY_BYTES", size):
        matches(tuples, schedule="zb1p", partition=[1, 2, 1])


@pytest.mark.parametrize("size", [envelope.HEADER_COPY_BYTES, 16])
def test_headers_may_travel_on_the_side(ranks, size):
    ranks(3).run(with_previews, size)


@pytest.mark.sweep
def test_a_message_has_the_same_tag_in_every_process():
    code = "from fullpipe.distributed.transport import Message, _tag; print(_tag(Message(True, 1, 2, 3, 4)))"
    theirs = subprocess.check_output([sys.executable, "-c", code], timeout=100)
    assert int(theirs) == transport._tag(transport.Message(True, 1, 2, 3, 4))
