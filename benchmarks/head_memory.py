"""Peak memory and time of head and loss, in chunks and whole: `python -m benchmarks.head_memory`."""

import statistics
import time

import torch
from torch import nn

from fullpipe.backward import deferred
from fullpipe.head import lazy
from fullpipe.head.chunks import LossState
from fullpipe.models import precision
from fullpipe.models.op_context import op_context
from fullpipe.profiling.op_counter import OpCounter


class Head(nn.Module):
    """The end of a language model, with standing fp32 gradients."""

    def __init__(self, hidden, vocabulary, dtype=torch.float32, cap=None):
        super().__init__()
        self.layer, self.cap = nn.Linear(hidden, vocabulary, bias=False), cap
        self.layer.weight.grad = torch.zeros_like(self.layer.weight)
        self.layer.weight = precision.make_compute_copy(self.layer.weight, dtype)
        deferred.install(self)

    def get_output_embeddings(self):
        return self.layer

    def forward(self, hidden, labels):
        logits = self.layer(hidden)
        if self.cap:
            logits = torch.tanh(logits / self.cap) * self.cap
        return nn.functional.cross_entropy(logits.float(), labels)


def prepare(chunked, tokens, hidden, vocabulary, dtype=torch.float32, cap=None):
    model, labels = Head(hidden, vocabulary, dtype, cap), torch.randint(vocabulary, (tokens,))
    states = torch.randn(tokens, hidden, dtype=dtype, requires_grad=True)
    if chunked:
        lazy.install(model)

    def step():
        state = LossState(1.0)
        with op_context(model).override(loss=state):
            loss = state.finalize(model(states, labels))
        loss.backward()

    return step


def peak(chunked, dtype, cap, tokens=4096, vocabulary=128_256):
    """As a share of the whole fp32 logits. Large tensors are counted and not computed."""
    step = prepare(chunked, tokens, 8, vocabulary, dtype, cap)
    with OpCounter() as live:
        step()
    return live.peak / (tokens * vocabulary * 4)


def seconds(step):
    start = time.process_time()
    step()
    return time.process_time() - start


def main():
    torch.set_num_threads(1)
    whole, chunked = (prepare(chunked, 256, 512, 32_000) for chunked in (False, True))
    ratios = sorted([seconds(whole) / seconds(chunked) for _ in range(10)][1:])
    print(f"256 × 512 × 32,000: {statistics.median(ratios):.2f}× as fast ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    for dtype in (torch.float32, torch.bfloat16):
        for cap in (None, 30.0):
            before, after = peak(False, dtype, cap), peak(True, dtype, cap)
            print(f"4,096 × 128,256, {dtype}, cap {cap}: {after:.3f} of the fp32 logits; whole, {before:.2f}")


if __name__ == "__main__":
    main()
